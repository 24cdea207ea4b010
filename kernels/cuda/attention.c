/* Attention: the new rows go into the cache; prompt rows attend in one launch, and reply rows in split waves. */
#include "kernels/cuda/host.h"

/* Launches for the rows of one role, prompt or not, from a->first_row to a->end_row.  False if there are none. */
static bool attend(struct cuda *c, struct attention_args *a)
{
	static const struct cuda_kernel *const kernels[2][2] = { { &bolt_cuda_attend_64, &bolt_cuda_attend_64_8bit },
		                                                 { &bolt_cuda_attend_128,
		                                                   &bolt_cuda_attend_128_8bit } };
	const bool wide = a->width > 64;
	uint32_t longest = 0, spans = 0;

	for (uint32_t i = 0; i < c->batch->span_count; i++) {
		const struct bolt_span *s = &c->batch->spans[i];
		const uint32_t first = MAX(s->first, a->first_row), end = MIN(s->first + s->rows, a->end_row);
		if (first >= end || (s->role == BOLT_PROMPT) != !a->partials)
			continue;
		a->first_span = longest ? a->first_span : i;
		spans = i + 1 - a->first_span;
		longest = MAX(longest, end - first);
	}

	/* More warps to a block share more keys, but a short prompt needs every multiprocessor. */
	const uint32_t tiles = howmany(longest * (a->heads / a->kv_heads), 16);
	const uint32_t spread = a->partials ? tiles : howmany(tiles * a->kv_heads, c->card.processors);
	const uint32_t warps = MAX(MIN(spread, WARPS), 1u);
	const struct cuda_grid grid = {
		howmany(tiles, warps),
		a->kv_heads * a->splits,
		spans,
		32 * warps,
		cuda_attention_stages(a->eight_bits) * cuda_attention_stage_bytes(wide ? 128 : 64, a->eight_bits),
	};
	bolt_cuda_launch(c, kernels[wide][a->eight_bits], grid, a);
	return longest;
}

void bolt_cuda_attention(struct bolt_device *device, const struct bolt_attention *op)
{
	struct cuda *c = cuda_of(device);
	const uint32_t rows = c->batch->rows;
	struct attention_args a = {
		.q = cuda_rows(op->q),
		.k = cuda_rows(op->k),
		.v = cuda_rows(op->v),
		.y = cuda_rows(op->y),
		.cache = op->ring ? NULL : (uint8_t *)c->batch->pool + op->cache,
		.page_bytes =
		        op->ring ? bolt_attention_page_bytes(op->kv_heads, op->width, false) : c->batch->page_bytes,
		.ring_start = op->cache,
		.extent = op->extent,
		.ring = op->ring,
		.spans = c->tables.spans,
		.span_of_row = c->tables.span_of_row,
		.pages = c->tables.pages,
		.sinks = cpu_floats(op->sinks),
		.q_gain = cpu_floats(op->q_gain),
		.k_gain = cpu_floats(op->k_gain),
		.epsilon = op->epsilon,
		.heads = op->heads,
		.kv_heads = op->kv_heads,
		.width = op->width,
		.window = op->window,
		.two_way = op->two_way,
		.eight_bits = c->limits.eight_bit_cache && !op->ring,
		.rope_adjacent = op->rope_adjacent,
		.has_rope = op->rope_base > 0,
		.rope_log2_step = op->rope_base > 0 ? -2 * log2((double)op->rope_base) / op->width : 0,
		.end_row = rows,
		.splits = 1,
	};

	if (!op->extent)
		bolt_cuda_launch(c, &bolt_cuda_cache_rows, (struct cuda_grid){ rows, .threads = THREADS }, &a);
	if (op->heads == 0)
		return;
	attend(c, &a);

	/* The split count fixes the order of summation, so it depends on neither the batch nor the SM count. */
	a.splits = MAX(MIN(2 * MOST_SPLITS / op->kv_heads, MOST_SPLITS), 1u);
	if (op->window)
		a.splits = MIN(a.splits, howmany(op->window, STEP_KEYS) + 2);
	a.partials = c->work.partials;
	for (; a.first_row < rows && c->prompt_rows < rows; a.first_row = a.end_row) {
		a.end_row = MIN(a.first_row + SPLIT_WAVE_ROWS, rows);
		const struct cuda_grid grid = { a.end_row - a.first_row, op->heads, .threads = THREADS,
			                        .shared_bytes = WARPS * PARTIAL_FLOATS * 4 };
		if (attend(c, &a))
			bolt_cuda_launch(c, &bolt_cuda_merge_splits, grid, &a);
	}
}
