/*
 * How the types of community files and of EXL3 are unpacked: once, for plain C, for vectors and for CUDA.
 *
 * It works on 32-bit words of four weights.  A word is a uint32_t, or a vector with one for each of several rows.  The
 * file that includes this defines UNPACK, the types unpack_word, unpack_real and struct unpack_source, and:
 *
 *   unpack_take(s, offset, bytes)   so many bytes of the block; what lies above them is undefined
 *   unpack_entry(s, first, index)   bolt_codebooks[first + index], likewise
 *   unpack_levels(low, high, w)     each byte of w, which is below 16, through the table of those 16 bytes
 *   unpack_half(w)                  the half in its low 16 bits
 *   unpack_whole(w)                 it, as a signed number
 *   unpack_round(x)                 to the nearest half
 */
#pragma once

#include "base/blocks.h"

/* A weight is scale * (its byte - the type's zero) - least. */
struct unpack_eight {
	unpack_word w[2];
	unpack_real scale, least;
};

#define EACH_BYTE 0x01010101u

UNPACK unpack_word unpack_bits(const struct unpack_source *s, uint32_t offset, uint32_t first, uint32_t count)
{
	return unpack_take(s, offset + first / 8, (first % 8 + count + 7) / 8) >> first % 8 & ((1u << count) - 1);
}

UNPACK unpack_real unpack_scale(const struct unpack_source *s, uint32_t offset)
{
	return unpack_half(unpack_take(s, offset, 2));
}

/* The same bits of each of four bytes, moved to start at bit `to`. */
UNPACK unpack_word unpack_fields(const struct unpack_source *s, uint32_t offset, uint32_t first, uint32_t count,
                                 uint32_t to)
{
	const unpack_word bytes = unpack_take(s, offset, 4);

	return (first < to ? bytes << (to - first) : bytes >> (first - to)) & EACH_BYTE * ((1u << count) - 1) << to;
}

/* Weights i to i + 3, where each `run` of weights has its first half in the low nibbles. */
UNPACK unpack_word unpack_nibbles(const struct unpack_source *s, uint32_t offset, uint32_t run, uint32_t i)
{
	return unpack_fields(s, offset + i / run * (run / 2) + i % (run / 2), i % run / (run / 2) * 4, 4, 0);
}

UNPACK unpack_word unpack_pairs(const struct unpack_source *s, uint32_t offset, uint32_t i, uint32_t to)
{
	return unpack_fields(s, offset + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2, to);
}

/* The four lowest fields of this width, each to a byte. */
UNPACK unpack_word unpack_spread(unpack_word x, uint32_t width)
{
	const uint32_t mask = (1u << width) - 1, step = 8 - width;

	return (x & mask) | (x << step & mask << 8) | (x << 2 * step & mask << 16) | (x << 3 * step & mask << 24);
}

UNPACK unpack_word unpack_even_signs(unpack_word seven)
{
	unpack_word parity = seven ^ seven >> 4;

	parity ^= parity >> 2;
	return seven | (parity ^ parity >> 1) << 7;
}

UNPACK unpack_real unpack_odd(unpack_word x)
{
	return unpack_whole(x << 1 | 1);
}

/* Four weights of a type that has no codebook, from weight i on. */
UNPACK unpack_word unpack_codes(uint32_t type, const struct unpack_source *s, uint32_t i)
{
	const uint64_t low = 0x766a5d4f3f2d1801, high = 0xf1d9c5b5a6998d81; /* IQ4's levels, plus 128 */

	switch (type) {
	case BOLT_Q4_0:
		return unpack_nibbles(s, 2, 32, i);
	case BOLT_Q4_1:
		return unpack_nibbles(s, 4, 32, i);
	case BOLT_Q5_0:
		return unpack_nibbles(s, 6, 32, i) | unpack_spread(unpack_bits(s, 2, i, 4), 1) << 4;
	case BOLT_Q5_1:
		return unpack_nibbles(s, 8, 32, i) | unpack_spread(unpack_bits(s, 4, i, 4), 1) << 4;
	case BOLT_Q2_0:
		return unpack_spread(unpack_take(s, 2 + i / 4, 1), 2);
	case BOLT_Q2_K:
		return unpack_pairs(s, 16, i, 0);
	case BOLT_Q3_K:
		return unpack_pairs(s, 32, i, 0) | unpack_fields(s, i % 32, i / 32, 1, 2);
	case BOLT_Q4_K:
		return unpack_nibbles(s, 16, 64, i);
	case BOLT_Q5_K:
		return unpack_nibbles(s, 48, 64, i) | unpack_fields(s, 16 + i % 32, i / 32, 1, 4);
	case BOLT_Q6_K:
		return unpack_nibbles(s, 0, 128, i) | unpack_pairs(s, 128, i, 4);
	default:
		return unpack_levels(low, high, unpack_nibbles(s, type == BOLT_IQ4_NL ? 2 : 8, 32, i));
	}
}

