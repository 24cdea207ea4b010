/* Builds a grammar from its end to its start: each function takes the node that follows, and returns its own first. */
#pragma once

#include "text/grammar.h"

enum { BOLT_DEAD_END, BOLT_RETURN }; /* the first two nodes */

struct bolt_builder {
	struct bolt_grammar *grammar;
	struct bolt_error *e;
	int status;
	size_t depth;

	/* Of the schema in hand. */
	const json_t *root;
	json_t *references; /* the rule of each $ref */
	bool lenient;

	uint32_t blanks, character, number, integer, value; /* rules to call */
};

/* In json_rules.c. */
void bolt_builder_start(struct bolt_builder *b);
uint32_t bolt_build_range(struct bolt_builder *b, uint16_t low, uint16_t high, uint32_t next);
uint32_t bolt_build_either(struct bolt_builder *b, uint32_t one, uint32_t other);
uint32_t bolt_build_call(struct bolt_builder *b, uint32_t rule, uint32_t next);
uint32_t bolt_build_text(struct bolt_builder *b, struct bolt_str text, uint32_t next);
/* Any one of the strings in an array. */
uint32_t bolt_build_choice(struct bolt_builder *b, const json_t *texts, uint32_t next);
/* The text, and then perhaps blanks. */
uint32_t bolt_build_mark(struct bolt_builder *b, const char *text, uint32_t next);
/* A node that leads nowhere until bolt_build_join() says where: for loops. */
uint32_t bolt_build_later(struct bolt_builder *b);
uint32_t bolt_build_join(struct bolt_builder *b, uint32_t later, uint32_t to);

#define BOLT_ANY_COUNT SIZE_MAX
/* With `commas`, each but the last is followed by one; and each, by blanks. */
uint32_t bolt_build_repeat(struct bolt_builder *b, uint32_t rule, size_t least, size_t most, bool commas,
                           uint32_t next);
uint32_t bolt_build_string(struct bolt_builder *b, size_t least, size_t most, uint32_t next);
uint32_t bolt_build_array(struct bolt_builder *b, uint32_t item_rule, size_t least, size_t most, uint32_t next);
/* An object with any keys. */
uint32_t bolt_build_map(struct bolt_builder *b, uint32_t value_rule, uint32_t next);

/* In schema.c.  A schema of NULL takes any value. */
uint32_t bolt_build_schema(struct bolt_builder *b, const json_t *schema, uint32_t next);
void bolt_builder_enter(struct bolt_builder *b, const json_t *root, bool lenient);
bool bolt_schema_requires(const json_t *schema, const char *name);
/* The names of an object's members, last first, for json_decref(). */
json_t *bolt_keys_backwards(const json_t *object);

/* In call_rules.c. */
uint32_t bolt_build_calls(struct bolt_builder *b, const struct bolt_grammar_request *request, uint32_t next);
