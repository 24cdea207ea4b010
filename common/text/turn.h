/*
 * An assistant's turn, read as its ids arrive: reasoning, content and calls of tools.  Text that may be a call is held
 * back until that is known.  A call that is cut short or malformed stays text.
 */
#pragma once

#include "text/reply.h"

/* Set the first three members of `text`, and `tools` if there are any; zero the rest. */
struct bolt_turn {
	struct bolt_reply text;
	const json_t *tools; /* they give the arguments their types */
	bool no_calls;
	json_t *calls; /* NULL, or a list of {name, arguments} */

	struct bolt_ids held;
	struct bolt_reply inside; /* their text, without an opening tag */
	bool in_value;
	size_t scanned; /* for that */
	json_t *whole;  /* the call that the first `whole_ids` make, unless a value turns out to go on */
	size_t whole_ids, whole_bytes;
	bool ended, started;
};

void bolt_turn_push(struct bolt_turn *t, int32_t id);
int bolt_turn_end(struct bolt_turn *t, struct bolt_error *e);
void bolt_turn_free(struct bolt_turn *t);

/* As much of the content as is certain.  The newlines around calls are the template's, and are left out. */
struct bolt_str bolt_turn_content(const struct bolt_turn *t);

/* A finished reply as a message {role, content, reasoning_content, tool_calls}. */
json_t *bolt_reply_message(const struct bolt_vocab *v, const struct bolt_ids *ids, bool thinking, const json_t *tools,
                           struct bolt_error *e);
