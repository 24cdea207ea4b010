/* What the templates share: requests, contents and plain turns.  That is all there is to ChatML. */
#include "text/template.h"

static int check_content(const json_t *content, struct bolt_error *e)
{
	json_t *part;
	size_t i;

	if (content && !json_is_string(content) && !json_is_array(content))
		return bolt_fail(e, "the content is neither text nor a list of parts");
	json_array_foreach(content, i, part) {
		const json_t *text = bolt_json_get(part, "text");
		if (!json_is_string(json_object_get(part, "type")) || (text && !json_is_string(text)))
			return bolt_fail(e, "part %zu of the content needs a type, and its text must be a string",
			                 i + 1);
	}
	return 0;
}

static bool is_list_of_objects(const json_t *list)
{
	for (size_t i = 0; i < json_array_size(list); i++)
		if (!json_is_object(json_array_get(list, i)))
			return false;
	return json_is_array(list);
}

int bolt_chat_check_messages(const json_t *messages, struct bolt_error *e)
{
	json_t *message;
	size_t i;

	if (!is_list_of_objects(messages))
		return bolt_fail(e, "\"messages\" must be a list of objects");
	json_array_foreach(messages, i, message) {
		const json_t *calls = bolt_json_get(message, "tool_calls");
		if (!json_is_string(json_object_get(message, "role")))
			return bolt_fail(e, "message %zu has no role", i + 1);
		if (check_content(bolt_json_get(message, "content"), e) < 0)
			return bolt_fail_in(e, "message %zu", i + 1);
		if (calls && !is_list_of_objects(calls))
			return bolt_fail(e, "message %zu: \"tool_calls\" must be a list of objects", i + 1);
	}
	return 0;
}

static int read_switch(bool *target, const json_t *object, const char *key, struct bolt_error *e)
{
	const json_t *value = json_object_get(object, key);

	if (value && !json_is_boolean(value) && !json_is_null(value))
		return bolt_fail(e, "\"%s\" must be true or false", key);
	if (value)
		*target = json_is_true(value);
	return 0;
}

int bolt_chat_from_request(struct bolt_chat *chat, json_t *request, struct bolt_error *e)
{
	chat->messages = json_object_get(request, "messages");
	chat->tools = bolt_json_get(request, "tools");
	if (bolt_chat_check_messages(chat->messages, e) < 0)
		return -1;
	if (json_array_size(chat->messages) == 0)
		return bolt_fail(e, "\"messages\" is empty");
	if (chat->tools && !is_list_of_objects(chat->tools))
		return bolt_fail(e, "\"tools\" must be a list of objects");
	return bolt_chat_read_options(chat, request, e);
}

int bolt_chat_read_options(struct bolt_chat *chat, const json_t *request, struct bolt_error *e)
{
	const json_t *options = bolt_json_get(request, "chat_template_kwargs");

	if (options && !json_is_object(options))
		return bolt_fail(e, "\"chat_template_kwargs\" must be an object");
	if (read_switch(&chat->think, options, "enable_thinking", e) < 0 ||
	    read_switch(&chat->medium_effort, options, "medium_effort", e) < 0 ||
	    read_switch(&chat->truncate_thinking, options, "truncate_history_thinking", e) < 0 ||
	    read_switch(&chat->generation_prompt, options, "add_generation_prompt", e) < 0)
		return -1;
	return read_switch(&chat->generation_prompt, request, "add_generation_prompt", e);
}

void bolt_prompt_seal(struct bolt_prompt *p, int kinds)
{
	size_t size = p->text.size - p->kinds.size;
	char *to = bolt_text_extend(&p->kinds, size);

	if (to)
		memset(to, kinds, size);
}

void bolt_prompt_add(struct bolt_prompt *p, struct bolt_str text, int kinds)
{
	bolt_text_add(&p->text, text.data, text.size);
	bolt_prompt_seal(p, kinds);
}

void bolt_prompt_put(struct bolt_prompt *p, const char *text)
{
	bolt_prompt_add(p, bolt_str(text), BOLT_ANY_KIND);
}

json_t *bolt_function_of(json_t *item)
{
	json_t *inner = json_object_get(item, "function");

	return inner ? inner : item;
}

bool bolt_message_is(const json_t *message, const char *role)
{
	return bolt_json_is(json_object_get(message, "role"), role);
}

