/* Pipelined decoding on a GPU, compared with synchronous decoding on a tiny synthetic model. */
#include "engine/scheduler.h"
#include "model/standin.h"
#include "tests/support.h"

enum {
	VOCAB_SIZE = 1280,
	FIRST_FAVORED_TOKEN = 1000,
	FAVORED_TOKEN_COUNT = BOLT_RANKS + 2, /* more than the drafter's candidates, so that some drafts are rejected */
	MAX_REQUEST_COUNT = 3,
	LONG_PROMPT_LENGTH = BOLT_PAGE_TOKENS - 4,
};

enum stop_kind {
	STOP_AT_MAX_TOKENS,
	STOP_BY_TOKEN,
	STOP_BY_STRING,
	STOP_BY_WRITE_ERROR, /* on_token() returns false, without has_stop_condition */
	STOP_BY_CANCELLATION,
	STOP_BY_INTERRUPT,
};

struct scenario {
	uint32_t prompt_length, max_tokens;
	enum stop_kind stop_kind;
	uint32_t stop_after_count; /* new tokens, for the stops that on_token() triggers */
	uint32_t think_budget;     /* if not 0, the prompt ends with <think> */
	uint32_t arrival_step, seed_offset;
	bool uses_prefix_cache; /* the final state is saved there, and continues from there */
	const struct bolt_ids *prediction;
};

struct generation {
	struct scenario scenario;
	struct bolt_scheduler *scheduler;
	struct bolt_request request;
	struct bolt_sequence sequence;

	size_t overlapped_count; /* tokens delivered while the request had rows in flight */
	bool was_overlapped_at_finish, was_preempted;
	size_t committed_count;
	float logits[2][VOCAB_SIZE]; /* of the model and of the drafter, when the sequence continues */
};

/* The head's bias favors a few tokens.  At a high temperature the drafter then predicts most draws. */
static struct bolt_engine *open_engine(const char *draft)
{
	static atomic_bool never;
	struct bolt_standin standin = {
		.layers = 8, .vocab = VOCAB_SIZE, .experts = 2, .expert_width = 256, .seed = 7
	};
	const struct bolt_engine_options options = {
		.model = test_path("tiny.gguf"),
		.draft = draft,
		.device = BOLT_DEVICE_CUDA,
		.plan = { .context = 2 * BOLT_PAGE_TOKENS,
		          .sequences = MAX_REQUEST_COUNT,
		          .chunk = BOLT_PAGE_TOKENS,
		          .draft_rows = strcmp(draft, "off") == 0 ? 0 : BOLT_BLOCK_ROWS },
	};
	struct bolt_error e;

	assert_ok(bolt_standin_preset(&standin, "tiny", &e) == 0, e);
	assert_ok(bolt_standin_write(&standin, options.model, &never, &e) == 0, e);
	assert_ok(bolt_standin_write_drafter(&standin, test_path("drafter.gguf"), &never, &e) == 0, e);
	struct bolt_engine *engine = bolt_engine_open(&options, &e);
	assert_ok(engine, e);
	struct bolt_weight *head = &engine->model->layers[standin.layers].parts[BOLT_HEAD];
	head->value_count = VOCAB_SIZE;
	head->values = bolt_alloc(VOCAB_SIZE, sizeof *head->values, &e);
	assert_ok(head->values, e);
	for (size_t i = 0; i < FAVORED_TOKEN_COUNT; i++)
		head->values[FIRST_FAVORED_TOKEN + i] = 1e4f;
	assert_ok(bolt_engine_load(engine, &e) == 0, e);
	return engine;
}

static bool on_token(struct bolt_request *r, int32_t)
{
	struct generation *g = r->context;
	const enum stop_kind kind =
	        r->timing.new_tokens == g->scenario.stop_after_count ? g->scenario.stop_kind : STOP_AT_MAX_TOKENS;

	g->overlapped_count += g->sequence.in_flight.pass_count;
	if (kind == STOP_BY_CANCELLATION)
		r->cancelled = true;
	if (kind == STOP_BY_INTERRUPT)
		g->scheduler->interrupt = true;
	return kind != STOP_BY_STRING && kind != STOP_BY_WRITE_ERROR;
}

