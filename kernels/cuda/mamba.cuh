/*
 * Mamba-2's convolution, scan and gate, for both executors.  A block has one head of one span, or 64 of its channels,
 * with the SSM state in registers.  The scan is the plain recurrence, so chunking cannot change a result.
 *
 * All heads of a group read the convolution history and the saved draft rows, so a second kernel updates those.
 */
#pragma once

#include "kernels/cuda/warp.cuh"

constexpr uint32_t HISTORY_ROWS = SCAN_TAPS - 1;

/* The three parts of a span's recurrent state in one layer. */
struct MambaState {
	float *ssm, *history, *drafts;

	DEVICE MambaState(const mamba_args &a, const cuda_span &span)
	    : ssm(as_global(reinterpret_cast<float *>(span.state + a.state))),
	      history(ssm + (size_t)a.shape.heads * a.shape.head_width * a.shape.state_width),
	      drafts(as_global(reinterpret_cast<float *>(span.state + a.drafts)))
	{
	}
};

/* The channels of one scan block. */
struct HeadPart {
	static constexpr uint32_t ABSENT = ~0u;

	uint32_t head, first_channel, channel_count; /* first_channel counts from the start of x */

	DEVICE HeadPart(const mamba_args &a, uint32_t block_index)
	{
		const uint32_t width = a.shape.head_width, part_count = howmany(width, SCAN_WIDTH);

		head = block_index / part_count;
		const uint32_t offset = (block_index - head * part_count) * SCAN_WIDTH;
		first_channel = head * width + offset;
		channel_count = min(width - offset, (uint32_t)SCAN_WIDTH);
	}

	/* The channel of element `index` of the group's B, or from SCAN_STATE on of its C. */
	DEVICE uint32_t get_group_channel(const mamba_args &a, uint32_t index) const
	{
		const bolt_mamba_shape &s = a.shape;
		const uint32_t group = head / (s.heads / s.groups), n = index % SCAN_STATE;

		return n < s.state_width
		               ? s.heads * s.head_width + (index / SCAN_STATE * s.groups + group) * s.state_width + n
		               : ABSENT;
	}

	DEVICE uint32_t get_head_channel(uint32_t index) const
	{
		return index < channel_count ? first_channel + index : ABSENT;
	}
};

/* One channel of the convolution.  With fewer than SCAN_TAPS taps the oldest weights are 0. */
class Convolution
{
	float weights[SCAN_TAPS] = {}, window[HISTORY_ROWS] = {}, bias = 0;

public:
	DEVICE Convolution(const mamba_args &a, const float *history, uint32_t channel)
	{
		if (channel == HeadPart::ABSENT)
			return;
		bias = a.conv_bias[channel];
		UNROLL
		for (uint32_t t = 0; t < SCAN_TAPS; t++) {
			const uint32_t tap = t + a.shape.taps - SCAN_TAPS, index = tap * a.channel_count + channel;
			if (tap < SCAN_TAPS)
				weights[t] = a.taps[index];
			if (tap < SCAN_TAPS && t < HISTORY_ROWS)
				window[t] = history[index];
		}
	}

	DEVICE float filter_sample(float sample)
	{
		float sum = bias;

		UNROLL
		for (uint32_t t = 0; t < HISTORY_ROWS; t++) {
			sum = fmaf(weights[t], window[t], sum);
			window[t] = t + 1 < HISTORY_ROWS ? window[t + 1] : sample;
		}
		return silu(fmaf(weights[HISTORY_ROWS], sample, sum));
	}
};

class Scan
{
	/* The columns of a row in shared memory.  Thread t computes column t, and column THREADS + t below STEP. */
	static constexpr uint32_t B = 0, C = SCAN_STATE, X = 2 * SCAN_STATE, GATE = X + SCAN_WIDTH,
	                          STEP = GATE + SCAN_WIDTH;
	static_assert(X == THREADS);

	/* A thread's two columns of SCAN_ROWS rows.  The thread of column STEP + i has row i's dt in head[0]. */
	struct InputTile {
		float group[SCAN_ROWS], head[SCAN_ROWS];
	};

	/* The addresses of those columns in some row; NULL for a column that is all zeros. */
	struct RowCursor {
		const float *group, *head;
		uint32_t group_stride, head_stride;
	};

