/*
 * What a reply may say: JSON that fits a schema, calls of tools, or either.  A grammar is a graph of nodes over bytes
 * and three symbols that stand for tokens; a parse follows every path through it at once.
 */
#pragma once

#include "text/trie.h"

struct bolt_node {
	enum { BOLT_NODE_DEAD, BOLT_NODE_RANGE, BOLT_NODE_EITHER, BOLT_NODE_CALL, BOLT_NODE_RETURN } kind;
	uint16_t low, high;   /* of a range, both included */
	uint32_t next, other; /* a call enters `other`, and returns to `next` */
};

struct bolt_grammar {
	struct bolt_text nodes;
	uint32_t start;
};

struct bolt_grammar_request {
	const json_t *schema; /* of a JSON answer; or NULL */
	const json_t *tools;  /* of which the reply may, or without a schema must, call some; or NULL */
	const char *only;     /* the one that it may call; or NULL */
	bool one_call;
};

/* Refuses a keyword that it would not enforce, except in the parameters of a tool that is not "strict".  In schema.c.
 */
int bolt_grammar_compile(struct bolt_grammar *g, const struct bolt_grammar_request *request, struct bolt_error *e);

struct bolt_parse;

struct bolt_parse *bolt_parse_new(const struct bolt_grammar *g, const struct bolt_trie *trie, struct bolt_error *e);
void bolt_parse_free(struct bolt_parse *p);

bool bolt_parse_allows(struct bolt_parse *p, int32_t token);
/* Sets the bit of each token that it allows. */
void bolt_parse_mask(struct bolt_parse *p, uint8_t *allowed);
void bolt_parse_push(struct bolt_parse *p, int32_t token);
