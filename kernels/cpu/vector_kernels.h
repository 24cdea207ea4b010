/* The kernels of kernels.h on vectors, other than attention and the products.  See vector.h. */
#pragma once

#include "kernels/cpu/vector_attention.h"
#include "kernels/cpu/vector_product.h"

INLINE vfloat silu(vfloat x)
{
	return x / (1 + exponential(-x));
}

static void gate(float *y, const float *x, const float *g, size_t n)
{
	for (size_t i = 0; i < n; i += LANES)
		store_some(y + i, n - i, load_some(x + i, n - i, 0) * silu(load_some(g + i, n - i, 0)));
}

static void norm(float *y, const float *x, const float *gain, size_t n, float epsilon)
{
	vfloat squares = { 0 };

	for (size_t i = 0; i < n; i += LANES) {
		vfloat v = load_some(x + i, n - i, 0);
		squares += v * v;
	}
	float scale = 1 / sqrtf(lane_sum(squares) / (float)n + epsilon);
	for (size_t i = 0; i < n; i += LANES)
		store_some(y + i, n - i, load_some(x + i, n - i, 0) * scale * load_some(gain + i, n - i, 0));
}

static void sigmoid(float *y, const float *x, size_t n)
{
	for (size_t i = 0; i < n; i += LANES)
		store_some(y + i, n - i, 1 / (1 + exponential(-load_some(x + i, n - i, 0))));
}

/* The normal distribution's tail is from Abramowitz and Stegun, 26.2.17: within 1e-7. */
static void gelu(float *y, const float *x, size_t n)
{
	static const float series[] = { -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0 };

	for (size_t i = 0; i < n; i += LANES) {
		const vfloat v = load_some(x + i, n - i, 0), size = larger(-v, v),
		             t = 1 / fused(size, splat(0.2316419f), splat(1));
		vfloat sum = splat(1.330274429f);
		UNROLL
		for (size_t j = 0; j < LEN(series); j++)
			sum = fused(sum, t, splat(series[j]));
		store_some(y + i, n - i,
		           fused(size * -0.39894228f, sum * exponential(v * v * -0.5f), larger(splat(0), v)));
	}
}

static void convolve(float *y, const float *const *x, const float *weights, size_t stride, size_t taps,
                     const float *bias, size_t n)
{
	for (size_t i = 0; i < n; i += LANES) {
		vfloat sum = load_some(bias + i, n - i, 0);
		for (size_t t = 0; t < taps; t++)
			sum = fused(load_some(weights + t * stride + i, n - i, 0), load_some(x[t] + i, n - i, 0), sum);
		store_some(y + i, n - i, silu(sum));
	}
}

enum { SCAN_ROWS = 4 };

/* One vector of a head's width, through `rows` rows for one reading and writing of its state. */
INLINE void scan_lanes(const struct scan *s, size_t i, size_t row, size_t rows)
{
	const size_t stride = s->stride, at = row * stride, state_width = s->state_width;
	const float *b = s->b + at, *c = s->c + at;
	float *state = s->state + (i - i % BOLT_WIDTH_UNIT) * state_width + i % BOLT_WIDTH_UNIT;
	vfloat decay[SCAN_ROWS], x[SCAN_ROWS], y[SCAN_ROWS];

	UNROLL
	for (size_t r = 0; r < rows; r++) {
		vfloat input = load(s->x + at + r * stride + i);
		decay[r] = splat(s->decay[at + r * stride]);
		x[r] = input * s->step[at + r * stride];
		y[r] = input * s->d;
	}
	for (size_t n = 0; n < state_width; n++, state += BOLT_WIDTH_UNIT) {
		vfloat v = load(state);
		if (rows == 1)
			__builtin_prefetch(state + 1024, 1);
		UNROLL
		for (size_t r = 0; r < rows; r++) {
			v = fused(v, decay[r], x[r] * b[r * stride + n]);
			y[r] = fused(v, splat(c[r * stride + n]), y[r]);
		}
		store(state, v);
	}
	if (!s->y)
		return;
	UNROLL
	for (size_t r = 0; r < rows; r++)
		store(s->y + (row + r) * s->y_stride + i, y[r]);
}

static void scan(const struct scan *s)
{
	size_t row = 0;

	for (; row + SCAN_ROWS <= s->rows; row += SCAN_ROWS)
		for (size_t i = 0; i < s->width; i += LANES)
			scan_lanes(s, i, row, SCAN_ROWS);
	for (; row < s->rows; row++)
		for (size_t i = 0; i < s->width; i += LANES)
			scan_lanes(s, i, row, 1);
}

static void use_vector_kernels(struct cpu_kernels *k)
{
	make_tables();
	k->product = (struct product_kernels){ prepare, multiply };
	k->gate = gate;
	k->norm = norm;
	k->sigmoid = sigmoid;
	k->gelu = gelu;
	k->exponentiate = exponentiate;
	k->largest = largest;
	k->convolve = convolve;
	k->scan = scan;
	k->round_query = round_query;
	k->attend = attend;
}
