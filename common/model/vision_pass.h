/*
 * The vision encoder's pass, in steps.  Between two steps the residual is in host memory and nothing is on the device,
 * so the encoder borrows the model's work buffer, and replies can go on meanwhile.  Weights that have no place on a
 * card cross into that buffer too, a block at a time.
 */
#pragma once

#include "model/vision.h"

struct bolt_vision_pass {
	const struct bolt_vision *vision;
	struct bolt_device *device;
	struct bolt_buffer *work;
	size_t work_bytes;
	uint32_t most_rows; /* of a batch */
};

/* Some pictures of one size. */
struct bolt_pictures {
	struct bolt_grid grid;
	size_t count;
	bool pairs;
	const float *patches;
	float *residual; /* [count][patches, then the prefix][width] */
	float *rows;     /* [count][patches / 4][out] */
};

void bolt_vision_limits(const struct bolt_vision *v, struct bolt_limits *limits);
/* The least that the work buffer must have, and what the matrices take if they are resident. */
size_t bolt_vision_work_bytes(const struct bolt_vision *v, const struct bolt_ops *ops, uint32_t most_rows);
size_t bolt_vision_bytes(const struct bolt_vision *v, const struct bolt_ops *ops);

/* It may be called again after a failure. */
int bolt_vision_place(struct bolt_vision *v, struct bolt_device *device, bool resident, struct bolt_error *e);

/* The patches' product, the blocks, and the projector. */
static inline uint32_t bolt_vision_steps(const struct bolt_vision *v)
{
	return v->shape.blocks + 2;
}

int bolt_vision_step(const struct bolt_vision_pass *p, const struct bolt_pictures *pictures, uint32_t step,
                     struct bolt_error *e);
