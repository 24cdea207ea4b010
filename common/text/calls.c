/* Reads a tool call, and gives its arguments the types of the tool's schema. */
#include <ctype.h>

#include "text/reply.h"
#include "text/template.h"
#include "text/utf8.h"

/* Steps over blanks and then `tag`, if that is what comes next. */
static bool take_tag(struct bolt_str *s, const char *tag)
{
	struct bolt_str rest = *s;

	while (rest.size && isspace((unsigned char)*rest.data))
		rest = bolt_str_from(rest, rest.data + 1);
	if (!bolt_str_skip(&rest, tag))
		return false;
	*s = rest;
	return true;
}

/* The NAME of <TAG=NAME>, as a new string; NULL if that is not what comes next. */
static json_t *take_name(struct bolt_str *s, const char *tag)
{
	const char *end = take_tag(s, tag) ? bolt_str_find(*s, ">") : NULL;

	if (!end)
		return NULL;
	struct bolt_str name = bolt_str_to(*s, end);
	*s = bolt_str_from(*s, end + 1);
	return json_stringn(name.data, name.size);
}

static bool take_end(struct bolt_str s)
{
	return take_tag(&s, "</function>") && (take_tag(&s, ""), s.size == 0);
}

/* A value has no escapes, so it ends at the first closing tag that the rest of a call can follow. */
static bool take_value(struct bolt_str *s, struct bolt_str *value)
{
	struct bolt_str rest = *s;

	for (const char *end; (end = bolt_str_find(rest, "</parameter>"));) {
		rest = bolt_str_from(rest, end + strlen("</parameter>"));
		if (!take_tag(&(struct bolt_str){ rest.data, rest.size }, "<parameter=") && !take_end(rest))
			continue;
		*value = bolt_str_to(*s, end);
		bolt_str_skip(value, "\n");
		value->size -= value->size && value->data[value->size - 1] == '\n';
		*s = rest;
		return true;
	}
	return false;
}

const json_t *bolt_tool_named(const json_t *tools, const json_t *name)
{
	json_t *tool;
	size_t i;

	json_array_foreach(tools, i, tool) {
		const json_t *function = bolt_function_of(tool);
		if (json_equal(json_object_get(function, "name"), name))
			return function;
	}
	return NULL;
}

bool bolt_schema_takes(const json_t *schema, const char *type)
{
	const json_t *own = json_object_get(schema, "type");
	const json_t *const lists[] = { own, json_object_get(schema, "anyOf"), json_object_get(schema, "oneOf") };

	for (size_t l = 0; l < LEN(lists); l++)
		for (size_t i = 0; i < json_array_size(lists[l]); i++)
			if (bolt_json_is(json_array_get(lists[l], i), type) ||
			    bolt_schema_takes(json_array_get(lists[l], i), type))
				return true;
	return bolt_json_is(own, type);
}

static bool is_listed(struct bolt_str text, const json_t *schema)
{
	const json_t *choices = json_object_get(schema, "enum");
	json_t *string = json_stringn(text.data, text.size);
	bool listed = json_equal(string, json_object_get(schema, "const"));

	for (size_t i = 0; i < json_array_size(choices); i++)
		listed |= json_equal(string, json_array_get(choices, i));
	json_decref(string);
	return listed;
}

/* A value stays text unless its schema rules that out, or allows null and it is Python's. */
static json_t *typed_value(struct bolt_str text, const json_t *schema)
{
	struct bolt_str word = bolt_trim(text);
	bool is_text = !schema || bolt_schema_takes(schema, "string") || is_listed(text, schema);
	json_t *value = NULL;

	if (bolt_str_is(word, "None") && (!is_text || bolt_schema_takes(schema, "null")))
		return json_null();
	if (!is_text && (bolt_str_is(word, "True") || bolt_str_is(word, "False")))
		return json_boolean(bolt_str_is(word, "True"));
	if (!is_text)
		value = bolt_json_parse(text, &(struct bolt_error){ 0 });
	return value ? value : json_stringn(text.data, text.size);
}

json_t *bolt_call_parse(struct bolt_str s, const json_t *tools)
{
	json_t *name = take_name(&s, "<function="), *arguments = json_object();
	const json_t *properties =
	        json_object_get(json_object_get(bolt_tool_named(tools, name), "parameters"), "properties");
	bool sound = name;

	while (sound && !take_end(s)) {
		json_t *key = take_name(&s, "<parameter=");
		const char *word = json_string_value(key);
		struct bolt_str value;
		sound = key && take_value(&s, &value) &&
		        json_object_set_new(arguments, word, typed_value(value, json_object_get(properties, word))) ==
		                0;
		json_decref(key);
	}
	json_t *call = sound ? json_pack("{sO sO}", "name", name, "arguments", arguments) : NULL;
	json_decref(name);
	json_decref(arguments);
	return call;
}
