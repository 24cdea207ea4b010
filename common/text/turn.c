#include "text/turn.h"

#include "text/utf8.h"

static const char opening[] = "<function=", closing[] = "</function>";

static struct bolt_str held_text(const struct bolt_turn *t)
{
	return bolt_text_str(&t->inside.content);
}

static bool is_wrapped(const struct bolt_turn *t)
{
	return t->held.data[0] == t->text.vocab->call;
}

/* Whether nothing but blanks has come since the whole call. */
static bool ends_with_call(const struct bolt_turn *t)
{
	return t->whole && bolt_trim(bolt_str_from(held_text(t), held_text(t).data + t->whole_bytes)).size == 0;
}

/* In the thinking, a call that is followed by more thought was only an example. */
static void release(struct bolt_turn *t)
{
	size_t first = 0;

	if (t->whole && (!t->text.thinking || ends_with_call(t))) {
		t->calls = t->calls ? t->calls : json_array();
		t->text.content.failed |= json_array_append(t->calls, t->whole) < 0;
		first = t->whole_ids;
	}
	for (size_t i = first; i < t->held.count && !(first && t->text.thinking); i++)
		bolt_reply_push(&t->text, t->held.data[i]);
	json_decref(t->whole);
	t->whole = NULL;
	t->text.content.failed |= t->held.failed || t->inside.content.failed;
	t->held.count = t->scanned = t->in_value = 0;
	bolt_reply_free(&t->inside);
}

/* A tag inside a parameter's value opens no call, and closes no thinking. */
static bool is_in_value(struct bolt_turn *t)
{
	const struct bolt_str rest = bolt_str_from(held_text(t), held_text(t).data + t->scanned);
	const char *open = bolt_str_find_last(rest, "<parameter="), *close = bolt_str_find_last(rest, "</parameter>");

	t->scanned += rest.size;
	if (close && (!open || open < close)) {
		const struct bolt_str after = bolt_trim(bolt_str_from(rest, close + strlen("</parameter>")));
		t->in_value = after.size && !bolt_str_starts(after, closing);
	} else if (open) {
		t->in_value = true;
	}
	return t->in_value;
}

static void note_whole(struct bolt_turn *t, size_t bytes)
{
	json_t *call = bolt_call_parse((struct bolt_str){ held_text(t).data, bytes }, t->tools);

	if (call && (is_wrapped(t) || bolt_tool_named(t->tools, json_object_get(call, "name")))) {
		json_decref(t->whole);
		t->whole = json_incref(call);
		t->whole_ids = t->held.count;
		t->whole_bytes = held_text(t).size;
	}
	json_decref(call);
}

static void hold(struct bolt_turn *t, int32_t id)
{
	const size_t before = held_text(t).size;

	bolt_ids_push(&t->held, id);
	if (t->held.failed)
		return;
	t->inside.vocab = t->text.vocab;
	if (t->held.count > 1 || !is_wrapped(t))
		bolt_reply_push(&t->inside, id);

	const struct bolt_str text = bolt_trim(held_text(t));
	const bool closed = text.size >= strlen(closing) &&
	                    memcmp(text.data + text.size - strlen(closing), closing, strlen(closing)) == 0;
	if (memcmp(text.data, opening, MIN(text.size, strlen(opening))) != 0)
		release(t);
	else if (id == t->text.vocab->call_end)
		note_whole(t, before);
	else if (closed && !is_wrapped(t) && !ends_with_call(t))
		note_whole(t, held_text(t).size);
}

/* Without its wrapper, a call is taken only at the start of a line, and only of a tool that exists. */
static bool may_start_bare(const struct bolt_turn *t, int32_t id)
{
	const struct bolt_text *text = t->text.thinking ? &t->text.reasoning : &t->text.content;
	const struct bolt_str bytes = bolt_vocab_bytes(t->text.vocab, id);

	return json_array_size(t->tools) && bytes.size &&
	       memcmp(bytes.data, opening, MIN(bytes.size, strlen(opening))) == 0 &&
	       (t->held.count ? ends_with_call(t) : text->size == 0 || text->data[text->size - 1] == '\n');
}

void bolt_turn_push(struct bolt_turn *t, int32_t id)
{
	const struct bolt_vocab *v = t->text.vocab;
	const bool opens = !t->no_calls && (id == v->call || may_start_bare(t, id)), first = !t->started;

	t->started = true;
	if (t->text.stopped || (first && t->text.thinking && id == v->think))
		return;
	if (t->held.count && (opens || (t->text.thinking && id == v->think_end)) && !is_in_value(t))
		release(t);
	if (t->held.count || opens)
		hold(t, id);
	else
		bolt_reply_push(&t->text, id);
}

int bolt_turn_end(struct bolt_turn *t, struct bolt_error *e)
{
	release(t);
	t->ended = true;
	return bolt_reply_end(&t->text, e);
}

void bolt_turn_free(struct bolt_turn *t)
{
	bolt_reply_free(&t->text);
	bolt_reply_free(&t->inside);
	bolt_ids_free(&t->held);
	json_decref(t->calls);
	json_decref(t->whole);
}

struct bolt_str bolt_turn_content(const struct bolt_turn *t)
{
	struct bolt_str content = { bolt_text_str(&t->text.content).data, t->text.settled };

	while (!t->no_calls && (t->calls || !t->ended) && content.size && content.data[content.size - 1] == '\n')
		content.size--;
	return content;
}

json_t *bolt_reply_message(const struct bolt_vocab *v, const struct bolt_ids *ids, bool thinking, const json_t *tools,
                           struct bolt_error *e)
{
	struct bolt_turn t = { { .vocab = v, .thinking = thinking }, tools };
	json_t *calls = json_array(), *message = NULL;

	for (size_t i = 0; i < ids->count; i++)
		bolt_turn_push(&t, ids->data[i]);
	if (bolt_turn_end(&t, e) == 0) {
		const struct bolt_str content = bolt_turn_content(&t), reasoning = bolt_text_str(&t.text.reasoning);
		for (size_t i = 0; i < json_array_size(t.calls); i++)
			json_array_append_new(calls,
			                      json_pack("{so ss sO}", "id", json_sprintf("call_%zu", i + 1), "type",
			                                "function", "function", json_array_get(t.calls, i)));
		if (!(message = json_pack("{ss ss% ss% sO}", "role", "assistant", "content", content.data, content.size,
		                          "reasoning_content", reasoning.data, reasoning.size, "tool_calls", calls)))
			(void)bolt_fail_memory(e);
	}
	json_decref(calls);
	bolt_turn_free(&t);
	return message;
}
