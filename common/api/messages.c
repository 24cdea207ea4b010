/* Anthropic's /v1/messages. */
#include "api/fields.h"

static bool is(const json_t *block, const char *type)
{
	return bolt_json_is(json_object_get(block, "type"), type);
}

static int read_assistant(struct bolt_job *job, const json_t *content, struct bolt_error *e)
{
	json_t *thoughts = json_array(), *texts = json_array(), *calls = json_array(), *block;
	size_t i;

	json_array_foreach(content, i, block) {
		if (is(block, "thinking"))
			json_array_append(thoughts, json_object_get(block, "thinking"));
		else if (is(block, "tool_use"))
			json_array_append_new(calls, json_pack("{sO? sO?}", "name", json_object_get(block, "name"),
			                                       "arguments", json_object_get(block, "input")));
		else if (!is(block, "redacted_thinking"))
			json_array_append(texts, block);
	}
	json_t *thought = bolt_content_text(thoughts, "", e),
	       *text = thought ? bolt_content_text(json_is_array(content) ? texts : content, "", e) : NULL;
	const int status = text ? bolt_job_add_message(job,
	                                               json_pack("{ss sO sO sO}", "role", "assistant", "content", text,
	                                                         "reasoning_content", thought, "tool_calls", calls),
	                                               e)
	                        : -1;
	json_t *const made[] = { thoughts, texts, calls, thought, text };
	for (i = 0; i < LEN(made); i++)
		json_decref(made[i]);
	return status;
}

/* Results come first, and whatever else the turn holds is a message after them. */
static int read_user(struct bolt_job *job, const char *role, const json_t *content, struct bolt_error *e)
{
	json_t *rest = json_array(), *block;
	int status = 0;
	size_t i;

	json_array_foreach(content, i, block) {
		const json_t *result = json_object_get(block, "content");
		if (!is(block, "tool_result"))
			json_array_append(rest, block);
		else if (status == 0)
			status = bolt_job_add_text(job, "tool", result ? result : json_null(), "\n\n", e);
	}
	if (status == 0 && (!json_is_array(content) || json_array_size(rest)))
		status = bolt_job_add_text(job, role, json_is_array(content) ? rest : content, "\n\n", e);
	json_decref(rest);
	return status;
}

/* Claude Code starts its system prompt with a line for billing that changes with each request, and would spoil the
 * cache. */
static int read_system(struct bolt_job *job, json_t *system, struct bolt_error *e)
{
	if (bolt_str_starts(bolt_json_str(json_object_get(json_array_get(system, 0), "text")),
	                    "x-anthropic-billing-header:"))
		json_array_remove(system, 0);
	return bolt_job_add_text(job, "system", system, "\n\n", e) < 0 ? bolt_fail_in(e, "\"system\"") : 0;
}

/* A last message of the assistant's is the start of the answer. */
static void take_prefill(struct bolt_job *job)
{
	const size_t count = json_array_size(job->chat.messages);
	json_t *last = json_array_get(job->chat.messages, count - 1);

	if (count < 2 || !bolt_message_is(last, "assistant") || json_array_size(json_object_get(last, "tool_calls")))
		return;
	job->prefill = json_incref(json_object_get(last, "content"));
	job->chat.think = false;
	json_array_remove(job->chat.messages, count - 1);
}

static int read_request(struct bolt_job *job, struct bolt_error *e)
{
	const json_t *body = job->body, *messages = json_object_get(body, "messages"),
	             *format = bolt_json_get(bolt_json_get(body, "output_config"), "format");
	json_t *each;
	size_t i;

	if (read_system(job, bolt_json_get(body, "system"), e) < 0)
		return -1;
	const size_t before = json_array_size(job->chat.messages);
	json_array_foreach(messages, i, each) {
		const json_t *content = json_object_get(each, "content");
		const char *role = json_string_value(json_object_get(each, "role"));
		if (!role || !content)
			return bolt_fail(e, "message %zu needs a role and a content", i + 1);
		if (bolt_message_is(each, "assistant") ? read_assistant(job, content, e) < 0
		                                       : read_user(job, role, content, e) < 0)
			return bolt_fail_in(e, "message %zu", i + 1);
	}
	if (json_array_size(job->chat.messages) == before)
		return bolt_fail(e, "\"messages\" must be a list that is not empty");
	/* A tool with no schema is one that the provider would run, such as a web search. */
	json_array_foreach(json_object_get(body, "tools"), i, each)
		if (json_object_get(each, "input_schema") && bolt_job_add_tool(job, each, "input_schema", e) < 0)
			return -1;
	if (bolt_fields_read(job, e) ||
	    bolt_fields_format(job, format ? format : bolt_json_get(body, "output_format"), e) ||
	    bolt_fields_tool_choice(job, e))
		return -1;
	job->chat.think &= bolt_json_get(body, "thinking") != NULL;
	take_prefill(job);
	return 0;
}

