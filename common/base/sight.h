/* What the vision encoder and the code that feeds it agree on. */
#pragma once

#include "base/base.h"

/* A patch is [channel][y][x].  That of a pair of frames has the earlier one's values first. */
enum { BOLT_PATCH = 16, BOLT_PATCH_VALUES = 3 * BOLT_PATCH * BOLT_PATCH };

struct bolt_sight {
	uint32_t least_patches, most_patches; /* of an image */
	float mean[3], deviation[3];
	uint32_t width; /* of the rows that come out */
};

/* Of patches.  Both are even. */
struct bolt_grid {
	uint32_t columns, rows;
};

static inline size_t bolt_grid_patches(struct bolt_grid g)
{
	return (size_t)g.columns * g.rows;
}

/* Attention does not mind the order of patches, so the four that will make a token are kept together from the start. */
static inline size_t bolt_patch_index(struct bolt_grid g, size_t column, size_t row)
{
	return (row / 2 * (g.columns / 2) + column / 2) * 4 + row % 2 * 2 + column % 2;
}

/* Of any picture.  The rule for frames takes no notice of the limits for images. */
static inline size_t bolt_most_patches(const struct bolt_sight *s)
{
	return MAX(s->most_patches, 2048u);
}
