/*
 * Attention on vectors.  See vector.h.  Both products multiply 16-bit integers, which x86 does twice as fast as floats.
 * Each query, key, value and row of weights has a scale of its own, and is rounded about as finely as the cache is.
 * A word pairs element i of such a row with element i + n / 2.
 */
#pragma once

#include "kernels/cpu/vector_softmax.h"

enum {
	TILE_QUERIES = 4,
	HALF_PAGE = BOLT_PAGE_TOKENS / 2,
	LENGTH = 32760, /* of a rounded query, key or row of weights */
	VALUE_MOST = 8191,
};

/* By Cauchy and Schwarz, a page's weights add up to at most 8 lengths; rounding may add a half to each. */
static_assert(BOLT_PAGE_TOKENS == 64 && (8 * LENGTH + 32) * (int64_t)VALUE_MOST <= INT32_MAX, "a sum could overflow");

INLINE vfloat round_pairs(vfloat first, vfloat first_factor, vfloat second, vfloat second_factor)
{
	const vfloat whole = splat(0x1.8p23f);

	return (vfloat)(((vword)fused(first, first_factor, whole) & 0xffff) | (vword)fused(second, second_factor, whole)
	                                                                              << 16);
}

/* A row of zeros gets a scale too, and one that is not finite gets a scale that is not. */
INLINE float scale_of_squares(float squares)
{
	return sqrtf(squares + 1e-36f) * (1.0f / LENGTH);
}

/* In place.  The scale follows the words. */
INLINE void round_to_pairs(float *x, size_t n)
{
	vfloat squares = { 0 };

	for (size_t i = 0; i < n; i += LANES)
		squares = fused(load(x + i), load(x + i), squares);
	const float scale = scale_of_squares(lane_sum(squares));
	const vfloat factor = splat(1 / scale);
	for (size_t i = 0; i < n / 2; i += LANES)
		store_some(x + i, n / 2 - i,
		           round_pairs(load(x + i), factor, load_some(x + n / 2 + i, n / 2 - i, 0), factor));
	x[n / 2] = scale;
}

static void round_query(float *q, size_t width)
{
	round_to_pairs(q, width);
}

static void round_keys(struct rounded_page *page, const uint16_t *keys, size_t width)
{
	const size_t half = width / 2 * BOLT_PAGE_TOKENS;
	vfloat squares[BOLT_PAGE_TOKENS / LANES] = { 0 };
	float factors[BOLT_PAGE_TOKENS];

	for (size_t at = 0; at < 2 * half; at += BOLT_PAGE_TOKENS) {
		UNROLL
		for (size_t v = 0; v < LEN(squares); v++) {
			const vfloat key = load_f16(keys + at + v * LANES);
			squares[v] = fused(key, key, squares[v]);
		}
	}
	memcpy(factors, squares, sizeof factors);
	for (size_t t = 0; t < BOLT_PAGE_TOKENS; t++)
		factors[t] = 1 / (page->key_scales[t] = scale_of_squares(factors[t]));
	for (size_t at = 0; at < half; at += BOLT_PAGE_TOKENS) {
		UNROLL
		for (size_t t = 0; t < BOLT_PAGE_TOKENS; t += LANES)
			store(page->keys + at + t, round_pairs(load_f16(keys + at + t), load(factors + t),
			                                       load_f16(keys + half + at + t), load(factors + t)));
	}
}

static void round_values(struct rounded_page *page, const uint16_t *values, size_t width)
{
	int16_t sizes[BOLT_PAGE_TOKENS];
	float factors[BOLT_PAGE_TOKENS];

	/* Compared as integers, a NaN is the largest. */
	for (size_t t = 0; t < BOLT_PAGE_TOKENS; t++) {
		int16_t size = 1;
		for (size_t i = 0; i < width; i++) {
			const int16_t bits = (int16_t)(values[t * width + i] & 0x7fff);
			size = (int16_t)(bits > size ? bits : size);
		}
		sizes[t] = size;
	}
	for (size_t t = 0; t < BOLT_PAGE_TOKENS; t += LANES) {
		store(page->value_scales + t, load_f16(sizes + t) * (1.0f / VALUE_MOST));
		store(factors + t, (float)VALUE_MOST / load_f16(sizes + t));
	}
	for (size_t t = 0; t < HALF_PAGE; t++) {
		const vfloat first = splat(factors[t]), second = splat(factors[t + HALF_PAGE]);
		for (size_t at = t * width; at < (t + 1) * width; at += LANES)
			store(page->values + at, round_pairs(load_f16(values + at), first,
			                                     load_f16(values + HALF_PAGE * width + at), second));
	}
}

