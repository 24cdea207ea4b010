/* The drafter's share of a pass: proposals before the model's rows, and afterwards the reading of those. */
#pragma once

#include "engine/sequence.h"
#include "model/drafter_pass.h"

/* The path of a drafter that lies beside a model and fits it.  In beside.c. */
bool bolt_find_drafter(char path[BOLT_PATH_MAX], const char *model, const struct bolt_shape *shape);

struct bolt_drafting {
	struct bolt_drafter_pass pass;
	struct bolt_tap taps[BOLT_MAX_DRAFTER_TAPS];
	struct bolt_batch blocks, nodes, context;
	struct bolt_span block_spans[BOLT_MOST_DRAFTERS], node_spans[BOLT_MOST_DRAFTERS], *context_spans;
	int32_t block_tokens[BOLT_MOST_DRAFTERS][BOLT_BLOCK_ROWS], node_tokens[BOLT_MOST_DRAFTERS * BOLT_NODES];
	uint32_t block_picks[BOLT_MOST_DRAFTERS * BOLT_SLOTS], *context_picks;
	int32_t proposed[BOLT_MOST_DRAFTERS * BOLT_SLOTS]; /* by the last pass */
};

struct bolt_drafting *bolt_drafting_open(const struct bolt_plan *plan, const struct bolt_forward *forward,
                                         struct bolt_buffer *pool, struct bolt_error *e);
void bolt_drafting_close(struct bolt_drafting *d);

/*
 * Has the next pass propose what follows a sequence and its pending token.  Returns where in `proposed` that will be;
 * BOLT_INDIRECT() of those places can stand among the same pass's tokens.
 */
uint32_t bolt_drafting_ask(struct bolt_drafting *d, const struct bolt_sequence *s, int32_t pending,
                           const struct bolt_sampling *sampling);

/* Has it read those rows of one of the model's spans that will be in its window at position `horizon`, or later. */
void bolt_drafting_follow(struct bolt_drafting *d, const struct bolt_span *span, size_t horizon);

/* The three steps of a pass, around the model's own.  The first also sets the model's taps. */
void bolt_drafting_before(struct bolt_drafting *d, struct bolt_forward *forward);
void bolt_drafting_after(struct bolt_drafting *d);
/* Empties the batches, once the pass has been recorded.  Returns the number of its proposals. */
size_t bolt_drafting_reset_batches(struct bolt_drafting *d);
