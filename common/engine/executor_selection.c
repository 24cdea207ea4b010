#include "engine/executor_selection.h"

#include <err.h>
#include <stdlib.h>
#include <xxhash.h>

/* The first pass compiles the program, the second captures the graph, and each commits the rows of the one before. */
enum { TRIAL_PASS_COUNT = 3, MAX_TRIAL_SEQUENCES = 2 };

struct trial {
	struct bolt_engine *engine;
	struct bolt_sequence sequences[MAX_TRIAL_SEQUENCES];
	uint32_t sequence_count, row_count;
	float *logits; /* one row */
};

struct trial_result {
	uint64_t hash;  /* of the sampled tokens and the last pass's logits */
	double seconds; /* of the fastest pass */
};

/* A batch of BOLT_BLOCK_ROWS rows verifies the drafter's proposal, if there is a drafter. */
static void add_trial_rows(struct trial *trial, struct bolt_sequence *s, uint32_t row_count, uint64_t *seed)
{
	struct bolt_engine *engine = trial->engine;
	const struct bolt_sampling sampling = { .temperature = 1, .top_p = 0.95f, .seed = *seed };
	const uint32_t position = (uint32_t)s->tokens.count;
	int32_t ids[BOLT_MAX_PERSISTENT_ROWS] = {};

	for (uint32_t i = 0; i < row_count; i++)
		ids[i] = (int32_t)(bolt_random(seed) % engine->plan.limits.vocab);
	if (engine->drafting && trial->row_count == BOLT_BLOCK_ROWS) {
		const uint32_t first = bolt_drafting_ask(engine->drafting, s, ids[0], &sampling);
		for (uint32_t i = 1; i < row_count; i++)
			ids[i] = BOLT_INDIRECT(first + i - 1);
	}
	const enum bolt_role role = row_count <= engine->plan.limits.draft_rows ? BOLT_DRAFT : BOLT_REPLY;
	const uint32_t first_row = bolt_engine_add(engine, s, ids, row_count, role, row_count);
	for (uint32_t i = 0; i < row_count; i++)
		engine->draws[engine->draw_count++] =
		        (struct bolt_draw){ .row = first_row + i, .position = position + i + 1, .sampling = sampling };
}

static int run_trial_pass(struct trial *trial, uint64_t *seed, struct trial_result *result, struct bolt_error *e)
{
	struct bolt_engine *engine = trial->engine;
	const double start = bolt_now();

	for (uint32_t i = 0; i < trial->sequence_count; i++)
		add_trial_rows(trial, &trial->sequences[i], (trial->row_count + i) / trial->sequence_count, seed);
	bolt_engine_submit(engine);
	if (bolt_engine_wait(engine, e) < 0)
		return -1;
	result->seconds = fmin(result->seconds, bolt_now() - start);
	result->hash = XXH3_64bits_withSeed(engine->sampled, trial->row_count * sizeof *engine->sampled, result->hash);
	for (struct bolt_sequence *s = trial->sequences; s < trial->sequences + trial->sequence_count; s++)
		if (s->drafts.count)
			bolt_sequence_keep(s, (uint32_t)s->drafts.count);
	return 0;
}

/* Runs the same passes from an empty state.  Returns 1 if the persistent kernel was selected but did not run them. */
static int run_trial(struct trial *trial, uint32_t row_mask, struct trial_result *result, struct bolt_error *e)
{
	struct bolt_engine *engine = trial->engine;
	struct bolt_executor *executor = &engine->device->executor;
	const uint64_t first_pass_count = executor->persistent_pass_count;
	const size_t token_count = (size_t)TRIAL_PASS_COUNT * trial->row_count;
	const uint32_t max_sequence_count = trial->row_count > BOLT_BLOCK_ROWS ? engine->plan.limits.spans : 1;
	uint64_t seed = 0;
	int status = 0;

	*result = (struct trial_result){ .seconds = INFINITY };
	executor->persistent_row_mask = row_mask;
	for (trial->sequence_count = 0; trial->sequence_count < MAX_TRIAL_SEQUENCES; trial->sequence_count++)
		if (trial->sequence_count == max_sequence_count ||
		    !bolt_sequence_reserve(&engine->pool, &trial->sequences[trial->sequence_count], token_count))
			break;
	if (trial->sequence_count == 0)
		return bolt_fail_memory(e);
	for (uint32_t pass = 1; pass <= TRIAL_PASS_COUNT && status == 0; pass++)
		if ((status = run_trial_pass(trial, &seed, result, e)) == 0)
			status = row_mask && executor->persistent_pass_count != first_pass_count + pass;
	for (uint32_t row = 0; row < trial->row_count && status == 0; row++) {
		status = bolt_engine_read_logits(engine, trial->logits, row, e);
		result->hash =
		        XXH3_64bits_withSeed(trial->logits, engine->plan.limits.vocab * sizeof(float), result->hash);
	}
	for (size_t i = 0; i < LEN(trial->sequences); i++)
		bolt_sequence_release(&engine->pool, &trial->sequences[i]);
	return status;
}

/* Returns 1 if the persistent kernel is to run the batch sizes in `row_mask`, and otherwise 0 or -1. */
static int compare_executors(struct trial *trial, uint32_t row_mask, struct bolt_error *e)
{
	struct bolt_executor *executor = &trial->engine->device->executor;
	struct trial_result persistent, graph;
	const int status = run_trial(trial, row_mask, &persistent, e);

	if (status < 0 && !executor->has_failed)
		return -1;
	if (status < 0)
		warnx("%s", e->text);
	if (status != 0)
		return 0;
	if (run_trial(trial, 0, &graph, e) < 0)
		return -1;
	if (persistent.hash != graph.hash) {
		warnx("the persistent kernel's results differ from the graph executor's at batch size %u; using the graph executor",
		      trial->row_count);
		executor->has_failed = true;
	}
	return !executor->has_valid_timing || persistent.seconds < graph.seconds;
}

int bolt_engine_select_executors(struct bolt_engine *engine, struct bolt_error *e)
{
	/* Each class of batch sizes is represented by its largest. */
	static const uint32_t class_limits[] = { 1, BOLT_BLOCK_ROWS, BOLT_MAX_PERSISTENT_ROWS };
	struct bolt_executor *executor = &engine->device->executor;
	const uint32_t max_row_count =
	        MIN(engine->plan.reply_rows, howmany(engine->plan.context, TRIAL_PASS_COUNT) - 1);
	struct trial trial = { .engine = engine };
	uint32_t selected_mask = 0;
	int status = 0;

	if (!executor->is_automatic || !bolt_engine_can_submit(engine))
		return 0;
	if (!(trial.logits = bolt_alloc(engine->plan.limits.vocab, sizeof *trial.logits, e)))
		return -1;
	for (size_t i = 0;
	     i < LEN(class_limits) && trial.row_count < max_row_count && status >= 0 && !executor->has_failed; i++) {
		const uint32_t min_row_count = trial.row_count + 1;
		trial.row_count = MIN(class_limits[i], max_row_count);
		const uint32_t row_mask = bolt_get_row_mask(min_row_count, trial.row_count);
		status = compare_executors(&trial, row_mask, e);
		selected_mask |= status > 0 ? row_mask : 0;
	}
	executor->persistent_row_mask = executor->has_failed ? 0 : selected_mask;
	free(trial.logits);
	return MIN(status, 0);
}
