/* From JSON Schema to a grammar.  Every text that the grammar takes is valid; it need not take every valid one. */
#include "text/builder.h"
#include "text/python.h"
#include "text/reply.h"

enum { MOST_COUNTED = 10000, DEEPEST = 200, MOST_CHOICES = 200 };

static uint32_t refuse(struct bolt_builder *b, const char *what, const char *name)
{
	if (b->status == 0)
		b->status = bolt_fail(b->e, "not supported in a schema: %s%.80s", what, name);
	return BOLT_DEAD_END;
}

/* Any keyword but these either is enforced, or only describes. */
static void check_keywords(struct bolt_builder *b, const json_t *schema)
{
	static const char *const unenforced[] = {
		"pattern",
		"minimum",
		"maximum",
		"exclusiveMinimum",
		"exclusiveMaximum",
		"multipleOf",
		"prefixItems",
		"contains",
		"uniqueItems",
		"minProperties",
		"maxProperties",
		"patternProperties",
		"propertyNames",
		"dependentRequired",
		"dependentSchemas",
		"dependencies",
		"not",
		"if",
		"unevaluatedItems",
		"unevaluatedProperties",
		"$dynamicRef",
	};
	/* The first six stand alone, except that "type" may pick among the values of the last two of them. */
	static const char *const enforced[] = { "$ref",      "allOf",      "anyOf",
		                                "oneOf",     "enum",       "const",
		                                "type",      "required",   "items",
		                                "minItems",  "maxItems",   "minLength",
		                                "maxLength", "properties", "additionalProperties" };
	size_t given = 0, first = LEN(enforced);

	for (size_t i = 0; i < LEN(unenforced) && !b->lenient; i++)
		if (bolt_json_get(schema, unenforced[i]) &&
		    !(json_is_false(bolt_json_get(schema, unenforced[i])) && strcmp(unenforced[i], "uniqueItems") == 0))
			refuse(b, "the keyword ", unenforced[i]);
	for (size_t i = LEN(enforced); i--;) {
		given += json_object_get(schema, enforced[i]) != NULL;
		first = json_object_get(schema, enforced[i]) ? i : first;
	}
	if (first < 6 && given > 1u + (first >= 4 && json_object_get(schema, "type")) && !b->lenient)
		refuse(b, "other constraints beside ", enforced[first]);
}

static const char *type_of(const json_t *value)
{
	static const char *const names[] = { [JSON_OBJECT] = "object", [JSON_ARRAY] = "array",
		                             [JSON_STRING] = "string", [JSON_INTEGER] = "integer",
		                             [JSON_REAL] = "number",   [JSON_TRUE] = "boolean",
		                             [JSON_FALSE] = "boolean", [JSON_NULL] = "null" };

	return names[json_typeof(value)];
}

static bool has_type_of(const json_t *schema, const json_t *value)
{
	return !bolt_json_get(schema, "type") || bolt_schema_takes(schema, type_of(value)) ||
	       (json_is_number(value) && bolt_schema_takes(schema, "number"));
}

static size_t count_of(struct bolt_builder *b, const json_t *schema, const char *key, size_t otherwise)
{
	const json_t *count = bolt_json_get(schema, key);

	if (count && (!json_is_integer(count) || json_integer_value(count) < 0))
		return refuse(b, "this value of ", key);
	if (count && json_integer_value(count) > MOST_COUNTED && !b->lenient)
		return refuse(b, "more than 10000 as ", key);
	return count && json_integer_value(count) <= MOST_COUNTED ? (size_t)json_integer_value(count) : otherwise;
}

static json_t *spelling_of(const json_t *value)
{
	struct bolt_text text = { 0 };

	bolt_python_json(&text, value);
	json_t *spelling = text.failed ? NULL : json_stringn_nocheck(text.data, text.size);
	bolt_text_free(&text);
	return spelling;
}

static uint32_t literal(struct bolt_builder *b, const json_t *value, uint32_t next)
{
	json_t *spelling = spelling_of(value);

	next = spelling ? bolt_build_text(b, bolt_json_str(spelling), next) : BOLT_DEAD_END;
	json_decref(spelling);
	return next;
}

static uint32_t enumeration(struct bolt_builder *b, const json_t *schema, uint32_t next)
{
	json_t *spellings = json_array(), *value;
	size_t i;

	json_array_foreach(json_object_get(schema, "enum"), i, value)
		if (b->lenient || has_type_of(schema, value))
			json_array_append_new(spellings, spelling_of(value));
	next = bolt_build_choice(b, spellings, next);
	json_decref(spellings);
	return next;
}

bool bolt_schema_requires(const json_t *schema, const char *name)
{
	const json_t *required = json_object_get(schema, "required");

	for (size_t i = 0; i < json_array_size(required); i++)
		if (bolt_json_is(json_array_get(required, i), name))
			return true;
	return false;
}

json_t *bolt_keys_backwards(const json_t *object)
{
	json_t *keys = json_array(), *value;
	const char *key;

	json_object_foreach((json_t *)object, key, value)
		json_array_insert_new(keys, 0, json_string(key));
	return keys;
}

