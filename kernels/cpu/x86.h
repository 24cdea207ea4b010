/* Primitives that AVX2 and AVX-512 share. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/vector.h"

INLINE float sum_of_8(__m256 v)
{
	__m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);

	x += _mm_movehl_ps(x, x);
	return x[0] + x[1];
}

INLINE float largest_of_8(__m256 v)
{
	__m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));

	x = _mm_max_ps(x, _mm_movehl_ps(x, x));
	return _mm_max_ss(x, _mm_movehdup_ps(x))[0];
}

/* Compared as integers, a NaN is the largest, and so reaches the result. */
INLINE __m256i larger_size(__m256 a, __m256 b)
{
	const __m256 sign = _mm256_set1_ps(-0.0f);

	return _mm256_max_epi32((__m256i)_mm256_andnot_ps(sign, a), (__m256i)_mm256_andnot_ps(sign, b));
}

/*
 * Rounds x[32] to 8 bits in one part or two, and gives the sum of each eight.  With an `order`, value 16h + i is
 * x[order[i] / 4 * 8 + 4h + order[i] % 4].
 */
INLINE void round_inputs(struct rounded *to, int32_t sums[4], const float *x, size_t parts, const uint8_t order[16])
{
	__m256 v[4];
	__m256i q[4];

	UNROLL
	for (size_t i = 0; i < 4; i++)
		v[i] = _mm256_loadu_ps(x + 8 * i);
	/* Even lanes come to hold the size of the first half, and odd lanes that of the second. */
	__m256i first = larger_size(v[0], v[1]), second = larger_size(v[2], v[3]);
	__m256i top = _mm256_max_epi32(_mm256_unpacklo_epi32(first, second), _mm256_unpackhi_epi32(first, second));
	top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
	top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
	if (parts == 1)
		top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1));
	__m256 size = _mm256_max_ps(_mm256_set1_ps(1e-30f), (__m256)top), factor = 127 / size;
	UNROLL
	for (size_t i = 0; i < 4; i++)
		q[i] = _mm256_cvtps_epi32(v[i] * (i < 2 ? _mm256_moveldup_ps(factor) : _mm256_movehdup_ps(factor)));
	_mm_storel_epi64((__m128i *)to->scale, _mm256_castsi256_si128((__m256i)(size * (1 / 127.0f))));

	/* Packing works within each half of a register: word k of half h now holds x[8k + 4h] and the next three. */
	__m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
	__m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
	__m128i fours = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
	_mm_storeu_si128((__m128i *)sums, _mm_madd_epi16(fours, _mm_set1_epi16(1)));
	if (order)
		bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)order)));
	else
		bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
	_mm256_storeu_si256((__m256i *)to->value, bytes);
}
