/*
 * The operations that only the LiLiCorr drafter needs.  It proposes a token for each of seven slots: eight candidates
 * for each make a lattice of 56 nodes, through which it picks a path.
 */
#pragma once

#include <math.h>

#include "kernels/ops.h"

enum {
	BOLT_SLOTS = 7,
	BOLT_BLOCK_ROWS = BOLT_SLOTS + 1, /* the pending token, then a mask for each slot */
	BOLT_RANKS = 8,
	BOLT_NODES = BOLT_SLOTS * BOLT_RANKS,
	BOLT_FEATURES = 5,
	BOLT_BLEND_GROUP = 16,
	BOLT_TRAIL_ROWS = 2 * BOLT_MAX_DRAFT_ROWS,
};

/*
 * y[r] = (base[0] + mix[r][0]) u[r] + (base[1] + mix[r][1]) u[r - 1], or y += that.  u is the input, of one group and
 * with no gate, and is 0 before a span's first row.  y is not the input.
 */
struct bolt_blend {
	struct bolt_input input;
	struct bolt_rows base; /* [2][width] */
	struct bolt_rows mix;  /* [2][width / BOLT_BLEND_GROUP] in each row */
	struct bolt_rows y;
	uint32_t width;
	bool add;
};

/*
 * A sequence's state keeps a row of x for each of its last BOLT_TRAIL_ROWS positions.  With `recall`, every row of x
 * gets the one from the position before its span.
 */
struct bolt_trail {
	struct bolt_rows x;
	uint32_t width;
	size_t state; /* bytes from the start of a sequence's */
	bool recall;
};

/*
 * Each span of the batch is a sequence's nodes, at the position of its pending token.  Rows marked "block" are
 * BOLT_BLOCK_ROWS for each span, and `ids` has a token for each node.
 */
enum bolt_lattice_step {
	/*
	 * ids = the largest of each slot's logits, in from[0].  to[0] = their features, under a LayerNorm of gain
	 * vectors[0] and bias vectors[1].  to[1] = the slot's block row of from[1], plus its row of vectors[2], plus
	 * the rank's of vectors[3].
	 */
	BOLT_NOMINATE,
	/* to[0] = attention among a span's nodes, with queries, keys and values in from[0] and biases in vectors[0]. */
	BOLT_ATTEND_NODES,
	/* to[0] = [u; a; u a], for u = from[0] under the gain vectors[0], and a = block from[1] under vectors[1]. */
	BOLT_PAIR_NODES,
	/*
	 * Goes from block from[0] to the node whose from[1] scores best with it, and on from that node's from[2].  The
	 * tokens of span i's path go to the int32 elements from BOLT_SLOTS i on of to[0].
	 */
	BOLT_WALK,
};

struct bolt_lattice {
	enum bolt_lattice_step step;
	uint32_t width;
	struct bolt_rows from[3], to[2];
	const struct bolt_buffer *vectors[4];
	struct bolt_buffer *ids;
	uint32_t heads;
	float epsilon, scale; /* of a norm; of a walk, the least length and the factor of a cosine */
};

/* From a candidate's log-probability, and that of its slot's first. */
BOLT_INLINE void bolt_node_features(float *to, float own, float first, uint32_t rank, const float *gain,
                                    const float *bias)
{
	const float f[BOLT_FEATURES] = { own, expf(own), own - first, (float)rank / (BOLT_RANKS - 1),
		                         (float)(rank == 0) };
	float mean = 0, variance = 0;

	for (int i = 0; i < BOLT_FEATURES; i++)
		mean += f[i] / (float)BOLT_FEATURES;
	for (int i = 0; i < BOLT_FEATURES; i++)
		variance += (f[i] - mean) * (f[i] - mean) / (float)BOLT_FEATURES;
	for (int i = 0; i < BOLT_FEATURES; i++)
		to[i] = (f[i] - mean) / sqrtf(variance + 1e-5f) * gain[i] + bias[i];
}

/* The dot products of a step's two vectors, with each other and with themselves. */
struct bolt_edge {
	float across, leaving, entering;
};

BOLT_INLINE float bolt_edge_score(struct bolt_edge e, float least, float scale)
{
	return scale * e.across / (fmaxf(sqrtf(e.leaving), least) * fmaxf(sqrtf(e.entering), least));
}

/* What the draw at `position` will add to a token's logit.  A walk that adds it too agrees with the draw more often. */
BOLT_INLINE float bolt_walk_noise(float temperature, uint64_t seed, uint32_t position, int32_t token)
{
	const uint64_t bits = bolt_draw_bits(bolt_draw_key(seed, position), (uint32_t)token);

	return -temperature * logf(-logf(((float)(bits >> 41) + 0.5f) * 0x1p-23f));
}
