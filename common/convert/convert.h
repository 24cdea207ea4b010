/* What bolt-convert does with a file. */
#pragma once

#include <stdatomic.h>

#include "convert/source.h"

/* Sets the items' types.  `recipe` is a type, "nvidia", or a YAML file that maps patterns to those. */
int bolt_recipe_apply(const char *recipe, struct bolt_source *s, struct bolt_error *e);

struct bolt_conversion {
	const struct bolt_store *model; /* that a drafter is for */
	uint32_t threads;
	const atomic_bool *stop;
	FILE *report; /* gets a line for each tensor that loses something */
};

/* After a failure, or once `stop` is set, nothing is left of the new file. */
int bolt_convert(const struct bolt_source *s, const char *path, const struct bolt_conversion *c, struct bolt_error *e);

/* Its keys, its tensors and their bytes by type. */
int bolt_print_info(FILE *to, const struct bolt_store *store, bool json, struct bolt_error *e);

/* Prints one line if all is well. */
int bolt_verify(FILE *to, const struct bolt_store *store, struct bolt_error *e);
