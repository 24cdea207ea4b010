#include "engine/drafting.h"

#include <stdlib.h>

static const struct bolt_drafter_shape *shape_of(const struct bolt_drafting *d)
{
	return &d->pass.forward->model->drafter->shape;
}

static void lay_out(struct bolt_drafting *d, struct bolt_buffer *pool)
{
	const struct bolt_drafter_shape *s = shape_of(d);

	d->pass.taps.stride = bolt_stride_for((size_t)s->tap_count * s->hidden);
	for (size_t i = 0; i < s->tap_count; i++)
		d->taps[i] =
		        (struct bolt_tap){ s->taps[i], { d->pass.taps.buffer, i * s->hidden, d->pass.taps.stride } };
	for (uint32_t i = 0; i < LEN(d->block_picks); i++) {
		d->block_tokens[i / BOLT_SLOTS][i % BOLT_SLOTS + 1] = (int32_t)s->mask;
		d->block_picks[i] = i / BOLT_SLOTS * BOLT_BLOCK_ROWS + i % BOLT_SLOTS + 1;
	}
	for (size_t i = 0; i < LEN(d->node_tokens); i++)
		d->node_tokens[i] = BOLT_INDIRECT(i);
	d->blocks = (struct bolt_batch){
		.spans = d->block_spans, .tokens = (int32_t *)d->block_tokens, .picks = d->block_picks, .pool = pool
	};
	d->nodes = (struct bolt_batch){ .spans = d->node_spans, .tokens = d->node_tokens, .ids = d->pass.candidates };
	d->context = (struct bolt_batch){ .spans = d->context_spans, .picks = d->context_picks, .pool = pool };
}

struct bolt_drafting *bolt_drafting_open(const struct bolt_plan *plan, const struct bolt_forward *forward,
                                         struct bolt_buffer *pool, struct bolt_error *e)
{
	struct bolt_drafting *d = bolt_alloc(1, sizeof *d, e);
	struct bolt_device *device = forward->device;

	if (!d || !(d->pass.taps.buffer = device->ops->alloc(device, plan->tap_bytes, e)) ||
	    !(d->pass.candidates = device->ops->alloc(device, sizeof d->node_tokens, e)) ||
	    !(d->pass.proposals = device->ops->alloc(device, sizeof d->proposed, e)) ||
	    !(d->context_spans = bolt_alloc(plan->limits.spans, sizeof *d->context_spans, e)) ||
	    !(d->context_picks = bolt_alloc(plan->limits.rows, sizeof *d->context_picks, e))) {
		bolt_drafting_close(d);
		return NULL;
	}
	d->pass.forward = forward;
	d->pass.sequences = plan->drafters;
	lay_out(d, pool);
	return d;
}

void bolt_drafting_close(struct bolt_drafting *d)
{
	if (!d)
		return;
	free(d->context_spans);
	free(d->context_picks);
	free(d);
}

uint32_t bolt_drafting_ask(struct bolt_drafting *d, const struct bolt_sequence *s, int32_t pending,
                           const struct bolt_sampling *sampling)
{
	const uint32_t index = d->blocks.span_count++;
	struct bolt_span span = {
		.first = d->blocks.rows,
		.rows = BOLT_BLOCK_ROWS,
		.position = bolt_sequence_get_next_position(s),
		.role = BOLT_DRAFT,
		.state = s->state,
		.temperature = sampling->temperature,
		.seed = sampling->seed,
		.link = s->in_flight.link,
	};

	d->block_tokens[index][0] = pending;
	d->block_spans[index] = span;
	d->blocks.rows += BOLT_BLOCK_ROWS;
	d->blocks.pick_count += BOLT_SLOTS;
	span.first = d->nodes.rows;
	d->nodes.rows += span.rows = BOLT_NODES;
	d->node_spans[d->nodes.span_count++] = span;
	return index * BOLT_SLOTS;
}

void bolt_drafting_follow(struct bolt_drafting *d, const struct bolt_span *span, size_t horizon)
{
	const size_t end = span->position + span->rows, until = MAX(horizon, end), window = shape_of(d)->window;
	/* Any draft row may turn out to be the last. */
	const size_t from = span->role == BOLT_DRAFT ? span->position : MAX(span->position, until - MIN(until, window));
	struct bolt_batch *b = &d->context;

	if (from >= end)
		return;
	d->context_spans[b->span_count++] = (struct bolt_span){
		.first = b->rows,
		.rows = (uint32_t)(end - from),
		.position = (uint32_t)from,
		.role = span->role,
		.state = span->state,
		.link = span->link,
	};
	for (size_t at = from; at < end; at++)
		d->context_picks[b->rows++] = (uint32_t)(span->first + at - span->position);
	b->pick_count = b->rows;
}

void bolt_drafting_before(struct bolt_drafting *d, struct bolt_forward *forward)
{
	forward->taps = d->taps;
	forward->tap_count = d->context.rows ? shape_of(d)->tap_count : 0;
	if (d->blocks.rows)
		bolt_drafter_propose(&d->pass, &d->blocks, &d->nodes);
}

void bolt_drafting_after(struct bolt_drafting *d)
{
	if (d->context.rows)
		bolt_drafter_read(&d->pass, &d->context);
}

size_t bolt_drafting_reset_batches(struct bolt_drafting *d)
{
	struct bolt_batch *const batches[] = { &d->blocks, &d->nodes, &d->context };
	const size_t proposal_count = d->blocks.pick_count;

	for (size_t i = 0; i < LEN(batches); i++)
		batches[i]->rows = batches[i]->span_count = batches[i]->pick_count = 0;
	return proposal_count;
}
