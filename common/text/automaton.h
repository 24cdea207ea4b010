/*
 * A grammar's states, made as they are reached.  A state is a set of paths through the grammar, and remembers where
 * each symbol leads.  Whatever is dropped at a limit, or for want of memory, was only one more way to go on, so a text
 * that gets through still fits.
 */
#pragma once

#include "text/grammar.h"

#define BOLT_NO_WAY 0 /* the state without paths */
#define BOLT_UNTRIED UINT32_MAX

struct bolt_state {
	uint32_t first_path, path_count;
	uint32_t after[BOLT_SYMBOL_COUNT]; /* a state, or BOLT_UNTRIED */
};

struct bolt_automaton {
	const struct bolt_node *nodes;
	struct bolt_text states, paths, frames;
	json_t *state_numbers, *frame_numbers; /* keyed by their bytes, so that none is made twice */
	size_t visits;
};

/* Gives the first state.  Whether it succeeds or not, `a` is to be freed. */
int bolt_automaton_start(struct bolt_automaton *a, const struct bolt_grammar *g, uint32_t *state, struct bolt_error *e);
void bolt_automaton_free(struct bolt_automaton *a);

/* For a symbol that is still untried. */
uint32_t bolt_automaton_try(struct bolt_automaton *a, uint32_t state, uint32_t symbol);

/* Roughly. */
size_t bolt_automaton_bytes(const struct bolt_automaton *a);
/* Forgets all states but these, which it renumbers. */
void bolt_automaton_keep(struct bolt_automaton *a, uint32_t *states, size_t count);

static inline struct bolt_state *bolt_automaton_state(const struct bolt_automaton *a, uint32_t number)
{
	return (struct bolt_state *)a->states.data + number;
}
