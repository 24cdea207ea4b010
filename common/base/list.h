/*
 * Growing lists of bytes and of token ids.  A zeroed list is empty.  When memory runs out a list sets `failed` and
 * ignores what follows, so a writer checks once, at the end.
 */
#pragma once

#include "base/base.h"

/* Bytes that belong to someone else and need not end in NUL. */
struct bolt_str {
	const char *data;
	size_t size;
};

struct bolt_text {
	char *data; /* NUL-terminated once anything, even nothing, has been added */
	size_t size, room;
	bool failed;
};

struct bolt_ids {
	int32_t *data;
	size_t count, room;
	bool failed;
};

struct bolt_str bolt_str(const char *string);
bool bolt_str_is(struct bolt_str s, const char *string);
bool bolt_str_starts(struct bolt_str s, const char *prefix);

/* The length of the common prefix. */
size_t bolt_str_common(struct bolt_str a, struct bolt_str b);
/* Of two pointers to them, for qsort(). */
int bolt_str_compare(const void *one, const void *other);

/* Steps over the prefix, if s starts with it. */
bool bolt_str_skip(struct bolt_str *s, const char *prefix);

/* Where the first, or the last, copy of needle starts; NULL if there is none. */
const char *bolt_str_find(struct bolt_str s, const char *needle);
const char *bolt_str_find_last(struct bolt_str s, const char *needle);

/* The part of s that starts at `from`, or that stops before `to`. */
struct bolt_str bolt_str_from(struct bolt_str s, const char *from);
struct bolt_str bolt_str_to(struct bolt_str s, const char *to);

/* Lengthens t and returns the new bytes to be filled in, or NULL. */
char *bolt_text_extend(struct bolt_text *t, size_t size);
void bolt_text_add(struct bolt_text *t, const void *bytes, size_t size);
/* Without the CR of any CRLF. */
void bolt_text_add_lines(struct bolt_text *t, struct bolt_str lines);
void bolt_text_put(struct bolt_text *t, const char *string);
void bolt_text_printf(struct bolt_text *t, const char *format, ...) PRINTF_LIKE(2);
void bolt_text_cut(struct bolt_text *t, size_t size);
struct bolt_str bolt_text_str(const struct bolt_text *t);
void bolt_text_free(struct bolt_text *t);

/* Makes room for `more` ids beyond the count. */
bool bolt_ids_reserve(struct bolt_ids *list, size_t more);
void bolt_ids_add(struct bolt_ids *list, const int32_t *ids, size_t count);
void bolt_ids_free(struct bolt_ids *list);

/* The length of the common prefix. */
size_t bolt_ids_common(const struct bolt_ids *a, const struct bolt_ids *b);

static inline void bolt_ids_push(struct bolt_ids *list, int32_t id)
{
	if (list->count < list->room || bolt_ids_reserve(list, 1))
		list->data[list->count++] = id;
}
