/* NVIDIA's chat template for Bolt, to the byte.  Its oddities are kept, since the model was trained on them. */
#include "text/python.h"
#include "text/template.h"
#include "text/utf8.h"

static const char tool_instruction[] =
        "\n\nIf you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
        "<tool_call>\n<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
        "<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\n"
        "multiple lines\n</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n"
        "- Function calls MUST follow the specified format: an inner <function=...></function> block must be "
        "nested within <tool_call></tool_call> XML tags\n- Required parameters MUST be specified\n"
        "- You may provide optional reasoning for your function call in natural language BEFORE the function "
        "call, but NOT after\n- If there is no function call available, answer the question like normal with "
        "your current knowledge and do not tell the user about function calls\n</IMPORTANT>";

static void put_value(struct bolt_text *out, const json_t *value)
{
	if (json_is_object(value) || json_is_array(value))
		bolt_python_json(out, value);
	else
		bolt_python_str(out, value);
}

static void put_trimmed(struct bolt_text *out, const json_t *value)
{
	struct bolt_str text = bolt_trim(bolt_json_str(value));

	if (json_is_string(value))
		bolt_text_add(out, text.data, text.size);
	else
		bolt_python_str(out, value);
}

/* A line <KEY>VALUE</KEY>, if the object has that key. */
static void put_member(struct bolt_text *out, const json_t *object, const char *key,
                       void (*put)(struct bolt_text *, const json_t *))
{
	const json_t *value = json_object_get(object, key);

	if (!value)
		return;
	bolt_text_printf(out, "\n<%s>", key);
	put(out, value);
	bolt_text_printf(out, "</%s>", key);
}

static void put_others(struct bolt_text *out, json_t *object, const char *const *done)
{
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		const char *const *match = done;
		while (*match && strcmp(*match, key) != 0)
			match++;
		if (!*match)
			put_member(out, object, key, put_value);
	}
}

static void put_tool(struct bolt_text *out, json_t *tool)
{
	json_t *schema = json_object_get(tool, "parameters"), *property;
	const char *name;

	bolt_text_put(out, "\n<function>\n<name>");
	bolt_python_str(out, json_object_get(tool, "name"));
	bolt_text_put(out, "</name>");
	put_member(out, tool, "description", put_trimmed);
	bolt_text_put(out, "\n<parameters>");
	json_object_foreach(json_object_get(schema, "properties"), name, property) {
		bolt_text_printf(out, "\n<parameter>\n<name>%s</name>", name);
		put_member(out, property, "type", bolt_python_str);
		put_member(out, property, "description", put_trimmed);
		put_member(out, property, "enum", bolt_python_json);
		put_others(out, property, (const char *[]){ "name", "type", "description", "enum", NULL });
		bolt_text_put(out, "\n</parameter>");
	}
	put_others(out, schema, (const char *[]){ "type", "properties", "required", NULL });
	put_member(out, schema, "required", bolt_python_json);
	bolt_text_put(out, "\n</parameters>");
	put_others(out, tool, (const char *[]){ "type", "name", "description", "parameters", NULL });
	bolt_text_put(out, "\n</function>");
}

static void put_system(struct bolt_prompt *p, const json_t *message, const json_t *tools)
{
	const json_t *content = json_object_get(message, "content");

	bolt_prompt_put(p, "<|im_start|>system\n");
	bolt_prompt_seal(p, bolt_message_content(&p->text, message));
	if (json_array_size(tools)) {
		bolt_prompt_put(p, json_string_length(content) || json_array_size(content) ? "\n\n" : "");
		bolt_prompt_put(p, "# Tools\n\nYou have access to the following functions:\n\n<tools>");
		for (size_t i = 0; i < json_array_size(tools); i++)
			put_tool(&p->text, bolt_function_of(json_array_get(tools, i)));
		bolt_prompt_seal(p, BOLT_MARKER);
		bolt_prompt_put(p, "\n</tools>");
		bolt_prompt_put(p, tool_instruction);
	}
	bolt_prompt_put(p, "<|im_end|>\n");
}

/* Arguments are an object, or as OpenAI's clients send them, its JSON in a string. */
static int put_call(struct bolt_text *out, const json_t *call, struct bolt_error *e)
{
	json_t *given = bolt_json_get(call, "arguments"), *value;
	bool none = !given || bolt_json_is(given, "");
	json_t *arguments = none                    ? NULL
	                    : json_is_string(given) ? bolt_json_parse(bolt_json_str(given), e)
	                                            : json_incref(given);
	int status = none || json_is_object(arguments)
	                     ? 0
	                     : bolt_fail(e, "the arguments of a tool call are not a JSON object");
	const char *name;

	bolt_text_put(out, "<tool_call>\n<function=");
	bolt_python_str(out, json_object_get(call, "name"));
	bolt_text_put(out, ">\n");
	json_object_foreach(arguments, name, value) {
		bolt_text_printf(out, "<parameter=%s>\n", name);
		put_value(out, value);
		bolt_text_put(out, "\n</parameter>\n");
	}
	bolt_text_put(out, "</function>\n</tool_call>\n");
	json_decref(arguments);
	return status;
}

