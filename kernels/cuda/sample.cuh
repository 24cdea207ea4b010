/*
 * The bodies of the sampler's kernels.  The sampled token has the largest Gumbel score, weight / -log(u), among those
 * that pass the filters.  If a token fails top-p, so does every token with a smaller key, so the candidates form a
 * chain: the best-scoring token, the best-scoring one with a larger key, and so on.
 *
 *   1. summarize_sample_slices() finds the largest key and the best score of each vocabulary slice.
 *   2. sum_candidate_masses() sums each slice's weights above the first SAMPLE_CANDIDATE_COUNT links of the chain.
 *   3. select_sampled_token() accepts the first of these that passes top-p.  For top-k it sorts the k largest tokens.
 *
 * Step 3 scans the whole row only if all candidates fail, if a slice's second-best score may belong in the chain, or
 * if top_k exceeds MAX_SELECTED_TOKENS.
 */
#pragma once

#include "kernels/cuda/tokens.cuh"

static DEVICE bool has_logit_modifiers(const cuda_draw &draw)
{
	return draw.adjustment_count || draw.allowed;
}

static DEVICE bool is_greedy_draw(const cuda_draw &draw)
{
	return draw.temperature < BOLT_LEAST_TEMPERATURE || draw.top_p <= 0 || draw.top_k == 1;
}

static DEVICE bool uses_slice_winners(const cuda_draw &draw, uint32_t vocab_size)
{
	return !is_greedy_draw(draw) && draw.top_k >= vocab_size;
}

static DEVICE float *get_adjusted_row(const sample_args &a, uint32_t draw_index)
{
	return a.adjusted + (size_t)draw_index * a.adjusted_stride;
}

static DEVICE const float *get_sampled_logits(const sample_args &a, const cuda_draw &draw, uint32_t draw_index)
{
	return has_logit_modifiers(draw) ? get_adjusted_row(a, draw_index) : draw.logits;
}

static DEVICE TokenWeights get_draw_weights(const cuda_draw &draw, uint64_t max_key)
{
	return { get_key_value(max_key), LOG2_E / draw.temperature };
}

/* A smaller weight fails min-p, or top-p: all such tokens together weigh less than the fraction that it excludes. */
static DEVICE float get_min_weight(const cuda_draw &draw, uint32_t vocab_size)
{
	return fminf(fmaxf(fmaxf((1 - draw.top_p) / (float)vocab_size, (float)draw.min_p), 0x1p-100f), 1);
}

static DEVICE float compute_gumbel_score(float weight, uint64_t noise_key, uint32_t token)
{
	/* High scores have u near 1, so the float holds 1 - u. */
	const float complement = ((float)(~bolt_draw_bits(noise_key, token) >> 12) + 0.5f) * 0x1p-52f;

	return __fdividef(weight, -log1pf(-complement));
}

/* Writes the masked and adjusted logits of this block's slices to `adjusted`. */
static DEVICE void apply_logit_modifiers(const cuda_draw &draw, float *adjusted, uint32_t vocab_size,
                                         const GridPosition &grid)
{
	get_slice_range(draw.logits, vocab_size, grid.x).visit_tokens([&](float logit, uint32_t token) {
		adjusted[token] = !draw.allowed || draw.allowed[token / 8] >> token % 8 & 1 ? logit : -INFINITY;
	});
	sync_block();
	UNROLL_BY(1)
	for (uint32_t i = threadIdx.x; i < draw.adjustment_count; i += THREADS) {
		const bolt_adjustment change = draw.adjustments[i];
		if ((uint32_t)change.token / SLICE_RUN_TOKENS / WARPS % grid.x_count != grid.x)
			continue;
		const float logit = adjusted[change.token];
		adjusted[change.token] = (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.bias;
	}
	sync_block();
}

/* The best-scoring of this thread's tokens whose key exceeds floor_key. */
static DEVICE cuda_slice_winner find_thread_winner(const TokenRange &range, const cuda_draw &draw,
                                                   const TokenWeights &weights, uint64_t floor_key)
{
	const float min_weight = get_min_weight(draw, range.vocab_size);
	cuda_slice_winner winner = {};

	range.visit_tokens([&](float logit, uint32_t token) {
		const uint64_t key = rank_key(logit, token);
		const float weight = weights.compute_weight(logit);
		if (key > floor_key && weight >= min_weight) {
			const float score = compute_gumbel_score(weight, draw.key, token);
			winner = { score > winner.score ? key : winner.key, fmaxf(winner.score, score),
				   fmaxf(winner.second_score, fminf(winner.score, score)) };
		}
	});
	return winner;
}

static DEVICE cuda_slice_winner reduce_warp_winner(const cuda_slice_winner &winner)
{
	const uint64_t best = warp_largest_key(rank_key(winner.score, lane()));
	const bool is_best = index_of(best) == lane();
	const uint32_t second_bits =
	        __reduce_max_sync(ALL_LANES, __float_as_uint(is_best ? winner.second_score : winner.score));

	return { warp_largest_key(is_best ? winner.key : 0), get_key_value(best), __uint_as_float(second_bits) };
}

/* Grid: slice blocks by draws. */
static DEVICE void summarize_sample_slices(const sample_args &a, const GridPosition &grid)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	const cuda_draw draw = as_global(a.draws)[grid.y];
	cuda_sample_records &records = a.records[grid.y];
	TokenRange range = get_slice_range(draw.logits, a.vocab_size, grid.x);

	if (draw.logprobs)
		store_slice_record(records.raw_summaries, grid.x, summarize_slice(range, true));
	if (has_logit_modifiers(draw))
		apply_logit_modifiers(draw, get_adjusted_row(a, grid.y), a.vocab_size, grid);
	range.logits = get_sampled_logits(a, draw, grid.y);
	const cuda_slice_summary summary = summarize_slice(range, false);
	store_slice_record(records.summaries, grid.x, summary);
	if (uses_slice_winners(draw, a.vocab_size)) {
		const TokenWeights weights = get_draw_weights(draw, summary.max_key);
		store_slice_record(records.winners, grid.x,
		                   reduce_warp_winner(find_thread_winner(range, draw, weights, 0)));
	}
}

