/*
 * Weights of the types in unpack.h.  They lie on the card as in the file, and are rounded to halves on their way to the
 * tensor cores.  Kernels of their own multiply them, which are the usual ones with this type in place of the others.
 */
#pragma once

#include "kernels/cuda/weights.cuh"

#define UNPACK static DEVICE

using unpack_word = uint32_t;
using unpack_real = float;

struct unpack_source {
	const uint8_t *block;
	const uint16_t *codebooks;
};

UNPACK uint32_t unpack_take(const unpack_source *s, uint32_t offset, uint32_t bytes)
{
	const uint8_t *from = s->block + offset;
	const uint32_t skew = (uintptr_t)from % 4, low = at<uint32_t>(from - skew) >> 8 * skew;

	return skew + bytes > 4 ? low | at<uint32_t>(from - skew + 4) << (32 - 8 * skew) : low;
}

#define unpack_entry(s, first, index) ((s)->codebooks[(first) + (index)])
#define unpack_levels bolt_levels
#define unpack_half(w) f16_float((uint16_t)(w))
#define unpack_whole(w) ((float)(int32_t)(w))
#define unpack_round(x) f16_float((uint16_t)f16_pair(x, 0))

#include "base/unpack.h"

/* The eight weights from `first` on, of a row of a community type. */
static DEVICE Inputs community_weights(uint32_t type, const uint8_t *row, uint32_t first, const uint16_t *codebooks)
{
	const struct bolt_community c = bolt_community(type);
	const uint32_t shift = c.weights == 256 ? 8 : c.weights == 64 ? 6 : 5;
	const unpack_source s = { row + (first >> shift) * c.bytes, codebooks };
	unpack_eight e = {};
	Inputs w;

	unpack_block(&e, type, &s, (first & (c.weights - 1)) / 8);
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		w.v[i] = e.scale * ((float)(e.w[i / 4] >> i % 4 * 8 & 0xff) - (float)c.zero) - e.least;
	return w;
}

/* Not inlined, since it holds every type. */
static NOT_INLINED uint4 foreign_piece(const uint8_t *data, const uint16_t *codebooks, uint32_t type, uint32_t outs,
                                       uint32_t ins, uint32_t out, uint32_t first)
{
	const float up = 1 / cuda_unpacking_scale(type);
	Inputs w = {};

	if (out >= outs || first >= ins)
		return {};
	if (bolt_is_exl3(type)) {
		const unpack_source tile = { data + ((size_t)(first / 16) * (outs / 16) + out / 16) * 16 *
			                                    bolt_exl3_half_bits(type) };
		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			w.v[i] = unpack_exl3(type, &tile, first % 16 + i, out % 16);
	} else {
		w = community_weights(type, data + (size_t)out * cuda_foreign_row_bytes(type, ins), first, codebooks);
	}
	return { f16_pair(w.v[0] * up, w.v[1] * up), f16_pair(w.v[2] * up, w.v[3] * up),
		 f16_pair(w.v[4] * up, w.v[5] * up), f16_pair(w.v[6] * up, w.v[7] * up) };
}

struct Foreign : Defaults {
	static constexpr uint32_t TYPE = BOLT_F16, SLICES = 1;

	/* `slice` counts from the start of the rows. */
	static DEVICE Block load(const cuda_matrix &m, const cuda_codebook &book, uint32_t tile, uint32_t slice)
	{
		const auto piece = [&](uint32_t out) {
			return foreign_piece(m.data, cuda_codebooks(book.entries), m.type, m.outs, m.ins, out,
			                     slice * 32 + member() * 8);
		};

		return { { piece(tile * TILE + quad()), piece(tile * TILE + 8 + quad()) }, {} };
	}

	static DEVICE HalfSlice unpack(const Block &b, uint32_t, const Codebook &)
	{
		HalfSlice s;

		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			s.set(i / 4, i % 4, word(b.codes[i / 4], i % 4));
		return s;
	}
};

/* EXL3's transform of each half of a chunk. */
static DEVICE void hadamard(Inputs &x)
{
	UNROLL
	for (uint32_t distance = 1; distance < 128; distance *= 2) {
		const Inputs before = x;
		UNROLL
		for (uint32_t i = 0; i < 8; i++) {
			const float other = distance < 8 ? before.v[(i ^ distance) % 8]
			                                 : __shfl_xor_sync(ALL_LANES, before.v[i], (int)distance / 8);
			x.v[i] = (lane() * 8 + i) & distance ? other - before.v[i] : before.v[i] + other;
		}
	}
	UNROLL
	for (float &v : x.v)
		v *= 0.08838834764831845f; /* 128^-1/2 */
}

/* By the scales of its inputs or its outputs, which follow the tiles. */
static DEVICE void scale_chunk(Inputs &x, const cuda_matrix &m, bool outputs, uint32_t chunk)
{
	const uint8_t *scales =
	        m.data + (size_t)m.outs * cuda_foreign_row_bytes(m.type, m.ins) + (outputs ? 2 * m.ins : 0);
	const uint32_t first = chunk * 256 + lane() * 8;
	const uint4 halves = first < (outputs ? m.outs : m.ins) ? at<uint4>(scales + 2 * first) : uint4{};

	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		x.v[i] *= f16_float((uint16_t)(word(halves, i / 2) >> i % 2 * 16));
}
