#include "engine/sampler.h"

#include <stdlib.h>
#include <sys/random.h>

#include "text/reply.h"

enum { MOST_ANSWER_ROOM = 8192 };

int bolt_sampler_start(struct bolt_sampler *s, const struct bolt_reply_settings *settings, const struct bolt_vocab *v,
                       const struct bolt_trie *trie, uint32_t vocab_size, const struct bolt_ids *prompt, uint32_t room,
                       struct bolt_error *e)
{
	uint32_t limit = MIN(settings->max_tokens, room), answer = MIN(howmany(limit, 4), MOST_ANSWER_ROOM);

	*s = (struct bolt_sampler){ *settings, v, .thinking = bolt_prompt_thinks(v, prompt) };
	s->settings.max_tokens = limit;
	if (settings->think_budget == BOLT_AUTOMATIC)
		s->settings.think_budget = MAX(limit - answer, 1u) - 1; /* </think> is a token too */
	s->vocab_size = vocab_size;
	if (!(s->allowed = bolt_alloc(howmany(vocab_size, 8), 1, e)) ||
	    (settings->grammar && !(s->parse = bolt_parse_new(settings->grammar, trie, e))))
		return -1;

	const bool penalises =
	        settings->repeat_penalty != 1 || settings->presence_penalty != 0 || settings->frequency_penalty != 0;
	if (!(s->adjustments = bolt_alloc(settings->bias_count + (penalises ? MIN(limit, vocab_size) : 0),
	                                  sizeof *s->adjustments, e)))
		return -1;
	for (; s->adjustment_count < settings->bias_count; s->adjustment_count++)
		s->adjustments[s->adjustment_count] = settings->biases[s->adjustment_count];
	return penalises && !(s->adjustment_of = bolt_alloc(vocab_size, sizeof *s->adjustment_of, e)) ? -1 : 0;
}

void bolt_sampler_free(struct bolt_sampler *s)
{
	free(s->adjustments);
	free(s->adjustment_of);
	free(s->allowed);
	bolt_parse_free(s->parse);
	*s = (struct bolt_sampler){ s->settings, .thinking_cut = s->thinking_cut };
}

struct bolt_draw bolt_sampler_draw(struct bolt_sampler *s, uint32_t row, uint32_t position)
{
	return (struct bolt_draw){
		row,
		position,
		s->settings.sampling,
		s->adjustments,
		s->adjustment_count,
		.logprobs = s->settings.logprobs,
		.alternative_count = s->settings.alternative_count,
		.alternatives = s->alternatives,
	};
}

bool bolt_sampler_draws_ahead(const struct bolt_sampler *s)
{
	return !s->adjustment_of && !s->settings.logprobs;
}

bool bolt_sampler_is_unconstrained(const struct bolt_sampler *s)
{
	return bolt_sampler_draws_ahead(s) && !s->adjustment_count && !s->parse && !s->settings.no_calls;
}

bool bolt_sampler_is_within_limits(const struct bolt_sampler *s, uint32_t token_count)
{
	const uint32_t total = s->drawn + token_count;

	return total < s->settings.max_tokens && (!s->thinking || total <= s->settings.think_budget);
}

static bool obeys_stop_tokens(const struct bolt_sampler *s)
{
	return !s->settings.ignore_stops || s->parse;
}

const struct bolt_ids *bolt_sampler_get_stop_tokens(const struct bolt_sampler *s)
{
	return obeys_stop_tokens(s) ? &s->vocab->stops : NULL;
}

static bool is_stop(const struct bolt_sampler *s, int32_t token)
{
	for (size_t i = 0; i < s->vocab->stops.count; i++)
		if (token == s->vocab->stops.data[i])
			return true;
	return false;
}

static bool must_stop_thinking(const struct bolt_sampler *s)
{
	return s->thinking && s->drawn >= s->settings.think_budget;
}

/* A reply that owes an answer of some form cannot end, or start a call, while it thinks. */
static bool is_free_to(const struct bolt_sampler *s, int32_t token)
{
	if (must_stop_thinking(s))
		return token == s->vocab->think_end;
	return !(token == s->vocab->call && (s->settings.no_calls || s->parse)) && !(s->parse && is_stop(s, token));
}

bool bolt_sampler_objects(struct bolt_sampler *s, struct bolt_draw *draw)
{
	const bool parsing = s->parse && !s->thinking;

	if (parsing ? bolt_parse_allows(s->parse, draw->drawn.token) : is_free_to(s, draw->drawn.token))
		return false;
	s->thinking_cut |= must_stop_thinking(s) && s->drawn > 0;
	draw->allowed = memset(s->allowed, 0, howmany(s->vocab_size, 8));
	if (parsing)
		bolt_parse_mask(s->parse, s->allowed);
	for (int32_t token = 0; !parsing && token < (int32_t)s->vocab_size; token++)
		s->allowed[token / 8] |= (uint8_t)(is_free_to(s, token) << token % 8);
	return true;
}

static void penalise(struct bolt_sampler *s, int32_t token)
{
	if (s->adjustment_of[token] == 0) {
		size_t at = 0;
		while (at < s->settings.bias_count && s->adjustments[at].token != token)
			at++;
		if (at == s->settings.bias_count)
			s->adjustments[at = s->adjustment_count++] = (struct bolt_adjustment){ token };
		s->adjustments[at].penalty = s->settings.repeat_penalty;
		s->adjustments[at].bias -= s->settings.presence_penalty;
		s->adjustment_of[token] = (uint32_t)at + 1;
	}
	s->adjustments[s->adjustment_of[token] - 1].bias -= s->settings.frequency_penalty;
}

bool bolt_sampler_accept(struct bolt_sampler *s, int32_t token)
{
	if (obeys_stop_tokens(s) && is_stop(s, token))
		return false;
	if (s->parse && !s->thinking)
		bolt_parse_push(s->parse, token);
	s->thinking &= token != s->vocab->think_end;
	s->drawn++;
	if (s->adjustment_of)
		penalise(s, token);
	return true;
}

double bolt_log_total(const float *logits, size_t count)
{
	float largest = -INFINITY;
	double total = 0;

	for (size_t i = 0; i < count; i++)
		largest = logits[i] > largest ? logits[i] : largest;
	for (size_t i = 0; i < count; i++)
		total += expf(logits[i] - largest);
	return largest + log(total);
}

uint64_t bolt_random_seed(void)
{
	uint64_t bits;

	if (getrandom(&bits, sizeof bits, 0) != sizeof bits)
		bits = bolt_mix((uint64_t)(bolt_now() * 1e9));
	return bits >> 11;
}
