#include "api/fields.h"

json_t *bolt_openai_error(int status, const char *message)
{
	const char *type = status == 401   ? "authentication_error"
	                   : status == 429 ? "rate_limit_error"
	                   : status < 500  ? "invalid_request_error"
	                                   : "server_error";
	const bool too_long = bolt_error_is_length(message);

	return json_pack("{s{so ss sn ss?}}", "error", "message", bolt_json_text(bolt_str(message)), "type", type,
	                 "param", "code", too_long ? "context_length_exceeded" : NULL);
}

json_t *bolt_openai_completion(const struct bolt_job *job, const char *prefix, const char *object, json_t *choices,
                               bool final)
{
	const struct bolt_timing *t = &job->request.timing;
	json_t *completion =
	        json_pack("{so ss sI ss so}", "id", json_sprintf("%s-%s", prefix, job->id), "object", object, "created",
	                  job->created, "model", job->service->options.name, "choices", choices);

	if (!final)
		return completion;
	json_object_set_new(completion, "usage",
	                    json_pack("{sI sI sI s{sI} s{sI}}", "prompt_tokens", (json_int_t)t->prompt_tokens,
	                              "completion_tokens", (json_int_t)t->new_tokens, "total_tokens",
	                              (json_int_t)t->prompt_tokens + (json_int_t)t->new_tokens, "prompt_tokens_details",
	                              "cached_tokens", (json_int_t)t->cached_tokens, "completion_tokens_details",
	                              "reasoning_tokens", (json_int_t)job->thought_tokens));
	json_t *timings = bolt_timing_json(t);
	json_object_del(timings, "model"); /* a path on the server */
	json_object_set_new(completion, "timings", timings);
	return completion;
}

const char *bolt_openai_finish(const struct bolt_job *job)
{
	return bolt_job_was_cut(job) ? "length" : job->calls_sent ? "tool_calls" : "stop";
}

const struct bolt_scored *bolt_job_next_scored(struct bolt_job *job)
{
	const struct bolt_scored *all = (const struct bolt_scored *)job->scored.data;

	return job->scored_sent < job->scored.size / sizeof *all ? &all[job->scored_sent++] : NULL;
}

json_t *bolt_json_logprob(float logprob)
{
	return isnan(logprob) ? json_null() : json_real(fmax(logprob, -9999));
}
