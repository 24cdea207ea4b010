/* Launches the drafter's own kernels. */
#include "kernels/cuda/host.h"

static struct cuda_grid make_grid(uint32_t x_count, uint32_t y_count, uint32_t shared_bytes)
{
	return (struct cuda_grid){ x_count, y_count, 1, THREADS, shared_bytes };
}

void bolt_cuda_blend(struct bolt_device *device, const struct bolt_blend *op)
{
	struct cuda *c = cuda_of(device);
	const struct blend_args a = { bolt_cuda_input(c, &op->input, op->width),
		                      cuda_rows(op->base),
		                      cuda_rows(op->mix),
		                      cuda_rows(op->y),
		                      c->tables.spans,
		                      c->tables.span_of_row,
		                      op->add };

	bolt_cuda_launch(c, &bolt_cuda_blend_rows,
	                 make_grid(c->batch->rows, howmany(op->width, BLOCK_COLUMNS), NORM_SHARED_BYTES), &a);
}

void bolt_cuda_trail(struct bolt_device *device, const struct bolt_trail *op)
{
	struct cuda *c = cuda_of(device);
	const struct trail_args a = { cuda_rows(op->x), c->tables.spans, c->tables.span_of_row,
		                      op->state,        op->width,       op->recall };

	bolt_cuda_launch(c, &bolt_cuda_trail_rows, make_grid(c->batch->rows, howmany(op->width, BLOCK_COLUMNS), 0), &a);
}

void bolt_cuda_lattice(struct bolt_device *device, const struct bolt_lattice *op)
{
	struct cuda *c = cuda_of(device);
	const uint32_t span_count = c->batch->span_count;
	const uint32_t slot_count = span_count * BOLT_SLOTS, node_count = span_count * BOLT_NODES;
	struct lattice_args a = {
		.from = { cuda_rows(op->from[0]), cuda_rows(op->from[1]), cuda_rows(op->from[2]) },
		.to = { cuda_rows(op->to[0]), cuda_rows(op->to[1]) },
		.ids = (int32_t *)op->ids,
		.summaries = c->work.lattice.summaries,
		.edge_scores = c->work.lattice.edge_scores,
		.spans = c->tables.spans,
		.width = op->width,
		.heads = op->heads,
		.vocab = c->limits.vocab,
		.epsilon = op->epsilon,
		.scale = op->scale,
	};

	for (size_t i = 0; i < LEN(a.vectors); i++)
		a.vectors[i] = cpu_floats(op->vectors[i]);
	if (span_count == 0)
		return;
	switch (op->step) {
	case BOLT_NOMINATE:
		bolt_cuda_launch(c, &bolt_cuda_summarize_draft_logits,
		                 make_grid(cuda_get_slice_block_count(a.vocab), slot_count, 0), &a);
		bolt_cuda_launch(c, &bolt_cuda_nominate, make_grid(slot_count, BOLT_RANKS + 1, TOKEN_SHARED_BYTES), &a);
		break;
	case BOLT_ATTEND_NODES:
		bolt_cuda_launch(c, &bolt_cuda_attend_nodes,
		                 make_grid(node_count / NODE_BLOCK_QUERIES, op->heads, NODE_ATTENTION_SHARED_BYTES),
		                 &a);
		break;
	case BOLT_PAIR_NODES:
		bolt_cuda_launch(c, &bolt_cuda_pair_nodes,
		                 make_grid(node_count, howmany(op->width, BLOCK_COLUMNS), NORM_SHARED_BYTES), &a);
		break;
	case BOLT_WALK:
		bolt_cuda_launch(c, &bolt_cuda_score_edges, make_grid(node_count, 1, 0), &a);
		bolt_cuda_launch(c, &bolt_cuda_walk, make_grid(span_count, 1, PATH_SHARED_BYTES), &a);
		break;
	}
}
