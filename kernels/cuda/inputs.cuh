/* How a row of float32 becomes a product's input, and a sum its output. */
#pragma once

#include "kernels/cuda/warp.cuh"

/* A lane's part of a chunk: eight inputs in FORM_F16, or else four and four zeros. */
struct Inputs {
	float v[8];
};

/* Rows are padded to a multiple of four floats.  IS_WHOLE says that the chunk lies within `width`. */
template <bool IS_WHOLE = false>
static DEVICE Inputs load_inputs(const float *row, uint32_t form, uint32_t chunk, uint32_t width)
{
	const uint32_t count = cuda_chunk_inputs(form) / 32, first = (chunk * 32 + lane()) * count;
	Inputs in;

	UNROLL
	for (uint32_t i = 0; i < 8; i += 4) {
		const float4 v = i < count && (IS_WHOLE || first + i < width) ? at<float4>(row + first + i) : float4{};
		in.v[i] = v.x;
		in.v[i + 1] = v.y;
		in.v[i + 2] = v.z;
		in.v[i + 3] = v.w;
	}
	if (!IS_WHOLE && width % 4) {
		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			in.v[i] = first + i < width ? in.v[i] : 0;
	}
	return in;
}

static DEVICE uint32_t source_row(const cuda_input &in, uint32_t row)
{
	return in.picks ? in.picks[row] : row;
}

template <bool IS_WHOLE = false>
static DEVICE void apply_gate(Inputs &x, const cuda_input &in, uint32_t source, uint32_t form, uint32_t chunk)
{
	if (!in.gate.data)
		return;
	const Inputs gate = load_inputs<IS_WHOLE>(row_of(in.gate, source), form, chunk, in.width);
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		x.v[i] *= silu(gate.v[i]);
}

/*
 * Returns the chunk's sum of squares.  The rest of the norm is a factor that commutes with the product, so no block
 * has to see a whole row before it can start.
 */
static DEVICE float apply_gain(Inputs &x, const Inputs &gain)
{
	float squares = 0;

	UNROLL
	for (uint32_t i = 0; i < 8; i++) {
		squares = fmaf(x.v[i], x.v[i], squares);
		x.v[i] *= gain.v[i];
	}
	return warp_sum(squares);
}

static DEVICE float inverse_rms(float squares, uint32_t count, float epsilon)
{
	return rsqrtf(__fdividef(squares, (float)count) + epsilon);
}

/* That factor for a group of `width` inputs, from the sums of squares of its `chunk_count` chunks. */
static DEVICE float compute_norm_factor(const float *squares, uint32_t chunk_count, uint32_t width, float epsilon)
{
	constexpr uint32_t BATCH = 16;
	float sum = 0;

	UNROLL_BY(1)
	for (uint32_t first = 0; first < chunk_count; first += BATCH) {
		UNROLL
		for (uint32_t i = 0; i < BATCH; i++)
			sum += first + i < chunk_count ? squares[first + i] : 0;
	}
	return inverse_rms(sum, width, epsilon);
}

/* The same for the group that holds `chunk`.  Several groups are each a whole number of chunks. */
static DEVICE float norm_factor(const cuda_input &in, const float *squares, uint32_t chunks, uint32_t chunk)
{
	const uint32_t count = chunks / in.groups;

	return compute_norm_factor(squares + (chunk - chunk % count), count, in.width / in.groups, in.epsilon);
}

/* Takes the leading bfloat16 of two floats, and leaves them the rest, which is exact. */
static DEVICE uint32_t peel_bf16(float &first, float &second)
{
	const uint32_t pair = bf16_pair(first, second);

	first -= __uint_as_float(pair << 16);
	second -= __uint_as_float(pair & 0xffff0000);
	return pair;
}

