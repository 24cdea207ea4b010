/* The types that weights are stored in, and their exact values.  Files and kernels both speak of these. */
#pragma once

#include <string.h>

#include "base/base.h"

/* The types of community files, which unpack.h unpacks: a name, its number, and the members of bolt_community. */
/* clang-format off */
#define BOLT_COMMUNITY_TYPES(each)             \
	each(Q4_0,     2,  32,  18,   8, 1,  15) \
	each(Q4_1,     3,  32,  20,   0, 1,  15) \
	each(Q5_0,     6,  32,  22,  16, 1,  31) \
	each(Q5_1,     7,  32,  24,   0, 1,  31) \
	each(Q2_K,    10, 256,  84,   0, 2,   3) \
	each(Q3_K,    11, 256, 110,   4, 2,   7) \
	each(Q4_K,    12, 256, 144,   0, 1,  15) \
	each(Q5_K,    13, 256, 176,   0, 1,  31) \
	each(Q6_K,    14, 256, 210,  32, 2,  63) \
	each(IQ2_XS,  17, 256,  74,  64, 2, 107) \
	each(IQ3_XXS, 18, 256,  98,  64, 1, 126) \
	each(IQ1_S,   19, 256,  50,   9, 1,  18) \
	each(IQ4_NL,  20,  32,  18, 128, 1, 241) \
	each(IQ3_S,   21, 256, 110,  64, 1,  79) \
	each(IQ2_S,   22, 256,  82,  64, 2, 107) \
	each(IQ4_XS,  23, 256, 136, 128, 1, 241) \
	each(IQ1_M,   29, 256,  56,   9, 2,  18) \
	each(Q2_0,    42,  64,  18,   1, 1,   3)

/* The numbers are GGUF's, up to EXL3. */
enum bolt_type {
	BOLT_F32 = 0, BOLT_F16 = 1, BOLT_Q8_0 = 8, BOLT_IQ2_XXS = 16, BOLT_BF16 = 30, BOLT_NVFP4 = 40,
#define BOLT_NUMBER(name, number, ...) BOLT_##name = (number),
	BOLT_COMMUNITY_TYPES(BOLT_NUMBER)
	BOLT_EXL3 = 256,      /* plus 32 times its codebook, plus twice its bits */
	BOLT_EXL3_ROWS = 512, /* an embedding table; plus its bits */
};
/* clang-format on */

/* A kernel may read this far past the last block of a community type. */
enum { BOLT_OVERREAD = 32, BOLT_LARGEST_BLOCK = 210 };

struct bolt_community {
	uint32_t weights, bytes; /* of a block; 0 for any other type */
	uint32_t zero;           /* the code of 0.  A type for which that is 0 has a least value too. */
	uint32_t parts;          /* scales for each 32 weights */
	uint32_t largest;        /* code */
};

BOLT_INLINE __attribute__((always_inline)) struct bolt_community bolt_community(uint32_t type)
{
#define BOLT_DESCRIBE(name, number, ...)                           \
	case number: {                                             \
		const struct bolt_community own = { __VA_ARGS__ }; \
		return own;                                        \
	}
	const struct bolt_community none = { 0 };

	switch (type) {
		BOLT_COMMUNITY_TYPES(BOLT_DESCRIBE)
	default:
		return none;
	}
}

/* Where each starts in bolt_codebooks, which ends in a spare entry. */
enum {
	BOLT_IQ2_XS_BOOK = 0,
	BOLT_IQ2_S_BOOK = BOLT_IQ2_XS_BOOK + 512,
	BOLT_IQ3_XXS_BOOK = BOLT_IQ2_S_BOOK + 1024,
	BOLT_IQ3_S_BOOK = BOLT_IQ3_XXS_BOOK + 256,
	BOLT_IQ1_BOOK = BOLT_IQ3_S_BOOK + 512,
	BOLT_CODEBOOKS_SIZE = BOLT_IQ1_BOOK + 2048 + 1,
};

extern const uint16_t bolt_codebooks[BOLT_CODEBOOKS_SIZE];

/* Each byte of w, which is below 16, through a table of 16 bytes. */
BOLT_INLINE uint32_t bolt_levels(uint64_t low, uint64_t high, uint32_t w)
{
	uint32_t levels = 0;

	for (uint32_t i = 0; i < 32; i += 8)
		levels |= (uint32_t)((w >> i & 8 ? high : low) >> (w >> i & 7) * 8 & 0xff) << i;
	return levels;
}