	const mamba_args &a;
	const cuda_span span;
	const MambaState state;
	const HeadPart part;
	const uint32_t column, group_channel, head_channel;
	Convolution group_convolution, head_convolution;
	const float dt_bias, rate, d;

	/* A thread has four channels of the head by eight of the state: element 16 j + threadIdx.x % 16 in s[j]. */
	float4 s[8] = {};

	/* In memory four channels are adjacent, so a warp accesses whole cache lines.  `base` is the thread's first. */
	template <class Vector, class Body> DEVICE void visit_state(Vector *base, Body body)
	{
		const uint32_t width = threadIdx.x / 16 * 4 < part.channel_count ? a.shape.state_width : 0;

		UNROLL
		for (uint32_t j = 0; j < 8; j++)
			if (const uint32_t n = 16 * j + threadIdx.x % 16; n < width)
				body(s[j], base[n]);
	}

	DEVICE void store_state()
	{
		visit_state(reinterpret_cast<float4 *>(get_ssm_state()) + threadIdx.x / 16 * a.shape.state_width,
		            [](const float4 &value, float4 &stored) { stored = value; });
	}

	/* Without `gate.data` the gate is 0. */
	DEVICE RowCursor locate_rows(const cuda_rows &raw, const cuda_rows &gate, uint32_t first) const
	{
		const bool is_step = column >= STEP;
		const cuda_rows source = column >= GATE && !is_step ? gate : raw;
		const bool has_head =
		        is_step ? column - STEP < SCAN_ROWS : head_channel != HeadPart::ABSENT && source.data;

		return {
			.group = group_channel != HeadPart::ABSENT ? row_of(raw, first) + group_channel : nullptr,
			.head = !has_head ? nullptr
			        : is_step ? row_of(raw, first + column - STEP) + a.channel_count + part.head
			                  : row_of(source, first) + head_channel,
			.group_stride = (uint32_t)raw.stride,
			.head_stride = (uint32_t)source.stride,
		};
	}

	/* Loads the tile that starts `offset` rows after the cursor, of which `count` remain. */
	DEVICE InputTile load_tile(const RowCursor &cursor, uint32_t offset, uint32_t count) const
	{
		const uint32_t group_count = cursor.group ? count : 0;
		const uint32_t head_count = !cursor.head ? 0 : column >= STEP ? column - STEP < count : count;
		InputTile tile = {};

		UNROLL
		for (uint32_t i = 0; i < SCAN_ROWS; i++) {
			if (i == 1 && count == 1)
				break;
			if (i < group_count)
				tile.group[i] = as_global(cursor.group)[(offset + i) * cursor.group_stride];
			if (i < head_count)
				tile.head[i] = as_global(cursor.head)[(offset + i) * cursor.head_stride];
		}
		return tile;
	}

	/* Fills `count` rows of shared memory.  B and C are permuted so that a thread's eight are two runs of four. */
	DEVICE void convolve_tile(const InputTile &tile, uint32_t count)
	{
		const uint32_t permuted = threadIdx.x / 64 * 64 + threadIdx.x % 16 * 4 + threadIdx.x / 16 % 4;
		float *const rows = shared_at<float>(0);

		if (const uint32_t row = column - STEP; row < count) {
			const float t = tile.head[0] + dt_bias, step = t > 20 ? t : log1pf(expf(t));
			at<float2>(rows + row * SCAN_COLUMNS + STEP) = { step, expf(step * rate) };
		}
		UNROLL
		for (uint32_t i = 0; i < SCAN_ROWS; i++) {
			if (i == count)
				break;
			rows[i * SCAN_COLUMNS + permuted] = group_convolution.filter_sample(tile.group[i]);
			if (column < STEP)
				rows[i * SCAN_COLUMNS + column] = column < GATE
				                                          ? head_convolution.filter_sample(tile.head[i])
				                                          : silu(tile.head[i]);
		}
	}

