/* AVX-512 and AVX-VNNI on any processor with AVX2: SIMDe's, and the few instructions that it lacks or gets wrong. */
#pragma once

#include <immintrin.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>

typedef uint16_t sixteen_shorts __attribute__((vector_size(32)));
typedef uint32_t sixteen_words __attribute__((vector_size(64)));

union halves {
	__m512 whole;
	__m256 half[2];
};

static inline __m512 widen_halves(__m256i v)
{
	return (union halves){
		.half = { _mm256_cvtph_ps(_mm256_castsi256_si128(v)), _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1)) }
	}.whole;
}

static inline __m256i narrow_to_halves(__m512 v)
{
	const union halves u = { v };

	return _mm256_set_m128i(_mm256_cvtps_ph(u.half[1], 0), _mm256_cvtps_ph(u.half[0], 0));
}

static inline __m512i gather_words(__m512i offsets, const void *from)
{
	sixteen_words words = { 0 };

	for (size_t i = 0; i < 16; i++)
		memcpy((char *)&words + 4 * i, (const char *)from + ((sixteen_words)offsets)[i], 4);
	return (__m512i)words;
}

/* SIMDe's shifts by 64 when asked for 0. */
static inline __m512i shift_bytes(__m512i counts, __m512i v)
{
	uint8_t bytes[64];
	uint64_t words[8];

	memcpy(bytes, &counts, sizeof bytes);
	memcpy(words, &v, sizeof words);
	for (size_t i = 0; i < 64; i++)
		bytes[i] = (uint8_t)(words[i / 8] >> (bytes[i] & 63) | words[i / 8] << (-bytes[i] & 63));
	memcpy(&v, bytes, sizeof bytes);
	return v;
}

#undef _mm512_multishift_epi64_epi8
#define _mm512_multishift_epi64_epi8 shift_bytes
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi32_epi16(v) ((__m256i) __builtin_convertvector((sixteen_words)(v), sixteen_shorts))
#define _mm512_cvtepu16_epi32(v) ((__m512i) __builtin_convertvector((sixteen_shorts)(v), sixteen_words))
#define _mm512_cvtph_ps widen_halves
#define _mm512_cvtps_ph(v, nearest) narrow_to_halves(v)
#define _mm512_extractf32x8_ps(v, index) ((union halves){ v }.half[index])
#define _mm512_i32gather_epi32(offsets, from, one) gather_words(offsets, from)
