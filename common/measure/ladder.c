#include "measure/ladder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "engine/sampler.h"
#include "measure/prompts.h"
#include "text/utf8.h"

#define EACH(n, list) for (const uint32_t *n = (list).item; n < (list).item + (list).count; n++) /* NOLINT */

enum { NEEDLE_ANSWER = 32 }; /* tokens for each */

struct climb {
	const struct bolt_ladder *ladder;
	struct bolt_client *client;
	struct bolt_results *results;
	json_t *fields;
	struct bolt_text message;
	size_t failures;
	struct bolt_error *e;
};

/* What its requests are: a task alone, after a log of so many tokens, or in place of one the needles. */
struct step {
	const char *test;
	uint32_t most, prompt, streams, needles, position;
	bool code;
};

struct tally {
	struct bolt_series prefill, decode, total, each, first, gaps;
	double prompt_tokens, cached_tokens, new_tokens, drafted, accepted, found, count;
};

static bool wants(const struct bolt_ladder *l, const char *test)
{
	for (size_t i = 0; i < l->tests.count; i++)
		if (strcasecmp(l->tests.item[i], test) == 0)
			return true;
	return l->tests.count == 0;
}

int bolt_ladder_check(const struct bolt_ladder *l, struct bolt_error *e)
{
	for (size_t i = 0; i < l->tests.count; i++)
		if (bolt_option_set(&(struct bolt_option){ .value = "decode|prefill|context|concurrency",
		                                           .kind = BOLT_CHOICE,
		                                           &(int){ 0 } },
		                    l->tests.item[i], e) < 0)
			return bolt_fail_in(e, "--test");
	return 0;
}

uint32_t bolt_ladder_slots(const struct bolt_ladder *l)
{
	uint32_t most = 1;

	EACH(streams, l->streams)
		most = wants(l, "concurrency") ? MAX(most, *streams) : most;
	return most;
}

/* A number that is new each time opens the message, so that no cache has it. */
static int compose(struct climb *c, const struct step *s, size_t index, struct bolt_haystack *h)
{
	const struct bolt_str task = s->code ? bolt_code_task() : bolt_prose_task(index);

	*h = (struct bolt_haystack){ c->ladder->cached ? bolt_mix(c->ladder->seed + index) : bolt_random_seed(),
		                     s->prompt, s->needles, s->position, task };
	if (s->prompt)
		return bolt_haystack_make(&c->message, h, bolt_client_count, c->client, c->e);
	bolt_text_cut(&c->message, 0);
	bolt_text_printf(&c->message, "%09" PRIu64 "\n%.*s", h->seed % 1000000000, (int)task.size, task.data);
	return 0;
}

static void take_in(struct tally *t, const struct bolt_ask *a)
{
	if (a->first > 0) {
		bolt_series_add(&t->first, a->first - a->started);
		bolt_series_add(&t->prefill, a->prompt_tokens / (a->first - a->started));
		bolt_series_add(&t->decode, (a->new_tokens - 1) / (a->last - a->first));
		bolt_series_add(&t->each, a->new_tokens / (a->last - a->started));
	}
	bolt_text_add(&t->gaps.values, a->gaps.values.data, a->gaps.values.size);
	t->prompt_tokens += a->prompt_tokens;
	t->cached_tokens += a->cached_tokens;
	t->new_tokens += a->new_tokens;
	t->drafted += a->drafted;
	t->accepted += a->accepted;
	t->count++;
}

