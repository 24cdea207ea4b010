/*
 * The vector types, for a file that has defined LANES.  That file then supplies the primitives that C's operators
 * lack, and includes vector_kernels.h, where each kernel is written once for all instruction sets.
 */
#pragma once

#include "kernels/cpu/kernels.h"

#define INLINE static inline __attribute__((always_inline))
#if defined(BOLT_ROLLED) /* for the sanitizers, which take minutes to instrument the unrolled code */
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int8_t vbyte __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vword __attribute__((vector_size(4 * LANES)));

/* Thirty-two inputs, rounded to 8 bits.  They are one part, or two where the weights have a scale for each 16. */
struct rounded {
	int8_t value[32];
	int32_t start[2]; /* what a part's sum starts from, to cancel the offset that makes the weights unsigned */
	float scale[2];
};

/* The largest offset weight of a type, which decides how many products fit in 16 bits.  IQ2_XXS has the last. */
enum reach { REACH_32, REACH_64, REACH_127, REACH_BYTE, REACH_ENTRY };

INLINE vfloat load(const void *from)
{
	vfloat v;

	memcpy(&v, from, sizeof v);
	return v;
}

INLINE void store(void *to, vfloat v)
{
	memcpy(to, &v, sizeof v);
}

INLINE int32_t load_word(const void *from)
{
	int32_t word;

	memcpy(&word, from, sizeof word);
	return word;
}

INLINE vfloat splat(float x)
{
	return x - (vfloat){ 0 };
}

/* The next vector of an array that has `left` elements to go; lanes past its end read as `fill`. */
INLINE vfloat load_some(const float *from, size_t left, float fill)
{
	if (__builtin_expect(left >= LANES, 1))
		return load(from);
	vfloat v = splat(fill);
	for (size_t i = 0; i < left; i++)
		v[i] = from[i];
	return v;
}

INLINE void store_some(float *to, size_t left, vfloat v)
{
	if (__builtin_expect(left >= LANES, 1))
		store(to, v);
	else
		for (size_t i = 0; i < left; i++)
			to[i] = v[i];
}

INLINE vfloat to_float(vint v)
{
	return __builtin_convertvector(v, vfloat);
}

enum { IQ2_OFFSET = 43 };

/* An IQ2_XXS weight plus the offset, from its two bits of magnitude and its sign. */
INLINE uint8_t iq2_level(size_t magnitude, bool negative)
{
	int size = magnitude == 0 ? 8 : magnitude == 1 ? 25 : 43;

	return (uint8_t)(IQ2_OFFSET + (negative ? -size : size));
}

/*
 * Each byte of a decoded IQ2_XXS entry holds the magnitudes of four weights.  Half 0 has weights 0, 1, 4 and 5, and
 * half 1 the others, so that weights j and j + 4 lie a nibble apart, as their signs do.
 */
INLINE uint8_t iq2_half(size_t entry, size_t half)
{
	uint32_t codes = bolt_iq2_xxs_codebook[entry] >> 4 * half;

	return (uint8_t)((codes & 0x0f) | (codes >> 4 & 0xf0));
}
