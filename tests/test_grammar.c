/* Grammars on a stand-in's vocabulary.  Whether they mean what their schemas do is for test_schemas.py. */
#include <stdlib.h>

#include "format/json.h"
#include "model/standin.h"
#include "tests/support.h"
#include "text/grammar.h"

enum { VOCAB = 4096 };

static struct bolt_vocab *vocab;
static struct bolt_trie trie;
static struct bolt_grammar grammar;

static void open_vocab(void)
{
	static atomic_bool never;
	struct bolt_standin standin = { .layers = 3, .vocab = VOCAB };
	const char *model = test_path("tiny.gguf");
	struct bolt_error e;

	assert_ok(bolt_standin_preset(&standin, "tiny", &e) == 0 &&
	                  bolt_standin_write(&standin, model, &never, &e) == 0 &&
	                  (vocab = bolt_vocab_open(model, &e)) && bolt_trie_build(&trie, vocab, &e) == 0,
	          e);
}

static struct bolt_parse *start(void)
{
	struct bolt_error e;

	if (!vocab)
		open_vocab();
	struct bolt_parse *p = bolt_parse_new(&grammar, &trie, &e);
	assert_ok(p, e);
	return p;
}

/* A schema, or a list of tools, which it frees. */
static void compile(json_t *given)
{
	const bool tools = json_is_array(given);
	struct bolt_error e;

	assert_non_null(given);
	bolt_text_free(&grammar.nodes);
	assert_ok(bolt_grammar_compile(&grammar,
	                               &(struct bolt_grammar_request){ tools ? NULL : given, tools ? given : NULL },
	                               &e) == 0,
	          e);
	json_decref(given);
}

static bool takes(struct bolt_parse *p, const char *text)
{
	for (; *text && bolt_parse_allows(p, vocab->of_byte[(uint8_t)*text]); text++)
		bolt_parse_push(p, vocab->of_byte[(uint8_t)*text]);
	return !*text;
}

static json_t *tool_with(json_t *parameter)
{
	return json_pack("[{ss s{s{so}}}]", "name", "f", "parameters", "properties", "a", parameter);
}

/* The mask comes from another parse than the single answers do, so that they forget states at different times. */
static void walk(void)
{
	struct bolt_parse *masked = start(), *asked = start();

	for (size_t step = 0; step < 60; step++) {
		uint8_t mask[VOCAB / 8] = { 0 };
		int32_t allowed[VOCAB];
		size_t count = 0;
		bolt_parse_mask(masked, mask);
		for (int32_t token = 0; token < VOCAB; token++) {
			const bool allows = bolt_parse_allows(asked, token);
			assert_that(allows == (mask[token / 8] >> token % 8 & 1), "step %zu, token %d", step, token);
			allowed[count] = token;
			count += allows;
		}
		assert_that(count > 0, "stuck at step %zu", step);
		const int32_t token = allowed[random_below(count)];
		bolt_parse_push(masked, token);
		bolt_parse_push(asked, token);
	}
	bolt_parse_free(masked);
	bolt_parse_free(asked);
}

static void test_a_mask_agrees_with_single_tokens(void **state)
{
	json_t *lengths = json_array();

	(void)state;
	for (int least = 500; least < 520; least++)
		json_array_append_new(lengths, json_pack("{si}", "minLength", least));
	json_t *const given[] = {
		json_object(),
		json_pack("{si s{ss}}", "minItems", 50, "items", "type", "number"),
		json_pack("{si s{si}}", "minItems", 50, "items", "maxLength", 2),
		json_pack("{so}", "anyOf", lengths),
		tool_with(json_pack("{ss}", "type", "string")),
	};
	for (size_t i = 0; i < LEN(given); i++) {
		compile(given[i]);
		walk();
	}
}

/* Each character is a new state, so these are many more than a parse keeps. */
static void test_forgetting_states_keeps_the_place(void **state)
{
	(void)state;
	compile(json_pack("{s{s{si si}}}", "items", "items", "minLength", 10000, "maxLength", 10000));
	struct bolt_parse *p = start();
	assert_true(takes(p, "[[\""));
	for (size_t i = 0; i < 10000; i++)
		assert_true(!takes(p, "\"") && takes(p, i % 2 ? "\xe4\xb8\x96" : "\\u00e9"));
	assert_true(!takes(p, "a") && takes(p, "\"]") && !bolt_parse_allows(p, vocab->stops.data[0]));
	assert_true(takes(p, "]") && !takes(p, "]") && bolt_parse_allows(p, vocab->stops.data[0]));
	bolt_parse_free(p);
}

static void test_a_long_enum_takes_its_values_and_no_others(void **state)
{
	enum { COUNT = 3000 };
	bool *listed = test_memory(COUNT, sizeof *listed);
	json_t *values = json_array();
	char text[80];

	(void)state;
	for (size_t i = 0; i < COUNT; i++) {
		const uint32_t value = random_below(COUNT);
		listed[value] = true;
		json_array_append_new(values, json_sprintf("%u", value));
	}
	for (int tool = 0; tool < 2; tool++) {
		json_t *schema = json_pack("{sO}", "enum", values);
		compile(tool ? tool_with(schema) : schema);
		for (uint32_t value = 0; value < COUNT; value++) {
			struct bolt_parse *p = start();
			if (tool)
				bolt_parse_push(p, vocab->call);
			snprintf(text, sizeof text, tool ? "\n<function=f>\n<parameter=a>\n%u\n" : "\"%u\"", value);
			assert_that(takes(p, text) == listed[value], "%s", text);
			bolt_parse_free(p);
		}
	}
	json_decref(values);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		seeded_test(test_a_mask_agrees_with_single_tokens),
		seeded_test(test_forgetting_states_keeps_the_place),
		seeded_test(test_a_long_enum_takes_its_values_and_no_others),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
