/*
 * Schedules a cooperative launch.  All blocks are resident, and get a turn in each round.  A random policy, replaced
 * every few rounds, favors one block and one warp, and starves one block and one warp.
 *
 * A spinning thread sleeps until the word or mbarrier that it polls changes.  Its loop may have other exits, such as an
 * abort flag, so when all threads sleep they spin for a while before that counts as a deadlock.
 */
#include <algorithm>

#include "tests/emu/block.h"

namespace emu
{
namespace
{

/* Iterations of a spin loop.  Only the last exceeds a kernel's timeout. */
constexpr uint32_t SHORT_SPIN_COUNT = 1 << 10, LONG_SPIN_COUNT = 1 << 16, TIMEOUT_SPIN_COUNT = 1 << 26;

struct Policy {
	Block *favored_block, *starved_block; /* either may be null */
	uint32_t favored_warp_mask, starved_warp_mask;
	size_t max_step_count; /* run_warp() calls in a turn */
	bool is_preemptive;
};

std::vector<std::unique_ptr<Block>> blocks;
size_t block_count;
Block *stalled_block;
Policy policy;
uint32_t forced_spin_count;
uint64_t forced_spin_progress_count;

void choose_policy()
{
	const auto choose_block = [] { return random_below(2) ? blocks[random_below(block_count)].get() : nullptr; };
	const auto choose_warp = [] { return random_below(4) ? 1u << random_below(blocks[0]->warp_count) : 0; };

	policy.favored_block = choose_block();
	policy.starved_block = choose_block();
	policy.favored_warp_mask = choose_warp();
	policy.starved_warp_mask = choose_warp();
	policy.max_step_count = random_below(4) ? SIZE_MAX : 1 + random_below(32);
	policy.is_preemptive = random_below(2);
}

unsigned choose_runnable_warp(const Block &block)
{
	uint32_t mask = block.runnable_mask;

	if (mask & policy.favored_warp_mask)
		mask &= policy.favored_warp_mask;
	else if (mask & ~policy.starved_warp_mask)
		mask &= ~policy.starved_warp_mask;
	for (size_t skip_count = random_below(__builtin_popcount(mask)); skip_count; skip_count--)
		mask &= mask - 1;
	return __builtin_ctz(mask);
}

/* Returns whether a warp ran. */
bool run_turn(Block *block, size_t max_step_count)
{
	if (!block || !block->runnable_mask || block == stalled_block)
		return false;
	enter_block(*block);
	for (size_t step = 0; step < max_step_count && block->runnable_mask; step++)
		run_warp(*block->warps[choose_runnable_warp(*block)]);
	return true;
}

/* Returns whether a warp ran. */
bool run_round()
{
	bool has_run = false;

	for (const unsigned index : make_permutation(block_count)) {
		has_run |= run_turn(policy.favored_block, SIZE_MAX);
		if (blocks[index].get() != policy.starved_block)
			has_run |= run_turn(blocks[index].get(), policy.max_step_count);
	}
	return has_run || run_turn(policy.starved_block, policy.max_step_count);
}

/* Lets the lanes of `warp` that sleep in `state` poll `spin_count` times, or until one makes progress. */
void spin_warp(Warp &warp, State state, uint32_t spin_count)
{
	if (std::none_of(warp.lanes, warp.lanes + 32, [&](const Thread &lane) { return lane.state == state; }))
		return;
	for (Thread &thread : warp.lanes) {
		thread.spin_count = 0;
		if (thread.state == state)
			wake_thread(thread);
	}
	enter_block(*warp.block);
	forced_spin_count = spin_count;
	forced_spin_progress_count = progress_count;
	run_warp(warp);
	forced_spin_count = 0;
}

/* Returns whether a thread made progress.  Stops after the first block in which one did, unless `is_exhaustive`. */
bool spin_sleeping_threads(State state, uint32_t spin_count, bool is_exhaustive)
{
	const uint64_t initial_progress_count = progress_count;

	for (const unsigned index : make_permutation(block_count)) {
		for (unsigned warp = 0; warp < blocks[index]->warp_count; warp++)
			spin_warp(*blocks[index]->warps[warp], state, spin_count);
		if (!is_exhaustive && progress_count != initial_progress_count)
			break;
	}
	return progress_count != initial_progress_count;
}

std::vector<const Block *> get_live_blocks()
{
	std::vector<const Block *> live_blocks;

	for (size_t i = 0; i < block_count; i++)
		if (blocks[i]->live_mask)
			live_blocks.push_back(blocks[i].get());
	return live_blocks;
}

/* For when no warp is runnable. */
void force_progress()
{
	if (spin_sleeping_threads(State::AT_WORD, SHORT_SPIN_COUNT, true) ||
	    spin_sleeping_threads(State::AT_MBARRIER, SHORT_SPIN_COUNT, true) ||
	    spin_sleeping_threads(State::AT_WORD, stalled_block ? TIMEOUT_SPIN_COUNT : LONG_SPIN_COUNT, false))
		return;
	if (!stalled_block)
		report_deadlock(get_live_blocks());
	resume_stalled_block();
}

} // namespace

void run_cooperative(const Launch &launch)
{
	static size_t launch_count;
	const char *stalled_launch = getenv("BOLT_EMU_STALL");

	block_count = get_block_count(launch);
	for (size_t i = 0; i < block_count; i++) {
		if (i == blocks.size())
			blocks.push_back(std::make_unique<Block>());
		init_block(*blocks[i], launch, i);
		init_shadow(*blocks[i]);
	}
	launch_count++;
	trace("cooperative", launch.kernel->name, launch_count);
	if (stalled_launch && strtoul(stalled_launch, nullptr, 10) == launch_count)
		stalled_block = blocks[0].get();
	start_race_detection(launch);
	choose_policy();
	for (;;) {
		if (run_round()) {
			if (random_below(8) == 0)
				choose_policy();
		} else if (get_live_blocks().empty()) {
			break;
		} else {
			force_progress();
		}
	}
	stop_race_detection();
	for (size_t i = 0; i < block_count; i++)
		check_no_copies_in_flight(*blocks[i]);
	finish_atomics(launch);
}

void offer_preemption()
{
	if (policy.is_preemptive)
		suspend_thread(State::READY);
}

bool is_spin_forced()
{
	return progress_count == forced_spin_progress_count && current_thread->spin_count++ < forced_spin_count;
}

void resume_stalled_block()
{
	stalled_block = nullptr;
}

} // namespace emu
