/* Runs an ordinary launch, one block at a time.  A warp runs until it reaches a barrier, which exposes most races. */
#include "tests/emu/block.h"

namespace emu
{
namespace
{

Block *early_block;

/* Runs `block` to its end; the early block, until it waits for the previous kernel. */
void run_block(Block &block)
{
	enter_block(block);
	while (block.runnable_mask)
		for (const unsigned warp : make_permutation(block.warp_count))
			if (block.runnable_mask >> warp & 1)
				run_warp(*block.warps[warp]);
	for (unsigned warp = 0; warp < block.warp_count; warp++) {
		const State state = block.warps[warp]->lanes[0].state;
		if (state == State::AT_BARRIER || state != block.warps[0]->lanes[0].state)
			report_deadlock({ &block });
	}
	if (!block.warps[0]->lanes[0].has_waited_for_previous)
		fail("%s: a block ends without waiting for the previous kernel", block.launch->kernel->name);
}

void resume_early_block(Block &block)
{
	for (unsigned warp = 0; warp < block.warp_count; warp++)
		for (Thread &thread : block.warps[warp]->lanes)
			wake_thread(thread);
	run_block(block);
}

} // namespace

void run(const Launch &launch, const Launch *next)
{
	static Block blocks[3]; /* two alternate as the early block */
	Block *started = early_block;

	early_block = nullptr;
	if (launch.is_cooperative) {
		run_cooperative(launch);
		return;
	}
	if (next && !next->is_cooperative) {
		early_block = &blocks[started == blocks];
		init_block(*early_block, *next, random_below(get_block_count(*next)));
		run_block(*early_block);
	}
	for (const unsigned index : make_permutation(get_block_count(launch))) {
		if (started && started->index == index) {
			resume_early_block(*started);
		} else {
			init_block(blocks[2], launch, index);
			run_block(blocks[2]);
		}
	}
}

void wait_for_previous()
{
	current_thread->has_waited_for_previous = true;
	if (current_block == early_block)
		suspend_thread(State::AT_PREVIOUS);
}

} // namespace emu