/* An EXL3 matrix is [ins / 16][outs / 16] tiles, between two Hadamard transforms of runs of this many. */
enum { BOLT_EXL3_RUN = 128 };
enum { BOLT_EXL3_3INST, BOLT_EXL3_MCG, BOLT_EXL3_MUL1 };

BOLT_INLINE bool bolt_is_exl3(uint32_t type)
{
	return type >= BOLT_EXL3 && type < BOLT_EXL3_ROWS;
}

BOLT_INLINE uint32_t bolt_exl3_codebook(uint32_t type)
{
	return (type - BOLT_EXL3) / 32;
}

BOLT_INLINE uint32_t bolt_exl3_half_bits(uint32_t type)
{
	return type % 32;
}

/* The bit of a tile before which that weight's state ends. */
BOLT_INLINE uint32_t bolt_exl3_end(uint32_t type, uint32_t input, uint32_t output)
{
	const uint32_t t = output % 8 * 32 + input % 8 / 2 * 8 + output / 8 * 4 + input / 8 * 2 + input % 2;

	return (t + 1) * bolt_exl3_half_bits(type) / 2;
}

/* In unpack.c.  The transform is orthonormal, and `signs` are halves. */
void bolt_community_decode(enum bolt_type type, float *out, const void *blocks, size_t count);
bool bolt_community_is_finite(enum bolt_type type, const void *block);
float bolt_exl3_weight(enum bolt_type type, const void *tile, uint32_t input, uint32_t output);
void bolt_exl3_row(enum bolt_type type, float *out, const void *row, const void *signs, size_t count);
void bolt_hadamard(float *x, size_t count);

/* Files promise no alignment, hence the packing. */
struct __attribute__((packed)) bolt_q8_0 {
	uint16_t scale;
	int8_t weight[32];
};

struct __attribute__((packed)) bolt_nvfp4 {
	uint8_t scale[4];   /* E4M3, one for each 16 weights */
	uint8_t code[4][8]; /* E2M1; byte j holds weight j in its low half and weight j + 8 in its high half */
};

struct __attribute__((packed)) bolt_iq2_xxs {
	uint16_t scale;
	struct __attribute__((packed)) {
		uint8_t entry[4]; /* of the codebook, eight weights each */
		uint32_t signs;   /* seven bits for each entry, the eighth making the parity even; then a 4-bit scale */
	} group[8];
};

static_assert(sizeof(struct bolt_q8_0) == 34 && sizeof(struct bolt_nvfp4) == 36 && sizeof(struct bolt_iq2_xxs) == 66,
              "blocks are laid out as in the file");

/* Bits 2j and 2j + 1 of an entry choose the magnitude of its weight j: 8, 25 or 43. */
extern const uint16_t bolt_iq2_xxs_codebook[256];

struct bolt_type_info {
	const char *name;
	uint32_t weights, bytes; /* of a block; both 0 for a type that we can name but not read */
};

/* Takes any number. */
struct bolt_type_info bolt_type_info(uint32_t type);

/* `count` is a whole number of blocks, in all three.  The last is not for EXL3. */
size_t bolt_type_bytes(enum bolt_type type, size_t count);
bool bolt_type_is_finite(enum bolt_type type, const void *blocks, size_t count);
void bolt_type_decode(enum bolt_type type, float *out, const void *blocks, size_t count);

static inline uint32_t bolt_float_bits(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof bits);
	return bits;
}

static inline float bolt_bits_float(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof value);
	return value;
}

static inline float bolt_half_float(uint16_t half)
{
	uint32_t size = half & 0x7fff, sign = (uint32_t)(half & 0x8000) << 16;

	if (size < 0x400)
		return bolt_bits_float(sign | bolt_float_bits((float)size * 0x1p-24f));
	return bolt_bits_float(sign | ((size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23)));
}

/* Rounds to nearest, ties to even.  A finite value stays finite: beyond the range it becomes the largest half. */
uint16_t bolt_float_half(float value);

/* An E4M3 byte is the top of a half whose exponent is 8 too small.  Its NaN counts as zero, as it does in ggml. */
static inline float bolt_e4m3_float(uint8_t byte)
{
	return (byte & 0x7f) == 0x7f ? 0 : 256 * bolt_half_float((uint16_t)((byte & 0x7f) << 7));
}
