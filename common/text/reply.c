#include "text/reply.h"

#include "text/utf8.h"

/* Moves the whole characters of `unfinished` to the text in hand; at the end, a part of one too. */
static void take_characters(struct bolt_reply *r, bool end)
{
	struct bolt_text *to = r->thinking ? &r->reasoning : &r->content;
	const struct bolt_str rest = bolt_utf8_mend(to, bolt_text_str(&r->unfinished), end);

	if (rest.size)
		memmove(r->unfinished.data, rest.data, rest.size);
	bolt_text_cut(&r->unfinished, rest.size);
}

static void settle(struct bolt_reply *r)
{
	size_t count = r->stops ? r->stops->count : 0, doubtful = r->content.size;

	for (size_t at = r->settled; count && at < r->content.size; at++) {
		for (size_t i = 0; i < count; i++) {
			size_t size = strlen(r->stops->item[i]), left = r->content.size - at;
			if (memcmp(r->content.data + at, r->stops->item[i], MIN(size, left)) != 0)
				continue;
			if (size <= left) {
				bolt_text_cut(&r->content, r->settled = at);
				r->stopped = r->stops->item[i];
				return;
			}
			doubtful = MIN(doubtful, at);
		}
	}
	r->settled = doubtful;
}

void bolt_reply_push(struct bolt_reply *r, int32_t id)
{
	const struct bolt_vocab *v = r->vocab;
	struct bolt_str bytes = bolt_vocab_bytes(v, id);

	if (r->stopped || bytes.size == 0 || (v->tokens[id].kind & ~BOLT_MARKER))
		return;
	if (r->thinking && id == v->think_end) {
		take_characters(r, true);
		r->thinking = false;
		return;
	}
	bolt_text_add(&r->unfinished, bytes.data, bytes.size);
	take_characters(r, false);
	settle(r);
}

int bolt_reply_end(struct bolt_reply *r, struct bolt_error *e)
{
	if (!r->stopped)
		take_characters(r, true);
	r->settled = r->content.size;
	return r->reasoning.failed || r->content.failed || r->unfinished.failed ? bolt_fail_memory(e) : 0;
}

void bolt_reply_free(struct bolt_reply *r)
{
	bolt_text_free(&r->reasoning);
	bolt_text_free(&r->content);
	bolt_text_free(&r->unfinished);
}

bool bolt_prompt_thinks(const struct bolt_vocab *v, const struct bolt_ids *prompt)
{
	size_t n = prompt->count;

	if (n && prompt->data[n - 1] == v->of_byte['\n'])
		n--;
	return n && prompt->data[n - 1] == v->think && v->think_end >= 0;
}