/* Returns the lane's 16 bytes of the chunk.  Their product is to be multiplied by `scale`, a power of two. */
static DEVICE uint4 encode_inputs(Inputs x, uint32_t form, float &scale)
{
	float (&v)[8] = x.v;
	uint32_t largest = 0;

	scale = 1;
	if (form == FORM_F32)
		return { __float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3]) };
	if (form == FORM_BF16)
		return { peel_bf16(v[0], v[1]), peel_bf16(v[2], v[3]), bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]) };
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		largest = max(largest, size_bits(v[i]));
	const uint32_t exponent = max(__reduce_max_sync(ALL_LANES, largest) >> 23, 15u) - 14;
	const float up = __uint_as_float((254 - exponent) << 23);
	scale = __uint_as_float(exponent << 23);
	return { f16_pair(v[0] * up, v[1] * up), f16_pair(v[2] * up, v[3] * up), f16_pair(v[4] * up, v[5] * up),
		 f16_pair(v[6] * up, v[7] * up) };
}

/* Where shared memory keeps the 16 bytes that lane `piece` encoded.  Odd rows swap banks with even ones. */
static DEVICE uint32_t piece_offset(uint32_t row, uint32_t piece)
{
	return row * CHUNK_BYTES + (piece ^ (row & 1) << 2) * 16;
}

static DEVICE void store_prepared(const cuda_prepared &to, size_t row, uint32_t chunk, const Inputs &x)
{
	float scale;

	at<uint4>(to.chunks + (row * to.count + chunk) * CHUNK_BYTES + lane() * 16) = encode_inputs(x, to.form, scale);
	if (lane() == 0)
		to.scales[row * to.count + chunk] = scale;
}

/* The rows of `prepared` from `first_row` on. */
static DEVICE cuda_prepared offset_rows(cuda_prepared prepared, uint32_t first_row)
{
	prepared.chunks += (size_t)first_row * prepared.count * CHUNK_BYTES;
	prepared.scales += (size_t)first_row * prepared.count;
	prepared.factors += first_row;
	return prepared;
}

/*
 * Gates, normalizes and encodes consecutive rows of an input, with THREADS threads.  The work is a list of (row, chunk)
 * units.  Row `first_row` goes to row 0 of `to`.  `scratch` is shared memory, with two floats for each unit.
 */
class InputEncoder
{
	const cuda_input &in;
	const cuda_prepared to;
	const uint32_t first_row, unit_count;
	float *const scales, *const squares;

	/* Encodes BATCH units for each warp.  An index past the end repeats the last unit, which avoids branches. */
	template <uint32_t BATCH, bool IS_WHOLE, class Wait>
	DEVICE void encode_units(uint32_t first_unit, uint32_t form, Wait wait_for_input) const
	{
		const uint32_t width = in.width;
		const float *const gains = in.gain, *rows[BATCH];
		Inputs x[BATCH], gain[BATCH] = {};
		uint32_t sources[BATCH], chunks[BATCH];
		float sums[BATCH] = {};

		UNROLL
		for (uint32_t i = 0; i < BATCH; i++) {
			chunks[i] = min(first_unit + i * WARPS, unit_count - 1);
			sources[i] = first_row;
			for (; chunks[i] >= to.count; chunks[i] -= to.count)
				sources[i]++;
			sources[i] = source_row(in, sources[i]);
			rows[i] = row_of(in.x, sources[i]);
			if (gains)
				gain[i] = load_inputs<IS_WHOLE>(gains, form, chunks[i], width);
		}
		wait_for_input();
		UNROLL
		for (uint32_t i = 0; i < BATCH; i++)
			x[i] = load_inputs<IS_WHOLE>(rows[i], form, chunks[i], width);
		if (in.gate.data) {
			UNROLL
			for (uint32_t i = 0; i < BATCH; i++)
				apply_gate<IS_WHOLE>(x[i], in, sources[i], form, chunks[i]);
		}
		if (gains) {
			UNROLL
			for (uint32_t i = 0; i < BATCH; i++)
				sums[i] = apply_gain(x[i], gain[i]);
		}
		uint4 pieces[BATCH];
		float unit_scales[BATCH];
		UNROLL
		for (uint32_t i = 0; i < BATCH; i++)
			pieces[i] = encode_inputs(x[i], form, unit_scales[i]);
		UNROLL
		for (uint32_t i = 0; i < BATCH; i++) {
			const uint32_t unit = first_unit + i * WARPS;
			if (unit < unit_count)
				at<uint4>(to.chunks + unit * CHUNK_BYTES + lane() * 16) = pieces[i];
			if (unit < unit_count && lane() == 0) {
				scales[unit] = unit_scales[i];
				squares[unit] = sums[i];
			}
		}
	}

