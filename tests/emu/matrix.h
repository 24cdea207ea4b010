/* 16-bit floats, and the warp-wide matrix instructions.  layouts.cc checks these against NVIDIA's own descriptions. */
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace emu
{

template <class To, class From> static inline To bits_as(From from)
{
	To to;

	static_assert(sizeof to == sizeof from);
	memcpy(&to, &from, sizeof to);
	return to;
}

#ifdef __x86_64__
__attribute__((target("f16c"))) static inline float half_value(uint32_t half)
{
	return _cvtsh_ss((uint16_t)half);
}

__attribute__((target("f16c"))) static inline uint32_t half_bits(float value)
{
	return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}
#else
static inline float half_value(uint32_t half)
{
	return bits_as<__fp16>((uint16_t)half);
}

static inline uint32_t half_bits(float value)
{
	return bits_as<uint16_t>((__fp16)value);
}
#endif

static inline uint32_t bfloat_bits(float value)
{
	const auto bits = bits_as<uint32_t>(value);

	return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* The kinds of operand: PACK to a register, element i of which is value(word, i). */
struct F16 {
	static constexpr int PACK = 2;
	using Sum = float;

	static float value(uint32_t word, int i)
	{
		return half_value(word >> 16 * i);
	}
};

struct Bf16 : F16 {
	static float value(uint32_t word, int i)
	{
		return bits_as<float>(word >> 16 * i << 16);
	}
};

struct S8 {
	static constexpr int PACK = 4;
	using Sum = int32_t;

	static float value(uint32_t word, int i)
	{
		return (int8_t)(word >> 8 * i);
	}
};

template <class Kind> struct Fragments {
	uint32_t a[4], b[2];
	typename Kind::Sum c[4];
};

using Doubles = double __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));

/* Converts the 2 * Kind::PACK elements of two registers. */
template <class Kind> static inline void convert_elements(Doubles *to, const uint32_t *words)
{
#ifdef __F16C__
	if constexpr (std::is_same_v<Kind, F16>) {
		*to = _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(words)));
		return;
	} else if constexpr (std::is_same_v<Kind, Bf16>) {
		*to = _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(words))));
		return;
	}
#endif
	for (int i = 0; i < 2 * Kind::PACK; i++)
		to[i / 4][i % 4] = Kind::value(words[i / Kind::PACK], i % Kind::PACK);
}

/* Tensor cores round their sums towards zero. */
static inline void store_sums(float (&to)[4], const Doubles &sums)
{
	using Bits = uint64_t __attribute__((vector_size(32)));
	const Floats rounded = __builtin_convertvector((Doubles)((Bits)sums >> 29 << 29), Floats);

	memcpy(to, &rounded, sizeof to);
}

static inline void store_sums(int32_t (&to)[4], const Doubles &sums)
{
	const Integers integers = __builtin_convertvector(sums, Integers);

	memcpy(to, &integers, sizeof to);
}

/*
 * mma.m16n8k16, or k32 for bytes.  Each operand is a Fragments<Kind>.  Lane 4 * quad + member has the sums of rows quad
 * and quad + 8 in columns 2 * member and the next.  They are one vector, to which the products are added in the order
 * of k = (4 * half + source_member) * PACK + i.
 */
template <class Kind> void multiply(void *const (&operands)[32])
{
	constexpr int PACK = Kind::PACK, DEPTH = 8 * PACK;
	const auto get_fragments = [&](int lane) { return static_cast<Fragments<Kind> *>(operands[lane]); };
	Doubles a[8][DEPTH], b[4][DEPTH];

	for (int lane = 0; lane < 32; lane++) {
		const int quad = lane / 4, member = lane % 4;
		Doubles x[PACK / 2], y[PACK / 2];
		for (int half = 0; half < 2; half++) {
			convert_elements<Kind>(x, get_fragments(lane)->a + 2 * half);
			for (int i = 0; i < PACK; i++) {
				const double upper = x[0][i], lower = x[(PACK + i) / 4][(PACK + i) % 4];
				a[quad][(4 * half + member) * PACK + i] = Doubles{ upper, upper, lower, lower };
			}
		}
		if (quad % 2)
			continue;
		convert_elements<Kind>(x, get_fragments(lane)->b);
		convert_elements<Kind>(y, get_fragments(lane + 4)->b);
		for (int i = 0; i < 2 * PACK; i++) {
			const double left = x[i / 4][i % 4], right = y[i / 4][i % 4];
			b[quad / 2][(i / PACK * 4 + member) * PACK + i % PACK] = Doubles{ left, right, left, right };
		}
	}
	for (int first_lane = 0; first_lane < 32; first_lane += 8) {
		Doubles sums[8];
		for (int i = 0; i < 8; i++) {
			const auto &c = get_fragments(first_lane + i)->c;
			sums[i] = Doubles{ (double)c[0], (double)c[1], (double)c[2], (double)c[3] };
		}
		for (int k = 0; k < DEPTH; k++)
			for (int i = 0; i < 8; i++)
				sums[i] += a[first_lane / 4 + i / 4][k] * b[i % 4][k];
		for (int i = 0; i < 8; i++)
			store_sums(get_fragments(first_lane + i)->c, sums[i]);
	}
}

struct MatrixLoad {
	const uint16_t *row;
	uint32_t r[4];
};

/* ldmatrix.m8n8.x4.  Each operand is a MatrixLoad. */
template <bool TRANSPOSED> void load_matrices(void *const (&operands)[32])
{
	for (int lane = 0; lane < 32; lane++) {
		for (int matrix = 0; matrix < 4; matrix++) {
			uint32_t pair = 0;
			for (int i = 0; i < 2; i++) {
				const int down = lane / 4, across = lane % 4 * 2 + i;
				const auto *from =
				        static_cast<MatrixLoad *>(operands[matrix * 8 + (TRANSPOSED ? across : down)]);
				pair |= (uint32_t)from->row[TRANSPOSED ? down : across] << 16 * i;
			}
			static_cast<MatrixLoad *>(operands[lane])->r[matrix] = pair;
		}
	}
}

} // namespace emu
