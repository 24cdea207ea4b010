/* The forward pass: prompts, replies and drafts of any number of sequences, on any device. */
#pragma once

#include "model/model.h"

/* Receives the residual that leaves a layer, for every row. */
struct bolt_tap {
	uint32_t layer;
	struct bolt_rows to;
};

struct bolt_forward {
	const struct bolt_model *model;
	struct bolt_device *device;
	const struct bolt_limits *limits;
	struct bolt_buffer *work; /* of bolt_forward_bytes() */
	struct bolt_rows logits;  /* receives a row for each of the batch's picks */
	const struct bolt_tap *taps;
	size_t tap_count;
};

size_t bolt_forward_bytes(const struct bolt_model *m, const struct bolt_limits *limits);

/* Told before each layer what share of a long pass is done.  False abandons the pass. */
struct bolt_watcher {
	bool (*go_on)(void *context, double done);
	void *context;
};

/*
 * Begins the batch, and leaves the pass for the caller to end.  `watcher` may be NULL.  False if that abandoned it,
 * after which the recurrent state of the batch's sequences is meaningless.
 */
bool bolt_forward(const struct bolt_forward *f, const struct bolt_batch *batch, const struct bolt_watcher *watcher);

/* Rows are kept off powers of two, or all of a column would compete for a few lines of cache. */
static inline size_t bolt_stride_for(size_t width)
{
	return roundup(width, 32) + 16;
}

/* The next rows of a buffer, of which `used` floats are taken. */
static inline struct bolt_rows bolt_take_rows(struct bolt_buffer *buffer, size_t *used, size_t rows, size_t width)
{
	const struct bolt_rows taken = { buffer, *used, bolt_stride_for(width) };

	*used += taken.stride * rows;
	return taken;
}
