/* OpenAI's /v1/chat/completions. */
#include "api/fields.h"

static int read_message(struct bolt_job *job, json_t *given, struct bolt_error *e)
{
	json_t *text = bolt_content_parts(json_object_get(given, "content"), "", e),
	       *reasoning = bolt_json_get(given, "reasoning_content");

	if (!text)
		return -1;
	json_t *message = json_copy(given);
	json_object_set_new(message, "content", text);
	if (!reasoning && json_is_string(json_object_get(given, "reasoning")))
		json_object_set(message, "reasoning_content", json_object_get(given, "reasoning"));
	return bolt_job_add_message(job, message, e);
}

static int read_request(struct bolt_job *job, struct bolt_error *e)
{
	struct bolt_reply_settings *s = &job->request.settings;
	struct bolt_chat given = job->chat;
	json_t *each;
	size_t i;

	if (bolt_chat_from_request(&given, job->body, e) < 0)
		return -1;
	json_array_foreach(given.messages, i, each)
		if (read_message(job, each, e) < 0)
			return bolt_fail_in(e, "message %zu", i + 1);
	json_array_foreach(given.tools, i, each)
		if (json_string_length(json_object_get(bolt_function_of(each), "name")) == 0)
			return bolt_fail(e, "tool %zu is not a function with a name", i + 1);
	job->chat.tools = json_incref(given.tools);
	return bolt_fields_read(job, e) || bolt_fields_format(job, bolt_json_get(job->body, "response_format"), e) ||
	                       bolt_fields_tool_choice(job, e) ||
	                       bolt_field_flag(&s->logprobs, job->body, "logprobs", e) ||
	                       bolt_field_count(&s->alternative_count, job->body, "top_logprobs", BOLT_MAX_ALTERNATIVES,
	                                        e)
	               ? -1
	               : 0;
}

static json_t *scored_token(const struct bolt_job *job, struct bolt_choice choice)
{
	const struct bolt_str bytes = bolt_vocab_bytes(job->service->engine->vocab, choice.token);
	json_t *list = json_array();

	for (size_t i = 0; i < bytes.size; i++)
		json_array_append_new(list, json_integer((uint8_t)bytes.data[i]));
	return json_pack("{so so so}", "token", bolt_json_text(bytes), "logprob", bolt_json_logprob(choice.logprob),
	                 "bytes", list);
}

static json_t *logprobs(struct bolt_job *job)
{
	if (!job->request.settings.logprobs)
		return json_null();
	json_t *list = json_array();
	for (const struct bolt_scored *s; (s = bolt_job_next_scored(job));) {
		json_t *entry = scored_token(job, s->own), *others = json_array();
		for (size_t i = 0; i < job->request.settings.alternative_count; i++)
			json_array_append_new(others, scored_token(job, s->alternatives[i]));
		json_object_set_new(entry, "top_logprobs", others);
		json_array_append_new(list, entry);
	}
	return json_pack("{so}", "content", list);
}

static json_t *choices(struct bolt_job *job, const char *key, json_t *value, const char *finish)
{
	return json_pack("[{si so so ss?}]", "index", 0, key, value, "logprobs", logprobs(job), "finish_reason",
	                 finish);
}

static void emit(struct bolt_job *job, json_t *list, bool final)
{
	bolt_job_emit(job, bolt_openai_completion(job, "chatcmpl", "chat.completion.chunk", list, final));
}

static void start(struct bolt_job *job)
{
	emit(job, choices(job, "delta", json_pack("{ss ss}", "role", "assistant", "content", ""), NULL), false);
}

static json_t *call_of(const json_t *block)
{
	return json_pack("{sO ss s{sO sO}}", "id", json_object_get(block, "id"), "type", "function", "function", "name",
	                 json_object_get(block, "name"), "arguments", bolt_block_text(block));
}

static void delta(struct bolt_job *job, const json_t *block, struct bolt_str text)
{
	json_t *change;

	if (bolt_block_kind(block) == BOLT_BLOCK_CALL) {
		json_t *call = call_of(block);
		json_object_set_new(call, "index", json_integer((json_int_t)job->calls_sent));
		change = json_pack("{s[o]}", "tool_calls", call);
	} else {
		change = json_pack("{ss%}", bolt_block_kind(block) == BOLT_BLOCK_TEXT ? "content" : "reasoning_content",
		                   text.data, text.size);
	}
	emit(job, choices(job, "delta", change, NULL), false);
}

static void end(struct bolt_job *job)
{
	emit(job, choices(job, "delta", json_object(), bolt_openai_finish(job)), !job->usage_chunk);
	if (job->usage_chunk)
		emit(job, json_array(), true);
	bolt_text_put(&job->out, "data: [DONE]\n\n");
}

static json_t *whole(struct bolt_job *job)
{
	const struct bolt_str content = bolt_turn_content(&job->turn),
	                      reasoning = bolt_text_str(&job->turn.text.reasoning);
	json_t *message = json_pack("{ss so}", "role", "assistant", "content",
	                            content.size || !job->calls_sent ? bolt_json_text(content) : json_null()),
	       *calls = json_array(), *block;
	size_t i;

	if (reasoning.size)
		json_object_set_new(message, "reasoning_content", bolt_json_text(reasoning));
	json_array_foreach(job->blocks, i, block)
		if (bolt_block_kind(block) == BOLT_BLOCK_CALL)
			json_array_append_new(calls, call_of(block));
	if (job->calls_sent)
		json_object_set(message, "tool_calls", calls);
	json_decref(calls);
	return bolt_openai_completion(job, "chatcmpl", "chat.completion",
	                              choices(job, "message", message, bolt_openai_finish(job)), true);
}

const struct bolt_protocol bolt_chat_protocol = { read_request,      start,       .delta = delta, end, whole,
	                                          bolt_openai_error, ": ping\n\n" };
