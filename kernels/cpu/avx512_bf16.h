/*
 * BF16 weights times inputs that are rounded to BF16, at twice the rate of floats.  Each lane is one output, so a run
 * of the strip's weights is transposed first, and then serves every row from the first-level cache.
 */
#pragma once

#define WITH_BF16 __attribute__((target("avx512bf16")))

enum { RUN_PAIRS = 160, COARSE_ROWS = 12 };

/* Rows are stored [run][row][pair]. */
WITH_BF16 static void prepare_coarse(enum bolt_type type, void *to, const float *x, size_t ins, size_t row, size_t rows)
{
	(void)type;
	for (size_t first = 0; first < ins / 2; first += RUN_PAIRS) {
		const size_t pairs = MIN(ins / 2 - first, RUN_PAIRS);
		uint32_t *run = (uint32_t *)to + first * rows + row * pairs;
		for (size_t i = 0; i < pairs; i += LANES, x += 32)
			store(run + i, (vfloat)_mm512_cvtne2ps_pbh(load(x + LANES), load(x)));
	}
}

WITH_BF16 INLINE void coarse_tile(float *y, const vword w[TILES][RUN_PAIRS], const uint32_t *x, size_t pairs,
                                  size_t rows, const uint8_t **ahead)
{
	vfloat sum[COARSE_ROWS][TILES];

	UNROLL
	for (size_t r = 0; r < rows; r++) {
		UNROLL
		for (size_t t = 0; t < TILES; t++)
			sum[r][t] = load(y + r * STRIP + t * LANES);
	}
	for (size_t first = 0; first < pairs; first += 4) {
		fetch(ahead, 64);
		UNROLL
		for (size_t i = 0; i < 4; i++) {
			UNROLL
			for (size_t r = 0; r < rows; r++) {
				const __m512i both = _mm512_set1_epi32(load_word(x + r * pairs + first + i));
				UNROLL
				for (size_t t = 0; t < TILES; t++)
					sum[r][t] =
					        _mm512_dpbf16_ps(sum[r][t], (__m512bh)w[t][first + i], (__m512bh)both);
			}
		}
	}
	UNROLL
	for (size_t r = 0; r < rows; r++) {
		UNROLL
		for (size_t t = 0; t < TILES; t++)
			store(y + r * STRIP + t * LANES, sum[r][t]);
	}
}

WITH_BF16 INLINE void coarse_run(const struct strip *s, size_t first, size_t pairs)
{
	const uint32_t *x = (const uint32_t *)s->x + first * s->rows;
	const uint8_t *ahead = s->ahead + 4 * first * STRIP;
	vword w[TILES][RUN_PAIRS];
	size_t row = 0;

	for (size_t t = 0; t < TILES; t++)
		for (size_t i = 0; i < pairs; i += 8)
			columns(w[t] + i, s->weights + t * LANES * s->row_bytes + 4 * (first + i), s->row_bytes);
	for (; row + COARSE_ROWS <= s->rows; row += COARSE_ROWS)
		coarse_tile(s->y + row * STRIP, w, x + row * pairs, pairs, COARSE_ROWS, &ahead);
	for (; row + 8 <= s->rows; row += 8)
		coarse_tile(s->y + row * STRIP, w, x + row * pairs, pairs, 8, &ahead);
	for (; row + 4 <= s->rows; row += 4)
		coarse_tile(s->y + row * STRIP, w, x + row * pairs, pairs, 4, &ahead);
	for (; row < s->rows; row++)
		coarse_tile(s->y + row * STRIP, w, x + row * pairs, pairs, 1, &ahead);
}

WITH_BF16 static void multiply_coarse(const struct strip *s)
{
	size_t first = 0;

	memset(s->y, 0, s->rows * STRIP * sizeof *s->y);
	for (; first + RUN_PAIRS <= s->ins / 2; first += RUN_PAIRS)
		coarse_run(s, first, RUN_PAIRS);
	if (first < s->ins / 2)
		coarse_run(s, first, s->ins / 2 - first);
}
