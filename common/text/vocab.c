#include "text/vocab.h"

#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

/* The inverse; -1 for a letter that is none of them. */
static int letter_byte(int letter)
{
	if (letter < 256)
		return bolt_byte_letter((uint8_t)letter) == letter ? letter : -1;
	letter -= 256;
	return letter <= 32 ? letter : letter < 67 ? letter - 33 + 127 : letter == 67 ? 173 : -1;
}

/* Writes the bytes that a token's spelling stands for, and returns how many; or -1. */
static ssize_t unspell(char *bytes, struct bolt_str spelling)
{
	const uint8_t *at = (const uint8_t *)spelling.data, *end = at + spelling.size;
	ssize_t size = 0;

	while (at < end) {
		int letter = *at++;
		if (letter >= 0x80) /* every letter has one byte or two */
			letter = at < end && (letter & 0xe0) == 0xc0 ? (letter & 0x1f) << 6 | (*at++ & 0x3f) : 0;
		int byte = letter_byte(letter);
		if (byte < 0 || size == BOLT_MAX_TOKEN_BYTES)
			return -1;
		bytes[size++] = (char)byte;
	}
	return size;
}

static size_t mask_for(size_t entries)
{
	size_t slots = 16;

	while (slots < 2 * entries)
		slots *= 2;
	return slots - 1;
}

int bolt_vocab_start(struct bolt_vocab *v, size_t tokens, size_t merges, struct bolt_error *e)
{
	if (tokens == 0 || tokens > BOLT_MAX_VOCAB || merges > BOLT_MAX_MERGES)
		return bolt_fail(e, "a tokenizer of %zu tokens and %zu merges is not supported", tokens, merges);
	v->size = (uint32_t)tokens;
	v->bytes_mask = mask_for(tokens);
	v->pair_mask = mask_for(merges);
	bolt_text_put(&v->bytes, "");
	if (!(v->tokens = bolt_alloc(tokens, sizeof *v->tokens, e)) ||
	    !(v->merged = bolt_alloc(merges, sizeof *v->merged, e)) ||
	    !(v->by_bytes = bolt_alloc(v->bytes_mask + 1, sizeof *v->by_bytes, e)) ||
	    !(v->by_pair = bolt_alloc(v->pair_mask + 1, sizeof *v->by_pair, e)))
		return -1;
	return 0;
}

/* By name, since converters differ in the flags that they set. */
static enum bolt_token_kind added_kind(struct bolt_str name)
{
	static const char *const markers[] = { "<think>",      "</think>",        "<tool_call>",
		                               "</tool_call>", "<tool_response>", "</tool_response>" };

	for (size_t i = 0; i < LEN(markers); i++)
		if (bolt_str_is(name, markers[i]))
			return BOLT_MARKER;
	return bolt_str_is(name, "<image>") ? BOLT_IMAGE : BOLT_CONTROL;
}

int bolt_vocab_set_token(struct bolt_vocab *v, size_t id, struct bolt_str spelling, bool added, struct bolt_error *e)
{
	char bytes[BOLT_MAX_TOKEN_BYTES];
	ssize_t size = added ? (ssize_t)spelling.size : unspell(bytes, spelling);

	if (id >= v->size)
		return bolt_fail(e, "damaged tokenizer: token id %zu is out of range", id);
	if (size < 0 || (added && size > BOLT_MAX_ADDED_BYTES) || v->bytes.size > BOLT_MAX_INPUT)
		return bolt_fail(e, "damaged tokenizer: token %zu is too long, or is not spelled in bytes", id);
	v->tokens[id] = (struct bolt_token){ (uint32_t)v->bytes.size, (uint32_t)size,
		                             added ? added_kind(spelling) : BOLT_ORDINARY };
	bolt_text_add(&v->bytes, added ? spelling.data : bytes, (size_t)size);
	return v->bytes.failed ? bolt_fail_memory(e) : 0;
}

/* The slot that holds these bytes, or the free one where they belong. */
static uint64_t *slot_of(const struct bolt_vocab *v, struct bolt_str bytes, bool added, uint64_t *tag)
{
	uint64_t hash = XXH3_64bits(bytes.data, bytes.size);

	*tag = (hash >> 32 & ~1u) | added;
	for (;; hash++) {
		uint64_t *slot = &v->by_bytes[hash & v->bytes_mask];
		if (*slot == 0)
			return slot;
		if (*slot >> 32 != *tag)
			continue;
		struct bolt_str held = bolt_vocab_bytes(v, (int32_t)*slot - 1);
		if (held.size == bytes.size && memcmp(held.data, bytes.data, bytes.size) == 0)
			return slot;
	}
}

int32_t bolt_vocab_find(const struct bolt_vocab *v, struct bolt_str bytes, bool added)
{
	return (int32_t)*slot_of(v, bytes, added, &(uint64_t){ 0 }) - 1;
}

