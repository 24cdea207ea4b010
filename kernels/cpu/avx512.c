/* The primitives for AVX-512 with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later. */
enum { LANES = 16 };

#include "kernels/cpu/x86.h"

enum {
	TILES = 2,          /* vectors of outputs that a quantised product keeps unpacked */
	TILE_ROWS = 4,      /* rows that a float product takes at once */
	TILE_WIDTH = 4,     /* vectors of keys or values that attention takes at once */
	Q8_OFFSET = 128,    /* VNNI wants one side unsigned */
	SHORT_SUMS = false, /* whether dot_bytes() starts IQ2_XXS from 16 bits for each entry */
};

INLINE vfloat fused(vfloat a, vfloat b, vfloat c)
{
	return _mm512_fmadd_ps(a, b, c);
}

/* Both give b if either is NaN. */
INLINE vfloat larger(vfloat a, vfloat b)
{
	return _mm512_max_ps(a, b);
}

INLINE vfloat smaller(vfloat a, vfloat b)
{
	return _mm512_min_ps(a, b);
}

INLINE float lane_sum(vfloat v)
{
	return sum_of_8(_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1));
}

INLINE float lane_largest(vfloat v)
{
	return largest_of_8(_mm256_max_ps(_mm512_castps512_ps256(v), _mm512_extractf32x8_ps(v, 1)));
}

INLINE vfloat load_f16(const void *from)
{
	return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE vfloat load_bf16(const void *from)
{
	return (vfloat)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

/* The half in the low 16 bits of each word. */
INLINE vfloat low_f16(vword v)
{
	return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v));
}

INLINE vfloat round_to_f16(vfloat v)
{
	return _mm512_cvtph_ps(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* The words at these distances in bytes. */
INLINE vword gather(const void *from, vword offsets)
{
	return (vword)_mm512_i32gather_epi32((__m512i)offsets, from, 1);
}

/* Each byte's low nibble, and its high one, through a table. */
INLINE void look_up(vword *low, vword *high, const uint8_t table[16], vword bytes)
{
	__m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));

	*low = (vword)_mm512_permutexvar_epi8((__m512i)bytes, repeated);
	*high = (vword)_mm512_permutexvar_epi8((__m512i)(bytes >> 4), repeated);
}

/* Lane r gets the word at from + r * stride. */
INLINE vword column(const uint8_t *from, size_t stride)
{
	__m512i part[4];

	UNROLL
	for (size_t i = 0; i < 4; i++) {
		part[i] = _mm512_set1_epi32(load_word(from + 4 * i * stride));
		UNROLL
		for (size_t r = 1; r < 4; r++)
			part[i] = _mm512_mask_set1_epi32(part[i], 0x1111 << r, load_word(from + (4 * i + r) * stride));
	}
	return (vword)_mm512_mask_mov_epi32(_mm512_mask_mov_epi32(part[0], 0x00f0, part[1]), 0xff00,
	                                    _mm512_mask_mov_epi32(part[2], 0xf000, part[3]));
}

/* The same for eight words in a row: out[i] is the column at from + 4i. */
INLINE void columns(vword out[8], const uint8_t *from, size_t stride)
{
	__m512i pair[8], mixed[8];

	UNROLL
	for (size_t i = 0; i < 8; i++) {
		const uint8_t *row = from + (i + (i & 4)) * stride;
		pair[i] = _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)row)),
		                             _mm256_loadu_si256((const void *)(row + 4 * stride)), 1);
	}
	UNROLL
	for (size_t i = 0; i < 4; i++) {
		mixed[i] = _mm512_shuffle_i32x4(pair[i], pair[i + 4], 0x88);
		mixed[i + 4] = _mm512_shuffle_i32x4(pair[i], pair[i + 4], 0xdd);
	}
	UNROLL
	for (size_t i = 0; i < 8; i += 4) {
		__m512i a = _mm512_unpacklo_epi32(mixed[i], mixed[i + 1]),
		        b = _mm512_unpacklo_epi32(mixed[i + 2], mixed[i + 3]);
		__m512i c = _mm512_unpackhi_epi32(mixed[i], mixed[i + 1]),
		        d = _mm512_unpackhi_epi32(mixed[i + 2], mixed[i + 3]);
		out[i] = (vword)_mm512_unpacklo_epi64(a, b);
		out[i + 1] = (vword)_mm512_unpackhi_epi64(a, b);
		out[i + 2] = (vword)_mm512_unpacklo_epi64(c, d);
		out[i + 3] = (vword)_mm512_unpackhi_epi64(c, d);
	}
}

