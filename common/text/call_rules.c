/* Bolt's form of a tool call, as a grammar. */
#include "text/builder.h"
#include "text/reply.h"
#include "text/template.h"

static uint32_t put(struct bolt_builder *b, const char *text, uint32_t next)
{
	return bolt_build_text(b, bolt_str(text), next);
}

/* A rule for any text up to the first closing tag.  Node i has seen i of that tag's bytes. */
static uint32_t text_value(struct bolt_builder *b)
{
	static const char tag[] = "</parameter>";
	const uint32_t none = bolt_build_later(b), one = bolt_build_later(b);
	uint32_t next = BOLT_RETURN;

	for (size_t i = strlen(tag); i--;) {
		const uint8_t low = MIN(tag[i], '<'), high = MAX(tag[i], '<');
		uint32_t node = bolt_build_range(b, (uint8_t)tag[i], (uint8_t)tag[i], next);
		node = bolt_build_either(b, node, i ? bolt_build_range(b, '<', '<', one) : BOLT_DEAD_END);
		node = bolt_build_either(b, node, bolt_build_range(b, 0, low - 1, none));
		node = bolt_build_either(b, node, bolt_build_range(b, low + 1, high - 1, none));
		next = bolt_build_either(b, node, bolt_build_range(b, high + 1, 255, none));
		if (i < 2)
			bolt_build_join(b, i ? one : none, next);
	}
	return none;
}

/* Text stands bare.  Anything else is JSON, though the template spells a lone boolean as Python does. */
static uint32_t value(struct bolt_builder *b, const json_t *schema, uint32_t text_rule, uint32_t next)
{
	const uint32_t end = put(b, "\n</parameter>", next);
	uint32_t any = bolt_build_choice(b, json_object_get(schema, "enum"), end);

	if (json_is_string(json_object_get(schema, "const")))
		any = bolt_build_text(b, bolt_json_str(json_object_get(schema, "const")), end);
	if (any)
		return any;
	const uint32_t json = bolt_build_schema(b, schema, end); /* which refuses what it must, even for text */
	if (bolt_schema_takes(schema, "string"))
		return bolt_build_call(b, text_rule, next);
	if (bolt_schema_takes(schema, "boolean"))
		any = bolt_build_either(b, put(b, "True", end), put(b, "False", end));
	return bolt_build_either(b, any, json);
}

static uint32_t function(struct bolt_builder *b, const json_t *tool, uint32_t text_rule, uint32_t next)
{
	const json_t *parameters = json_object_get(tool, "parameters"),
	             *properties = json_object_get(parameters, "properties");
	json_t *keys = bolt_keys_backwards(properties), *key;
	size_t i;

	bolt_builder_enter(b, parameters, !json_is_true(json_object_get(tool, "strict")));
	next = put(b, "</function>\n", next);
	json_array_foreach(keys, i, key) {
		const char *name = json_string_value(key);
		const uint32_t rest = value(b, json_object_get(properties, name), text_rule, put(b, "\n", next));
		const uint32_t parameter = put(b, "<parameter=", put(b, name, put(b, ">\n", rest)));
		next = bolt_build_either(b, parameter, bolt_schema_requires(parameters, name) ? BOLT_DEAD_END : next);
	}
	json_decref(keys);
	return bolt_build_text(b, bolt_json_str(json_object_get(tool, "name")), put(b, ">\n", next));
}

uint32_t bolt_build_calls(struct bolt_builder *b, const struct bolt_grammar_request *request, uint32_t next)
{
	const uint32_t call = bolt_build_later(b), text_rule = text_value(b);
	const uint32_t more = bolt_build_either(b, next, request->one_call ? BOLT_DEAD_END : call);
	const uint32_t end = bolt_build_range(b, BOLT_SYMBOL_CALL_END, BOLT_SYMBOL_CALL_END,
	                                      bolt_build_either(b, next, put(b, "\n", more)));
	uint32_t any = BOLT_DEAD_END;

	for (size_t i = 0; i < json_array_size(request->tools); i++) {
		const json_t *tool = bolt_function_of(json_array_get(request->tools, i));
		if (!request->only || bolt_json_is(json_object_get(tool, "name"), request->only))
			any = bolt_build_either(b, any, function(b, tool, text_rule, end));
	}
	if (!any && b->status == 0)
		b->status =
		        bolt_fail(b->e, "there is no tool %.80s", request->only ? request->only : "that can be called");
	return bolt_build_join(b, call,
	                       bolt_build_range(b, BOLT_SYMBOL_CALL, BOLT_SYMBOL_CALL, put(b, "\n<function=", any)));
}
