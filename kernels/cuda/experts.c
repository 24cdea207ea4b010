/* The routed experts: routing, then the products, then the weighted sum. */
#include "kernels/cuda/host.h"

static bool is_fused(const struct cuda *c, const struct bolt_experts *op)
{
	return c->batch->rows <= FUSED_MOST_ROWS && cuda_form_of(op->up->type) == FORM_F16 &&
	       cuda_form_of(op->down->type) == FORM_F16 && !cuda_is_foreign(op->up->type) &&
	       !cuda_is_foreign(op->down->type);
}

static struct cuda_rows results_of(const struct cuda *c, const struct bolt_experts *op)
{
	return (struct cuda_rows){ c->work.experts.results, (size_t)roundup(op->down->outs, 4) };
}

static struct cuda_prepared prepared_for(struct cuda_prepared p, const struct bolt_matrix *m)
{
	p.form = cuda_form_of(m->type);
	p.count = cuda_chunks(p.form, m->ins);
	return p;
}

void bolt_cuda_launch_route(struct cuda *c, const struct route_args *a)
{
	const struct cuda_grid grid = { a->routed ? 1 : c->batch->rows, .threads = THREADS,
		                        .shared_bytes = (a->router.expert_count + 2 * a->prepare.to.count + 2) * 4 };

	bolt_cuda_launch(c, &bolt_cuda_route, grid, a);
}

void bolt_cuda_run_items(struct cuda *c, const struct bolt_experts *op, const struct route_args *routing,
                         uint32_t routes)
{
	const uint32_t items = MIN(routes, op->count + routes / routing->routing.item_rows);
	struct tiles_args a = {
		.x = routing->prepare.to,
		.hidden = prepared_for(c->work.experts.hidden, op->down),
		.jobs = { { .matrix.outs = op->down->outs,
		            .y = results_of(c, op),
		            .parts = howmany(op->up->outs, PANEL) } },
		.routing = routing->routing,
		.codebook = bolt_cuda_codebook(c, true),
		.mode = TILES_UP,
		.job_count = 1,
	};

	if (is_fused(c, op)) {
		const struct cuda_grid grid = {
			.x = MIN(items * a.jobs->parts, 2 * c->card.processors),
			.threads = THREADS,
			.shared_bytes =
			        (uint32_t)a.codebook.copies * CODEBOOK_BYTES + cuda_tiles_shared_bytes(FUSED_ROWS),
		};
		bolt_cuda_launch(c, &bolt_cuda_fused_experts, grid, &a);
		return;
	}
	bolt_cuda_launch_tiles(c, &a, op->up->type, items, a.jobs->parts);
	a.mode = TILES_DOWN;
	a.x = a.hidden;
	a.jobs->parts = howmany(op->down->outs, PANEL);
	bolt_cuda_launch_tiles(c, &a, op->down->type, items, a.jobs->parts);
}

static void combine(struct cuda *c, const struct bolt_experts *op, const struct route_args *routing)
{
	const struct combine_args a = {
		.routing = routing->routing,
		.down = routing->is_uniform ? nullptr : routing->down,
		.down_scale = routing->first_down.scale,
		.results = results_of(c, op),
		.from_cpu = { routing->host_routes ? c->pinned.expert_sums : NULL, op->down->outs },
		.y = cuda_rows(op->y),
		.parts = is_fused(c, op) ? howmany(op->up->outs, PANEL) : 1,
		.width = op->down->outs,
		.add = op->add,
	};
	const struct cuda_grid grid = { c->batch->rows, howmany(a.width, COMBINE_WIDTH), .threads = THREADS,
		                        .shared_bytes = op->top * COMBINE_WIDTH * 4 };

	bolt_cuda_launch(c, &bolt_cuda_combine, grid, &a);
}

void bolt_cuda_experts(struct bolt_device *device, const struct bolt_experts *op)
{
	struct cuda *c = cuda_of(device);
	const size_t absent = op->up->placed->absent;
	struct route_args a = {
		.prepare = { bolt_cuda_input(c, &op->input, op->up->ins), prepared_for(c->work.experts.x, op->up) },
		.routing = c->work.experts.routing,
		.router = { .logits = cuda_rows(op->logits),
		            .bias = cpu_floats(op->bias),
		            .expert_count = op->count,
		            .experts_per_token = op->top,
		            .normalizes = op->normalise,
		            .scale = op->scale },
		.up = op->up->placed->table,
		.down = op->down->placed->table,
		.spans = c->tables.spans,
		.span_of_row = c->tables.span_of_row,
		.host_routes = absent ? c->pinned.routes : NULL,
		.arrivals = c->arrivals,
		.first_up = op->up->placed->matrix,
		.first_down = op->down->placed->matrix,
		.is_uniform = op->up->placed->is_uniform && op->down->placed->is_uniform,
	};

	a.routing.top = op->top;
	a.routing.item_rows = is_fused(c, op) ? FUSED_ROWS : PANEL_ROWS;
	bolt_cuda_launch_route(c, &a);
	if (absent) {
		if (c->prompt_rows < c->batch->rows)
			bolt_cuda_write_rows(c, (struct cuda_rows){ c->pinned.expert_inputs, op->up->ins },
			                     a.prepare.input);
		bolt_cuda_flush(c);
		CUDA_TRY(c, cudaEventRecord, c->routed, c->stream);
	}
	if (absent < op->count)
		bolt_cuda_run_items(c, op, &a, c->batch->rows * op->top);
	if (absent)
		bolt_cuda_offload(c, op, &a);
	combine(c, op, &a);
}
