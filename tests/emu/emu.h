/*
 * A CUDA card made of fibres, one for each thread, to test the kernels where there is no GPU.  It takes the least
 * convenient course that CUDA allows: fresh memory is full of NaN, work is done as late as it may be, and blocks, warps
 * and lanes run in changing orders.  What a card would not run aborts the program.
 *
 *   BOLT_EMU_CARD       one of the GPUs in card.cc, or "none"
 *   BOLT_EMU_TRACE      a file that gets a line for each allocation, launch and replay
 *   BOLT_EMU_BROKEN     a kernel that is to do nothing
 *   BOLT_EMU_CRASH      a kernel whose replay in a graph is to fail
 *   BOLT_EMU_REFUSE     a kernel whose launch is to return cudaErrorCooperativeLaunchTooLarge
 *   BOLT_EMU_DRY        if set, kernels are checked but not run while a large allocation exists, for a full-size model
 *   BOLT_TEST_SEED      the seed of the orders
 *
 * For cooperative launches, each of which adds "cooperative KERNEL N" to the trace, with N counted from 1:
 *
 *   BOLT_EMU_STALL      N: in launch N, block 0 does not start until another block has called store_relaxed()
 *   BOLT_EMU_SKIP_WAIT  K: load_acquire() of word K of its allocation returns UINT32_MAX and acquires nothing.  The
 *                       trace has a line "wait KERNEL K" for each word that a launch has loaded so.
 *   BOLT_EMU_RACES      the memory that is checked for data races: "all" (the default), "global" or "none"
 *
 * The report of a race has two code addresses; `addr2line -fie EXECUTABLE ADDRESS` prints their source lines.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

namespace emu
{

struct Kernel {
	const char *name;
	void (*body)(const void *arguments);
	size_t argument_bytes;
	unsigned most_threads;
	size_t most_shared_bytes = 48 << 10;
};

struct Launch {
	const Kernel *kernel;
	dim3 grid, block;
	size_t shared_bytes;
	bool overlaps, is_cooperative, has_bulk_copy;
	std::vector<uint64_t> arguments;
};

[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void trace(const char *what, const char *name, size_t number);
size_t random_below(size_t limit);

/* card.cc */
const cudaDeviceProp *card();
/* A simulated timer, which advances at each call so that a run is reproducible. */
uint64_t get_nanoseconds();

/* memory.cc */
enum class Memory { PAGEABLE, PINNED, CARD };
Memory memory_of(const void *address, size_t bytes);
bool holds_large_allocation();
bool overlaps_allocation(uintptr_t start, size_t bytes);
/* From the start of the allocation that contains `address`. */
size_t get_allocation_offset(const void *address);

/* grid.cc.  One block of `next`, if there is one, first runs until it waits for this kernel. */
void run(const Launch &launch, const Launch *next);

/* The rest is for the threads of a kernel.  kernels/cuda/ptx.cuh documents the functions that it also declares. */
void wait_for_previous();

/* block.cc */
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern uint8_t *shared;

/* Once all 32 lanes have come with the same action, it is applied to their operands. */
using Action = void (*)(void *const (&operands)[32]);
void meet_warp(Action action, void *operands);
/* Returns the OR of the votes. */
bool wait_at_barrier(uint32_t id, uint32_t thread_count, bool vote);
void check_shared(const void *address, size_t bytes, size_t alignment);

/* collectives.cc */
using Words = uint32_t __attribute__((vector_size(16)));
void sync_warp();
uint64_t shuffle_lanes(uint64_t value, unsigned source_lane);
uint32_t reduce_max(uint32_t value);
uint32_t reduce_or(uint32_t value);
Words multiply_f16(Words c, Words a, uint32_t b0, uint32_t b1);
Words multiply_bf16(Words c, Words a, uint32_t b0, uint32_t b1);
Words multiply_s8(Words c, Words a, uint32_t b0, uint32_t b1);
Words load_matrix_rows(const void *row, bool is_transposed);

/* copies.cc */
void start_copy(void *to, const void *from, size_t bytes, bool has_source);
void commit_copies();
void finish_copies(size_t pending_group_count);

/* mbarrier.cc */
void init_mbarrier(uint64_t *address, uint32_t arrival_count);
void arrive_mbarrier(uint64_t *address);
void arrive_after_copies(uint64_t *address);
bool test_mbarrier(uint64_t *address, uint32_t parity);
bool has_bulk_copy();
void copy_bulk(void *to, const void *from, uint32_t run_bytes, uint64_t *address, uint32_t run_count = 1, uint32_t stride = 0);

/* atomics.cc */
uint32_t load_acquire(const uint32_t *address);
uint32_t load_relaxed(const uint32_t *address);
void store_relaxed(uint32_t *address, uint32_t value);
void increment_relaxed(uint32_t *address);
void fence_release();
void pause_thread();
/* __threadfence().  It acquires what the thread's add_atomically() and increment_modulo() calls have observed. */
void fence_acquire_release();
uint32_t add_atomically(uint32_t *address, uint32_t value);
uint32_t increment_modulo(uint32_t *address, uint32_t max_value);
void or_atomically(uint32_t *address, uint32_t value);
void max_atomically(unsigned long long *address, unsigned long long value);

/* races.cc.  Atomic accesses do not conflict with each other.  `code` is the return address in the kernel. */
enum class Access : uint8_t { READ, WRITE, ATOMIC };
void record_access(const void *address, size_t bytes, Access kind, const void *code);

} // namespace emu
