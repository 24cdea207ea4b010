/* Norms and rotates a row's queries and keys, and adds its keys and values to the cache. */
#pragma once

#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/inputs.cuh"

static DEVICE float *head_of(const attention_args &a, uint32_t row, uint32_t h)
{
	return h < a.heads ? row_of(a.q, row) + h * a.width : row_of(a.k, row) + (h - a.heads) * a.width;
}

static DEVICE void norm_heads(const attention_args &a, uint32_t row)
{
	for (uint32_t first = 0; first < a.heads + a.kv_heads; first += WARPS) {
		const uint32_t h = first + warp(), width = h < a.heads + a.kv_heads ? a.width : 0;
		Inputs x = load_inputs(head_of(a, row, h), FORM_F32, 0, width);
		const float squares =
		        apply_gain(x, load_inputs(h < a.heads ? a.q_gain : a.k_gain, FORM_F32, 0, a.width));
		const float f = inverse_rms(squares, a.width, a.epsilon);
		if (lane() * 4 < width)
			at<float4>(head_of(a, row, h) + lane() * 4) = { x.v[0] * f, x.v[1] * f, x.v[2] * f,
				                                        x.v[3] * f };
	}
}

static DEVICE void rotate(const attention_args &a, uint32_t row, uint32_t position)
{
	const uint32_t half = a.width / 2;

	for (uint32_t i = lane(); i < half; i += 32) {
		/* At a late position a float has too few bits for the angle, but enough for its part of a turn. */
		const double turns = position * exp2(a.rope_log2_step * i) * (0.5 * M_1_PI);
		const uint32_t first = a.rope_adjacent ? 2 * i : i, second = a.rope_adjacent ? first + 1 : first + half;
		float sine, cosine;
		sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
		for (uint32_t h = warp(); h < a.heads + a.kv_heads; h += WARPS) {
			float *x = head_of(a, row, h);
			const float u = x[first], v = x[second];
			x[first] = u * cosine - v * sine;
			x[second] = u * sine + v * cosine;
		}
	}
}

/* By one warp, a lane for four of the `width` elements.  With a width of 0 nothing is accessed. */
static DEVICE void store_head(const attention_args &a, uint8_t *head, uint32_t values, uint32_t position,
                              const float *x, uint32_t width)
{
	const bool present = lane() * 4 < width;
	uint8_t *row = cache_row(a, head, values, position);
	uint32_t largest = 0, bytes = 0;
	float v[4];

	UNROLL
	for (uint32_t i = 0; i < 4; i++) {
		v[i] = present ? within_half(x[lane() * 4 + i]) : 0;
		largest = max(largest, size_bits(v[i]));
	}
	if (!a.eight_bits) {
		if (present)
			at<uint2>(row + lane() * 8) = { f16_pair(v[0], v[1]), f16_pair(v[2], v[3]) };
		return;
	}
	const float size = __uint_as_float(__reduce_max_sync(ALL_LANES, largest)), up = 127 / fmaxf(size, 1e-30f);
	UNROLL
	for (uint32_t i = 0; i < 4; i++) {
		const int32_t n = __float2int_rn(v[i] * up);
		bytes |= values ? (abs(n) & 0x7fu) << 8 * i | (uint32_t)(n < 0) << (8 * (i ^ 1) + 7)
		                : (n & 0xffu) << 8 * i;
	}
	if (present)
		at<uint32_t>(row + lane() * 4) = bytes;
	if (lane() == 0 && present)
		*cache_scale(a, head, values, position) = size;
}

static DEVICE void cache_rows(const attention_args &a, const GridPosition &grid)
{
	const uint32_t row = grid.x;
	const cuda_span span = as_global(a.spans)[as_global(a.span_of_row)[row]];
	const uint32_t position = span.position + row - span.first, page = page_of(a, span, position);

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (a.k_gain) {
		norm_heads(a, row);
		sync_block();
	}
	if (a.has_rope) {
		rotate(a, row, position);
		sync_block();
	}
	for (uint32_t first = 0; first < 2 * a.kv_heads; first += WARPS) {
		const uint32_t i = first + warp();
		store_head(a, cache_head(a, span, page, i / 2), i % 2, position,
		           row_of(i % 2 ? a.v : a.k, row) + i / 2 * a.width, i < 2 * a.kv_heads ? a.width : 0);
	}
}
