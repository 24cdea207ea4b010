/*
 * Each type of weight on the card: how a file's rows are packed into blocks, and how a block is multiplied.  Packing
 * moves bits and adds none.  Unpacking is exact, but for the power of two in cuda_unpacking_scale().
 *
 * A block gives each lane 16 bytes of output quad() and 16 of output quad() + 8.  A chunk of a row is 32 pieces of 16
 * bytes, and is multiplied in eight slices, in each of which a lane's weights meet one piece.
 */
#pragma once

#include "kernels/cuda/inputs.cuh"

struct Block {
	uint4 codes[2];
	uint2 scales;
};

/* Where a scale covers several pieces, one lane takes them all, in an order that keeps lanes off each other's banks. */
static DEVICE uint32_t piece_of(uint32_t type, uint32_t slice)
{
	if (type == BOLT_IQ2_XXS || type == BOLT_NVFP4)
		return slice / 4 * 16 + member() * 4 + (slice % 4 ^ member());
	return slice * 4 + member();
}

static DEVICE uint32_t word(const uint4 &v, uint32_t i)
{
	return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

/* The lane's own copy of the codebook, in shared memory. */
struct Codebook {
	uint32_t offset, stride;

	DEVICE explicit Codebook(const cuda_codebook &c, uint32_t shared_offset = 0)
	    : offset(shared_offset + (lane() & ((uint32_t)c.copies - 1)) * 8), stride((uint32_t)c.copies * 8)
	{
	}

	/* By a whole block, with a barrier to follow. */
	static DEVICE void fill(const cuda_codebook &c, uint32_t shared_offset = 0)
	{
		static_assert(THREADS == 256);
		const uint32_t copies = (uint32_t)c.copies;
		const uint64_t entry = c.entries[threadIdx.x];

		for (uint32_t i = 0; i < copies; i++)
			shared_at<uint64_t>(shared_offset)[threadIdx.x * copies + ((i + lane()) & (copies - 1))] =
			        entry;
	}

	DEVICE uint2 operator[](uint32_t entry) const
	{
		return *shared_at<uint2>(entry * stride + offset);
	}
};

/* What pack() reads: one row of a file, which is zeros past its end. */
struct FileRow {
	const uint8_t *data;
	uint32_t bytes;

	DEVICE uint32_t read(size_t offset, uint32_t count) const
	{
		uint32_t value = 0;

		for (uint32_t i = 0; i < count && offset + i < bytes; i++)
			value |= (uint32_t)data[offset + i] << 8 * i;
		return value;
	}
};

/* A slice as two operands of a tensor core, each 16 deep. */
struct HalfSlice {
	uint32_t a[2][4];

	/* Pair i of the lane's eight weights, in its upper or lower row. */
	DEVICE void set(uint32_t lower, uint32_t i, uint32_t pair)
	{
		a[i / 2][i % 2 * 2 + lower] = pair;
	}

	DEVICE void multiply(float (&sum)[4], const uint4 &x) const
	{
		mma_f16(sum, a[0], x.x, x.y);
		mma_f16(sum, a[1], x.z, x.w);
	}
};

/*
 * Every type has:
 *   pack(row, block, lower, scales, i)   word i of the lane's codes for one row; it also writes the block's scales
 *   INTERLEAVED                          the two rows' words take turns, as in an operand of a tensor core
 *   SCALES_SLICES                        a slice's product is made apart from the sum, in registers of its own
 *   load_scales(scales)                  the lane's share of those
 *   unpack(block, slice, codebook)       something whose multiply() adds the slice's product to a sum
 *   finish(sum, block)                   what is left to do to a chunk's sum
 */
struct Defaults {
	static constexpr bool INTERLEAVED = false, SCALES_SLICES = false;

	static DEVICE uint2 load_scales(const uint8_t *)
	{
		return {};
	}

	static DEVICE void finish(float (&)[4], const Block &)
	{
	}
};

/*
 * A lane has two groups of 32 weights from each row.  The eight signs of an entry have even parity, so seven running
 * parities hold them, and one shift and one exclusive-or give back all 32 signs of a group.
 */
struct Iq2Xxs : Defaults {
	static constexpr uint32_t TYPE = BOLT_IQ2_XXS, SLICES = 8;

	static DEVICE uint32_t pack(FileRow row, size_t block, uint32_t lower, uint8_t *scales, uint32_t i)
	{
		const size_t start = block * sizeof(bolt_iq2_xxs), group = start + 2 + (i / 2 * 4 + member()) * 8;
		const uint32_t given = row.read(group + i % 2 * 4, 4);
		uint32_t packed = i % 2 ? given & 0xf0000000 : 0;

		if (member() == 0)
			at<uint16_t>(scales + quad() * 4 + lower * 2) = (uint16_t)row.read(start, 2);
		for (uint32_t slice = 0; slice < 4; slice++) {
			const uint32_t entry = slice ^ member();
			if (i % 2 == 0)
				packed |= (given >> 8 * entry & 0xff) << 8 * slice;
			for (uint32_t k = 0, parity = 0; i % 2 && k < 7; k++) {
				parity ^= given >> (7 * entry + k / 2 + k % 2 * 4) & 1;
				packed |= parity << (slice + 4 * k);
			}
		}
		return packed;
	}

	static DEVICE uint2 load_scales(const uint8_t *scales)
	{
		return { at<uint32_t>(scales + quad() * 4), 0 };
	}

	/* A magnitude under a sign is a subnormal half.  Times 1024 (2 scale + 1) it is a normal one of 11 bits. */
	static DEVICE HalfSlice unpack(const Block &b, uint32_t slice, const Codebook &codebook)
	{
		HalfSlice s;

		UNROLL
		for (uint32_t lower = 0; lower < 2; lower++) {
			const uint32_t rest = word(b.codes[lower], slice / 4 * 2 + 1);
			const uint32_t signs = (rest & 0x0fffffff) ^ rest << 4;
			const uint32_t scale = f16_subtract((rest >> 28) * 0x00400040 + 0x78207820, 0x78007800);
			const uint2 sizes =
			        codebook[__byte_perm(word(b.codes[lower], slice / 4 * 2), 0, 0x4440 + slice % 4)];
			UNROLL
			for (uint32_t i = 0; i < 4; i++) {
				const uint32_t tops = signs << (7 - i / 2 * 4 - slice % 4) & 0x80808080;
				const uint32_t pair =
				        __byte_perm(i / 2 ? sizes.y : sizes.x, tops, i % 2 ? 0x7362 : 0x5140);
				s.set(lower, i, f16_multiply(pair, scale));
			}
		}
		return s;
	}

	static DEVICE void finish(float (&sum)[4], const Block &b)
	{
		UNROLL
		for (uint32_t i = 0; i < 4; i++)
			sum[i] *= f16_float((uint16_t)(b.scales.x >> i / 2 * 16));
	}
};

/* A word is a slice of a row.  With its sign at bit 15 and the rest at bit 9, a code is a half, 2^14 too small. */
struct Nvfp4 : Defaults {
	static constexpr uint32_t TYPE = BOLT_NVFP4, SLICES = 4;

	static DEVICE uint32_t pack(FileRow row, size_t block, uint32_t lower, uint8_t *scales, uint32_t i)
	{
		const uint32_t piece = piece_of(TYPE, i), run = piece / 2 % 4;
		const size_t start = (2 * block + piece / 8) * sizeof(bolt_nvfp4);
		const uint32_t scale = row.read(start + run, 1) & 0x7f;
		uint32_t packed = 0;

		scales[lane() * 4 + i / 2 * 2 + lower] = (uint8_t)(scale == 0x7f ? 0 : scale);
		for (uint32_t j = 0; j < 8; j++) {
			const uint32_t code = row.read(start + 4 + run * 8 + j, 1) >> piece % 2 * 4;
			const uint32_t sign_bit = 0xdecf >> j / 2 * 4 & 15;
			packed |= ((code & 7) << (9 - j / 2 * 3) | (code >> 3 & 1) << sign_bit) << j % 2 * 16;
		}
		return packed;
	}

	static DEVICE uint2 load_scales(const uint8_t *scales)
	{
		return { at<uint32_t>(scales + lane() * 4), 0 };
	}

	static DEVICE HalfSlice unpack(const Block &b, uint32_t slice, const Codebook &)
	{
		const uint32_t bytes = __byte_perm(b.scales.x, 0, slice / 2 ? 0x4342 : 0x4140);
		const uint32_t scales = f16_multiply(bytes << 7, 0x78007800); /* 2^7 too large */
		HalfSlice s;

		UNROLL
		for (uint32_t lower = 0; lower < 2; lower++) {
			const uint32_t w = word(b.codes[lower], slice);
			const uint32_t scale = __byte_perm(scales, 0, lower ? 0x3232 : 0x1010);
			/* One multiplication shifts a sign and a magnitude by different distances. */
			const uint32_t moved[] = { w, w << 3, (w & 0x40384038) * (2 + 64),
				                   (w & 0x20072007) * (4 + 512) };
			UNROLL
			for (uint32_t i = 0; i < 4; i++)
				s.set(lower, i, f16_multiply(moved[i] & 0x8e008e00, scale));
		}
		return s;
	}
};

/* A slice is one of the file's blocks, and takes its scale in float32. */
struct Q8 : Defaults {
	static constexpr uint32_t TYPE = BOLT_Q8_0, SLICES = 2;
	static constexpr bool SCALES_SLICES = true;

	struct Slice : HalfSlice {
		float scales[2];

		DEVICE void multiply(float (&sum)[4], const uint4 &x) const
		{
			float whole[4] = {};

			HalfSlice::multiply(whole, x);
			UNROLL
			for (uint32_t i = 0; i < 4; i++)
				sum[i] = fmaf(whole[i], scales[i / 2], sum[i]);
		}
	};

	static DEVICE uint32_t pack(FileRow row, size_t block, uint32_t lower, uint8_t *scales, uint32_t i)
	{
		const size_t start = (2 * block + i / 2) * sizeof(bolt_q8_0);

		if (member() == 0)
			at<uint16_t>(scales + quad() * 8 + i / 2 * 4 + lower * 2) = (uint16_t)row.read(start, 2);
		return row.read(start + 2 + member() * 8 + i % 2 * 4, 4) ^ 0x80808080;
	}

	static DEVICE uint2 load_scales(const uint8_t *scales)
	{
		return at<uint2>(scales + quad() * 8);
	}

	/* Under the top of 1024, a byte counts in units. */
	static DEVICE Slice unpack(const Block &b, uint32_t slice, const Codebook &)
	{
		Slice s;

		UNROLL
		for (uint32_t lower = 0; lower < 2; lower++) {
			s.scales[lower] = f16_float((uint16_t)((slice ? b.scales.y : b.scales.x) >> lower * 16));
			UNROLL
			for (uint32_t i = 0; i < 4; i++) {
				const uint32_t bytes = word(b.codes[lower], slice * 2 + i / 2);
				s.set(lower, i,
				      f16_subtract(__byte_perm(bytes, 0x64, i % 2 ? 0x4342 : 0x4140), 0x64806480));
			}
		}
		return s;
	}
};

/* A lane's 16 bytes are the weights of SLICES pieces, as they are. */
template <uint32_t COUNT> struct Floats : Defaults {
	static constexpr uint32_t SLICES = COUNT;
	static constexpr bool INTERLEAVED = true;

	static DEVICE uint32_t pack(FileRow row, size_t block, uint32_t, uint8_t *, uint32_t i)
	{
		constexpr uint32_t words = 4 / SLICES;

		return row.read((block * 16 + (i / words * 4 + member()) * words + i % words) * 4, 4);
	}
};

struct F16 : Floats<1> {
	static constexpr uint32_t TYPE = BOLT_F16;

	static DEVICE HalfSlice unpack(const Block &b, uint32_t, const Codebook &)
	{
		HalfSlice s;

		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			s.a[i / 4][i % 4] = word(b.codes[i / 4], i % 4);
		return s;
	}
};

struct Bf16 : Floats<2> {
	static constexpr uint32_t TYPE = BOLT_BF16;

	struct Slice {
		uint32_t a[4];

		DEVICE void multiply(float (&sum)[4], const uint4 &x) const
		{
			mma_bf16(sum, a, x.z, x.w);
			mma_bf16(sum, a, x.x, x.y);
		}
	};

	static DEVICE Slice unpack(const Block &b, uint32_t slice, const Codebook &)
	{
		Slice s;

		UNROLL
		for (uint32_t i = 0; i < 4; i++)
			s.a[i] = word(b.codes[slice], i);
		return s;
	}
};

/* A float is the sum of three bfloat16.  Of the nine products, the three left out are below float32's own rounding. */
struct F32 : Floats<1> {
	static constexpr uint32_t TYPE = BOLT_F32;
	static constexpr bool INTERLEAVED = false, SCALES_SLICES = true;

	static DEVICE void split(uint32_t (&terms)[3][2], const uint4 &floats)
	{
		UNROLL
		for (uint32_t i = 0; i < 2; i++) {
			float first = __uint_as_float(word(floats, 2 * i)),
			      second = __uint_as_float(word(floats, 2 * i + 1));
			UNROLL
			for (uint32_t term = 0; term < 3; term++)
				terms[term][i] = peel_bf16(first, second);
		}
	}

	struct Slice {
		uint32_t rows[2][3][2];

		/* Tensor cores truncate as they add, so the long sum is kept outside them. */
		DEVICE void multiply(float (&sum)[4], const uint4 &x) const
		{
			uint32_t b[3][2];
			float own[4] = {};

			split(b, x);
			UNROLL
			for (int order = 2; order >= 0; order--) {
				UNROLL
				for (int i = 0; i <= order; i++)
					mma_bf16(own, { rows[0][i][0], rows[1][i][0], rows[0][i][1], rows[1][i][1] },
					         b[order - i][0], b[order - i][1]);
			}
			UNROLL
			for (uint32_t i = 0; i < 4; i++)
				sum[i] += own[i];
		}
	};

	static DEVICE Slice unpack(const Block &b, uint32_t, const Codebook &)
	{
		Slice s;

		split(s.rows[0], b.codes[0]);
		split(s.rows[1], b.codes[1]);
		return s;
	}
};

/*
 * The second and third terms of these weights are zero, so F32's products with them add nothing.  The remaining three
 * are in F32's order, which gives the same bits.
 */
struct F32AsBf16 : Floats<2> {
	static constexpr uint32_t TYPE = CUDA_F32_AS_BF16;
	static constexpr bool SCALES_SLICES = true;

	/* Bf16's layout, from the upper halves of two float32. */
	static DEVICE uint32_t pack(FileRow row, size_t block, uint32_t, uint8_t *, uint32_t i)
	{
		const size_t offset = (block * 16 + (i / 2 * 4 + member()) * 2 + i % 2) * 8;

		return row.read(offset + 2, 2) | row.read(offset + 6, 2) << 16;
	}

	struct Slice : Bf16::Slice {
		DEVICE void multiply(float (&sum)[4], const uint4 &x) const
		{
			uint32_t terms[3][2];
			float partial_sum[4] = {};

			F32::split(terms, x);
			UNROLL
			for (int term = 2; term >= 0; term--)
				mma_bf16(partial_sum, a, terms[term][0], terms[term][1]);
			UNROLL
			for (uint32_t i = 0; i < 4; i++)
				sum[i] += partial_sum[i];
		}
	};

	static DEVICE Slice unpack(const Block &b, uint32_t slice, const Codebook &codebook)
	{
		return { Bf16::unpack(b, slice, codebook) };
	}
};

/* Calls body(T()) for the type's structure.  Without WIDE, only those of FORM_F16 are compiled in. */
template <bool WIDE = true, class Body> static DEVICE void with_type(uint32_t type, Body body)
{
	if (type == BOLT_IQ2_XXS) {
		body(Iq2Xxs());
	} else if (type == BOLT_NVFP4) {
		body(Nvfp4());
	} else if (type == BOLT_Q8_0) {
		body(Q8());
	} else if (type == BOLT_F16) {
		body(F16());
	} else if constexpr (WIDE) {
		if (type == BOLT_BF16)
			body(Bf16());
		else if (type == CUDA_F32_AS_BF16)
			body(F32AsBf16());
		else
			body(F32());
	}
}
