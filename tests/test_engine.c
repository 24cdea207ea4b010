/* The engine on a tiny stand-in: what no command line can reach, or can make happen on cue. */
#include <math.h>
#include <unistd.h>

#include "engine/scheduler.h"
#include "model/standin.h"
#include "tests/support.h"

enum { VOCAB = 1280, HIDDEN = 256 };

static atomic_bool never;
static int device; /* that the tests are being run on */

static const char *write_synthetic_model(bool has_fixed_routing)
{
	struct bolt_standin standin = {
		.vocab = VOCAB, .experts = 24, .expert_width = 256, .pinned = has_fixed_routing, .seed = test_seed
	};
	const char *path = test_path(has_fixed_routing ? "fixed_routing.gguf" : "tiny.gguf");
	struct bolt_error e;

	assert_ok(bolt_standin_preset(&standin, "tiny", &e) == 0 && bolt_standin_write(&standin, path, &never, &e) == 0,
	          e);
	return path;
}

static const char *write_model(void)
{
	return write_synthetic_model(false);
}

static struct bolt_engine *open_engine(const char *model, struct bolt_plan_request plan)
{
	struct bolt_error e;
	struct bolt_engine *engine =
	        bolt_engine_open(&(struct bolt_engine_options){ model, .device = device, .plan = plan }, &e);

	assert_ok(engine && bolt_engine_load(engine, &e) == 0, e);
	return engine;
}

/* The synthetic routers are exact in BF16, so a GPU stores them in 16 bits, in tiles of 16 experts. */
static void test_traffic_counts_resident_router_bytes(void **state)
{
	struct bolt_error e;
	struct bolt_engine *engine =
	        bolt_engine_open(&(struct bolt_engine_options){ write_model(), .device = device }, &e);
	size_t saved_bytes = 0;

	(void)state;
	assert_ok(engine, e);
	const struct bolt_model *m = engine->model;
	const double planned_bytes = bolt_model_traffic(m, 1, 1, 0);
	for (size_t i = 0; device == BOLT_DEVICE_CUDA && i < m->shape.layer_count; i++) {
		const struct bolt_matrix *router = m->layers[i].parts[BOLT_ROUTER].matrices;
		const size_t expert_count = router ? router->outs : 0;
		saved_bytes += (4 * expert_count - MIN(4 * expert_count, 2 * roundup(expert_count, 16))) * HIDDEN;
	}
	assert_int_equal(saved_bytes > 0, device == BOLT_DEVICE_CUDA);
	assert_ok(bolt_engine_load(engine, &e) == 0, e);
	assert_int_equal(llround(planned_bytes - bolt_model_traffic(m, 1, 1, 0)), saved_bytes);
	bolt_engine_close(engine);
}

static int32_t *random_ids(size_t count)
{
	int32_t *ids = test_memory(count, sizeof *ids);

	for (size_t i = 0; i < count; i++)
		ids[i] = (int32_t)random_below(VOCAB);
	return ids;
}

static uint32_t add(struct bolt_engine *engine, struct bolt_sequence *s, const int32_t *ids, uint32_t rows,
                    enum bolt_role role)
{
	assert_true(bolt_sequence_reserve(&engine->pool, s, s->tokens.count + rows));
	return bolt_engine_add(engine, s, ids, rows, role, rows);
}

static void run(struct bolt_engine *engine)
{
	struct bolt_error e;

	assert_ok(bolt_engine_run(engine, NULL, &e) == 0, e);
}

static float *logits_of(struct bolt_engine *engine, uint32_t first, uint32_t rows)
{
	float *logits = test_memory((size_t)rows * VOCAB, sizeof *logits);
	struct bolt_error e;

	for (uint32_t row = 0; row < rows; row++)
		assert_ok(bolt_engine_read_logits(engine, logits + (size_t)row * VOCAB, first + row, &e) == 0, e);
	return logits;
}

static float *read_cold(struct bolt_engine *engine, const int32_t *ids, uint32_t count)
{
	struct bolt_sequence s = { 0 };

	add(engine, &s, ids, count, BOLT_PROMPT);
	run(engine);
	bolt_sequence_release(&engine->pool, &s);
	return logits_of(engine, 0, count);
}

