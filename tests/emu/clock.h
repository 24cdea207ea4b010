/* Vector clocks over the warps of a cooperative launch.  A warp's epoch starts at 1 and increases at each release. */
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace emu
{

constexpr unsigned MAX_WARP_COUNT = 32;

/* An epoch for each warp of the grid.  It is copied on write, so most joins only compare or copy a pointer. */
struct GridEpochs {
	std::vector<uint32_t> epochs;
	uint64_t version;
	uint64_t subset_version; /* of another GridEpochs that has no larger element */
};

using GridClock = std::shared_ptr<GridEpochs>; /* null is all zeros */

/* The element-wise maximum of both members.  Only an acquire at device scope adds to `grid`. */
struct Clock {
	std::array<uint32_t, MAX_WARP_COUNT> block{};
	GridClock grid;
};

void join_clocks(GridClock &to, const GridClock &from);
void join_clocks(Clock &to, const Clock &from);

/* `from` belongs to block `block_index` of `block_count`, each of which has `warp_count` warps. */
void publish_clock(GridClock &to, const Clock &from, size_t block_index, size_t block_count, size_t warp_count);

} // namespace emu