/* Makes a winner's scores relative to the row's maximum, and zeroes those whose token must weigh under min_weight. */
static DEVICE cuda_slice_winner rescale_slice_winner(const cuda_slice_winner &winner, uint64_t slice_max_key,
                                                     const TokenWeights &weights, float min_weight)
{
	const float scale = weights.compute_weight(get_key_value(slice_max_key));

	return { winner.key, weights.compute_weight(get_key_value(winner.key)) >= min_weight ? winner.score * scale : 0,
		 scale >= min_weight ? winner.second_score * scale : 0 };
}

/* Both members are 0 at the end of the chain. */
struct SampleCandidate {
	uint64_t key;
	float score;
};

/* The best-scoring of the threads' winners whose key exceeds floor_key. */
static DEVICE SampleCandidate find_next_candidate(const cuda_slice_winner &winner, uint64_t floor_key)
{
	uint64_t *keys = get_token_memory().keys;
	const bool is_eligible = winner.score > 0 && winner.key > floor_key;

	sync_block();
	keys[threadIdx.x] = is_eligible ? winner.key : 0;
	const uint64_t best = reduce_block_max(rank_key(is_eligible ? winner.score : 0, threadIdx.x));
	return { keys[index_of(best)], get_key_value(best) };
}

/* Grid: slice blocks by draws. */
static DEVICE void sum_candidate_masses(const sample_args &a, const GridPosition &grid)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	cuda_sample_records &records = a.records[grid.y];
	const uint64_t slice_max_key = load_slice_record(records.summaries, a.vocab_size).max_key;
	cuda_slice_winner winner = load_slice_record(records.winners, a.vocab_size);
	const cuda_draw draw = as_global(a.draws)[grid.y];

	if (!uses_slice_winners(draw, a.vocab_size) || draw.top_p >= 1)
		return;
	const TokenWeights weights = get_draw_weights(draw, reduce_block_max(slice_max_key));
	winner = rescale_slice_winner(winner, slice_max_key, weights, get_min_weight(draw, a.vocab_size));

	/* floor_keys[0] stays 0, for the total.  The sums past the end of the chain are never read. */
	uint64_t floor_keys[1 + SAMPLE_CANDIDATE_COUNT] = {};
	float masses[1 + SAMPLE_CANDIDATE_COUNT] = {};
	UNROLL
	for (uint32_t i = 0; i < SAMPLE_CANDIDATE_COUNT; i++)
		floor_keys[i + 1] = find_next_candidate(winner, floor_keys[i]).key;
	get_slice_range(get_sampled_logits(a, draw, grid.y), a.vocab_size, grid.x)
	        .visit_tokens([&](float logit, uint32_t token) {
		        const uint64_t key = rank_key(logit, token);
		        const float weight = weights.compute_weight(logit);
		        UNROLL
		        for (uint32_t i = 0; i <= SAMPLE_CANDIDATE_COUNT; i++)
			        masses[i] += key > floor_keys[i] ? weight : 0;
	        });
	UNROLL
	for (uint32_t i = 0; i <= SAMPLE_CANDIDATE_COUNT; i++)
		store_slice_record(records.masses[i], grid.x, warp_sum(masses[i]));
}

