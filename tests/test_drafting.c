/* Drafts on a tiny stand-in, and the policy on a simulated machine. */
#include <stdlib.h>

#include "engine/scheduler.h"
#include "model/standin.h"
#include "tests/support.h"

enum { VOCAB = 1280, TOGETHER = 4 };

static int device;

/* With `favoured`, the head's bias leaves only so many tokens a chance, for the model and the drafter alike. */
static struct bolt_engine *open_engine(const char *draft, uint32_t favoured)
{
	static atomic_bool never;
	struct bolt_standin standin = { .layers = 8, .vocab = VOCAB, .experts = 12, .expert_width = 256, .seed = 7 };
	const char *model = test_path("tiny.gguf");
	struct bolt_error e;

	assert_ok(bolt_standin_preset(&standin, "tiny", &e) == 0 &&
	                  bolt_standin_write(&standin, model, &never, &e) == 0 &&
	                  bolt_standin_write_drafter(&standin, test_path("renamed.gguf"), &never, &e) == 0,
	          e);
	struct bolt_engine *engine =
	        bolt_engine_open(&(struct bolt_engine_options){ model, .draft = draft, .device = device,
	                                                        .plan = { 512, TOGETHER, 50, BOLT_MAX_DRAFT_ROWS } },
	                         &e);
	assert_ok(engine, e);
	struct bolt_weight *head = &engine->model->layers[standin.layers].parts[BOLT_HEAD];
	if (favoured) {
		assert_ok(head->values = bolt_alloc(head->value_count = VOCAB, sizeof(float), &e), e);
		for (size_t i = 0; i < favoured; i++)
			head->values[1000 + i] = 1e4f;
	}
	assert_ok(bolt_engine_load(engine, &e) == 0, e);
	return engine;
}

static struct bolt_ids random_ids(size_t count)
{
	struct bolt_ids ids = { test_memory(count, sizeof *ids.data), count };

	for (size_t i = 0; i < count; i++)
		ids.data[i] = (int32_t)(20 + random_below(VOCAB - 20));
	return ids;
}

static struct bolt_request request_for(struct bolt_ids prompt, uint32_t tokens, float temperature)
{
	struct bolt_request r = { .settings = BOLT_REPLY_DEFAULTS };

	r.settings.max_tokens = tokens;
	r.settings.ignore_stops = true;
	r.settings.sampling = (struct bolt_sampling){ temperature, .top_p = 1, .seed = (uint64_t)*prompt.data };
	bolt_ids_add(&r.tokens, prompt.data, prompt.count);
	return r;
}

/* `first_accepted`, if given, gets what each one's first round accepted. */
static void run_requests(struct bolt_engine *engine, struct bolt_request *requests, size_t count,
                         size_t *first_accepted)
{
	struct bolt_scheduler s;
	struct bolt_error e;

	assert_ok(bolt_scheduler_open(&s, engine, &e) == 0, e);
	s.policy.reckless = true;
	for (size_t i = 0; i < count; i++)
		assert_ok(bolt_scheduler_submit(&s, &requests[i], &e) == 0, e);
	while (s.count) {
		assert_ok(bolt_scheduler_step(&s, &e) == 0, e);
		for (size_t i = 0; first_accepted && i < count; i++)
			first_accepted[i] =
			        requests[i].timing.rounds == 1 ? requests[i].timing.accepted : first_accepted[i];
	}
	bolt_scheduler_close(&s);
	assert_int_equal(engine->pool.free_units, engine->plan.units);
}

static void test_every_accepted_length_leaves_the_reply(void **state)
{
	enum { PROMPT = 45, AFTER = 3 }; /* so that rounds cross a page */
	struct bolt_engine *engine = open_engine("off", 0);
	const struct bolt_ids prompt = random_ids(PROMPT);
	struct bolt_request plain = request_for(prompt, 1 + BOLT_MOST_DRAFTS + AFTER, 1), drafted[BOLT_MAX_DRAFT_ROWS];
	struct bolt_ids predictions[LEN(drafted)];
	size_t accepted[LEN(drafted)] = { 0 };

	(void)state;
	run_requests(engine, &plain, 1, NULL);
	for (uint32_t n = 0; n < LEN(drafted); n++) {
		predictions[n] = random_ids(plain.timing.new_tokens);
		memcpy(predictions[n].data, plain.tokens.data + PROMPT, plain.timing.new_tokens * sizeof(int32_t));
		predictions[n].data[1 + n] ^= 1;
		drafted[n] = request_for(prompt, 1 + n + AFTER, 1);
		drafted[n].prediction = &predictions[n];
	}
	run_requests(engine, drafted, LEN(drafted), accepted);
	for (size_t n = 0; n < LEN(drafted); n++) {
		assert_int_equal(accepted[n], n);
		assert_int_equal(bolt_ids_common(&drafted[n].tokens, &plain.tokens), PROMPT + 1 + n + AFTER);
		bolt_ids_free(&drafted[n].tokens);
	}
	bolt_ids_free(&plain.tokens);
	bolt_engine_close(engine);
}

