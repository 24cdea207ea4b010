/*
 * Matrix products on vectors, straight from the bytes of the file.
 *
 * A quantised product gives each lane one output.  It transposes and unpacks 32 weights for each of a tile's outputs
 * into registers, then runs every row past them.  So a weight is decoded once however many rows there are, and one row
 * takes the very steps that it would take among a hundred.  Only the unpacking differs from type to type.
 *
 * A strip's rows lie far apart, which the processor's prefetcher handles badly.  Each step therefore asks for its
 * share of the next strip, in address order, and memory sees one sequential reader for each thread.
 */
#pragma once

enum { NVFP4_OFFSET = 12, TILE_OUTS = TILES * LANES };

/* Thirty-two weights for each of TILE_OUTS outputs, plus their offset. */
struct unpacked {
	vword w[TILES][8];
	vfloat scale[TILES][2]; /* the second only where each 16 weights have their own */
	vfloat least[TILES][2];
};

/* Where a type has a least value, `start` is just the sum of the inputs. */
INLINE void round_row(struct rounded *to, const float *x, size_t ins, size_t rows, enum bolt_type type)
{
	const struct bolt_community c = bolt_community(type);
	const size_t parts = type == BOLT_NVFP4 ? 2 : MAX(c.parts, 1u);
	const int32_t offset = type == BOLT_NVFP4                   ? NVFP4_OFFSET
	                       : type == BOLT_IQ2_XXS               ? IQ2_OFFSET
	                       : type == BOLT_Q8_0 || c.zero == 128 ? Q8_OFFSET
	                       : c.zero                             ? (int32_t)c.zero
	                                                            : -1;

	for (size_t i = 0; i < ins; i += 32, to += rows) {
		int32_t sums[4];
		round_inputs(to, sums, x + i, parts, type == BOLT_IQ2_XXS ? iq2_order : NULL);
		if (SHORT_SUMS && type == BOLT_IQ2_XXS) {
			for (size_t h = 0; h < 2; h++)
				to->start[h] = (int32_t)((uint16_t)(sums[h] * -offset) |
				                         (uint32_t)(sums[h + 2] * -offset) << 16);
			continue;
		}
		to->start[1] = (sums[2] + sums[3]) * -offset;
		to->start[0] = (sums[0] + sums[1]) * -offset + (parts == 1 ? to->start[1] : 0);
	}
}

/* Rounded inputs are stored [ins / 32][rows], the order in which accumulate() meets them. */
static void prepare(enum bolt_type type, void *to, const float *x, size_t ins, size_t row, size_t rows)
{
	if (bolt_type_info(type).weights > 1 && !bolt_is_exl3(type))
		round_row((struct rounded *)to + row, x, ins, rows, type);
	else
		bolt_cpu_plain.product.prepare(type, to, x, ins, row, rows);
}

INLINE void fetch(const uint8_t **ahead, size_t bytes)
{
	UNROLL
	for (size_t i = 0; i < bytes; i += 64)
		__builtin_prefetch(*ahead + i, 0, 3);
	*ahead += bytes;
}

/* A tile on its way along the inputs. */
struct walk {
	const uint8_t *block, *ahead;
	const struct rounded *x;
	float *y;
	size_t stride, rows;
};

/* Adds 32 inputs' worth to every row, and moves on to the next 32.  `bytes` is what they take of one matrix row. */
INLINE void accumulate(struct walk *walk, const struct unpacked *u, size_t parts, bool least, enum reach reach,
                       double bytes)
{
	const size_t n = 8 / parts;
	const int32_t zero = 0;
	const struct rounded *x = walk->x;
	float *y = walk->y;
	size_t left = walk->rows;

	fetch(&walk->ahead, (size_t)(bytes * TILE_OUTS));
	walk->x += walk->rows;
	do {
		vfloat sum[TILES];
		UNROLL
		for (size_t t = 0; t < TILES; t++) {
			sum[t] = load(y + t * LANES);
			UNROLL
			for (size_t p = 0; p < parts; p++) {
				vint dot = dot_bytes(least ? &zero : x->start + p, u->w[t] + p * n, x->value + 16 * p,
				                     n, reach);
				vfloat term = to_float(dot) * u->scale[t][p];
				if (least)
					term = fused(-u->least[t][p], splat((float)x->start[p]), term);
				sum[t] = fused(term, splat(x->scale[p]), sum[t]);
			}
		}
		UNROLL
		for (size_t t = 0; t < TILES; t++) /* not before, or the inputs would be loaded again for each tile */
			store(y + t * LANES, sum[t]);
		y += STRIP;
		x++;
		/* Told that the loop is long, GCC keeps NVFP4's weights in registers.  The hint harms the others. */
	} while (parts == 2 && reach == REACH_32 ? __builtin_expect_with_probability(--left != 0, 1, 0.995)
	                                         : --left != 0);
}

