#include "base/list.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct bolt_str bolt_str(const char *string)
{
	return (struct bolt_str){ string, strlen(string) };
}

bool bolt_str_is(struct bolt_str s, const char *string)
{
	return s.size == strlen(string) && bolt_str_starts(s, string);
}

bool bolt_str_starts(struct bolt_str s, const char *prefix)
{
	size_t size = strlen(prefix);

	return s.size >= size && (size == 0 || memcmp(s.data, prefix, size) == 0);
}

size_t bolt_str_common(struct bolt_str a, struct bolt_str b)
{
	size_t n = 0;

	while (n < MIN(a.size, b.size) && a.data[n] == b.data[n])
		n++;
	return n;
}

int bolt_str_compare(const void *one, const void *other)
{
	const struct bolt_str *a = one, *b = other;
	const size_t n = bolt_str_common(*a, *b);

	return (n < a->size ? (uint8_t)a->data[n] : -1) - (n < b->size ? (uint8_t)b->data[n] : -1);
}

bool bolt_str_skip(struct bolt_str *s, const char *prefix)
{
	bool found = bolt_str_starts(*s, prefix);

	if (found)
		*s = bolt_str_from(*s, s->data + strlen(prefix));
	return found;
}

const char *bolt_str_find(struct bolt_str s, const char *needle)
{
	return s.size ? memmem(s.data, s.size, needle, strlen(needle)) : NULL;
}

const char *bolt_str_find_last(struct bolt_str s, const char *needle)
{
	const char *last = NULL;

	for (const char *at; (at = bolt_str_find(s, needle)); s = bolt_str_from(s, at + 1))
		last = at;
	return last;
}

struct bolt_str bolt_str_from(struct bolt_str s, const char *from)
{
	return (struct bolt_str){ from, s.size - (size_t)(from - s.data) };
}

struct bolt_str bolt_str_to(struct bolt_str s, const char *to)
{
	return (struct bolt_str){ s.data, (size_t)(to - s.data) };
}

/* Returns the array with room for `wanted` items, or as it was after setting *failed. */
static void *grow(void *data, size_t *room, size_t wanted, size_t item, bool *failed)
{
	if (wanted <= *room || *failed)
		return data;
	wanted = MAX(wanted, 2 * *room + 16);
	void *larger = reallocarray(data, wanted, item);
	if (!larger) {
		*failed = true;
		return data;
	}
	*room = wanted;
	return larger;
}

char *bolt_text_extend(struct bolt_text *t, size_t size)
{
	t->data = grow(t->data, &t->room, t->size + size + 1, 1, &t->failed);
	if (t->failed)
		return NULL;
	t->size += size;
	t->data[t->size] = '\0';
	return t->data + t->size - size;
}

void bolt_text_add(struct bolt_text *t, const void *bytes, size_t size)
{
	char *to = bolt_text_extend(t, size);

	if (to && size)
		memcpy(to, bytes, size);
}

void bolt_text_add_lines(struct bolt_text *t, struct bolt_str lines)
{
	for (const char *end; (end = bolt_str_find(lines, "\r\n")); lines = bolt_str_from(lines, end + 1))
		bolt_text_add(t, lines.data, (size_t)(end - lines.data));
	bolt_text_add(t, lines.data, lines.size);
}

void bolt_text_put(struct bolt_text *t, const char *string)
{
	bolt_text_add(t, string, strlen(string));
}

void bolt_text_printf(struct bolt_text *t, const char *format, ...)
{
	va_list arguments;
	char *string;

	va_start(arguments, format);
	int size = vasprintf(&string, format, arguments);
	va_end(arguments);
	if (size < 0) {
		t->failed = true;
		return;
	}
	bolt_text_add(t, string, (size_t)size);
	free(string);
}

void bolt_text_cut(struct bolt_text *t, size_t size)
{
	if (size < t->size)
		t->data[t->size = size] = '\0';
}

struct bolt_str bolt_text_str(const struct bolt_text *t)
{
	return (struct bolt_str){ t->data ? t->data : "", t->size };
}

void bolt_text_free(struct bolt_text *t)
{
	free(t->data);
	*t = (struct bolt_text){ 0 };
}

bool bolt_ids_reserve(struct bolt_ids *list, size_t more)
{
	list->data = grow(list->data, &list->room, list->count + more, sizeof *list->data, &list->failed);
	return !list->failed;
}

void bolt_ids_add(struct bolt_ids *list, const int32_t *ids, size_t count)
{
	if (count == 0 || !bolt_ids_reserve(list, count))
		return;
	memcpy(list->data + list->count, ids, count * sizeof *ids);
	list->count += count;
}

void bolt_ids_free(struct bolt_ids *list)
{
	free(list->data);
	*list = (struct bolt_ids){ 0 };
}

size_t bolt_ids_common(const struct bolt_ids *a, const struct bolt_ids *b)
{
	size_t n = 0;

	while (n < a->count && n < b->count && a->data[n] == b->data[n])
		n++;
	return n;
}
