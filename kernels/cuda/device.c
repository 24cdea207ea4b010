/* A CUDA card as a device: its buffers, the start and the end of a pass, and the operations with one kernel. */
#include <stdlib.h>

#include "kernels/cuda/host.h"

static int check(const struct bolt_limits *l, struct bolt_error *e)
{
	if (l->mamba.state_width > SCAN_STATE || l->mamba.taps > SCAN_TAPS)
		return bolt_fail(e, "the kernels take a Mamba state of up to %d, and %d taps", SCAN_STATE, SCAN_TAPS);
	if (l->attention_heads && l->attention_width > WIDEST_HEAD)
		return bolt_fail(e, "the kernels take attention heads up to %d wide", WIDEST_HEAD);
	if (l->experts > MOST_EXPERTS)
		return bolt_fail(e, "the kernels take up to %d experts in a layer", MOST_EXPERTS);
	return 0;
}

static void close_device(struct bolt_device *device)
{
	struct cuda *c = cuda_of(device);
	const cudaStream_t streams[] = { c->stream, c->copier };
	const cudaEvent_t events[] = { c->routed,          c->pipeline.exported,
		                       c->slots[0].copied, c->slots[0].repacked,
		                       c->slots[1].copied, c->slots[1].repacked };

	cudaDeviceSynchronize();
	for (size_t i = 0; i < MOST_GRAPHS; i++)
		if (c->graphs[i].graph)
			cudaGraphExecDestroy(c->graphs[i].graph);
	for (size_t i = 0; i < LEN(events) && events[i]; i++)
		cudaEventDestroy(events[i]);
	for (size_t i = 0; i < LEN(streams) && streams[i]; i++)
		cudaStreamDestroy(streams[i]);
	bolt_cuda_close_memory(c);
	bolt_text_free(&c->launches);
	if (c->cpu)
		bolt_cpu_ops.close(&c->cpu->device);
	free(c);
}

static struct bolt_device *open_device(const struct bolt_limits *limits, const char *variant, struct bolt_error *e)
{
	struct cuda *c = bolt_alloc(1, sizeof *c, e);

	if (!c)
		return NULL;
	c->device = (struct bolt_device){ &bolt_cuda_ops, c->card.architecture };
	c->limits = *limits;
	bolt_cuda_start(c);
	if (cuda_status(c, e) < 0 || !(c->cpu = cpu_of(bolt_cpu_ops.open(limits, variant, e))) ||
	    bolt_cuda_open_memory(c, e) < 0) {
		close_device(&c->device);
		return NULL;
	}
	return &c->device;
}

static void zero(struct bolt_device *device, struct bolt_buffer *to, size_t offset, size_t bytes)
{
	struct cuda *c = cuda_of(device);

	CUDA_TRY(c, cudaMemsetAsync, (char *)to + offset, 0, bytes, c->stream);
}

static void write_buffer(struct bolt_device *device, struct bolt_buffer *to, size_t offset, const void *from,
                         size_t bytes)
{
	bolt_cuda_copy_in(cuda_of(device), (char *)to + offset, from, bytes);
}

static int read_buffer(struct bolt_device *device, void *to, const struct bolt_buffer *from, size_t offset,
                       size_t bytes, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);

	CUDA_TRY(c, cudaMemcpyAsync, to, (const char *)from + offset, bytes, cudaMemcpyDeviceToHost, c->stream);
	return bolt_cuda_finish(c, e);
}

/* Returns the number of pages. */
static size_t fill_tables(struct cuda *c, const struct cuda_tables *t)
{
	const struct bolt_batch *batch = c->batch;
	uint32_t pages = 0;

	memcpy(t->span_of_row, c->cpu->span_of_row, batch->rows * sizeof *t->span_of_row);
	for (size_t i = 0; i < batch->pick_count; i++)
		t->picks[i] = batch->picks[i];
	for (int32_t i = 0, given = 0; batch->tokens && i < (int32_t)batch->rows; i++)
		t->tokens[i] = batch->tokens[i] == BOLT_EMBEDDED ? GIVEN_EMBEDDING + given++ : batch->tokens[i];
	for (size_t i = 0; i < batch->span_count; i++) {
		const struct bolt_span *s = &batch->spans[i];
		uint8_t *state = batch->pool ? (uint8_t *)batch->pool + s->state : NULL;
		t->spans[i] = (struct cuda_span){ state,   s->first, s->rows, s->position,   s->kept,
			                          s->role, pages,    s->seed, s->temperature };
		for (size_t page = 0; s->pages && page < howmany(s->position + s->rows, BOLT_PAGE_TOKENS); page++)
			t->pages[pages++] = s->pages[page];
	}
	return pages;
}

/* Each batch has its own tables, whose copy may therefore overtake the launches that are still being recorded. */
static void begin(struct bolt_device *device, const struct bolt_batch *batch)
{
	struct cuda *c = cuda_of(device);
	const struct cuda_tables *pinned = &cuda_get_pinned_tables(c)->batches[c->batches];

	c->batch = batch;
	c->tables = c->device_tables.batches[c->batches++];
	c->prompt_rows = 0;
	for (size_t i = 0; i < batch->span_count; i++)
		c->prompt_rows += batch->spans[i].role == BOLT_PROMPT ? batch->spans[i].rows : 0;
	if (c->prompt_rows || !c->replayable)
		bolt_cuda_flush(c);
	c->replayable = c->prompt_rows == 0;
	bolt_cpu_ops.begin(&c->cpu->device, batch);
	const size_t page_count = fill_tables(c, pinned);
	const size_t bytes = (size_t)((char *)(pinned->pages + page_count) - (char *)pinned->spans);
	if (c->pipeline.is_recording)
		bolt_cuda_defer_tables(c, pinned, page_count);
	else
		CUDA_TRY(c, cudaMemcpyAsync, c->tables.spans, pinned->spans, bytes, cudaMemcpyHostToDevice, c->stream);
}

