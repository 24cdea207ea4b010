/* The types of unpack.h, a word at a time. */
#include "base/blocks.h"

#define UNPACK static inline __attribute__((always_inline))

typedef uint32_t unpack_word;
typedef float unpack_real;

struct unpack_source {
	const uint8_t *block;
};

UNPACK uint32_t unpack_take(const struct unpack_source *s, uint32_t offset, uint32_t bytes)
{
	uint32_t word = 0;

	memcpy(&word, s->block + offset, bytes);
	return word;
}

#define unpack_entry(s, first, index) bolt_codebooks[(first) + (index)]
#define unpack_levels bolt_levels
#define unpack_half(w) bolt_half_float((uint16_t)(w))
#define unpack_whole(w) ((float)(int32_t)(w))
#define unpack_round(x) bolt_half_float(bolt_float_half(x))

#include "base/unpack.h"

void bolt_community_decode(enum bolt_type type, float *out, const void *blocks, size_t count)
{
	const struct bolt_community c = bolt_community(type);

	for (struct unpack_source s = { blocks }; count; count -= c.weights, s.block += c.bytes) {
		for (uint32_t v = 0; v < c.weights / 8; v++) {
			struct unpack_eight e = { 0 };
			unpack_block(&e, type, &s, v);
			for (size_t i = 0; i < 8; i++)
				*out++ = e.scale * ((float)(e.w[i / 4] >> i % 4 * 8 & 0xff) - (float)c.zero) - e.least;
		}
	}
}

bool bolt_community_is_finite(enum bolt_type type, const void *block)
{
	struct unpack_eight e = { 0 };

	unpack_block(&e, type, &(struct unpack_source){ block }, 0);
	return isfinite(e.scale) && isfinite(e.least);
}

float bolt_exl3_weight(enum bolt_type type, const void *tile, uint32_t input, uint32_t output)
{
	return unpack_exl3(type, &(struct unpack_source){ tile }, input, output);
}

void bolt_hadamard(float *x, size_t count)
{
	const float scale = 1 / sqrtf((float)count);

	for (size_t distance = 1; distance < count; distance *= 2) {
		for (size_t first = 0; first < count; first += 2 * distance) {
			for (size_t i = first; i < first + distance; i++) {
				const float a = x[i], b = x[i + distance];
				x[i] = a + b;
				x[i + distance] = a - b;
			}
		}
	}
	for (size_t i = 0; i < count; i++)
		x[i] *= scale;
}

/* Here bits count from the low end, and the newest symbol is the least significant. */
void bolt_exl3_row(enum bolt_type type, float *out, const void *row, const void *signs, size_t count)
{
	const uint32_t bits = type - BOLT_EXL3_ROWS;
	float factors[256];

	for (struct unpack_source s = { row }; count; count -= 256, out += 256, s.block += 2 + 32 * bits) {
		uint32_t state = 0;
		for (uint32_t i = 256 - 16; i < 512; i++) {
			state = (state << bits | unpack_bits(&s, 2, i % 256 * bits, bits)) & 0xffff;
			out[i % 256] = unpack_exl3_value(BOLT_EXL3_MUL1, state) * unpack_scale(&s, 0);
		}
		bolt_hadamard(out, 256);
		bolt_type_decode(BOLT_F16, factors, signs, 256);
		signs = (const char *)signs + 512;
		for (size_t i = 0; i < 256; i++)
			out[i] *= factors[i];
	}
}