/* Returns a key that exactly `count` tokens exceed, by a radix selection of 11 bits a pass.  count < vocab_size. */
static DEVICE uint64_t find_top_k_floor(const TokenRange &row, uint32_t count)
{
	uint32_t *bins = get_token_memory().bins;
	uint64_t prefix = 0;

	UNROLL_BY(1)
	for (uint32_t prefix_bits = 0; count; prefix_bits += 11) {
		const uint32_t shift = prefix_bits < 53 ? 53 - prefix_bits : 0;
		const uint64_t prefix_mask = ~(~(uint64_t)0 >> prefix_bits);
		sync_block();
		for (uint32_t i = threadIdx.x; i < RADIX_BIN_COUNT; i += THREADS)
			bins[i] = 0;
		sync_block();
		row.visit_tokens([&](float logit, uint32_t token) {
			if (const uint64_t key = rank_key(logit, token); (key & prefix_mask) == prefix)
				atomicAdd(&bins[(key >> shift) % RADIX_BIN_COUNT], 1u);
		});
		sync_block();
		uint32_t bin = RADIX_BIN_COUNT - 32, group_count;
		for (; (group_count = as_uniform(warp_sum(bins[bin + lane()]))) < count; bin -= 32)
			count -= group_count;
		for (bin += 31; bins[bin] < count; bin--)
			count -= bins[bin];
		prefix |= (uint64_t)bin << shift;
		count = bins[bin] == count ? 0 : count;
	}
	return prefix ? prefix - 1 : 0;
}

/* What the block knows of one draw, after the modifiers. */
struct SampleRow {
	TokenRange range; /* the whole row, divided among the block's threads */
	TokenWeights weights;
	uint64_t max_key;
};

static DEVICE float sum_mass_above(const SampleRow &row, uint64_t floor_key)
{
	float mass = 0;

	row.range.visit_tokens([&](float logit, uint32_t token) {
		mass += rank_key(logit, token) > floor_key ? row.weights.compute_weight(logit) : 0;
	});
	return reduce_block_sum(mass);
}

/*
 * Follows the chain above floor_key with passes over the whole row, and returns the accepted key.  total_mass is the
 * weight of the tokens that pass top-k; if it is 0, these are the tokens above floor_key.
 */
static DEVICE uint64_t sample_by_scanning(const cuda_draw &draw, const SampleRow &row, uint64_t floor_key,
                                          float total_mass)
{
	if (draw.top_p < 1 && total_mass == 0)
		total_mass = sum_mass_above(row, floor_key);
	UNROLL_BY(1)
	for (;;) {
		floor_key = find_next_candidate(find_thread_winner(row.range, draw, row.weights, floor_key), 0).key;
		if (!floor_key || floor_key == row.max_key || draw.top_p >= 1 ||
		    sum_mass_above(row, floor_key) < draw.top_p * total_mass)
			return floor_key;
	}
}

/* Samples among the first `count` of sorted_keys, and returns the accepted key. */
static DEVICE uint64_t sample_sorted_tokens(const cuda_draw &draw, const SampleRow &row, uint32_t count)
{
	const uint64_t *keys = get_token_memory().sorted_keys;
	cuda_slice_winner winner = {};

	if (threadIdx.x < count) {
		float total_mass = 0, mass_above = 0;
		UNROLL_BY(4)
		for (uint32_t i = 0; i < count; i++) {
			mass_above = i == threadIdx.x ? total_mass : mass_above;
			total_mass += row.weights.compute_weight(get_key_value(keys[i]));
		}
		winner.key = keys[threadIdx.x];
		const float weight = row.weights.compute_weight(get_key_value(winner.key));
		if (weight >= get_min_weight(draw, row.range.vocab_size) &&
		    (draw.top_p >= 1 || mass_above < draw.top_p * total_mass))
			winner.score = compute_gumbel_score(weight, draw.key, index_of(winner.key));
	}
	return find_next_candidate(winner, 0).key;
}

/* This thread's records of steps 1 and 2. */
struct SampleSlice {
	cuda_slice_summary summary;
	cuda_slice_winner winner;
	float masses[1 + SAMPLE_CANDIDATE_COUNT];
};