	/* The unit whose scale a thread finishes, and the range of its norm group. */
	struct NormGroup {
		uint32_t row, chunk, first_unit, unit_count, width;
	};

	DEVICE NormGroup find_norm_group(uint32_t unit) const
	{
		const uint32_t row = unit / to.count, chunk = unit - row * to.count, count = to.count / in.groups;

		return { row, chunk, unit - chunk % count, count, in.width / in.groups };
	}

public:
	DEVICE InputEncoder(const cuda_input &in, const cuda_prepared &to, uint32_t first_row, uint32_t row_count,
	                    float *scratch)
	    : in(in), to(to), first_row(first_row), unit_count(row_count * to.count), scales(scratch),
	      squares(scratch + unit_count)
	{
	}

	/*
	 * All threads call wait_for_input(), maybe repeatedly, before they read the input rows.  A block barrier
	 * follows the chunks; the scales and the norm factors are written after it.
	 */
	template <class Wait> DEVICE void encode_rows(Wait wait_for_input) const
	{
		const bool is_whole = in.width % cuda_chunk_inputs(to.form) == 0;
		NormGroup group = threadIdx.x < unit_count ? find_norm_group(threadIdx.x) : NormGroup{};

		UNROLL_BY(1)
		for (uint32_t first = 0; first < unit_count; first += (is_whole ? 4 : 1) * WARPS) {
			if (!is_whole)
				encode_units<1, false>(first + warp(), to.form, wait_for_input);
			else if (to.form != FORM_F16)
				encode_units<4, true>(first + warp(), to.form == FORM_F32 ? FORM_F32 : FORM_BF16,
				                      wait_for_input);
			else if (first + 2 * WARPS < unit_count)
				encode_units<4, true>(first + warp(), FORM_F16, wait_for_input);
			else
				encode_units<2, true>(first + warp(), FORM_F16, wait_for_input);
		}
		sync_block();
		UNROLL_BY(1)
		for (uint32_t unit = threadIdx.x; unit < unit_count; unit += THREADS) {
			if (unit >= THREADS)
				group = find_norm_group(unit);
			const float factor = in.gain ? compute_norm_factor(squares + group.first_unit, group.unit_count,
			                                                   group.width, in.epsilon)
			                             : 1;
			to.scales[unit] = scales[unit] * (in.groups > 1 ? factor : 1);
			if (group.chunk == 0)
				to.factors[group.row] = in.groups > 1 ? 1 : factor;
		}
	}
};

static DEVICE float relu2(float x)
{
	return x * (x > 0 ? x : 0);
}

/* One column of a job's result. */
class Output
{
	const cuda_rows y;
	const float bias;
	const uint32_t activation, add;

public:
	DEVICE Output(const cuda_job &job, uint32_t out)
	    : y{ job.y.data + out, job.y.stride }, bias(job.bias ? job.bias[out] : 0), activation(job.activation),
	      add(job.add)
	{
	}

	/* Only one thread adds to each element.  It uses an atomic so as not to wait for a load. */
	DEVICE void store(uint32_t row, float product) const
	{
		const float sum = product + bias;
		const float value = activation == BOLT_LINEAR  ? sum
		                    : activation == BOLT_RELU2 ? relu2(sum)
		                    : activation == BOLT_SILU  ? silu(sum)
		                                               : sum * (1 + erff(sum * 0.70710678f)) / 2;

		if (add)
			atomicAdd(row_of(y, row), value);
		else
			*row_of(y, row) = value;
	}
};

template <class Args> static DEVICE const cuda_job &job_of_part(const Args &a, uint32_t part)
{
	uint32_t j = 0;

	/* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the host keeps job_count within jobs */
	while (j + 1 < a.job_count && part >= a.jobs[j + 1].first_part)
		j++;
	return a.jobs[j];
}
