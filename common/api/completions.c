/* OpenAI's /v1/completions: a prompt of text or of ids, with no template. */
#include "api/fields.h"

int bolt_ids_from_json(struct bolt_ids *ids, const json_t *list, uint32_t vocab, struct bolt_error *e)
{
	json_t *id;
	size_t i;

	if (!json_is_array(list))
		return bolt_fail(e, "a list of token ids is missing");
	json_array_foreach(list, i, id) {
		if (!json_is_integer(id) || json_integer_value(id) < 0 || json_integer_value(id) >= vocab)
			return bolt_fail(e, "element %zu is not a token id from 0 to %u", i + 1, vocab - 1);
		bolt_ids_push(ids, (int32_t)json_integer_value(id));
	}
	return ids->failed ? bolt_fail_memory(e) : 0;
}

static int read_request(struct bolt_job *job, struct bolt_error *e)
{
	struct bolt_reply_settings *s = &job->request.settings;
	const json_t *prompt = json_object_get(job->body, "prompt"), *first = json_array_get(prompt, 0);

	if (json_is_string(first) || json_is_array(first)) {
		if (json_array_size(prompt) > 1)
			return bolt_fail(e, "not supported: several prompts in one request");
		prompt = first;
	}
	if (json_is_string(prompt)
	            ? bolt_job_encode(job->service, &job->request.tokens, bolt_json_str(prompt), e) < 0
	            : bolt_ids_from_json(&job->request.tokens, prompt, job->service->engine->plan.limits.vocab, e) < 0)
		return bolt_fail_in(e, "\"prompt\"");
	s->logprobs = bolt_json_get(job->body, "logprobs");
	if (bolt_fields_read(job, e) || bolt_fields_format(job, bolt_json_get(job->body, "response_format"), e) ||
	    bolt_field_flag(&job->echo, job->body, "echo", e) ||
	    bolt_field_count(&s->alternative_count, job->body, "logprobs", BOLT_MAX_ALTERNATIVES, e))
		return -1;
	if (job->echo)
		bolt_vocab_decode(&job->echoed, job->service->engine->vocab, &job->request.tokens);
	return 0;
}

static json_t *token_text(const struct bolt_job *job, int32_t token)
{
	return bolt_json_text(bolt_vocab_bytes(job->service->engine->vocab, token));
}

/* Tokens that are parts of characters all read as U+FFFD; the likeliest of them stands. */
static json_t *alternatives(const struct bolt_job *job, const struct bolt_scored *s)
{
	json_t *top = isnan(s->own.logprob) ? json_null() : json_object();

	for (size_t i = job->request.settings.alternative_count; json_is_object(top) && i--;) {
		json_t *text = token_text(job, s->alternatives[i].token);
		json_object_setn_new(top, json_string_value(text), json_string_length(text),
		                     bolt_json_logprob(s->alternatives[i].logprob));
		json_decref(text);
	}
	return top;
}

static json_t *logprobs(struct bolt_job *job)
{
	if (!job->request.settings.logprobs)
		return json_null();
	json_t *tokens = json_array(), *values = json_array(), *tops = json_array(), *offsets = json_array();
	for (const struct bolt_scored *s; (s = bolt_job_next_scored(job));) {
		const struct bolt_str bytes = bolt_vocab_bytes(job->service->engine->vocab, s->own.token);
		json_array_append_new(tokens, bolt_json_text(bytes));
		json_array_append_new(values, bolt_json_logprob(s->own.logprob));
		json_array_append_new(tops, alternatives(job, s));
		json_array_append_new(offsets, json_integer((json_int_t)job->text_offset));
		for (size_t i = 0; i < bytes.size; i++)
			job->text_offset += (bytes.data[i] & 0xc0) != 0x80;
	}
	return json_pack("{so so so so}", "tokens", tokens, "token_logprobs", values, "top_logprobs", tops,
	                 "text_offset", offsets);
}

/* The echo goes before the first text. */
static json_t *completion(struct bolt_job *job, struct bolt_str text, const char *finish, bool final)
{
	bolt_text_add(&job->echoed, text.data, text.size);
	json_t *choices = json_pack("[{si so so ss?}]", "index", 0, "text", bolt_json_text(bolt_text_str(&job->echoed)),
	                            "logprobs", logprobs(job), "finish_reason", finish);
	bolt_text_cut(&job->echoed, 0);
	return bolt_openai_completion(job, "cmpl", "text_completion", choices, final);
}

static void delta(struct bolt_job *job, const json_t *block, struct bolt_str text)
{
	(void)block;
	bolt_job_emit(job, completion(job, text, NULL, false));
}

static void end(struct bolt_job *job)
{
	bolt_job_emit(job, completion(job, bolt_str(""), bolt_openai_finish(job), !job->usage_chunk));
	if (job->usage_chunk)
		bolt_job_emit(job, bolt_openai_completion(job, "cmpl", "text_completion", json_array(), true));
	bolt_text_put(&job->out, "data: [DONE]\n\n");
}

static json_t *whole(struct bolt_job *job)
{
	return completion(job, bolt_turn_content(&job->turn), bolt_openai_finish(job), true);
}

const struct bolt_protocol bolt_completions_protocol = { read_request, .delta = delta,    end,
	                                                 whole,        bolt_openai_error, ": ping\n\n" };
