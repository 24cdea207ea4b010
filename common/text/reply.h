/* A reply's ids to text as they arrive: the reasoning apart from the content, both always valid UTF-8. */
#pragma once

#include "base/options.h"
#include "text/vocab.h"

/* Set the first three members and zero the rest. */
struct bolt_reply {
	const struct bolt_vocab *vocab;
	const struct bolt_strings *stops; /* texts that end the content, and are cut from it; or NULL */
	bool thinking;

	struct bolt_text reasoning, content;
	size_t settled;              /* bytes of the content that cannot be the start of a stop text */
	const char *stopped;         /* by this stop text; or NULL */
	struct bolt_text unfinished; /* the first bytes of a character */
};

void bolt_reply_push(struct bolt_reply *r, int32_t id);

/* Settles all that is left.  It fails if memory ran out at any point. */
int bolt_reply_end(struct bolt_reply *r, struct bolt_error *e);
void bolt_reply_free(struct bolt_reply *r);

/* Whether the reply to this prompt starts inside the reasoning. */
bool bolt_prompt_thinks(const struct bolt_vocab *v, const struct bolt_ids *prompt);

/* These are in calls.c.  {name, arguments} from the text between a call's outer tags; NULL if that is not one whole
 * call. */
json_t *bolt_call_parse(struct bolt_str s, const json_t *tools);
const json_t *bolt_tool_named(const json_t *tools, const json_t *name);
bool bolt_schema_takes(const json_t *schema, const char *type);