/* y[queries][width] = a[queries][depth] b[depth][width], in words, where each row of a is as round_to_pairs() left it.
 */
struct pair_product {
	float *y;
	const float *keep;   /* [queries]: y times this is added; or NULL, and then */
	const float *scales; /* [width] are those of b's columns */
	const float *a;
	const uint32_t *b;
	size_t width, depth;
};

INLINE void pair_tile(struct pair_product p, size_t queries, size_t i, size_t vectors)
{
	vint sum[TILE_QUERIES][TILE_WIDTH + 1] = { 0 };

	for (size_t d = 0; d < p.depth; d++) {
		UNROLL
		for (size_t q = 0; q < queries; q++) {
			UNROLL
			for (size_t v = 0; v < vectors; v++)
				sum[q][v] = dot_pairs(sum[q][v], (vword)load(p.b + d * p.width + i + v * LANES),
				                      load_word(p.a + q * 2 * p.depth + d));
		}
	}
	UNROLL
	for (size_t q = 0; q < queries; q++) {
		const float scale = p.a[(2 * q + 1) * p.depth];
		UNROLL
		for (size_t v = 0; v < vectors; v++) {
			float *y = p.y + q * p.width + i + v * LANES;
			const vfloat product = to_float(sum[q][v]) * scale;
			store(y, p.scales ? product * load(p.scales + i + v * LANES)
			                  : fused(load(y), splat(p.keep[q]), product));
		}
	}
}

INLINE void pair_multiply(struct pair_product p, size_t queries)
{
	const size_t step = (size_t)TILE_WIDTH * LANES;
	size_t i = 0;

	if (p.width == step + LANES) { /* the vision encoder's heads */
		pair_tile(p, queries, 0, TILE_WIDTH + 1);
		return;
	}
	for (; i + step <= p.width; i += step)
		pair_tile(p, queries, i, TILE_WIDTH);
	for (; i < p.width; i += LANES)
		pair_tile(p, queries, i, 1);
}

/* Turns scores into weights for the rounded values.  A step is done for all queries together, to hide its latency. */
INLINE void weigh(const struct attend *a, size_t first, size_t queries, float (*w)[BOLT_PAGE_TOKENS], float *shrink,
                  size_t from, size_t to)
{
	float *top = a->out.top + first, *total = a->out.total + first;

	for (size_t q = 0; q < queries; q++) {
		const float now = largest(w[q] + from, to - from);
		shrink[q] = now > top[q] ? expf(top[q] - now) : 1;
		top[q] = MAX(now, top[q]);
	}
	for (size_t q = 0; q < queries; q++) {
		total[q] = total[q] * shrink[q] + exponentiate(w[q] + from, w[q] + from, to - from, top[q], 1);
		for (size_t t = from; t < to; t++)
			w[q][t] *= a->page->value_scales[t];
		memset(w[q], 0, from * sizeof **w);
		memset(w[q] + to, 0, (BOLT_PAGE_TOKENS - to) * sizeof **w);
	}
	for (size_t q = 0; q < queries; q++)
		round_to_pairs(w[q], BOLT_PAGE_TOKENS);
}

/* The whole page is scored; what lies outside from and to may be anything, and gets no weight. */
INLINE void attend_queries(const struct attend *a, size_t first, size_t queries)
{
	const struct rounded_page *page = a->page;
	const size_t width = a->width;
	alignas(64) float weight[TILE_QUERIES][BOLT_PAGE_TOKENS];
	float shrink[TILE_QUERIES];

	pair_multiply((struct pair_product){ weight[0], NULL, page->key_scales, a->q + first * width, page->keys,
	                                     BOLT_PAGE_TOKENS, width / 2 },
	              queries);
	if (a->to - a->from == BOLT_PAGE_TOKENS)
		weigh(a, first, queries, weight, shrink, 0, BOLT_PAGE_TOKENS);
	else
		weigh(a, first, queries, weight, shrink, a->from, a->to);
	pair_multiply((struct pair_product){ a->out.sum + first * width, shrink, NULL, weight[0], page->values, width,
	                                     HALF_PAGE },
	              queries);
}

static void attend(const struct attend *a)
{
	size_t q = 0;

	if (a->page->source != a->keys) {
		a->page->source = a->keys;
		round_keys(a->page, a->keys, a->width);
		round_values(a->page, a->values, a->width);
	}
	for (; q + TILE_QUERIES <= a->queries; q += TILE_QUERIES)
		attend_queries(a, q, TILE_QUERIES);
	if (a->queries - q == 3)
		attend_queries(a, q, 3);
	else if (a->queries - q == 2)
		attend_queries(a, q, 2);
	else if (a->queries - q == 1)
		attend_queries(a, q, 1);
}
