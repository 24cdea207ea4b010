/* The bodies of the drafter's kernels.  Each issues its independent global loads before it uses any of them. */
#pragma once

#include "kernels/cuda/inputs.cuh"
#include "kernels/cuda/tokens.cuh"

static_assert(+WARPS == +BOLT_RANKS);

static DEVICE float4 load_vector_if(const float *address, bool is_valid)
{
	return is_valid ? at<float4>(address) : float4{};
}

static DEVICE float add_dot_product(float sum, float4 p, float4 q)
{
	return fmaf(p.w, q.w, fmaf(p.z, q.z, fmaf(p.y, q.y, fmaf(p.x, q.x, sum))));
}

static DEVICE float4 add_vectors(float4 p, float4 q)
{
	return { p.x + q.x, p.y + q.y, p.z + q.z, p.w + q.w };
}

static DEVICE float4 multiply_vectors(float4 p, float4 q)
{
	return { p.x * q.x, p.y * q.y, p.z * q.z, p.w * q.w };
}

static DEVICE float4 broadcast_to_vector(float value)
{
	return { value, value, value, value };
}

/* The first of this thread's four columns, in a grid whose y indexes groups of BLOCK_COLUMNS columns. */
static DEVICE uint32_t get_thread_column(const GridPosition &grid)
{
	return grid.y * BLOCK_COLUMNS + threadIdx.x * 4;
}

/* The RMS norm factors of two rows, by a whole block. */
static DEVICE float2 compute_norm_factors(const float *first_row, const float *second_row, uint32_t width,
                                          float epsilon)
{
	constexpr uint32_t BATCH_VECTORS = 4;
	float2 squares = {};

	UNROLL_BY(1)
	for (uint32_t start = threadIdx.x * 4; start < width; start += BATCH_VECTORS * BLOCK_COLUMNS) {
		float4 first[BATCH_VECTORS], second[BATCH_VECTORS];
		UNROLL
		for (uint32_t i = 0; i < BATCH_VECTORS; i++) {
			const uint32_t column = start + i * BLOCK_COLUMNS;
			first[i] = load_vector_if(first_row + column, column < width);
			second[i] = load_vector_if(second_row + column, column < width);
		}
		UNROLL
		for (uint32_t i = 0; i < BATCH_VECTORS; i++)
			squares = { add_dot_product(squares.x, first[i], first[i]),
				    add_dot_product(squares.y, second[i], second[i]) };
	}
	squares = exchange_warp_values(float2{ warp_sum(squares.x), warp_sum(squares.y) });
	return { inverse_rms(warp_sum<WARPS>(squares.x), width, epsilon),
		 inverse_rms(warp_sum<WARPS>(squares.y), width, epsilon) };
}

/* Grid: rows by column groups.  The previous row is loaded even across a span boundary, and then ignored. */
static DEVICE void blend_rows(const blend_args &a, const GridPosition &grid)
{
	const cuda_input &input = a.input;
	const uint32_t row = grid.x, previous_row = row - (row > 0);
	const bool is_active = get_thread_column(grid) < input.width;
	const uint32_t column = is_active ? get_thread_column(grid) : 0;
	const uint32_t span_index = as_global(a.span_of_row)[row],
	               previous_span_index = as_global(a.span_of_row)[previous_row];
	const float4 base = at<float4>(row_of(a.base, 0) + column);
	const float4 previous_base = at<float4>(row_of(a.base, 1) + column);
	const float4 gain = input.gain ? at<float4>(input.gain + column) : broadcast_to_vector(1);

	let_next_kernel_start();
	wait_for_previous_kernel();
	const float *x_row = row_of(input.x, row), *previous_x_row = row_of(input.x, previous_row);
	float *y = row_of(a.y, row) + column;
	const float4 x = at<float4>(x_row + column), previous_x = at<float4>(previous_x_row + column);
	const float4 residual = load_vector_if(y, a.add && is_active);
	const float mix = row_of(a.mix, row)[column / BOLT_BLEND_GROUP];
	const float previous_mix = row_of(a.mix, row)[(input.width + column) / BOLT_BLEND_GROUP];
	const float2 factors =
	        input.gain ? compute_norm_factors(x_row, previous_x_row, input.width, input.epsilon) : float2{ 1, 1 };

	float4 sum = add_scaled({}, factors.x, multiply_vectors(add_vectors(base, broadcast_to_vector(mix)), x));
	if (row > 0 && span_index == previous_span_index)
		sum = add_scaled(
		        sum, factors.y,
		        multiply_vectors(add_vectors(previous_base, broadcast_to_vector(previous_mix)), previous_x));
	if (is_active)
		at<float4>(y) = add_vectors(multiply_vectors(sum, gain), residual);
}

