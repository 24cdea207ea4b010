/* A block's groups are searched side by side, so that the compiler can give each a lane. */
#include "convert/quantise.h"

#define INLINE static inline __attribute__((always_inline))

enum { MOST_GROUPS = 16, MOST_WEIGHTS = 256 };

/* A weight is scale * code - least. */
struct grid {
	size_t groups, size;
	float low, high;
	bool e2m1; /* the codes are its values, not whole numbers */
};

struct fit {
	float scale[MOST_GROUPS], least[MOST_GROUPS], error[MOST_GROUPS];
	float codes[MOST_GROUPS], squares[MOST_GROUPS], products[MOST_GROUPS]; /* sums of q, q * q and x * q */
	float label[MOST_GROUPS];                                              /* what the block stores for them */
};

struct groups {
	float x[MOST_WEIGHTS]; /* [size][groups] */
	float low[MOST_GROUPS], high[MOST_GROUPS], sum[MOST_GROUPS];
	struct fit best;
};

static float inverse(float x)
{
	return fabsf(x) > 1e-30f ? 1 / x : 0;
}

/* Adding a large number and taking it away rounds to its last place. */
INLINE float nearest(struct grid grid, float x)
{
	x = MAX(x, grid.low);
	x = MIN(x, grid.high);
	const float size = fabsf(x), floor = MAX(size, 1.0f);
	const float large = grid.e2m1 ? bolt_bits_float(bolt_float_bits(floor) & 0x7f800000) * 0x1.8p22f : 0x1.8p23f;
	return x + large - large;
}

INLINE void gather(struct groups *s, struct grid grid, const float *x)
{
	for (size_t g = 0; g < grid.groups; g++) {
		s->low[g] = s->high[g] = s->sum[g] = 0;
		s->best.error[g] = INFINITY;
		s->best.scale[g] = s->best.least[g] = s->best.label[g] = 0;
		for (size_t i = 0; i < grid.size; i++, x++) {
			s->x[i * grid.groups + g] = *x;
			s->low[g] = MIN(s->low[g], *x);
			s->high[g] = MAX(s->high[g], *x);
			s->sum[g] += *x;
		}
	}
}

/* Fills in the rest of f from its scales, and keeps what is better than the best. */
INLINE void try_fit(struct groups *s, struct grid grid, struct fit *f)
{
	float factor[MOST_GROUPS];

	for (size_t g = 0; g < grid.groups; g++) {
		factor[g] = inverse(f->scale[g]);
		f->error[g] = f->codes[g] = f->squares[g] = f->products[g] = 0;
	}
	for (size_t i = 0; i < grid.size; i++) {
#pragma GCC unroll 1
		for (size_t g = 0; g < grid.groups; g++) {
			const float x = s->x[i * grid.groups + g], q = nearest(grid, (x + f->least[g]) * factor[g]);
			const float miss = q * f->scale[g] - f->least[g] - x;
			f->error[g] += miss * miss;
			if (grid.low == 0) {
				f->codes[g] += q;
				f->squares[g] += q * q;
				f->products[g] += x * q;
			}
		}
	}
	for (size_t g = 0; g < grid.groups; g++) {
		if (f->error[g] < s->best.error[g]) {
			s->best.error[g] = f->error[g];
			s->best.scale[g] = f->scale[g];
			s->best.least[g] = f->least[g];
			s->best.label[g] = f->label[g];
		}
	}
}

INLINE float best_code(const struct groups *s, struct grid grid, const float *x, size_t i)
{
	const size_t g = i / grid.size;

	return nearest(grid, (x[i] + s->best.least[g]) * inverse(s->best.scale[g]));
}

static float put_half(uint8_t *to, float value)
{
	const uint16_t half = bolt_float_half(value);

	memcpy(to, &half, sizeof half);
	return bolt_half_float(half);
}

static float largest(const float *x, size_t count)
{
	float most = 0;

	for (size_t i = 0; i < count; i++)
		most = MAX(most, fabsf(x[i]));
	return most;
}

static void quantise_q8_0(uint8_t *block, const float *x)
{
	const float factor = inverse(put_half(block, largest(x, 32) / 127));

	for (size_t i = 0; i < 32; i++)
		block[2 + i] = (uint8_t)(int8_t)nearest((struct grid){ .low = -127, .high = 127 }, x[i] * factor);
}

/* The least squares for f's codes.  The type cannot hold a negative `least`. */
INLINE void refit(const struct groups *s, struct grid grid, struct fit *f)
{
	const float n = (float)grid.size;

	for (size_t g = 0; g < grid.groups; g++) {
		const float spread = n * f->squares[g] - f->codes[g] * f->codes[g];
		const float scale = (n * f->products[g] - f->codes[g] * s->sum[g]) * inverse(spread);
		const float least = (scale * f->codes[g] - s->sum[g]) / n;
		f->scale[g] = least >= 0 ? scale : f->products[g] * inverse(f->squares[g]);
		f->least[g] = MAX(least, 0.0f);
	}
}

static float six_bits(float x)
{
	return nearest((struct grid){ .high = 63 }, x);
}

