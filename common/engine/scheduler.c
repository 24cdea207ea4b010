#include "engine/scheduler.h"

#include <math.h>
#include <stdlib.h>

int bolt_scheduler_open(struct bolt_scheduler *s, struct bolt_engine *engine, struct bolt_error *e)
{
	*s = (struct bolt_scheduler){ engine, .progress = { "reading" }, .looking = { "looking" } };
	bolt_policy_start(&s->policy, bolt_engine_on_card(engine), engine->plan.reply_rows - engine->plan.limits.spans,
	                  engine->plan.drafters);
	s->bids = bolt_alloc(engine->plan.limits.spans, sizeof *s->bids, e);
	s->queued_bids = bolt_alloc(engine->plan.limits.spans, sizeof *s->queued_bids, e);
	s->logits = bolt_alloc(engine->plan.limits.vocab, sizeof *s->logits, e);
	return s->bids && s->queued_bids && s->logits ? 0 : -1;
}

void bolt_scheduler_close(struct bolt_scheduler *s)
{
	bolt_ids_free(&s->last_prompt);
	free(s->bids);
	free(s->queued_bids);
	free(s->logits);
	free(s->trie.twigs);
}

static bool wants_reply(const struct bolt_request *r)
{
	return r->settings.max_tokens > 0;
}

int bolt_request_check(const struct bolt_engine *engine, const struct bolt_request *r, struct bolt_error *e)
{
	size_t count = r->tokens.count;
	uint32_t context = engine->plan.context;
	bool short_of_memory = !engine->options.plan.context && context < engine->model->shape.context;

	if (count == 0)
		return bolt_fail(e, "the prompt is empty");
	if (count + wants_reply(r) > context)
		return bolt_fail(e, "the prompt of %zu tokens %s the context of %u%s", count,
		                 count > context ? "is longer than" : "leaves no room for a reply in", context,
		                 short_of_memory ? ", which is all that memory allows" : "");
	return 0;
}

bool bolt_error_is_length(const char *message)
{
	return bolt_str_starts(bolt_str(message), "the prompt of ");
}

int bolt_scheduler_submit(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e)
{
	struct bolt_engine *engine = s->engine;
	struct bolt_request **last = &s->requests;

	if (bolt_request_check(engine, r, e) < 0 || bolt_engine_load(engine, e) < 0)
		return -1;
	if (r->settings.grammar && !s->trie.twigs && bolt_trie_build(&s->trie, engine->vocab, e) < 0)
		return -1;
	if (bolt_sampler_start(&r->sampler, &r->settings, engine->vocab, &s->trie, engine->plan.limits.vocab,
	                       &r->tokens, engine->plan.context - (uint32_t)r->tokens.count, e) < 0) {
		bolt_sampler_free(&r->sampler);
		return -1;
	}
	if (!r->sequence)
		r->sequence = &r->own;
	size_t reusable = MIN(bolt_ids_common(&r->sequence->tokens, &r->tokens), r->tokens.count - wants_reply(r));
	bolt_sequence_rewind(&engine->pool, r->sequence, r->on_logits ? 0 : reusable);
	bolt_guesser_start(&r->guesser, &r->tokens, wants_reply(r) && !bolt_draft_is(&engine->options, "off"),
	                   r->prediction);
	r->timing = bolt_engine_timing(engine);
	r->timing.seed = r->settings.sampling.seed;
	r->timing.prompt_tokens = r->tokens.count;
	r->timing.cached_tokens = r->sequence->tokens.count;
	while (*last)
		last = &(*last)->next;
	*last = r;
	s->count++;
	s->needs_admission = true;
	return 0;
}

