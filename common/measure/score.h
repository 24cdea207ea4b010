/* What drafts would have given on text that has already been written. */
#pragma once

#include "engine/scheduler.h"

struct bolt_tally {
	size_t rounds, tokens;
	size_t reached[BOLT_MOST_DRAFTS], right[BOLT_MOST_DRAFTS]; /* by depth: drafts with all before them right */
};

/* The caller fills in the first two, and zeroes the rest. */
struct bolt_scorer {
	struct bolt_scheduler *scheduler;
	const struct bolt_ids *prediction; /* may be empty */
	struct bolt_sequence sequence;
	struct bolt_tally tallies[BOLT_SOURCE_COUNT];
};

/* What follows these ids, the last of which is pending: from the drafter if there is one, or else by copying. */
int bolt_scorer_propose(struct bolt_scorer *s, struct bolt_ids ids, struct bolt_offer *offer, struct bolt_error *e);

/* Replays a sequence in rounds, once for each source.  The first `prompt` tokens, and the one after, are given. */
int bolt_scorer_add(struct bolt_scorer *s, struct bolt_ids ids, size_t prompt, struct bolt_error *e);

/* A line of a table, or of JSON, for each source that has had a round. */
int bolt_scorer_report(const struct bolt_scorer *s, FILE *stream, bool table, struct bolt_error *e);

void bolt_scorer_free(struct bolt_scorer *s);
