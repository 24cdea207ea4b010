/*
 * LiLiCorr, the drafter.  A backbone of a few attention layers reads some of the model's residuals, the model's head
 * gives candidates for seven tokens, and a small head of its own picks among them.
 */
#pragma once

#include "kernels/drafting.h"
#include "model/shape.h"
#include "model/weight.h"

enum { BOLT_MAX_DRAFTER_TAPS = 16 };

struct bolt_drafter_shape {
	uint32_t hidden, layers, heads, kv_heads, head_width, mlp, window, mask;
	uint32_t width, head_layers, head_heads, head_mlp, factor; /* of its head */
	float epsilon, rope_base, least_length, score_scale;
	uint32_t tap_count, taps[BOLT_MAX_DRAFTER_TAPS]; /* the model's layers that they leave */
};

/* Of the trunk; of a layer of the backbone, whose two sublayers each start with the same three; of one of the head. */
enum bolt_drafter_part {
	LILI_FC,
	LILI_CONTEXT_NORM,
	LILI_FINAL_NORM,
	LILI_TOKEN,
	LILI_PASSED,
	LILI_CONTEXT,
	LILI_FEATURE_GAIN,
	LILI_FEATURE_BIAS,
	LILI_FEATURE_UP,
	LILI_FEATURE_DOWN,
	LILI_RANKS,
	LILI_SLOTS,
	LILI_NODE_BIAS,
	LILI_NODE_NORM,
	LILI_ANCHOR_NORM,
	LILI_FACTOR,
	LILI_ENTERING,
	LILI_LEAVING,
	LILI_START,
	LILI_ATTENTION_NORM,
	LILI_ATTENTION_BASE,
	LILI_ATTENTION_MIX,
	LILI_MLP_NORM,
	LILI_MLP_BASE,
	LILI_MLP_MIX,
	LILI_QUERY,
	LILI_KEY,
	LILI_VALUE,
	LILI_QUERY_NORM,
	LILI_KEY_NORM,
	LILI_SINKS,
	LILI_OUT,
	LILI_GATE,
	LILI_UP,
	LILI_DOWN,
	LILI_HEAD_NORM,
	LILI_HEAD_QKV,
	LILI_HEAD_OUT,
	LILI_HEAD_MLP_NORM,
	LILI_HEAD_UP,
	LILI_HEAD_DOWN,
	LILI_PART_COUNT,
};

struct bolt_drafter {
	struct bolt_drafter_shape shape;
	size_t state; /* where its own starts in a sequence's */
	size_t weight_count;
	struct bolt_weight weights[]; /* [layers][LILI_PART_COUNT] */
};

/* By its settings, whatever the file is called. */
bool bolt_is_drafter(const struct bolt_store *store);

/* Refuses one that was not made for a model of this shape, if one is given.  It borrows the store. */
struct bolt_drafter *bolt_drafter_open(const struct bolt_store *store, const struct bolt_shape *target,
                                       struct bolt_error *e);
void bolt_drafter_close(struct bolt_drafter *d);

/* Raises the model's limits to its own, except for the rows. */
void bolt_drafter_limits(const struct bolt_drafter *d, struct bolt_limits *limits);

/* Its state is a ring of keys and values for each layer, with room for rows that may be taken back; then a trail. */
static inline uint32_t bolt_drafter_ring(const struct bolt_drafter_shape *s)
{
	return howmany(s->window + BOLT_MAX_DRAFT_ROWS, BOLT_PAGE_TOKENS);
}

static inline size_t bolt_drafter_ring_bytes(const struct bolt_drafter_shape *s)
{
	return bolt_drafter_ring(s) * bolt_attention_page_bytes(s->kv_heads, s->head_width, false);
}

static inline size_t bolt_drafter_state_bytes(const struct bolt_drafter *d)
{
	return d->shape.layers * bolt_drafter_ring_bytes(&d->shape) + sizeof(float) * BOLT_TRAIL_ROWS * d->shape.width;
}

/* In drafter_shape.c. */
int bolt_drafter_shape_read(struct bolt_drafter_shape *s, const struct bolt_store *store,
                            const struct bolt_shape *target, struct bolt_error *e);
void bolt_drafter_shape_write(const struct bolt_drafter_shape *s, struct bolt_gguf_writer *w);

/* The table of its tensors, in drafter_tensors.c. */
struct bolt_drafter_tensor {
	enum bolt_drafter_part part;
	uint32_t layer;
	enum bolt_form form;
	enum bolt_type type; /* in NVIDIA's GGUF, like the rank */
	uint32_t rank;
	uint64_t size[3];
	bool biased;
};

/* Steps *t, which starts zeroed, to the next.  False after the last. */
bool bolt_drafter_next_tensor(const struct bolt_drafter_shape *s, struct bolt_drafter_tensor *t);
const char *bolt_drafter_name(char name[BOLT_NAME_MAX], const struct bolt_drafter_shape *s,
                              const struct bolt_drafter_tensor *t, bool checkpoint, const char *suffix);
