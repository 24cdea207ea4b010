/* A model, a drafter or a vision encoder, seen as the GGUF that would hold it. */
#pragma once

#include "model/model.h"
#include "model/vision.h"

/* One tensor of that GGUF. */
struct bolt_item {
	char name[BOLT_NAME_MAX];
	uint64_t size[4];
	uint32_t rank;
	const float *values; /* of a vector; or else */
	const struct bolt_matrix *matrices;
	size_t matrix_count;
	uint32_t rope_width;  /* if not 0, the two halves of each run of so many rows are to be interleaved */
	bool takes_scale;     /* other engines would apply its .scale */
	enum bolt_type usual; /* in NVIDIA's files */
	enum bolt_type type;  /* to be written */
};

struct bolt_source {
	const struct bolt_store *store;
	struct bolt_model *model; /* one of these three */
	struct bolt_drafter *drafter;
	struct bolt_vision *vision;
	struct bolt_item *items;
	size_t count;
};

/* `vision` asks for the encoder of a checkpoint that has a model too.  Close it even after a failure. */
int bolt_source_open(struct bolt_source *s, const struct bolt_store *store, bool vision, struct bolt_error *e);
void bolt_source_close(struct bolt_source *s);

/* A drafter takes the tokenizer of `model`, which must be the one that it drafts for.  The others ignore that. */
int bolt_source_keys(const struct bolt_source *s, const struct bolt_store *model, struct bolt_gguf_writer *w,
                     struct bolt_error *e);
