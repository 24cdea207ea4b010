/* What decides a reply's next token, beside the logits: the settings, and what has been drawn so far. */
#pragma once

#include "kernels/ops.h"
#include "text/grammar.h"

#define BOLT_UNLIMITED UINT32_MAX
#define BOLT_AUTOMATIC (UINT32_MAX - 1)

struct bolt_reply_settings {
	struct bolt_sampling sampling;
	/* On the tokens of the reply so far. */
	float repeat_penalty, presence_penalty, frequency_penalty;
	uint32_t max_tokens;
	/* Tokens of reasoning before </think> is forced.  BOLT_AUTOMATIC keeps a quarter of the room for the answer. */
	uint32_t think_budget;
	bool ignore_stops, no_calls;
	const struct bolt_grammar *grammar;   /* of what follows the thinking; or NULL.  Borrowed, like the next. */
	const struct bolt_adjustment *biases; /* at most one for each token, with a penalty of 1 */
	size_t bias_count;
	bool logprobs;
	uint32_t alternative_count;
};

/* The model card's. */
#define BOLT_REPLY_DEFAULTS                                 \
	{ .sampling = { .temperature = 1, .top_p = 0.95f }, \
	  .repeat_penalty = 1,                              \
	  .max_tokens = BOLT_UNLIMITED,                     \
	  .think_budget = BOLT_AUTOMATIC }

struct bolt_sampler {
	struct bolt_reply_settings settings; /* with the limit and the budget made definite */
	const struct bolt_vocab *vocab;
	uint32_t drawn;
	bool thinking, thinking_cut;
	struct bolt_adjustment *adjustments;
	size_t adjustment_count;
	uint32_t *adjustment_of; /* by token: its index + 1, or 0 until it is drawn; NULL without penalties */
	struct bolt_parse *parse;
	uint8_t *allowed;
	uint32_t vocab_size;
	struct bolt_choice alternatives[BOLT_MAX_ALTERNATIVES];
};

/* `room` is what the context has left after the prompt.  Only a grammar needs the trie. */
int bolt_sampler_start(struct bolt_sampler *s, const struct bolt_reply_settings *settings, const struct bolt_vocab *v,
                       const struct bolt_trie *trie, uint32_t vocab_size, const struct bolt_ids *prompt, uint32_t room,
                       struct bolt_error *e);
void bolt_sampler_free(struct bolt_sampler *s);

/* A draw is first made among all tokens, since the model is mostly right by itself and a mask holds up a card. */
struct bolt_draw bolt_sampler_draw(struct bolt_sampler *s, uint32_t row, uint32_t position);
/* If the token drawn is not allowed, gives the draw a mask and returns true: it is then to be made again. */
bool bolt_sampler_objects(struct bolt_sampler *s, struct bolt_draw *draw);
/* Whether a draw may be made before the tokens ahead of it have been accepted. */
bool bolt_sampler_draws_ahead(const struct bolt_sampler *s);

/* Whether the draws need nothing from the host: no grammar, penalty, bias, logprobs or forbidden token. */
bool bolt_sampler_is_unconstrained(const struct bolt_sampler *s);
/* Whether neither the think budget nor max_tokens is reached within the next token_count tokens. */
bool bolt_sampler_is_within_limits(const struct bolt_sampler *s, uint32_t token_count);
/* The tokens that end the reply; or NULL. */
const struct bolt_ids *bolt_sampler_get_stop_tokens(const struct bolt_sampler *s);

/* Takes note of a drawn token.  False if the reply ends in its place. */
bool bolt_sampler_accept(struct bolt_sampler *s, int32_t token);

/* What to take from a logit to get its log-probability. */
double bolt_log_total(const float *logits, size_t count);

/* Below 2^53, so that any reader of JSON keeps it whole. */
uint64_t bolt_random_seed(void);