/* Takes the finished requests out of the line. */
static void sweep(struct bolt_scheduler *s)
{
	static const char *const names[] = { "", "stop", "length", "context", "interrupted", "stuck", "failed" };

	for (struct bolt_request **at = &s->requests, *r; (r = *at);) {
		if (r->finish == BOLT_RUNNING && r->cancelled)
			r->finish = BOLT_INTERRUPTED;
		if (r->finish == BOLT_RUNNING) {
			at = &r->next;
			continue;
		}
		r->timing.finish = names[r->finish];
		bolt_sampler_free(&r->sampler);
		bolt_guesser_free(&r->guesser);
		*at = r->next;
		s->count--;
		s->needs_admission = true;
		bolt_engine_discard_rows(s->engine, r->sequence);

		/* Its owner need not wait for the snapshot. */
		struct bolt_sequence own = r->own, *sequence = r->sequence == &r->own ? &own : r->sequence;
		const bool kept = r->keeps_end && sequence->tokens.count > r->saved;
		r->own = (struct bolt_sequence){ 0 };
		if (r->on_finish)
			r->on_finish(r);
		if (kept)
			bolt_prefix_keep_end(s, sequence);
		bolt_sequence_release(&s->engine->pool, &own);
	}
}

/* `failure` is the error of the pass, or NULL after an interrupt. */
static void finish_all(struct bolt_scheduler *s, const struct bolt_error *failure)
{
	bolt_progress_end(&s->progress);
	bolt_progress_end(&s->looking);
	for (struct bolt_request *r = s->requests; r; r = r->next) {
		r->finish = BOLT_INTERRUPTED;
		if (failure)
			r->error = *failure;
	}
	sweep(s);
}

/* The newest request after this one that holds memory. */
static struct bolt_request *newest_holder(const struct bolt_request *oldest)
{
	struct bolt_request *newest = NULL;

	for (struct bolt_request *r = oldest->next; r; r = r->next)
		if (r->sequence->has_state)
			newest = r;
	return newest;
}

/* Gives room for their tokens to as many requests as will fit, oldest first, parking the newest to make it. */
static int admit(struct bolt_scheduler *s, struct bolt_error *e)
{
	bool room = true;
	size_t count = 0;

	s->needs_admission = false;
	for (struct bolt_request *r = s->requests; r; r = r->next) {
		room &= count++ < s->engine->plan.limits.spans;
		while (room && !bolt_sequence_reserve(&s->engine->pool, r->sequence, r->tokens.count)) {
			struct bolt_request *newest = newest_holder(r);
			room = newest;
			if (newest && bolt_sequence_park(&s->engine->pool, newest->sequence, e) < 0)
				return -1;
		}
		r->admitted = room;
	}
	return s->requests && !s->requests->admitted ? bolt_fail_memory(e) : 0;
}

static size_t unread(const struct bolt_request *r)
{
	return r->tokens.count - r->sequence->tokens.count;
}

/* Adds a request's share of the next pass, and takes that from the rows and the picks that are left. */
static void add_prompt(struct bolt_scheduler *s, struct bolt_request *r, uint32_t *rows, uint32_t *picks)
{
	struct bolt_engine *engine = s->engine;

	if (!r->reading || r->rows)
		return;
	const size_t read = r->sequence->tokens.count, stop = bolt_prefix_next_stop(s, r);
	const size_t end =
	        MIN(read < r->snapshot_at && engine->plan.snapshot_bytes ? r->snapshot_at : r->tokens.count, stop);
	const struct bolt_showing *unseen = bolt_media_pending(r->media, read);
	if (unseen && unseen->at < end && unseen->at < read + *rows) {
		*rows = r->on_logits ? 0 : *rows; /* logits come in the order of the requests */
		return;
	}
	if (!(r->rows = (uint32_t)MIN(end - read, r->on_logits ? MIN(*rows, *picks + 1) : *rows)))
		return;
	const bool draws = wants_reply(r) && r->rows == unread(r);
	const uint32_t picked = r->on_logits ? r->rows : draws;
	r->sequence->horizon = end;
	r->first_pick = bolt_engine_add(engine, r->sequence, r->tokens.data + read, r->rows, BOLT_PROMPT, picked);
	if (r->media && r->media->count)
		bolt_engine_show(engine, r->media);
	r->first_pick += picked - draws; /* that of the draw, or else the one after its last */
	bolt_round_add_draws(engine, r, draws);
	r->started = r->started > 0 ? r->started : bolt_now();
	*rows -= r->rows;
	*picks -= MAX(picked, 1u) - 1;
}

