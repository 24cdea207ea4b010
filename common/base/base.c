#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Messages quote names from files and requests, which must not break the line or steer the terminal. */
__attribute__((format(printf, 2, 0))) static void compose(struct bolt_error *e, const char *format, va_list arguments)
{
	vsnprintf(e->text, sizeof e->text, format, arguments);
	for (char *c = e->text; *c; c++)
		if ((unsigned char)*c < ' ' || *c == 0x7f)
			*c = '?';
}

void bolt_error_set(struct bolt_error *e, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	compose(e, format, arguments);
	va_end(arguments);
}

void bolt_error_locate(struct bolt_error *e, const char *format, ...)
{
	struct bolt_error cause = *e, where;
	va_list arguments;

	va_start(arguments, format);
	compose(&where, format, arguments);
	va_end(arguments);
	bolt_error_set(e, "%s: %s", where.text, cause.text);
}

void *bolt_alloc(size_t count, size_t size, struct bolt_error *e)
{
	void *memory = calloc(MAX(count, 1), size);

	if (!memory)
		(void)bolt_fail_memory(e);
	return memory;
}

double bolt_now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}