/* Grid: rows by column groups. */
static DEVICE void copy_trail_rows(const trail_args &a, const GridPosition &grid)
{
	const cuda_span span = as_global(a.spans)[as_global(a.span_of_row)[grid.x]];
	const uint32_t index = grid.x - span.first, position = a.recall ? span.position - 1 : span.position + index;
	const uint32_t column = get_thread_column(grid);
	float *cached = reinterpret_cast<float *>(span.state + a.state) + position % BOLT_TRAIL_ROWS * a.width;
	float *x = row_of(a.x, grid.x);

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (column < a.width && (a.recall || index + BOLT_TRAIL_ROWS >= span.rows))
		at<float4>((a.recall ? x : cached) + column) = at<float4>((a.recall ? cached : x) + column);
}

/* Grid: slice blocks by slots. */
static DEVICE void summarize_draft_logits(const lattice_args &a, const GridPosition &grid)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	store_slice_record(a.summaries + grid.y * MAX_SLICES, grid.x,
	                   summarize_slice(get_slice_range(row_of(a.from[0], grid.y), a.vocab, grid.x), true));
}

static DEVICE void initialize_node_hidden(const lattice_args &a, uint32_t slot_index, uint32_t rank)
{
	const uint32_t slot = slot_index % BOLT_SLOTS;
	const float *hidden = row_of(a.from[1], slot_index / BOLT_SLOTS * BOLT_BLOCK_ROWS + slot + 1);
	const float *slot_embedding = a.vectors[2] + slot * a.width, *rank_embedding = a.vectors[3] + rank * a.width;
	float *output = row_of(a.to[1], slot_index * BOLT_RANKS + rank);

	UNROLL_BY(1)
	for (uint32_t column = threadIdx.x * 4; column < a.width; column += BLOCK_COLUMNS)
		at<float4>(output + column) =
		        add_vectors(add_vectors(at<float4>(hidden + column), at<float4>(slot_embedding + column)),
		                    at<float4>(rank_embedding + column));
}

/* Grid: slots by BOLT_RANKS + 1.  The last y selects the candidates; each other one writes a node's hidden row. */
static DEVICE void select_draft_candidates(const lattice_args &a, const GridPosition &grid)
{
	float gain[BOLT_FEATURES], bias[BOLT_FEATURES];

	UNROLL
	for (uint32_t i = 0; i < BOLT_FEATURES; i++) {
		gain[i] = a.vectors[0][i];
		bias[i] = a.vectors[1][i];
	}
	let_next_kernel_start();
	wait_for_previous_kernel();
	if (grid.y < BOLT_RANKS) {
		initialize_node_hidden(a, grid.x, grid.y);
		return;
	}

	const cuda_slice_summary summary = load_slice_record(a.summaries + grid.x * MAX_SLICES, a.vocab);
	select_top_tokens(row_of(a.from[0], grid.x), a.vocab, summary, BOLT_RANKS);
	const uint64_t *keys = get_token_memory().sorted_keys;
	const float max_logit = get_key_value(keys[0]), max_logprob = -compute_log_mass(summary, max_logit);
	if (const uint32_t rank = threadIdx.x, node = grid.x * BOLT_RANKS + rank; rank < BOLT_RANKS) {
		a.ids[node] = (int32_t)min(index_of(keys[rank]), a.vocab - 1);
		bolt_node_features(row_of(a.to[0], node), get_key_value(keys[rank]) - max_logit + max_logprob,
		                   max_logprob, rank, gain, bias);
	}
}