static int give_logits(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e)
{
	for (uint32_t row = 0; row < r->rows; row++) {
		int finite = true;
		if (bolt_engine_read_logits(s->engine, s->logits, r->first_pick + r->draws - r->rows + row, e) < 0)
			return -1;
		for (size_t i = 0; i < s->engine->plan.limits.vocab; i++)
			finite &= fabsf(s->logits[i]) < INFINITY;
		if (!finite)
			return bolt_fail_damaged(s->engine, e);
		r->on_logits(r, s->logits);
	}
	return 0;
}

/* Returns how many tokens the replies got. */
static ssize_t deliver(struct bolt_scheduler *s, struct bolt_error *e)
{
	ssize_t tokens = 0;

	for (struct bolt_request *r = s->requests; r; r = r->next) {
		const size_t before = r->tokens.count;
		if (r->rows && r->timing.new_tokens == 0)
			r->timing.prefill_seconds = bolt_now() - r->started;
		if (r->rows && !r->bid && r->sequence->tokens.count == r->snapshot_at &&
		    bolt_sequence_snapshot(&s->engine->pool, r->sequence, e) < 0)
			return -1;
		if (r->rows && !r->bid)
			bolt_prefix_note_prompt(s, r);
		if ((r->on_logits && !r->bid && give_logits(s, r, e) < 0) ||
		    (r->draws && bolt_round_deliver(s, r, e) < 0))
			return -1;
		if (!wants_reply(r) && unread(r) == 0)
			r->finish = BOLT_STOPPED;
		tokens += r->bid ? (ssize_t)(r->tokens.count - before) : 0;
	}
	return tokens;
}

/* The bar follows the oldest request, so that it never runs over that one's reply. */
static bool watch(void *scheduler, double done)
{
	struct bolt_scheduler *s = scheduler;
	const struct bolt_request *r = s->requests;

	if (!s->quiet && r->timing.new_tokens == 0)
		bolt_progress_update(&s->progress, (double)r->sequence->tokens.count + done * r->rows,
		                     (double)r->tokens.count);
	return !s->interrupt;
}

/* Beside replies a chunk may take a few of their rounds, and by itself a few seconds. */
static uint32_t chunk_rows(const struct bolt_scheduler *s)
{
	const uint32_t chunk = s->engine->options.plan.chunk;
	const double seconds = s->bid_count ? fmax(0.1, 5 * s->policy.seconds) : 3;

	if (!s->responsive)
		return chunk;
	return (uint32_t)fmin(chunk, s->seconds_per_row > 0 ? fmax(16, seconds / s->seconds_per_row) : 64);
}

/* Returns the request with least left to read, if an older one has several times more. */
static struct bolt_request *find_readers(struct bolt_scheduler *s)
{
	struct bolt_request *oldest = NULL, *shortest = NULL;

	for (struct bolt_request *r = s->requests; r; r = r->next) {
		r->rows = r->draws = 0;
		if (!(r->reading = r->admitted && !r->bid && bolt_prefix_start(s, r)))
			continue;
		oldest = oldest ? oldest : r;
		shortest = !shortest || unread(r) < unread(shortest) ? r : shortest;
	}
	return s->responsive && shortest && 2 * unread(shortest) < unread(oldest) ? shortest : NULL;
}

/* The oldest request whose next chunk has a medium in it that has yet to be encoded gets a step of that. */
static bool look(struct bolt_scheduler *s)
{
	for (struct bolt_request *r = s->requests; r; r = r->next) {
		const size_t read = r->sequence->tokens.count;
		const struct bolt_showing *unseen = r->reading ? bolt_media_pending(r->media, read) : NULL;
		if (!unseen || unseen->at >= read + s->engine->options.plan.chunk)
			continue;
		const double start = bolt_now(), tokens = (double)unseen->medium->tokens,
		             done = bolt_engine_look(s->engine, unseen->medium, &r->error);
		r->started = r->started > 0 ? r->started : start;
		r->timing.vision_seconds += bolt_now() - start;
		if (done < 0) {
			r->finish = BOLT_FAILED;
			r->reading = false;
		}
		if (done < 0 || done == 1)
			bolt_progress_end(&s->looking);
		else if (!s->quiet && r == s->requests)
			bolt_progress_update(&s->looking, done * tokens, tokens);
		return true;
	}
	return false;
}