bool bolt_part_is(const json_t *part, const char *medium)
{
	struct bolt_str type = bolt_json_str(json_object_get(part, "type"));

	if (bolt_str_skip(&type, "input_"))
		return bolt_str_is(type, medium);
	if (!bolt_str_skip(&type, medium))
		return false;
	return type.size == 0 || (bolt_str_is(type, "_url") && strcmp(medium, "text") != 0);
}

static void put_parts(struct bolt_text *out, const json_t *parts, size_t images, bool videos)
{
	size_t i, image = 0;
	json_t *part;

	json_array_foreach(parts, i, part) {
		struct bolt_str text = bolt_json_str(json_object_get(part, "text"));
		if (bolt_part_is(part, "text"))
			bolt_text_add(out, text.data, text.size);
		if (bolt_part_is(part, "image") && images > 1)
			bolt_text_printf(out, "<image %zu>", ++image);
		if (bolt_part_is(part, "image") && images)
			bolt_text_put(out, "<image>");
		if (bolt_part_is(part, "video") && videos)
			bolt_text_put(out, "<video>");
	}
}

int bolt_message_content(struct bolt_text *out, const json_t *message)
{
	const json_t *content = json_object_get(message, "content");
	struct bolt_str whole = bolt_json_str(content);
	size_t start = out->size, images = 0, videos = 0;

	bolt_text_add(out, whole.data, whole.size);
	if (json_is_array(content) && !out->failed) {
		for (size_t i = 0; i < json_array_size(content); i++) {
			images += bolt_part_is(json_array_get(content, i), "image");
			videos += bolt_part_is(json_array_get(content, i), "video");
		}
		/* Text that places the media itself gets no more placeholders, so it is joined once without them. */
		put_parts(out, content, 0, false);
		struct bolt_str text = { out->data + start, out->size - start };
		bool has_image = bolt_str_find(text, "<image>"), has_video = bolt_str_find(text, "<video>");
		bolt_text_cut(out, start);
		put_parts(out, content, has_image ? 0 : images, !has_video);
	}
	bool trusted = bolt_message_is(message, "system") || bolt_message_is(message, "assistant");
	return (trusted ? BOLT_MARKER : 0) | (images ? BOLT_IMAGE : 0) | (videos ? BOLT_VIDEO : 0);
}

void bolt_prompt_turn(struct bolt_prompt *p, const json_t *message, const char *suffix)
{
	bolt_prompt_put(p, "<|im_start|>");
	bolt_prompt_add(p, bolt_json_str(json_object_get(message, "role")), BOLT_ORDINARY);
	bolt_prompt_put(p, "\n");
	bolt_prompt_seal(p, bolt_message_content(&p->text, message));
	bolt_prompt_put(p, suffix);
	bolt_prompt_put(p, "<|im_end|>\n");
}

static int render_chatml(struct bolt_prompt *p, const struct bolt_template *t, const struct bolt_chat *chat,
                         struct bolt_error *e)
{
	bool tools = json_array_size(chat->tools);
	json_t *message;
	size_t i;

	if (t->system.size && !bolt_message_is(json_array_get(chat->messages, 0), "system")) {
		bolt_prompt_put(p, "<|im_start|>system\n");
		bolt_prompt_add(p, t->system, BOLT_ORDINARY);
		bolt_prompt_put(p, "<|im_end|>\n");
	}
	json_array_foreach(chat->messages, i, message) {
		tools |= json_array_size(json_object_get(message, "tool_calls")) > 0;
		bolt_prompt_turn(p, message, "");
	}
	if (chat->generation_prompt)
		bolt_prompt_put(p, "<|im_start|>assistant\n");
	return tools ? bolt_fail(e, "this model's chat template, plain ChatML, has no tools") : 0;
}

int bolt_template_encode(const struct bolt_template *t, struct bolt_encoder *encoder, const struct bolt_chat *chat,
                         struct bolt_ids *ids, struct bolt_error *e)
{
	struct bolt_prompt p = { 0 };
	int status = t->kind == BOLT_TEMPLATE_BOLT ? bolt_render_bolt(&p, chat, e) : render_chatml(&p, t, chat, e);

	if (status == 0 && chat->place && !p.text.failed && !p.kinds.failed)
		status = bolt_prompt_expand(&p, chat, e);
	if (status == 0 && (p.text.failed || p.kinds.failed))
		status = bolt_fail_memory(e);
	if (status == 0)
		status = bolt_encode(encoder, ids, bolt_text_str(&p.text), p.kinds.data, e);
	bolt_text_free(&p.text);
	bolt_text_free(&p.kinds);
	return status;
}