static void on_finish(struct bolt_request *r)
{
	struct generation *g = r->context;

	g->was_overlapped_at_finish = g->scheduler->engine->in_flight_count > 0;
}

static void submit_request(struct generation *g, uint32_t seed)
{
	const struct scenario *scenario = &g->scenario;
	struct bolt_request *r = &g->request;
	struct bolt_error e;

	*r = (struct bolt_request){
		.settings = BOLT_REPLY_DEFAULTS,
		.on_token = on_token,
		.on_finish = on_finish,
		.context = g,
		.has_stop_condition = scenario->stop_kind == STOP_BY_STRING,
		.prediction = scenario->prediction,
		.sequence = &g->sequence,
		.keeps_end = scenario->uses_prefix_cache,
	};
	r->settings.max_tokens = scenario->max_tokens;
	r->settings.think_budget = scenario->think_budget;
	r->settings.ignore_stops = scenario->stop_kind != STOP_BY_TOKEN;
	r->settings.sampling = (struct bolt_sampling){ .temperature = 60, .top_p = 1, .seed = seed };
	for (uint32_t i = 0; i < scenario->prompt_length; i++)
		bolt_ids_push(&r->tokens, (int32_t)(100 * seed + i));
	if (scenario->think_budget)
		bolt_ids_push(&r->tokens, g->scheduler->engine->vocab->think);
	assert_ok(bolt_scheduler_submit(g->scheduler, r, &e) == 0, e);
}

/* Continues the sequence by one token, through the drafter and through the model, and releases it. */
static void record_state(struct bolt_engine *engine, struct generation *g)
{
	const int32_t token = 77;
	struct bolt_sequence *s = &g->sequence;
	struct bolt_error e;

	if (g->scenario.uses_prefix_cache) {
		bolt_sequence_release(&engine->pool, s);
		assert_true(bolt_sequence_reserve(&engine->pool, s, g->request.tokens.count));
		bolt_cache_resume(g->scheduler->cache, s, g->request.tokens);
	}
	g->committed_count = s->tokens.count;
	assert_int_equal(bolt_ids_common(&s->tokens, &g->request.tokens),
	                 MIN(s->tokens.count, g->request.tokens.count));
	assert_true(bolt_sequence_reserve(&engine->pool, s, s->tokens.count + 1));
	if (engine->drafting) {
		bolt_drafting_ask(engine->drafting, s, token, &g->request.settings.sampling);
		assert_ok(bolt_engine_run(engine, NULL, &e) == 0 &&
		                  bolt_engine_read_logits(engine, g->logits[1], 0, &e) == 0,
		          e);
	}
	bolt_engine_add(engine, s, &token, 1, BOLT_REPLY, 1);
	assert_ok(bolt_engine_run(engine, NULL, &e) == 0 && bolt_engine_read_logits(engine, g->logits[0], 0, &e) == 0,
	          e);
	bolt_sequence_release(&engine->pool, s);
}

/* Moves the tokens to memory that the test frees. */
static void detach_tokens(struct bolt_ids *tokens)
{
	const struct bolt_ids copy = { .data = test_memory(tokens->count, sizeof *tokens->data),
		                       .count = tokens->count };

	memcpy(copy.data, tokens->data, tokens->count * sizeof *tokens->data);
	bolt_ids_free(tokens);
	*tokens = copy;
}

