/* JSON through jansson, with our errors and our strings. */
#pragma once

#include <jansson.h>

#include "base/list.h"

/* Any value, a new reference.  Strings may hold NUL. */
json_t *bolt_json_parse(struct bolt_str text, struct bolt_error *e);

/* The same from a file, which may be gzipped, and may hold the bare Infinity that Python writes: that reads as null. */
json_t *bolt_json_load(const char *path, struct bolt_error *e);

/* Empty for anything but a string. */
struct bolt_str bolt_json_str(const json_t *value);

bool bolt_json_is(const json_t *value, const char *string);

/* The member, or NULL if it is absent or null. */
json_t *bolt_json_get(const json_t *object, const char *key);