/* One sequence of a ragged batch, on its way through `ids`. */
struct walker {
	struct bolt_sequence sequence;
	const int32_t *ids;
	const float *want;
	size_t at, prompt;          /* on a card, whose roles round differently, the prompt ends here */
	uint32_t right, first_pick; /* rows of this pass that follow the ids */
	enum bolt_role role;
};

static void add_piece(struct bolt_engine *engine, struct walker *w, size_t length)
{
	w->at = w->sequence.tokens.count;
	w->role = (enum bolt_role)random_below(3);
	if (device == BOLT_DEVICE_CUDA) {
		w->role = w->at < w->prompt ? BOLT_PROMPT : BOLT_REPLY + random_below(2);
		length = w->at < w->prompt ? w->prompt : length;
	}
	uint32_t rows = random_below(MIN(length - w->at, (size_t)BOLT_MAX_DRAFT_ROWS) + 1);
	int32_t *piece = random_ids(rows);
	w->right = w->role == BOLT_DRAFT ? random_below(rows + 1) : rows;
	memcpy(piece, w->ids + w->at, w->right * sizeof *piece);
	w->first_pick = add(engine, &w->sequence, piece, rows, w->role);
}

/* A prompt in one pass, then the rest as reply rows in another. */
static float *read_in_two(struct bolt_engine *engine, const int32_t *ids, uint32_t prompt, uint32_t count)
{
	float *logits = test_memory((size_t)count * VOCAB, sizeof *logits);
	struct bolt_sequence s = { 0 };

	for (uint32_t at = 0, rows = prompt; at < count; at += rows, rows = count - at) {
		add(engine, &s, ids + at, rows, at ? BOLT_REPLY : BOLT_PROMPT);
		run(engine);
		memcpy(logits + (size_t)at * VOCAB, logits_of(engine, 0, rows), sizeof *logits * VOCAB * rows);
	}
	bolt_sequence_release(&engine->pool, &s);
	return logits;
}

enum { LENGTH = 140, SEQUENCES = 3 };
static const struct bolt_plan_request ragged = { LENGTH, SEQUENCES, LENGTH, BOLT_MAX_DRAFT_ROWS, true, 3 };

static void walk_together(struct bolt_engine *engine, size_t count)
{
	struct walker walkers[SEQUENCES] = { 0 };

	for (struct walker *w = walkers; w < walkers + count; w++) {
		w->ids = random_ids(LENGTH);
		w->prompt = 1 + random_below(LENGTH / 2);
		w->want = read_in_two(engine, w->ids, (uint32_t)w->prompt, LENGTH);
	}
	for (int pass = 0; pass < 20; pass++) {
		for (struct walker *w = walkers; w < walkers + count; w++)
			add_piece(engine, w, LENGTH);
		run(engine);
		for (struct walker *w = walkers; w < walkers + count; w++) {
			assert_memory_equal(logits_of(engine, w->first_pick, w->right), w->want + w->at * VOCAB,
			                    sizeof(float) * VOCAB * w->right);
			if (w->role == BOLT_DRAFT)
				bolt_sequence_keep(&w->sequence, w->right);
		}
	}
	for (struct walker *w = walkers; w < walkers + count; w++) {
		assert_true(w->sequence.tokens.count > LENGTH / 2);
		bolt_sequence_release(&engine->pool, &w->sequence);
	}
	assert_int_equal(engine->pool.free_units, engine->plan.units);
	bolt_engine_close(engine);
}

static void test_roles_and_neighbours_change_no_logit(void **state)
{
	(void)state;
	walk_together(open_engine(write_model(), ragged), SEQUENCES);
}

/* With room for a third of the experts. */
static struct bolt_engine *open_cramped(const char *model, const char *kernels)
{
	struct bolt_engine_options options = { model, kernels, .device = device, .plan = ragged };
	struct bolt_error e;

	struct bolt_engine *engine = bolt_engine_open(&options, &e);
	assert_ok(engine, e);
	struct bolt_plan plan = engine->plan;
	plan.limits.host_experts = true;
	plan.absent_bytes = plan.weights.experts * 2 / 3;
	plan.weights.experts -= plan.absent_bytes;
	engine->plan = plan;
	assert_ok(bolt_engine_load(engine, &e) == 0, e);
	return engine;
}

