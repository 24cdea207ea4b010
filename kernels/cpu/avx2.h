/* The primitives for AVX2 with FMA and F16C, all but dot_bytes() and dot_pairs().  avx512.c says what each one does. */
#pragma once

enum { LANES = 8 };

#include "kernels/cpu/x86.h"

enum { TILES = 1, TILE_ROWS = 2, TILE_WIDTH = 2 };

INLINE vfloat fused(vfloat a, vfloat b, vfloat c)
{
	return _mm256_fmadd_ps(a, b, c);
}

INLINE vfloat larger(vfloat a, vfloat b)
{
	return _mm256_max_ps(a, b);
}

INLINE vfloat smaller(vfloat a, vfloat b)
{
	return _mm256_min_ps(a, b);
}

INLINE float lane_sum(vfloat v)
{
	return sum_of_8(v);
}

INLINE float lane_largest(vfloat v)
{
	return largest_of_8(v);
}

INLINE vfloat load_f16(const void *from)
{
	return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE vfloat load_bf16(const void *from)
{
	return (vfloat)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

INLINE vfloat low_f16(vword v)
{
	__m256i low = (__m256i)(v & 0xffff);

	return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE vfloat round_to_f16(vfloat v)
{
	return _mm256_cvtph_ps(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vword gather(const void *from, vword offsets)
{
	return (vword)_mm256_i32gather_epi32(from, (__m256i)offsets, 1);
}

/* It uses the low nibble of each byte, whose top bit must be clear. */
INLINE vword shuffle(const uint8_t table[16], vword bytes)
{
	return (vword)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
	                                  (__m256i)bytes);
}

INLINE void look_up(vword *low, vword *high, const uint8_t table[16], vword bytes)
{
	*low = shuffle(table, bytes & 0x0f0f0f0f);
	*high = shuffle(table, bytes >> 4 & 0x0f0f0f0f);
}

/* Broadcasts and blends, since a gather instruction is several times slower on most of these processors. */
INLINE vword column(const uint8_t *from, size_t stride)
{
	__m256i pair[4];

	UNROLL
	for (size_t i = 0; i < 4; i++)
		pair[i] = _mm256_blend_epi32(_mm256_set1_epi32(load_word(from + 2 * i * stride)),
		                             _mm256_set1_epi32(load_word(from + (2 * i + 1) * stride)), 0xaa);
	return (vword)_mm256_blend_epi32(_mm256_blend_epi32(pair[0], pair[1], 0xcc),
	                                 _mm256_blend_epi32(pair[2], pair[3], 0xcc), 0xf0);
}

INLINE void columns(vword out[8], const uint8_t *from, size_t stride)
{
	UNROLL
	for (size_t i = 0; i < 8; i += 4) {
		__m256i pair[4];
		UNROLL
		for (size_t r = 0; r < 4; r++) {
			const uint8_t *row = from + r * stride + 4 * i;
			pair[r] = _mm256_loadu2_m128i((const void *)(row + 4 * stride), (const void *)row);
		}
		__m256i a = _mm256_unpacklo_epi32(pair[0], pair[1]), b = _mm256_unpacklo_epi32(pair[2], pair[3]);
		__m256i c = _mm256_unpackhi_epi32(pair[0], pair[1]), d = _mm256_unpackhi_epi32(pair[2], pair[3]);
		out[i] = (vword)_mm256_unpacklo_epi64(a, b);
		out[i + 1] = (vword)_mm256_unpackhi_epi64(a, b);
		out[i + 2] = (vword)_mm256_unpacklo_epi64(c, d);
		out[i + 3] = (vword)_mm256_unpackhi_epi64(c, d);
	}
}

/* Lane r of each gets one word of pairs[r]. */
INLINE void split_pairs(vword out[2], const uint64_t pairs[LANES])
{
	__m128i row[LANES];

	UNROLL
	for (size_t r = 0; r < LANES; r++)
		row[r] = _mm_cvtsi64_si128((int64_t)pairs[r]);
	__m256i a = _mm256_set_m128i(_mm_unpacklo_epi32(row[4], row[5]), _mm_unpacklo_epi32(row[0], row[1]));
	__m256i b = _mm256_set_m128i(_mm_unpacklo_epi32(row[6], row[7]), _mm_unpacklo_epi32(row[2], row[3]));
	out[0] = (vword)_mm256_unpacklo_epi64(a, b);
	out[1] = (vword)_mm256_unpackhi_epi64(a, b);
}

#include "kernels/cpu/vector_iq2.h"
