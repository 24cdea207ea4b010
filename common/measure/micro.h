/* The forward pass alone, on random tokens: no tokenizer and no sampling. */
#pragma once

#include "engine/engine.h"
#include "measure/results.h"

enum { BOLT_MICRO_ROWS = 8 };

/* Every combination is run.  A 0 leaves a test out. */
struct bolt_micro {
	struct bolt_counts streams;          /* sequences in a test of decoding several at once */
	struct bolt_counts prompt, generate; /* tokens in a run */
	struct bolt_counts depth;            /* tokens in the context before each run */
	uint32_t runs;
	bool profile;
};

/* Sets what the tests need of the plan. */
int bolt_micro_plan(const struct bolt_micro *m, struct bolt_plan_request *plan, struct bolt_error *e);
int bolt_micro_run(const struct bolt_micro *m, struct bolt_engine *engine, struct bolt_results *results,
                   struct bolt_error *e);

/* Bytes a second, on no more memory than the model has. */
double bolt_engine_bandwidth(const struct bolt_engine *engine, size_t most);

/*
 * In profile.c.  Each operation between these two calls is timed.  The second adds {name: ms a pass} to `record`, both
 * as measured and as the floor that the memory bandwidth `bytes_per_second` sets.
 */
void bolt_profile_start(struct bolt_engine *engine, bool has_prompt_rows);
void bolt_profile_end(json_t *record, size_t pass_count, double bytes_per_second);
