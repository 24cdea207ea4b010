/*
 * Flash attention over the paged cache.  A warp has 16 queries of one key head, which for Bolt is one row, and the
 * warps of a query block share each step of 32 keys.
 *
 * Prompt rows take their steps in order.  For reply rows, step s goes to split s % splits, and a second kernel merges
 * the splits.  So a row's arithmetic depends on its position alone, and the grid does not depend on the depth.
 */
#pragma once

#include "kernels/cuda/cache.cuh"

/* The positions that a row sees. */
struct Sight {
	uint32_t from, to;

	DEVICE Sight(const attention_args &a, const cuda_span &span, uint32_t row)
	{
		const uint32_t seen = span.position + row - span.first + 1;

		from = a.window && seen > a.window ? seen - a.window : 0;
		to = a.extent ? (uint32_t)a.extent : a.two_way ? span.position + span.rows : seen;
	}
};

/* Scores are in powers of two.  A weight is 2^(score - top), and with nothing seen yet, 0. */
static DEVICE float weight_under(float score, float top)
{
	return power_of_two(score - (top == -INFINITY ? 0 : top));
}

static DEVICE float final_factor(const attention_args &a, uint32_t head, float top, float total)
{
	return 1 / (total + (a.sinks ? weight_under(a.sinks[head] * LOG2_E, top) : 0));
}

/* The queries of `warp_count` warps, all of one span and one KV head, and the key steps of one split that they need. */
struct QueryBlock {
	const attention_args &a;
	const cuda_span span;
	const uint32_t kv_head, split, group, first_row, query_count, first_query;
	uint32_t first_key = 0, end_key = 0; /* the steps start at first_key + i * get_key_stride(), below end_key */

	/* `head_split` is split * kv_heads + kv_head. */
	DEVICE QueryBlock(const attention_args &a, uint32_t block_index, uint32_t head_split, uint32_t span_index,
	                  uint32_t warp_count)
	    : a(a), span(as_global(a.spans)[a.first_span + span_index]), kv_head(head_split % a.kv_heads),
	      split(head_split / a.kv_heads), group(a.heads / a.kv_heads), first_row(max(span.first, a.first_row)),
	      query_count((min(span.first + span.rows, a.end_row) - first_row) * group),
	      first_query(block_index * warp_count * 16)
	{
		if ((span.role == BOLT_PROMPT) != !a.partials || first_query >= query_count)
			return;
		const uint32_t first_step = get_key_range(first_query).from / STEP_KEYS;
		first_key = (first_step + (split + a.splits - first_step % a.splits) % a.splits) * STEP_KEYS;
		end_key = get_key_range(first_query + warp_count * 16 - 1).to;
	}

	DEVICE bool has_keys() const
	{
		return first_key < end_key;
	}

	DEVICE uint32_t get_key_stride() const
	{
		return a.splits * STEP_KEYS;
	}

	/* A query past the end maps to the last row. */
	DEVICE uint32_t get_row(uint32_t query) const
	{
		return first_row + min(query, query_count - 1) / group;
	}

	DEVICE uint32_t get_head(uint32_t query) const
	{
		return kv_head * group + query % group;
	}

	DEVICE Sight get_key_range(uint32_t query) const
	{
		return { a, span, get_row(query) };
	}
};

