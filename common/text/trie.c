#include "text/trie.h"

#include <stdlib.h>

struct entry {
	struct bolt_str bytes; /* first, for bolt_str_compare() */
	uint32_t token, shared;
};

int bolt_symbol_of(const struct bolt_vocab *v, int32_t token)
{
	for (size_t i = 0; i < v->stops.count; i++)
		if (token == v->stops.data[i])
			return BOLT_SYMBOL_STOP;
	if (token == v->call || token == v->call_end)
		return token == v->call ? BOLT_SYMBOL_CALL : BOLT_SYMBOL_CALL_END;
	return bolt_vocab_bytes(v, token).size && v->tokens[token].kind == BOLT_ORDINARY ? -1 : BOLT_SYMBOL_COUNT;
}

/* Returns how many twigs they take.  Tokens with the same bytes each get a last twig of their own. */
static size_t sort(struct entry *entries, size_t count)
{
	size_t twigs = 0;

	qsort(entries, count, sizeof *entries, bolt_str_compare);
	for (struct entry *at = entries; at < entries + count; at++) {
		if (at > entries)
			at->shared = (uint32_t)MIN(bolt_str_common(at[-1].bytes, at->bytes), at->bytes.size - 1);
		twigs += at->bytes.size - at->shared;
	}
	return twigs;
}

static void add_twig(struct bolt_trie *t, uint32_t token, bool is_token, uint16_t symbol, size_t depth)
{
	t->twigs[t->count++] = (struct bolt_twig){ token, is_token, 0, symbol, (uint16_t)depth };
}

static void mark_ends(struct bolt_trie *t)
{
	for (size_t i = t->count; i--;) {
		uint32_t end = (uint32_t)i + 1;
		while (end < t->count && t->twigs[end].depth > t->twigs[i].depth)
			end = t->twigs[end].end;
		t->twigs[i].end = end;
	}
}

int bolt_trie_build(struct bolt_trie *t, const struct bolt_vocab *v, struct bolt_error *e)
{
	struct entry *entries = bolt_alloc(v->size, sizeof *entries, e);
	size_t count = 0;

	if (!entries)
		return -1;
	for (int32_t token = 0; token < (int32_t)v->size; token++)
		if (bolt_symbol_of(v, token) < 0)
			entries[count++] = (struct entry){ bolt_vocab_bytes(v, token), (uint32_t)token };
	*t = (struct bolt_trie){ v, bolt_alloc(sort(entries, count) + v->size - count, sizeof *t->twigs, e) };
	for (const struct entry *at = entries; t->twigs && at < entries + count; at++)
		for (size_t i = at->shared; i < at->bytes.size; i++)
			add_twig(t, at->token, i + 1 == at->bytes.size, (uint8_t)at->bytes.data[i], i);
	free(entries);
	if (!t->twigs)
		return -1;
	for (int32_t token = 0; token < (int32_t)v->size; token++) {
		const int symbol = bolt_symbol_of(v, token);
		if (symbol >= 0 && symbol < BOLT_SYMBOL_COUNT)
			add_twig(t, (uint32_t)token, true, (uint16_t)symbol, 0);
	}
	mark_ends(t);
	return 0;
}
