/*
 * A round of a reply: its pending token and some drafts go through the model together, and a token is drawn from each
 * row for as long as the drafts are what was drawn.  The draws are those that a token at a time would have made.
 */
#include "engine/scheduler.h"

uint32_t bolt_draft_rows(uint32_t sequences)
{
	return sequences <= 4 ? BOLT_MAX_DRAFT_ROWS : sequences <= 8 ? 2 * BOLT_BLOCK_ROWS : BOLT_BLOCK_ROWS;
}

static bool is_replying(const struct bolt_request *r)
{
	return r->admitted && r->timing.new_tokens && r->tokens.count == r->sequence->tokens.count + 1;
}

/* Drafts never run past the reply's limit, and never take memory from another request. */
static uint32_t room_for_drafts(struct bolt_engine *engine, struct bolt_request *r)
{
	const uint32_t in_flight_count = r->sequence->in_flight.row_count;
	const size_t token_count = r->tokens.count + in_flight_count;
	const uint32_t left = r->sampler.settings.max_tokens - (uint32_t)r->timing.new_tokens - in_flight_count;
	const uint32_t room = MIN(left, MAX(engine->plan.limits.draft_rows, 1u)) - 1;

	if (bolt_sequence_reserve(&engine->pool, r->sequence, token_count + room))
		return room;
	return (uint32_t)(r->sequence->pages.count * BOLT_PAGE_TOKENS - token_count);
}

void bolt_round_choose(struct bolt_scheduler *s)
{
	s->bid_count = 0;
	for (struct bolt_request *r = s->requests; r; r = r->next) {
		r->bid = is_replying(r) ? &s->bids[s->bid_count] : NULL;
		if (r->bid)
			bolt_guesser_bid(&r->guesser, &s->bids[s->bid_count++], room_for_drafts(s->engine, r));
	}
	bolt_policy_choose(&s->policy, s->bids, s->bid_count);
}

static struct bolt_draw draw_for(struct bolt_request *r, uint32_t row, size_t position)
{
	return bolt_sampler_draw(&r->sampler, r->first_pick + row, (uint32_t)position);
}

static void add_draws(struct bolt_engine *engine, struct bolt_request *r, uint32_t first_pick, uint32_t draw_count)
{
	const uint32_t position = (uint32_t)r->tokens.count + r->sequence->in_flight.row_count;

	for (uint32_t i = 0; i < draw_count; i++) {
		struct bolt_draw *draw = &engine->draws[engine->draw_count++];
		*draw = bolt_sampler_draw(&r->sampler, first_pick + i, position + i);
		draw->link = r->sequence->in_flight.link;
	}
}

void bolt_round_add_draws(struct bolt_engine *engine, struct bolt_request *r, uint32_t rows)
{
	r->first_draw = (uint32_t)engine->draw_count;
	r->draws = rows;
	add_draws(engine, r, r->first_pick, rows);
}

/* Adds the pending token and the bid's drafts, and returns their first pick.  A queued round is all provisional. */
static uint32_t add_rows(struct bolt_engine *engine, struct bolt_request *r, const struct bolt_bid *bid,
                         uint32_t *first_proposal)
{
	const bool is_queued = r->sequence->in_flight.link;
	const uint32_t row_count = 1 + bid->count;
	int32_t ids[BOLT_MAX_DRAFT_ROWS] = { is_queued ? BOLT_LAST_SAMPLED : r->tokens.data[r->tokens.count - 1] };

	if (bid->from_drafter)
		*first_proposal = bolt_drafting_ask(engine->drafting, r->sequence, *ids, &r->settings.sampling);
	for (size_t i = 0; i < bid->count; i++)
		ids[1 + i] = bid->from_drafter ? BOLT_INDIRECT(*first_proposal + i) : bid->offer.ids[i];
	r->sequence->horizon = 0;
	r->sequence->stop_tokens = bolt_sampler_get_stop_tokens(&r->sampler);
	return bolt_engine_add(engine, r->sequence, ids, row_count, bid->count || is_queued ? BOLT_DRAFT : BOLT_REPLY,
	                       row_count);
}

void bolt_round_add(struct bolt_scheduler *s, struct bolt_request *r)
{
	struct bolt_engine *engine = s->engine;

	r->rows = 1 + r->bid->count;
	r->first_pick = add_rows(engine, r, r->bid, &r->first_proposal);
	bolt_round_add_draws(engine, r,
	                     bolt_engine_on_card(engine) && bolt_sampler_draws_ahead(&r->sampler) ? r->rows : 1);
}

bool bolt_round_can_submit(const struct bolt_scheduler *s)
{
	for (const struct bolt_request *r = s->requests; r; r = r->next)
		if (r->admitted && !(r->bid && bolt_sampler_is_unconstrained(&r->sampler)))
			return false;
	return !s->is_synchronous && bolt_engine_can_submit(s->engine);
}

/*
 * A queued round commits the accepted rows of the round in flight and overwrites its logits.  So the host must not need
 * to resample, nor to stop between those rows for any reason other than a stop token, which the device detects.
 */
static bool can_queue_round(const struct bolt_request *r)
{
	const struct bolt_ids *stops = r->sequence->stop_tokens;
	const bool may_stop_on_host = r->has_stop_condition || (stops && stops->count > BOLT_MAX_STOP_TOKENS);

	return bolt_sampler_is_within_limits(&r->sampler, r->rows) && (r->rows == 1 || !may_stop_on_host);
}