/* One warp's 16 queries of a query block.  Heads narrower than WIDTH are padded with zeros. */
template <uint32_t WIDTH, bool BYTES> class Attend
{
	static constexpr uint32_t ROW = BYTES ? WIDTH : 2 * WIDTH, PITCH = ROW + 16, SCALES = 2 * STEP_KEYS * PITCH;

	const Sight own[2];
	uint32_t first_key = 0, end_key = 0; /* of all 16 queries together */

	/* Of the lane's two queries.  For a cache of bytes a query is 128 times one byte, q[2 i], and another. */
	uint32_t q[WIDTH / 16][4];
	float q_scale[2], top[2] = { -INFINITY, -INFINITY }, total[2] = {}, sum[WIDTH / 8][4] = {};

	static DEVICE uint32_t own_query(const QueryBlock &block, uint32_t warp_index, uint32_t lower)
	{
		return block.first_query + warp_index * 16 + lower * 8 + quad();
	}

	DEVICE void load_query(const QueryBlock &block, uint32_t warp_index, uint32_t lower)
	{
		const attention_args &a = block.a;
		const uint32_t query = own_query(block, warp_index, lower), width = a.width; /* a multiple of 16 */
		const float *x = row_of(a.q, block.get_row(query)) + block.get_head(query) * a.width;
		float v[WIDTH / 4], size = 0;

		UNROLL
		for (uint32_t i = 0; i < WIDTH / 4; i += 2) {
			const uint32_t run = BYTES ? 4 : 2, element = i / run * 4 * run + i % run;
			const float2 pair = element < width ? at<float2>(x + element + member() * run) : float2{};
			v[i] = within_half(pair.x);
			v[i + 1] = within_half(pair.y);
		}
		UNROLL
		for (uint32_t i = 0; i < WIDTH / 4; i++)
			size = isnan(v[i]) ? INFINITY : fmaxf(size, fabsf(v[i]));
		q_scale[lower] = LOG2_E * rsqrtf((float)a.width);
		if constexpr (BYTES) {
			size = fmaxf(warp_max<4>(size), 1e-30f);
			q_scale[lower] *= size * (1.0f / (127 * 128 * 127));
			const float up = 127 * 128 / size;
			UNROLL
			for (uint32_t i = 0; i < WIDTH / 16; i++) {
				uint32_t high = 0, low = 0;
				UNROLL
				for (uint32_t j = 0; j < 4; j++) {
					const int32_t n = __float2int_rn(v[4 * i + j] * up);
					high |= (n >> 7 & 0xffu) << 8 * j;
					low |= (n & 0x7fu) << 8 * j;
				}
				q[i / 2 * 2][i % 2 * 2 + lower] = high;
				q[i / 2 * 2 + 1][i % 2 * 2 + lower] = low;
			}
		} else {
			UNROLL
			for (uint32_t i = 0; i < WIDTH / 8; i++)
				q[i / 2][i % 2 * 2 + lower] = f16_pair(v[2 * i], v[2 * i + 1]);
		}
	}

	/* The scale of key or value `index`, and of the next, among the lane's. */
	static DEVICE float2 scales_of(const uint8_t *stage, uint32_t index)
	{
		return BYTES ? at<float2>(stage + SCALES + (index + member() * 2) * 4) : float2{ 1, 1 };
	}

	DEVICE void score(float (&scores)[4][4], const uint8_t *stage) const
	{
		int32_t high[4][4] = {}, low[4][4] = {};

		UNROLL
		for (uint32_t i = 0; i < ROW / 64 * 4; i++) {
			const uint32_t j = i % 4, part = i / 4;
			uint32_t k[4];
			load_matrices(k, stage + (j * 8 + lane() % 8) * PITCH + part * 64 + lane() / 8 * 16);
			UNROLL
			for (uint32_t h = 0; h < 2; h++) {
				if constexpr (BYTES) {
					mma_s8(high[j], q[4 * part + 2 * h], k[2 * h], k[2 * h + 1]);
					mma_s8(low[j], q[4 * part + 2 * h + 1], k[2 * h], k[2 * h + 1]);
				} else {
					mma_f16(scores[j], q[2 * part + h], k[2 * h], k[2 * h + 1]);
				}
			}
		}
		UNROLL
		for (uint32_t i = 0; i < 16; i++) {
			float &s = scores[i / 4][i % 4];
			if constexpr (BYTES) {
				const float2 scales = scales_of(stage, i / 4 * 8);
				s = (float)(high[i / 4][i % 4] * 128 + low[i / 4][i % 4]) *
				    (i % 2 ? scales.y : scales.x);
			}
			s *= q_scale[i % 4 / 2];
		}
	}

	/* Turns scores into weights.  Keys that a query does not see leave its sums exactly as they were. */
	DEVICE void weigh(float (&scores)[4][4])
	{
		float shrink[2];

		UNROLL
		for (uint32_t lower = 0; lower < 2; lower++) {
			float largest = top[lower];
			UNROLL
			for (uint32_t i = 0; i < 8; i++)
				largest = fmaxf(largest, scores[i / 2][lower * 2 + i % 2]);
			largest = warp_max<4>(largest);
			shrink[lower] = largest == top[lower] ? 1 : weight_under(top[lower], largest);
			top[lower] = largest;
			total[lower] *= shrink[lower];
			UNROLL
			for (uint32_t i = 0; i < 8; i++) {
				float &s = scores[i / 2][lower * 2 + i % 2];
				total[lower] += s = weight_under(s, largest);
			}
		}
		if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
			UNROLL
			for (uint32_t i = 0; i < WIDTH / 2; i++)
				sum[i / 4][i % 4] *= shrink[i % 4 / 2];
		}
	}

	DEVICE void add_values(const float (&weights)[4][4], const uint8_t *stage)
	{
		UNROLL
		for (uint32_t half = 0; half < 2; half++) {
			uint32_t p[4], v[4];
			UNROLL
			for (uint32_t i = 0; i < 4; i++) {
				const float2 scales = scales_of(stage, STEP_KEYS + half * 16 + i / 2 * 8);
				const float (&w)[4] = weights[half * 2 + i / 2];
				p[i] = f16_pair(w[i % 2 * 2] * scales.x, w[i % 2 * 2 + 1] * scales.y);
			}
			UNROLL
			for (uint32_t i = 0; i < ROW / 16; i++) {
				if (i % 2 == 0)
					load_matrices_transposed(v,
					                         stage + (STEP_KEYS + half * 16 + lane() % 16) * PITCH +
					                                 (i + lane() / 16) * 16);
				const uint32_t first = v[i % 2 * 2], second = v[i % 2 * 2 + 1];
				if constexpr (BYTES) {
					mma_f16(sum[2 * i], p, first & VALUE_MASK, second & VALUE_MASK);
					mma_f16(sum[2 * i + 1], p, __byte_perm(first, 0, 0x2301) & VALUE_MASK,
					        __byte_perm(second, 0, 0x2301) & VALUE_MASK);
				} else {
					mma_f16(sum[i], p, first, second);
				}
			}
		}
	}

	DEVICE void store(const QueryBlock &block, uint32_t warp_index, uint32_t lower) const
	{
		const attention_args &a = block.a;
		const uint32_t query = own_query(block, warp_index, lower), row = block.get_row(query),
		               head = block.get_head(query);
		const float weight = warp_sum<4>(total[lower]);
		float factor = BYTES ? 0x1p24f / 127 : 1, *to = row_of(a.y, row) + head * a.width;

		if (query >= block.query_count)
			return;
		if (a.partials) {
			to = as_global(a.partials) +
			     (((size_t)(row - a.first_row) * a.heads + head) * a.splits + block.split) * PARTIAL_FLOATS;
			if (member() == 0)
				at<float2>(to + WIDEST_HEAD) = { top[lower], weight };
		} else {
			factor *= final_factor(a, head, top[lower], weight);
		}
		UNROLL
		for (uint32_t i = 0; i < WIDTH / 8; i++) {
			/* From bytes, the even elements of 16 are in one fragment and the odd ones in the next. */
			const uint32_t element = BYTES ? i / 2 * 16 + member() * 4 + i % 2 * 2 : i * 8 + member() * 2;
			const float first = BYTES ? sum[i / 2 * 2][lower * 2 + i % 2] : sum[i][lower * 2];
			const float second = BYTES ? sum[i / 2 * 2 + 1][lower * 2 + i % 2] : sum[i][lower * 2 + 1];
			if (element < a.width)
				at<float2>(to + element) = { first * factor, second * factor };
		}
	}

