/* Command lines, described by tables: one entry gives an option's spelling, its range and its line of --help. */
#pragma once

#include "base/list.h"
#include "base/yaml.h"

enum bolt_option_kind {
	BOLT_FLAG,    /* bool */
	BOLT_STRING,  /* const char * */
	BOLT_STRINGS, /* struct bolt_strings; may be repeated */
	BOLT_ORDERED, /* a struct bolt_text of struct bolt_given; may be repeated, and shared by several options */
	BOLT_COUNT,   /* uint32_t, from min to max */
	BOLT_COUNTS,  /* struct bolt_counts of those, written as 1,2,4K or 1-8*2 or 0-100+25 */
	BOLT_REAL,    /* float, from min to max */
	BOLT_U64,     /* uint64_t, up to 2^63 - 1 so that JSON can hold it */
	BOLT_BYTES,   /* size_t, written as 512M or 24G */
	BOLT_CHOICE,  /* int: the index of the word among those in `value`, which "|" separates */
};

struct bolt_strings {
	const char *item[16];
	size_t count;
};

struct bolt_given {
	const char *name, *word;
};

struct bolt_counts {
	uint32_t item[32];
	size_t count;
};

/* A table ends with a zeroed entry. */
struct bolt_option {
	char letter; /* or 0 */
	const char *name, *value, *help;
	enum bolt_option_kind kind;
	void *target;
	double min, max;
};

/* Returns the index of the first operand, 0 once it has answered --help or --version, and -1 for a mistake. */
int bolt_options_parse(int argc, char **argv, const char *usage, const struct bolt_option *table, struct bolt_error *e);

int bolt_option_set(const struct bolt_option *o, const char *word, struct bolt_error *e);
/* Appends its value as it could be typed.  False if that is zero or empty, as for an option that was not given. */
bool bolt_option_spell(const struct bolt_option *o, struct bolt_text *out);

/* Sets options from a YAML mapping of their long names.  In options_file.c. */
int bolt_options_read(const char *path, const struct bolt_option *table, yaml_document_t **kept, struct bolt_error *e);
