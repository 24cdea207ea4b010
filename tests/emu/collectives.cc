/*
 * Warp collectives.  They are out of line, and take their operands in registers, so that a kernel that is instrumented
 * for race detection does not instrument them.
 */
#include <algorithm>

#include "tests/emu/emu.h"
#include "tests/emu/matrix.h"

namespace emu
{
namespace
{

struct Shuffle {
	uint64_t input, output;
	unsigned source_lane;
};

void apply_shuffle(void *const (&operands)[32])
{
	for (void *operand : operands) {
		auto *shuffle = static_cast<Shuffle *>(operand);
		shuffle->output = static_cast<Shuffle *>(operands[shuffle->source_lane])->input;
	}
}

template <bool IS_MAX> void apply_reduction(void *const (&operands)[32])
{
	uint32_t result = 0;

	for (void *operand : operands) {
		const uint32_t value = *static_cast<uint32_t *>(operand);
		result = IS_MAX ? std::max(result, value) : result | value;
	}
	for (void *operand : operands)
		*static_cast<uint32_t *>(operand) = result;
}

template <class Kind> Words multiply_fragments(Words c, Words a, uint32_t b0, uint32_t b1)
{
	Fragments<Kind> fragments = { { a[0], a[1], a[2], a[3] }, { b0, b1 }, {} };

	memcpy(fragments.c, &c, sizeof c);
	meet_warp(multiply<Kind>, &fragments);
	memcpy(&c, fragments.c, sizeof c);
	return c;
}

} // namespace

void sync_warp()
{
	meet_warp([](void *const(&)[32]) {}, nullptr);
}

uint64_t shuffle_lanes(uint64_t value, unsigned source_lane)
{
	Shuffle shuffle = { value, value, source_lane % 32 };

	meet_warp(apply_shuffle, &shuffle);
	return shuffle.output;
}

uint32_t reduce_max(uint32_t value)
{
	meet_warp(apply_reduction<true>, &value);
	return value;
}

uint32_t reduce_or(uint32_t value)
{
	meet_warp(apply_reduction<false>, &value);
	return value;
}

Words multiply_f16(Words c, Words a, uint32_t b0, uint32_t b1)
{
	return multiply_fragments<F16>(c, a, b0, b1);
}

Words multiply_bf16(Words c, Words a, uint32_t b0, uint32_t b1)
{
	return multiply_fragments<Bf16>(c, a, b0, b1);
}

Words multiply_s8(Words c, Words a, uint32_t b0, uint32_t b1)
{
	return multiply_fragments<S8>(c, a, b0, b1);
}

Words load_matrix_rows(const void *row, bool is_transposed)
{
	MatrixLoad load = { static_cast<const uint16_t *>(row), {} };

	check_shared(row, 16, 16);
	record_access(row, 16, Access::READ, __builtin_return_address(0));
	meet_warp(is_transposed ? load_matrices<true> : load_matrices<false>, &load);
	return Words{ load.r[0], load.r[1], load.r[2], load.r[3] };
}

} // namespace emu
