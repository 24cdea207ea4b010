/*
 * Checks the emulator's matrix instructions against the layouts of CuTe, in NVIDIA's CUTLASS, so that the kernels and
 * the emulator cannot share a mistake.  CuTe maps a lane and one of its values to an element, counted down the columns.
 */
#include <cstdio>
#include <cstdlib>

#include <cute/tensor.hpp>

#include "tests/emu/matrix.h"

template <class Kind, class Instruction, class Element> static bool multiplies_alike()
{
	using Traits = cute::MMA_Traits<Instruction>;
	constexpr int K = 8 * Kind::PACK;
	emu::Fragments<Kind> lanes[32];
	void *operands[32];
	int a[16 * K], b[8 * K], c[16 * 8];
	bool same = true;

	for (int *matrix : { a, b, c })
		for (int i = 0; i < (matrix == a ? 16 * K : matrix == b ? 8 * K : 16 * 8); i++)
			matrix[i] = rand() % 201 - 100;
	for (int lane = 0; lane < 32; lane++) {
		Element own_a[4 * Kind::PACK], own_b[2 * Kind::PACK];
		for (int v = 0; v < 4 * Kind::PACK; v++)
			own_a[v] = Element(a[typename Traits::ALayout()(lane, v)]);
		for (int v = 0; v < 2 * Kind::PACK; v++)
			own_b[v] = Element(b[typename Traits::BLayout()(lane, v)]);
		for (int v = 0; v < 4; v++)
			lanes[lane].c[v] = c[typename Traits::CLayout()(lane, v)];
		memcpy(lanes[lane].a, own_a, sizeof own_a);
		memcpy(lanes[lane].b, own_b, sizeof own_b);
		operands[lane] = &lanes[lane];
	}
	emu::multiply<Kind>(operands);
	for (int i = 0; i < 16 * 8; i++)
		for (int k = 0; k < K; k++)
			c[i] += a[i % 16 + 16 * k] * b[i / 16 + 8 * k];
	for (int i = 0; i < 32 * 4; i++)
		same &= lanes[i / 4].c[i % 4] == c[typename Traits::CLayout()(i / 4, i % 4)];
	return same;
}

/* Here CuTe counts bits. */
template <bool TRANSPOSED, class Instruction> static bool loads_alike()
{
	using Traits = cute::Copy_Traits<Instruction>;
	uint16_t rows[32][8];
	emu::MatrixLoad lanes[32];
	void *operands[32];
	bool same = true;

	for (int lane = 0; lane < 32; lane++) {
		for (int v = 0; v < 8; v++)
			rows[lane][v] = typename Traits::SrcLayout()(lane, 16 * v) / 16;
		lanes[lane].row = rows[lane];
		operands[lane] = &lanes[lane];
	}
	emu::load_matrices<TRANSPOSED>(operands);
	for (int lane = 0; lane < 32; lane++)
		for (int v = 0; v < 8; v++)
			same &= (uint16_t)(lanes[lane].r[v / 2] >> v % 2 * 16) ==
			        typename Traits::DstLayout()(lane, 16 * v) / 16;
	return same;
}

int main()
{
	const std::pair<const char *, bool> results[] = {
		{ "mma.f16", multiplies_alike<emu::F16, cute::SM80_16x8x16_F32F16F16F32_TN, cute::half_t>() },
		{ "mma.bf16", multiplies_alike<emu::Bf16, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::bfloat16_t>() },
		{ "mma.s8", multiplies_alike<emu::S8, cute::SM80_16x8x32_S32S8S8S32_TN, int8_t>() },
		{ "ldmatrix", loads_alike<false, cute::SM75_U32x4_LDSM_N>() },
		{ "ldmatrix.trans", loads_alike<true, cute::SM75_U16x8_LDSM_T>() },
	};

	for (const auto &[name, same] : results)
		printf("%s %s\n", name, same ? "agrees" : "DIFFERS");
}
