/* The vision encoder's weights: C-RADIO, which is a ViT, and the projector that follows it. */
#pragma once

#include "base/sight.h"
#include "model/weight.h"

struct bolt_vision_shape {
	uint32_t width, blocks, heads, mlp;
	uint32_t prefix; /* class and register rows */
	uint32_t side;   /* of the table of positions */
	uint32_t projector, out;
	float epsilon;
	struct bolt_sight sight;
};

/* Of the trunk, then of a block. */
enum bolt_vision_part {
	VIT_PATCH,
	VIT_PAIR_PATCH,
	VIT_POSITIONS,
	VIT_PREFIX,
	VIT_MERGE_NORM,
	VIT_PROJECTOR_UP,
	VIT_PROJECTOR_DOWN,
	VIT_ATTENTION_GAIN,
	VIT_ATTENTION_SHIFT,
	VIT_QUERY,
	VIT_KEY,
	VIT_VALUE,
	VIT_OUT,
	VIT_MLP_GAIN,
	VIT_MLP_SHIFT,
	VIT_UP,
	VIT_DOWN,
	VIT_PART_COUNT,
};

struct bolt_vision {
	struct bolt_vision_shape shape;
	struct bolt_weight blocks[][VIT_PART_COUNT]; /* the first has the trunk's too */
};

/* Whether it is a vision file, or a checkpoint that includes the encoder. */
bool bolt_has_vision(const struct bolt_store *store);

/* Refuses one whose rows are not of this width, unless that is 0.  It borrows the store. */
struct bolt_vision *bolt_vision_open(const struct bolt_store *store, uint32_t width, struct bolt_error *e);
void bolt_vision_close(struct bolt_vision *v);

/* In vision_shape.c. */
int bolt_vision_shape_read(struct bolt_vision_shape *s, const struct bolt_store *store, struct bolt_error *e);
void bolt_vision_shape_write(const struct bolt_vision_shape *s, struct bolt_gguf_writer *w);
/* Bolt's. */
extern const struct bolt_vision_shape bolt_usual_vision;

/* The table of its tensors. */
struct bolt_vision_tensor {
	enum bolt_vision_part part;
	uint32_t block;
	enum bolt_form form;
	enum bolt_type type; /* in NVIDIA's GGUF, like the next two */
	uint32_t rank;
	uint64_t stored[4];
	uint64_t size[3];
	bool biased;
};

/* Steps *t, which starts zeroed, to the next.  False after the last. */
bool bolt_vision_next_tensor(const struct bolt_vision_shape *s, struct bolt_vision_tensor *t);
const char *bolt_vision_name(char name[BOLT_NAME_MAX], enum bolt_vision_part part, uint32_t block, bool checkpoint,
                             const char *suffix);
