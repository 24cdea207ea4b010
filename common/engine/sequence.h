/* A sequence's memory on the device: its recurrent state and its pages of the attention cache, both from one pool. */
#pragma once

#include "engine/plan.h"

struct bolt_pool {
	const struct bolt_plan *plan;
	struct bolt_device *device;
	struct bolt_buffer *buffer;
	bool *taken; /* by unit */
	size_t free_units, lowest_free;
};

int bolt_pool_open(struct bolt_pool *pool, const struct bolt_plan *plan, struct bolt_device *device,
                   struct bolt_error *e);
void bolt_pool_close(struct bolt_pool *pool);

/* It starts zeroed. */
struct bolt_sequence {
	struct bolt_ids tokens; /* that the model has read; the last `unfolded` are kept drafts, not yet in the state */
	uint32_t unfolded;
	struct bolt_ids drafts; /* of the last pass, waiting for bolt_sequence_keep() */

	size_t horizon; /* no draft will be wanted before it has read this many, so the drafter skips what it can */

	/* Its newest span among the passes in flight, whose rows are in neither `tokens` nor `drafts`; or zeros. */
	struct {
		uint32_t pass_count; /* that have one of its spans */
		uint32_t link;       /* 1 + the span's index */
		uint32_t row_count, draft_row_count;
	} in_flight;
	const struct bolt_ids *stop_tokens; /* a queued pass commits no row after one of these is sampled; or NULL */

	bool has_state;
	size_t state; /* where it starts in the pool, in bytes */
	struct bolt_ids pages;
	char *parked; /* in place of those: the state, then the pages that `tokens` fill */

	/* Recurrent state cannot be wound back, only copied: this is a copy from after the first `snapshot_at` tokens.
	 */
	void *snapshot;
	size_t snapshot_at;
};

/* The position of the next row, if all rows in flight are accepted. */
static inline uint32_t bolt_sequence_get_next_position(const struct bolt_sequence *s)
{
	return (uint32_t)s->tokens.count + s->in_flight.row_count;
}

/* Makes room for this many tokens in all.  False, with nothing taken, if the pool is short. */
bool bolt_sequence_reserve(struct bolt_pool *pool, struct bolt_sequence *s, size_t tokens);

/*
 * Frees its part of the pool until the next bolt_sequence_reserve(), and changes no later logit.  From a card it is
 * copied to system memory.  On the CPU that would free nothing, so it is released, and must read its tokens again.
 */
int bolt_sequence_park(struct bolt_pool *pool, struct bolt_sequence *s, struct bolt_error *e);

/* Accepts the first n draft rows of the last pass, and drops the rest. */
void bolt_sequence_keep(struct bolt_sequence *s, uint32_t n);

/* Nothing may be unfolded. */
int bolt_sequence_snapshot(struct bolt_pool *pool, struct bolt_sequence *s, struct bolt_error *e);

/* Goes back to the latest point that it can reach, no later than `tokens`. */
void bolt_sequence_rewind(struct bolt_pool *pool, struct bolt_sequence *s, size_t tokens);

/* Gives everything back, and leaves it zeroed. */
void bolt_sequence_release(struct bolt_pool *pool, struct bolt_sequence *s);
