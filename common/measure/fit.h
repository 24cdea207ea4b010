/* What fits in a device's memory: by the plan, and by trying. */
#pragma once

#include "engine/engine.h"
#include "measure/results.h"

struct bolt_fit {
	struct bolt_engine_options setup;
	bool sweep;

	/* Set by bolt_fit_open(). */
	struct bolt_card card;
	double bandwidth; /* bytes a second; or 0 */
	uint32_t most_context;
	char model[BOLT_PATH_MAX], drafter[BOLT_PATH_MAX]; /* the second may be empty */
	char vision[32];                                   /* the one that is assumed */
	const char *name;
	bool assumed; /* the model is Bolt as published, which has not been downloaded */
};

/* Settles the device and the files.  It leaves no context on the card, and setup.store for the caller to close. */
int bolt_fit_open(struct bolt_fit *f, struct bolt_error *e);

/* An engine that is only planned, as bolt-run would with these options. */
struct bolt_engine *bolt_fit_plan(const struct bolt_fit *f, struct bolt_engine_options options, bool drafter,
                                  struct bolt_error *e);

/* The most of the device's memory that one message of so many tokens has in use.  Only a chat takes a snapshot. */
size_t bolt_fit_peak(const struct bolt_engine *engine, size_t tokens);

/* One record: the parts, the table of choices, the ceiling and the advice. */
json_t *bolt_fit_describe(const struct bolt_fit *f, struct bolt_error *e);
/* In fit_text.c. */
void bolt_fit_print(FILE *stream, const json_t *record);

/* In sweep.c.  `options` is the table of f->setup, which it changes for each step. */
int bolt_fit_sweep(struct bolt_fit *f, const struct bolt_option *options, struct bolt_results *results,
                   struct bolt_error *e);
