#include "format/json.h"

#include <string.h>

#include "format/file.h"

json_t *bolt_json_parse(struct bolt_str text, struct bolt_error *e)
{
	json_error_t problem;
	json_t *value = json_loadb(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);

	if (!value && problem.line > 1)
		bolt_error_set(e, "not valid JSON at line %d: %s", problem.line, problem.text);
	else if (!value)
		bolt_error_set(e, "not valid JSON at column %d: %s", problem.column, problem.text);
	return value;
}

static void null_infinities(struct bolt_text *t)
{
	bool quoted = false;

	for (size_t i = 0; i < t->size; i++) {
		if (t->data[i] == '\\')
			i++;
		else if (t->data[i] == '"')
			quoted = !quoted;
		else if (!quoted && t->data[i] == 'I' && strncmp(t->data + i, "Infinity", 8) == 0)
			memcpy(t->data + i, (char[]){ "null    " }, 8);
	}
}

json_t *bolt_json_load(const char *path, struct bolt_error *e)
{
	struct bolt_text text = { 0 };
	json_t *value = NULL;

	if (bolt_file_read(&text, path, e) == 0) {
		null_infinities(&text);
		if (!(value = bolt_json_parse(bolt_skip_bom(bolt_text_str(&text)), e)))
			bolt_error_locate(e, "%s", path);
	}
	bolt_text_free(&text);
	return value;
}

struct bolt_str bolt_json_str(const json_t *value)
{
	return json_is_string(value) ? (struct bolt_str){ json_string_value(value), json_string_length(value) }
	                             : bolt_str("");
}

bool bolt_json_is(const json_t *value, const char *string)
{
	return json_is_string(value) && bolt_str_is(bolt_json_str(value), string);
}

json_t *bolt_json_get(const json_t *object, const char *key)
{
	json_t *value = json_object_get(object, key);

	return json_is_null(value) ? NULL : value;
}
