/* The state of a resident block, and the emulator's internal interfaces.  Kernels do not include this. */
#pragma once

#include <deque>
#include <string>

#include "tests/emu/clock.h"
#include "tests/emu/emu.h"
#include "tests/emu/fiber.h"

namespace emu
{

constexpr unsigned BARRIER_COUNT = 16;

enum class State : uint8_t { READY, AT_COLLECTIVE, AT_BARRIER, AT_PREVIOUS, AT_MBARRIER, AT_WORD, DONE };

struct Warp;
struct Block;

/* A copy_async() in flight.  `data` was read when it was issued. */
struct Copy {
	void *to;
	uint8_t data[16];
	uint32_t bytes, group;
};

struct Poll {
	const void *address;
	uint32_t value; /* the parity requested, or the word loaded */
};

struct Thread {
	Fiber fiber;
	Warp *warp;
	unsigned index;
	State state;
	bool vote, has_waited_for_previous;
	Action action;
	void *operands;
	uint32_t barrier_id, barrier_thread_count;

	std::vector<Copy> copies;
	size_t completed_copy_count;
	uint32_t copy_group;

	Poll poll, relaxed_poll; /* the last test_mbarrier() or load_acquire(), and load_relaxed(), of a spin loop */
	uint32_t spin_count;     /* failed polls since the scheduler last forced the thread to spin */

	std::unique_ptr<Clock> fence_clock; /* the warp's clock at this thread's last fence */
	GridClock observed_clock;           /* what the next __threadfence() acquires */
};

struct Warp {
	Thread lanes[32];
	Block *block;
	unsigned index, grid_index;
	Clock clock;
};

struct Barrier {
	uint32_t warp_mask, thread_count;
	bool vote;
	Clock clock;
};

/* `data` was read when the copy was issued. */
struct BulkCopy {
	void *to;
	std::vector<uint8_t> data;
};

/* It takes effect when the first `copy_count` copies of `thread` have completed. */
struct DeferredArrival {
	Thread *thread;
	size_t copy_count;
};

struct Mbarrier {
	uint32_t expected_bytes;                /* of bulk copies that have not been issued yet */
	uint32_t expected_count, arrival_count; /* the second includes deferred arrivals */
	uint32_t phase, waiting_warp_mask;
	bool is_previous_phase_observed;
	std::vector<BulkCopy> bulk_copies;
	std::vector<DeferredArrival> deferred_arrivals;
	Clock arrival_clock, completed_clock;
};

/* The first read record and the first write record of 64 bytes of memory; 0 ends a list. */
struct ShadowLine {
	uint32_t reads, writes;
};

struct Block {
	const Launch *launch;
	size_t index;
	unsigned warp_count;
	uint32_t runnable_mask, live_mask; /* of warps */
	std::unique_ptr<uint8_t, decltype(&free)> memory{ nullptr, free };
	std::vector<std::unique_ptr<Warp>> warps;
	Barrier barriers[BARRIER_COUNT];
	std::deque<Mbarrier> mbarriers;
	std::vector<ShadowLine> shadow;
};

/* block.cc */
extern Block *current_block;
extern Thread *current_thread;
/* Increases whenever a thread does something that can unblock another. */
extern uint64_t progress_count;

size_t get_block_count(const Launch &launch);
std::vector<unsigned> make_permutation(size_t count);
void init_block(Block &block, const Launch &launch, size_t index);
void enter_block(Block &block);
/* Runs a warp of the current block until it blocks, yields or reaches a barrier. */
void run_warp(Warp &warp);
void suspend_thread(State state);
void wake_thread(Thread &thread);
/* Adds the warp's accesses so far to `to`, and starts its next epoch. */
void release_warp_clock(Warp &warp, Clock &to);
[[noreturn]] void fail_in_thread(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* cooperative.cc */
void run_cooperative(const Launch &launch);
/* Sometimes lets other warps run before the current thread continues. */
void offer_preemption();
/* Whether the current thread is to continue its spin loop, instead of sleeping, after a failed poll. */
bool is_spin_forced();
void resume_stalled_block();

/* deadlock.cc */
[[noreturn]] void report_deadlock(const std::vector<const Block *> &blocks);

/* copies.cc */
void complete_copies(Thread &thread, size_t copy_count);
void check_no_copies_in_flight(const Block &block);

/* mbarrier.cc */
std::string describe_mbarrier(const Block &block, const void *address);

/* atomics.cc */
void finish_atomics(const Launch &launch);

/* races.cc */
void start_race_detection(const Launch &launch);
void init_shadow(Block &block);
void stop_race_detection();

} // namespace emu
