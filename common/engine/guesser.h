/* One reply's sources of drafts. */
#pragma once

#include "engine/policy.h"

enum bolt_source { BOLT_FROM_COPY, BOLT_FROM_PREDICTION, BOLT_FROM_DRAFTER, BOLT_SOURCE_COUNT };

struct bolt_guesser {
	struct bolt_matcher matchers[BOLT_FROM_DRAFTER]; /* one that has no text is not in use */
	/* The drafter's last proposal, of which the first `right` have come true; the rest are still to be scored. */
	int32_t proposed[BOLT_SLOTS];
	uint32_t right;
};

/* `prediction` may be NULL.  Both lists are borrowed. */
void bolt_guesser_start(struct bolt_guesser *g, const struct bolt_ids *history, bool copies,
                        const struct bolt_ids *prediction);
void bolt_guesser_free(struct bolt_guesser *g);

void bolt_guesser_bid(const struct bolt_guesser *g, struct bolt_bid *bid, uint32_t room);
void bolt_guesser_expect(struct bolt_guesser *g, const int32_t proposed[BOLT_SLOTS]);

/* The history has gained this token.  A prediction is of the answer, so it starts again once the thinking has ended. */
void bolt_guesser_advance(struct bolt_guesser *g, struct bolt_policy *policy, int32_t token, bool ends_thinking);
