/*
 * The experts for few rows.  A panel of an expert's up projection is a chunk of the input of its down projection, so a
 * block does both, and the hidden rows never leave it.
 */
#include "kernels/cuda/panel.cuh"

static DEVICE void run_item(Panel<1> &p, const cuda_item &item, uint32_t panel)
{
	static_assert(+FUSED_ROWS == +WARPS);
	const cuda_matrix up = item.matrices[0], down = item.matrices[1];
	const uint32_t down_panels = howmany(down.outs, PANEL);
	const cuda_job &job = p.a.jobs[0];
	float total[1][2][4] = {}, scale;

	for (uint32_t t = 0; t < 2; t++)
		prefetch(p.chunk_at(up, panel, t, 0), cuda_tile_bytes(up.type, up.ins));
	for (uint32_t t = 0; t < 2 * down_panels; t++)
		prefetch(p.chunk_at(down, t / 2, t % 2, panel), cuda_blocks(down.type) * cuda_block_bytes(down.type));
	p.choose_rows(item.first, item.count);
	p.multiply(total, up, panel);

	p.gather(total);
	const uint4 piece =
	        encode_inputs(warp() < p.rows ? p.hidden(up, panel, warp(), FORM_F16, 0) : Inputs{}, FORM_F16, scale);
	__syncthreads();
	*shared_at<uint4>(p.stages + piece_offset(warp(), lane())) = piece;
	if (lane() == 0)
		p.scales(0)[warp()] = scale;
	__syncthreads();

	const float scales[2] = { p.scales(0)[p.row_of_sum(0)], p.scales(0)[p.row_of_sum(1)] };
	const auto result = [&](uint32_t i) {
		return row_of(job.y, p.targets()[min(p.row_of_sum(i), p.rows - 1)] * job.parts + panel);
	};
	float *const results[2] = { result(0), result(1) };
	const auto inputs = [&](uint32_t) { return p.stages; };
	const auto store = [&](uint32_t step, const Panel<1>::Sums &sum) {
		UNROLL
		for (uint32_t i = 0; i < 8; i++) {
			const uint32_t row = p.row_of_sum(i), out = step * PANEL + p.out_of_sum(i / 4, i % 4);
			if (row < p.rows && out < down.outs)
				results[i % 2][out] = sum[0][i / 4][i % 4] * scales[i % 2];
		}
	};
	with_type<false>(down.type, [&](auto type) {
		using T = decltype(type);
		const auto weights = [&](uint32_t block, uint32_t t) {
			return p.chunk_at(down, block / cuda_blocks(T::TYPE), t, panel) +
			       block % cuda_blocks(T::TYPE) * cuda_block_bytes(T::TYPE);
		};
		p.sweep<T, 1>(down_panels, weights, inputs, store);
	});
}

static DEVICE void fused_experts(const tiles_args &a)
{
	Panel<1> p(a);
	const uint32_t panels = a.jobs[0].parts, count = *a.routing.item_count * panels;

	for (uint32_t i = blockIdx.x; i < count; i += gridDim.x)
		run_item(p, a.routing.items[i / panels], i % panels);
}

KERNEL(fused_experts, tiles_args, THREADS, 2, fused_experts);
