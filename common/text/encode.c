/* Cuts a text at its added tokens, splits the rest into pieces by a pattern, and merges each piece. */
#include "text/encode.h"

#include <stdlib.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/merge.h"
#include "text/utf8.h"

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?[^\\s\\p{L}\\p{N}]+"

const char *const bolt_split_patterns[] = {
	[BOLT_SPLIT_TEKKEN] = LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER
	                                 "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+",
	/* Its file cuts at every digit and then uses GPT-2's pattern, so a digit ends a run of blanks as the end would.
	 */
	[BOLT_SPLIT_SMOLLM] = WORDS "|\\p{N}|\\s+(?![^\\s\\p{N}])|\\s+",
	[BOLT_SPLIT_GPT2] = WORDS "| ?\\p{N}+|\\s+(?!\\S)|\\s+",
};

struct bolt_encoder {
	const struct bolt_vocab *vocab;
	pcre2_code *pattern;
	pcre2_match_data *match;
	pcre2_match_context *limits;
	struct bolt_merger merger;
};

/* PCRE2's own \s has U+180E, which Unicode's white space does not. */
static void spell_out_spaces(struct bolt_text *out, const char *pattern)
{
	static const char spaces[] =
	        "\\t-\\r \\x85\\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}";
	bool in_class = false;

	for (const char *c = pattern; *c; c++) {
		in_class = *c == '[' || (in_class && *c != ']');
		if (c[0] == '\\' && (c[1] == 's' || c[1] == 'S'))
			bolt_text_printf(out, "%s%s%s",
			                 *++c == 'S' ? "[^"
			                 : in_class  ? ""
			                             : "[",
			                 spaces, in_class ? "" : "]");
		else
			bolt_text_add(out, c, 1);
	}
}

struct bolt_encoder *bolt_encoder_new(const struct bolt_vocab *v, struct bolt_error *e)
{
	struct bolt_encoder *encoder = bolt_alloc(1, sizeof *encoder, e);
	struct bolt_text pattern = { 0 };
	int problem = PCRE2_ERROR_NOMEMORY;

	if (!encoder)
		return NULL;
	encoder->vocab = v;
	spell_out_spaces(&pattern, bolt_split_patterns[v->splitter]);
	if (!pattern.failed)
		encoder->pattern = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.size, PCRE2_UTF | PCRE2_ANCHORED,
		                                 &problem, &(size_t){ 0 }, NULL);
	bolt_text_free(&pattern);
	encoder->match = pcre2_match_data_create(1, NULL);
	encoder->limits = pcre2_match_context_create(NULL);
	if (encoder->pattern && encoder->match && encoder->limits &&
	    (problem = pcre2_jit_compile(encoder->pattern, PCRE2_JIT_COMPLETE)) == 0) {
		/* These patterns go back over a run at most twice, but a run may be as long as the text. */
		pcre2_set_match_limit(encoder->limits, UINT32_MAX);
		return encoder;
	}
	bolt_error_set(e, "cannot compile the tokenizer's pattern: PCRE2 error %d", problem);
	bolt_encoder_free(encoder);
	return NULL;
}

void bolt_encoder_free(struct bolt_encoder *encoder)
{
	if (!encoder)
		return;
	pcre2_match_context_free(encoder->limits);
	pcre2_match_data_free(encoder->match);
	pcre2_code_free(encoder->pattern);
	bolt_merger_free(&encoder->merger);
	free(encoder);
}

static int encode_valid(struct bolt_encoder *encoder, struct bolt_ids *ids, struct bolt_str text, struct bolt_error *e)
{
	const size_t *found = pcre2_get_ovector_pointer(encoder->match);

	for (size_t at = 0; at < text.size; at = found[1]) {
		int status = pcre2_jit_match(encoder->pattern, (PCRE2_SPTR)text.data, text.size, at, 0, encoder->match,
		                             encoder->limits);
		if (status < 0)
			return bolt_fail(e, "cannot split the text: PCRE2 error %d", status);
		if (bolt_merge(&encoder->merger, encoder->vocab, ids,
		               (struct bolt_str){ text.data + at, found[1] - at }, e) < 0)
			return -1;
	}
	return 0;
}

static int encode_ordinary(struct bolt_encoder *encoder, struct bolt_ids *ids, struct bolt_str text,
                           struct bolt_error *e)
{
	while (text.size) {
		struct bolt_str part = { text.data, bolt_utf8_valid(text) };
		int status = part.size ? encode_valid(encoder, ids, part, e)
		                       : bolt_merge(&encoder->merger, encoder->vocab, ids,
		                                    (struct bolt_str){ text.data, ++part.size }, e);
		if (status < 0)
			return -1;
		text = bolt_str_from(text, text.data + part.size);
	}
	return 0;
}

static bool allows(const char *kinds, size_t size, int kind)
{
	for (size_t i = 0; i < size; i++)
		if (!(kinds[i] & kind))
			return false;
	return true;
}

/* The longest added token that starts the text and is allowed there, or -1. */
static int32_t added_token(const struct bolt_vocab *v, struct bolt_str text, const char *kinds)
{
	for (uint64_t sizes = v->added_sizes[(uint8_t)text.data[0]]; sizes;) {
		size_t size = 64 - (size_t)__builtin_clzll(sizes);
		sizes ^= (uint64_t)1 << (size - 1);
		if (size > text.size || !v->added_ends[(uint8_t)text.data[size - 1]])
			continue;
		int32_t id = bolt_vocab_find(v, (struct bolt_str){ text.data, size }, true);
		if (id >= 0 && (!kinds || allows(kinds, size, v->tokens[id].kind)))
			return id;
	}
	return -1;
}

int bolt_encode(struct bolt_encoder *encoder, struct bolt_ids *ids, struct bolt_str text, const char *kinds,
                struct bolt_error *e)
{
	const struct bolt_vocab *v = encoder->vocab;
	size_t start = 0;

	for (size_t at = 0; at < text.size; at++) {
		if (!v->added_sizes[(uint8_t)text.data[at]])
			continue;
		int32_t id = added_token(v, bolt_str_from(text, text.data + at), kinds ? kinds + at : NULL);
		if (id < 0)
			continue;
		if (encode_ordinary(encoder, ids, (struct bolt_str){ text.data + start, at - start }, e) < 0)
			return -1;
		bolt_ids_push(ids, id);
		start = at + v->tokens[id].size;
		at = start - 1;
	}
	if (encode_ordinary(encoder, ids, bolt_str_from(text, text.data + start), e) < 0)
		return -1;
	return ids->failed ? bolt_fail_memory(e) : 0;
}
