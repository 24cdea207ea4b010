/* From what a protocol has read to a request that the scheduler can run. */
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "api/job.h"

int bolt_job_encode(const struct bolt_service *s, struct bolt_ids *ids, struct bolt_str text, struct bolt_error *e)
{
	struct bolt_encoder *encoder = bolt_encoder_new(s->engine->vocab, e);
	const int status = encoder ? bolt_encode(encoder, ids, text, NULL, e) : -1;

	bolt_encoder_free(encoder);
	return status;
}

/* In a tool loop the prompt only grows.  A user's turn is another matter: the next one will come back to it. */
static int mark_boundaries(struct bolt_job *job, struct bolt_encoder *encoder, struct bolt_error *e)
{
	const json_t *messages = job->chat.messages;
	struct bolt_request *r = &job->request;
	size_t shared = 0;

	bolt_request_mark(r, bolt_template_preamble(&r->tokens), BOLT_SHARED);
	if (bolt_message_is(json_array_get(messages, json_array_size(messages) - 1), "user") &&
	    r->tokens.count < job->service->engine->plan.context &&
	    bolt_template_shared(&job->service->template, encoder, &job->chat, "a", &r->tokens, &shared, e) < 0)
		return -1;
	bolt_request_mark(r, MIN(shared, r->tokens.count - 1), BOLT_LASTING);
	return 0;
}

static int render(struct bolt_job *job, struct bolt_error *e)
{
	const struct bolt_service *s = job->service;
	const struct bolt_str prefill = bolt_json_str(job->prefill);
	struct bolt_ids *ids = &job->request.tokens;

	if (*s->no_template.text)
		return bolt_fail(e, "%s", s->no_template.text);
	struct bolt_encoder *encoder = bolt_encoder_new(s->engine->vocab, e);
	char *kinds = encoder ? bolt_alloc(prefill.size + 1, 1, e) : NULL;
	const bool failed = !kinds || bolt_template_encode(&s->template, encoder, &job->chat, ids, e) < 0 ||
	                    mark_boundaries(job, encoder, e) < 0 || bolt_encode(encoder, ids, prefill, kinds, e) < 0;
	free(kinds);
	bolt_encoder_free(encoder);
	return failed ? -1 : 0;
}

static int compile(struct bolt_job *job, struct bolt_error *e)
{
	struct bolt_reply_settings *settings = &job->request.settings;
	const bool may_call = json_array_size(job->chat.tools) && !settings->no_calls;
	const struct bolt_grammar_request wanted = { job->must_call ? NULL : job->schema,
		                                     may_call ? job->chat.tools : NULL, job->only_call, job->one_call };

	if (job->must_call && !may_call)
		return bolt_fail(e, "\"tool_choice\" asks for a call, and there are no tools");
	if (!job->must_call && !job->schema)
		return 0;
	if (job->prefill)
		return bolt_fail(
		        e, "not supported: an answer that has been begun, together with a schema or a forced call");
	settings->grammar = &job->grammar;
	return bolt_grammar_compile(&job->grammar, &wanted, e);
}

static int prepare(struct bolt_job *job, struct bolt_error *e)
{
	const struct bolt_vocab *v = job->service->engine->vocab;
	struct bolt_request *r = &job->request;
	const bool chat = job->chat.messages;

	if (compile(job, e) < 0 || (chat && render(job, e) < 0))
		return -1;
	if (r->tokens.failed || job->biases.failed)
		return bolt_fail_memory(e);
	/* The same request again, or one whose client has changed this reply, starts from here. */
	bolt_request_mark(r, r->tokens.count - 1, BOLT_PASSING);
	job->prompt_tokens = r->tokens.count;
	r->keeps_end = !r->cold;
	r->prediction = &job->prediction;
	r->settings.biases = (const struct bolt_adjustment *)job->biases.data;
	r->settings.bias_count = job->biases.size / sizeof *r->settings.biases;
	if (!chat && r->settings.think_budget == BOLT_AUTOMATIC)
		r->settings.think_budget = BOLT_UNLIMITED;
	job->turn = (struct bolt_turn){
		{ v, &job->stops, chat && bolt_prompt_thinks(v, &r->tokens) },
		job->chat.tools,
		.no_calls = r->settings.no_calls || json_array_size(job->chat.tools) == 0,
	};
	return 0;
}

struct bolt_job *bolt_job_new(struct bolt_service *s, const struct bolt_protocol *protocol, json_t *body,
                              struct bolt_error *e)
{
	struct bolt_job *job = bolt_alloc(1, sizeof *job, e);
	pthread_condattr_t monotonic;

	if (!job) {
		json_decref(body);
		return NULL;
	}
	*job = (struct bolt_job){
		s, protocol, body, .created = time(NULL), BOLT_CHAT_DEFAULTS, .done = true, .blocks = json_array()
	};
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&job->changed, &monotonic);
	snprintf(job->id, sizeof job->id, "%016" PRIx64, bolt_mix(bolt_random_seed()));
	job->media = bolt_engine_media(s->engine);
	job->chat.place = bolt_media_place;
	job->chat.media = job->request.media = &job->media;
	job->request.settings = s->options.settings;
	job->request.settings.sampling.seed = bolt_random_seed();
	if (protocol->read(job, e) == 0 && prepare(job, e) == 0)
		return job;
	bolt_job_free(job);
	return NULL;
}

void bolt_job_cancel(struct bolt_job *job)
{
	job->request.cancelled = true;
	pthread_mutex_lock(&job->service->lock);
	while (!job->done)
		pthread_cond_wait(&job->changed, &job->service->lock);
	pthread_mutex_unlock(&job->service->lock);
}

void bolt_job_free(struct bolt_job *job)
{
	if (!job)
		return;
	pthread_cond_destroy(&job->changed);
	json_decref(job->prefill);
	bolt_text_free(&job->echoed);
	json_decref(job->body);
	json_decref(job->chat.messages);
	json_decref(job->chat.tools);
	json_decref(job->blocks);
	bolt_media_clear(&job->media);
	bolt_ids_free(&job->prediction);
	bolt_ids_free(&job->request.tokens);
	bolt_text_free(&job->biases);
	bolt_text_free(&job->grammar.nodes);
	bolt_text_free(&job->scored);
	bolt_text_free(&job->out);
	bolt_turn_free(&job->turn);
	free(job);
}