INLINE void q8_0_block(struct walk *walk)
{
	struct unpacked u;

	UNROLL
	for (size_t t = 0; t < TILES; t++) {
		const uint8_t *block = walk->block + t * LANES * walk->stride;
		u.scale[t][0] = low_f16(column(block, walk->stride));
		columns(u.w[t], block + offsetof(struct bolt_q8_0, weight), walk->stride);
		UNROLL
		for (size_t i = 0; i < 8; i++)
			u.w[t][i] ^= Q8_OFFSET * 0x01010101u;
	}
	accumulate(walk, &u, 1, false, REACH_BYTE, sizeof(struct bolt_q8_0));
}

/* Clears the unused top bit of each E4M3 byte, and makes its NaN zero. */
INLINE vword clean_e4m3(vword bytes)
{
	vbyte size = (vbyte)bytes & 0x7f;

	return (vword)(size & (size != 0x7f));
}

/*
 * Half of the E4M3 number at byte `index` of each word, since the codes are doubled to make them whole.  Read as if
 * it were normal, a subnormal one comes out as (value + 2^-7) / 2; no subnormal float, which could be slow, is made.
 */
INLINE vfloat nvfp4_scale(vword bytes, size_t index)
{
	vword moved = index < 3 ? bytes << (20 - 8 * index) : bytes >> 4;
	vfloat normal = (vfloat)((moved & 0x7f << 20) + (119 << 23));

	return smaller(normal, fused(normal, splat(2), splat(-0x1p-7f)));
}

/* From the nine words of each output's block. */
INLINE void nvfp4_words(struct walk *walk, const vword *words)
{
	/* Twice each code's value, plus the offset. */
	static const uint8_t doubled[16] = { 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0 };
	struct unpacked u;

	UNROLL
	for (size_t half = 0; half < 2; half++) {
		UNROLL
		for (size_t t = 0; t < TILES; t++) {
			UNROLL
			for (size_t part = 0; part < 2; part++) {
				const vword *c = words + 9 * t + 1 + 4 * half + 2 * part;
				vword *w = u.w[t] + 4 * part;
				u.scale[t][part] = nvfp4_scale(clean_e4m3(words[9 * t]), 2 * half + part);
				look_up(&w[0], &w[2], doubled, c[0]);
				look_up(&w[1], &w[3], doubled, c[1]);
			}
		}
		accumulate(walk, &u, 2, false, REACH_32, sizeof(struct bolt_nvfp4) / 2.0);
	}
}

INLINE void nvfp4_block(struct walk *walk)
{
	vword words[9 * TILES];

	UNROLL
	for (size_t t = 0; t < TILES; t++) {
		const uint8_t *block = walk->block + t * LANES * walk->stride;
		words[9 * t] = column(block, walk->stride);
		columns(words + 9 * t + 1, block + offsetof(struct bolt_nvfp4, code), walk->stride);
	}
	nvfp4_words(walk, words);
}

INLINE void iq2_xxs_block(struct walk *walk)
{
	struct iq2_group groups[TILES][8];
	vfloat scale[TILES];
	struct unpacked u;

	UNROLL
	for (size_t t = 0; t < TILES; t++) {
		const uint8_t *block = walk->block + t * LANES * walk->stride;
		scale[t] = low_f16(column(block, walk->stride)) * 0.125f;
		iq2_groups(groups[t], block + offsetof(struct bolt_iq2_xxs, group), walk->stride);
	}
	for (size_t g = 0; g < 8; g++) {
		UNROLL
		for (size_t t = 0; t < TILES; t++) {
			iq2_weights(u.w[t], &groups[t][g]);
			u.scale[t][0] = scale[t] * to_float((vint)(groups[t][g].word >> 27 | 1));
		}
		accumulate(walk, &u, 1, false, REACH_ENTRY, sizeof(struct bolt_iq2_xxs) / 8.0);
	}
}