/* So hot, the noise decides among the eight tokens.  A walk that shares it is then nearly always right. */
static void test_accepted_proposals_leave_the_reply(void **state)
{
	enum { REPLY = 30 };
	struct bolt_engine *engines[] = { open_engine("off", BOLT_RANKS), open_engine("auto", BOLT_RANKS) };
	const struct bolt_ids prompts[] = { random_ids(1), random_ids(90), random_ids(7) };
	struct bolt_request requests[LEN(engines)][LEN(prompts)];

	(void)state;
	for (size_t e = 0; e < LEN(engines); e++) {
		for (size_t i = 0; i < LEN(prompts); i++)
			requests[e][i] = request_for(prompts[i], REPLY, 60);
		requests[e][2].settings.frequency_penalty = 10;
		run_requests(engines[e], requests[e], LEN(prompts), NULL);
		bolt_engine_close(engines[e]);
	}
	for (size_t i = 0; i < LEN(prompts); i++) {
		const struct bolt_timing *t = &requests[1][i].timing;
		assert_int_equal(bolt_ids_common(&requests[0][i].tokens, &requests[1][i].tokens),
		                 prompts[i].count + REPLY);
		assert_that(t->accepted > REPLY / 2 && t->rounds + t->accepted == REPLY - 1,
		            "%zu accepted in %zu rounds", t->accepted, t->rounds);
		bolt_ids_free(&requests[0][i].tokens);
		bolt_ids_free(&requests[1][i].tokens);
	}
}

static void feed(struct bolt_engine *engine, struct bolt_sequence *s, const int32_t *ids, uint32_t rows,
                 enum bolt_role role)
{
	struct bolt_error e;

	assert_true(bolt_sequence_reserve(&engine->pool, s, s->tokens.count + rows));
	bolt_engine_add(engine, s, ids, rows, role, 0);
	assert_ok(bolt_engine_run(engine, NULL, &e) == 0, e);
}

/* One sequence gets there directly.  The other has drafts taken back, its ring overrun, and a detour from a snapshot.
 */
static void test_the_drafter_remembers_only_what_was_kept(void **state)
{
	enum { PROMPT = 150, LENGTH = PROMPT + 40 };
	struct bolt_engine *engine = open_engine("auto", 0);
	const int32_t *ids = random_ids(LENGTH + BOLT_MAX_DRAFT_ROWS).data;
	struct bolt_sequence direct = { 0 }, devious = { .horizon = PROMPT };
	struct bolt_error e;

	(void)state;
	for (size_t at = 0; at < PROMPT; at += 50) {
		feed(engine, &direct, ids + at, 50, BOLT_PROMPT);
		feed(engine, &devious, ids + at, 50, BOLT_PROMPT);
	}
	feed(engine, &direct, ids + PROMPT, LENGTH - PROMPT, BOLT_REPLY);
	assert_ok(bolt_sequence_snapshot(&engine->pool, &devious, &e) == 0, e);
	for (int i = 0; i < 3; i++)
		feed(engine, &devious, random_ids(50).data, 50, BOLT_PROMPT);
	bolt_sequence_rewind(&engine->pool, &devious, PROMPT);
	while (devious.tokens.count < LENGTH) {
		const uint32_t right = 1 + random_below(MIN(LENGTH - devious.tokens.count, BOLT_MAX_DRAFT_ROWS));
		int32_t *rows =
		        memcpy(random_ids(BOLT_MAX_DRAFT_ROWS).data, ids + devious.tokens.count, right * sizeof *ids);
		feed(engine, &devious, rows, BOLT_MAX_DRAFT_ROWS, BOLT_DRAFT);
		bolt_sequence_keep(&devious, right);
	}

	const uint32_t first = bolt_drafting_ask(engine->drafting, &direct, ids[LENGTH], &(struct bolt_sampling){ 0 });
	const uint32_t second =
	        bolt_drafting_ask(engine->drafting, &devious, ids[LENGTH], &(struct bolt_sampling){ 0 });
	float *logits = test_memory(2 * (size_t)VOCAB, sizeof *logits);
	assert_ok(bolt_engine_run(engine, NULL, &e) == 0 && bolt_engine_read_logits(engine, logits, first, &e) == 0 &&
	                  bolt_engine_read_logits(engine, logits + VOCAB, second, &e) == 0,
	          e);
	assert_memory_equal(logits, logits + VOCAB, VOCAB * sizeof *logits);
	assert_memory_equal(engine->drafting->proposed + first, engine->drafting->proposed + second,
	                    BOLT_SLOTS * sizeof *ids);
	bolt_sequence_release(&engine->pool, &direct);
	bolt_sequence_release(&engine->pool, &devious);
	bolt_engine_close(engine);
}

