/*
 * Asynchronous passes.  The stream alternates between the exchange kernel and a recorded launch list.  That kernel
 * exports one pass's results to pinned memory, uploads the next pass's tables, and patches them from those results.  So
 * the tables keep their device addresses, and are immutable while a list runs.
 */
#include "kernels/cuda/host.h"

void bolt_cuda_start_submission(struct bolt_device *device)
{
	cuda_of(device)->pipeline.is_recording = true;
}

/* Every table is padded to a multiple of the vector size. */
static void add_segment(struct cuda *c, void *destination, const void *source, size_t bytes)
{
	struct exchange_args *a = &c->pipeline.exchange;
	const uint32_t start_offset = a->vector_count;

	a->vector_count += (uint32_t)howmany(bytes, 16);
	a->segments[c->pipeline.segment_count++] = (struct cuda_segment){
		.destination = destination,
		.source = source,
		.start_offset = start_offset,
		.end_offset = a->vector_count,
	};
}

static void add_patch(struct cuda *c, uint32_t link, struct cuda_patch patch)
{
	patch.link_index = link - 1;
	if (link)
		cuda_get_pinned_tables(c)->patches[c->pipeline.exchange.patch_count++] = patch;
}

void bolt_cuda_defer_tables(struct cuda *c, const struct cuda_tables *pinned, size_t page_count)
{
	const struct bolt_batch *batch = c->batch;
	const struct cuda_tables *t = &c->tables;

	add_segment(c, t->spans, pinned->spans, batch->span_count * sizeof *t->spans);
	add_segment(c, t->span_of_row, pinned->span_of_row, batch->rows * sizeof *t->span_of_row);
	add_segment(c, t->picks, pinned->picks, batch->pick_count * sizeof *t->picks);
	add_segment(c, t->tokens, pinned->tokens, batch->rows * sizeof *t->tokens);
	add_segment(c, t->pages, pinned->pages, page_count * sizeof *t->pages);
	for (size_t i = 0; i < batch->span_count; i++) {
		const struct bolt_span *span = &batch->spans[i];
		const bool is_sampled = batch->tokens && batch->tokens[span->first] == BOLT_LAST_SAMPLED;
		add_patch(c, span->link,
		          (struct cuda_patch){ .span = &t->spans[i],
		                               .token = is_sampled ? &t->tokens[span->first] : NULL });
	}
}

static void record_sampling(struct cuda *c, const struct bolt_submission *s)
{
	struct cuda_draw *pinned = (struct cuda_draw *)cuda_get_pinned_tables(c)->draws;
	struct cuda_draw *draws = (struct cuda_draw *)c->device_tables.draws;

	for (size_t i = 0; i < s->draw_count; i++) {
		const struct bolt_draw *d = &s->draws[i];
		pinned[i] = bolt_cuda_convert_draw(c, cuda_rows(s->logits), d);
		add_patch(c, d->link,
		          (struct cuda_patch){ .draw = &draws[i], .seed = d->sampling.seed, .position = d->position });
	}
	add_segment(c, draws, pinned, s->draw_count * sizeof *draws);
	for (size_t i = 0; i < s->draw_count; i += DRAW_WAVE)
		bolt_cuda_launch_sampling(c, draws + i, c->pipeline.drawn + i,
		                          (uint32_t)MIN(s->draw_count - i, DRAW_WAVE));
}

/* Goes directly into the stream, ahead of any recorded launches. */
static void launch_exchange(struct cuda *c)
{
	struct cuda_pipeline *p = &c->pipeline;
	struct exchange_args *a = &p->exchange;
	const struct cuda_grid grid = { .x = 1,
		                        .threads = EXCHANGE_THREADS,
		                        .shared_bytes = a->draw_count * sizeof(int32_t) };

	a->drawn = p->drawn;
	a->host_sampled = c->pinned.sampled;
	a->host_ids = c->pinned.ids;
	a->links = c->device_tables.links;
	a->patches = c->device_tables.patches;
	/* Kernels read the tables before they wait for their predecessor, so this launch must not overlap another. */
	c->after_kernel = false;
	bolt_cuda_launch(c, &bolt_cuda_exchange, grid, a);
	c->after_kernel = false;
	if (p->in_flight_count)
		CUDA_TRY(c, cudaEventRecord, p->exported, c->stream);
	p->exported_draw_count = a->draw_count;
	p->exported_id_count = a->id_count;
	p->segment_count = 0;
	*a = (struct exchange_args){};
}

void bolt_cuda_submit(struct bolt_device *device, const struct bolt_submission *submission)
{
	struct cuda *c = cuda_of(device);
	struct cuda_pipeline *p = &c->pipeline;
	const struct cuda_pass_tables *pinned = cuda_get_pinned_tables(c);

	record_sampling(c, submission);
	for (size_t i = 0; i < submission->link_count; i++)
		pinned->links[i] = submission->links[i];
	add_segment(c, c->device_tables.links, pinned->links, submission->link_count * sizeof *pinned->links);
	add_segment(c, c->device_tables.patches, pinned->patches, p->exchange.patch_count * sizeof *pinned->patches);
	bolt_cuda_end_recording(c);
	launch_exchange(c);
	bolt_cuda_flush(c);
	p->exchange.draw_count = (uint32_t)submission->draw_count;
	p->exchange.ids = (const int32_t *)submission->ids;
	p->exchange.id_count = (uint32_t)submission->id_count;
	p->slot = (p->slot + 1) % BOLT_MAX_IN_FLIGHT;
	p->in_flight_count++;
}

int bolt_cuda_wait(struct bolt_device *device, int32_t *sampled, int32_t *ids, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);
	struct cuda_pipeline *p = &c->pipeline;

	if (p->in_flight_count == 1) /* no later submit() has exported the results */
		launch_exchange(c);
	p->in_flight_count--;
	CUDA_TRY(c, cudaEventSynchronize, p->exported);
	for (size_t i = 0; i < p->exported_draw_count; i++)
		sampled[i] = c->pinned.sampled[i];
	for (size_t i = 0; i < p->exported_id_count; i++)
		ids[i] = c->pinned.ids[i];
	return bolt_cuda_check_pass(c, e);
}
