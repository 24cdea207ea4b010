#include "text/utf8.h"

size_t bolt_utf8_next(struct bolt_str s, int32_t *code)
{
	const uint8_t *b = (const uint8_t *)s.data;

	*code = b[0] < 0x80 ? b[0] : BOLT_UTF8_INVALID;
	if (b[0] < 0xc2 || b[0] > 0xf4)
		return 1;
	size_t size = 2 + (b[0] >= 0xe0) + (b[0] >= 0xf0);
	int32_t value = b[0] & 0x7f >> size;
	/* The second byte's range shuts out overlong forms, surrogates, and what lies beyond U+10FFFF. */
	uint8_t low = b[0] == 0xe0   ? 0xa0
	              : b[0] == 0xf0 ? 0x90
	                             : 0x80,
	        high = b[0] == 0xed   ? 0x9f
	               : b[0] == 0xf4 ? 0x8f
	                              : 0xbf;
	for (size_t i = 1; i < size; i++, low = 0x80, high = 0xbf) {
		if (i == s.size)
			*code = BOLT_UTF8_UNFINISHED;
		if (i == s.size || b[i] < low || b[i] > high)
			return i;
		value = value << 6 | (b[i] & 0x3f);
	}
	*code = value;
	return size;
}

size_t bolt_utf8_valid(struct bolt_str s)
{
	size_t at = 0;

	while (at < s.size) {
		int32_t code = 0;
		size_t size = (uint8_t)s.data[at] < 0x80 ? 1 : bolt_utf8_next(bolt_str_from(s, s.data + at), &code);
		if (code < 0)
			break;
		at += size;
	}
	return at;
}

bool bolt_is_space(int32_t c)
{
	return (c >= 9 && c <= 13) || (c >= 0x1c && c <= 0x20) || c == 0x85 || c == 0xa0 || c == 0x1680 ||
	       (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f || c == 0x205f || c == 0x3000;
}

struct bolt_str bolt_trim(struct bolt_str s)
{
	struct bolt_str kept = { s.data, 0 };

	while (s.size) {
		int32_t code;
		const char *next = s.data + bolt_utf8_next(s, &code);
		if (!bolt_is_space(code))
			kept.size = (size_t)(next - kept.data);
		else if (kept.size == 0)
			kept.data = next;
		s = bolt_str_from(s, next);
	}
	return kept;
}

struct bolt_str bolt_trim_end(struct bolt_str s)
{
	struct bolt_str kept = bolt_trim(s);

	return bolt_str_to(s, kept.size ? kept.data + kept.size : s.data);
}

struct bolt_str bolt_utf8_mend(struct bolt_text *out, struct bolt_str s, bool end)
{
	for (size_t size; s.size; s = bolt_str_from(s, s.data + size)) {
		int32_t code;
		size = bolt_utf8_next(s, &code);
		if (code == BOLT_UTF8_UNFINISHED && !end)
			break;
		if (code < 0)
			bolt_text_put(out, "\xef\xbf\xbd");
		else
			bolt_text_add(out, s.data, size);
	}
	return s;
}

json_t *bolt_json_text(struct bolt_str bytes)
{
	struct bolt_text text = { 0 };

	bolt_utf8_mend(&text, bytes, true);
	json_t *string = json_stringn(bolt_text_str(&text).data, text.size);
	bolt_text_free(&text);
	return string;
}
