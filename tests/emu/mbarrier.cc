/* Mbarriers and bulk copies.  A phase that depends on copies completes only when a thread tests it. */
#include <cstring>

#include "tests/emu/block.h"

namespace emu
{
namespace
{

/* An mbarrier's 8 bytes hold this plus its index in Block::mbarriers, so that an overwrite is detected. */
constexpr uint64_t HANDLE_BASE = 0x6d62617200000000;

Mbarrier &find_mbarrier(const uint64_t *address)
{
	check_shared(address, 8, 8);
	if (*address - HANDLE_BASE >= current_block->mbarriers.size())
		fail_in_thread("the mbarrier at shared offset %td is uninitialized or overwritten",
		               reinterpret_cast<const uint8_t *>(address) - shared);
	return current_block->mbarriers[*address - HANDLE_BASE];
}

void complete_phase(Mbarrier &mbarrier)
{
	for (const BulkCopy &copy : mbarrier.bulk_copies)
		memcpy(copy.to, copy.data.data(), copy.data.size());
	for (const DeferredArrival &arrival : mbarrier.deferred_arrivals)
		complete_copies(*arrival.thread, arrival.copy_count);
	mbarrier.bulk_copies.clear();
	mbarrier.deferred_arrivals.clear();
	mbarrier.arrival_count = 0;
	mbarrier.phase++;
	mbarrier.is_previous_phase_observed = false;
	mbarrier.completed_clock = mbarrier.arrival_clock;
}

void wake_waiting_threads(Mbarrier &mbarrier, const uint64_t *address)
{
	for (uint32_t &mask = mbarrier.waiting_warp_mask; mask; mask &= mask - 1)
		for (Thread &thread : current_block->warps[__builtin_ctz(mask)]->lanes)
			if (thread.state == State::AT_MBARRIER && thread.poll.address == address)
				wake_thread(thread);
}

/* PTX requires a successful test of each phase before an arrival in the next. */
void add_arrival(Mbarrier &mbarrier, const uint64_t *address)
{
	if (mbarrier.arrival_count == mbarrier.expected_count || !mbarrier.is_previous_phase_observed)
		fail_in_thread("over-arrival: no thread has observed the last full phase of %s",
		               describe_mbarrier(*current_block, address).c_str());
	release_warp_clock(*current_thread->warp, mbarrier.arrival_clock);
	progress_count++;
	if (++mbarrier.arrival_count < mbarrier.expected_count)
		return;
	if (mbarrier.bulk_copies.empty() && mbarrier.deferred_arrivals.empty())
		complete_phase(mbarrier);
	wake_waiting_threads(mbarrier, address);
	offer_preemption();
}

} // namespace

std::string describe_mbarrier(const Block &block, const void *address)
{
	const uint64_t index = *static_cast<const uint64_t *>(address) - HANDLE_BASE;
	const std::string name = "the mbarrier at shared offset " +
	                         std::to_string(static_cast<const uint8_t *>(address) - block.memory.get());

	if (index >= block.mbarriers.size())
		return name + " (overwritten)";
	const Mbarrier &mbarrier = block.mbarriers[index];
	return name + " (phase " + std::to_string(mbarrier.phase) + ", " + std::to_string(mbarrier.arrival_count) +
	       " of " + std::to_string(mbarrier.expected_count) + " arrivals)";
}

void init_mbarrier(uint64_t *address, uint32_t arrival_count)
{
	if (!current_block->launch->is_cooperative)
		fail_in_thread("mbarriers are emulated only in a cooperative launch");
	if (!arrival_count || arrival_count >> 20)
		fail_in_thread("an mbarrier's arrival_count is %u, expected 1 to 2^20 - 1", arrival_count);
	check_shared(address, 8, 8);
	record_access(address, 8, Access::WRITE, __builtin_return_address(0));
	*address = HANDLE_BASE + current_block->mbarriers.size();
	Mbarrier &mbarrier = current_block->mbarriers.emplace_back();
	mbarrier.expected_count = arrival_count;
	mbarrier.is_previous_phase_observed = true;
}

void arrive_mbarrier(uint64_t *address)
{
	add_arrival(find_mbarrier(address), address);
}

void arrive_after_copies(uint64_t *address)
{
	Mbarrier &mbarrier = find_mbarrier(address);
	Thread &thread = *current_thread;

	mbarrier.deferred_arrivals.push_back({ &thread, thread.completed_copy_count + thread.copies.size() });
	add_arrival(mbarrier, address);
}

bool test_mbarrier(uint64_t *address, uint32_t parity)
{
	Mbarrier &mbarrier = find_mbarrier(address);
	Thread &thread = *current_thread;

	if (parity > 1)
		fail_in_thread("an mbarrier is tested with parity %u, expected 0 or 1", parity);
	if (mbarrier.phase % 2 == parity && mbarrier.arrival_count == mbarrier.expected_count)
		complete_phase(mbarrier);
	if (mbarrier.phase % 2 != parity) {
		mbarrier.is_previous_phase_observed = true;
		join_clocks(thread.warp->clock, mbarrier.completed_clock);
		return true;
	}
	if (is_spin_forced())
		return false;
	thread.poll = { address, parity };
	mbarrier.waiting_warp_mask |= 1u << thread.warp->index;
	suspend_thread(State::AT_MBARRIER);
	thread.poll = {};
	return false;
}

bool has_bulk_copy()
{
	return current_block->launch->has_bulk_copy;
}

void copy_bulk(void *to, const void *from, uint32_t run_bytes, uint64_t *address, uint32_t run_count, uint32_t stride)
{
	Mbarrier &mbarrier = find_mbarrier(address);
	const auto *source = static_cast<const uint8_t *>(from);

	if (!has_bulk_copy())
		fail_in_thread("copy_bulk() needs compute capability 9.0");
	for (auto *run = static_cast<uint8_t *>(to); run_count; run_count--, run += run_bytes, source += stride) {
		check_shared(run, run_bytes, 16);
		if (run_bytes % 16 || (uintptr_t)source % 16 || memory_of(source, run_bytes) != Memory::CARD)
			fail_in_thread("the source %p of a bulk copy of %u bytes is not aligned to 16, or not in device memory",
			               source, run_bytes);
		record_access(source, run_bytes, Access::READ, __builtin_return_address(0));
		record_access(run, run_bytes, Access::WRITE, __builtin_return_address(0));
		if (run_bytes)
			mbarrier.bulk_copies.push_back({ run, { source, source + run_bytes } });
		memset(run, 0xff, run_bytes);
	}
	add_arrival(mbarrier, address);
}

} // namespace emu
