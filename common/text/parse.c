/* Follows a grammar token by token. */
#include <stdlib.h>

#include "text/automaton.h"

enum { SPARE_BYTES = 8 << 20 }; /* of states that are only kept in case they come again */

struct bolt_parse {
	const struct bolt_trie *trie;
	struct bolt_automaton automaton;
	size_t needed_bytes;
	uint32_t trail[BOLT_MAX_TOKEN_BYTES +
	               1]; /* the present state, then those after each symbol of a token on trial */
};

static uint32_t try_symbol(struct bolt_parse *p, size_t depth, uint32_t symbol)
{
	if (bolt_automaton_bytes(&p->automaton) > 2 * p->needed_bytes + SPARE_BYTES) {
		bolt_automaton_keep(&p->automaton, p->trail, depth + 1);
		p->needed_bytes = bolt_automaton_bytes(&p->automaton);
	}
	return bolt_automaton_try(&p->automaton, p->trail[depth], symbol);
}

static inline uint32_t step(struct bolt_parse *p, size_t depth, uint32_t symbol)
{
	const uint32_t known = bolt_automaton_state(&p->automaton, p->trail[depth])->after[symbol];

	return p->trail[depth + 1] = known == BOLT_UNTRIED ? try_symbol(p, depth, symbol) : known;
}

static uint32_t state_after(struct bolt_parse *p, int32_t token)
{
	const struct bolt_str bytes = bolt_vocab_bytes(p->trie->vocab, token);
	const int symbol = bolt_symbol_of(p->trie->vocab, token);

	if (symbol >= 0)
		return symbol < BOLT_SYMBOL_COUNT ? step(p, 0, (uint32_t)symbol) : BOLT_NO_WAY;
	for (size_t i = 0; i < bytes.size; i++)
		step(p, i, (uint8_t)bytes.data[i]);
	return p->trail[bytes.size];
}

bool bolt_parse_allows(struct bolt_parse *p, int32_t token)
{
	return state_after(p, token) != BOLT_NO_WAY;
}

void bolt_parse_push(struct bolt_parse *p, int32_t token)
{
	p->trail[0] = state_after(p, token);
}

void bolt_parse_mask(struct bolt_parse *p, uint8_t *allowed)
{
	const struct bolt_twig *twigs = p->trie->twigs;

	for (size_t i = 0, count = p->trie->count; i < count;) {
		const struct bolt_twig twig = twigs[i++];
		if (step(p, twig.depth, twig.symbol) == BOLT_NO_WAY)
			i = twig.end;
		else
			allowed[twig.token / 8] |= (uint8_t)(twig.is_token << twig.token % 8);
	}
}

struct bolt_parse *bolt_parse_new(const struct bolt_grammar *g, const struct bolt_trie *trie, struct bolt_error *e)
{
	struct bolt_parse *p = bolt_alloc(1, sizeof *p, e);

	if (!p)
		return NULL;
	p->trie = trie;
	if (bolt_automaton_start(&p->automaton, g, p->trail, e) == 0)
		return p;
	bolt_parse_free(p);
	return NULL;
}

void bolt_parse_free(struct bolt_parse *p)
{
	if (p)
		bolt_automaton_free(&p->automaton);
	free(p);
}
