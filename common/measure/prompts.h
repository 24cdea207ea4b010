/* The prompts of the benchmarks: tasks from share/prompts, and a made-up log of any length with needles in it. */
#pragma once

#include "base/list.h"

struct bolt_str bolt_code_task(void);
/* They start again after the last. */
struct bolt_str bolt_prose_task(size_t index);

enum { BOLT_MOST_NEEDLES = 16 };

/* The tokens in the whole prompt that has this message; or -1. */
typedef ssize_t bolt_counter(void *context, struct bolt_str message, struct bolt_error *e);

struct bolt_haystack {
	uint64_t seed; /* it also opens the text, so that no other prompt starts alike */
	uint32_t tokens;
	uint32_t needles, position; /* in percent of the log; the others follow evenly, and wrap round */
	struct bolt_str task;       /* without needles, what is asked after the log */
};

/* Replaces `message` with one of just that many tokens, or if the tokenizer allows none, of nearly that many. */
int bolt_haystack_make(struct bolt_text *message, const struct bolt_haystack *h, bolt_counter *count, void *context,
                       struct bolt_error *e);
/* The share of the needles that an answer has. */
double bolt_haystack_score(const struct bolt_haystack *h, struct bolt_str answer);