/*
 * The CPU computes a decode row's offloaded experts, without the GPU's rounding to 16 bits.  The routing is fixed,
 * because that difference could otherwise change a near tie, and with it every later row.
 */
static void test_experts_in_system_memory(void **state)
{
	enum { PROMPT = 9, COUNT = 24 };
	const char *model = write_synthetic_model(true);
	const int32_t *ids = random_ids(COUNT);
	struct bolt_engine *whole = open_engine(model, ragged), *cramped = open_cramped(model, "plain");
	const float *want = read_in_two(whole, ids, PROMPT, COUNT), *got = read_in_two(cramped, ids, PROMPT, COUNT);
	float max_difference = 0;

	(void)state;
	assert_memory_equal(got, want, sizeof *got * VOCAB * PROMPT);
	for (size_t i = (size_t)PROMPT * VOCAB; i < (size_t)COUNT * VOCAB; i++) {
		assert_that(fabsf(got[i] - want[i]) < 0.01f, "logit %zu of row %zu is %g, expected %g", i % VOCAB,
		            i / VOCAB, got[i], want[i]);
		max_difference = fmaxf(max_difference, fabsf(got[i] - want[i]));
	}
	assert_that(max_difference > 0, "no expert was computed on the CPU");
	bolt_engine_close(whole);
	bolt_engine_close(cramped);
	walk_together(open_cramped(write_model(), NULL), 2);
}

static bool until_halfway(void *context, double done)
{
	(void)context;
	return done < 0.5;
}

static void test_an_abandoned_pass_goes_back_to_the_snapshot(void **state)
{
	struct bolt_engine *engine =
	        open_engine(write_model(), (struct bolt_plan_request){ .context = 200, .all_logits = true });
	const int32_t *ids = random_ids(100);
	const float *want = read_cold(engine, ids, 100);
	struct bolt_sequence s = { 0 };
	struct bolt_error e;

	(void)state;
	add(engine, &s, ids, 70, BOLT_PROMPT);
	run(engine);
	assert_ok(bolt_sequence_snapshot(&engine->pool, &s, &e) == 0, e);
	add(engine, &s, random_ids(80), 80, BOLT_PROMPT);
	run(engine);
	add(engine, &s, ids, 5, BOLT_PROMPT);
	assert_int_equal(bolt_engine_run(engine, &(struct bolt_watcher){ until_halfway }, &e), BOLT_ABANDONED);
	assert_int_equal(s.tokens.count, 70);
	add(engine, &s, ids + 70, 30, BOLT_PROMPT);
	run(engine);
	assert_memory_equal(logits_of(engine, 0, 30), want + (size_t)70 * VOCAB, sizeof(float) * VOCAB * 30);

	bolt_sequence_rewind(&engine->pool, &s, 69);
	assert_int_equal(s.tokens.count, 0);
	add(engine, &s, ids, 100, BOLT_PROMPT);
	run(engine);
	assert_memory_equal(logits_of(engine, 0, 100), want, sizeof(float) * VOCAB * 100);
	bolt_sequence_release(&engine->pool, &s);
	bolt_engine_close(engine);
}

/* A tap after the last layer, fed to the trunk alone as an embedding, must give the model's own logits. */
static void test_taps_and_embeddings(void **state)
{
	enum { ROWS = 6 };
	struct bolt_engine *engine =
	        open_engine(write_model(), (struct bolt_plan_request){ .context = 64, .all_logits = true });
	struct bolt_model *m = engine->model;
	float residual[ROWS * HIDDEN];
	int32_t ids[ROWS] = { 0 };
	struct bolt_error e;

	(void)state;
	struct bolt_tap tap = { m->shape.layer_count - 1,
		                { engine->ops->alloc(engine->device, sizeof residual, &e), 0, HIDDEN } };
	engine->forward.taps = &tap;
	engine->forward.tap_count = 1;
	const float *want = read_cold(engine, random_ids(ROWS), ROWS);
	assert_ok(engine->ops->read(engine->device, residual, tap.to.buffer, 0, sizeof residual, &e) == 0, e);

	struct bolt_model *trunk = test_memory(1, sizeof *trunk + sizeof trunk->layers[0]);
	trunk->shape = m->shape;
	trunk->shape.layer_count = 0;
	trunk->layers[0] = *bolt_model_trunk(m);
	engine->forward.model = trunk;
	engine->batch.embeddings = residual;
	for (size_t row = 1; row < ROWS; row++)
		ids[row] = BOLT_EMBEDDED;
	assert_memory_equal(read_cold(engine, ids, ROWS) + VOCAB, want, sizeof(float) * VOCAB * (ROWS - 1));
	bolt_engine_close(engine);
}

