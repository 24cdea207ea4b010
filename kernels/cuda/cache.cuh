/*
 * A key head's part of a page: the keys [64][width], then the values.  They are halves, or bytes under a float32 scale
 * for each row, those of the keys and of the values coming last.
 *
 * Key bytes are two's complement, for the integer tensor cores.  Value bytes are a magnitude and the sign of their
 * neighbour, so that masking a pair leaves the first as a subnormal half.
 */
#pragma once

#include "kernels/cuda/warp.cuh"

constexpr uint32_t VALUE_MASK = 0x807f807f;

static DEVICE uint32_t cache_row_bytes(const attention_args &a)
{
	return a.eight_bits ? a.width : 2 * a.width;
}

static DEVICE uint32_t page_of(const attention_args &a, const cuda_span &span, uint32_t position)
{
	const uint32_t page = position / BOLT_PAGE_TOKENS;

	return a.ring ? page % a.ring : as_global(a.pages)[span.pages + page];
}

static DEVICE uint8_t *cache_head(const attention_args &a, const cuda_span &span, uint32_t page, uint32_t kv_head)
{
	return (a.ring ? span.state + a.ring_start : a.cache) + page * a.page_bytes +
	       kv_head * bolt_attention_page_bytes(1, a.width, a.eight_bits);
}

/* `values` is 0 or 1 in both. */
static DEVICE uint8_t *cache_row(const attention_args &a, uint8_t *head, uint32_t values, uint32_t position)
{
	return head + (values * BOLT_PAGE_TOKENS + position % BOLT_PAGE_TOKENS) * cache_row_bytes(a);
}

static DEVICE float *cache_scale(const attention_args &a, uint8_t *head, uint32_t values, uint32_t position)
{
	return reinterpret_cast<float *>(cache_row(a, head, 2, 0)) + values * BOLT_PAGE_TOKENS +
	       position % BOLT_PAGE_TOKENS;
}

/* What is finite stays so as a half. */
static DEVICE float within_half(float x)
{
	return isfinite(x) ? fminf(fmaxf(x, -65504.0f), 65504.0f) : x;
}
