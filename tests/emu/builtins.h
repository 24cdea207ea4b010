/* What nvcc gives every .cu file.  All threads run on one of the host's, so an atomic is a plain operation. */
#pragma once

#include <algorithm>
#include <cstdlib>
#include <math.h>
#include <string.h>

#include "tests/emu/emu.h"
#include "tests/emu/matrix.h"

using emu::blockDim, emu::blockIdx, emu::gridDim, emu::threadIdx;

struct alignas(8) uint2 {
	uint32_t x, y;
};

struct alignas(16) uint4 {
	uint32_t x, y, z, w;
};

struct alignas(8) float2 {
	float x, y;
};

struct alignas(16) float4 {
	float x, y, z, w;
};

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's */

static inline uint32_t min(uint32_t a, uint32_t b)
{
	return std::min(a, b);
}

static inline uint32_t max(uint32_t a, uint32_t b)
{
	return std::max(a, b);
}

static inline uint32_t __float_as_uint(float value)
{
	return emu::bits_as<uint32_t>(value);
}

static inline float __uint_as_float(uint32_t bits)
{
	return emu::bits_as<float>(bits);
}

static inline int32_t __float2int_rn(float value)
{
	return isnan(value) ? 0 : (int32_t)std::clamp<double>(nearbyintf(value), INT32_MIN, INT32_MAX);
}

/* It multiplies by a reciprocal, which past 2^126 is 0. */
static inline float __fdividef(float a, float b)
{
	return a * (fabsf(b) > 0x1p126f ? 0 : 1 / b);
}

static inline float rsqrtf(float x)
{
	return 1 / sqrtf(x);
}

static inline void sincospif(float x, float *sine, float *cosine)
{
	*sine = (float)sin(M_PI * x);
	*cosine = (float)cos(M_PI * x);
}

static inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector)
{
	uint32_t result = 0;

	for (int i = 0; i < 4; i++)
		result |= (uint32_t)(((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
	return result;
}

template <class T> static inline T __ldcg(const T *from)
{
	return *from;
}

static inline void __threadfence()
{
	emu::fence_acquire_release();
}

static inline uint32_t atomicAdd(uint32_t *to, uint32_t value)
{
	return emu::add_atomically(to, value);
}

static inline void atomicOr(uint32_t *to, uint32_t value)
{
	emu::or_atomically(to, value);
}

static inline void atomicMax(unsigned long long *to, unsigned long long value)
{
	emu::max_atomically(to, value);
}

/* It flushes subnormals.  The order of additions changes the result, so race detection treats it as a plain write. */
static inline void atomicAdd(float *to, float value)
{
	const auto flush = [](float x) { return fabsf(x) < 0x1p-126f ? 0 : x; };

	*to = flush(flush(*to) + flush(value));
}

static inline uint32_t atomicInc(uint32_t *to, uint32_t last)
{
	return emu::increment_modulo(to, last);
}

static inline void __syncthreads()
{
	emu::wait_at_barrier(0, blockDim.x, false);
}

static inline int __syncthreads_or(int vote)
{
	return emu::wait_at_barrier(0, blockDim.x, vote);
}

static inline void __syncwarp()
{
	emu::sync_warp();
}

static inline void require_all_lanes(uint32_t mask)
{
	if (mask != 0xffffffff)
		emu::fail("only whole warps are emulated");
}

template <class T> static inline T __shfl_sync(uint32_t mask, T value, int source_lane)
{
	using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

	require_all_lanes(mask);
	return emu::bits_as<T>((Bits)emu::shuffle_lanes(emu::bits_as<Bits>(value), source_lane));
}

template <class T> static inline T __shfl_xor_sync(uint32_t mask, T value, int distance)
{
	return __shfl_sync(mask, value, (int)threadIdx.x ^ distance);
}

static inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value)
{
	require_all_lanes(mask);
	return emu::reduce_max(value);
}

static inline uint32_t __ballot_sync(uint32_t mask, int vote)
{
	require_all_lanes(mask);
	return emu::reduce_or(vote ? 1u << threadIdx.x % 32 : 0);
}

static inline int __popc(uint32_t bits)
{
	return __builtin_popcount(bits);
}

static inline int __ffs(uint32_t bits)
{
	return __builtin_ffs((int)bits);
}

static inline int __any_sync(uint32_t mask, int vote)
{
	return (int)__reduce_max_sync(mask, vote != 0);
}

#ifdef __SANITIZE_THREAD__
/* The compiler instruments these two only where it replaces them with one load and one store. */
extern "C" void __tsan_read_range(void *address, long bytes);
extern "C" void __tsan_write_range(void *address, long bytes);

static inline __attribute__((always_inline)) void *copy_instrumented(void *to, const void *from, size_t bytes)
{
	if (!__builtin_constant_p(bytes) || bytes > 8 || bytes & (bytes - 1)) {
		__tsan_read_range(const_cast<void *>(from), bytes);
		__tsan_write_range(to, bytes);
	}
	return memcpy(to, from, bytes);
}

static inline void *fill_instrumented(void *to, int byte, size_t bytes)
{
	__tsan_write_range(to, bytes);
	return memset(to, byte, bytes);
}

#define memcpy copy_instrumented
#define memset fill_instrumented
#endif

/* NOLINTEND(bugprone-reserved-identifier) */