/* Q4_K's and Q5_K's six bits for group g: with `which` 0 its scale, and with 1 its least value. */
UNPACK unpack_real unpack_six(const struct unpack_source *s, uint32_t g, uint32_t which)
{
	return unpack_scale(s, 2 * which) *
	       unpack_whole(g < 4 ? unpack_bits(s, 4 + 4 * which + g, 0, 6)
	                          : unpack_bits(s, 8 + g, 4 * which, 4) | unpack_bits(s, 4 * which + g, 6, 2) << 4);
}

/* Of the t'th 16 weights. */
UNPACK void unpack_scales(struct unpack_eight *e, uint32_t type, const struct unpack_source *s, uint32_t t)
{
	const uint32_t g = t / 2;

	if (type == BOLT_Q2_K) {
		e->scale = unpack_scale(s, 80) * unpack_whole(unpack_bits(s, t, 0, 4));
		e->least = unpack_scale(s, 82) * unpack_whole(unpack_bits(s, t, 4, 4));
	} else if (type == BOLT_Q3_K) {
		const unpack_word low = unpack_bits(s, 96 + t % 8, t / 8 * 4, 4);
		e->scale = unpack_scale(s, 108) *
		           unpack_whole((low | unpack_bits(s, 104 + t % 4, t / 4 * 2, 2) << 4) - 32);
	} else if (type == BOLT_Q4_K || type == BOLT_Q5_K) {
		e->scale = unpack_six(s, g, 0);
		e->least = unpack_six(s, g, 1);
	} else if (type == BOLT_Q6_K) {
		e->scale = unpack_scale(s, 208) * 0x1p-24f * unpack_whole(unpack_take(s, 192 + t, 1) << 24);
	} else if (type == BOLT_IQ4_XS) {
		e->scale = unpack_scale(s, 0) *
		           unpack_whole((unpack_bits(s, 4, 4 * g, 4) | unpack_bits(s, 2, 2 * g, 2) << 4) - 32);
	} else {
		e->scale = unpack_scale(s, 0);
		if (type == BOLT_Q4_1 || type == BOLT_Q5_1)
			e->least = -unpack_scale(s, 2);
	}
}

/* The levels lie about 64: `sizes` has those above it, and bit 3 of an index picks those below. */
UNPACK void unpack_signed(struct unpack_eight *e, uint64_t sizes, unpack_word first, unpack_word second,
                          unpack_word signs)
{
	const uint64_t zero = 0x4040404040404040;

	e->w[0] = unpack_levels(zero + sizes, zero - sizes, first | unpack_spread(signs, 1) << 3);
	e->w[1] = unpack_levels(zero + sizes, zero - sizes, second | unpack_spread(signs >> 4, 1) << 3);
}

UNPACK void unpack_iq2(struct unpack_eight *e, bool small, const struct unpack_source *s, uint32_t v)
{
	const unpack_word entry = small ? unpack_entry(s, BOLT_IQ2_XS_BOOK, unpack_bits(s, 2 + 2 * v, 0, 9))
	                                : unpack_entry(s, BOLT_IQ2_S_BOOK,
	                                               unpack_bits(s, 2 + v, 0, 8) | unpack_bits(s, 66, 2 * v, 2) << 8);

	unpack_signed(e, 0x2b1908, unpack_spread(entry, 2), unpack_spread(entry >> 8, 2),
	              small ? unpack_even_signs(unpack_bits(s, 2 + 2 * v, 9, 7)) : unpack_take(s, 34 + v, 1));
	e->scale = unpack_scale(s, 0) * unpack_odd(unpack_bits(s, small ? 66 : 74, v / 2 * 4, 4)) * 0.125f;
}

UNPACK unpack_word unpack_iq3_entry(bool small, const struct unpack_source *s, uint32_t k)
{
	const unpack_word low = unpack_bits(s, 2 + k, 0, 8);

	return unpack_spread(small ? unpack_entry(s, BOLT_IQ3_XXS_BOOK, low)
	                           : unpack_entry(s, BOLT_IQ3_S_BOOK, low | unpack_bits(s, 66, k, 1) << 8),
	                     3);
}