static int run_round(struct climb *c, const struct step *s, struct tally *t)
{
	const size_t count = MAX(s->streams, 1u);
	struct bolt_ask *asks = bolt_alloc(count, sizeof *asks, c->e);
	struct bolt_haystack h;
	double tokens = 0, last = 0;
	int status = asks ? 0 : -1;

	for (size_t i = 0; i < count && status == 0 && (status = compose(c, s, i, &h)) == 0; i++)
		asks[i].body = bolt_client_body(c->client, bolt_text_str(&c->message), s->most, c->fields);
	if (status == 0)
		status = bolt_client_ask(c->client, asks, count, s->test, c->e);
	for (size_t i = 0; status == 0 && i < count; i++) {
		take_in(t, &asks[i]);
		t->found += s->needles ? bolt_haystack_score(&h, bolt_text_str(&asks[i].content)) : 0;
		tokens += asks[i].new_tokens;
		last = fmax(last, asks[i].last);
	}
	if (tokens > 0)
		bolt_series_add(&t->total, tokens / (last - asks->started));
	for (size_t i = 0; asks && i < count; i++)
		bolt_ask_free(&asks[i]);
	free(asks);
	return status;
}

static json_t *describe(const struct step *s, const char *test, bool reading, struct tally *t)
{
	json_t *record = json_pack("{ss si si}", "test", test, "tokens",
	                           (int)(reading      ? s->prompt
	                                 : s->needles ? 0
	                                              : s->most),
	                           "depth", (int)(reading ? 0 : s->prompt));

	if (s->streams)
		json_object_set_new(record, "streams", json_integer(s->streams));
	if (s->needles)
		json_object_update_new(record,
		                       json_pack("{si si}", "needles", (int)s->needles, "position", (int)s->position));
	bolt_record_set(record, "found", s->needles ? t->found / t->count : NAN);
	bolt_record_set(record, "prompt_tokens", t->prompt_tokens / t->count);
	bolt_record_set(record, "cached_tokens", t->cached_tokens / t->count);
	bolt_record_set(record, "new_tokens", t->new_tokens / t->count);
	bolt_record_set(record, "first_token_ms", 1000 * bolt_series_quantile(&t->first, 0.5));
	if (reading || s->needles)
		return record;
	bolt_record_set(record, "each_tok_s", s->streams ? bolt_series_quantile(&t->each, 0.5) : NAN);
	bolt_record_set(record, "gap_p50_ms", 1000 * bolt_series_quantile(&t->gaps, 0.5));
	bolt_record_set(record, "gap_p90_ms", 1000 * bolt_series_quantile(&t->gaps, 0.9));
	bolt_record_set(record, "gap_p99_ms", 1000 * bolt_series_quantile(&t->gaps, 0.99));
	bolt_record_set(record, "acceptance", t->accepted / t->drafted);
	return record;
}

static int report(struct climb *c, json_t *record, struct bolt_series *rates, const struct bolt_error *failure)
{
	if (failure)
		json_object_set_new(record, "error", bolt_json_text(bolt_str(failure->text)));
	else if (rates && bolt_series_count(rates) == 0)
		json_object_set_new(record, "error", json_string("the replies were too short to time"));
	else if (rates)
		bolt_record_set_runs(record, rates);
	c->failures += json_object_get(record, "error") != NULL;
	return bolt_results_add(c->results, record, c->e);
}

/* `reading` names the record of its prompts, if it is to have one, and the step's test that of its replies. */
static int run_step(struct climb *c, struct step s, const char *reading)
{
	struct tally t = { 0 };
	int status = c->ladder->cached ? run_round(c, &s, &t) : 0;
	struct bolt_series *const all[] = { &t.prefill, &t.decode, &t.total, &t.each, &t.first, &t.gaps };

	for (size_t i = 0; i < LEN(all); i++)
		bolt_series_free(all[i]);
	t = (struct tally){ 0 };
	for (size_t run = 0; run < c->ladder->runs && status == 0; run++)
		status = run_round(c, &s, &t);
	const struct bolt_error why = status < 0 ? *c->e : (struct bolt_error){ "" },
	                        *failure = status < 0 ? &why : NULL;
	status = reading ? report(c, describe(&s, reading, true, &t), &t.prefill, failure) : 0;
	if (status == 0 && s.test != reading)
		status = report(c, describe(&s, s.test, false, &t),
		                s.needles   ? NULL
		                : s.streams ? &t.total
		                            : &t.decode,
		                failure);
	for (size_t i = 0; i < LEN(all); i++)
		bolt_series_free(all[i]);
	return status;
}