	/* Four sums over 16 lanes.  Each exchange halves what a lane holds, leaving it sum threadIdx.x / 4 % 4. */
	static DEVICE float add_across(float4 y)
	{
		const bool high = threadIdx.x & 8, odd = threadIdx.x & 4;
		const float p = (high ? y.z : y.x) + __shfl_xor_sync(ALL_LANES, high ? y.x : y.z, 8);
		const float q = (high ? y.w : y.y) + __shfl_xor_sync(ALL_LANES, high ? y.y : y.w, 8);

		return warp_sum<4>((odd ? q : p) + __shfl_xor_sync(ALL_LANES, odd ? p : q, 4));
	}

	/* Advances the state by one row.  With HAS_OUTPUT it returns the output of channel threadIdx.x / 4. */
	template <bool HAS_OUTPUT> DEVICE float advance_state(const float *row)
	{
		const float2 step = at<float2>(row + STEP);
		const float4 x = at<float4>(row + X + threadIdx.x / 16 * 4);
		const float4 dx = { step.x * x.x, step.x * x.y, step.x * x.z, step.x * x.w };
		float4 y = {};

		UNROLL
		for (uint32_t half = 0; half < 2; half++) {
			const float4 b4 = at<float4>(row + B + half * 64 + threadIdx.x % 16 * 4);
			const float4 c4 = at<float4>(row + C + half * 64 + threadIdx.x % 16 * 4);
			const float b[] = { b4.x, b4.y, b4.z, b4.w }, c[] = { c4.x, c4.y, c4.z, c4.w };
			UNROLL
			for (uint32_t j = 0; j < 4; j++) {
				float4 &v = s[half * 4 + j];
				v = { fmaf(v.x, step.y, dx.x * b[j]), fmaf(v.y, step.y, dx.y * b[j]),
				      fmaf(v.z, step.y, dx.z * b[j]), fmaf(v.w, step.y, dx.w * b[j]) };
				y = add_scaled(y, c[j], v);
			}
		}
		if constexpr (HAS_OUTPUT)
			return fmaf(d, row[X + threadIdx.x / 4], add_across(y)) * row[GATE + threadIdx.x / 4];
		return 0;
	}

	/* Scans `row_count` rows, loading each tile while the one before it is scanned. */
	template <bool HAS_OUTPUT> DEVICE void scan_rows(const RowCursor &cursor, uint32_t row_count)
	{
		const bool stores_output = HAS_OUTPUT && threadIdx.x % 4 == 0 && threadIdx.x / 4 < part.channel_count;

		for (uint32_t first = 0, count = 0; first < row_count;) {
			const uint32_t next = first + count;
			const InputTile tile =
			        next < row_count ? load_tile(cursor, next, row_count - next) : InputTile{};
			UNROLL_BY(1)
			for (uint32_t i = 0; i < count; i++) {
				const float output = advance_state<HAS_OUTPUT>(shared_at<float>(0) + i * SCAN_COLUMNS);
				if (stores_output)
					row_of(a.y, span.first + first + i)[part.first_channel + threadIdx.x / 4] =
					        output;
			}
			first = next;
			count = min(row_count - first, (uint32_t)SCAN_ROWS);
			if (count) {
				sync_block();
				convolve_tile(tile, count);
				sync_block();
			}
		}
	}

public:
	/* Loads the convolution's weights and history. */
	DEVICE Scan(const mamba_args &a, const GridPosition &grid)
	    : a(a), span(as_global(a.spans)[grid.y]), state(a, span), part(a, grid.x), column(THREADS + threadIdx.x),
	      group_channel(part.get_group_channel(a, threadIdx.x)),
	      head_channel(part.get_head_channel(threadIdx.x % SCAN_WIDTH)),
	      group_convolution(a, state.history, group_channel),
	      head_convolution(a, state.history, column < GATE ? head_channel : HeadPart::ABSENT),
	      dt_bias(a.dt_bias[part.head]), rate(a.a[part.head]), d(a.d[part.head])
	{
	}

	DEVICE uint32_t get_channel_count() const
	{
		return part.channel_count;
	}

	DEVICE float *get_ssm_state() const
	{
		return state.ssm + (size_t)part.first_channel * a.shape.state_width;
	}

	/* `source` has the state from the block's channel `first_channel` on, which is at most the thread's. */
	DEVICE void load_state(const void *source, uint32_t first_channel)
	{
		visit_state(static_cast<const float4 *>(source) +
		                    (threadIdx.x / 16 - first_channel / 4) * a.shape.state_width,
		            [](float4 &value, const float4 &stored) { value = stored; });
	}

