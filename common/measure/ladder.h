/* Real requests to a server, ours or another's. */
#pragma once

#include "measure/client.h"

struct bolt_ladder {
	struct bolt_strings tests; /* none for all */
	struct bolt_counts generate, prompt, depth, streams, needles, positions;
	uint32_t runs;
	float temperature, top_p;
	uint64_t seed;
	bool think, cached, ignore_eos;
};

int bolt_ladder_check(const struct bolt_ladder *l, struct bolt_error *e);
/* The most requests that it makes at once. */
uint32_t bolt_ladder_slots(const struct bolt_ladder *l);

/* A step that the server refuses gets a record that says so, and the others go on; but then these fail at the end. */
int bolt_ladder_run(const struct bolt_ladder *l, struct bolt_client *c, struct bolt_results *results,
                    struct bolt_error *e);
int bolt_needles_run(const struct bolt_ladder *l, struct bolt_client *c, struct bolt_results *results,
                     struct bolt_error *e);
