/* Guesses a reply's next tokens from a text that it may be following: its own past, or a user's prediction. */
#pragma once

#include "base/list.h"
#include "kernels/ops.h"

enum { BOLT_MOST_DRAFTS = BOLT_MAX_DRAFT_ROWS - 1, BOLT_MATCH_CLASSES = 9 };

/* How often something has come true, lately. */
struct bolt_rate {
	float value;
	uint32_t weight; /* as so many trials */
};

void bolt_rate_note(struct bolt_rate *r, bool hit);

struct bolt_offer {
	uint32_t count;
	int32_t ids[BOLT_MOST_DRAFTS];
	float chances[BOLT_MOST_DRAFTS]; /* that an id and all before it are right */
};

struct bolt_matcher {
	const struct bolt_ids *text, *history;      /* may be one and the same, and may grow */
	size_t next, matched;                       /* the history ends with the `matched` tokens before text[next] */
	size_t resume;                              /* where the last long match broke off */
	struct bolt_rate rates[BOLT_MATCH_CLASSES]; /* of the next token, by the length of the match */

	/* Chains of the places where the same three tokens end.  Without memory for them, guesses are only fewer. */
	struct bolt_ids newest, older;
};

void bolt_matcher_start(struct bolt_matcher *m, const struct bolt_ids *text, const struct bolt_ids *history);
void bolt_matcher_free(struct bolt_matcher *m);

/* Expects the history to go on with the start of the text. */
void bolt_matcher_restart(struct bolt_matcher *m);

/* The history has gained one token.  Every guess is scored, whether or not it was drafted. */
void bolt_matcher_advance(struct bolt_matcher *m);

void bolt_matcher_offer(const struct bolt_matcher *m, struct bolt_offer *offer, uint32_t most);
