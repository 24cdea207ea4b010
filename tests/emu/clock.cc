/* Joins of vector clocks. */
#include <algorithm>

#include "tests/emu/clock.h"

namespace emu
{
namespace
{

void raise_epochs(uint32_t *to, const uint32_t *from, size_t count)
{
	for (size_t i = 0; i < count; i++)
		to[i] = std::max(to[i], from[i]);
}

bool includes_epochs(GridEpochs &superset, const GridEpochs &subset)
{
	uint32_t differences = 0;

	if (superset.subset_version == subset.version)
		return true;
	for (size_t i = 0; i < subset.epochs.size(); i++)
		differences |= std::max(superset.epochs[i], subset.epochs[i]) ^ superset.epochs[i];
	if (!differences)
		superset.subset_version = subset.version;
	return !differences;
}

uint32_t *get_writable_epochs(GridClock &clock)
{
	static uint64_t last_version;

	if (clock.use_count() > 1)
		clock = std::make_shared<GridEpochs>(*clock);
	clock->subset_version = clock->version;
	clock->version = ++last_version;
	return clock->epochs.data();
}

} // namespace

void join_clocks(GridClock &to, const GridClock &from)
{
	if (!from || to == from)
		return;
	if (to && to->subset_version == from->version)
		return;
	if (!to || includes_epochs(*from, *to))
		to = from;
	else if (!includes_epochs(*to, *from))
		raise_epochs(get_writable_epochs(to), from->epochs.data(), from->epochs.size());
}

void join_clocks(Clock &to, const Clock &from)
{
	raise_epochs(to.block.data(), from.block.data(), MAX_WARP_COUNT);
	join_clocks(to.grid, from.grid);
}

void publish_clock(GridClock &to, const Clock &from, size_t block_index, size_t block_count, size_t warp_count)
{
	join_clocks(to, from.grid);
	if (!to)
		to = std::make_shared<GridEpochs>(GridEpochs{ std::vector<uint32_t>(block_count * warp_count), 0, 0 });
	raise_epochs(get_writable_epochs(to) + block_index * warp_count, from.block.data(), warp_count);
}

} // namespace emu