/* Runs the scenarios concurrently, with every draft at its full length. */
static struct generation *generate(struct bolt_engine *engine, const struct scenario *scenarios, size_t count,
                                   bool is_synchronous)
{
	struct generation *generations = test_memory(count, sizeof *generations);
	struct bolt_scheduler scheduler;
	struct bolt_cache cache;
	struct bolt_error e;

	assert_ok(bolt_scheduler_open(&scheduler, engine, &e) == 0, e);
	assert_ok(bolt_cache_open(&cache, engine, (struct bolt_cache_options){}, &e) == 0, e);
	scheduler.cache = scenarios->uses_prefix_cache ? &cache : NULL;
	scheduler.policy.reckless = true;
	scheduler.is_synchronous = is_synchronous;
	for (uint32_t step = 0; step == 0 || scheduler.count; step++) {
		for (uint32_t i = 0; i < count; i++) {
			struct generation *g = &generations[i];
			g->was_preempted |= g->sequence.parked != NULL;
			if (scenarios[i].arrival_step != step)
				continue;
			g->scenario = scenarios[i];
			g->scheduler = &scheduler;
			submit_request(g, 1 + i + scenarios[i].seed_offset);
		}
		assert_ok(bolt_scheduler_step(&scheduler, &e) == 0, e);
		for (struct generation *g = generations; g < generations + count && !engine->in_flight_count; g++)
			if (g->request.finish != BOLT_RUNNING && !g->committed_count)
				record_state(engine, g);
	}
	assert_int_equal(engine->in_flight_count, 0);
	bolt_scheduler_close(&scheduler);
	bolt_cache_close(&cache);
	for (size_t i = 0; i < count; i++)
		detach_tokens(&generations[i].request.tokens);
	assert_int_equal(engine->pool.free_units, engine->plan.units);
	return generations;
}

static void assert_same_state(const struct generation *actual, const struct generation *expected)
{
	assert_int_equal(actual->committed_count, expected->committed_count);
	assert_memory_equal(actual->logits, expected->logits, sizeof expected->logits);
}

static void assert_same_generation(const struct generation *actual, const struct generation *expected)
{
	assert_int_equal(actual->request.finish, expected->request.finish);
	assert_int_equal(actual->request.tokens.count, expected->request.tokens.count);
	assert_int_equal(bolt_ids_common(&actual->request.tokens, &expected->request.tokens),
	                 expected->request.tokens.count);
	assert_same_state(actual, expected);
}

/* Returns the pipelined generations, each of which must equal the synchronous one. */
static struct generation *compare_modes(struct bolt_engine *engine, const struct scenario *scenarios, size_t count)
{
	const struct generation *expected = generate(engine, scenarios, count, true);
	struct generation *actual = generate(engine, scenarios, count, false);

	for (size_t i = 0; i < count; i++) {
		assert_int_equal(expected[i].overlapped_count, 0);
		assert_same_generation(&actual[i], &expected[i]);
	}
	return actual;
}

static void replace_stop_tokens(struct bolt_engine *engine, int32_t token)
{
	engine->vocab->stops.count = 0;
	bolt_ids_push(&engine->vocab->stops, token);
}

static void test_plain_streams_match_across_pages_and_arrivals(void **)
{
	struct bolt_engine *engine = open_engine("off");
	const struct scenario scenarios[] = {
		{ .prompt_length = LONG_PROMPT_LENGTH, .max_tokens = 12 },
		{ .prompt_length = 1, .max_tokens = 12, .stop_kind = STOP_BY_CANCELLATION, .stop_after_count = 3 },
		{ .prompt_length = 2, .max_tokens = 4, .arrival_step = 7 },
	};
	const struct generation *actual = compare_modes(engine, scenarios, LEN(scenarios));

	assert_true(actual[0].overlapped_count >= 6 && actual[1].was_overlapped_at_finish &&
	            actual[2].overlapped_count > 0);
	bolt_engine_close(engine);
}

static void test_plain_stops_discard_the_queued_pass(void **)
{
	enum { STOP_AFTER_COUNT = 3 };
	struct bolt_engine *engine = open_engine("off");
	struct scenario scenario = { .prompt_length = 1,
		                     .max_tokens = STOP_AFTER_COUNT,
		                     .stop_after_count = STOP_AFTER_COUNT };
	const struct generation *expected = generate(engine, &scenario, 1, true);

	replace_stop_tokens(engine, expected->request.tokens.data[STOP_AFTER_COUNT]);
	scenario.max_tokens = 20;
	for (scenario.stop_kind = STOP_BY_TOKEN; scenario.stop_kind <= STOP_BY_INTERRUPT; scenario.stop_kind++) {
		const struct generation *actual = generate(engine, &scenario, 1, false);
		assert_true(actual->was_overlapped_at_finish);
		assert_same_state(actual, expected);
	}
	bolt_engine_close(engine);
}