/* The reply is the prediction with a token changed, some put in, some left out, and a part moved. */
static void test_a_prediction_is_found_again(void **state)
{
	static const size_t pieces[][2] = { { 0, 100 },   { 2000, 1 }, { 101, 99 },   { 2100, 20 },
		                            { 200, 100 }, { 330, 70 }, { 1500, 100 }, { 400, 100 } };
	const struct bolt_ids all = random_ids(2200), prediction = { all.data, 2000 };
	struct bolt_ids history = { 0 };
	struct bolt_matcher m;
	struct bolt_offer offer;
	size_t missed = 0;

	(void)state;
	bolt_matcher_start(&m, &prediction, &history);
	for (size_t p = 0; p < LEN(pieces); p++) {
		for (size_t i = pieces[p][0]; i < pieces[p][0] + pieces[p][1]; i++) {
			bolt_matcher_offer(&m, &offer, 1);
			missed += i < prediction.count && !(offer.count && *offer.ids == all.data[i]);
			bolt_ids_push(&history, all.data[i]);
			bolt_matcher_advance(&m);
		}
	}
	assert_in_range(missed, 5, 12); /* one to three after each of five breaks */
	bolt_matcher_free(&m);
	bolt_ids_free(&history);
}

struct machine {
	double per_row, drafter, right; /* costs in plain passes, and how often a draft is right */
};

static double cost_of(struct machine m, uint32_t drafts)
{
	return 1 + m.per_row * drafts + (drafts ? m.drafter : 0);
}

/* Tokens for each plain pass's time. */
static double simulate(struct machine m, bool on_card)
{
	const struct bolt_ids history = { 0 };
	struct bolt_policy p;
	struct bolt_guesser g;
	struct bolt_bid bid;
	double time = 0, tokens = 0;

	bolt_policy_start(&p, on_card, BOLT_MOST_DRAFTS, 1);
	bolt_guesser_start(&g, &history, false, NULL);
	while (tokens < 5000) {
		bolt_guesser_bid(&g, &bid, BOLT_MOST_DRAFTS);
		bolt_policy_choose(&p, &bid, 1);
		if (bid.from_drafter)
			bolt_guesser_expect(&g, (const int32_t[BOLT_SLOTS]){ 0 });
		size_t got = 0;
		for (bool right = true; right && got <= bid.count; got++)
			bolt_guesser_advance(&g, &p, !(right = random_between(0, 1) < m.right), false);
		bolt_policy_learn(&p, &bid, 1, got, 0.01 * cost_of(m, bid.count) * random_between(0.9, 1.1));
		time += cost_of(m, bid.count);
		tokens += (double)got;
	}
	return tokens / time;
}

/* Its first guesses of the costs are those of a card or of a CPU, and here are often far out. */
static void test_the_policy_comes_near_the_best_fixed_length(void **state)
{
	static const struct machine machines[] = {
		{ 0.05, 0.3, 0.8 }, { 0.05, 0.3, 0.5 }, { 0.05, 0.3, 0 },   { 0.24, 0.5, 0.9 },
		{ 0.24, 0.5, 0 },   { 0.6, 0.2, 0.8 },  { 0.02, 0.1, 0.8 }, { 1, 1, 0.8 },
	};

	(void)state;
	for (size_t i = 0; i < 2 * LEN(machines); i++) {
		const struct machine m = machines[i / 2];
		double best = 1, tokens = 1;
		for (uint32_t drafts = 1; drafts <= BOLT_SLOTS; drafts++)
			best = fmax(best, (tokens += pow(m.right, drafts)) / cost_of(m, drafts));
		const double got = simulate(m, i % 2);
		assert_that(got > (best > 1 ? 0.9 : 0.97) * best, "machine %zu.%zu: %.3f, where %.3f was to be had",
		            i / 2, i % 2, got, best);
	}
}

/* test_drafting [cpu|cuda] */
int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		seeded_test(test_every_accepted_length_leaves_the_reply),
		seeded_test(test_accepted_proposals_leave_the_reply),
		seeded_test(test_the_drafter_remembers_only_what_was_kept),
		seeded_test(test_a_prediction_is_found_again),
		seeded_test(test_the_policy_comes_near_the_best_fixed_length),
	};

	device = argc > 1 && strcmp(argv[1], "cuda") == 0 ? BOLT_DEVICE_CUDA : BOLT_DEVICE_CPU;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