public:
	/* Loads the queries of warp `warp_index` of the block. */
	DEVICE Attend(const QueryBlock &block, uint32_t warp_index)
	    : own{ block.get_key_range(own_query(block, warp_index, 0)),
		   block.get_key_range(own_query(block, warp_index, 1)) }
	{
		if (const uint32_t query = block.first_query + warp_index * 16; query < block.query_count) {
			first_key = block.get_key_range(query).from;
			end_key = block.get_key_range(query + 15).to;
		}
		load_query(block, warp_index, 0);
		load_query(block, warp_index, 1);
	}

	/*
	 * Starts thread `thread_index`'s share of copying the step at key `first` to `stage`.  Keys from end_key on are
	 * zero-filled: a page may hold anything there, and a weight of 0 times NaN is NaN.
	 */
	static DEVICE void fetch_step(uint8_t *stage, const QueryBlock &block, uint32_t page, uint32_t first,
	                              uint32_t thread_index, uint32_t thread_count)
	{
		const attention_args &a = block.a;
		uint8_t *head = cache_head(a, block.span, page, block.kv_head);
		const uint32_t offset = thread_index % (ROW / 16) * 16, row_bytes = cache_row_bytes(a);
		const uint8_t *keys = cache_row(a, head, 0, first) + (offset < row_bytes ? offset : 0);
		const uint32_t own_key = thread_index / (ROW / 16), key_stride = thread_count / (ROW / 16);
		const auto copy_rows = [&](uint32_t source_pitch, bool is_whole) {
			const uint8_t *source = keys + own_key * source_pitch;
			UNROLL
			for (uint32_t key = 0; key < STEP_KEYS; key += key_stride) {
				const bool is_valid =
				        is_whole || (first + own_key + key < block.end_key && offset < row_bytes);
				UNROLL
				for (uint32_t values = 0; values < 2; values++)
					if (own_key + key < STEP_KEYS)
						copy_async<16>(
						        stage + (values * STEP_KEYS + own_key + key) * PITCH + offset,
						        source + (values * BOLT_PAGE_TOKENS + key) * source_pitch,
						        is_valid);
			}
		};

		/* In the common case all offsets are constants. */
		if (row_bytes == ROW && first + STEP_KEYS <= block.end_key)
			copy_rows(ROW, true);
		else
			copy_rows(row_bytes, false);
		for (uint32_t i = thread_index; BYTES && i < 2 * STEP_KEYS; i += thread_count)
			copy_async<4>(stage + SCALES + i * 4,
			              cache_scale(a, head, i / STEP_KEYS, first + i % STEP_KEYS),
			              first + i % STEP_KEYS < block.end_key);
	}

	DEVICE void attend_step(const uint8_t *stage, uint32_t first)
	{
		float scores[4][4] = {};

		if (first >= end_key || first + STEP_KEYS <= first_key)
			return;
		score(scores, stage);
		if (first < own[1].from || first + STEP_KEYS > own[0].to) {
			UNROLL
			for (uint32_t i = 0; i < 16; i++) {
				const uint32_t key = first + i / 4 * 8 + member() * 2 + i % 2;
				if (key < own[i % 4 / 2].from || key >= own[i % 4 / 2].to)
					scores[i / 4][i % 4] = -INFINITY;
			}
		}
		weigh(scores);
		add_values(scores, stage);
	}

	DEVICE void store_results(const QueryBlock &block, uint32_t warp_index) const
	{
		store(block, warp_index, 0);
		store(block, warp_index, 1);
	}
};