/*
 * Prompt lookup needs the tokens in flight, so a queued round cannot use it.  Its proposal for the current round
 * predicts its value in the next.  False if that exceeds the cost of synchronizing.
 */
static bool choose_queued_drafts(struct bolt_scheduler *s)
{
	constexpr float synchronization_cost = 0.05f; /* in tokens for each request */
	struct bolt_bid *const bids = s->queued_bids;
	float lookup_gain = 0;

	bolt_policy_choose(&s->policy, bids, s->bid_count);
	for (struct bolt_bid *bid = bids; bid < bids + s->bid_count; bid++) {
		bid->offer.count = bid->from_drafter ? 0 : bid->count;
		lookup_gain += bolt_offer_worth(&bid->offer);
		bid->offer.count = 0;
	}
	bolt_policy_choose(&s->policy, bids, s->bid_count);
	return lookup_gain <= synchronization_cost * (float)s->bid_count;
}

static struct bolt_bid *get_queued_bid(const struct bolt_scheduler *s, const struct bolt_request *r)
{
	return &s->queued_bids[r->bid - s->bids];
}

bool bolt_round_queue_next(struct bolt_scheduler *s)
{
	struct bolt_engine *engine = s->engine;

	for (struct bolt_request *r = s->requests; r && r->bid; r = r->next) {
		if (!can_queue_round(r) ||
		    !bolt_sequence_reserve(&engine->pool, r->sequence, r->tokens.count + r->rows))
			return false;
	}
	for (struct bolt_request *r = s->requests; r && r->bid; r = r->next)
		bolt_guesser_bid(&r->guesser, get_queued_bid(s, r), room_for_drafts(engine, r));
	if (!choose_queued_drafts(s))
		return false;
	for (struct bolt_request *r = s->requests; r && r->bid; r = r->next) {
		const struct bolt_bid *bid = get_queued_bid(s, r);
		r->queued.first_row = add_rows(engine, r, bid, &r->queued.first_proposal);
		add_draws(engine, r, r->queued.first_row, 1 + bid->count);
	}
	bolt_engine_submit(engine);
	return true;
}

void bolt_round_promote_queued(struct bolt_scheduler *s)
{
	memcpy(s->bids, s->queued_bids, s->bid_count * sizeof *s->bids);
	for (struct bolt_request *r = s->requests; r && r->bid; r = r->next) {
		r->rows = r->draws = 1 + r->bid->count;
		r->first_pick = r->first_draw = r->queued.first_row;
		r->first_proposal = r->queued.first_proposal;
	}
}

int bolt_fail_damaged(const struct bolt_engine *engine, struct bolt_error *e)
{
	return bolt_fail(e, "%s: damaged: the model gives logits that are not finite", engine->store->path);
}

static int sample(struct bolt_engine *engine, struct bolt_draw *draw, struct bolt_error *e)
{
	return engine->ops->sample(engine->device, engine->forward.logits, draw, 1, e);
}

static int give_token(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_draw draw, struct bolt_error *e)
{
	const bool thought = r->sampler.thinking;

	if (draw.drawn.token < 0)
		return bolt_fail_damaged(s->engine, e);
	if (bolt_sampler_objects(&r->sampler, &draw) && sample(s->engine, &draw, e) < 0)
		return -1;
	const int32_t token = (r->drawn = draw.drawn).token;
	if (token < 0 || !bolt_sampler_accept(&r->sampler, token)) {
		r->finish = token < 0 ? BOLT_STUCK : BOLT_STOPPED;
		return 0;
	}
	if (r->timing.new_tokens++ == 0)
		r->first_token = bolt_now();
	r->timing.decode_seconds = bolt_now() - r->first_token;
	bolt_ids_push(&r->tokens, token);
	if (r->tokens.failed)
		return bolt_fail_memory(e);
	bolt_guesser_advance(&r->guesser, &s->policy, token, thought && !r->sampler.thinking);
	if (r->on_token && !r->on_token(r, token))
		r->finish = BOLT_STOPPED;
	else if (r->timing.new_tokens == r->sampler.settings.max_tokens)
		r->finish = r->timing.new_tokens == r->settings.max_tokens ? BOLT_LENGTH : BOLT_CONTEXT_FULL;
	return 0;
}

int bolt_round_deliver(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e)
{
	struct bolt_engine *engine = s->engine;
	const struct bolt_ids *rows = &r->sequence->drafts; /* the pending token, then the drafts; empty without any */
	uint32_t used = 0;

	if (r->bid && r->bid->from_drafter)
		bolt_guesser_expect(&r->guesser, engine->drafting->proposed + r->first_proposal);
	do {
		struct bolt_draw draw = draw_for(r, used, r->tokens.count);
		if (used < r->draws)
			draw.drawn = engine->draws[r->first_draw + used].drawn;
		if ((used >= r->draws && sample(engine, &draw, e) < 0) || give_token(s, r, draw, e) < 0)
			return -1;
		used++;
	} while (used < rows->count && r->finish == BOLT_RUNNING &&
	         rows->data[used] == r->tokens.data[r->tokens.count - 1]);

	r->timing.rounds += r->bid != NULL;
	r->timing.drafted += r->bid ? r->bid->count : 0;
	r->timing.accepted += used - 1;
	if (rows->count && !r->sequence->in_flight.link)
		bolt_sequence_keep(r->sequence, used);
	return 0;
}
