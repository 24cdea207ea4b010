#include "measure/micro.h"

#include <stdlib.h>

#include "base/progress.h"

enum { WARM_UP = 64 };

struct test {
	const char *name;
	enum bolt_role role;
	uint32_t tokens, rows; /* of each sequence: in a run, and in a pass */
	uint32_t streams;      /* sequences that start empty; 0 for the one that starts at the depth */
	bool proposed;         /* its drafts are the drafter's */
};

struct bench {
	struct bolt_engine *engine;
	struct bolt_sequence *sequences; /* the one at the depth, then the streams */
	int32_t *ids;
	uint64_t seed;
	const struct bolt_micro *options;
	struct bolt_results *results;
	double bandwidth;
};

static uint32_t largest(const struct bolt_counts *list)
{
	uint32_t most = 0;

	for (size_t i = 0; i < list->count; i++)
		most = MAX(most, list->item[i]);
	return most;
}

int bolt_micro_plan(const struct bolt_micro *m, struct bolt_plan_request *plan, struct bolt_error *e)
{
	uint32_t needed = largest(&m->depth) + MAX(MAX(largest(&m->prompt), largest(&m->generate)), WARM_UP);

	if (plan->context && plan->context < needed)
		return bolt_fail(e, "these tests need a context of %u tokens", needed);
	plan->context = MAX(plan->context, needed);
	plan->sequences = largest(&m->streams) + 1;
	plan->draft_rows = BOLT_MICRO_ROWS;
	return 0;
}

double bolt_engine_bandwidth(const struct bolt_engine *engine, size_t most)
{
	const struct bolt_plan *plan = &engine->plan;

	return engine->ops->bandwidth(roundup(MIN(plan->weights.dense + plan->weights.experts, most), 4096),
	                              plan->limits.threads);
}

static struct bolt_sequence *first_of(const struct bench *b, const struct test *t)
{
	return b->sequences + (t->streams > 0);
}

static struct bolt_sequence *end_of(const struct bench *b, const struct test *t)
{
	return b->sequences + 1 + t->streams;
}

static bool is_pipelined(const struct bench *b, const struct test *t)
{
	return t->role != BOLT_PROMPT && bolt_engine_can_submit(b->engine);
}

static void accept_drafts(const struct bench *b, const struct test *t)
{
	for (struct bolt_sequence *s = first_of(b, t); s < end_of(b, t); s++)
		if (s->drafts.count)
			bolt_sequence_keep(s, (uint32_t)s->drafts.count);
}

/* Like the scheduler, it queues a pass with provisional rows before it waits for the previous one. */
static int run_pass(struct bench *b, const struct test *t, uint32_t rows, uint32_t picks, struct bolt_error *e)
{
	for (struct bolt_sequence *s = first_of(b, t); s < end_of(b, t); s++) {
		for (size_t i = 0; i < rows; i++)
			b->ids[i] = (int32_t)(bolt_random(&b->seed) % b->engine->plan.limits.vocab);
		if (!bolt_sequence_reserve(&b->engine->pool, s, bolt_sequence_get_next_position(s) + rows))
			return bolt_fail(e, "too little memory for the %s test", t->name);
		if (t->proposed) {
			const uint32_t first =
			        bolt_drafting_ask(b->engine->drafting, s, *b->ids, &(struct bolt_sampling){ 0 });
			for (size_t i = 1; i < rows; i++)
				b->ids[i] = BOLT_INDIRECT(first + i - 1);
		}
		bolt_engine_add(b->engine, s, b->ids, rows, is_pipelined(b, t) ? BOLT_DRAFT : t->role, picks);
	}
	if (is_pipelined(b, t)) {
		bolt_engine_submit(b->engine);
		return b->engine->in_flight_count == BOLT_MAX_IN_FLIGHT ? bolt_engine_wait(b->engine, e) : 0;
	}
	if (bolt_engine_run(b->engine, NULL, e) < 0)
		return -1;
	accept_drafts(b, t);
	return 0;
}

/* Drafts have logits for every row and are all kept, as when verifying; the others have logits for their last. */
static int feed(struct bench *b, const struct test *t, struct bolt_error *e)
{
	struct bolt_progress progress = { t->name };
	int status = 0;

	b->sequences->horizon = t->role == BOLT_PROMPT ? b->sequences->tokens.count + t->tokens : 0;
	for (uint32_t done = 0, rows; done < t->tokens && status == 0; done += rows) {
		bolt_progress_update(&progress, done, t->tokens);
		rows = MIN(t->rows, t->tokens - done);
		status = run_pass(b, t, rows, t->role != BOLT_PROMPT ? rows : done + rows == t->tokens, e);
	}
	if (b->engine->in_flight_count && bolt_engine_wait(b->engine, status < 0 ? &(struct bolt_error){} : e) < 0)
		status = -1;
	accept_drafts(b, t);
	bolt_progress_end(&progress);
	return status;
}

static int run_once(struct bench *b, const struct test *t, uint32_t depth, double *seconds, struct bolt_error *e)
{
	for (struct bolt_sequence *s = first_of(b, t); s < end_of(b, t); s++)
		bolt_sequence_rewind(&b->engine->pool, s, depth);
	const double start = bolt_now();
	const int status = feed(b, t, e);
	*seconds = bolt_now() - start;
	return status;
}

