/* The tokens that a grammar can take, as a tree of their symbols, so that one refusal rules out a whole branch. */
#pragma once

#include "text/vocab.h"

/* Any other symbol is a byte. */
enum { BOLT_SYMBOL_CALL = 256, BOLT_SYMBOL_CALL_END, BOLT_SYMBOL_STOP, BOLT_SYMBOL_COUNT };

/* Twigs are stored in the order of a walk: each is followed by all that grow from it. */
struct bolt_twig {
	uint32_t token : 31, is_token : 1;
	uint32_t end; /* the index after those */
	uint16_t symbol, depth;
};

struct bolt_trie {
	const struct bolt_vocab *vocab;
	struct bolt_twig *twigs; /* NULL until it is built */
	size_t count;
};

int bolt_trie_build(struct bolt_trie *t, const struct bolt_vocab *v, struct bolt_error *e);

/* The symbol of a token that is not its bytes; -1 for one that is, and BOLT_SYMBOL_COUNT for one that never fits. */
int bolt_symbol_of(const struct bolt_vocab *v, int32_t token);