static json_t *content_of(const json_t *block, bool empty)
{
	json_t *text = empty ? json_string("") : json_incref(bolt_block_text(block));

	if (bolt_block_kind(block) == BOLT_BLOCK_REASONING)
		return json_pack("{ss so ss}", "type", "thinking", "thinking", text, "signature", "");
	if (bolt_block_kind(block) == BOLT_BLOCK_TEXT)
		return json_pack("{ss so}", "type", "text", "text", text);
	json_decref(text);
	return json_pack("{ss sO sO so}", "type", "tool_use", "id", json_object_get(block, "id"), "name",
	                 json_object_get(block, "name"), "input",
	                 empty ? json_object() : json_incref(json_object_get(block, "arguments")));
}

/* Here the input does not count what was cached. */
static json_t *usage(size_t prompt, size_t cached, size_t output)
{
	return json_pack("{sI sI si sI}", "input_tokens", (json_int_t)(prompt - cached), "cache_read_input_tokens",
	                 (json_int_t)cached, "cache_creation_input_tokens", 0, "output_tokens", (json_int_t)output);
}

static json_t *final_usage(const struct bolt_job *job)
{
	const struct bolt_timing *t = &job->request.timing;

	return usage(t->prompt_tokens, t->cached_tokens, t->new_tokens);
}

static json_t *ending(const struct bolt_job *job)
{
	const char *stop = job->turn.text.stopped;
	const char *reason = job->request.finish == BOLT_CONTEXT_FULL ? "model_context_window_exceeded"
	                     : bolt_job_was_cut(job)                  ? "max_tokens"
	                     : job->calls_sent                        ? "tool_use"
	                     : stop                                   ? "stop_sequence"
	                                                              : "end_turn";

	return json_pack("{ss ss?}", "stop_reason", reason, "stop_sequence", stop);
}

static json_t *message(const struct bolt_job *job, json_t *content, json_t *used)
{
	return json_pack("{so ss ss ss so sn sn so}", "id", json_sprintf("msg_%s", job->id), "type", "message", "role",
	                 "assistant", "model", job->service->options.name, "content", content, "stop_reason",
	                 "stop_sequence", "usage", used);
}

static json_int_t index_of_block(const struct bolt_job *job)
{
	return (json_int_t)json_array_size(job->blocks) - 1;
}

static void start(struct bolt_job *job)
{
	bolt_job_emit(job, json_pack("{ss so}", "type", "message_start", "message",
	                             message(job, json_array(), usage(job->prompt_tokens, 0, 0))));
}

static void open_block(struct bolt_job *job, const json_t *block)
{
	bolt_job_emit(job, json_pack("{ss sI so}", "type", "content_block_start", "index", index_of_block(job),
	                             "content_block", content_of(block, true)));
}

static void delta(struct bolt_job *job, const json_t *block, struct bolt_str text)
{
	static const char *const names[][2] = { { "thinking_delta", "thinking" },
		                                { "text_delta", "text" },
		                                { "input_json_delta", "partial_json" } };
	const char *const *name = names[bolt_block_kind(block)];

	bolt_job_emit(job, json_pack("{ss sI s{ss ss%}}", "type", "content_block_delta", "index", index_of_block(job),
	                             "delta", "type", name[0], name[1], text.data, text.size));
}

static void close_block(struct bolt_job *job, const json_t *block)
{
	(void)block;
	bolt_job_emit(job, json_pack("{ss sI}", "type", "content_block_stop", "index", index_of_block(job)));
}

static void end(struct bolt_job *job)
{
	bolt_job_emit(
	        job, json_pack("{ss so so}", "type", "message_delta", "delta", ending(job), "usage", final_usage(job)));
	bolt_job_emit(job, json_pack("{ss}", "type", "message_stop"));
}

static json_t *whole(struct bolt_job *job)
{
	json_t *content = json_array(), *block, *all;
	size_t i;

	json_array_foreach(job->blocks, i, block)
		json_array_append_new(content, content_of(block, false));
	json_object_update_new(all = message(job, content, final_usage(job)), ending(job));
	return all;
}

/* Claude Code compacts a conversation when it meets these words. */
static json_t *error(int status, const char *text)
{
	const char *type = status == 401   ? "authentication_error"
	                   : status == 403 ? "permission_error"
	                   : status == 413 ? "request_too_large"
	                   : status == 429 ? "rate_limit_error"
	                   : status < 500  ? "invalid_request_error"
	                                   : "api_error";
	struct bolt_text said = { 0 };

	bolt_text_printf(&said, "%s%s", bolt_error_is_length(text) ? "prompt is too long: " : "", text);
	json_t *body = json_pack("{ss s{ss so}}", "type", "error", "error", "type", type, "message",
	                         bolt_json_text(bolt_text_str(&said)));
	bolt_text_free(&said);
	return body;
}

const struct bolt_protocol bolt_messages_protocol = {
	read_request, start, open_block,
	close_block,  delta, end,
	whole,        error, "event: ping\ndata: {\"type\":\"ping\"}\n\n",
	true,
};
