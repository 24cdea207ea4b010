/* A stand-in: a GGUF with Bolt's layout, types and ranges of values, and random weights.  It costs what Bolt costs. */
#pragma once

#include <stdatomic.h>

#include "base/progress.h"
#include "model/shape.h"

struct bolt_standin {
	uint32_t layers;       /* Bolt's first so many, starting again after the 88th */
	uint32_t hidden;       /* a multiple of 256; the other widths follow from it */
	uint32_t experts;      /* in the layer that has most; the others keep Bolt's proportions */
	uint32_t expert_width; /* likewise, rounded up to 256 */
	uint32_t vocab;        /* more than the 1,256 control tokens and bytes */
	uint64_t seed;
	bool pinned; /* every token takes the same experts, so that rounding cannot change a route */
	bool hollow; /* only the header is written, into a file that exists; the tensors are a hole */
};

/* Fills in the members that are 0 from "tiny", "slice" or "full". */
int bolt_standin_preset(struct bolt_standin *s, const char *name, struct bolt_error *e);

/* It gives up, leaving nothing, once `stop` is set. */
int bolt_standin_write(const struct bolt_standin *s, const char *path, const atomic_bool *stop, struct bolt_error *e);

/* The same for a LiLiCorr drafter that goes with it.  In standin_drafter.c. */
int bolt_standin_write_drafter(const struct bolt_standin *s, const char *path, const atomic_bool *stop,
                               struct bolt_error *e);
/* And for a vision file.  In standin_vision.c. */
int bolt_standin_write_vision(const struct bolt_standin *s, const char *path, const atomic_bool *stop,
                              struct bolt_error *e);

/* What the three share, in standin_file.c.  The caller fills in the first six, and puts the keys in the header. */
struct bolt_standin_file {
	struct bolt_gguf_writer header;
	uint64_t seed;
	const atomic_bool *stop;
	struct bolt_error *e;
	bool hollow;
	bool truncates_to_bf16; /* F32 matrices get values that are exact in BF16 */

	struct bolt_new_file file;
	struct bolt_progress progress;
	uint64_t total; /* 0 while tensors are only being declared */
	int status;
};

/* Calls put_tensors() twice, for the header and for the data. */
int bolt_standin_file_write(struct bolt_standin_file *f, const char *path,
                            void (*put_tensors)(struct bolt_standin_file *, void *), void *context);
/* A vector's `size` has three numbers.  An element is made from a u in (0, 1). */
void bolt_standin_vector(struct bolt_standin_file *f, const char *name, const uint64_t *size, uint32_t rank,
                         double (*element)(const void *context, size_t index, double u), const void *context);
void bolt_standin_matrix(struct bolt_standin_file *f, const char *name, const char *scale_name, enum bolt_type type,
                         const uint64_t *size, uint32_t rank, float rms);

/* Random blocks of any type.  In standin_values.c, as are the next three. */
void bolt_random_blocks(enum bolt_type type, void *blocks, size_t count, float rms, uint64_t *seed);
void bolt_truncate_to_bf16(float *values, size_t count);

/* NVFP4 blocks have scales as large as real ones, whatever was asked: this tensor scale then gives the RMS. */
float bolt_random_scale(enum bolt_type type, float rms);

/* EXL3 takes 2 * (outs + ins) bytes after its tiles. */
struct bolt_matrix bolt_random_matrix(void *data, enum bolt_type type, uint32_t outs, uint32_t ins, float rms,
                                      uint64_t *seed);

/* A made-up vocabulary with Bolt's control tokens and bytes at their ids.  In standin_vocab.c. */
void bolt_standin_vocab(struct bolt_gguf_writer *w, uint32_t size);
