/* Runs the warps of a block: lane order, warp collectives and barriers. */
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "tests/emu/block.h"

namespace emu
{

dim3 threadIdx, blockIdx, blockDim, gridDim;
uint8_t *shared;
Block *current_block;
Thread *current_thread;
uint64_t progress_count;

namespace
{

/* Each lane switches directly to the next in the queue.  The last entry is the scheduler. */
Thread scheduler, *run_queue[33], **next_in_queue;

void switch_to_next(Thread &from)
{
	Thread *next = *next_in_queue++;

	current_thread = next;
	threadIdx.x = next->index;
	switch_fiber(from.fiber, next->fiber);
}

void run_thread()
{
	for (;;) {
		current_block->launch->kernel->body(current_block->launch->arguments.data());
		progress_count++;
		suspend_thread(State::DONE);
	}
}

std::unique_ptr<Warp> create_warp(Block &block, unsigned index)
{
	auto warp = std::make_unique<Warp>();

	warp->block = &block;
	warp->index = index;
	for (unsigned lane = 0; lane < 32; lane++) {
		warp->lanes[lane].warp = warp.get();
		warp->lanes[lane].index = index * 32 + lane;
		init_fiber(warp->lanes[lane].fiber, run_thread);
	}
	return warp;
}

void reset_warp(Warp &warp)
{
	warp.grid_index = (unsigned)warp.block->index * warp.block->warp_count + warp.index;
	warp.clock = {};
	warp.clock.block[warp.index] = 1;
	for (Thread &thread : warp.lanes) {
		thread.state = State::READY;
		thread.has_waited_for_previous = false;
		thread.copies.clear();
		thread.poll = thread.relaxed_poll = {};
		thread.fence_clock.reset();
		thread.observed_clock.reset();
	}
}

/* Runs each lane in `state` until it suspends, in a random order. */
void run_lanes(Warp &warp, State state)
{
	const auto order = (unsigned)random_below(32);
	Thread **end = run_queue;

	for (unsigned i = 0; i < 32; i++) {
		*end = &warp.lanes[i ^ order];
		end += warp.lanes[i ^ order].state == state;
	}
	*end = &scheduler;
	next_in_queue = run_queue;
	if (end != run_queue)
		switch_to_next(scheduler);
}

[[noreturn]] void report_divergence(const Warp &warp)
{
	fail("%s: block %zu warp %u: the lanes have diverged at a barrier or a warp collective",
	     warp.block->launch->kernel->name, warp.block->index, warp.index);
}

void complete_barrier(Block &block, Barrier &barrier)
{
	for (uint32_t mask = barrier.warp_mask; mask; mask &= mask - 1) {
		Warp &warp = *block.warps[__builtin_ctz(mask)];
		for (Thread &thread : warp.lanes) {
			thread.state = State::READY;
			thread.vote = barrier.vote;
		}
		if (block.launch->is_cooperative)
			join_clocks(warp.clock, barrier.clock);
	}
	block.runnable_mask |= barrier.warp_mask;
	barrier = {};
}

void arrive_at_barrier(Warp &warp)
{
	Block &block = *warp.block;
	const uint32_t id = warp.lanes[0].barrier_id, thread_count = warp.lanes[0].barrier_thread_count;
	const char *name = block.launch->kernel->name;

	if (id >= BARRIER_COUNT || !thread_count || thread_count % 32 || thread_count > blockDim.x)
		fail("%s: barrier %u for %u threads is invalid in a block of %u", name, id, thread_count, blockDim.x);
	Barrier &barrier = block.barriers[id];
	if (barrier.warp_mask && barrier.thread_count != thread_count)
		fail("%s: barrier %u is used with the thread counts %u and %u at once", name, id, barrier.thread_count,
		     thread_count);
	for (const Thread &thread : warp.lanes) {
		if (thread.barrier_id != id || thread.barrier_thread_count != thread_count)
			report_divergence(warp);
		barrier.vote |= thread.vote;
	}
	barrier.thread_count = thread_count;
	barrier.warp_mask |= 1u << warp.index;
	progress_count++;
	if (block.launch->is_cooperative)
		release_warp_clock(warp, barrier.clock);
	if (__builtin_popcount(barrier.warp_mask) * 32u == thread_count)
		complete_barrier(block, barrier);
}

constexpr unsigned get_bit(State state)
{
	return 1u << (unsigned)state;
}

/* Runs the ready lanes and their collectives.  Returns the set of states in which the lanes stop. */
unsigned run_collectives(Warp &warp)
{
	for (State state = State::READY;; state = State::AT_COLLECTIVE) {
		const Thread &first = warp.lanes[0];
		void *operands[32];
		unsigned states = 0;
		bool is_same_action = true;

		run_lanes(warp, state);
		for (unsigned i = 0; i < 32; i++) {
			states |= get_bit(warp.lanes[i].state);
			is_same_action &= warp.lanes[i].action == first.action;
			operands[i] = warp.lanes[i].operands;
		}
		if (states != get_bit(State::AT_COLLECTIVE))
			return states;
		if (!is_same_action)
			report_divergence(warp);
		first.action(operands);
	}
}

} // namespace

size_t get_block_count(const Launch &launch)
{
	return (size_t)launch.grid.x * launch.grid.y * launch.grid.z;
}

std::vector<unsigned> make_permutation(size_t count)
{
	std::vector<unsigned> order(count);

	std::iota(order.begin(), order.end(), 0);
	for (size_t i = 1; i < count; i++)
		std::swap(order[i], order[random_below(i + 1)]);
	return order;
}

void init_block(Block &block, const Launch &launch, size_t index)
{
	void *memory = nullptr;

	if (posix_memalign(&memory, 128, std::max<size_t>(launch.shared_bytes, 1)))
		fail("cannot allocate %zu bytes of shared memory", launch.shared_bytes);
	block.memory.reset(static_cast<uint8_t *>(memset(memory, 0xff, launch.shared_bytes)));
	block.launch = &launch;
	block.index = index;
	block.warp_count = launch.block.x / 32;
	block.runnable_mask = block.live_mask = UINT32_MAX >> (32 - block.warp_count);
	block.mbarriers.clear();
	for (unsigned i = 0; i < block.warp_count; i++) {
		if (i == block.warps.size())
			block.warps.push_back(create_warp(block, i));
		reset_warp(*block.warps[i]);
	}
}

void enter_block(Block &block)
{
	const auto index = (unsigned)block.index;

	current_block = &block;
	gridDim = block.launch->grid;
	blockDim = block.launch->block;
	blockIdx = { index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y };
	shared = block.memory.get();
}

void run_warp(Warp &warp)
{
	const unsigned states = run_collectives(warp);

	if (states & get_bit(State::READY))
		return;
	warp.block->runnable_mask &= ~(1u << warp.index);
	if (states == get_bit(State::AT_BARRIER))
		arrive_at_barrier(warp);
	else if (states == get_bit(State::DONE))
		warp.block->live_mask &= ~(1u << warp.index);
	else if (states != get_bit(State::AT_PREVIOUS) &&
	         !(states & (get_bit(State::AT_MBARRIER) | get_bit(State::AT_WORD))))
		report_divergence(warp);
}

void suspend_thread(State state)
{
	current_thread->state = state;
	switch_to_next(*current_thread);
}

void wake_thread(Thread &thread)
{
	thread.state = State::READY;
	thread.warp->block->runnable_mask |= 1u << thread.warp->index;
}

void release_warp_clock(Warp &warp, Clock &to)
{
	join_clocks(to, warp.clock);
	warp.clock.block[warp.index]++;
}

void fail_in_thread(const char *format, ...)
{
	char message[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof message, format, arguments);
	va_end(arguments);
	fail("%s: block %zu thread %u: %s", current_block->launch->kernel->name, current_block->index, threadIdx.x,
	     message);
}

void meet_warp(Action action, void *operands)
{
	current_thread->action = action;
	current_thread->operands = operands;
	suspend_thread(State::AT_COLLECTIVE);
}

bool wait_at_barrier(uint32_t id, uint32_t thread_count, bool vote)
{
	Thread &thread = *current_thread;

	thread.barrier_id = id;
	thread.barrier_thread_count = thread_count;
	thread.vote = vote;
	suspend_thread(State::AT_BARRIER);
	return thread.vote;
}

void check_shared(const void *address, size_t bytes, size_t alignment)
{
	const size_t offset = (uintptr_t)address - (uintptr_t)shared, size = current_block->launch->shared_bytes;

	if (offset & (alignment - 1) || offset >= size || offset + bytes > size)
		fail_in_thread("%zu bytes at shared offset %zd are not aligned to %zu, or exceed the block's %zu bytes",
		               bytes, (ssize_t)offset, alignment, size);
}

} // namespace emu