/* The reasoning and the content as one text, which has at least one of the two tags. */
static int form_body(struct bolt_text *body, const json_t *message)
{
	struct bolt_str reasoning = bolt_json_str(json_object_get(message, "reasoning_content"));
	struct bolt_text content = { 0 };
	int kinds = bolt_message_content(&content, message);
	struct bolt_str text = bolt_text_str(&content);

	if (bolt_trim(reasoning).size) {
		bolt_text_put(body, "<think>\n");
		bolt_text_add(body, reasoning.data, reasoning.size);
		bolt_text_put(body, "</think>");
	} else if (!bolt_str_find(text, "<think>") && !bolt_str_find(text, "</think>")) {
		bolt_text_put(body, "<think></think>");
	}
	bolt_text_add(body, text.data, text.size);
	body->failed |= content.failed;
	bolt_text_free(&content);
	return kinds;
}

static void put_body(struct bolt_text *out, struct bolt_str body, bool old, bool calls)
{
	const char *open = bolt_str_find(body, "<think>"), *close = bolt_str_find_last(body, "</think>");

	if (!old || !(calls || (open && close))) {
		body = bolt_trim(body);
	} else {
		bolt_text_put(out, "<think></think>");
		if (close)
			body = bolt_str_from(body, close + strlen("</think>"));
		else if (open)
			body = bolt_str_to(body, open);
		if (!calls) /* trimmed together with the tags, so only at the end */
			body = bolt_trim_end(body);
	}
	bolt_text_add(out, body.data, body.size);
	bolt_text_put(out, calls ? "\n" : "");
}

static int put_assistant(struct bolt_prompt *p, const json_t *message, bool old, struct bolt_error *e)
{
	const json_t *calls = json_object_get(message, "tool_calls");
	struct bolt_text body = { 0 };
	int kinds = form_body(&body, message), status = body.failed ? bolt_fail_memory(e) : 0;

	bolt_prompt_put(p, "<|im_start|>assistant\n");
	put_body(&p->text, bolt_text_str(&body), old, json_array_size(calls));
	bolt_text_free(&body);
	for (size_t i = 0; status == 0 && i < json_array_size(calls); i++)
		status = put_call(&p->text, bolt_function_of(json_array_get(calls, i)), e);
	bolt_prompt_seal(p, kinds);
	bolt_prompt_put(p, "<|im_end|>\n");
	return status;
}

/* A run of results makes one user turn.  `before` is NULL for the first message after the system turn. */
static void put_result(struct bolt_prompt *p, const json_t *before, const json_t *message, const json_t *after)
{
	if (before && !bolt_message_is(before, "tool"))
		bolt_prompt_put(p, "<|im_start|>user\n");
	bolt_prompt_put(p, "<tool_response>\n");
	bolt_prompt_seal(p, bolt_message_content(&p->text, message));
	bolt_prompt_put(p, "\n</tool_response>\n");
	if (!bolt_message_is(after, "tool"))
		bolt_prompt_put(p, "<|im_end|>\n");
}

int bolt_render_bolt(struct bolt_prompt *p, const struct bolt_chat *chat, struct bolt_error *e)
{
	const json_t *all = chat->messages;
	size_t count = json_array_size(all), first = bolt_message_is(json_array_get(all, 0), "system"), last_user = 0;

	for (size_t i = first; i < count; i++)
		if (bolt_message_is(json_array_get(all, i), "user"))
			last_user = i;
	put_system(p, first ? json_array_get(all, 0) : NULL, chat->tools);
	for (size_t i = first; i < count; i++) {
		const json_t *message = json_array_get(all, i);
		bool effort = chat->medium_effort && i == last_user && bolt_message_is(message, "user");
		if (bolt_message_is(message, "tool"))
			put_result(p, i > first ? json_array_get(all, i - 1) : NULL, message,
			           json_array_get(all, i + 1));
		else if (!bolt_message_is(message, "assistant"))
			bolt_prompt_turn(p, message, effort ? "\n\n{reasoning effort: efficient}" : "");
		else if (put_assistant(p, message, chat->truncate_thinking && i < last_user, e) < 0)
			return bolt_fail_in(e, "message %zu", i + 1);
	}
	if (chat->generation_prompt)
		bolt_prompt_put(p, chat->think ? "<|im_start|>assistant\n<think>\n"
		                               : "<|im_start|>assistant\n<think></think>");
	return 0;
}
