/* The engine's thread, and the line of jobs that waits for it. */
#include <err.h>

#include "api/job.h"

int bolt_service_open(struct bolt_service *s, const struct bolt_service_options *options, struct bolt_error *e)
{
	*s = (struct bolt_service){ *options, .lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER };
	s->options.engine.remote = true;
	if (!bolt_draft_is(&options->engine, "off"))
		s->options.engine.plan.draft_rows = bolt_draft_rows(options->engine.plan.sequences);
	else
		s->options.engine.plan.draft_rows = BOLT_BLOCK_ROWS; /* for predictions */
	if (!(s->engine = bolt_engine_open(&s->options.engine, e)) ||
	    bolt_scheduler_open(&s->scheduler, s->engine, e) < 0 ||
	    bolt_cache_open(&s->cache, s->engine, options->cache, e) < 0)
		return -1;
	bolt_template_choose(&s->template, s->engine->vocab, options->template_kind, &s->no_template);
	s->scheduler.cache = &s->cache;
	s->scheduler.responsive = true;
	s->scheduler.quiet = true;
	return 0;
}

void bolt_service_close(struct bolt_service *s)
{
	bolt_cache_close(&s->cache);
	bolt_scheduler_close(&s->scheduler);
	bolt_engine_close(s->engine);
}

static bool on_token(struct bolt_request *r, int32_t token)
{
	struct bolt_job *job = r->context;
	struct bolt_scored scored = { r->drawn };

	memcpy(scored.alternatives, r->sampler.alternatives, sizeof scored.alternatives);
	pthread_mutex_lock(&job->service->lock);
	job->thought_tokens += job->turn.text.thinking;
	bolt_turn_push(&job->turn, token);
	if (r->settings.logprobs)
		bolt_text_add(&job->scored, &scored, sizeof scored);
	const bool more = !job->turn.text.stopped && !(job->one_call && job->turn.calls);
	if (job->stream)
		pthread_cond_signal(&job->changed);
	pthread_mutex_unlock(&job->service->lock);
	return more;
}

/* Each row scores the prompt's next token.  The first token has no score, and the last row is the reply's. */
static void on_logits(struct bolt_request *r, const float *logits)
{
	struct bolt_job *job = r->context;
	const size_t next = job->scored.size / sizeof(struct bolt_scored), count = r->settings.alternative_count;
	const uint32_t vocab = job->service->engine->plan.limits.vocab;
	struct bolt_scored scored = { 0 };
	int32_t likeliest[BOLT_MAX_ALTERNATIVES] = { 0 };

	if (next >= r->timing.prompt_tokens)
		return;
	if (count)
		bolt_largest_logits(likeliest, (uint32_t)count, logits, vocab);
	const float shift = (float)bolt_log_total(logits, vocab);
	scored.own = (struct bolt_choice){ r->tokens.data[next], logits[r->tokens.data[next]] - shift };
	for (size_t i = 0; i < count; i++)
		scored.alternatives[i] = (struct bolt_choice){ likeliest[i], logits[likeliest[i]] - shift };
	pthread_mutex_lock(&job->service->lock);
	bolt_text_add(&job->scored, &scored, sizeof scored);
	pthread_mutex_unlock(&job->service->lock);
}

static void add_to_totals(struct bolt_totals *sum, const struct bolt_timing *t)
{
	sum->requests++;
	sum->prompt_tokens += t->prompt_tokens;
	sum->cached_tokens += t->cached_tokens;
	sum->new_tokens += t->new_tokens;
	sum->drafted += t->drafted;
	sum->accepted += t->accepted;
	sum->prefill_seconds += t->prefill_seconds;
	sum->decode_seconds += t->decode_seconds;
}