static void test_prefix_cache_saves_the_state_behind_a_queued_pass(void **)
{
	struct bolt_engine *engine = open_engine("off");
	const struct scenario scenario = { .prompt_length = 16,
		                           .max_tokens = 20,
		                           .stop_kind = STOP_BY_STRING,
		                           .stop_after_count = 3,
		                           .uses_prefix_cache = true };
	const struct generation *actual = compare_modes(engine, &scenario, 1);

	assert_true(actual->was_overlapped_at_finish);
	assert_int_equal(actual->committed_count, actual->request.tokens.count - 1);
	bolt_engine_close(engine);
}

static void test_think_budget_resamples_from_intact_logits(void **)
{
	struct bolt_engine *engine = open_engine("off");
	const struct scenario scenario = { .max_tokens = 7, .think_budget = 3 };
	const struct generation *actual = compare_modes(engine, &scenario, 1);

	assert_int_equal(actual->request.tokens.data[1 + scenario.think_budget], engine->vocab->think_end);
	assert_int_equal(actual->overlapped_count, 4); /* all but the first, the forced one and the last */
	bolt_engine_close(engine);
}

/* The pool has one page too few for both requests to cross a page boundary. */
static void test_preemption_preserves_output(void **)
{
	struct bolt_engine *engine = open_engine("off");
	const struct scenario scenarios[] = {
		{ .prompt_length = LONG_PROMPT_LENGTH, .max_tokens = 7 },
		{ .prompt_length = 1, .max_tokens = 7 },
	};
	const struct generation *expected = generate(engine, scenarios, LEN(scenarios), true);
	struct bolt_error e;

	bolt_pool_close(&engine->pool);
	engine->plan.units = 2 * engine->plan.state_units + 2;
	assert_ok(bolt_pool_open(&engine->pool, &engine->plan, engine->device, &e) == 0, e);
	engine->batch.pool = engine->pool.buffer;
	const struct generation *actual = generate(engine, scenarios, LEN(scenarios), false);
	assert_true(actual[1].was_preempted && actual[1].overlapped_count > 0);
	for (size_t i = 0; i < LEN(scenarios); i++)
		assert_same_generation(&actual[i], &expected[i]);
	bolt_engine_close(engine);
}

static void compare_drafted_modes(const struct scenario *scenarios, size_t count)
{
	struct bolt_engine *engine = open_engine("auto");
	const struct generation *actual = compare_modes(engine, scenarios, count);

	for (size_t i = 0; i < count; i++) {
		const struct bolt_timing *t = &actual[i].request.timing;
		assert_that(actual[i].overlapped_count > 0 && t->accepted > 0 && t->accepted < t->drafted,
		            "request %zu: %zu tokens overlapped, %zu of %zu drafts accepted", i,
		            actual[i].overlapped_count, t->accepted, t->drafted);
	}
	bolt_engine_close(engine);
}

/* With this seed the first round rejects a draft, so the stop comes in a queued round. */
static void test_queued_round_skips_rejected_drafts(void **)
{
	compare_drafted_modes(&(struct scenario){ .prompt_length = 1,
	                                          .max_tokens = 20,
	                                          .stop_kind = STOP_BY_CANCELLATION,
	                                          .stop_after_count = 1 + BOLT_BLOCK_ROWS,
	                                          .seed_offset = 1 },
	                      1);
}

static void test_drafted_streams_match_across_pages(void **)
{
	const struct scenario scenarios[] = {
		{ .prompt_length = LONG_PROMPT_LENGTH - 4, .max_tokens = 22 },
		{ .prompt_length = 1, .max_tokens = 22 },
	};

	compare_drafted_modes(scenarios, LEN(scenarios));
}

