/* UTF-8, as far as a tokenizer has to know it: its bytes come in any order, and a token can end inside a character. */
#pragma once

#include "format/json.h"

enum { BOLT_UTF8_INVALID = -1, BOLT_UTF8_UNFINISHED = -2 };

/*
 * Reads the character that starts s, which is not empty, and returns its length.  For a bad or unfinished one that is
 * the length of what Unicode replaces with one U+FFFD.
 */
size_t bolt_utf8_next(struct bolt_str s, int32_t *code);

/* Appends s with U+FFFD for what is bad.  Returns what is left: an unfinished last character, unless s is the `end`. */
struct bolt_str bolt_utf8_mend(struct bolt_text *out, struct bolt_str s, bool end);

/* The length of the longest valid prefix. */
size_t bolt_utf8_valid(struct bolt_str s);

/* What Python's strip() removes, and its strip() and rstrip(). */
bool bolt_is_space(int32_t code);
struct bolt_str bolt_trim(struct bolt_str s);
struct bolt_str bolt_trim_end(struct bolt_str s);

/* Bytes as a string, with U+FFFD for what is not UTF-8. */
json_t *bolt_json_text(struct bolt_str bytes);
