/* Random weights.  Codes are random bits; only the scales are chosen. */
#include <math.h>

#include "model/standin.h"

/* The RMS of random codes: of Q8_0 and IQ2_XXS under a block scale of 1, and of NVFP4 under the scales below. */
static float code_rms(enum bolt_type type)
{
	return type == BOLT_Q8_0 ? 73.9f : type == BOLT_IQ2_XXS ? 54.5f : 583;
}

float bolt_random_scale(enum bolt_type type, float rms)
{
	return type == BOLT_NVFP4 ? rms / code_rms(type) : 1;
}

static void random_bytes(uint8_t *bytes, size_t size, uint64_t *seed)
{
	uint64_t state = *seed;

	for (size_t i = 0; i + 8 <= size; i += 8)
		memcpy(bytes + i, &(uint64_t){ bolt_random(&state) }, 8);
	memcpy(bytes + size - size % 8, &(uint64_t){ bolt_random(&state) }, size % 8);
	*seed = state;
}

static void put_float(enum bolt_type type, uint8_t *to, float value)
{
	uint16_t half = type == BOLT_BF16 ? (uint16_t)(bolt_float_bits(value) >> 16) : bolt_float_half(value);

	if (type == BOLT_F32)
		memcpy(to, &value, sizeof value);
	else
		memcpy(to, &half, sizeof half);
}

/* Sets a community block's halves, whatever else its random bits say. */
static void put_scale(enum bolt_type type, uint8_t *block, float scale)
{
	const size_t at = type == BOLT_Q2_K ? 80 : type == BOLT_Q3_K ? 108 : type == BOLT_Q6_K ? 208 : 0;
	const struct bolt_community c = bolt_community(type);

	for (size_t i = 0; type == BOLT_IQ1_M && i < 4; i++)
		block[49 + 2 * i] = (uint8_t)((block[49 + 2 * i] & 15) | bolt_float_half(scale) >> 4 * i << 4);
	if (type != BOLT_IQ1_M)
		put_float(BOLT_F16, block + at, scale);
	if (c.zero == 0)
		put_float(BOLT_F16, block + at + 2, scale * (float)c.largest / (c.weights == 32 ? -2.0f : 2.0f));
}

static void scale_community(enum bolt_type type, uint8_t *block, float rms)
{
	const size_t count = bolt_community(type).weights;
	float weights[256], squares = 1;

	put_scale(type, block, 1);
	bolt_type_decode(type, weights, block, count);
	for (size_t i = 0; i < count; i++)
		squares += weights[i] * weights[i];
	put_scale(type, block, rms / sqrtf(squares / (float)count));
}

void bolt_random_blocks(enum bolt_type type, void *blocks, size_t count, float rms, uint64_t *seed)
{
	const struct bolt_type_info info = bolt_type_info(type);
	const uint16_t scale = bolt_float_half(rms / code_rms(type));
	uint8_t *start = blocks, *end = start + bolt_type_bytes(type, count);

	random_bytes(start, (size_t)(end - start), seed);
	for (uint8_t *block = start; block < end && !bolt_is_exl3(type); block += info.bytes) {
		if (info.weights == 1) {
			put_float(type, block, (float)((bolt_unit(bolt_random(seed)) - 0.5) * sqrt(12)) * rms);
		} else if (bolt_community(type).weights) {
			scale_community(type, block, rms);
		} else if (type == BOLT_NVFP4) {
			for (size_t i = 0; i < 4; i++)
				block[i] = 0x60 + block[i] % 31; /* 32 to 448 */
		} else {
			uint16_t varied =
			        (uint16_t)(scale + (int8_t)block[0] * MIN(scale, 1024) / 512); /* by a quarter */
			memcpy(block, &varied, sizeof varied);
		}
		/* Quantisers never write -128, and ggml's kernels count on that. */
		for (size_t i = 2; type == BOLT_Q8_0 && i < sizeof(struct bolt_q8_0); i++)
			block[i] += block[i] == 0x80;
	}
}

void bolt_truncate_to_bf16(float *values, size_t count)
{
	for (size_t i = 0; i < count; i++)
		values[i] = bolt_bits_float(bolt_float_bits(values[i]) & 0xffff0000);
}

struct bolt_matrix bolt_random_matrix(void *data, enum bolt_type type, uint32_t outs, uint32_t ins, float rms,
                                      uint64_t *seed)
{
	struct bolt_matrix m = { data, type, BOLT_DEVICE, outs, ins, bolt_random_scale(type, rms) };
	char *scales = (char *)data + bolt_matrix_bytes(&m);

	bolt_random_blocks(type, data, (size_t)outs * ins, rms, seed);
	if (bolt_is_exl3(type)) {
		bolt_random_blocks(BOLT_F16, scales, (size_t)ins + outs, sqrtf(rms), seed);
		m.in_scales = scales;
		m.out_scales = scales + 2 * (size_t)ins;
	}
	return m;
}