/* *start + the sum over i < n of the four bytes in each lane of w[i] times x[4i] to x[4i + 3]. */
INLINE vint dot_bytes(const int32_t *start, const vword *w, const int8_t *x, size_t n, enum reach reach)
{
	/* Two short chains, since one row has nothing else to overlap. */
	__m512i sum[2] = { _mm512_set1_epi32(*start) };

	(void)reach;
	UNROLL
	for (size_t i = 0; i < n; i++)
		sum[i / 4] = _mm512_dpbusd_epi32(sum[i / 4], (__m512i)w[i], _mm512_set1_epi32(load_word(x + 4 * i)));
	return (vint)sum[0] + (vint)sum[1];
}

/* sum + the two 16-bit numbers in each lane of `pairs` times those in `pair`. */
INLINE vint dot_pairs(vint sum, vword pairs, int32_t pair)
{
	return (vint)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)pairs, _mm512_set1_epi32(pair));
}

/* In which iq2_weights() gives them, for round_inputs(). */
static const uint8_t iq2_order[16] = { 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15 };

static alignas(64) uint8_t iq2_halves[2][256];
static alignas(64) uint8_t iq2_levels[2][64]; /* of the first and the second weight, by two magnitudes and two signs */

/* Thirty-two IQ2_XXS weights for each lane, part of the way decoded. */
struct iq2_group {
	vword magnitudes[2]; /* both halves of its four codebook entries */
	vword word;          /* its signs and its scale */
};

/* The eight groups of a block.  The whole codebook fits in eight registers. */
INLINE void iq2_groups(struct iq2_group out[8], const uint8_t *from, size_t stride)
{
	vword words[16];

	columns(words, from, stride);
	columns(words + 8, from + 32, stride);
	UNROLL
	for (size_t g = 0; g < 8; g++) {
		__m512i entries = (__m512i)words[2 * g];
		__mmask64 upper = _mm512_movepi8_mask(entries);
		UNROLL
		for (size_t half = 0; half < 2; half++) {
			const __m512i *t = (const __m512i *)iq2_halves[half];
			out[g].magnitudes[half] =
			        (vword)_mm512_mask_mov_epi8(_mm512_permutex2var_epi8(t[0], entries, t[1]), upper,
			                                    _mm512_permutex2var_epi8(t[2], entries, t[3]));
		}
		out[g].word = words[2 * g + 1];
	}
}

/* w[j] gets weight j of each of a group's four entries. */
INLINE void iq2_weights(vword w[8], const struct iq2_group *group)
{
	/* Bit matrices that take two signs to bits 4 and 5.  The last sign is the parity of the other seven. */
	static const int64_t pick[4] = { 0x01020000, 0x04080000, 0x10200000, 0x407f0000 };
	__m512i fields = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x352e2720150e0700), (__m512i)group->word);

	UNROLL
	for (size_t pair = 0; pair < 4; pair++) {
		vword signs = (vword)_mm512_gf2p8affine_epi64_epi8(fields, _mm512_set1_epi64(pick[pair]), 0);
		__m512i index = (__m512i)((group->magnitudes[pair % 2] >> pair / 2 * 4 & 0x0f0f0f0f) | signs);
		w[2 * pair] = (vword)_mm512_permutexvar_epi8(index, _mm512_load_si512(iq2_levels[0]));
		w[2 * pair + 1] = (vword)_mm512_permutexvar_epi8(index, _mm512_load_si512(iq2_levels[1]));
	}
}

static void make_tables(void)
{
	for (size_t half = 0; half < 2; half++) {
		for (size_t entry = 0; entry < 256; entry++)
			iq2_halves[half][entry] = iq2_half(entry, half);
		for (size_t index = 0; index < 64; index++)
			iq2_levels[half][index] = iq2_level(index >> 2 * half & 3, index >> (4 + half) & 1);
	}
}

#include "kernels/cpu/vector_kernels.h"

#ifndef BOLT_SIMDE
#include "kernels/cpu/avx512_bf16.h"
#endif

void bolt_cpu_use_avx512(struct cpu_kernels *k)
{
	use_vector_kernels(k);
#ifndef BOLT_SIMDE
	if (__builtin_cpu_supports("avx512bf16"))
		k->coarse = (struct product_kernels){ prepare_coarse, multiply_coarse };
#endif
}
