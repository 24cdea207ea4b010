#include "text/python.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/utf8.h"

/* The fewest digits that read back exactly, with an exponent only below 1e-4 and from 1e16. */
static void put_float(struct bolt_text *out, double value)
{
	char digits[32];
	int decimals = 0;

	while (snprintf(digits, sizeof digits, "%.*e", decimals, value) > 0 && strtod(digits, NULL) != value)
		decimals++;
	int exponent = (int)strtol(strchr(digits, 'e') + 1, NULL, 10);
	if (exponent < -4 || exponent >= 16)
		bolt_text_put(out, digits);
	else
		bolt_text_printf(out, "%.*f", MAX(decimals - exponent, 1), value);
}

/* The characters that repr() escapes, other than unassigned ones and the format characters of rarer scripts. */
static bool is_invisible(int32_t c)
{
	return c < ' ' || (c >= 0x7f && c <= 0xa0) || c == 0xad || (c != ' ' && bolt_is_space(c)) ||
	       (c >= 0x200b && c <= 0x200f) || (c >= 0x202a && c <= 0x202e) || (c >= 0x2060 && c <= 0x206f) ||
	       (c >= 0xe000 && c <= 0xf8ff) || c == 0xfeff;
}

static void put_quoted(struct bolt_text *out, struct bolt_str s, bool json)
{
	const char *named = json ? "\n\r\t\b\f" : "\n\r\t";
	char quote = json || (bolt_str_find(s, "'") && !bolt_str_find(s, "\"")) ? '"' : '\'';

	bolt_text_add(out, &quote, 1);
	for (size_t size; s.size; s = bolt_str_from(s, s.data + size)) {
		int32_t c;
		size = bolt_utf8_next(s, &c);
		const char *name = c > 0 && c < ' ' ? strchr(named, c) : NULL;
		if (c == quote || c == '\\' || name)
			bolt_text_printf(out, "\\%c", name ? "nrtbf"[name - named] : c);
		else if (c < 0 || (json ? c >= ' ' : !is_invisible(c)))
			bolt_text_add(out, s.data, size);
		else
			bolt_text_printf(out, json || c > 0xff ? "\\u%04x" : "\\x%02x", c);
	}
	bolt_text_add(out, &quote, 1);
}

/* json.dumps() or repr().  The parser has limited the depth. */
static void put_value(struct bolt_text *out, const json_t *value, bool json)
{
	size_t count = 0;
	const char *key;
	json_t *item;

	switch (json_typeof(value)) {
	case JSON_OBJECT:
		bolt_text_put(out, "{");
		json_object_foreach((json_t *)value, key, item) {
			bolt_text_put(out, count++ ? ", " : "");
			put_quoted(out, bolt_str(key), json);
			bolt_text_put(out, ": ");
			put_value(out, item, json);
		}
		bolt_text_put(out, "}");
		break;
	case JSON_ARRAY:
		bolt_text_put(out, "[");
		json_array_foreach(value, count, item) {
			bolt_text_put(out, count ? ", " : "");
			put_value(out, item, json);
		}
		bolt_text_put(out, "]");
		break;
	case JSON_STRING:
		put_quoted(out, bolt_json_str(value), json);
		break;
	case JSON_INTEGER:
		bolt_text_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
		break;
	case JSON_REAL:
		put_float(out, json_real_value(value));
		break;
	case JSON_TRUE:
		bolt_text_put(out, json ? "true" : "True");
		break;
	case JSON_FALSE:
		bolt_text_put(out, json ? "false" : "False");
		break;
	case JSON_NULL:
		bolt_text_put(out, json ? "null" : "None");
		break;
	}
}

void bolt_python_json(struct bolt_text *out, const json_t *value)
{
	put_value(out, value, true);
}

void bolt_python_str(struct bolt_text *out, const json_t *value)
{
	if (json_is_string(value))
		bolt_text_add(out, json_string_value(value), json_string_length(value));
	else if (value)
		put_value(out, value, false);
}