/* `seconds` is the pass's duration, or 0 if it had prompt rows. */
static int complete_pass(struct bolt_scheduler *s, double seconds, struct bolt_error *e)
{
	const ssize_t token_count = deliver(s, e);

	if (token_count >= 0)
		bolt_policy_learn(&s->policy, s->bids, s->bid_count, (size_t)token_count, seconds);
	return token_count < 0 ? -1 : 0;
}

/* Completes the pass in flight, after queueing the next if possible.  That one starts when this one ends. */
static int advance_pipeline(struct bolt_scheduler *s, struct bolt_error *e)
{
	const bool is_queued = !s->needs_admission && bolt_round_queue_next(s);
	const double start_seconds = s->pass_start_seconds;

	if (bolt_engine_wait(s->engine, e) < 0)
		return -1;
	s->pass_start_seconds = bolt_now();
	if (complete_pass(s, s->pass_start_seconds - start_seconds, e) < 0)
		return -1;
	if (is_queued)
		bolt_round_promote_queued(s);
	return 0;
}

static int run_pass(struct bolt_scheduler *s, struct bolt_error *e)
{
	/* Abandoning a pass loses what was read since the last snapshot: worth it only for a long one. */
	enum { LONG_PASS = 64 };

	if (s->engine->in_flight_count)
		return advance_pipeline(s, e);
	if (admit(s, e) < 0)
		return -1;
	bolt_round_choose(s);

	/* Every request has one pick of its own. */
	const uint32_t chunk = chunk_rows(s);
	uint32_t rows = chunk, picks = s->engine->plan.picks - s->engine->plan.limits.spans;
	for (size_t i = 0; i < s->bid_count; i++)
		picks -= s->bids[i].count;
	struct bolt_request *quick = find_readers(s);
	const bool looked = look(s);
	if (quick) {
		rows -= chunk / 2;
		add_prompt(s, quick, &rows, &picks);
		rows += chunk / 2;
	}
	for (struct bolt_request *r = s->requests; r; r = r->next) {
		if (r->bid)
			bolt_round_add(s, r);
		else
			add_prompt(s, r, &rows, &picks);
	}
	if (looked && s->engine->batch.span_count == 0)
		return 0;
	const uint32_t prompt_rows = chunk - rows;
	const double start = s->pass_start_seconds = bolt_now();
	if (bolt_round_can_submit(s)) {
		bolt_engine_submit(s->engine);
		return advance_pipeline(s, e);
	}
	int status = bolt_engine_run(s->engine, prompt_rows > LONG_PASS ? &(struct bolt_watcher){ watch, s } : NULL, e);
	const double elapsed = bolt_now() - start, seconds = prompt_rows ? 0 : elapsed;
	s->seconds_per_row = rows == 0 ? elapsed / chunk : s->seconds_per_row;
	if (s->requests && unread(s->requests) == 0)
		bolt_progress_end(&s->progress);
	return status != 0 ? MIN(status, 0) : complete_pass(s, seconds, e);
}

int bolt_scheduler_step(struct bolt_scheduler *s, struct bolt_error *e)
{
	sweep(s);

	int status = s->interrupt || !s->requests ? 0 : run_pass(s, e);

	sweep(s);
	if (s->interrupt || status < 0)
		finish_all(s, status < 0 ? e : NULL);
	/* Every row of a pass that is still in flight has been discarded. */
	if (!s->requests && s->engine->in_flight_count &&
	    bolt_engine_wait(s->engine, status < 0 ? &(struct bolt_error){} : e) < 0)
		return -1;
	return status;
}

const char *bolt_request_shortfall(const struct bolt_request *r)
{
	if (r->finish == BOLT_LENGTH)
		return "the reply was cut short at the limit of -n";
	if (r->finish == BOLT_STUCK)
		return "the reply was cut short: no token could follow under the schema";
	if (r->finish == BOLT_CONTEXT_FULL)
		return "the reply was cut short: the context is full";
	return r->sampler.thinking_cut ? "the thinking was ended at its budget, to make way for the answer" : NULL;
}