enum { REQUESTS = 5, PROMPT = 60, CONTEXT = 256 };

/* Either runs into a new page. */
static uint32_t reply_length(void)
{
	return device == BOLT_DEVICE_CUDA ? 10 : 150;
}

/* Returns how often a request that had been running was left without its memory. */
static size_t run_requests(struct bolt_engine *engine, const int32_t *prompts, struct bolt_request *requests)
{
	struct bolt_scheduler s;
	struct bolt_error e;
	size_t parked = 0;

	assert_ok(bolt_scheduler_open(&s, engine, &e) == 0, e);
	for (size_t i = 0; i < REQUESTS; i++) {
		requests[i] = (struct bolt_request){ .settings = BOLT_REPLY_DEFAULTS };
		requests[i].settings.max_tokens = reply_length();
		requests[i].settings.ignore_stops = true;
		bolt_ids_add(&requests[i].tokens, prompts + i * PROMPT, PROMPT);
		assert_ok(bolt_scheduler_submit(&s, &requests[i], &e) == 0, e);
	}
	while (s.count) {
		assert_ok(bolt_scheduler_step(&s, &e) == 0, e);
		for (const struct bolt_request *r = s.requests; r; r = r->next)
			parked += r->timing.new_tokens && !r->sequence->has_state;
	}
	bolt_scheduler_close(&s);
	return parked;
}

static void test_a_short_pool_parks_and_changes_no_reply(void **state)
{
	struct bolt_engine *engine = open_engine(write_model(), (struct bolt_plan_request){ CONTEXT, REQUESTS });
	struct bolt_request roomy[REQUESTS], cramped[REQUESTS];
	const int32_t *prompts = random_ids((size_t)REQUESTS * PROMPT);
	struct bolt_error e;

	(void)state;
	assert_int_equal(run_requests(engine, prompts, roomy), 0);
	bolt_pool_close(&engine->pool);
	engine->plan.units = 3 * engine->plan.state_units + 4;
	assert_ok(bolt_pool_open(&engine->pool, &engine->plan, engine->device, &e) == 0, e);
	engine->batch.pool = engine->pool.buffer;
	assert_true(run_requests(engine, prompts, cramped) > 0);
	for (size_t i = 0; i < REQUESTS; i++) {
		assert_int_equal(bolt_ids_common(&roomy[i].tokens, &cramped[i].tokens), PROMPT + reply_length());
		bolt_ids_free(&roomy[i].tokens);
		bolt_ids_free(&cramped[i].tokens);
	}
	bolt_engine_close(engine);
}

static void test_the_plan_stays_within_the_memory(void **state)
{
	struct bolt_engine *engine = open_engine(write_model(), (struct bolt_plan_request){ 0 });
	size_t refused = 0, paged = 0, shortened = 0;
	struct bolt_plan p;
	struct bolt_error e;

	(void)state;
	for (size_t memory = 1 << 20; memory < 800 << 20; memory += 300 << 10) {
		const struct bolt_plan_request r = { .sequences = 2, .chunk = 64, .threads = 1, .memory = memory };
		if (bolt_plan_make(&p, engine->model, engine->ops, &r, &e) < 0) {
			assert_non_null(strstr(e.text, "too little memory"));
			assert_int_equal(paged + shortened, 0);
			refused++;
			continue;
		}
		assert_true(p.weights.dense + p.weights.experts + p.work_bytes + p.logit_bytes + p.scratch_bytes +
		                    p.units * p.unit_bytes <
		            memory);
		assert_true(p.state_units + howmany(p.context, BOLT_PAGE_TOKENS) <= p.units);
		paged += p.absent_bytes > 0;
		shortened += p.context < engine->model->shape.context;
	}
	assert_true(refused && paged && shortened > paged);
	assert_int_equal(p.context, engine->model->shape.context);
	bolt_engine_close(engine);
}

