/* The persistent kernel's scan and attention, which stream the SSM state and the KV cache through the ring. */
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/mamba.cuh"
#include "kernels/cuda/ring.cuh"

/* Calls body(grid) for each block of the task's recorded grid that belongs to the block of rank `rank`. */
template <class Body> static DEVICE void visit_grid(const cuda_task &task, uint32_t rank, Body body)
{
	const uint32_t x_count = task.x_count, y_count = task.y_count;

	UNROLL_BY(1)
	for (uint32_t index = rank; index < x_count * y_count; index += task.block_count)
		body(GridPosition{ index % x_count, index / x_count, x_count, y_count });
}

/* The SSM state of a scan block takes two stages, each with this many channels. */
constexpr uint32_t STAGE_CHANNELS = SCAN_WIDTH / 2;

/* Requests into L2 what Scan reads from the block's channels of `rows`, which has `row_count` rows of `stride`. */
static DEVICE void prefetch_channels(const float *rows, uint32_t row_count, uint32_t stride, uint32_t group_channel,
                                     uint32_t head_channel)
{
	for (uint32_t row = 0; row < row_count; row++, rows += stride) {
		if (group_channel != HeadPart::ABSENT)
			prefetch_sector(rows + group_channel);
		if (head_channel != HeadPart::ABSENT)
			prefetch_sector(rows + head_channel);
	}
}

static DEVICE void produce_scan(Producer &producer, const cuda_task &task, uint32_t rank)
{
	const mamba_args &a = task.mamba;

	visit_grid(task, rank, [&](const GridPosition &grid) {
		const cuda_span span = as_global(a.spans)[grid.y];
		const MambaState state(a, span);
		const HeadPart part(a, grid.x);
		const uint32_t channel_bytes = a.shape.state_width * sizeof(float);
		/* The heads of a group divide its B and C among them. */
		const uint32_t group_channel =
		        lane() / 2 == part.head % 16 ? part.get_group_channel(a, lane() * 8) : HeadPart::ABSENT;
		const uint32_t head_channel = part.get_head_channel(lane() * 8);

		prefetch_channels(a.taps, a.shape.taps, a.channel_count, group_channel, head_channel);
		prefetch_channels(a.conv_bias, 1, 0, group_channel, head_channel);
		prefetch_channels(state.history, a.shape.taps - 1, a.channel_count, group_channel, head_channel);
		prefetch_channels(state.drafts, span.kept, a.channel_count + a.shape.heads, group_channel,
		                  lane() == 31 ? a.channel_count + part.head : head_channel);
		if (lane() < 3)
			prefetch_sector((lane() == 0 ? a.dt_bias : lane() == 1 ? a.a : a.d) + part.head);
		for (uint32_t first = 0; first < part.channel_count; first += STAGE_CHANNELS)
			producer.load_stage(reinterpret_cast<uint8_t *>(state.ssm) +
			                            (size_t)(part.first_channel + first) * channel_bytes,
			                    min(part.channel_count - first, STAGE_CHANNELS) * channel_bytes, 1, 0);
	});
}

static DEVICE void consume_scan(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	visit_grid(task, rank, [&](const GridPosition &grid) {
		Scan scan(task.mamba, grid);

		UNROLL_BY(1)
		for (uint32_t first = 0; first < scan.get_channel_count(); first += STAGE_CHANNELS) {
			const uint8_t *stage = consumer.wait_for_stage();
			if (threadIdx.x / 4 - first < STAGE_CHANNELS)
				scan.load_state(stage, first);
			consumer.release_stage();
		}
		scan.scan_accepted_rows();
		scan.scan_new_rows([&] { consumer.wait_for_dependency(task.dependency); });
	});
}

static DEVICE void save_scan_inputs(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	consumer.wait_for_dependency(task.early_dependency);
	visit_grid(task, rank, [&](const GridPosition &grid) {
		ScanInputSaver saver(task.mamba, grid);

		consumer.wait_for_dependency(task.dependency);
		saver.store_inputs();
	});
}

/* The split varies slowest with `index`, because a short context leaves all but the first splits empty. */
static DEVICE QueryBlock make_query_block(const cuda_task &task, uint32_t index)
{
	const uint32_t split_block_count = task.x_count * task.attention.span_count;

	return { task.attention.args, index % task.x_count, index / split_block_count,
		 index % split_block_count / task.x_count, task.attention.warp_count };
}

/* Calls body(index) for each query block of this rank that has keys.  The lanes test 32 blocks at a time. */
template <class Body> static DEVICE void visit_query_blocks(const cuda_task &task, uint32_t rank, Body body)
{
	const auto is_valid = [&](uint32_t index) {
		return index < (uint32_t)task.x_count * task.y_count * task.attention.span_count;
	};

	for (uint32_t first = rank; is_valid(first); first += 32 * task.block_count) {
		const uint32_t index = first + lane() * task.block_count;
		uint32_t lanes = __ballot_sync(ALL_LANES, is_valid(index) && make_query_block(task, index).has_keys());
		for (; lanes; lanes &= lanes - 1)
			body(first + (__ffs(lanes) - 1) * task.block_count);
	}
}

/* A step with a key of this pass is copied only after the producer has acquired the task's dependency. */
static DEVICE void produce_attention(Producer &producer, const cuda_task &task, uint32_t rank)
{
	visit_query_blocks(task, rank, [&](uint32_t index) {
		const QueryBlock block = make_query_block(task, index);
		const uint32_t stride = block.get_key_stride();
		uint32_t page = page_of(block.a, block.span, block.first_key);

		for (uint32_t key = block.first_key; key < block.end_key; key += stride) {
			const uint32_t next_page = page_of(block.a, block.span, min(key + stride, block.end_key - 1));
			if (key + STEP_KEYS > block.span.position)
				producer.wait_for_dependency(task.dependency);
			if (!producer.acquire_stage())
				return;
			uint8_t *stage = producer.get_stage();
			if (block.a.eight_bits)
				Attend<WIDEST_HEAD, true>::fetch_step(stage, block, page, key, lane(), 32);
			else
				Attend<WIDEST_HEAD, false>::fetch_step(stage, block, page, key, lane(), 32);
			producer.commit_stage();
			page = next_page;
		}
	});
}

/* Consecutive query blocks go to different warps, so short ones overlap. */
template <bool BYTES> static DEVICE void consume_attention(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	uint32_t warp_index = consumer.warp_index;

	visit_query_blocks(task, rank, [&](uint32_t index) {
		const QueryBlock block = make_query_block(task, index);
		const uint32_t stride = block.get_key_stride();

		consumer.wait_for_dependency(task.dependency);
		if (warp_index < task.attention.warp_count) {
			Attend<WIDEST_HEAD, BYTES> queries(block, warp_index);
			for (uint32_t key = block.first_key; key < block.end_key; key += stride) {
				queries.attend_step(consumer.wait_for_stage(), key);
				consumer.release_stage();
			}
			/* The block is made again, so that it takes no registers in the loop. */
			queries.store_results(make_query_block(task, index), warp_index);
		} else {
			for (uint32_t key = block.first_key; key < block.end_key; key += stride) {
				consumer.wait_for_stage();
				consumer.release_stage();
			}
		}
		warp_index = (warp_index - task.attention.warp_count) % WARPS;
	});
}
