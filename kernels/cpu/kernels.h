/*
 * The inner loops of the CPU back end.  plain.c defines each of them; a file for an instruction set replaces entries.
 * A kernel runs on one thread, allocates nothing and needs no alignment.
 */
#pragma once

#include "kernels/ops.h"

enum {
	STRIP = 32,       /* outputs of one multiply() */
	BLOCK_ROWS = 128, /* its most rows: their sums stay in the first-level cache */
};

enum { WIDE_IQ2_BYTES = 104 };

/* Of a block after repack(); 0 for a type that gains too little by it. */
static inline size_t repacked_bytes(enum bolt_type type)
{
	if (type == BOLT_NVFP4 || type == BOLT_Q4_K || type == BOLT_Q6_K)
		return roundup(bolt_type_info(type).bytes, 4);
	return type == BOLT_IQ2_XXS ? WIDE_IQ2_BYTES : 0;
}

/* y[rows][STRIP] = W x, for `outs` rows of a matrix as its file holds them.  For EXL3, `row_bytes` leads to the next 16
 * inputs. */
struct strip {
	enum bolt_type type;
	const uint8_t *weights;
	const uint8_t *ahead; /* the strip that comes next, to be fetched meanwhile */
	size_t row_bytes, outs, ins, rows;
	const void *x; /* as prepare() left it */
	float *y;
};

/* One head's recurrence over some rows. */
struct scan {
	float *state; /* [width / 16][state_width][16] */
	size_t width, state_width, rows;
	const float *x, *b, *c, *step, *decay; /* all with this stride: */
	size_t stride;
	float d;
	float *y; /* or NULL */
	size_t y_stride;
};

/* A softmax-weighted sum in the making, for several queries: the result is sum / total. */
struct partial {
	float *top;   /* [queries] the largest score so far, to which the other two are scaled */
	float *total; /* [queries] */
	float *sum;   /* [queries][width] */
};

/* A page in the form that attend() wants, kept for the next rows that see it. */
struct rounded_page {
	alignas(64) uint32_t keys[BOLT_MAX_HEAD_WIDTH / 2 * BOLT_PAGE_TOKENS];
	uint32_t values[BOLT_PAGE_TOKENS / 2 * BOLT_MAX_HEAD_WIDTH];
	float key_scales[BOLT_PAGE_TOKENS], value_scales[BOLT_PAGE_TOKENS];
	const uint16_t *source; /* NULL at first */
};

/* Takes keys `from` to `to` - 1 of one page into a partial. */
struct attend {
	const float *q; /* [queries][width], scaled, and then as round_query() left them */
	size_t queries, width, from, to;
	const uint16_t *keys;   /* [width][BOLT_PAGE_TOKENS] */
	const uint16_t *values; /* [BOLT_PAGE_TOKENS][width] */
	struct partial out;
	struct rounded_page *page;
};

struct product_kernels {
	/* Puts x[ins] in as one row of `rows`, in the form that multiply() wants: at most ins * 4 bytes a row. */
	void (*prepare)(enum bolt_type type, void *to, const float *x, size_t ins, size_t row, size_t rows);
	void (*multiply)(const struct strip *s);
};

struct cpu_kernels {
	const char *name;
	/* Only the plain pair takes fewer outputs than STRIP, or inputs that are no multiple of 32. */
	struct product_kernels product;
	struct product_kernels coarse; /* for BF16, where inputs may be rounded to it; or NULLs */
	/* Where unpacking is slower than memory: a strip in a quicker form, and the pair for that form.  Or NULLs. */
	void (*repack)(enum bolt_type type, void *to, const uint8_t *strip, size_t ins);
	struct product_kernels repacked;
	/* y = x * silu(gate).  In this and the next four, y may be x. */
	void (*gate)(float *y, const float *x, const float *gate, size_t n);
	/* y = x / rms(x) * gain */
	void (*norm)(float *y, const float *x, const float *gain, size_t n, float epsilon);
	void (*sigmoid)(float *y, const float *x, size_t n);
	void (*gelu)(float *y, const float *x, size_t n);
	/* y = exp((x - top) * scale), top being the largest x.  Returns their sum, which is NaN if any x is. */
	float (*exponentiate)(float *y, const float *x, size_t n, float top, float scale);
	float (*largest)(const float *x, size_t n);
	/* y = silu(bias + the sum over t of weights[t * stride] * x[t]) */
	void (*convolve)(float *y, const float *const *x, const float *weights, size_t stride, size_t taps,
	                 const float *bias, size_t n);
	void (*scan)(const struct scan *s);
	void (*round_query)(float *q, size_t width);
	void (*attend)(const struct attend *a);
};

extern const struct cpu_kernels bolt_cpu_plain;

void bolt_cpu_use_avx2(struct cpu_kernels *k), bolt_cpu_use_avxvnni(struct cpu_kernels *k);
void bolt_cpu_use_avx512(struct cpu_kernels *k), bolt_cpu_use_neon(struct cpu_kernels *k);

/* Fills k with the set of that name, or for NULL the fastest that this processor can run.  In variants.c. */
int bolt_cpu_kernels(struct cpu_kernels *k, const char *name, struct bolt_error *e);
