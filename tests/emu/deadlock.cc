/* The report of a deadlock: what each warp waits for. */
#include <cstdio>

#include "tests/emu/block.h"

namespace emu
{
namespace
{

using std::string, std::to_string;

string describe_wait(const Thread &thread)
{
	const Block &block = *thread.warp->block;
	const Poll &poll = thread.poll.address ? thread.poll : thread.relaxed_poll;

	switch (thread.state) {
	case State::AT_COLLECTIVE:
		return "at a warp collective";
	case State::AT_BARRIER:
		return "at barrier " + to_string(thread.barrier_id) + " (" +
		       to_string(32 * __builtin_popcount(block.barriers[thread.barrier_id % BARRIER_COUNT].warp_mask)) +
		       " of " + to_string(thread.barrier_thread_count) + " threads arrived)";
	case State::AT_PREVIOUS:
		return "waiting for the previous kernel";
	case State::AT_MBARRIER:
		return "testing parity " + to_string(poll.value) + " of " + describe_mbarrier(block, poll.address);
	case State::AT_WORD:
		return "polling word " + to_string(get_allocation_offset(poll.address) / 4) + " (value " +
		       to_string(poll.value) + ")";
	default:
		return "exited";
	}
}

/* Calls append_range(label, description) for each range of equal descriptions, with a label such as "lanes 1-31". */
template <class Append> void group_ranges(const string &noun, const std::vector<string> &items, Append append_range)
{
	for (size_t first = 0, last = 0; first < items.size(); first = ++last) {
		while (last + 1 < items.size() && items[last + 1] == items[first])
			last++;
		if (items[first].empty())
			continue;
		append_range(noun + (last == first ? " " : "s " + to_string(first) + "-") + to_string(last),
		             items[first]);
	}
}

string describe_warp(const Warp &warp)
{
	std::vector<string> lanes;
	string text;

	for (const Thread &thread : warp.lanes)
		lanes.push_back(describe_wait(thread));
	group_ranges("lane", lanes, [&](const string &label, const string &wait) {
		text += (text.empty() ? "" : "; ") + label + " " + wait;
	});
	return text;
}

string describe_block(const Block &block)
{
	std::vector<string> warps(block.warp_count);
	string text;

	for (unsigned i = 0; i < block.warp_count; i++)
		warps[i] = describe_warp(*block.warps[i]);
	group_ranges("warp", warps,
	             [&](const string &label, const string &waits) { text += "\n    " + label + ": " + waits; });
	return text;
}

} // namespace

void report_deadlock(const std::vector<const Block *> &blocks)
{
	std::vector<string> descriptions(blocks.back()->index + 1);
	string text;

	for (const Block *block : blocks)
		descriptions[block->index] = describe_block(*block);
	group_ranges("block", descriptions,
	             [&](const string &label, const string &warps) { text += "\n  " + label + ":" + warps; });
	fail("%s: deadlock:%s", blocks[0]->launch->kernel->name, text.c_str());
}

} // namespace emu