/* A block has one head of one row.  Its warps take the splits in turn, a lane for four elements. */
static DEVICE void merge_splits(const attention_args &a, const GridPosition &grid)
{
	const uint32_t row = a.first_row + grid.x, head = grid.y;
	const cuda_span span = as_global(a.spans)[as_global(a.span_of_row)[row]];
	const Sight sight(a, span, row);
	const uint32_t begin = sight.from / STEP_KEYS, count = min(howmany(sight.to, STEP_KEYS) - begin, a.splits);
	const auto partial = [&](uint32_t i) {
		return a.partials +
		       (((size_t)grid.x * a.heads + head) * a.splits + (begin + i) % a.splits) * PARTIAL_FLOATS;
	};
	float top = -INFINITY, total = 0, *sums = shared_at<float>(0);
	float4 sum = {};

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (span.role == BOLT_PROMPT)
		return;
	UNROLL_BY(4)
	for (uint32_t i = lane(); i < count; i += 32)
		top = fmaxf(top, partial(i)[WIDEST_HEAD]);
	top = warp_max(top);
	UNROLL_BY(8)
	for (uint32_t i = warp(); i < count; i += WARPS) {
		const float2 own = at<float2>(partial(i) + WIDEST_HEAD);
		const float4 v = lane() * 4 < a.width ? at<float4>(partial(i) + lane() * 4) : float4{};
		const float w = weight_under(own.x, top);
		total = fmaf(w, own.y, total);
		sum = add_scaled(sum, w, v);
	}
	at<float4>(sums + warp() * PARTIAL_FLOATS + lane() * 4) = sum;
	if (lane() == 0)
		sums[warp() * PARTIAL_FLOATS + WIDEST_HEAD] = total;
	sync_block();
	if (threadIdx.x >= a.width)
		return;
	float value = total = 0;
	for (uint32_t i = 0; i < WARPS; i++) {
		value += sums[i * PARTIAL_FLOATS + threadIdx.x];
		total += sums[i * PARTIAL_FLOATS + WIDEST_HEAD];
	}
	row_of(a.y, row)[head * a.width + threadIdx.x] = value * final_factor(a, head, top, total);
}
