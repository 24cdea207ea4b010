/* Small things that all the kernels use. */
#pragma once

#include <math.h>

#include "kernels/cuda/args.h"
#include "kernels/cuda/ptx.cuh"

constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

static DEVICE uint32_t lane()
{
	return threadIdx.x % 32;
}

static DEVICE uint32_t warp()
{
	return threadIdx.x / 32;
}

/*
 * Returns `value`, which is the same in all lanes, so that the compiler knows that branches on it do not diverge.  One
 * warp-wide operation under a branch that may diverge slows down the whole persistent kernel.
 */
template <class T> static DEVICE T as_uniform(T value)
{
	return __shfl_sync(ALL_LANES, value, 0);
}

/* A fragment of a tensor core's result gives a lane rows quad() and quad() + 8, columns 2 member() and the next. */
static DEVICE uint32_t quad()
{
	return lane() / 4;
}

static DEVICE uint32_t member()
{
	return lane() % 4;
}

/* The barrier of a block's compute threads: all of an ordinary kernel's, or the persistent kernel's consumers. */
static DEVICE void sync_block()
{
	sync_threads(1, min(blockDim.x, (uint32_t)THREADS));
}

static DEVICE bool sync_block_or(bool vote)
{
	return sync_threads_or(1, min(blockDim.x, (uint32_t)THREADS), vote);
}

/*
 * Replaces blockIdx and gridDim in a kernel body that both executors run.  The persistent kernel calls such a body once
 * for each block of the recorded grid.  The body has THREADS threads, and synchronizes them with sync_block().
 */
struct GridPosition {
	uint32_t x, y, x_count, y_count;
};

#define SHARED_KERNEL(name, Args, blocks, body)                                        \
	static DEVICE void run_##name##_block(const Args &a)                           \
	{                                                                              \
		body(a, GridPosition{ blockIdx.x, blockIdx.y, gridDim.x, gridDim.y }); \
	}                                                                              \
	KERNEL(name, Args, THREADS, blocks, run_##name##_block)

/* The persistent kernel reserves this many bytes at the start of shared memory, below the offsets of shared_at(). */
#ifndef RESERVED_SHARED_BYTES
#define RESERVED_SHARED_BYTES 0
#endif

template <class T> static DEVICE T *shared_at(uint32_t offset)
{
	return reinterpret_cast<T *>(shared_memory() + RESERVED_SHARED_BYTES + offset);
}

template <class T> static DEVICE T &at(void *address)
{
	return *static_cast<T *>(address);
}

template <class T> static DEVICE T at(const void *address)
{
	return *static_cast<const T *>(address);
}

static DEVICE float *row_of(const cuda_rows &rows, size_t row)
{
	return as_global(rows.data + row * rows.stride);
}

/* Over each LANES neighbours.  All get the same bits. */
template <int LANES = 32, class T> static DEVICE T warp_sum(T value)
{
	UNROLL
	for (int distance = LANES / 2; distance; distance /= 2)
		value += __shfl_xor_sync(ALL_LANES, value, distance);
	return value;
}

template <int LANES = 32> static DEVICE float warp_max(float value)
{
	UNROLL
	for (int distance = LANES / 2; distance; distance /= 2)
		value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
	return value;
}

/* As integers, sizes keep their order, and NaN is the largest. */
static DEVICE uint32_t size_bits(float value)
{
	return __float_as_uint(value) & 0x7fffffff;
}

/* Larger for the larger value and, of two equals, for the lower index.  Never 0. */
static DEVICE uint64_t rank_key(float value, uint32_t index)
{
	const uint32_t bits = __float_as_uint(value + 0.0f);

	return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

static DEVICE uint32_t index_of(uint64_t key)
{
	return ~(uint32_t)key;
}

static DEVICE uint64_t warp_largest_key(uint64_t key)
{
	const uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(key >> 32));

	return (uint64_t)high << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? (uint32_t)key : 0);
}

static DEVICE float4 add_scaled(float4 sum, float factor, float4 v)
{
	return { fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z),
		 fmaf(factor, v.w, sum.w) };
}

static DEVICE float silu(float x)
{
	return __fdividef(x, 1 + power_of_two(-LOG2_E * x));
}

/*
 * True in the last of `blocks` blocks to get here, which then sees all that the others wrote before.  The counter
 * starts at 0 and ends at 0.
 */
static DEVICE bool arrives_last(uint32_t *counter, uint32_t blocks)
{
	bool last = blocks == 1;

	__syncthreads();
	if (threadIdx.x == 0 && !last) {
		__threadfence();
		last = atomicInc(counter, blocks - 1) == blocks - 1;
		__threadfence();
	}
	return __syncthreads_or(last);
}
