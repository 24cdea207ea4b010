/*
 * Products on copies of the matrices that every token reads.  A copy holds a tile's blocks in the order in which they
 * are wanted, already transposed.  IQ2_XXS also has its codebook entries looked up, which takes 3.25 bits a weight.
 */
#pragma once

/* A block of each of LANES outputs. */
struct wide_iq2 {
	vfloat scale;
	vword steps;         /* four bits for each group */
	vword nibbles[8][3]; /* of iq2_nibbles(); the fourth word is spread over the top bits of these */
};

static_assert(sizeof(struct wide_iq2) / LANES == WIDE_IQ2_BYTES, "repacked_bytes() is wrong");

static void widen_iq2(struct wide_iq2 *to, const uint8_t *block, size_t stride)
{
	struct iq2_group groups[8];

	*to = (struct wide_iq2){ .scale = low_f16(column(block, stride)) * 0.125f };
	iq2_groups(groups, block + offsetof(struct bolt_iq2_xxs, group), stride);
	for (size_t g = 0; g < 8; g++) {
		vword nibbles[4];
		iq2_nibbles(nibbles, &groups[g]);
		to->steps |= groups[g].word >> 28 << 4 * g;
		for (size_t i = 0; i < 3; i++)
			to->nibbles[g][i] = nibbles[i] | (nibbles[3] << (3 - i) & 0x88888888);
	}
}

static void transpose(vword *to, const uint8_t *block, size_t stride, size_t bytes)
{
	size_t i = 0;

	for (; i + 32 <= bytes; i += 32)
		columns(to + i / 4, block + i, stride);
	for (; i + 4 <= bytes; i += 4)
		to[i / 4] = column(block + i, stride);
	if (i < bytes)
		to[i / 4] = column(block + i - 2, stride) >> 16;
}

static void repack(enum bolt_type type, void *to, const uint8_t *strip, size_t ins)
{
	const size_t bytes = bolt_type_info(type).bytes, stride = bolt_type_bytes(type, ins);
	const size_t words = repacked_bytes(type) / 4;
	vword *next = to;

	for (size_t out = 0; out < STRIP; out += TILE_OUTS) {
		for (size_t at = 0; at < stride; at += bytes) {
			for (size_t t = 0; t < TILES; t++, next += words) {
				const uint8_t *block = strip + (out + t * LANES) * stride + at;
				if (type == BOLT_IQ2_XXS)
					widen_iq2((struct wide_iq2 *)next, block, stride);
				else
					transpose(next, block, stride, bytes);
			}
		}
	}
}

INLINE void repacked_iq2(struct walk *walk)
{
	const struct wide_iq2 *blocks = (const struct wide_iq2 *)walk->block;
	struct unpacked u;

	for (size_t g = 0; g < 8; g++) {
		UNROLL
		for (size_t t = 0; t < TILES; t++) {
			const vword *packed = blocks[t].nibbles[g];
			vword nibbles[4] = { 0 };
			UNROLL
			for (size_t i = 0; i < 3; i++) {
				nibbles[i] = packed[i] & 0x77777777;
				nibbles[3] |= (packed[i] ^ nibbles[i]) >> (3 - i);
			}
			iq2_from_nibbles(u.w[t], nibbles);
			u.scale[t][0] = blocks[t].scale * to_float((vint)(blocks[t].steps << (28 - 4 * g) >> 27 | 1));
		}
		accumulate(walk, &u, 1, false, REACH_ENTRY, sizeof *blocks / 8.0 / LANES);
	}
}

INLINE void repacked_nvfp4(struct walk *walk)
{
	nvfp4_words(walk, (const vword *)walk->block);
}

INLINE void repacked_q4_k(struct walk *walk)
{
	community_words(walk, BOLT_Q4_K, (const vword *)walk->block, repacked_bytes(BOLT_Q4_K) / 4);
}

INLINE void repacked_q6_k(struct walk *walk)
{
	community_words(walk, BOLT_Q6_K, (const vword *)walk->block, repacked_bytes(BOLT_Q6_K) / 4);
}

static void multiply_repacked(const struct strip *s)
{
	const size_t step = TILE_OUTS * repacked_bytes(s->type);

	if (s->type == BOLT_NVFP4)
		multiply_blocks(s, repacked_nvfp4, step, TILE_OUTS);
	else if (s->type == BOLT_Q4_K)
		multiply_blocks(s, repacked_q4_k, step, TILE_OUTS);
	else if (s->type == BOLT_Q6_K)
		multiply_blocks(s, repacked_q6_k, step, TILE_OUTS);
	else
		multiply_blocks(s, repacked_iq2, step, TILE_OUTS);
}

static void use_repacked_kernels(struct cpu_kernels *k)
{
	k->repack = repack;
	k->repacked = (struct product_kernels){ prepare, multiply_repacked };
}
