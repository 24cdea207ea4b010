#include "run/display.h"

#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "text/utf8.h"

static void set_dim(FILE *stream, bool dim)
{
	const char *terminal = getenv("TERM"), *plain = getenv("NO_COLOR");

	if (isatty(fileno(stream)) && !(terminal && strcmp(terminal, "dumb") == 0) && !(plain && *plain))
		fputs(dim ? "\033[2m" : "\033[0m", stream);
}

/* A model repeats what it was given, so its control characters must not reach a terminal. */
static void put_harmless(FILE *stream, struct bolt_str text)
{
	for (size_t size; text.size; text = bolt_str_from(text, text.data + size)) {
		int32_t c;
		size = bolt_utf8_next(text, &c);
		if (c == '\n' || c == '\t' || (c >= ' ' && c < 0x7f) || c >= 0xa0)
			fwrite(text.data, 1, size, stream);
		else if (c != '\r')
			fputs("\xef\xbf\xbd", stream);
	}
}

void bolt_display_start(struct bolt_display *d)
{
	*d = (struct bolt_display){ .terminal = isatty(STDOUT_FILENO) };
	d->aside = d->terminal ? stdout : isatty(STDERR_FILENO) ? stderr : NULL;
}

static void end_line(FILE *stream, const struct bolt_text *shown)
{
	if (shown->size == 0 || shown->data[shown->size - 1] != '\n')
		putc('\n', stream);
}

void bolt_display_update(struct bolt_display *d, const struct bolt_reply *r)
{
	if (d->aside && r->reasoning.size > d->reasoning_shown) {
		set_dim(d->aside, true);
		put_harmless(d->aside, (struct bolt_str){ r->reasoning.data + d->reasoning_shown,
		                                          r->reasoning.size - d->reasoning_shown });
		set_dim(d->aside, false);
		d->reasoning_shown = r->reasoning.size;
		d->reasoning_open = true;
	}
	if (r->settled > d->content_shown) {
		struct bolt_str text = { r->content.data + d->content_shown, r->settled - d->content_shown };
		if (d->aside && d->reasoning_open) {
			end_line(d->aside, &r->reasoning);
			putc('\n', d->aside);
		}
		if (d->terminal)
			put_harmless(stdout, text);
		else
			fwrite(text.data, 1, text.size, stdout);
		d->content_shown = r->settled;
		d->reasoning_open = false;
	}
	fflush(stdout);
}

void bolt_display_end(struct bolt_display *d, const struct bolt_reply *r)
{
	bolt_display_update(d, r);
	if (d->reasoning_open)
		end_line(d->aside, &r->reasoning);
	if (!d->reasoning_open || !d->terminal)
		end_line(stdout, &r->content);
}

void bolt_display_note(FILE *terminal, const char *format, ...)
{
	va_list arguments;

	set_dim(terminal, true);
	va_start(arguments, format);
	vfprintf(terminal, format, arguments);
	va_end(arguments);
	set_dim(terminal, false);
	putc('\n', terminal);
	fflush(terminal);
}
