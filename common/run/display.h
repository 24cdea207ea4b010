/* Shows a reply as it grows: the answer on stdout, and the reasoning, dimmed, on a terminal only. */
#pragma once

#include "text/reply.h"

struct bolt_display {
	FILE *aside; /* for the reasoning; NULL if neither stdout nor stderr is a terminal */
	bool terminal;
	size_t reasoning_shown, content_shown;
	bool reasoning_open; /* it has been started, and not yet set off from what follows */
};

void bolt_display_start(struct bolt_display *d);
void bolt_display_update(struct bolt_display *d, const struct bolt_reply *r);

/* Ends the last line. */
void bolt_display_end(struct bolt_display *d, const struct bolt_reply *r);

/* A line of our own, dimmed. */
void bolt_display_note(FILE *terminal, const char *format, ...) PRINTF_LIKE(2);
