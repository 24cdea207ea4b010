/* The row copy and the embedding lookup, for both executors.  grid.x is the row. */
#pragma once

#include "kernels/cuda/foreign.cuh"

/* Writes out a product's input, of any groups, in float32.  With no gate and no gain that is a copy. */
static DEVICE void write_rows(const rows_args &a, const GridPosition &grid)
{
	const cuda_input &in = a.input;
	const uint32_t source = source_row(in, grid.x), width = in.width / in.groups;
	const float *x = row_of(in.x, source);
	const auto value = [&](uint32_t i) { return in.gate.data ? x[i] * silu(row_of(in.gate, source)[i]) : x[i]; };
	float *y = row_of(a.y, grid.x);

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (!in.gain) {
		for (uint32_t i = (grid.y * THREADS + threadIdx.x); i < in.width; i += grid.y_count * THREADS)
			y[i] = value(i);
		return;
	}
	for (uint32_t group = 0; group < in.groups; group += WARPS) {
		const uint32_t first = (group + warp()) * width, end = min(first + width, in.width);
		float squares = 0;
		for (uint32_t i = first + lane(); i < end; i += 32)
			squares = fmaf(value(i), value(i), squares);
		const float factor = inverse_rms(warp_sum(squares), width, in.epsilon);
		for (uint32_t i = first + lane(); i < end; i += 32)
			y[i] = value(i) * factor * in.gain[i];
	}
}

static DEVICE float table_value(uint32_t type, const uint8_t *row, uint32_t i)
{
	if (type == BOLT_Q8_0) {
		const uint8_t *block = row + i / 32 * sizeof(bolt_q8_0);
		return f16_float(at<uint16_t>(block)) * (float)at<int8_t>(block + 2 + i % 32);
	}
	if (type == BOLT_F32)
		return at<float>(row + 4 * i);
	return type == BOLT_F16 ? f16_float(at<uint16_t>(row + 2 * i))
	                        : __uint_as_float((uint32_t)at<uint16_t>(row + 2 * i) << 16);
}

/* A block has 1024 values of a row.  They cross the bus in whole lines, before they are taken apart. */
static DEVICE void embed(const embed_args &a, const GridPosition &grid)
{
	const uint32_t first = grid.y * 1024, count = min(a.width - first, 1024u);
	const auto bytes_of = [&](uint32_t n) {
		return n == a.width ? (uint32_t)a.row_bytes : n / 1024 * a.block_bytes;
	};
	float *y = row_of(a.y, grid.x) + first;
	int32_t token = as_global(a.tokens)[grid.x];

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (token >= GIVEN_EMBEDDING) {
		for (uint32_t i = threadIdx.x; i < count; i += THREADS)
			y[i] = a.embeddings[(size_t)(token - GIVEN_EMBEDDING) * a.width + first + i];
		return;
	}
	token = token < 0 ? a.ids[BOLT_INDIRECT(token)] : token;
	const size_t start = (size_t)token * a.row_bytes + bytes_of(first);
	for (uint32_t i = threadIdx.x * 16; i < start % 16 + bytes_of(first + count) - bytes_of(first);
	     i += THREADS * 16)
		*shared_at<uint4>(i) = at<uint4>(a.table + start / 16 * 16 + i);
	sync_block();
	const auto *row = shared_at<const uint8_t>(start % 16);
	if (!cuda_is_foreign(a.type)) {
		for (uint32_t i = threadIdx.x; i < count; i += THREADS)
			y[i] = table_value(a.type, row, i) * a.scale;
	} else if (threadIdx.x * 8 < count) {
		const Inputs w = community_weights(a.type, row, threadIdx.x * 8, a.codebooks);
		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			y[threadIdx.x * 8 + i] = w.v[i] * a.scale;
	}
}
