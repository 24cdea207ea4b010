/* <image> and <video>, in the messages that have such parts, stand for those parts in order. */
#include "text/template.h"

static const struct kind {
	const char *name, *placeholder;
	int bit;
} kinds[] = { { "image", "<image>", BOLT_IMAGE }, { "video", "<video>", BOLT_VIDEO } };

struct cursor {
	size_t message, part;
};

static const json_t *next_part(const json_t *messages, struct cursor *c, const char *name)
{
	for (; c->message < json_array_size(messages); c->message++, c->part = 0) {
		const json_t *parts = json_object_get(json_array_get(messages, c->message), "content");
		while (c->part < json_array_size(parts))
			if (bolt_part_is(json_array_get(parts, c->part++), name))
				return json_array_get(parts, c->part - 1);
	}
	return NULL;
}

static void copy(struct bolt_prompt *to, const struct bolt_prompt *from, size_t start, size_t end)
{
	bolt_text_add(&to->text, from->text.data + start, end - start);
	bolt_text_add(&to->kinds, from->kinds.data + start, end - start);
}

static int miscounted(const struct kind *k, struct bolt_error *e)
{
	return bolt_fail(e, "a text that has %s in it must have one for each %s of its message", k->placeholder,
	                 k->name);
}

static int expand(struct bolt_prompt *out, const struct bolt_prompt *p, const struct bolt_chat *chat,
                  struct bolt_error *e)
{
	const struct bolt_str text = bolt_text_str(&p->text);
	struct cursor cursors[LEN(kinds)] = { 0 };
	size_t copied = 0, placed = 0;
	const struct kind *surplus = NULL;

	for (const char *at = text.data; (at = memchr(at, '<', bolt_str_from(text, at).size)); at++) {
		const size_t start = (size_t)(at - text.data), video = at[1] == 'v';
		const struct kind *k = &kinds[video];
		if (!(p->kinds.data[start] & k->bit) || !bolt_str_starts(bolt_str_from(text, at), k->placeholder))
			continue;
		const json_t *part = next_part(chat->messages, &cursors[video], k->name);
		copy(out, p, copied, start);
		const int got = part ? chat->place(chat->media, placed, part, video, &out->text, e) : 0;
		if (got < 0)
			return -1;
		bolt_prompt_seal(out, BOLT_ANY_KIND);
		copied = start + (got ? strlen(k->placeholder) : 0);
		placed += got;
		surplus = part ? surplus : k;
	}
	for (size_t video = 0; video < LEN(kinds); video++)
		surplus = next_part(chat->messages, &cursors[video], kinds[video].name) ? &kinds[video] : surplus;
	copy(out, p, copied, text.size);
	return placed && surplus ? miscounted(surplus, e) : 0;
}

int bolt_prompt_expand(struct bolt_prompt *p, const struct bolt_chat *chat, struct bolt_error *e)
{
	struct bolt_prompt out = { 0 };
	const int status = expand(&out, p, chat, e);

	bolt_text_free(&p->text);
	bolt_text_free(&p->kinds);
	*p = out;
	return status;
}
