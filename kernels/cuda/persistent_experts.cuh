/*
 * The persistent kernel's routed experts.  Every block selects the experts itself.  A work item is one panel of one
 * expert for up to FUSED_ROWS rows: the panel's up projection, and its chunk of the down projection.  A stage is one
 * chunk of 16 tiles, two for each warp.
 */
#pragma once

#include "kernels/cuda/persistent_matmul.cuh"
#include "kernels/cuda/routing.cuh"

static DEVICE void produce_experts(Producer &producer, const cuda_task &task, uint32_t rank)
{
	constexpr uint32_t PANEL_TILES = +PANEL / TILE;
	const cuda_experts_task &experts = task.experts;
	const uint32_t block_bytes = cuda_block_bytes(BOLT_IQ2_XXS);
	const uint32_t panel_count = experts.panel_count, chunk_count = experts.input.prepare.to.count;
	cuda_control &control = get_control();

	producer.wait_for_mbarrier(&control.routed, producer.routed_parity);
	producer.routed_parity ^= 1;
	if (producer.is_aborted)
		return;
	for (uint32_t item = rank, end = control.active_count * panel_count; item < end; item += task.block_count) {
		const uint32_t expert = control.active_experts[item / panel_count] & 0xffff, panel = item % panel_count;
		const size_t expert_offset = (size_t)expert * (panel_count * PANEL_TILES * chunk_count * block_bytes);
		const uint8_t *up =
		        experts.up_weights + expert_offset + panel * PANEL_TILES * chunk_count * block_bytes;
		const uint8_t *down = experts.down_weights + expert_offset + panel * block_bytes;
		for (uint32_t i = 0; i < 2 * chunk_count; i++)
			producer.load_stage(
			        i < chunk_count ? up + i * block_bytes
			                        : down + (i - chunk_count) * PANEL_TILES * panel_count * block_bytes,
			        block_bytes, PANEL_TILES, (i < chunk_count ? chunk_count : panel_count) * block_bytes);
	}
}

class ExpertsConsumer
{
	static constexpr uint32_t SCALE_COLUMN = PANEL, ROUTE_COLUMN = PANEL + 1;

	Consumer &consumer;
	const cuda_experts_task &task;
	cuda_experts_scratch &scratch;
	const Codebook codebook{ get_control().args.codebook, get_control().args.codebook_offset };

	/* By one warp.  An expert gets an entry for every FUSED_ROWS rows that select it, in the order of the routes.
	 */
	DEVICE void list_active_experts() const
	{
		const uint32_t top = task.router.experts_per_token, route_count = task.input.row_count * top;
		cuda_control &control = get_control();
		uint32_t active_count = 0;

		for (uint32_t first = 0; first < route_count; first += 32) {
			const uint32_t route = min(first + lane(), route_count - 1), row = route / top;
			const uint32_t expert = scratch.route_experts[route], rows = scratch.row_masks[expert];
			const bool is_leader =
			        first + lane() < route_count && __popc(rows & ((1u << row) - 1)) % FUSED_ROWS == 0;
			const uint32_t leaders = __ballot_sync(ALL_LANES, is_leader);
			if (is_leader)
				control.active_experts[active_count + __popc(leaders & ((1u << lane()) - 1))] =
				        rows >> row << row << 16 | expert;
			active_count += __popc(leaders);
		}
		if (lane() == 0)
			control.active_count = active_count;
		__syncwarp();
		if (lane() == 0)
			arrive_mbarrier(&control.routed);
	}

	/* The row in MMA column `column`: that set bit of `row_mask`, or its last. */
	static DEVICE uint32_t find_row(uint32_t row_mask, uint32_t column)
	{
		uint32_t row = __ffs(row_mask) - 1;

		UNROLL_BY(1)
		for (uint32_t i = 0; row_mask &= row_mask - 1; i++)
			row = i < column ? __ffs(row_mask) - 1 : row;
		return row;
	}

	DEVICE void multiply_stage(float (&sum)[2][4], const InputFragments &x) const
	{
		const uint32_t block_bytes = cuda_block_bytes(BOLT_IQ2_XXS);
		const uint8_t *stage = consumer.wait_for_stage() + consumer.warp_index * 2 * block_bytes;
		const Block blocks[] = { read_block<Iq2Xxs>(stage), read_block<Iq2Xxs>(stage + block_bytes) };

		consumer.release_stage();
		UNROLL
		for (uint32_t i = 0; i < 2 * 8; i++)
			Iq2Xxs::unpack(blocks[i % 2], i / 2, codebook).multiply(sum[i % 2], x.slices[i / 2]);
		Iq2Xxs::finish(sum[0], blocks[0]);
		Iq2Xxs::finish(sum[1], blocks[1]);
	}

	/* Element i of a lane's two accumulators is column get_column(i), and this output of the stage. */
	static DEVICE uint32_t get_output(uint32_t i)
	{
		return warp() * 2 * TILE + i / 2 * 8 + quad();
	}

	static DEVICE uint32_t get_column(uint32_t i)
	{
		return member() * 2 + i % 2;
	}