/* Whatever opens must also run. */
static bool opens(const char *path)
{
	struct bolt_error e = { "" };
	struct bolt_engine *engine = bolt_engine_open(
	        &(struct bolt_engine_options){
	                path, .device = BOLT_DEVICE_CPU,
	                .plan = { .context = 64, .chunk = 2, .all_logits = true, .threads = 1 } },
	        &e);
	struct bolt_sequence s = { 0 };

	assert_true(engine || *e.text);
	if (!engine)
		return false;
	assert_ok(bolt_engine_load(engine, &e) == 0, e);
	add(engine, &s, (int32_t[]){ 0, 1 }, 2, BOLT_PROMPT);
	run(engine);
	bolt_sequence_release(&engine->pool, &s);
	bolt_engine_close(engine);
	return true;
}

static void test_damaged_files_are_refused_or_harmless(void **state)
{
	const char *path = write_model();
	struct bolt_error e;
	struct bolt_store *store = bolt_store_open(path, &e);
	size_t refused = 0;

	(void)state;
	assert_ok(store, e);
	const uint8_t *start = store->files->data;
	size_t size = store->files->size,
	       settings = (size_t)(bolt_gguf_find(&store->gguf, "tokenizer.ggml.tokens")->data - start);
	size_t table = (size_t)(store->gguf.keys[store->gguf.key_count - 1].data - start);
	bolt_store_close(store);
	FILE *f = fopen(path, "r+e");
	assert_that(f, "cannot open %s", path);
	for (int trial = 0; trial < 900; trial++) {
		off_t at = (off_t)(trial % 3 == 0   ? random_below(settings)
		                   : trial % 3 == 1 ? random_below(table)
		                                    : table + random_below(5000));
		uint8_t was, now = (uint8_t)random_below(trial % 2 ? 256 : 4);
		assert_true(pread(fileno(f), &was, 1, at) == 1 && pwrite(fileno(f), &now, 1, at) == 1);
		refused += !opens(path);
		assert_true(pwrite(fileno(f), &was, 1, at) == 1);
	}
	assert_true(refused > 450 && opens(path));
	for (size--; size; size = size * 6 / 7)
		assert_true(ftruncate(fileno(f), (off_t)size) == 0 && !opens(path));
	fclose(f);
}

/* test_engine [cpu|cuda] */
int main(int argc, char **argv)
{
	const struct CMUnitTest on_cpu[] = {
		seeded_test(test_traffic_counts_resident_router_bytes),
		seeded_test(test_roles_and_neighbours_change_no_logit),
		seeded_test(test_an_abandoned_pass_goes_back_to_the_snapshot),
		seeded_test(test_taps_and_embeddings),
		seeded_test(test_a_short_pool_parks_and_changes_no_reply),
		seeded_test(test_the_plan_stays_within_the_memory),
		seeded_test(test_damaged_files_are_refused_or_harmless),
	}, on_card[] = {
		seeded_test(test_traffic_counts_resident_router_bytes),
		seeded_test(test_roles_and_neighbours_change_no_logit),
		seeded_test(test_an_abandoned_pass_goes_back_to_the_snapshot),
		seeded_test(test_taps_and_embeddings),
		seeded_test(test_a_short_pool_parks_and_changes_no_reply),
		seeded_test(test_experts_in_system_memory),
	};

	device = argc > 1 && strcmp(argv[1], "cuda") == 0 ? BOLT_DEVICE_CUDA : BOLT_DEVICE_CPU;
	return device == BOLT_DEVICE_CUDA ? cmocka_run_group_tests(on_card, NULL, NULL)
	                                  : cmocka_run_group_tests(on_cpu, NULL, NULL);
}