static int run_test(struct bench *b, const struct test *t, uint32_t depth, struct bolt_error *e)
{
	const uint32_t sequences = MAX(t->streams, 1u), tokens = t->tokens * sequences;
	const struct bolt_timing timing = bolt_engine_timing(b->engine);
	const struct bolt_executor *executor = &b->engine->device->executor;
	const uint64_t first_pass_count = executor->persistent_pass_count;
	struct bolt_series rates = { 0 };
	double seconds;
	int status = 0;

	if (t->tokens == 0)
		return 0;
	for (size_t run = 0; run < b->options->runs && (status = run_once(b, t, depth, &seconds, e)) == 0; run++)
		bolt_series_add(&rates, tokens / seconds);
	json_t *record = json_pack("{ss si si}", "test", t->name, "tokens", (int)tokens, "depth", (int)depth);
	bolt_record_set_runs(record, &rates);
	if (t->role != BOLT_PROMPT && bolt_engine_on_card(b->engine))
		json_object_set_new(
		        record, "executor",
		        json_string(executor->persistent_pass_count > first_pass_count ? "persistent" : "graph"));
	if (t->streams)
		json_object_set_new(record, "streams", json_integer(t->streams));
	if (t->role != BOLT_PROMPT && !t->proposed && !b->engine->plan.absent_bytes) {
		const uint32_t rows = t->rows * sequences;
		const double moved = bolt_model_traffic(b->engine->model, rows, sequences, depth + t->tokens / 2) *
		                     json_real_value(json_object_get(record, "tok_s")) / rows;
		bolt_record_set(record, "gb_s", moved / 1e9);
		bolt_record_set(record, "bandwidth_gb_s", b->bandwidth / 1e9);
		bolt_record_set(record, "bandwidth_share", moved / b->bandwidth);
	}
	if (status == 0 && b->options->profile) {
		bolt_profile_start(b->engine, t->role == BOLT_PROMPT);
		status = run_once(b, t, depth, &seconds, e);
		bolt_profile_end(record, howmany(t->tokens, t->rows), b->bandwidth);
	}
	json_object_update_new(record, bolt_timing_json(&timing));
	if (status == 0)
		return bolt_results_add(b->results, record, e);
	json_decref(record);
	return -1;
}

static int run_at_depth(struct bench *b, uint32_t depth, struct bolt_error *e)
{
	const struct bolt_micro *m = b->options;
	const uint32_t chunk = b->engine->options.plan.chunk;

	bolt_sequence_rewind(&b->engine->pool, b->sequences, depth);
	bolt_sequence_rewind(&b->engine->pool, b->sequences, b->sequences->snapshot_at);
	const uint32_t more = depth - (uint32_t)b->sequences->tokens.count;
	if (feed(b, &(struct test){ "filling the context", BOLT_PROMPT, more, chunk }, e) < 0 ||
	    (more && bolt_sequence_snapshot(&b->engine->pool, b->sequences, e) < 0) ||
	    feed(b, &(struct test){ "warming up", BOLT_PROMPT, WARM_UP, chunk }, e) < 0)
		return -1;
	for (const uint32_t *n = m->generate.item; n < m->generate.item + m->generate.count; n++) {
		const uint32_t drafted = *n ? MAX(*n / BOLT_MICRO_ROWS, 1u) * BOLT_MICRO_ROWS : 0;
		const struct test tests[] = {
			{ "decode", BOLT_REPLY, *n, 1 },
			{ "rows8", BOLT_DRAFT, drafted, BOLT_MICRO_ROWS },
			{ "round", BOLT_DRAFT, b->engine->drafting ? drafted : 0, BOLT_MICRO_ROWS, .proposed = true },
		};
		for (size_t i = 0; i < LEN(tests); i++)
			if (run_test(b, &tests[i], depth, e) < 0)
				return -1;
	}
	for (size_t i = 0; i < m->prompt.count; i++)
		if (run_test(b, &(struct test){ "prefill", BOLT_PROMPT, m->prompt.item[i], chunk }, depth, e) < 0)
			return -1;
	return 0;
}

static int run_tests(struct bench *b, struct bolt_error *e)
{
	const struct bolt_micro *m = b->options;

	for (size_t i = 0; i < m->depth.count; i++)
		if (run_at_depth(b, m->depth.item[i], e) < 0)
			return -1;
	for (size_t i = 0; i < m->streams.count * m->generate.count; i++) {
		const uint32_t streams = m->streams.item[i % m->streams.count],
		               tokens = m->generate.item[i / m->streams.count];
		if (streams && run_test(b, &(struct test){ "streams", BOLT_REPLY, tokens, 1, streams }, 0, e) < 0)
			return -1;
	}
	return 0;
}

int bolt_micro_run(const struct bolt_micro *m, struct bolt_engine *engine, struct bolt_results *results,
                   struct bolt_error *e)
{
	const uint32_t sequences = engine->plan.limits.spans;
	struct bench b = { engine,
		           bolt_alloc(sequences, sizeof *b.sequences, e),
		           bolt_alloc(engine->plan.limits.rows, sizeof *b.ids, e),
		           .options = m,
		           results,
		           bolt_engine_bandwidth(engine, (size_t)512 << 20) };

	if (bolt_engine_on_card(engine))
		json_object_set_new(json_object_get(results->common, "hardware"), "card",
		                    json_string(engine->card.name));
	int status = b.sequences && b.ids && bolt_engine_load(engine, e) == 0 ? run_tests(&b, e) : -1;
	for (size_t i = 0; b.sequences && i < sequences; i++)
		bolt_sequence_release(&engine->pool, &b.sequences[i]);
	free(b.sequences);
	free(b.ids);
	return status;
}
