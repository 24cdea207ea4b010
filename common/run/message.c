/* One message in, one answer out. */
#include <err.h>

#include "run/conversation.h"
#include "text/utf8.h"

/* Appends a paragraph, without what an editor or echo(1) adds: a byte order mark, CRs, and blanks at the end. */
static void add_part(struct bolt_text *message, struct bolt_str part)
{
	part = bolt_trim_end(bolt_skip_bom(part));
	if (message->size && part.size)
		bolt_text_put(message, "\n\n");
	bolt_text_add_lines(message, part);
}

static int compose(struct bolt_text *message, const char *text, struct bolt_reader *in, struct bolt_error *e)
{
	struct bolt_str part;
	int got = 0;

	add_part(message, bolt_str(text ? text : ""));
	while (in && (got = bolt_reader_next(in, BOLT_READ_FILE, false, &part, e)) > 0) {
		add_part(message, part);
		if (message->size > BOLT_MAX_INPUT)
			return bolt_fail(e, "the message is larger than the limit of %zu MiB", BOLT_MAX_INPUT >> 20);
	}
	return message->failed ? bolt_fail_memory(e) : got;
}

static int answer(struct bolt_conversation *c, struct bolt_str message, struct bolt_error *e)
{
	struct bolt_request r;

	if (message.size == 0 && json_array_size(c->attached) == 0) {
		putchar('\n');
		return bolt_flush(stdout, "standard output", e);
	}
	if (bolt_conversation_insert(c, json_array_size(c->chat.messages), "user", message, e) < 0 ||
	    bolt_conversation_reply(c, true, &r, e) < 0)
		return -1;
	if (bolt_request_shortfall(&r))
		warnx("%s", bolt_request_shortfall(&r));
	return 0;
}

int bolt_run_message(struct bolt_run *run, const char *text, struct bolt_reader *in, struct bolt_error *e)
{
	struct bolt_text message = { 0 };
	struct bolt_conversation c;
	int status = bolt_conversation_open(&c, run, e) < 0 || compose(&message, text, in, e) < 0
	                     ? -1
	                     : answer(&c, bolt_text_str(&message), e);

	bolt_conversation_close(&c);
	bolt_text_free(&message);
	return status;
}