static int climb_ladders(struct climb *c)
{
	static const char prefill[] = "prefill";
	const struct bolt_ladder *l = c->ladder;

	EACH(n, l->generate)
		if (*n && wants(l, "decode") &&
		    (run_step(c, (struct step){ "decode code", *n, .code = true }, NULL) < 0 ||
		     run_step(c, (struct step){ "decode prose", *n }, NULL) < 0))
			return -1;
	EACH(size, l->prompt)
		if (*size && wants(l, prefill) && run_step(c, (struct step){ prefill, 1, *size }, prefill) < 0)
			return -1;
	EACH(n, l->generate) {
		EACH(size, l->depth)
			if (*n && *size && wants(l, "context") &&
			    run_step(c, (struct step){ "context decode", *n, *size }, "context prefill") < 0)
				return -1;
		EACH(streams, l->streams)
			if (*n && *streams && wants(l, "concurrency") &&
			    run_step(c, (struct step){ "concurrency", *n, .streams = *streams }, NULL) < 0)
				return -1;
	}
	return 0;
}

static int find_needles(struct climb *c)
{
	const struct bolt_ladder *l = c->ladder;

	EACH(size, l->depth)
		EACH(needles, l->needles)
			EACH(position, l->positions) {
				const uint32_t most =
				        l->generate.count ? *l->generate.item : (*needles + 1) * NEEDLE_ANSWER;
				if (*size && run_step(c, (struct step){ "needle", most, *size, 0, *needles, *position },
				                      NULL) < 0)
					return -1;
			}
	return 0;
}

static int start(struct climb *c)
{
	static const char *const engine[] = { "device", "kernels", "threads" };
	const struct bolt_ladder *l = c->ladder;
	const struct bolt_haystack sample = { bolt_random_seed(), 600, .task = bolt_prose_task(0) };
	struct bolt_client rough = { .no_tokenizer = true, .tokens_per_byte = 1 };

	c->fields = json_pack("{sf sf sI sb s{sb}}", "temperature", (double)l->temperature, "top_p", (double)l->top_p,
	                      "seed", (json_int_t)l->seed, "cache_prompt", l->cached, "chat_template_kwargs",
	                      "enable_thinking", l->think);
	if (l->ignore_eos)
		json_object_set_new(c->fields, "ignore_eos", json_true());
	if (bolt_haystack_make(&c->message, &sample, bolt_client_count, &rough, c->e) < 0 ||
	    bolt_client_warm_up(c->client, bolt_text_str(&c->message), c->fields, c->e) < 0)
		return bolt_fail_in(c->e, "warming up");
	json_t *common = c->results->common, *model = c->client->model;
	json_object_set(common, "model", json_object_get(json_object_get(common, "settings"), "model"));
	if (!json_object_get(common, "model"))
		json_object_set(common, "model", json_object_get(model, "id"));
	json_object_set(common, "server", json_object_get(model, "owned_by"));
	for (size_t i = 0; i < LEN(engine); i++)
		json_object_set(common, engine[i], json_object_get(json_object_get(model, "timings"), engine[i]));
	return 0;
}

static int run(struct climb c, int (*steps)(struct climb *))
{
	const int status = start(&c) < 0 ? -1 : steps(&c);

	json_decref(c.fields);
	bolt_text_free(&c.message);
	return status == 0 && c.failures
	               ? bolt_fail(c.e, "%zu of the records have an error in place of a figure", c.failures)
	               : status;
}

int bolt_ladder_run(const struct bolt_ladder *l, struct bolt_client *c, struct bolt_results *results,
                    struct bolt_error *e)
{
	return run((struct climb){ l, c, results, .e = e }, climb_ladders);
}

int bolt_needles_run(const struct bolt_ladder *l, struct bolt_client *c, struct bolt_results *results,
                     struct bolt_error *e)
{
	return run((struct climb){ l, c, results, .e = e }, find_needles);
}
