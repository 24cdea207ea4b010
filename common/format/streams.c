#include "format/streams.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "format/file.h"

static bool is_blank(char c)
{
	return c == ' ' || c == '\t';
}

int bolt_tokens_parse(struct bolt_ids *ids, struct bolt_str text, uint32_t vocab, struct bolt_error *e)
{
	for (const char *at = text.data, *end = at + text.size; at < end; at += at < end) {
		const char *word = at;
		uint64_t id = 0;
		bool digits = true;
		for (; at < end && !is_blank(*at); at++) {
			digits &= *at >= '0' && *at <= '9';
			id = MIN(id * 10 + (uint8_t)(*at - '0'), vocab);
		}
		int shown = (int)MIN(at - word, 40);
		if (!digits && memchr(word, '\r', (size_t)(at - word)))
			return bolt_fail(e, "a line ends in a bare CR; lines end in LF or CRLF");
		if (!digits)
			return bolt_fail(e, "'%.*s' is not a token id", shown, word);
		if (id >= vocab)
			return bolt_fail(e, "token id %.*s is out of range: ids go from 0 to %u", shown, word,
			                 vocab - 1);
		if (at > word)
			bolt_ids_push(ids, (int32_t)id);
	}
	return ids->failed ? bolt_fail_memory(e) : 0;
}

/* Not printf, which would take as long as the tokenizer. */
void bolt_tokens_write(FILE *stream, const int32_t *ids, size_t count, bool continued)
{
	for (size_t i = 0; i < count; i++) {
		char digits[12], *end = digits + sizeof digits, *at = end;
		for (uint32_t id = (uint32_t)ids[i]; id || at == end; id /= 10)
			*--at = (char)('0' + id % 10);
		if (i || continued)
			*--at = ' ';
		while (at < end)
			putc_unlocked(*at++, stream);
	}
}

void bolt_logits_begin(FILE *stream, size_t rows, size_t vocab)
{
	static const char start[10] = {
		'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, 118, 0
	}; /* version, then 118 bytes more */

	fwrite(start, 1, sizeof start, stream);
	int used = fprintf(stream, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", rows, vocab);
	fprintf(stream, "%*s\n", 117 - used, "");
}

/* Parses `prefix` and a decimal integer at *cursor, and advances it.  False on a mismatch or an overflow. */
static bool parse_dimension(char **cursor, const char *prefix, size_t *dimension)
{
	if (strncmp(*cursor, prefix, strlen(prefix)) != 0)
		return false;
	*cursor += strlen(prefix);
	*cursor += strspn(*cursor, " ");
	if (**cursor < '0' || **cursor > '9')
		return false;
	errno = 0;
	*dimension = strtoul(*cursor, cursor, 10);
	return errno == 0;
}

int bolt_logits_next(FILE *stream, size_t *rows, size_t *vocab, struct bolt_error *e)
{
	unsigned char start[10];
	char header[1024] = "", *cursor = header;
	const size_t got = fread(start, 1, sizeof start, stream);

	if (got == 0)
		return ferror(stream) ? bolt_fail(e, "%s", strerror(errno)) : 0;
	const size_t size = got == sizeof start ? start[8] + 256u * start[9] : sizeof header;
	if (size >= sizeof header || memcmp(start, "\x93NUMPY\x01", 7) != 0 || fread(header, 1, size, stream) != size)
		return bolt_fail(e, "not a NumPy array");
	if (!parse_dimension(&cursor, "{'descr': '<f4', 'fortran_order': False, 'shape': (", rows) ||
	    !parse_dimension(&cursor, ",", vocab) || *cursor != ')')
		return bolt_fail(e, "an array is not float32 with a row for each token");
	return 1;
}

static double rate(size_t tokens, double seconds)
{
	return seconds > 0 ? (double)tokens / seconds : 0;
}

double bolt_timing_prefill_rate(const struct bolt_timing *t)
{
	return rate(t->prompt_tokens - t->cached_tokens, t->prefill_seconds);
}

double bolt_timing_decode_rate(const struct bolt_timing *t)
{
	return rate(MAX(t->new_tokens, (size_t)1) - 1, t->decode_seconds);
}

json_t *bolt_json_rounded(double value)
{
	return json_real(round(value * 1000) / 1000);
}

static json_t *request_fields(const struct bolt_timing *t)
{
	return json_pack("{sI sI sI so so so so so sI sI sI so ss sI}", "prompt_tokens", (json_int_t)t->prompt_tokens,
	                 "cached_tokens", (json_int_t)t->cached_tokens, "new_tokens", (json_int_t)t->new_tokens,
	                 "prefill_ms", bolt_json_rounded(1000 * t->prefill_seconds), "prefill_tok_s",
	                 bolt_json_rounded(bolt_timing_prefill_rate(t)), "vision_ms",
	                 bolt_json_rounded(1000 * t->vision_seconds), "decode_ms",
	                 bolt_json_rounded(1000 * t->decode_seconds), "decode_tok_s",
	                 bolt_json_rounded(bolt_timing_decode_rate(t)), "rounds", (json_int_t)t->rounds, "drafted",
	                 (json_int_t)t->drafted, "accepted", (json_int_t)t->accepted, "round_ms",
	                 bolt_json_rounded(1000 * t->decode_seconds / (double)MAX(t->rounds, 1)), "finish", t->finish,
	                 "seed", (json_int_t)t->seed);
}

json_t *bolt_timing_json(const struct bolt_timing *t)
{
	json_t *record = t->finish ? request_fields(t) : json_object();

	/* A path that is not UTF-8 gives no string, and is left out. */
	json_object_update_new(record,
	                       json_pack("{ss so* ss ss si so}", "stage", program_invocation_short_name, "model",
	                                 json_string(t->model), "device", t->device, "kernels", t->kernels, "threads",
	                                 (int)t->threads, "load_ms", bolt_json_rounded(1000 * t->load_seconds)));
	return record;
}

int bolt_record_write(FILE *stream, const char *name, json_t *record, struct bolt_error *e)
{
	/* Fifteen digits show the rounded figures as they are. */
	int status = record ? json_dumpf(record, stream, JSON_REAL_PRECISION(15)) : -1;
	json_decref(record);
	if (status < 0 && !ferror(stream))
		return bolt_fail_memory(e);
	putc('\n', stream);
	return bolt_flush(stream, name, e);
}