/* The first round accepts more drafts than precede the stop. */
static void test_stops_between_accepted_drafts_preserve_state(void **)
{
	enum { STOP_AFTER_COUNT = 3 };
	struct bolt_engine *engine = open_engine("auto");
	struct scenario scenario = {
		.prompt_length = 1, .max_tokens = 20, .stop_kind = STOP_BY_STRING, .stop_after_count = STOP_AFTER_COUNT
	};
	const struct generation *expected = compare_modes(engine, &scenario, 1);

	assert_int_equal(expected->committed_count, STOP_AFTER_COUNT);
	replace_stop_tokens(engine, expected->request.tokens.data[STOP_AFTER_COUNT]);
	scenario.stop_kind = STOP_BY_TOKEN;
	const struct generation *actual = generate(engine, &scenario, 1, false);
	assert_true(actual->was_overlapped_at_finish);
	assert_same_state(actual, expected);

	/* An undeclared stop leaves the whole round committed, as does a cancellation. */
	scenario.stop_kind = STOP_BY_CANCELLATION;
	expected = compare_modes(engine, &scenario, 1);
	assert_true(expected->was_overlapped_at_finish && expected->committed_count > STOP_AFTER_COUNT);
	scenario.stop_kind = STOP_BY_WRITE_ERROR;
	assert_same_state(generate(engine, &scenario, 1, false), expected);
	bolt_engine_close(engine);
}

static void test_prompt_lookup_keeps_its_drafts(void **)
{
	struct bolt_engine *engine = open_engine("copy");
	struct scenario scenario = { .prompt_length = 1, .max_tokens = 1 + 2 * BOLT_BLOCK_ROWS };
	const struct generation *expected = generate(engine, &scenario, 1, false);

	scenario.prediction =
	        &(struct bolt_ids){ .data = expected->request.tokens.data + 1, .count = scenario.max_tokens };
	const struct generation *actual = generate(engine, &scenario, 1, false);
	assert_same_generation(actual, expected);
	assert_int_equal(actual->request.timing.rounds, 2);
	bolt_engine_close(engine);
}

static void test_non_finite_logits_fail_with_a_pass_queued(void **)
{
	struct bolt_engine *engine = open_engine("off");
	struct bolt_buffer *bias = engine->model->layers[engine->model->shape.layer_count].parts[BOLT_HEAD].vector;
	struct bolt_scheduler scheduler;
	struct generation g = { .scenario = { .prompt_length = 1, .max_tokens = 20 }, .scheduler = &scheduler };
	struct bolt_error e;

	assert_ok(bolt_scheduler_open(&scheduler, engine, &e) == 0, e);
	submit_request(&g, 1);
	while (!engine->in_flight_count)
		assert_ok(bolt_scheduler_step(&scheduler, &e) == 0, e);
	engine->ops->write(engine->device, bias, 0, &(float){ INFINITY }, sizeof(float)); /* behind that pass */
	assert_ok(bolt_scheduler_step(&scheduler, &e) == 0, e);
	assert_int_equal(bolt_scheduler_step(&scheduler, &e), -1);
	assert_non_null(strstr(e.text, "not finite"));
	assert_true(g.was_overlapped_at_finish && engine->in_flight_count == 0);
	assert_int_equal(g.sequence.tokens.count, g.request.tokens.count);
	bolt_scheduler_close(&scheduler);
	bolt_sequence_release(&engine->pool, &g.sequence);
	bolt_ids_free(&g.request.tokens);
	bolt_engine_close(engine);
}

/* test_pipeline [quick|long]; both groups by default */
int main(int argc, char **argv)
{
	const struct CMUnitTest quick_tests[] = {
		seeded_test(test_plain_stops_discard_the_queued_pass),
		seeded_test(test_queued_round_skips_rejected_drafts),
	};
	const struct CMUnitTest long_tests[] = {
		seeded_test(test_plain_streams_match_across_pages_and_arrivals),
		seeded_test(test_prefix_cache_saves_the_state_behind_a_queued_pass),
		seeded_test(test_think_budget_resamples_from_intact_logits),
		seeded_test(test_preemption_preserves_output),
		seeded_test(test_drafted_streams_match_across_pages),
		seeded_test(test_stops_between_accepted_drafts_preserve_state),
		seeded_test(test_prompt_lookup_keeps_its_drafts),
		seeded_test(test_non_finite_logits_fail_with_a_pass_queued),
	};
	const char *group = argc > 1 ? argv[1] : "";
	const int failure_count = strcmp(group, "long") == 0 ? 0 : cmocka_run_group_tests(quick_tests, NULL, NULL);

	return failure_count + (strcmp(group, "quick") == 0 ? 0 : cmocka_run_group_tests(long_tests, NULL, NULL));
}