/* `failure` is NULL unless it never ran. */
static void finish(struct bolt_job *job, const struct bolt_error *failure)
{
	struct bolt_service *s = job->service;
	const struct bolt_request *r = &job->request;

	pthread_mutex_lock(&s->lock);
	if (failure || r->finish == BOLT_FAILED || (r->finish == BOLT_INTERRUPTED && *r->error.text))
		job->error = failure ? *failure : r->error;
	else if (r->finish == BOLT_INTERRUPTED)
		bolt_error_set(&job->error, "the server stopped before the reply was finished");
	else if (r->finish == BOLT_STUCK)
		bolt_error_set(&job->error, "%s", bolt_request_shortfall(r));
	else if (bolt_turn_end(&job->turn, &job->error) == 0 && job->scored.failed)
		(void)bolt_fail_memory(&job->error);
	job->failed = *job->error.text;
	job->done = true;
	add_to_totals(&s->totals, &r->timing);
	s->jobs--;
	pthread_cond_signal(&job->changed);
	pthread_mutex_unlock(&s->lock);
}

static void on_finish(struct bolt_request *r)
{
	finish(r->context, NULL);
}

int bolt_service_submit(struct bolt_service *s, struct bolt_job *job, struct bolt_error *e)
{
	struct bolt_request *r = &job->request;
	struct bolt_job **last = &s->arrived;
	int status = 200;

	if (bolt_request_check(s->engine, r, e) < 0 || bolt_media_stamp(&job->media, &r->tokens, e) < 0)
		return 400;
	r->on_token = on_token;
	r->has_stop_condition = job->stops.count || (job->one_call && !job->turn.no_calls);
	r->on_logits = job->echo && r->settings.logprobs ? on_logits : NULL;
	r->on_finish = on_finish;
	r->context = job;
	if (r->on_logits)
		bolt_text_add(&job->scored, &(struct bolt_scored){ { *r->tokens.data, NAN } },
		              sizeof(struct bolt_scored));

	pthread_mutex_lock(&s->lock);
	if (s->draining) {
		status = 503;
		bolt_error_set(e, "the server is stopping");
	} else if (s->jobs >= s->engine->plan.limits.spans + s->options.queue) {
		status = 429;
		bolt_error_set(e, "%zu requests are running or waiting, which is the limit", s->jobs);
	} else {
		while (*last)
			last = &(*last)->next;
		*last = job;
		job->done = false;
		s->jobs++;
		pthread_cond_signal(&s->work);
	}
	pthread_mutex_unlock(&s->lock);
	return status;
}

void bolt_service_drain(struct bolt_service *s)
{
	pthread_mutex_lock(&s->lock);
	s->scheduler.interrupt = s->draining;
	s->draining = true;
	pthread_cond_signal(&s->work);
	pthread_mutex_unlock(&s->lock);
}

/* Hands the scheduler what has arrived, first waiting if there is nothing to do.  False once all has been done. */
static bool take_arrivals(struct bolt_service *s, const struct bolt_error *failure)
{
	pthread_mutex_lock(&s->lock);
	s->draining |= failure != NULL;
	s->ready = true;
	s->totals.cache_bytes = s->cache.bytes;
	while (s->jobs == 0 && !s->draining)
		pthread_cond_wait(&s->work, &s->lock);
	struct bolt_job *job = s->arrived, *next;
	const bool more = s->jobs > 0;
	s->arrived = NULL;
	pthread_mutex_unlock(&s->lock);

	for (struct bolt_error e; job; job = next) {
		next = job->next;
		if (failure || bolt_scheduler_submit(&s->scheduler, &job->request, &e) < 0)
			finish(job, failure ? failure : &e);
	}
	return more;
}

/*
 * A pass fails only if the model or the device has, and then every later one would too.  The exception is a timeout of
 * the persistent kernel, which the graph executor then replaces, so it occurs at most once.
 */
int bolt_service_run(struct bolt_service *s, struct bolt_error *e)
{
	int status = bolt_engine_load(s->engine, e);
	bool has_recovered = false;

	while (take_arrivals(s, status < 0 ? e : NULL)) {
		if (status != 0)
			continue;
		status = bolt_scheduler_step(&s->scheduler, e);
		if (status < 0 && s->engine->device->executor.has_failed && !has_recovered) {
			warnx("%s", e->text);
			has_recovered = true;
			status = 0;
		}
	}
	return status;
}
