/*
 * Unpacking IQ2_XXS where no shuffle reaches 256 entries.  The integer units look those up, beside the vector units.
 *
 * Each half of a lane keeps to one codebook entry, whose products with any inputs add up to less than 2^15.
 */
#pragma once

typedef uint16_t vshort __attribute__((vector_size(4 * LANES)));

static const uint8_t iq2_order[16] = { 2, 0, 10, 8, 3, 1, 11, 9, 6, 4, 14, 12, 7, 5, 15, 13 };

static uint64_t iq2_spread[4][256]; /* by an entry's place in its group: 0 and 2 share a word, and so do 1 and 3 */
static uint8_t iq2_levels[16];      /* by a magnitude and a sign */

struct iq2_group {
	vword word;
	const uint8_t *entries;
	size_t stride;
};

INLINE void iq2_groups(struct iq2_group out[8], const uint8_t *from, size_t stride)
{
	vword words[16];

	columns(words, from, stride);
	columns(words + 8, from + 32, stride);
	UNROLL
	for (size_t g = 0; g < 8; g++)
		out[g] = (struct iq2_group){ words[2 * g + 1], from + 8 * g, stride };
}

INLINE void iq2_magnitudes(vword out[2], const struct iq2_group *group)
{
	uint64_t pairs[LANES];

	UNROLL
	for (size_t r = 0; r < LANES; r++) {
		const uint8_t *e = group->entries + r * group->stride;
		pairs[r] = iq2_spread[0][e[0]] | iq2_spread[1][e[1]] | iq2_spread[2][e[2]] | iq2_spread[3][e[3]];
	}
	split_pairs(out, pairs);
}

/* A nibble for each weight: two bits of magnitude, and its sign. */
INLINE void iq2_nibbles(vword out[4], const struct iq2_group *group)
{
	static const uint8_t parity[16] = { 0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0 };
	vword pairs = (group->word & 0x3fff) | (group->word << 2 & 0x3fff0000);
	vword fields = pairs + (pairs & 0x3f803f80); /* seven signs in each byte */
	vshort signs = (vshort)(fields | shuffle(parity, (fields ^ fields >> 4) & 0x0f0f0f0f));
	vword magnitudes[2];

	iq2_magnitudes(magnitudes, group);
	UNROLL
	for (size_t i = 0; i < 4; i++) {
		const vword twice = (vword)((i < 2 ? signs & 0xff : signs >> 8) * 0x401);
		out[i] = (magnitudes[i / 2] >> i % 2 * 2 & 0x33333333) | (twice >> i % 2 & 0x44444444);
	}
}

INLINE void iq2_from_nibbles(vword w[8], const vword nibbles[4])
{
	UNROLL
	for (size_t i = 0; i < 4; i++) {
		w[i] = shuffle(iq2_levels, nibbles[i]);
		w[i + 4] = shuffle(iq2_levels, nibbles[i] >> 4);
	}
}

INLINE void iq2_weights(vword w[8], const struct iq2_group *group)
{
	vword nibbles[4];

	iq2_nibbles(nibbles, group);
	iq2_from_nibbles(w, nibbles);
}

static void make_tables(void)
{
	for (size_t place = 0; place < 4; place++)
		for (size_t entry = 0; entry < 256; entry++)
			iq2_spread[place][entry] = (uint64_t)(iq2_half(entry, 1) | iq2_half(entry, 0) << 8)
			                           << (place % 2 * 32 + place / 2 * 16);
	for (size_t index = 0; index < 8; index++)
		iq2_levels[index] = iq2_level(index & 3, index & 4);
}
