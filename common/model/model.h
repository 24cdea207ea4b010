/* A model's weights: first found and checked in its files, then placed on a device. */
#pragma once

#include "model/drafter.h"
#include "model/tensors.h"
#include "model/vision_pass.h"

struct bolt_layer {
	struct bolt_weight parts[BOLT_PART_COUNT];
	/* Where its share starts: of a sequence's recurrent state, of one saved draft row, of a page of the cache. */
	size_t state, draft_row, cache;
};

struct bolt_model {
	struct bolt_shape shape;
	struct bolt_drafter *drafter;     /* or NULL */
	const struct bolt_vision *vision; /* lent, so that its limits count; or NULL */
	const struct bolt_ops *backend;   /* NULL until the model is placed */
	bool eight_bit_cache;
	size_t state_bytes, draft_row_bytes, page_bytes;
	struct bolt_layer layers[]; /* then the trunk */
};

/* It reads little more than the headers, and borrows the store. */
struct bolt_model *bolt_model_open(const struct bolt_store *store, bool eight_bit_cache, struct bolt_error *e);
void bolt_model_close(struct bolt_model *m);

/* Lends it a drafter, or none, whose state, limits and weights then count as the model's. */
void bolt_model_attach(struct bolt_model *m, struct bolt_drafter *drafter);

/* The members of the limits that the model decides. */
void bolt_model_limits(const struct bolt_model *m, struct bolt_limits *limits);

/* How many distinct experts `row_count` rows use on average, if each selects experts_per_token of them at random. */
static inline double bolt_get_expected_expert_count(double expert_count, uint32_t experts_per_token, uint32_t row_count)
{
	return expert_count * (1 - pow(1 - experts_per_token / expert_count, row_count));
}

/* Bytes of weights on a device.  The embedding table is in neither, unless it is the head too. */
struct bolt_model_bytes {
	size_t dense, experts;
};

/* Lets the CPU repack the layers' dense matrices.  In placement.c, as are the next three. */
void bolt_model_repack(struct bolt_model *m);
struct bolt_model_bytes bolt_model_bytes(const struct bolt_model *m, const struct bolt_ops *ops);

/* The bytes that a pass reads of `matrix`, without padding: its size in the file, or less once the model is placed. */
size_t bolt_model_get_matrix_bytes(const struct bolt_model *m, const struct bolt_matrix *matrix);

/* The least that a pass must move, without a drafter, if its rows choose their experts at random. */
double bolt_model_traffic(const struct bolt_model *m, uint32_t rows, uint32_t sequences, size_t depth);

/* What to do with the file's pages of a matrix that has been placed. */
enum bolt_pages { BOLT_KEEP_PAGES, BOLT_UNMAP_PAGES, BOLT_EVICT_PAGES };

/* All that is dense, and as many routed experts as `bytes` allows, become resident on the device. */
int bolt_model_place(struct bolt_model *m, struct bolt_device *device, struct bolt_model_bytes bytes,
                     enum bolt_pages pages, struct bolt_error *e);

static inline const struct bolt_layer *bolt_model_trunk(const struct bolt_model *m)
{
	return &m->layers[m->shape.layer_count];
}