void bolt_vocab_index(struct bolt_vocab *v)
{
	for (uint32_t id = 0; id < v->size; id++) {
		struct bolt_str bytes = bolt_vocab_bytes(v, (int32_t)id);
		bool added = v->tokens[id].kind != BOLT_ORDINARY;
		uint64_t tag, *slot = slot_of(v, bytes, added, &tag);
		if (bytes.size == 0 || *slot)
			continue;
		*slot = tag << 32 | (id + 1);
		if (added) {
			v->added_sizes[(uint8_t)bytes.data[0]] |= (uint64_t)1 << (bytes.size - 1);
			v->added_ends[(uint8_t)bytes.data[bytes.size - 1]] = true;
		}
	}
	for (size_t byte = 0; byte < 256; byte++)
		v->of_byte[byte] = bolt_vocab_find(v, (struct bolt_str){ &(char){ (char)byte }, 1 }, false);
	v->think = bolt_vocab_find(v, bolt_str("<think>"), true);
	v->think_end = bolt_vocab_find(v, bolt_str("</think>"), true);
	v->call = bolt_vocab_find(v, bolt_str("<tool_call>"), true);
	v->call_end = bolt_vocab_find(v, bolt_str("</tool_call>"), true);
	/* Bolt stops at both of these, and none of its files names both. */
	bolt_vocab_add_stop(v, bolt_vocab_find(v, bolt_str("<|im_end|>"), true));
	bolt_vocab_add_stop(v, bolt_vocab_find(v, bolt_str("</s>"), true));
}

int bolt_vocab_add_merge(struct bolt_vocab *v, struct bolt_str left, struct bolt_str right, struct bolt_error *e)
{
	char bytes[2 * BOLT_MAX_TOKEN_BYTES];
	ssize_t first = unspell(bytes, left), second = first > 0 ? unspell(bytes + first, right) : -1;
	int32_t a = -1, b = -1, joined = -1;

	if (second > 0) {
		a = bolt_vocab_find(v, (struct bolt_str){ bytes, (size_t)first }, false);
		b = bolt_vocab_find(v, (struct bolt_str){ bytes + first, (size_t)second }, false);
		joined = bolt_vocab_find(v, (struct bolt_str){ bytes, (size_t)(first + second) }, false);
	}
	if (a < 0 || b < 0 || joined < 0)
		return bolt_fail(e, "damaged tokenizer: merge %u names a token that does not exist", v->merge_count);
	uint64_t pair = (uint64_t)a << 20 | (uint64_t)b;
	v->merged[v->merge_count++] = joined;
	*bolt_vocab_pair_slot(v, pair) = pair << 24 | v->merge_count;
	return 0;
}

int bolt_vocab_add_merge_line(struct bolt_vocab *v, struct bolt_str line, struct bolt_error *e)
{
	const char *space = memchr(line.data, ' ', line.size);

	if (!space)
		return bolt_fail(e, "damaged tokenizer: merge %u is not a pair", v->merge_count);
	return bolt_vocab_add_merge(v, bolt_str_to(line, space), bolt_str_from(line, space + 1), e);
}

void bolt_vocab_add_stop(struct bolt_vocab *v, double id)
{
	if (id >= 0 && id < v->size)
		bolt_ids_push(&v->stops, (int32_t)id);
}

/* A GGUF's if there is one, or else the tokenizer.json at `path`. */
static struct bolt_vocab *load(const struct bolt_gguf *g, const char *path, struct bolt_error *e)
{
	struct bolt_vocab *v = bolt_alloc(1, sizeof *v, e);

	if (!v)
		return NULL;
	int status = g ? bolt_vocab_read_gguf(v, g, e) : bolt_vocab_read_json(v, path, e);
	if (status < 0 && g)
		bolt_error_locate(e, "%s", path);
	if (status == 0 && (v->stops.failed || v->chat_template.failed))
		status = bolt_fail_memory(e);
	if (status == 0)
		return v;
	bolt_vocab_free(v);
	return NULL;
}

struct bolt_vocab *bolt_vocab_read(const struct bolt_store *store, struct bolt_error *e)
{
	return store->config ? load(NULL, BOLT_PATH(store->path, "tokenizer.json"), e)
	                     : load(&store->gguf, store->path, e);
}

struct bolt_vocab *bolt_vocab_open(const char *path, struct bolt_error *e)
{
	const char *inside = BOLT_PATH(path, "tokenizer.json");

	if (bolt_ends_with(path, ".json") || bolt_ends_with(path, ".json.gz"))
		return load(NULL, path, e);
	if (bolt_file_exists(inside))
		return load(NULL, inside, e);
	struct bolt_store *store = bolt_store_open(path, e);
	struct bolt_vocab *v = store ? bolt_vocab_read(store, e) : NULL;
	bolt_store_close(store);
	return v;
}

void bolt_vocab_free(struct bolt_vocab *v)
{
	if (!v)
		return;
	bolt_text_free(&v->bytes);
	bolt_text_free(&v->chat_template);
	bolt_ids_free(&v->stops);
	free(v->tokens);
	free(v->merged);
	free(v->by_bytes);
	free(v->by_pair);
	free(v);
}

void bolt_vocab_decode(struct bolt_text *out, const struct bolt_vocab *v, const struct bolt_ids *ids)
{
	for (size_t i = 0; i < ids->count; i++)
		bolt_text_add(out, bolt_vocab_bytes(v, ids->data[i]).data, bolt_vocab_bytes(v, ids->data[i]).size);
}