	/* Leaves the raw up projection in scratch.hidden. */
	DEVICE void project_up(const TaskInput &input, uint32_t row_mask, uint32_t column_count) const
	{
		const uint32_t unit = find_row(row_mask, quad()) * input.chunk_count;
		const uint32_t units[] = { find_row(row_mask, get_column(0)) * input.chunk_count,
			                   find_row(row_mask, get_column(1)) * input.chunk_count };
		float total[2][4] = {};

		UNROLL_BY(1)
		for (uint32_t chunk = 0; chunk < input.chunk_count; chunk++) {
			const float scales[] = { input.scales[units[0] + chunk], input.scales[units[1] + chunk] };
			float sum[2][4] = {};
			InputFragments x;
			x.load_slices(input.chunks + (unit + chunk) * CHUNK_BYTES, PieceOffsets(BOLT_IQ2_XXS));
			multiply_stage(sum, x);
			UNROLL
			for (uint32_t i = 0; i < 8; i++)
				total[i / 4][i % 4] = fmaf(sum[i / 4][i % 4], scales[i % 2], total[i / 4][i % 4]);
		}
		sync_block(); /* every warp has read the previous item's rows */
		UNROLL
		for (uint32_t i = 0; i < 8; i++)
			if (get_column(i) < column_count)
				scratch.hidden[get_column(i)][get_output(i)] = total[i / 4][i % 4];
	}

	/* Warp i activates and encodes row i of scratch.hidden in place, and finds its route. */
	DEVICE void encode_hidden_row(uint32_t expert, uint32_t row, float factor) const
	{
		const uint32_t top = task.router.experts_per_token;
		float *hidden = scratch.hidden[consumer.warp_index], scale;
		Inputs x = load_inputs(hidden, FORM_F16, 0, PANEL);

		UNROLL
		for (float &value : x.v)
			value = relu2(value * factor);
		const uint4 piece = encode_inputs(x, FORM_F16, scale);
		__syncwarp();
		at<uint4>(hidden + lane() * 4) = piece;
		for (uint32_t route = row * top + lane(); route < (row + 1) * top; route += 32)
			if (scratch.route_experts[route] == expert)
				at<float2>(hidden + SCALE_COLUMN) = { scale, (float)route };
	}

	DEVICE void project_down(uint32_t panel, uint32_t column_count) const
	{
		const uint32_t stage_count = task.input.prepare.to.count;
		float *results[2], scales[2];
		InputFragments x;

		x.load_slices(reinterpret_cast<uint8_t *>(scratch.hidden[min(quad(), column_count - 1)]),
		              PieceOffsets(BOLT_IQ2_XXS));
		UNROLL
		for (uint32_t i = 0; i < 2; i++) {
			const float *hidden = scratch.hidden[min(get_column(i), column_count - 1)];
			scales[i] = hidden[SCALE_COLUMN];
			results[i] = row_of(task.results, (uint32_t)hidden[ROUTE_COLUMN] * task.panel_count + panel);
		}
		UNROLL_BY(1)
		for (uint32_t stage = 0; stage < stage_count; stage++) {
			float sum[2][4] = {};
			multiply_stage(sum, x);
			UNROLL
			for (uint32_t i = 0; i < 8; i++)
				if (get_column(i) < column_count)
					results[i % 2][stage * PANEL + get_output(i)] =
					        sum[i / 4][i % 4] * scales[i % 2];
		}
	}

public:
	DEVICE ExpertsConsumer(Consumer &consumer, const cuda_experts_task &task)
	    : consumer(consumer), task(task), scratch(*shared_at<cuda_experts_scratch>(task.scratch_offset))
	{
	}

	/* Selects the experts, and releases the producer.  The block of rank 0 also publishes the routes. */
	DEVICE void route_rows(uint32_t rank, uint32_t dependency) const
	{
		for (uint32_t i = threadIdx.x; i < PERSISTENT_MAX_EXPERTS; i += THREADS)
			scratch.row_masks[i] = 0;
		sync_block();
		consumer.wait_for_dependency(dependency);
		for (uint32_t row = warp(); __any_sync(ALL_LANES, row < task.input.row_count); row += WARPS) {
			select_experts(task.router, row, [&](uint32_t route_rank, bolt_route route) {
				const uint32_t route_index = row * task.router.experts_per_token + route_rank;
				scratch.route_experts[route_index] = (uint16_t)route.expert;
				atomicOr(&scratch.row_masks[route.expert], 1u << row);
				if (rank == 0)
					task.routes[route_index] = route;
			});
		}
		sync_block();
		if (__any_sync(ALL_LANES, warp() == WARPS - 1))
			list_active_experts();
	}

	DEVICE void run_items(uint32_t rank, uint32_t block_count) const
	{
		const cuda_control &control = get_control();
		const TaskInput input(task.input);

		input.load_rows(consumer, 0);
		wait_for_copies<0>();
		sync_block();
		const uint32_t panel_count = task.panel_count, item_count = control.active_count * panel_count;

		for (uint32_t item = rank; item < item_count; item += block_count) {
			const uint32_t entry = control.active_experts[item / panel_count], expert = entry & 0xffff;
			const uint32_t column_count = min(__popc(entry >> 16), (uint32_t)FUSED_ROWS);
			const uint32_t row = find_row(entry >> 16, consumer.warp_index);
			project_up(input, entry >> 16, column_count);
			sync_block();
			if (__any_sync(ALL_LANES, warp() < column_count))
				encode_hidden_row(expert, row, task.up_scale * input.factors[row]);
			sync_block();
			project_down(item % panel_count, column_count);
		}
	}
};
