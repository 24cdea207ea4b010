/*
 * Reductions over a row of logits, shared by the sampler and the drafter.  Tokens are ordered by their token key.
 *
 * One launch summarizes each vocabulary slice with one warp.  In a later launch, each thread of a block holds the
 * record of one slice.  Runs of SLICE_RUN_TOKENS tokens go to the slices in rotation, because the likely tokens of a
 * trained model have neighboring ids.  The partition depends only on the vocabulary size.
 */
#pragma once

#include "kernels/cuda/warp.cuh"

/* The largest `count` of select_top_tokens(). */
constexpr uint32_t MAX_SELECTED_TOKENS = THREADS / 2;

/* Starts at offset 0 of shared memory. */
struct TokenSharedMemory {
	uint64_t warp_results[WARPS];
	uint64_t keys[THREADS], sorted_keys[THREADS];
	uint32_t key_count;
	uint32_t bins[RADIX_BIN_COUNT];
};

static_assert(sizeof(TokenSharedMemory) <= TOKEN_SHARED_BYTES);

static DEVICE TokenSharedMemory &get_token_memory()
{
	return *shared_at<TokenSharedMemory>(0);
}

/* Returns the value of warp lane() % WARPS.  `warp_value` is uniform in each warp. */
template <class T> static DEVICE T exchange_warp_values(T warp_value)
{
	static_assert(sizeof(T) <= sizeof(uint64_t));
	T *values = shared_at<T>(0);

	sync_block();
	if (lane() == 0)
		values[warp()] = warp_value;
	sync_block();
	return values[lane() % WARPS];
}

static DEVICE float reduce_block_sum(float value)
{
	return as_uniform(warp_sum<WARPS>(exchange_warp_values(warp_sum(value))));
}

static DEVICE uint64_t reduce_block_max(uint64_t key)
{
	return warp_largest_key(exchange_warp_values(warp_largest_key(key)));
}

/* rank_key(), with every NaN above infinity. */
static DEVICE uint64_t make_token_key(float logit, uint32_t token)
{
	return rank_key(logit, token) | (isnan(logit) ? 0xffffffff00000000 : 0);
}

