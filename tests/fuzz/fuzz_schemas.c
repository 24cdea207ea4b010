/* A schema or a list of tools, and a random walk through its grammar.  The mask must agree with single tokens. */
#include "tests/fuzz/support.h"
#include "text/grammar.h"

static void walk(struct bolt_parse *p, uint64_t seed)
{
	const struct bolt_vocab *v = fuzz_vocab();
	uint8_t allowed[BOLT_MAX_VOCAB / 8];

	for (size_t step = 0; step < 24; step++) {
		uint32_t token = bolt_random(&seed) % v->size, tried = 0;
		memset(allowed, 0, howmany(v->size, 8));
		bolt_parse_mask(p, allowed);
		require(bolt_parse_allows(p, (int32_t)token) == (allowed[token / 8] >> token % 8 & 1));
		while (tried++ < v->size && !(allowed[token / 8] >> token % 8 & 1))
			token = (token + 1) % v->size;
		if (tried > v->size)
			return;
		require(bolt_parse_allows(p, (int32_t)token));
		bolt_parse_push(p, (int32_t)token);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct bolt_trie trie;
	struct bolt_grammar g = { 0 };
	struct bolt_error e;
	json_t *given = bolt_json_parse((struct bolt_str){ (const char *)data, size }, &e);
	const struct bolt_grammar_request request = { json_is_array(given) ? NULL : given,
		                                      json_is_array(given) ? given : NULL };

	require(trie.twigs || bolt_trie_build(&trie, fuzz_vocab(), &e) == 0);
	if (given && bolt_grammar_compile(&g, &request, &e) == 0) {
		struct bolt_parse *p = bolt_parse_new(&g, &trie, &e);
		require(p);
		walk(p, size);
		bolt_parse_free(p);
	}
	bolt_text_free(&g.nodes);
	json_decref(given);
	return 0;
}
