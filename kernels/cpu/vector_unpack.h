/* The products of unpack.h's types: a word there has a lane for each output. */
#pragma once

#define UNPACK INLINE

typedef vword unpack_word;
typedef vfloat unpack_real;

/* A block of each output, transposed. */
struct unpack_source {
	const vword *words;
};

INLINE vword unpack_take(const struct unpack_source *s, uint32_t offset, uint32_t bytes)
{
	const vword low = s->words[offset / 4] >> offset % 4 * 8;

	return offset % 4 + bytes > 4 ? low | s->words[offset / 4 + 1] << (32 - offset % 4 * 8) : low;
}

#define unpack_entry(s, first, index) gather(bolt_codebooks + (first), (index) << 1)
#define unpack_half low_f16
#define unpack_whole(w) to_float((vint)(w))
#define unpack_round round_to_f16

INLINE vword unpack_levels(uint64_t low, uint64_t high, vword bytes)
{
	const uint64_t table[2] = { low, high };
	vword levels, unused;

	look_up(&levels, &unused, (const uint8_t *)table, bytes);
	return levels;
}

#include "base/unpack.h"

INLINE void community_group(struct walk *walk, enum bolt_type type, const struct unpack_source *sources, uint32_t g)
{
	const struct bolt_community c = bolt_community(type);
	const uint32_t flip = c.zero == 128 ? (128 ^ Q8_OFFSET) * EACH_BYTE : 0;
	struct unpacked u;

	UNROLL
	for (size_t i = 0; i < 4 * (size_t)TILES; i++) {
		struct unpack_eight e = { 0 };
		unpack_block(&e, type, &sources[i / 4], 4 * g + (uint32_t)i % 4);
		u.w[i / 4][i % 4 * 2] = e.w[0] ^ flip;
		u.w[i / 4][i % 4 * 2 + 1] = e.w[1] ^ flip;
		if (i % 4 % (4 / c.parts) == 0) {
			u.scale[i / 4][i % 4 / 2] = e.scale;
			u.least[i / 4][i % 4 / 2] = e.least;
		}
	}
	accumulate(walk, &u, c.parts, c.zero == 0,
	           c.largest <= 32   ? REACH_32
	           : c.largest <= 64 ? REACH_64
	           : c.largest < 128 ? REACH_127
	                             : REACH_BYTE,
	           32.0 * c.bytes / c.weights);
}

INLINE void community_words(struct walk *walk, enum bolt_type type, const vword *words, size_t tile_words)
{
	const struct bolt_community c = bolt_community(type);
	struct unpack_source sources[TILES];

	for (size_t t = 0; t < TILES; t++)
		sources[t].words = words + t * tile_words;
	if (__builtin_constant_p(walk->rows)) { /* one row, which has little to do but unpack */
		UNROLL
		for (uint32_t g = 0; g < c.weights / 32; g++) {
			community_group(walk, type, sources, g);
			__asm__ volatile(""); /* or GCC gathers the block's prefetches into one burst, which stalls */
		}
		return;
	}
	for (uint32_t g = 0; g < c.weights / 32; g++)
		community_group(walk, type, sources, g);
}

INLINE void community_block(struct walk *walk, enum bolt_type type)
{
	enum { WORDS = roundup(BOLT_LARGEST_BLOCK, 32) / 4 };
	vword words[TILES * WORDS];

	for (size_t t = 0; t < TILES; t++)
		for (size_t i = 0; i < bolt_community(type).bytes; i += 32)
			columns(words + t * WORDS + i / 4, walk->block + t * LANES * walk->stride + i, walk->stride);
	community_words(walk, type, words, WORDS);
}

/* An EXL3 tile as w[input][output].  Reversed, its words are one long number, so a window is a load and a shift. */
INLINE void exl3_tile(float w[16][STRIP], size_t first, const uint8_t *tile, enum bolt_type type, uint32_t together)
{
	const uint32_t half_bits = bolt_exl3_half_bits(type), words = 4 * half_bits;
	int32_t reversed[64 + 2];
	vword lane;

	for (size_t i = 0; i < words; i++)
		reversed[i] = load_word(tile + 4 * (words - 1 - i));
	reversed[words] = reversed[words + 1] = reversed[0];
	for (uint32_t i = 0; i < LANES; i++)
		lane[i] = i;
	for (uint32_t output = 0; output < 16; output += LANES) {
		const vword start = ((lane + output) % 8 * 16 + (lane + output) / 8 * 2) * half_bits;
		for (uint32_t run = 0; run < 16; run += together) {
			const uint32_t input = run / 4 * 2 + run % 4 * 4,
			               end = bolt_exl3_end(type, input + (together == 4 ? 9 : 1), 0);
			const vword place = 32 * words - end - start, window = gather(reversed, place / 8) >> place % 8;
			UNROLL
			for (uint32_t j = 0; j < together; j++) {
				const uint32_t own = input + j / 2 * 8 + j % 2;
				store(w[own] + first + output,
				      unpack_exl3_value(bolt_exl3_codebook(type),
				                        window >> (end - bolt_exl3_end(type, own, 0)) & 0xffff));
			}
		}
	}
}

static void multiply_exl3(const struct strip *s)
{
	const size_t tile_bytes = bolt_type_bytes(s->type, 256);
	alignas(64) float w[16][STRIP];

	memset(s->y, 0, s->rows * STRIP * sizeof *s->y);
	for (size_t in = 0; in < s->ins; in += 16) {
		const uint8_t *tiles = s->weights + in / 16 * s->row_bytes, *ahead = tiles + 2 * s->row_bytes;
		for (size_t i = 0; i < 2 * tile_bytes + 64; i += 64)
			__builtin_prefetch(ahead + i);
		for (size_t t = 0; t < STRIP / 16; t++) {
			if (bolt_exl3_half_bits(s->type) <= 6) /* then four states and their misalignment fit a word */
				exl3_tile(w, 16 * t, tiles + t * tile_bytes, s->type, 4);
			else
				exl3_tile(w, 16 * t, tiles + t * tile_bytes, s->type, 2);
		}
		for (size_t out = 0; out < STRIP; out += LANES) {
			for (size_t row = 0; row < s->rows; row++) {
				const float *x = (const float *)s->x + row * s->ins + in;
				vfloat sums[2] = { load(s->y + row * STRIP + out) };
				UNROLL
				for (size_t i = 0; i < 16; i++)
					sums[i % 2] = fused(load(w[i] + out), splat(x[i]), sums[i % 2]);
				store(s->y + row * STRIP + out, sums[0] + sums[1]);
			}
		}
	}
}
