/* All the inline PTX, and all else that only nvcc understands.  tests/emu has a host version of each name here. */
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define NOT_INLINED __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)

/*
 * Defines the kernel that args.h declares as bolt_cuda_NAME.  At least `blocks` blocks fit a multiprocessor.  Unless
 * `end_time` is NULL, it receives the time at which the last block ends.
 */
#define KERNEL(name, Args, threads, blocks, body)                                           \
	static __global__ void __launch_bounds__(threads, blocks)                           \
	        name##_kernel(const __grid_constant__ Args a, unsigned long long *end_time) \
	{                                                                                   \
		body(a);                                                                    \
		if (end_time && threadIdx.x == 0)                                           \
			atomicMax(end_time, (unsigned long long)get_nanoseconds());         \
	}                                                                                   \
	extern "C" const struct cuda_kernel bolt_cuda_##name = { (const void *)name##_kernel, sizeof(Args) }

static DEVICE uint8_t *get_dynamic_shared_memory()
{
	extern __shared__ __align__(128) uint8_t dynamic_shared[];

	return dynamic_shared;
}

/*
 * From compute capability 9.0 that address includes the block's rank in its cluster, which the compiler rereads from a
 * slow special register at many uses.  Without clusters it is the constant below.  A kernel that relies on this defines
 * CONSTANT_SHARED_ADDRESS, and checks is_shared_address_valid() first.
 */
static DEVICE uint8_t *shared_memory()
{
#if defined(CONSTANT_SHARED_ADDRESS) && __CUDA_ARCH__ >= 900
	return static_cast<uint8_t *>(__cvta_shared_to_generic(1024));
#else
	return get_dynamic_shared_memory();
#endif
}

static DEVICE bool is_shared_address_valid()
{
	uint32_t address = (uint32_t)__cvta_generic_to_shared(get_dynamic_shared_memory());

	asm volatile("" : "+r"(address)); /* keeps the comparison from being folded */
	return address == (uint32_t)__cvta_generic_to_shared(shared_memory());
}

/*
 * Tells the compiler that `pointer` is in global memory, which it cannot infer for arguments in shared memory.  A
 * generic access is slower, and its result counts as divergent within a warp.
 */
template <class T> static DEVICE T *as_global(T *pointer)
{
	__builtin_assume(__isGlobal(pointer));
	return pointer;
}

static DEVICE uint32_t shared_address(const void *pointer)
{
	return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* c[16][8] += a[16][16] b[16][8], spread over a warp as the PTX manual lays out m16n8k16. */
static DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
	             "{%0,%1,%2,%3};"
	             : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
	             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

static DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
	             "{%0,%1,%2,%3};"
	             : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
	             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The same with signed bytes, 32 deep. */
static DEVICE void mma_s8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
	             "{%0,%1,%2,%3};"
	             : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
	             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Four 8 x 8 matrices of 16-bit elements.  Lane l names row l % 8 of matrix l / 8. */
static DEVICE void load_matrices(uint32_t (&r)[4], const void *row)
{
	asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
	             : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
	             : "r"(shared_address(row))
	             : "memory");
}

static DEVICE void load_matrices_transposed(uint32_t (&r)[4], const void *row)
{
	asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
	             : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
	             : "r"(shared_address(row))
	             : "memory");
}

/* From global to shared memory, 4 or 16 bytes; zeros, with nothing read, unless `wanted`. */
template <int BYTES> static DEVICE void copy_async(void *to, const void *from, bool wanted = true)
{
	const uint32_t address = shared_address(to), size = wanted ? BYTES : 0;

	if constexpr (BYTES == 16)
		asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size)
		             : "memory");
	else
		asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size)
		             : "memory");
}

static DEVICE void commit_copies()
{
	asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups of copies but the newest PENDING. */
template <int PENDING> static DEVICE void wait_for_copies()
{
	asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Of global memory that will not be read again soon. */
static DEVICE uint4 load_once(const void *from)
{
	uint4 v;

	asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
	             : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
	             : "l"(from));
	return v;
}

/* A whole warp asks for a range, of a multiple of 16 bytes, to be brought into L2. */
static DEVICE void prefetch(const void *from, uint32_t bytes)
{
#if __CUDA_ARCH__ >= 900
	if (threadIdx.x % 32 == 0 && bytes)
		asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#else
	for (uint32_t at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64)
		asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)from + at));
#endif
}

#if __CUDA_ARCH__ >= 900
#define OVERLAPPING_KERNELS 2
#else
#define OVERLAPPING_KERNELS 1
#endif

/*
 * From compute capability 9.0 a kernel starts while the one before it is still running.  Every block calls both of
 * these.  Until the second returns it writes no global memory, and reads only the weights and the batch's tables.
 */
static DEVICE void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.launch_dependents;");
#endif
}

static DEVICE void wait_for_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* A "pair" is two 16-bit floats in a word, the first in its low half. */
static DEVICE uint32_t f16_pair(float first, float second)
{
	uint32_t pair;

	asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
	return pair;
}

static DEVICE uint32_t bf16_pair(float first, float second)
{
	uint32_t pair;

	asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
	return pair;
}

static DEVICE float f16_float(uint16_t half)
{
	float value;

	asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
	return value;
}

/* Both keep subnormals. */
static DEVICE uint32_t f16_multiply(uint32_t a, uint32_t b)
{
	uint32_t pair;

	asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
	return pair;
}