void bolt_cuda_end_recording(struct cuda *c)
{
	c->replayable = c->pipeline.is_recording = false;
	c->batch = NULL;
	c->batches = 0;
	bolt_cpu_ops.end(&c->cpu->device, &(struct bolt_error){});
}

static int end(struct bolt_device *device, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);

	bolt_cuda_end_recording(c);
	return bolt_cuda_finish(c, e);
}

static void copy(struct bolt_device *device, struct bolt_rows y, struct bolt_rows x, uint32_t width)
{
	struct cuda *c = cuda_of(device);

	bolt_cuda_write_rows(c, cuda_rows(y), bolt_cuda_input(c, &(struct bolt_input){ x }, width));
}

static void embed(struct bolt_device *device, struct bolt_rows y, const struct bolt_matrix *table)
{
	struct cuda *c = cuda_of(device);
	const struct bolt_batch *batch = c->batch;
	const enum bolt_type type = cuda_expands_table(table->type) ? BOLT_F16 : table->type;
	const struct embed_args a = { c->pinned.embedding,
		                      c->pinned.embedded,
		                      cuda_codebooks(c->codebook.entries),
		                      c->tables.tokens,
		                      (const int32_t *)batch->ids,
		                      cuda_rows(y),
		                      type,
		                      table->ins,
		                      bolt_type_bytes(type, table->ins),
		                      (uint32_t)bolt_type_bytes(type, 1024),
		                      cuda_expands_table(table->type) ? 1 : table->scale };
	size_t given = 0;

	for (size_t row = 0; row < batch->rows; row++)
		given += batch->tokens[row] == BOLT_EMBEDDED;
	if (given)
		memcpy(c->pinned.embedded, batch->embeddings, given * table->ins * sizeof(float));
	bolt_cuda_launch(c, &bolt_cuda_embed,
	                 (struct cuda_grid){ batch->rows, howmany(table->ins, 1024), .threads = THREADS,
	                                     .shared_bytes = 4096 + 32 },
	                 &a);
}

static void layer_norm(struct bolt_device *device, const struct bolt_layer_norm *op)
{
	struct cuda *c = cuda_of(device);
	const struct layer_norm_args a = { cuda_rows(op->x),      cuda_rows(op->y), cpu_floats(op->gain),
		                           cpu_floats(op->shift), op->width,        op->epsilon };

	bolt_cuda_launch(c, &bolt_cuda_layer_norm, (struct cuda_grid){ c->batch->rows, .threads = 32 }, &a);
}

static void mamba(struct bolt_device *device, const struct bolt_mamba *op)
{
	struct cuda *c = cuda_of(device);
	const struct mamba_args a = {
		.raw = cuda_rows(op->raw),
		.gate = cuda_rows(op->gate),
		.y = cuda_rows(op->y),
		.taps = cpu_floats(op->taps),
		.conv_bias = cpu_floats(op->conv_bias),
		.dt_bias = cpu_floats(op->dt_bias),
		.a = cpu_floats(op->a),
		.d = cpu_floats(op->d),
		.spans = c->tables.spans,
		.state = op->state,
		.drafts = op->drafts,
		.shape = op->shape,
		.channel_count = (uint32_t)bolt_mamba_channels(&op->shape),
	};
	const struct cuda_grid grid = {
		.x = c->batch->span_count ? op->shape.heads * howmany(op->shape.head_width, SCAN_WIDTH) : 0,
		.y = c->batch->span_count,
		.threads = THREADS,
		.shared_bytes = SCAN_SHARED_BYTES,
	};
	const struct cuda_grid save_grid = { .x = grid.x ? howmany(a.channel_count + op->shape.heads, SAVE_CHANNELS)
		                                         : 0,
		                             .y = grid.y,
		                             .threads = THREADS };

	bolt_cuda_launch(c, &bolt_cuda_scan, grid, &a);
	bolt_cuda_launch(c, &bolt_cuda_save_scan_inputs, save_grid, &a);
}

const struct bolt_ops bolt_cuda_ops = {
	.name = "cuda",
	.overhead = 450 << 20,
	.check = check,
	.scratch_bytes = bolt_cuda_scratch_bytes,
	.matrix_bytes = bolt_cuda_matrix_bytes,
	.bandwidth = bolt_cuda_bandwidth,
	.open = open_device,
	.close = close_device,
	.alloc = bolt_cuda_alloc,
	.zero = zero,
	.write = write_buffer,
	.read = read_buffer,
	.place = bolt_cuda_place,
	.place_table = bolt_cuda_place_table,
	.stage = bolt_cuda_stage,
	.begin = begin,
	.embed = embed,
	.copy = copy,
	.product = bolt_cuda_product,
	.layer_norm = layer_norm,
	.mamba = mamba,
	.attention = bolt_cuda_attention,
	.experts = bolt_cuda_experts,
	.blend = bolt_cuda_blend,
	.trail = bolt_cuda_trail,
	.lattice = bolt_cuda_lattice,
	.end = end,
	.sample = bolt_cuda_sample,
	.start_submission = bolt_cuda_start_submission,
	.submit = bolt_cuda_submit,
	.wait = bolt_cuda_wait,
};
