/* Runs the pass that bolt_engine_add() has built, synchronously or asynchronously, and updates its sequences. */
#include "engine/engine.h"

/* Issues the operations of the drafter and the model.  False if the watcher abandons the pass. */
static bool issue_operations(struct bolt_engine *engine, const struct bolt_watcher *watcher)
{
	struct bolt_drafting *d = engine->drafting;

	if (d)
		bolt_drafting_before(d, &engine->forward);
	if (engine->batch.span_count && !bolt_forward(&engine->forward, &engine->batch, watcher))
		return false;
	if (d)
		bolt_drafting_after(d);
	return true;
}

static void reset_batch(struct bolt_engine *engine)
{
	engine->batch.rows = engine->batch.span_count = engine->batch.pick_count = 0;
	engine->draw_count = engine->embedding_count = 0;
}

static int32_t *get_proposals(const struct bolt_engine *engine)
{
	return engine->drafting ? engine->drafting->proposed : NULL;
}

/* Adds a span's rows to its sequence, or rewinds the sequence if `status` is not 0. */
static void update_sequence(struct bolt_engine *engine, struct bolt_sequence *s, const struct bolt_span *span,
                            int32_t *pass_ids, int status)
{
	const size_t position = s->tokens.count;
	int32_t *ids = pass_ids + span->first;

	for (size_t i = 0; status == 0 && engine->drafting && i < span->rows; i++)
		if (ids[i] <= BOLT_INDIRECT(0))
			ids[i] = engine->drafting->proposed[BOLT_INDIRECT(ids[i])];
	s->unfolded = 0;
	s->drafts.count = 0;
	bolt_ids_add(span->role == BOLT_DRAFT && status == 0 ? &s->drafts : &s->tokens, ids, span->rows);
	if (status != 0) /* with no rows, it was folding the drafts before its position */
		bolt_sequence_rewind(&engine->pool, s, position - (span->rows == 0 && span->kept));
}

int bolt_engine_run(struct bolt_engine *engine, const struct bolt_watcher *watcher, struct bolt_error *e)
{
	const struct bolt_ops *ops = engine->ops;
	struct bolt_drafting *d = engine->drafting;
	int status = issue_operations(engine, watcher) ? 0 : BOLT_ABANDONED;

	if (status == 0)
		status = ops->sample(engine->device, engine->forward.logits, engine->draws, engine->draw_count, e);
	if (ops->end(engine->device, e) < 0)
		status = -1;
	const size_t proposal_count = d ? bolt_drafting_reset_batches(d) : 0;
	if (status == 0 && proposal_count)
		status = ops->read(engine->device, d->proposed, d->pass.proposals, 0,
		                   proposal_count * sizeof *d->proposed, e);
	for (size_t i = 0; i < engine->batch.span_count; i++)
		update_sequence(engine, engine->sequences[i], &engine->spans[i], engine->ids, status);
	reset_batch(engine);
	return status;
}

bool bolt_engine_can_submit(const struct bolt_engine *engine)
{
	return engine->ops->submit && engine->device->ops == engine->ops && !engine->plan.limits.host_experts;
}

/* Returns the number of links: one for each span of the pass in flight, if there is one. */
static size_t build_links(struct bolt_engine *engine)
{
	const struct bolt_pass_record *previous = engine->in_flight;
	const size_t link_count = engine->in_flight_count ? previous->span_count : 0;

	for (size_t i = 0; i < link_count; i++) {
		const struct bolt_span *span = &previous->spans[i];
		const struct bolt_ids *stops = previous->sequences[i] ? previous->sequences[i]->stop_tokens : NULL;
		struct bolt_link *link = &engine->links[i];
		*link = (struct bolt_link){ .first_row = span->first, .row_count = span->rows };
		memcpy(link->tokens, previous->ids + span->first, span->rows * sizeof *link->tokens);
		for (size_t j = 0; stops && j < MIN(stops->count, LEN(link->stop_tokens)); j++)
			link->stop_tokens[link->stop_token_count++] = stops->data[j];
	}
	return link_count;
}

static void record_in_flight(struct bolt_engine *engine)
{
	struct bolt_pass_record *pass = &engine->in_flight[engine->in_flight_count++];

	pass->span_count = engine->batch.span_count;
	pass->draw_count = engine->draw_count;
	memcpy(pass->ids, engine->ids, engine->batch.rows * sizeof *pass->ids);
	for (uint32_t i = 0; i < engine->batch.span_count; i++) {
		const struct bolt_span span = pass->spans[i] = engine->spans[i];
		struct bolt_sequence *s = pass->sequences[i] = engine->sequences[i];
		s->in_flight = (typeof(s->in_flight)){
			.pass_count = s->in_flight.pass_count + 1,
			.link = 1 + i,
			.row_count = span.rows,
			.draft_row_count = span.role == BOLT_DRAFT ? span.rows : 0,
		};
	}
}

void bolt_engine_submit(struct bolt_engine *engine)
{
	engine->ops->start_submission(engine->device);
	issue_operations(engine, NULL);
	const struct bolt_submission submission = {
		.links = engine->links,
		.link_count = build_links(engine),
		.logits = engine->forward.logits,
		.draws = engine->draws,
		.draw_count = engine->draw_count,
		.ids = engine->batch.ids,
		.id_count = engine->drafting ? bolt_drafting_reset_batches(engine->drafting) : 0,
	};
	engine->ops->submit(engine->device, &submission);
	record_in_flight(engine);
	reset_batch(engine);
}

/* Repeats on the host what the device has derived from `link` for the sequence's span in the next pass. */
static void resolve_link(struct bolt_engine *engine, struct bolt_sequence *s, const struct bolt_link *link)
{
	const struct bolt_pass_record *next = &engine->in_flight[1];
	const int32_t *sampled = engine->in_flight->draw_count ? engine->sampled : NULL;
	const uint32_t accepted_count = bolt_link_count_accepted(link, sampled, get_proposals(engine));
	int32_t *first_token = &next->ids[next->spans[s->in_flight.link - 1].first];

	if (s->drafts.count)
		bolt_ids_add(&s->tokens, s->drafts.data, accepted_count);
	if (*first_token == BOLT_LAST_SAMPLED)
		*first_token = engine->sampled[link->first_row + accepted_count - 1];
}

int bolt_engine_wait(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_pass_record pass = engine->in_flight[0];
	const int status = engine->ops->wait(engine->device, engine->sampled, get_proposals(engine), e);

	for (size_t i = 0; i < pass.draw_count; i++)
		engine->draws[i].drawn = (struct bolt_choice){ .token = engine->sampled[i] };
	for (size_t i = 0; i < pass.span_count; i++) {
		struct bolt_sequence *s = pass.sequences[i];
		if (!s)
			continue;
		update_sequence(engine, s, &pass.spans[i], pass.ids, status);
		if (--s->in_flight.pass_count == 0)
			s->in_flight = (typeof(s->in_flight)){};
		else if (status == 0)
			resolve_link(engine, s, &engine->links[i]);
	}
	engine->in_flight[0] = engine->in_flight[1];
	engine->in_flight[1] = pass;
	engine->in_flight_count--;
	return status;
}

void bolt_engine_discard_rows(struct bolt_engine *engine, struct bolt_sequence *s)
{
	for (size_t pass = 0; pass < engine->in_flight_count; pass++)
		for (size_t i = 0; i < engine->in_flight[pass].span_count; i++)
			if (engine->in_flight[pass].sequences[i] == s)
				engine->in_flight[pass].sequences[i] = NULL;
	s->in_flight = (typeof(s->in_flight)){};
}