/* Members come in the order of "properties", and no others do. */
static uint32_t object(struct bolt_builder *b, const json_t *schema, uint32_t next)
{
	const json_t *properties = json_object_get(schema, "properties"),
	             *required = json_object_get(schema, "required");
	uint32_t first = bolt_build_range(b, '}', '}', next), later = first;

	for (size_t i = 0; i < json_array_size(required) && !b->lenient; i++)
		if (!json_object_get(properties, bolt_json_str(json_array_get(required, i)).data))
			return refuse(b, "a required member that is not among the properties: ",
			              bolt_json_str(json_array_get(required, i)).data);
	if (json_object_size(properties) > MOST_CHOICES)
		return refuse(b, "more than 200 properties in an object", "");
	if (json_object_size(properties) == 0)
		return bolt_build_map(
		        b, bolt_build_schema(b, json_object_get(schema, "additionalProperties"), BOLT_RETURN), next);

	json_t *keys = bolt_keys_backwards(properties), *key;
	size_t i;
	json_array_foreach(keys, i, key) {
		const bool optional = !bolt_schema_requires(schema, json_string_value(key));
		const uint32_t value = bolt_build_schema(b, json_object_get(properties, json_string_value(key)),
		                                         bolt_build_mark(b, "", later));
		const uint32_t member = literal(b, key, bolt_build_mark(b, ":", value));
		first = bolt_build_either(b, member, optional ? first : BOLT_DEAD_END);
		later = bolt_build_either(b, bolt_build_mark(b, ",", member), optional ? later : BOLT_DEAD_END);
	}
	json_decref(keys);
	return bolt_build_mark(b, "{", first);
}

static uint32_t of_type(struct bolt_builder *b, const json_t *schema, const char *type, uint32_t next)
{
	if (strcmp(type, "object") == 0)
		return object(b, schema, next);
	if (strcmp(type, "array") == 0)
		return bolt_build_array(b, bolt_build_schema(b, json_object_get(schema, "items"), BOLT_RETURN),
		                        count_of(b, schema, "minItems", 0),
		                        count_of(b, schema, "maxItems", BOLT_ANY_COUNT), next);
	if (strcmp(type, "string") == 0)
		return bolt_build_string(b, count_of(b, schema, "minLength", 0),
		                         count_of(b, schema, "maxLength", BOLT_ANY_COUNT), next);
	if (strcmp(type, "integer") == 0 || strcmp(type, "number") == 0)
		return bolt_build_call(b, *type == 'i' ? b->integer : b->number, next);
	if (strcmp(type, "boolean") == 0)
		return bolt_build_either(b, literal(b, json_true(), next), literal(b, json_false(), next));
	if (strcmp(type, "null") == 0)
		return literal(b, json_null(), next);
	return b->lenient ? bolt_build_call(b, b->value, next) : refuse(b, "the type ", type);
}

/* Only "#", and paths of plain names from there. */
static const json_t *target_of(const struct bolt_builder *b, const char *path)
{
	const json_t *target = *path == '#' ? b->root : NULL;

	for (const char *at = path + 1; target && *at;) {
		const size_t size = strcspn(at + 1, "/");
		target = *at == '/' ? json_object_getn(target, at + 1, size) : NULL;
		at += 1 + size;
	}
	return target;
}

static uint32_t reference(struct bolt_builder *b, const char *path)
{
	const json_t *known = json_object_get(b->references, path), *target = target_of(b, path);

	if (known)
		return (uint32_t)json_integer_value(known);
	if (!target)
		return b->lenient ? b->value : refuse(b, "the $ref ", path);
	const uint32_t rule = bolt_build_later(b);
	json_object_set_new(b->references, path, json_integer(rule));
	return bolt_build_join(b, rule, bolt_build_schema(b, target, BOLT_RETURN));
}

/* The one string that it takes; or NULL. */
static const json_t *tag_of(const json_t *schema)
{
	const json_t *values = json_object_get(schema, "enum"), *only = json_array_size(values) == 1
	                                                                        ? json_array_get(values, 0)
	                                                                        : json_object_get(schema, "const");

	return json_is_string(only) ? only : NULL;
}

static bool tags_differ(const json_t *one, const json_t *other)
{
	return tag_of(one) && tag_of(other) && !json_equal(tag_of(one), tag_of(other));
}

/* Whether it is plain that no value fits both: by their types, by their tags, or by a member's. */
static bool are_apart(const struct bolt_builder *b, const json_t *one, const json_t *other)
{
	const json_t *both[] = { one, other }, *properties[2];
	const char *types[2];

	for (size_t i = 0; i < 2; i++) {
		const char *path = json_string_value(json_object_get(both[i], "$ref"));
		both[i] = path ? target_of(b, path) : both[i];
		types[i] = json_string_value(json_object_get(both[i], "type"));
		types[i] = types[i] && strcmp(types[i], "integer") == 0 ? "number" : types[i];
		properties[i] = json_object_get(both[i], "properties");
	}
	if (tags_differ(both[0], both[1]) || (types[0] && types[1] && strcmp(types[0], types[1]) != 0))
		return true;
	const json_t *required = json_object_get(both[0], "required");
	for (size_t i = 0; i < MIN(json_array_size(required), MOST_CHOICES); i++) {
		const char *name = bolt_json_str(json_array_get(required, i)).data;
		if (tags_differ(json_object_get(properties[0], name), json_object_get(properties[1], name)))
			return types[0] && strcmp(types[0], "object") == 0;
	}
	return false;
}