/* The value that a key was made from; NaN for key 0. */
static DEVICE float get_key_value(uint64_t key)
{
	const auto bits = (uint32_t)(key >> 32);

	return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

/* Unnormalized probabilities, with weight 1 at max_logit. */
struct TokenWeights {
	float max_logit, log2_scale = LOG2_E;

	DEVICE float compute_weight(float logit) const
	{
		return power_of_two((logit - max_logit) * log2_scale);
	}
};

/* The tokens of one thread: four consecutive ones at first_token + i * stride, for each i. */
struct TokenRange {
	const float *logits;
	uint32_t vocab_size, first_token, stride;

	static constexpr uint32_t BATCH_VECTORS = 4;

	DEVICE void load_batch(float4 (&vectors)[BATCH_VECTORS], uint32_t token) const
	{
		const uint32_t last_token = vocab_size - 1;

		if ((uintptr_t)logits % sizeof(float4) == 0 && token + (BATCH_VECTORS - 1) * stride + 3 <= last_token) {
			UNROLL
			for (uint32_t i = 0; i < BATCH_VECTORS; i++)
				vectors[i] = at<float4>(logits + token + i * stride);
			return;
		}
		UNROLL
		for (uint32_t i = 0; i < BATCH_VECTORS; i++, token += stride)
			vectors[i] = { logits[min(token, last_token)], logits[min(token + 1, last_token)],
				       logits[min(token + 2, last_token)], logits[min(token + 3, last_token)] };
	}

	/* By whole warps.  Calls visit(logit, token) in ascending token order.  Shifting the vectors keeps the inner
	 * loop rolled. */
	template <class Visit> DEVICE void visit_tokens(Visit visit) const
	{
		UNROLL_BY(1)
		for (uint32_t token = first_token; __any_sync(ALL_LANES, token < vocab_size);) {
			float4 vectors[BATCH_VECTORS];
			load_batch(vectors, token);
			UNROLL_BY(1)
			for (uint32_t i = 0; i < BATCH_VECTORS; i++, token += stride) {
				const float values[4] = { vectors[0].x, vectors[0].y, vectors[0].z, vectors[0].w };
				UNROLL
				for (uint32_t j = 0; j < 4; j++)
					if (token + j < vocab_size)
						visit(values[j], token + j);
				UNROLL
				for (uint32_t j = 1; j < BATCH_VECTORS; j++)
					vectors[j - 1] = vectors[j];
			}
		}
	}
};

/* Divides the slice of this warp in block `block_index` among its lanes. */
static DEVICE TokenRange get_slice_range(const float *logits, uint32_t vocab_size, uint32_t block_index)
{
	constexpr uint32_t RUN_LANES = SLICE_RUN_TOKENS / 4;
	const uint32_t run_stride = cuda_get_slice_block_count(vocab_size) * WARPS * SLICE_RUN_TOKENS;
	const uint32_t slice_start = (block_index * WARPS + warp()) * SLICE_RUN_TOKENS;

	return { logits, vocab_size, slice_start + lane() / RUN_LANES * run_stride + lane() % RUN_LANES * 4,
		 32 / RUN_LANES * run_stride };
}

/* Lane `block_index` of the same warp reads the record back. */
template <class Record> static DEVICE void store_slice_record(Record *records, uint32_t block_index, Record record)
{
	if (lane() == 0)
		records[warp() * MAX_SLICE_BLOCKS + block_index] = record;
}

/* Returns zeros to a thread that has no slice. */
template <class Record> static DEVICE Record load_slice_record(const Record *records, uint32_t vocab_size)
{
	static_assert(MAX_SLICE_BLOCKS == 32);
	return lane() < cuda_get_slice_block_count(vocab_size) ? records[threadIdx.x] : Record{};
}

/* By one warp.  The mass is 0 unless `needs_mass`. */
static DEVICE cuda_slice_summary summarize_slice(const TokenRange &range, bool needs_mass)
{
	uint32_t max_bits = 0, second_bits = 0, max_token = ~0u;
	float mass = 0;

	range.visit_tokens([&](float logit, uint32_t token) {
		const auto bits = (uint32_t)(make_token_key(logit, token) >> 32);
		second_bits = max(second_bits, min(max_bits, bits));
		max_token = bits > max_bits ? token : max_token;
		max_bits = max(max_bits, bits);
	});
	const uint64_t lane_key = (uint64_t)max_bits << 32 | ~max_token, max_key = warp_largest_key(lane_key);
	second_bits = __reduce_max_sync(ALL_LANES, lane_key == max_key ? second_bits : max_bits);
	if (needs_mass) {
		const TokenWeights weights = { get_key_value(max_key) };
		range.visit_tokens([&](float logit, uint32_t) { mass += weights.compute_weight(logit); });
		mass = warp_sum(mass);
	}
	return { max_key, second_bits, mass };
}

/* The logarithm of the row's total weight, relative to its max_logit. */
static DEVICE float compute_log_mass(const cuda_slice_summary &summary, float max_logit)
{
	const float slice_max = get_key_value(summary.max_key);
	const TokenWeights weights = { max_logit };

	return logf(reduce_block_sum(slice_max > -INFINITY ? summary.mass * weights.compute_weight(slice_max) : 0));
}

/* A nonzero lower bound of the block's `count`-th largest key. */
static DEVICE uint64_t estimate_key_threshold(uint64_t key, uint32_t count)
{
	uint64_t threshold = ~(uint64_t)0;

	UNROLL_BY(1)
	for (uint32_t i = 0; i < count; i += WARPS)
		threshold = warp_largest_key(key < threshold ? key : 0);
	threshold = ~warp_largest_key(~exchange_warp_values(threshold));
	return threshold ? threshold : 1;
}

/* key_count also counts the keys that exceed the capacity. */
static DEVICE void append_key_if_above(uint64_t key, uint64_t threshold)
{
	TokenSharedMemory &memory = get_token_memory();

	if (key < threshold)
		return;
	if (const uint32_t index = atomicAdd(&memory.key_count, 1u); index < THREADS)
		memory.keys[index] = key;
}

/* Sorts the appended keys into sorted_keys, largest first, and returns key_count. */
static DEVICE uint32_t sort_appended_keys()
{
	TokenSharedMemory &memory = get_token_memory();

	sync_block();
	const uint32_t key_count = memory.key_count, stored_count = min(key_count, (uint32_t)THREADS);
	if (threadIdx.x < stored_count) {
		const uint64_t key = memory.keys[threadIdx.x];
		uint32_t rank = 0;
		UNROLL_BY(4)
		for (uint32_t i = 0; i < stored_count; i++)
			rank += memory.keys[i] > key;
		memory.sorted_keys[rank] = key;
	}
	sync_block();
	return key_count;
}

/*
 * Leaves the row's `count` largest keys in sorted_keys, and returns their number, which is at most vocab_size.
 * 1 <= count <= MAX_SELECTED_TOKENS.  The first iteration finds a threshold from the slice maxima.  The next reads only
 * the slices with several tokens above it, and repeats with a higher threshold if their keys exceed the capacity.
 */
static DEVICE uint32_t select_top_tokens(const float *logits, uint32_t vocab_size, const cuda_slice_summary &summary,
                                         uint32_t count)
{
	TokenSharedMemory &memory = get_token_memory();
	uint64_t threshold = estimate_key_threshold(summary.max_key, count);

	UNROLL_BY(1)
	for (bool reads_slices = false;; reads_slices = true) {
		const bool needs_read =
		        reads_slices && summary.max_key >= threshold && summary.second_bits >= threshold >> 32;
		if (threadIdx.x == 0)
			memory.key_count = 0;
		sync_block();
		append_key_if_above(needs_read ? 0 : summary.max_key, threshold);
		for (uint32_t pending = __ballot_sync(ALL_LANES, needs_read); pending; pending &= pending - 1)
			get_slice_range(logits, vocab_size, __ffs(pending) - 1)
			        .visit_tokens([&](float logit, uint32_t token) {
				        append_key_if_above(make_token_key(logit, token), threshold);
			        });
		const uint32_t key_count = sort_appended_keys();
		const uint64_t next_threshold = key_count >= count ? memory.sorted_keys[count - 1] : threshold;
		if (reads_slices && (key_count <= THREADS || next_threshold <= threshold))
			return min(key_count, count);
		threshold = next_threshold;
	}
}
