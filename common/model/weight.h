/* One of a model's weights, and finding it in a file. */
#pragma once

#include "format/store.h"
#include "kernels/ops.h"

enum bolt_form { BOLT_VECTOR, BOLT_MATRIX, BOLT_STACK };

enum { BOLT_NAME_MAX = 128 };

struct bolt_weight {
	struct bolt_matrix *matrices; /* one, or one for each expert; NULL for a vector, or a part that is absent */
	size_t matrix_count;
	void *blocks;  /* what the matrix points to, if the file has it in another layout */
	float *values; /* a vector, or a matrix's bias; in the form that ops.h asks for */
	size_t value_count;
	struct bolt_buffer *vector; /* the same, once placed */
};

struct bolt_finder {
	const struct bolt_store *store;
	/* Spells the wanted tensor's name.  A matrix's ends in `suffix`, such as "scale"; NULL means "weight". */
	void (*spell)(const struct bolt_finder *f, char name[BOLT_NAME_MAX], uint32_t expert, const char *suffix);
	char name[BOLT_NAME_MAX]; /* last looked for */
};

const struct bolt_tensor *bolt_find_tensor(struct bolt_finder *f, uint32_t expert, const char *suffix);

/* For free(3).  A `t` of NULL was looked for last.  Formats fold a vector in different ways, so only its length counts.
 */
float *bolt_read_values(const struct bolt_finder *f, const struct bolt_tensor *t, size_t count, struct bolt_error *e);

/* `size` is inputs, outputs and experts.  A matrix takes its scale and its bias too, if the file has them. */
int bolt_weight_bind(struct bolt_weight *w, struct bolt_finder *f, enum bolt_form form, const uint64_t size[3],
                     struct bolt_error *e);
/* Of a vector that has rows of this width.  Files keep a channel's taps together, and kernels a tap's channels. */
int bolt_weight_transpose(struct bolt_weight *w, size_t width, struct bolt_error *e);
/* Moves its values, if it still has any, to the device. */
int bolt_weight_place_vector(struct bolt_weight *w, struct bolt_device *device, struct bolt_error *e);
void bolt_weight_free(struct bolt_weight *w);

/* In packed.c.  1 if it is in one of a checkpoint's packed forms, and 0 if not. */
int bolt_bind_packed(struct bolt_finder *f, const uint64_t *size, struct bolt_matrix *m, uint32_t expert,
                     struct bolt_error *e);

/* A checkpoint keeps NVFP4's codes apart from its scales, which are then `in_scales`.  No kernel takes that. */
static inline bool bolt_matrix_is_apart(const struct bolt_matrix *m)
{
	return m->type == BOLT_NVFP4 && m->in_scales;
}

void bolt_gather_nvfp4(struct bolt_nvfp4 *to, const struct bolt_matrix *m, size_t row, size_t rows);
/* Gives back the file's pages of those rows, however it is stored. */
void bolt_release_rows(const struct bolt_matrix *m, size_t row, size_t rows, bool evict);
/* Makes blocks of those that are apart. */
int bolt_weight_gather(struct bolt_weight *w, struct bolt_error *e);