static uint32_t any_of(struct bolt_builder *b, const json_t *schema, const json_t *list, uint32_t next)
{
	const bool types = list == json_object_get(schema, "type");
	uint32_t any = BOLT_DEAD_END;
	json_t *each;
	size_t i;

	if (json_array_size(list) > MOST_CHOICES)
		return b->lenient ? bolt_build_call(b, b->value, next) : refuse(b, "more than 200 alternatives", "");
	json_array_foreach(list, i, each) {
		for (size_t j = 0; list == json_object_get(schema, "oneOf") && !b->lenient && j < json_array_size(list);
		     j++)
			if (i != j && !are_apart(b, each, json_array_get(list, j)))
				return refuse(b, "oneOf with alternatives that may overlap; use anyOf", "");
		any = bolt_build_either(b, any,
		                        types ? of_type(b, schema, bolt_json_str(each).data, next)
		                              : bolt_build_schema(b, each, next));
	}
	return any;
}

static uint32_t build(struct bolt_builder *b, const json_t *schema, uint32_t next)
{
	static const char *const lists[] = { "anyOf", "oneOf", "allOf", "type" };
	static const char *const implied[][2] = {
		{ "properties", "object" }, { "required", "object" },  { "additionalProperties", "object" },
		{ "items", "array" },       { "minItems", "array" },   { "maxItems", "array" },
		{ "minLength", "string" },  { "maxLength", "string" },
	};

	check_keywords(b, schema);
	if (json_is_string(json_object_get(schema, "$ref")))
		return bolt_build_call(b, reference(b, json_string_value(json_object_get(schema, "$ref"))), next);
	if (json_object_get(schema, "const"))
		return literal(b, json_object_get(schema, "const"),
		               has_type_of(schema, json_object_get(schema, "const")) ? next : BOLT_DEAD_END);
	if (json_array_size(json_object_get(schema, "allOf")) > 1)
		return b->lenient ? bolt_build_call(b, b->value, next) : refuse(b, "allOf with several members", "");
	if (json_is_array(json_object_get(schema, "enum")))
		return enumeration(b, schema, next);
	for (size_t i = 0; i < LEN(lists); i++)
		if (json_is_array(json_object_get(schema, lists[i])))
			return any_of(b, schema, json_object_get(schema, lists[i]), next);
	if (bolt_json_get(schema, "type"))
		return of_type(b, schema, bolt_json_str(json_object_get(schema, "type")).data, next);
	for (size_t i = 0; i < LEN(implied); i++)
		if (json_object_get(schema, implied[i][0]))
			return of_type(b, schema, implied[i][1], next);
	return bolt_build_call(b, b->value, next);
}

uint32_t bolt_build_schema(struct bolt_builder *b, const json_t *schema, uint32_t next)
{
	if (b->status < 0 || json_is_false(schema))
		return BOLT_DEAD_END;
	if (schema && !json_is_object(schema) && !json_is_true(schema) && !b->lenient)
		return refuse(b, "a schema that is not an object", "");
	if (b->depth == DEEPEST)
		return refuse(b, "so deep a nesting", "");
	b->depth++;
	next = build(b, schema, next);
	b->depth--;
	return next;
}

void bolt_builder_enter(struct bolt_builder *b, const json_t *root, bool lenient)
{
	json_decref(b->references);
	b->references = json_object();
	b->root = root;
	b->lenient = lenient;
}

int bolt_grammar_compile(struct bolt_grammar *g, const struct bolt_grammar_request *request, struct bolt_error *e)
{
	struct bolt_builder b = { g, e };

	*g = (struct bolt_grammar){ 0 };
	bolt_builder_start(&b);
	const uint32_t end = bolt_build_later(&b);
	bolt_build_join(&b, end, bolt_build_range(&b, BOLT_SYMBOL_STOP, BOLT_SYMBOL_STOP, end));
	bolt_builder_enter(&b, request->schema, false);
	const uint32_t answer = request->schema ? bolt_build_schema(&b, request->schema, end) : BOLT_DEAD_END;
	g->start = bolt_build_either(&b, answer, request->tools ? bolt_build_calls(&b, request, end) : BOLT_DEAD_END);
	json_decref(b.references);

	struct bolt_parse *trial = b.status == 0 ? bolt_parse_new(g, NULL, e) : NULL;
	b.status = trial ? 0 : -1;
	bolt_parse_free(trial);
	g->start = bolt_build_mark(&b, "", g->start);
	return b.status;
}