	/* Commits the accepted draft rows of the previous pass.  It reads nothing that this pass computes. */
	DEVICE void scan_accepted_rows()
	{
		scan_rows<false>(locate_rows({ state.drafts, a.channel_count + a.shape.heads }, {}, 0), span.kept);
		if (span.role == BOLT_DRAFT && span.kept)
			store_state();
	}

	/* All threads call wait_for_input() before they read the rows. */
	template <class Wait> DEVICE void scan_new_rows(Wait wait_for_input)
	{
		const RowCursor cursor = locate_rows(a.raw, a.gate, span.first);

		wait_for_input();
		scan_rows<true>(cursor, span.rows);
		if (span.role != BOLT_DRAFT && span.kept + span.rows)
			store_state();
	}
};

/* Updates SAVE_CHANNELS channels of span grid.y: the convolution history, and the saved inputs of its draft rows. */
class ScanInputSaver
{
	static constexpr uint32_t CHANNELS = +SAVE_CHANNELS / THREADS;

	const mamba_args &a;
	const cuda_span span;
	const MambaState state;
	const uint32_t first_channel, channel_count, row_width, history_count, draft_count;
	float history[HISTORY_ROWS][CHANNELS], drafts[SCAN_ROWS][CHANNELS];

	DEVICE void load_row(float (&values)[CHANNELS], const float *row, uint32_t width) const
	{
		UNROLL
		for (uint32_t i = 0; i < CHANNELS; i++)
			values[i] = first_channel + i * THREADS < width ? row[first_channel + i * THREADS] : 0;
	}

	DEVICE void store_row(float *row, const float (&values)[CHANNELS], uint32_t width) const
	{
		UNROLL
		for (uint32_t i = 0; i < CHANNELS; i++)
			if (first_channel + i * THREADS < width)
				row[first_channel + i * THREADS] = values[i];
	}

	DEVICE uint32_t get_committed_count() const
	{
		return span.kept + (span.role == BOLT_DRAFT ? 0 : span.rows);
	}

	/* Row `index` of the old history, followed by the accepted draft rows and the new rows. */
	DEVICE const float *get_input_row(uint32_t index) const
	{
		if (index < history_count)
			return state.history + index * channel_count;
		index -= history_count;
		return index < span.kept ? state.drafts + index * row_width
		                         : row_of(a.raw, span.first + index - span.kept);
	}

	DEVICE void load_drafts(uint32_t first)
	{
		UNROLL
		for (uint32_t i = 0; i < SCAN_ROWS; i++)
			if (first + i < draft_count)
				load_row(drafts[i], row_of(a.raw, span.first + first + i), row_width);
	}

public:
	/* Only loads, so it may run concurrently with the scan. */
	DEVICE ScanInputSaver(const mamba_args &a, const GridPosition &grid)
	    : a(a), span(as_global(a.spans)[grid.y]), state(a, span),
	      first_channel(grid.x * SAVE_CHANNELS + threadIdx.x), channel_count(a.channel_count),
	      row_width(channel_count + a.shape.heads), history_count(get_committed_count() ? a.shape.taps - 1 : 0),
	      draft_count(span.role == BOLT_DRAFT ? span.rows : 0), history(), drafts()
	{
		UNROLL
		for (uint32_t t = 0; t < HISTORY_ROWS; t++)
			if (t < history_count)
				load_row(history[t], get_input_row(get_committed_count() + t), channel_count);
		load_drafts(0);
	}

	/* Due after every block of the scan has finished. */
	DEVICE void store_inputs()
	{
		UNROLL
		for (uint32_t t = 0; t < HISTORY_ROWS; t++)
			if (t < history_count)
				store_row(state.history + t * channel_count, history[t], channel_count);
		for (uint32_t first = 0; first < draft_count; first += SCAN_ROWS) {
			if (first)
				load_drafts(first);
			UNROLL
			for (uint32_t i = 0; i < SCAN_ROWS; i++)
				if (first + i < draft_count)
					store_row(state.drafts + (first + i) * row_width, drafts[i], row_width);
		}
	}
};