/* Sums each of `values` over 2 * COUNT lanes, DISTANCE apart.  The i-th of these lanes returns the sum of values[i]. */
template <uint32_t COUNT, uint32_t DISTANCE = 1> static DEVICE float reduce_scatter(const float (&values)[2 * COUNT])
{
	const bool is_upper = lane() & COUNT * DISTANCE;
	float sums[COUNT];

	UNROLL
	for (uint32_t i = 0; i < COUNT; i++)
		sums[i] = (is_upper ? values[COUNT + i] : values[i]) +
		          __shfl_xor_sync(ALL_LANES, is_upper ? values[i] : values[COUNT + i], COUNT * DISTANCE);
	if constexpr (COUNT == 1)
		return sums[0];
	else
		return reduce_scatter<COUNT / 2, DISTANCE>(sums);
}

/* Node attention divides the keys into WARPS groups.  A score's lane is 8 * query + its key's index in the group. */
constexpr uint32_t NODE_GROUP_KEYS = (uint32_t)BOLT_NODES / WARPS;

struct NodeAttentionMemory {
	float scores[WARPS][32];
	float weights[WARPS][33]; /* padded so that the groups use different banks */
};

static_assert(sizeof(NodeAttentionMemory) <= NODE_ATTENTION_SHARED_BYTES && NODE_BLOCK_QUERIES * 8 == 32);

/* By one warp: the dot products of the block's queries with one group of keys. */
static DEVICE float compute_node_score(const float *queries, const float *keys, size_t stride, uint32_t head_dim)
{
	float sums[32] = {};

	UNROLL_BY(1)
	for (uint32_t column = lane() * 4; column < head_dim; column += 128) {
		float4 q[NODE_BLOCK_QUERIES], k[NODE_GROUP_KEYS];
		UNROLL
		for (uint32_t i = 0; i < NODE_BLOCK_QUERIES; i++)
			q[i] = at<float4>(queries + i * stride + column);
		UNROLL
		for (uint32_t j = 0; j < NODE_GROUP_KEYS; j++)
			k[j] = at<float4>(keys + j * stride + column);
		UNROLL
		for (uint32_t i = 0; i < NODE_BLOCK_QUERIES; i++) {
			UNROLL
			for (uint32_t j = 0; j < NODE_GROUP_KEYS; j++)
				sums[i * 8 + j] = add_dot_product(sums[i * 8 + j], q[i], k[j]);
		}
	}
	return reduce_scatter<16>(sums);
}

/* Writes the softmax of each query's scores to memory.weights. */
static DEVICE void normalize_node_scores(NodeAttentionMemory &memory, float score)
{
	float max_score = score, total = 0;

	memory.scores[warp()][lane()] = score;
	sync_block();
	UNROLL
	for (uint32_t group = 0; group < WARPS; group++)
		max_score = fmaxf(max_score, memory.scores[group][lane()]);
	const TokenWeights weights = { warp_max<8>(max_score) };
	UNROLL
	for (uint32_t group = 0; group < WARPS; group++)
		total += weights.compute_weight(memory.scores[group][lane()]);
	memory.weights[warp()][lane()] = __fdividef(weights.compute_weight(score), warp_sum<8>(total));
	sync_block();
}

static DEVICE void load_node_values(float4 (&values)[NODE_GROUP_KEYS], const float *address, size_t stride,
                                    bool is_valid)
{
	UNROLL
	for (uint32_t j = 0; j < NODE_GROUP_KEYS; j++)
		values[j] = load_vector_if(address + j * stride, is_valid);
}

/*
 * Grid: groups of NODE_BLOCK_QUERIES nodes by heads.  For the scores, a warp has a key group.  For the output, a warp
 * has 16 columns, and each quad a key group.
 */
