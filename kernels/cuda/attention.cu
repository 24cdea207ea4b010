/* The attention kernels of the graph executor. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/cache_write.cuh"

/* A thread block has one query block.  The latest queries have the most keys, so they start first. */
template <uint32_t WIDTH, bool BYTES> static DEVICE void attend_query_block(const attention_args &a)
{
	const uint32_t stage_count = cuda_attention_stages(BYTES),
	               stage_bytes = cuda_attention_stage_bytes(WIDTH, BYTES);
	const QueryBlock block(a, gridDim.x - 1 - blockIdx.x, blockIdx.y, blockIdx.z, blockDim.x / 32);

	let_next_kernel_start();
	wait_for_previous_kernel();
	if (!block.has_keys())
		return;

	uint32_t next_key = block.first_key, page = page_of(a, block.span, next_key), stage_index = 0;
	const auto fetch_next_step = [&] {
		if (next_key < block.end_key)
			Attend<WIDTH, BYTES>::fetch_step(shared_at<uint8_t>(stage_index * stage_bytes), block, page,
			                                 next_key, threadIdx.x, blockDim.x);
		commit_copies();
		stage_index = (stage_index + 1) % stage_count;
		next_key += block.get_key_stride();
		page = page_of(a, block.span, min(next_key, block.end_key - 1));
	};
	for (uint32_t i = 1; i < stage_count; i++)
		fetch_next_step();

	Attend<WIDTH, BYTES> queries(block, warp());
	for (uint32_t key = block.first_key; key < block.end_key; key += block.get_key_stride()) {
		wait_for_copies<BYTES ? 1 : 0>();
		__syncthreads();
		fetch_next_step();
		queries.attend_step(shared_at<uint8_t>(stage_index * stage_bytes), key);
	}
	queries.store_results(block, warp());
}

SHARED_KERNEL(cache_rows, attention_args, 1, cache_rows);
KERNEL(attend_64, attention_args, THREADS, 1, (attend_query_block<64, false>));
KERNEL(attend_128, attention_args, THREADS, 1, (attend_query_block<128, false>));
KERNEL(attend_64_8bit, attention_args, THREADS, 1, (attend_query_block<64, true>));
KERNEL(attend_128_8bit, attention_args, THREADS, 1, (attend_query_block<128, true>));
SHARED_KERNEL(merge_splits, attention_args, 1, merge_splits);
