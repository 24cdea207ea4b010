/* The product for many rows, 64 at a time: of a dense matrix, or of every expert's up or down projection. */
#include "kernels/cuda/panel.cuh"

template <class P> static DEVICE void store_hidden(const P &p, const cuda_matrix &up, uint32_t panel)
{
	const cuda_prepared &to = p.a.hidden;
	const uint32_t count = PANEL / cuda_chunk_inputs(to.form);

	for (uint32_t row = warp(); row < p.rows; row += WARPS)
		for (uint32_t i = 0; i < count && panel * count + i < to.count; i++)
			store_prepared(to, p.targets()[row], panel * count + i, p.hidden(up, panel, row, to.form, i));
}

template <class P> static DEVICE void store_outputs(const P &p, const cuda_job &job, uint32_t panel)
{
	const uint32_t out = panel * PANEL + threadIdx.x;
	const bool dense = p.a.mode == TILES_DENSE;
	const float own_factor =
	        dense && threadIdx.x < p.rows ? job.matrix.scale * p.a.x.factors[p.targets()[threadIdx.x]] : 1;

	if (threadIdx.x < p.rows)
		p.scales(0)[threadIdx.x] = own_factor;
	__syncthreads();
	if (out >= job.matrix.outs)
		return;
	const Output output(job, out);
	UNROLL_BY(4)
	for (uint32_t row = 0; row < p.rows; row++)
		output.store(p.targets()[row], p.gathered(row)[threadIdx.x] * p.scales(0)[row]);
}

/* Neighbouring blocks have different rows, and so can share their weights in L2. */
template <uint32_t ROWS, bool FOREIGN> static DEVICE void tiles(const tiles_args &a)
{
	Panel<ROWS / 8> p(a);
	const bool dense = a.mode == TILES_DENSE;
	const uint32_t group = blockIdx.x, part = blockIdx.y;
	const cuda_job &job = job_of_part(a, part);
	const uint32_t panel = part - job.first_part;
	float total[ROWS / 8][2][4] = {};

	if (dense)
		p.choose_rows(group * ROWS, min((uint32_t)a.rows - group * ROWS, ROWS));
	else if (group < *a.routing.item_count)
		p.choose_rows(a.routing.items[group].first, a.routing.items[group].count);
	else
		return;
	const auto matrix = [&] {
		return dense ? job.matrix : cuda_matrix(a.routing.items[group].matrices[a.mode == TILES_DOWN]);
	};
	if constexpr (FOREIGN) {
		p.fetch_rows(0);
		if (p.rows <= 8)
			p.template multiply_rows<Foreign, 1, true>(total, matrix(), panel);
		else
			p.template multiply_rows<Foreign, ROWS / 8, true>(total, matrix(), panel);
	} else {
		p.multiply(total, matrix(), panel);
	}
	p.gather(total);
	if (FOREIGN && bolt_is_exl3(matrix().type))
		p.turn_outputs(matrix(), panel);
	/* The job is looked up again: keeping it live across the multiplication spills a register. */
	if (a.mode == TILES_UP)
		store_hidden(p, a.routing.items[group].matrices[0], panel);
	else
		store_outputs(p, job_of_part(a, part), panel);
}

KERNEL(tiles, tiles_args, THREADS, 1, (tiles<PANEL_ROWS, false>));
KERNEL(foreign_tiles, tiles_args, THREADS, 1, (tiles<PANEL_ROWS, true>));