static DEVICE void attend_nodes(const lattice_args &a, const GridPosition &grid)
{
	NodeAttentionMemory &memory = *shared_at<NodeAttentionMemory>(0);
	const uint32_t first_query = grid.x * NODE_BLOCK_QUERIES, first_node = first_query - first_query % BOLT_NODES;
	const uint32_t head_dim = a.width / a.heads, head_offset = grid.y * head_dim;
	const uint32_t bias_row = grid.y * BOLT_NODES + first_query - first_node + lane() / 8;
	const size_t stride = a.from[0].stride;
	const float *qkv = row_of(a.from[0], first_node) + head_offset;
	const float *value_rows = qkv + quad() * NODE_GROUP_KEYS * stride + 2 * a.width + member() * 4;
	const bool has_key = lane() % 8 < NODE_GROUP_KEYS;
	const float bias = has_key ? a.vectors[0][bias_row * BOLT_NODES + warp() * NODE_GROUP_KEYS + lane() % 8] : 0;
	uint32_t column = warp() * 16;
	float4 values[NODE_GROUP_KEYS];

	let_next_kernel_start();
	wait_for_previous_kernel();
	load_node_values(values, value_rows + column, stride, column < head_dim);
	const float score = compute_node_score(qkv + (first_query - first_node) * stride,
	                                       qkv + warp() * NODE_GROUP_KEYS * stride + a.width, stride, head_dim);
	normalize_node_scores(memory, has_key ? score * rsqrtf((float)head_dim) + bias : -INFINITY);
	UNROLL_BY(1)
	for (uint32_t first = 0; first < head_dim; first += WARPS * 16) {
		float first_halves[2 * NODE_BLOCK_QUERIES], second_halves[2 * NODE_BLOCK_QUERIES];
		UNROLL
		for (uint32_t i = 0; i < NODE_BLOCK_QUERIES; i++) {
			float4 sum = {};
			UNROLL
			for (uint32_t j = 0; j < NODE_GROUP_KEYS; j++)
				sum = add_scaled(sum, memory.weights[quad()][i * 8 + j], values[j]);
			first_halves[2 * i] = sum.x, second_halves[2 * i] = sum.y;
			first_halves[2 * i + 1] = sum.z, second_halves[2 * i + 1] = sum.w;
		}
		float *output = row_of(a.to[0], first_query + quad() / 2) + head_offset + column;
		const float2 sums = { reduce_scatter<4, 4>(first_halves), reduce_scatter<4, 4>(second_halves) };
		if (column < head_dim)
			at<float2>(output + member() * 4 + quad() % 2 * 2) = sums;
		column += WARPS * 16;
		load_node_values(values, value_rows + column, stride, column < head_dim);
	}
}

/* Grid: nodes by column groups. */
static DEVICE void concat_anchor_features(const lattice_args &a, const GridPosition &grid)
{
	const bool is_active = get_thread_column(grid) < a.width;
	const uint32_t column = is_active ? get_thread_column(grid) : 0, width = a.width;
	const float *node_row = row_of(a.from[0], grid.x);
	const float *anchor_row = row_of(a.from[1], grid.x / BOLT_NODES * BOLT_BLOCK_ROWS);
	const float4 node_gain = at<float4>(a.vectors[0] + column), anchor_gain = at<float4>(a.vectors[1] + column);
	float *output = row_of(a.to[0], grid.x) + column;

	let_next_kernel_start();
	wait_for_previous_kernel();
	float4 node = at<float4>(node_row + column), anchor = at<float4>(anchor_row + column);
	const float2 factors = compute_norm_factors(node_row, anchor_row, width, a.epsilon);
	if (!is_active)
		return;
	node = multiply_vectors(multiply_vectors(node, broadcast_to_vector(factors.x)), node_gain);
	anchor = multiply_vectors(multiply_vectors(anchor, broadcast_to_vector(factors.y)), anchor_gain);
	at<float4>(output) = node;
	at<float4>(output + width) = anchor;
	at<float4>(output + 2 * width) = multiply_vectors(node, anchor);
}