static void quantise_q4_k(uint8_t *block, const float *x)
{
	const struct grid grid = { 8, 32, 0, 15 };
	struct groups s;
	struct fit f = { 0 };

	gather(&s, grid, x);
	for (int step = 0; step < 9; step++) { /* how far each end reaches past the last code */
		const int third = step / 3;
		const float below = 0.35f * (float)(step % 3) - 0.25f, above = 0.35f * (float)third - 0.25f;
		for (size_t g = 0; g < grid.groups; g++) {
			f.scale[g] = (s.high[g] - s.low[g]) / (15 + below + above);
			f.least[g] = MAX(-s.low[g] - below * f.scale[g], 0.0f);
		}
		try_fit(&s, grid, &f);
		refit(&s, grid, &f);
		try_fit(&s, grid, &f);
	}

	const struct fit ideal = s.best;
	const float scale = put_half(block, largest(ideal.scale, 8) / 63),
	            least = put_half(block + 2, largest(ideal.least, 8) / 63);
	for (size_t g = 0; g < grid.groups; g++)
		s.best.error[g] = INFINITY;
	for (int step = 0; step < 9; step++) {
		const int third = step / 3;
		for (size_t g = 0; g < grid.groups; g++) {
			const float a = six_bits(ideal.scale[g] * inverse(scale) + (float)(step % 3 - 1)),
			            b = six_bits(ideal.least[g] * inverse(least) + (float)(third - 1));
			f.scale[g] = a * scale;
			f.least[g] = b * least;
			f.label[g] = a + 64 * b;
		}
		try_fit(&s, grid, &f);
	}
	for (size_t g = 0; g < 4; g++) {
		const uint32_t first = (uint32_t)s.best.label[g], second = (uint32_t)s.best.label[g + 4];
		block[4 + g] = (uint8_t)((first & 63) | (second >> 4 & 3) << 6);
		block[8 + g] = (uint8_t)(first >> 6 | second >> 10 << 6);
		block[12 + g] = (uint8_t)((second & 15) | (second >> 6 & 15) << 4);
	}
	for (size_t i = 0; i < 128; i++) {
		const size_t at = i / 32 * 64 + i % 32;
		block[16 + i] = (uint8_t)(best_code(&s, grid, x, at) + 16 * best_code(&s, grid, x, at + 32));
	}
}

/* A scale's sign puts the largest weight at the end that has one code more. */
static void quantise_q6_k(uint8_t *block, const float *x)
{
	const struct grid grid = { 16, 16, -32, 31 };
	struct groups s;
	struct fit f = { 0 };
	float tightest[16];

	gather(&s, grid, x);
	for (size_t g = 0; g < grid.groups; g++)
		tightest[g] = (s.high[g] > -s.low[g] ? s.high[g] : s.low[g]) / -32;
	const float scale = put_half(block + 208, largest(tightest, 16) / 116);
	for (int step = -3; step <= 16; step++) {
		for (size_t g = 0; g < grid.groups; g++) {
			f.label[g] = nearest((struct grid){ .low = -128, .high = 127 },
			                     tightest[g] * inverse(scale) * (1 + 0.009f * (float)step));
			f.scale[g] = f.label[g] * scale;
		}
		try_fit(&s, grid, &f);
	}
	memset(block, 0, 192);
	for (size_t i = 0; i < 256; i++) {
		const uint32_t code = (uint32_t)(best_code(&s, grid, x, i) + 32);
		block[i / 128 * 64 + i % 64] |= (uint8_t)((code & 15) << i / 64 % 2 * 4);
		block[128 + i / 128 * 32 + i % 32] |= (uint8_t)(code >> 4 << i / 32 % 4 * 2);
	}
	for (size_t g = 0; g < grid.groups; g++)
		block[192 + g] = (uint8_t)(int8_t)s.best.label[g];
}

/* Often it is better to take the largest weight to 4 than to 6. */
static void quantise_nvfp4(struct bolt_nvfp4 *block, const float *x)
{
	static const uint8_t of_twice[] = { 0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7 };
	const struct grid grid = { 4, 16, -6, 6, true };
	struct groups s;
	struct fit f = { 0 };
	int tightest[4];

	gather(&s, grid, x);
	for (size_t g = 0; g < grid.groups; g++)
		tightest[g] = bolt_float_half(MAX(s.high[g], -s.low[g]) / 6 / 256) >> 7;
	for (int step = -2; step <= 7; step++) {
		for (size_t g = 0; g < grid.groups; g++) {
			const int byte = MIN(MAX(tightest[g] + step, 0), 0x7e);
			f.label[g] = (float)byte;
			f.scale[g] = bolt_e4m3_float((uint8_t)byte);
		}
		try_fit(&s, grid, &f);
	}
	memset(block, 0, sizeof *block);
	for (size_t i = 0; i < 64; i++) {
		const float code = best_code(&s, grid, x, i);
		block->scale[i / 16] = (uint8_t)s.best.label[i / 16];
		block->code[i / 16][i % 8] |=
		        (uint8_t)((of_twice[(int)(2 * fabsf(code))] | (code < 0) << 3) << i / 8 % 2 * 4);
	}
}

static void quantise_bf16(uint8_t *to, float x)
{
	const uint32_t bits = bolt_float_bits(x);
	const uint16_t rounded = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);

	memcpy(to, &rounded, sizeof rounded);
}

void bolt_quantise(enum bolt_type type, void *blocks, const float *x, size_t count)
{
	const struct bolt_type_info info = bolt_type_info(type);

	for (uint8_t *block = blocks; count; count -= info.weights, x += info.weights, block += info.bytes) {
		if (type == BOLT_F32)
			memcpy(block, x, sizeof *x);
		else if (type == BOLT_F16)
			put_half(block, *x);
		else if (type == BOLT_BF16)
			quantise_bf16(block, *x);
		else if (type == BOLT_Q8_0)
			quantise_q8_0(block, x);
		else if (type == BOLT_Q4_K)
			quantise_q4_k(block, x);
		else if (type == BOLT_Q6_K)
			quantise_q6_k(block, x);
		else if (type == BOLT_NVFP4)
			quantise_nvfp4((struct bolt_nvfp4 *)block, x);
		else
			bolt_quantise_iq2_xxs((struct bolt_iq2_xxs *)block, x);
	}
}