UNPACK void unpack_iq3(struct unpack_eight *e, bool small, const struct unpack_source *s, uint32_t v)
{
	const uint32_t g = v / 4;

	unpack_signed(e, small ? 0x3e342c241c140c04 : 0x0f0d0b0907050301, unpack_iq3_entry(small, s, 2 * v),
	              unpack_iq3_entry(small, s, 2 * v + 1),
	              small ? unpack_even_signs(unpack_bits(s, 66 + 4 * g, v % 4 * 7, 7)) : unpack_take(s, 74 + v, 1));
	e->scale = unpack_scale(s, 0) * (small ? unpack_odd(unpack_bits(s, 66 + 4 * g, 28, 4)) * 0.25f
	                                       : unpack_odd(unpack_bits(s, 106, 4 * g, 4)));
}

/* In eighths, a weight is -8, 0 or 8, and then 1 more or 1 less. */
UNPACK void unpack_iq1(struct unpack_eight *e, bool small, const struct unpack_source *s, uint32_t v)
{
	const uint32_t high = 34 + v / 4 * 2;
	const unpack_word entry =
	        unpack_entry(s, BOLT_IQ1_BOOK,
	                     small ? unpack_bits(s, 2 + v, 0, 8) | unpack_bits(s, high, v % 4 * 3, 3) << 8
	                           : unpack_bits(s, v, 0, 8) | unpack_bits(s, 32, 4 * v, 3) << 8);
	const unpack_word more =
	        ((small ? unpack_bits(s, high, 15, 1) : unpack_bits(s, 32, 4 * v + 3, 1)) - 1) & 2 * EACH_BYTE;

	e->w[0] = unpack_spread(entry, 2) << 3 | more;
	e->w[1] = unpack_spread(entry >> 8, 2) << 3 | more;
	if (small)
		e->scale = unpack_scale(s, 0) * unpack_odd(unpack_bits(s, high, 12, 3)) * 0.125f;
	else
		e->scale = unpack_half(unpack_bits(s, 48, 12, 4) | unpack_bits(s, 50, 12, 4) << 4 |
		                       unpack_bits(s, 52, 12, 4) << 8 | unpack_bits(s, 54, 12, 4) << 12) *
		           unpack_odd(unpack_bits(s, 48 + v / 8 * 2, v / 2 % 4 * 3, 3)) * 0.125f;
}

/* Weights 8v to 8v + 7 of a block.  `least` is left alone where the type has none. */
UNPACK void unpack_block(struct unpack_eight *e, uint32_t type, const struct unpack_source *s, uint32_t v)
{
	if (type == BOLT_IQ2_XS || type == BOLT_IQ2_S) {
		unpack_iq2(e, type == BOLT_IQ2_XS, s, v);
	} else if (type == BOLT_IQ3_XXS || type == BOLT_IQ3_S) {
		unpack_iq3(e, type == BOLT_IQ3_XXS, s, v);
	} else if (type == BOLT_IQ1_S || type == BOLT_IQ1_M) {
		unpack_iq1(e, type == BOLT_IQ1_S, s, v);
	} else {
		e->w[0] = unpack_codes(type, s, 8 * v);
		e->w[1] = unpack_codes(type, s, 8 * v + 4);
		unpack_scales(e, type, s, v / 2);
	}
}

/* An EXL3 weight is a hash of 16 bits. */
UNPACK unpack_real unpack_exl3_value(uint32_t codebook, unpack_word state)
{
	if (codebook == BOLT_EXL3_MUL1) {
		const unpack_word x = state * 0x83dcd12du, pairs = (x & 0x00ff00ff) + (x >> 8 & 0x00ff00ff);
		return unpack_round((unpack_whole((pairs + (pairs >> 16)) & 0xffff) * 1774.0f - 905216.0f) * 0x1p-18f);
	}
	const unpack_word x = codebook == BOLT_EXL3_MCG ? state * 0xcbac1fedu : state * 89226354u + 64248484u,
	                  halves = (x & 0x8fff8fff) ^ 0x3b603b60;
	return unpack_round(unpack_half(halves) + unpack_half(halves >> 16));
}

/* One of a tile's.  Its bits make a ring, in words that are read from the top. */
UNPACK unpack_real unpack_exl3(uint32_t type, const struct unpack_source *tile, uint32_t input, uint32_t output)
{
	const uint32_t words = 4 * bolt_exl3_half_bits(type), end = bolt_exl3_end(type, input, output);
	const uint32_t first = end < 16 ? end + 32 * words - 16 : end - 16, next = first / 32 + 1;
	unpack_word window = unpack_take(tile, first / 32 * 4, 4) << first % 32;

	if (first % 32 > 16)
		window |= unpack_take(tile, next < words ? 4 * next : 0, 4) >> (32 - first % 32);
	return unpack_exl3_value(bolt_exl3_codebook(type), window >> 16);
}