/* By one warp. */
static DEVICE bolt_edge compute_edge_products(const float *out_factor, const float *in_factor, uint32_t width)
{
	constexpr uint32_t BATCH_VECTORS = 8;
	bolt_edge edge = {};

	UNROLL_BY(1)
	for (uint32_t start = lane() * 4; start < width; start += BATCH_VECTORS * 128) {
		float4 p[BATCH_VECTORS], q[BATCH_VECTORS];
		UNROLL
		for (uint32_t i = 0; i < BATCH_VECTORS; i++) {
			p[i] = load_vector_if(out_factor + start + i * 128, start + i * 128 < width);
			q[i] = load_vector_if(in_factor + start + i * 128, start + i * 128 < width);
		}
		UNROLL
		for (uint32_t i = 0; i < BATCH_VECTORS; i++)
			edge = { add_dot_product(edge.across, p[i], q[i]), add_dot_product(edge.leaving, p[i], p[i]),
				 add_dot_product(edge.entering, q[i], q[i]) };
	}
	return { warp_sum(edge.across), warp_sum(edge.leaving), warp_sum(edge.entering) };
}

/* Grid: nodes.  Each warp scores the edge from one rank of the previous slot; in slot 0, all score the first edge. */
static DEVICE void score_lattice_edges(const lattice_args &a, const GridPosition &grid)
{
	const uint32_t node = grid.x, span_index = node / BOLT_NODES, slot = node % BOLT_NODES / BOLT_RANKS;
	const uint32_t source = node - node % BOLT_RANKS + warp();
	const cuda_span span = as_global(a.spans)[span_index];
	const float *out_factor =
	        slot ? row_of(a.from[2], source - BOLT_RANKS) : row_of(a.from[0], span_index * BOLT_BLOCK_ROWS);

	let_next_kernel_start();
	wait_for_previous_kernel();
	const int32_t token = a.ids[node];
	const bolt_edge edge = compute_edge_products(out_factor, row_of(a.from[1], node), a.width);
	if (lane() == 0)
		a.edge_scores[source * BOLT_RANKS + node % BOLT_RANKS] =
		        bolt_edge_score(edge, a.epsilon, (float)a.scale) +
		        bolt_walk_noise((float)span.temperature, span.seed, span.position + slot + 1, token);
}

/* Grid: spans.  One thread for each slot and previous rank finds the best successor; then each slot follows them. */
static DEVICE void select_lattice_path(const lattice_args &a, const GridPosition &grid)
{
	uint32_t *successors = shared_at<uint32_t>(0);
	int32_t *tokens = shared_at<int32_t>(BOLT_NODES * sizeof(uint32_t));

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (const uint32_t node = grid.x * BOLT_NODES + threadIdx.x; threadIdx.x < BOLT_NODES) {
		const int32_t token = a.ids[node];
		float max_score = -INFINITY;
		uint32_t best_rank = 0;
		UNROLL
		for (uint32_t rank = 0; rank < BOLT_RANKS; rank++) {
			const float score = a.edge_scores[node * BOLT_RANKS + rank];
			best_rank = score > max_score ? rank : best_rank;
			max_score = fmaxf(max_score, score);
		}
		successors[threadIdx.x] = best_rank;
		tokens[threadIdx.x] = token;
	}
	sync_block();
	if (threadIdx.x < BOLT_SLOTS) {
		uint32_t rank = 0;
		UNROLL_BY(1)
		for (uint32_t slot = 0; slot <= threadIdx.x; slot++)
			rank = successors[slot * BOLT_RANKS + rank];
		reinterpret_cast<int32_t *>(a.to[0].data)[grid.x * BOLT_SLOTS + threadIdx.x] =
		        tokens[threadIdx.x * BOLT_RANKS + rank];
	}
}
