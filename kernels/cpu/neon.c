/*
 * The primitives for NEON with dot products: Cortex-A76, Neoverse, Apple's M1 and later.  avx512.c says what each one
 * does.  For tests on other processors, SIMDe supplies the instructions.
 */
#ifdef __aarch64__
#include <arm_neon.h>
#else
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>
#endif

enum { LANES = 4 };

#include "kernels/cpu/vector.h"

enum { TILES = 2, TILE_ROWS = 4, TILE_WIDTH = 4, Q8_OFFSET = 0, SHORT_SUMS = false };

INLINE vfloat fused(vfloat a, vfloat b, vfloat c)
{
	return (vfloat)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vfloat either(vint first, vfloat a, vfloat b)
{
	return (vfloat)((first & (vint)a) | (~first & (vint)b));
}

INLINE vfloat larger(vfloat a, vfloat b)
{
	return either(a > b, a, b);
}

INLINE vfloat smaller(vfloat a, vfloat b)
{
	return either(a < b, a, b);
}

INLINE float lane_sum(vfloat v)
{
	return (v[0] + v[1]) + (v[2] + v[3]);
}

INLINE float lane_largest(vfloat v)
{
	return vmaxvq_f32((float32x4_t)v);
}

INLINE vfloat from_halves(uint16x4_t halves)
{
	return (vfloat)vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

INLINE uint16x4_t load_halves(const void *from)
{
	return vreinterpret_u16_u8(vld1_u8(from));
}

INLINE vfloat load_f16(const void *from)
{
	return from_halves(load_halves(from));
}

INLINE vfloat load_bf16(const void *from)
{
	return (vfloat)((vword)vmovl_u16(load_halves(from)) << 16);
}

INLINE vfloat low_f16(vword v)
{
	return from_halves(vmovn_u32((uint32x4_t)v));
}

INLINE vfloat round_to_f16(vfloat v)
{
	return (vfloat)vcvt_f32_f16(vcvt_f16_f32((float32x4_t)v));
}

INLINE vword gather(const void *from, vword offsets)
{
	const char *bytes = from;

	return (vword)(vint){ load_word(bytes + offsets[0]), load_word(bytes + offsets[1]),
		              load_word(bytes + offsets[2]), load_word(bytes + offsets[3]) };
}

INLINE vword shuffle(const uint8_t table[16], vword bytes)
{
	return (vword)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)(bytes & 0x0f0f0f0f));
}

INLINE void look_up(vword *low, vword *high, const uint8_t table[16], vword bytes)
{
	*low = shuffle(table, bytes);
	*high = shuffle(table, bytes >> 4);
}

INLINE vword column(const uint8_t *from, size_t stride)
{
	return gather(from, (vword){ 0, 1, 2, 3 } * (uint32_t)stride);
}

INLINE void columns(vword out[8], const uint8_t *from, size_t stride)
{
	UNROLL
	for (size_t i = 0; i < 8; i += 4) {
		uint32x4_t row[4];
		UNROLL
		for (size_t r = 0; r < 4; r++)
			row[r] = (uint32x4_t)load(from + r * stride + 4 * i);
		const uint32x4_t a = vzip1q_u32(row[0], row[2]), b = vzip1q_u32(row[1], row[3]),
		                 c = vzip2q_u32(row[0], row[2]), d = vzip2q_u32(row[1], row[3]);
		out[i] = (vword)vzip1q_u32(a, b);
		out[i + 1] = (vword)vzip2q_u32(a, b);
		out[i + 2] = (vword)vzip1q_u32(c, d);
		out[i + 3] = (vword)vzip2q_u32(c, d);
	}
}

INLINE void split_pairs(vword out[2], const uint64_t pairs[LANES])
{
	const uint32x4_t a = (uint32x4_t)load(pairs), b = (uint32x4_t)load(pairs + 2);

	out[0] = (vword)vuzp1q_u32(a, b);
	out[1] = (vword)vuzp2q_u32(a, b);
}

/* Both sides are signed, so whole bytes have no offset. */
INLINE vint dot_bytes(const int32_t *start, const vword *w, const int8_t *x, size_t n, enum reach reach)
{
	int32x4_t sum = vdupq_n_s32(*start);

	(void)reach;
	UNROLL
	for (size_t i = 0; i < n; i += 4) {
		const int8x16_t inputs = vld1q_s8(x + 4 * i);
		sum = vdotq_laneq_s32(sum, (int8x16_t)w[i], inputs, 0);
		sum = vdotq_laneq_s32(sum, (int8x16_t)w[i + 1], inputs, 1);
		sum = vdotq_laneq_s32(sum, (int8x16_t)w[i + 2], inputs, 2);
		sum = vdotq_laneq_s32(sum, (int8x16_t)w[i + 3], inputs, 3);
	}
	return (vint)sum;
}

INLINE vint dot_pairs(vint sum, vword pairs, int32_t pair)
{
	const int16x4_t both = (int16x4_t)vdup_n_s32(pair);
	const int32x4_t first = vmlal_lane_s16((int32x4_t)sum, vmovn_s32((int32x4_t)pairs), both, 0);

	return (vint)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)pairs, 16), both, 1);
}

/* As in x86.h. */
INLINE void round_inputs(struct rounded *to, int32_t sums[4], const float *x, size_t parts, const uint8_t order[16])
{
	const float whole = 0x1.8p23f; /* adding this leaves the nearest integer in the low bits */
	uint32_t top[2] = { 0 };
	int8_t q[32];

	for (size_t i = 0; i < 32; i++)
		top[i / 16] = MAX(top[i / 16], bolt_float_bits(fabsf(x[i])));
	for (size_t half = 0; half < 2; half++) {
		const float size = bolt_bits_float(
		                    MAX(parts == 1 ? MAX(top[0], top[1]) : top[half], bolt_float_bits(1e-30f))),
		            factor = 127 / size;
		UNROLL
		for (size_t i = 16 * half; i < 16 * half + 16; i += LANES) {
			const vint rounded = (vint)(load(x + i) * factor + whole) - (vint)splat(whole);
			sums[i / 8] = (i % 8 ? sums[i / 8] : 0) + vaddvq_s32((int32x4_t)rounded);
			UNROLL
			for (size_t j = 0; j < LANES; j++)
				q[i + j] = (int8_t)rounded[j];
		}
		to->scale[half] = size * (1 / 127.0f);
	}
	for (size_t i = 0; i < 32; i++)
		to->value[i] = q[order ? order[i % 16] / 4 * 8 + order[i % 16] % 4 + i / 16 * 4 : i];
}

#include "kernels/cpu/vector_iq2.h"

#include "kernels/cpu/vector_kernels.h"
#include "kernels/cpu/vector_repacked.h"

void bolt_cpu_use_neon(struct cpu_kernels *k)
{
	use_vector_kernels(k);
	use_repacked_kernels(k);
}