static DEVICE uint32_t f16_subtract(uint32_t a, uint32_t b)
{
	uint32_t pair;

	asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
	return pair;
}

/* Within two units of the last place; a subnormal result is 0. */
static DEVICE float power_of_two(float x)
{
	float y;

	asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
	return y;
}

/* Named barrier `id` (1 to 15) for `thread_count` threads, which are whole warps. */
static DEVICE void sync_threads(uint32_t id, uint32_t thread_count)
{
	asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
}

/* The same barrier; returns whether any of its threads passed true in `vote`. */
static DEVICE bool sync_threads_or(uint32_t id, uint32_t thread_count, bool vote)
{
	uint32_t result;

	asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
	             : "=r"(result)
	             : "r"(id), "r"(thread_count), "r"((uint32_t)vote)
	             : "memory");
	return __any_sync(0xffffffff, result); /* otherwise the compiler assumes that the lanes may disagree */
}

/*
 * An mbarrier is 8 bytes of shared memory.  A phase completes after `arrival_count` arrivals and all the bytes of its
 * bulk copies.  A block barrier must separate the initialization from the first use.
 */
static DEVICE void init_mbarrier(uint64_t *mbarrier, uint32_t arrival_count)
{
	asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(arrival_count)
	             : "memory");
#if __CUDA_ARCH__ >= 900
	asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* One arrival, with release semantics at block scope. */
static DEVICE void arrive_mbarrier(uint64_t *mbarrier)
{
	asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(mbarrier))
	             : "memory");
}

/* One arrival, made when all earlier copy_async() calls of this thread have completed. */
static DEVICE void arrive_after_copies(uint64_t *mbarrier)
{
	asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

/*
 * Whether the parity of the current phase differs from `parity`.  True has acquire semantics at block scope.  All lanes
 * of a warp call it together.
 */
static DEVICE bool test_mbarrier(uint64_t *mbarrier, uint32_t parity)
{
	uint32_t is_complete;

#if __CUDA_ARCH__ >= 900
#define MBARRIER_TEST "mbarrier.try_wait"
#else
#define MBARRIER_TEST "mbarrier.test_wait"
#endif
	asm volatile("{ .reg .pred p; " MBARRIER_TEST ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
	             : "=r"(is_complete)
	             : "r"(shared_address(mbarrier)), "r"(parity)
	             : "memory");
#if __CUDA_ARCH__ >= 900
	return is_complete;
#else
	return __all_sync(0xffffffff, is_complete); /* otherwise the compiler assumes that the lanes may disagree */
#endif
}

/* Whether the running code has copy_bulk(), which needs compute capability 9.0. */
static DEVICE bool has_bulk_copy()
{
#if __CUDA_ARCH__ >= 900
	return true;
#else
	return false;
#endif
}

/* True in one lane of the warp, which calls it converged. */
static DEVICE bool elect_lane()
{
#if __CUDA_ARCH__ >= 900
	uint32_t is_elected;

	asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
	return is_elected;
#else
	return threadIdx.x % 32 == 0;
#endif
}

/* One arrival on `mbarrier`, whose phase then also waits for `bytes` more bytes of copy_bulk(). */
static DEVICE void arrive_expecting_bytes([[maybe_unused]] uint64_t *mbarrier, [[maybe_unused]] uint32_t bytes)
{
#if __CUDA_ARCH__ >= 900
	asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes)
	             : "memory");
#endif
}

/* For sm_120 a cluster destination compiles to a library call.  The other form needs CUDA 12.8, as that GPU does. */
#if __CUDA_ARCH__ >= 1000
#define BULK_DESTINATION "shared::cta"
#else
#define BULK_DESTINATION "shared::cluster"
#endif

/* From global to shared memory.  The addresses and `bytes` are multiples of 16.  L2 evicts the source first. */
static DEVICE void copy_bulk([[maybe_unused]] void *to, [[maybe_unused]] const void *from,
                             [[maybe_unused]] uint32_t bytes, [[maybe_unused]] uint64_t *mbarrier)
{
#if __CUDA_ARCH__ >= 900
	uint64_t policy;

	asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
	asm volatile("cp.async.bulk." BULK_DESTINATION ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
	             "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
	             "l"(from), "r"(bytes), "r"(shared_address(mbarrier)), "l"(policy)
	             : "memory");
#endif
}

/* Requests the 32-byte sector at `address` into L2. */
static DEVICE void prefetch_sector(const void *address)
{
	asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* The next four access a word of global memory atomically, at device scope. */
static DEVICE uint32_t load_acquire(const uint32_t *address)
{
	uint32_t value;

	asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
	return value;
}

static DEVICE uint32_t load_relaxed(const uint32_t *address)
{
	uint32_t value;

	asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
	return value;
}

static DEVICE void store_relaxed(uint32_t *address, uint32_t value)
{
	asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

static DEVICE void increment_relaxed(uint32_t *address)
{
	asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

/* Makes each later increment_relaxed() of this thread release all accesses that happen before the fence. */
static DEVICE void fence_release()
{
	asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

/* For the body of a spin loop: leaves the issue slots to other warps for some tens of nanoseconds. */
static DEVICE void pause_thread()
{
	__nanosleep(20);
}

/* The device-wide timer.  Its resolution is 32 ns to 1 us, depending on the GPU. */
static DEVICE uint64_t get_nanoseconds()
{
	uint64_t time;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
	return time;
}
