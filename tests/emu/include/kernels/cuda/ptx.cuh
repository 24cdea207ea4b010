/* Stands in for kernels/cuda/ptx.cuh, which says what each of these does. */
#pragma once

#include "tests/emu/builtins.h"

#define DEVICE inline __attribute__((always_inline))
#define UNROLL
#define NOT_INLINED __attribute__((noinline))
#define UNROLL_BY(count)

#define KERNEL(name, Args, threads, blocks, body)                                                               \
	static emu::Kernel name##_kernel = { #name, [](const void *a) { body(*static_cast<const Args *>(a)); }, \
		                             sizeof(Args), threads };                                           \
	extern "C" const struct cuda_kernel bolt_cuda_##name = { &name##_kernel, sizeof(Args) }

static inline uint8_t *shared_memory()
{
	return emu::shared;
}

template <auto multiply, class Sum>
static inline void mma(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	using Sums [[gnu::vector_size(16)]] = Sum;
	const auto sums = (Sums)multiply((emu::Words)Sums{ c[0], c[1], c[2], c[3] },
	                                 emu::Words{ a[0], a[1], a[2], a[3] }, b0, b1);

	for (int i = 0; i < 4; i++)
		c[i] = sums[i];
}

constexpr auto mma_f16 = mma<emu::multiply_f16, float>, mma_bf16 = mma<emu::multiply_bf16, float>;
constexpr auto mma_s8 = mma<emu::multiply_s8, int32_t>;

template <bool TRANSPOSED> static inline void ldmatrix(uint32_t (&r)[4], const void *row)
{
	const emu::Words words = emu::load_matrix_rows(row, TRANSPOSED);

	for (int i = 0; i < 4; i++)
		r[i] = words[i];
}

constexpr auto load_matrices = ldmatrix<false>, load_matrices_transposed = ldmatrix<true>;

template <int BYTES> static inline void copy_async(void *to, const void *from, bool wanted = true)
{
	emu::start_copy(to, from, BYTES, wanted);
}

using emu::commit_copies;

template <int PENDING> static inline void wait_for_copies()
{
	emu::finish_copies(PENDING);
}

static inline uint4 load_once(const void *from)
{
	if ((uintptr_t)from % 16)
		emu::fail("a load of 16 bytes is not aligned");
	return *static_cast<const uint4 *>(from);
}

static inline void prefetch(const void *from, uint32_t bytes)
{
	if (bytes && ((uintptr_t)from % 16 || bytes % 16 || emu::memory_of(from, bytes) != emu::Memory::CARD))
		emu::fail("a prefetch is not aligned, or leaves the card's memory");
}

static inline void let_next_kernel_start()
{
}

static inline void wait_for_previous_kernel()
{
	emu::wait_for_previous();
}

static inline uint32_t f16_pair(float first, float second)
{
	return emu::half_bits(first) | emu::half_bits(second) << 16;
}

static inline uint32_t bf16_pair(float first, float second)
{
	return emu::bfloat_bits(first) | emu::bfloat_bits(second) << 16;
}

static inline float f16_float(uint16_t half)
{
	return emu::half_value(half);
}

static inline uint32_t f16_multiply(uint32_t a, uint32_t b)
{
	return f16_pair(emu::half_value(a) * emu::half_value(b), emu::half_value(a >> 16) * emu::half_value(b >> 16));
}

static inline uint32_t f16_subtract(uint32_t a, uint32_t b)
{
	return f16_pair(emu::half_value(a) - emu::half_value(b), emu::half_value(a >> 16) - emu::half_value(b >> 16));
}

static inline float power_of_two(float x)
{
	return x < -126 ? 0 : exp2f(x);
}

static inline bool sync_threads_or(uint32_t id, uint32_t thread_count, bool vote)
{
	return emu::wait_at_barrier(id, thread_count, vote);
}

static inline void sync_threads(uint32_t id, uint32_t thread_count)
{
	sync_threads_or(id, thread_count, false);
}

using emu::arrive_after_copies, emu::arrive_mbarrier, emu::init_mbarrier, emu::test_mbarrier;
using emu::copy_bulk, emu::has_bulk_copy;
using emu::fence_release, emu::increment_relaxed, emu::load_acquire, emu::load_relaxed, emu::store_relaxed;
using emu::get_nanoseconds, emu::pause_thread;

static inline void prefetch_sector(const void *address)
{
	if (emu::memory_of(address, 1) != emu::Memory::CARD)
		emu::fail("the prefetched sector at %p is not in device memory", address);
}

template <class T> static inline T *as_global(T *pointer)
{
	return pointer;
}

static inline bool elect_lane()
{
	return threadIdx.x % 32 == 0;
}

static inline bool is_shared_address_valid()
{
	return true;
}