/* A tile's blocks are `step` bytes apart, and fill `together` rows of the matrix as they follow each other. */
INLINE void walk_tile(struct walk *walk, void (*block)(struct walk *), size_t step, size_t together)
{
	for (const uint8_t *end = walk->block + together * walk->stride; walk->block < end; walk->block += step)
		block(walk);
}

/* One row gets its own copy of the code, in which the sums stay in registers. */
INLINE void multiply_blocks(const struct strip *s, void (*block)(struct walk *), size_t step, size_t together)
{
	memset(s->y, 0, s->rows * STRIP * sizeof *s->y);
	for (size_t out = 0; out < STRIP; out += TILE_OUTS) {
		const size_t at = out * s->row_bytes;
		struct walk walk = { s->weights + at, s->ahead + at, s->x, s->y + out, s->row_bytes, s->rows };
		float sums[TILE_OUTS] = { 0 };
		if (walk.rows > 1) {
			walk_tile(&walk, block, step, together);
			continue;
		}
		walk.rows = 1;
		walk.y = sums;
		walk_tile(&walk, block, step, together);
		memcpy(s->y + out, sums, sizeof sums);
	}
}

/* Float weights need no unpacking, so there the lanes run along the inputs: four outputs by `rows` rows at a time. */
INLINE void float_tile(const struct strip *s, size_t out, size_t row, size_t rows, vfloat (*weight)(const void *),
                       size_t weight_bytes)
{
	const size_t ins = s->ins, stride = s->row_bytes;
	const uint8_t *w = s->weights + out * stride, *ahead = s->ahead + out * stride;
	const float *x = (const float *)s->x + row * ins;
	vfloat sum[TILE_ROWS][4] = { 0 };

	for (size_t i = 0; i < ins; i += LANES) {
		if (row == 0)
			fetch(&ahead, 4 * weight_bytes * LANES);
		UNROLL
		for (size_t o = 0; o < 4; o++) {
			vfloat v = weight(w + o * stride + i * weight_bytes);
			UNROLL
			for (size_t r = 0; r < rows; r++)
				sum[r][o] = fused(v, load(x + r * ins + i), sum[r][o]);
		}
	}
	UNROLL
	for (size_t r = 0; r < rows; r++) {
		UNROLL
		for (size_t o = 0; o < 4; o++)
			s->y[(row + r) * STRIP + out + o] = lane_sum(sum[r][o]);
	}
}

INLINE void multiply_floats(const struct strip *s, vfloat (*weight)(const void *), size_t weight_bytes)
{
	size_t row = 0;

	for (; row + TILE_ROWS <= s->rows; row += TILE_ROWS)
		for (size_t out = 0; out < STRIP; out += 4)
			float_tile(s, out, row, TILE_ROWS, weight, weight_bytes);
	for (; row < s->rows; row++)
		for (size_t out = 0; out < STRIP; out += 4)
			float_tile(s, out, row, 1, weight, weight_bytes);
}

#include "kernels/cpu/vector_unpack.h"

#define MULTIPLIER(name, number, weights, bytes, ...)                                \
	INLINE void block_of_##name(struct walk *walk)                               \
	{                                                                            \
		community_block(walk, number);                                       \
	}                                                                            \
	static __attribute__((noinline)) void multiply_##name(const struct strip *s) \
	{                                                                            \
		multiply_blocks(s, block_of_##name, bytes, 1);                       \
	}
BOLT_COMMUNITY_TYPES(MULTIPLIER)

static void multiply(const struct strip *s)
{
#define ENTRY(name, number, ...) [number] = multiply_##name,
	static void (*const community[])(const struct strip *) = { BOLT_COMMUNITY_TYPES(ENTRY) };

	switch (s->type) {
	case BOLT_F32:
		multiply_floats(s, load, 4);
		break;
	case BOLT_F16:
		multiply_floats(s, load_f16, 2);
		break;
	case BOLT_BF16:
		multiply_floats(s, load_bf16, 2);
		break;
	case BOLT_Q8_0:
		multiply_blocks(s, q8_0_block, sizeof(struct bolt_q8_0), 1);
		break;
	case BOLT_NVFP4:
		multiply_blocks(s, nvfp4_block, sizeof(struct bolt_nvfp4), 1);
		break;
	case BOLT_IQ2_XXS:
		multiply_blocks(s, iq2_xxs_block, sizeof(struct bolt_iq2_xxs), 1);
		break;
	default:
		(s->type < LEN(community) ? community[s->type] : multiply_exl3)(s);
	}
}
