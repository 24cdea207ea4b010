/*
 * Chooses what each reply drafts in a round: whatever gives the most tokens a second, by what passes have cost and how
 * often each source has been right.  It decides only the speed, since a draft is kept only if it is what was drawn.
 */
#pragma once

#include "engine/matcher.h"
#include "kernels/drafting.h"

/* One reply's part in a round. */
struct bolt_bid {
	struct bolt_offer offer; /* the best of those that cost nothing to make */
	uint32_t room;           /* for drafts */

	/* The choice. */
	uint32_t count;
	bool from_drafter;
};

enum { BOLT_COST_CLASSES = 32 };

struct bolt_policy {
	uint32_t most_drafts, most_drafters; /* in a pass */
	bool reckless;                       /* every draft at full length, whatever it costs; for tests */

	/* A pass costs `seconds`, times a first guess from these three, times what has been learnt of its class. */
	double per_row, first_drafter, per_drafter;
	double seconds, corrections[2][BOLT_COST_CLASSES];
	uint32_t unchecked; /* rounds since one had no drafts */

	struct bolt_rate depths[BOLT_SLOTS]; /* of the drafter's tokens, given that those before were right */
	double credit;                       /* in plain passes: what it has gained lately, and so may lose */
};

void bolt_policy_start(struct bolt_policy *p, bool on_card, uint32_t most_drafts, uint32_t most_drafters);
void bolt_policy_choose(const struct bolt_policy *p, struct bolt_bid *bids, size_t count);

/* After a round of these bids that gave `tokens`.  `seconds` is 0 if the pass had other work too. */
void bolt_policy_learn(struct bolt_policy *p, const struct bolt_bid *bids, size_t count, size_t tokens, double seconds);

/* The tokens that are worth expecting of an offer. */
float bolt_offer_worth(const struct bolt_offer *offer);