/* Returns the accepted key, or 0 with the last rejected key in floor_key. */
static DEVICE uint64_t sample_slice_winners(const cuda_draw &draw, const SampleRow &row, SampleSlice slice,
                                            float total_mass, uint64_t &floor_key)
{
	const cuda_slice_winner winner = rescale_slice_winner(slice.winner, slice.summary.max_key, row.weights,
	                                                      get_min_weight(draw, row.range.vocab_size));

	UNROLL_BY(1)
	for (uint32_t i = 0; i < SAMPLE_CANDIDATE_COUNT; i++) {
		const SampleCandidate candidate = find_next_candidate(winner, floor_key);
		if (sync_block_or(winner.second_score >= candidate.score))
			break;
		if (draw.top_p >= 1 || candidate.key == row.max_key ||
		    reduce_block_sum(slice.masses[1]) < draw.top_p * total_mass)
			return candidate.key;
		floor_key = candidate.key;
		UNROLL
		for (uint32_t j = 1; j < SAMPLE_CANDIDATE_COUNT; j++)
			slice.masses[j] = slice.masses[j + 1];
	}
	return 0;
}

/* Returns the sampled token's key, or 0 if the largest logit is not finite. */
static DEVICE uint64_t sample_token_key(const cuda_draw &draw, const float *logits, uint32_t vocab_size,
                                        const SampleSlice &slice)
{
	const uint64_t max_key = reduce_block_max(slice.summary.max_key);
	uint64_t floor_key = 0;
	float total_mass = 0;

	if (!isfinite(get_key_value(max_key)))
		return 0;
	if (is_greedy_draw(draw))
		return max_key;

	const SampleRow row = { { logits, vocab_size, threadIdx.x * 4, THREADS * 4 },
		                get_draw_weights(draw, max_key),
		                max_key };
	if (uses_slice_winners(draw, vocab_size)) {
		total_mass = draw.top_p < 1 ? reduce_block_sum(slice.masses[0]) : 0;
		if (const uint64_t key = sample_slice_winners(draw, row, slice, total_mass, floor_key))
			return key;
	} else if (draw.top_k <= MAX_SELECTED_TOKENS) {
		return sample_sorted_tokens(draw, row,
		                            select_top_tokens(logits, vocab_size, slice.summary, draw.top_k));
	} else {
		floor_key = find_top_k_floor(row.range, draw.top_k);
	}
	return sample_by_scanning(draw, row, floor_key, total_mass);
}

/* Writes drawn.alternatives, and returns the log-probability of `token`, both before the modifiers. */
static DEVICE float report_top_logprobs(const cuda_draw &draw, const cuda_sample_records &records, uint32_t vocab_size,
                                        uint32_t token, cuda_drawn &drawn)
{
	const float logit = draw.logits[token];
	const cuda_slice_summary summary = load_slice_record(records.raw_summaries, vocab_size);
	const float max_logit = get_key_value(reduce_block_max(summary.max_key));
	const float log_sum_exp = max_logit + compute_log_mass(summary, max_logit);

	if (draw.alternative_count &&
	    threadIdx.x < select_top_tokens(draw.logits, vocab_size, summary, draw.alternative_count)) {
		const uint64_t key = get_token_memory().sorted_keys[threadIdx.x];
		drawn.alternatives[threadIdx.x] = { (int32_t)index_of(key), get_key_value(key) - log_sum_exp };
	}
	return logit - log_sum_exp;
}

/* Grid: draws.  Records that a draw does not use are loaded all the same, so that no load depends on its settings. */
static DEVICE void select_sampled_token(const sample_args &a, const GridPosition &grid)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	const cuda_sample_records &records = a.records[grid.x];
	const uint32_t vocab_size = a.vocab_size;
	const cuda_draw draw = as_global(a.draws)[grid.x];
	SampleSlice slice = { load_slice_record(records.summaries, vocab_size),
		              load_slice_record(records.winners, vocab_size) };
	UNROLL
	for (uint32_t i = 0; i <= SAMPLE_CANDIDATE_COUNT; i++)
		slice.masses[i] = load_slice_record(records.masses[i], vocab_size);

	const uint32_t token = index_of(sample_token_key(draw, get_sampled_logits(a, draw, grid.x), vocab_size, slice));
	bolt_choice choice = { token < vocab_size ? (int32_t)token : -1, 0 };
	if (draw.logprobs && choice.token >= 0)
		choice.logprob = report_top_logprobs(draw, records, vocab_size, token, a.drawn[grid.x]);
	if (threadIdx.x == 0)
		a.drawn[grid.x].choice = choice;
}
