/* OpenAI's /v1/responses.  Nothing is stored, so a request carries its whole conversation. */
#include "api/fields.h"

static bool is(const json_t *item, const char *type)
{
	return bolt_json_is(json_object_get(item, "type"), type);
}

/* A turn's reasoning, text and calls come as separate items, in that order. */
static json_t *assistant_turn(struct bolt_job *job, const char *member, struct bolt_error *e)
{
	json_t *last = json_array_get(job->chat.messages, json_array_size(job->chat.messages) - 1);
	const bool has_text = json_object_get(last, "content"), has_calls = json_object_get(last, "tool_calls");

	if (bolt_message_is(last, "assistant") &&
	    (strcmp(member, "tool_calls") == 0 || (strcmp(member, "content") == 0 && !has_text && !has_calls)))
		return last;
	last = json_pack("{ss}", "role", "assistant");
	return bolt_job_add_message(job, last, e) < 0 ? NULL : last;
}

static int set_text(struct bolt_job *job, const char *member, const json_t *content, struct bolt_error *e)
{
	json_t *turn = assistant_turn(job, member, e);

	return turn ? json_object_set_new(turn, member, bolt_content_text(content, "", e)) : -1;
}

static int add_call(struct bolt_job *job, const json_t *item, struct bolt_error *e)
{
	json_t *turn = assistant_turn(job, "tool_calls", e);

	if (!turn)
		return -1;
	if (!json_object_get(turn, "tool_calls"))
		json_object_set_new(turn, "tool_calls", json_array());
	json_t *call = json_pack("{sO? sO?}", "name", json_object_get(item, "name"), "arguments",
	                         json_object_get(item, "arguments"));
	return json_array_append_new(json_object_get(turn, "tool_calls"), call) < 0 ? bolt_fail_memory(e) : 0;
}

static int read_item(struct bolt_job *job, const json_t *item, struct bolt_error *e)
{
	const json_t *content = bolt_json_get(item, "content"), *output = bolt_json_get(item, "output");
	const char *role = json_string_value(json_object_get(item, "role"));

	if (is(item, "reasoning"))
		return set_text(job, "reasoning_content",
		                json_array_size(content) ? content : json_object_get(item, "summary"), e);
	if (is(item, "function_call"))
		return add_call(job, item, e);
	if (is(item, "function_call_output"))
		return bolt_job_add_text(job, "tool", output ? output : json_null(), "", e);
	if (!role || !content)
		return bolt_fail(e, "not supported: an item of the type '%.40s'",
		                 bolt_json_str(json_object_get(item, "type")).data);
	return bolt_message_is(item, "assistant") ? set_text(job, "content", content, e)
	                                          : bolt_job_add_text(job, role, content, "", e);
}

/* Those that the provider would run, such as a web search, are not offered to the model. */
static int read_tools(struct bolt_job *job, const json_t *tools, struct bolt_error *e)
{
	json_t *tool;
	size_t i;

	json_array_foreach(tools, i, tool) {
		if (is(tool, "custom"))
			return bolt_fail(e, "not supported: a custom tool; declare it as a function");
		if ((is(tool, "function") && bolt_job_add_tool(job, tool, "parameters", e) < 0) ||
		    (is(tool, "namespace") && read_tools(job, json_object_get(tool, "tools"), e) < 0))
			return -1;
	}
	return 0;
}

static int read_request(struct bolt_job *job, struct bolt_error *e)
{
	const json_t *body = job->body, *input = json_object_get(body, "input");
	json_t *item;
	size_t i;

	if (!json_is_string(input) && !json_is_array(input))
		return bolt_fail(e, "\"input\" must be text or a list of items");
	if (bolt_json_get(body, "prompt") || json_integer_value(json_object_get(body, "top_logprobs")))
		return bolt_fail(e, "not supported here: \"prompt\" and \"top_logprobs\"");
	if (bolt_job_add_text(job, "system", bolt_json_get(body, "instructions"), "", e) < 0)
		return -1;
	json_array_foreach(input, i, item)
		if (read_item(job, item, e) < 0)
			return bolt_fail_in(e, "item %zu", i + 1);
	if (json_array_size(input) == 0 && bolt_job_add_text(job, "user", input, "", e) < 0)
		return -1;
	return read_tools(job, json_object_get(body, "tools"), e) || bolt_fields_read(job, e) ||
	                       bolt_fields_format(job, bolt_json_get(bolt_json_get(body, "text"), "format"), e) ||
	                       bolt_fields_tool_choice(job, e)
	               ? -1
	               : 0;
}

static json_t *namespace_of(const struct bolt_job *job, const json_t *name)
{
	json_t *tool;
	size_t i;

	json_array_foreach(json_object_get(job->body, "tools"), i, tool)
		if (is(tool, "namespace") && bolt_tool_named(json_object_get(tool, "tools"), name))
			return json_object_get(tool, "name");
	return NULL;
}

static json_t *item_id(const struct bolt_job *job, size_t index)
{
	static const char *const prefixes[] = { "rs", "msg", "fc" };

	return json_sprintf("%s_%s%zu", prefixes[bolt_block_kind(json_array_get(job->blocks, index))], job->id, index);
}

static json_t *part_of(const json_t *block, bool done)
{
	json_t *text = done ? json_incref(bolt_block_text(block)) : json_string("");

	if (bolt_block_kind(block) == BOLT_BLOCK_REASONING)
		return json_pack("{ss so}", "type", "reasoning_text", "text", text);
	return json_pack("{ss so s[] s[]}", "type", "output_text", "text", text, "annotations", "logprobs");
}

static json_t *item_of(const struct bolt_job *job, size_t index, bool done)
{
	const json_t *block = json_array_get(job->blocks, index);
	json_t *name = json_object_get(block, "name"), *item;

	if (bolt_block_kind(block) == BOLT_BLOCK_CALL) {
		item = json_pack("{ss sO sO sO* so}", "type", "function_call", "call_id", json_object_get(block, "id"),
		                 "name", name, "namespace", namespace_of(job, name), "arguments",
		                 done ? json_incref(bolt_block_text(block)) : json_string(""));
	} else {
		item = bolt_block_kind(block) == BOLT_BLOCK_TEXT
		               ? json_pack("{ss ss}", "type", "message", "role", "assistant")
		               : json_pack("{ss s[]}", "type", "reasoning", "summary");
		json_object_set_new(item, "content", done ? json_pack("[o]", part_of(block, true)) : json_array());
	}
	json_object_update_new(
	        item, json_pack("{so ss}", "id", item_id(job, index), "status", done ? "completed" : "in_progress"));
	return item;
}

static json_t *response(const struct bolt_job *job, const char *status)
{
	return json_pack("{so ss sI ss ss s[] sn sn sb ss s[]}", "id", json_sprintf("resp_%s", job->id), "object",
	                 "response", "created_at", job->created, "status", status, "model", job->service->options.name,
	                 "output", "error", "incomplete_details", "parallel_tool_calls", !job->one_call, "tool_choice",
	                 job->must_call                   ? "required"
	                 : job->request.settings.no_calls ? "none"
	                                                  : "auto",
	                 "tools");
}

static json_t *whole(struct bolt_job *job)
{
	const struct bolt_timing *t = &job->request.timing;
	json_t *all = response(job, bolt_job_was_cut(job) ? "incomplete" : "completed");

	for (size_t i = 0; i < json_array_size(job->blocks); i++)
		json_array_append_new(json_object_get(all, "output"), item_of(job, i, true));
	if (bolt_job_was_cut(job))
		json_object_set_new(all, "incomplete_details", json_pack("{ss}", "reason", "max_output_tokens"));
	json_object_set_new(all, "usage",
	                    json_pack("{sI s{sI si} sI s{sI} sI}", "input_tokens", (json_int_t)t->prompt_tokens,
	                              "input_tokens_details", "cached_tokens", (json_int_t)t->cached_tokens,
	                              "cache_write_tokens", 0, "output_tokens", (json_int_t)t->new_tokens,
	                              "output_tokens_details", "reasoning_tokens", (json_int_t)job->thought_tokens,
	                              "total_tokens", (json_int_t)t->prompt_tokens + (json_int_t)t->new_tokens));
	return all;
}

static void emit(struct bolt_job *job, const char *subject, const char *step, json_t *members)
{
	json_object_update_new(members, json_pack("{so sI}", "type", json_sprintf("response.%s%s", subject, step),
	                                          "sequence_number", (json_int_t)job->events++));
	bolt_job_emit(job, members);
}

/* Of the newest item. */
static void emit_item(struct bolt_job *job, const char *subject, const char *step, const char *key, json_t *value)
{
	const size_t index = json_array_size(job->blocks) - 1;

	emit(job, subject, step,
	     json_pack("{so sI si so s[]}", "item_id", item_id(job, index), "output_index", (json_int_t)index,
	               "content_index", 0, key, value, "logprobs"));
}

static const char *subject_of(const json_t *block)
{
	static const char *const subjects[] = { "reasoning_text", "output_text", "function_call_arguments" };

	return subjects[bolt_block_kind(block)];
}

static void start(struct bolt_job *job)
{
	emit(job, "created", "", json_pack("{so}", "response", response(job, "in_progress")));
	emit(job, "in_progress", "", json_pack("{so}", "response", response(job, "in_progress")));
}

static void open_block(struct bolt_job *job, const json_t *block)
{
	emit_item(job, "output_item", ".added", "item", item_of(job, json_array_size(job->blocks) - 1, false));
	if (bolt_block_kind(block) != BOLT_BLOCK_CALL)
		emit_item(job, "content_part", ".added", "part", part_of(block, false));
}

static void delta(struct bolt_job *job, const json_t *block, struct bolt_str text)
{
	emit_item(job, subject_of(block), ".delta", "delta", json_stringn(text.data, text.size));
}

static void close_block(struct bolt_job *job, const json_t *block)
{
	const bool call = bolt_block_kind(block) == BOLT_BLOCK_CALL;

	emit_item(job, subject_of(block), ".done", call ? "arguments" : "text", json_incref(bolt_block_text(block)));
	if (!call)
		emit_item(job, "content_part", ".done", "part", part_of(block, true));
	emit_item(job, "output_item", ".done", "item", item_of(job, json_array_size(job->blocks) - 1, true));
}

static void end(struct bolt_job *job)
{
	emit(job, bolt_job_was_cut(job) ? "incomplete" : "completed", "", json_pack("{so}", "response", whole(job)));
}

static json_t *error(int status, const char *message)
{
	json_t *body = bolt_openai_error(status, message);

	json_object_update_new(body,
	                       json_pack("{ss so}", "type", "error", "message", bolt_json_text(bolt_str(message))));
	return body;
}

/* Codex counts only events against its idle limit, and passes over those that it does not know. */
const struct bolt_protocol bolt_responses_protocol = {
	read_request, start, open_block,
	close_block,  delta, end,
	whole,        error, "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n",
	true,
};
