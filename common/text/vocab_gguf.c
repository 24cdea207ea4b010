/* The tokenizer that a GGUF's keys describe. */
#include <stdlib.h>

#include "text/vocab.h"

static int choose_splitter(struct bolt_vocab *v, const struct bolt_gguf *g, struct bolt_error *e)
{
	struct bolt_str model = bolt_gguf_string(g, "tokenizer.ggml.model"),
	                pre = bolt_gguf_string(g, "tokenizer.ggml.pre");

	if (!bolt_str_is(model, "gpt2"))
		return bolt_fail(e, "its tokenizer, '%.*s', is not byte-level BPE", (int)MIN(model.size, 40u),
		                 model.data);
	if (bolt_str_is(pre, "pixtral") || bolt_str_is(pre, "tekken"))
		v->splitter = BOLT_SPLIT_TEKKEN;
	else if (bolt_str_is(pre, "smollm"))
		v->splitter = BOLT_SPLIT_SMOLLM;
	else if (bolt_str_is(pre, "gpt-2"))
		v->splitter = BOLT_SPLIT_GPT2;
	else
		return bolt_fail(e, "its tokenizer splits text as '%.*s', which is not supported",
		                 (int)MIN(pre.size, 40u), pre.data);
	v->whole_pieces = v->splitter == BOLT_SPLIT_TEKKEN;
	return 0;
}

int bolt_vocab_read_gguf(struct bolt_vocab *v, const struct bolt_gguf *g, struct bolt_error *e)
{
	const struct bolt_gguf_key *tokens = bolt_gguf_find(g, "tokenizer.ggml.tokens");
	const struct bolt_gguf_key *types = bolt_gguf_find(g, "tokenizer.ggml.token_type");
	const struct bolt_gguf_key *merges = bolt_gguf_find(g, "tokenizer.ggml.merges");
	struct bolt_str chat_template = bolt_gguf_string(g, "tokenizer.chat_template");

	if (tokens && choose_splitter(v, g, e) < 0)
		return -1;
	if (!tokens || !types || !merges || tokens->type != GGUF_STRING || merges->type != GGUF_STRING)
		return bolt_fail(e, "it holds no tokenizer, or only part of one");
	if (bolt_vocab_start(v, tokens->count, merges->count, e) < 0)
		return -1;
	const uint8_t *cursor = tokens->data;
	for (size_t id = 0; id < tokens->count; id++) {
		struct bolt_str spelling = bolt_gguf_next_string(&cursor);
		double type = bolt_gguf_number(types, id);
		if (type != GGUF_UNUSED_TOKEN &&
		    bolt_vocab_set_token(v, id, spelling, type == GGUF_CONTROL_TOKEN || type == GGUF_USER_TOKEN, e) < 0)
			return -1;
	}
	bolt_vocab_index(v);
	cursor = merges->data;
	for (size_t rank = 0; rank < merges->count; rank++)
		if (bolt_vocab_add_merge_line(v, bolt_gguf_next_string(&cursor), e) < 0)
			return -1;
	bolt_vocab_add_stop(v, bolt_gguf_number(bolt_gguf_find(g, "tokenizer.ggml.eos_token_id"), 0));
	bolt_text_add(&v->chat_template, chat_template.data, chat_template.size);
	return 0;
}

static void spell(struct bolt_text *out, const struct bolt_vocab *v, int32_t id)
{
	const struct bolt_str bytes = bolt_vocab_bytes(v, id);

	if (bytes.size == 0)
		bolt_text_printf(out, "[PAD%d]", id);
	for (size_t i = 0; i < bytes.size; i++) {
		const int32_t letter = bolt_byte_letter((uint8_t)bytes.data[i]);
		if (v->tokens[id].kind)
			bolt_text_add(out, bytes.data + i, 1);
		else if (letter < 0x80)
			bolt_text_printf(out, "%c", letter);
		else
			bolt_text_printf(out, "%c%c", 0xc0 | letter >> 6, 0x80 | (letter & 0x3f));
	}
}

static int put_merges(const struct bolt_vocab *v, struct bolt_gguf_writer *w, struct bolt_text *text,
                      struct bolt_error *e)
{
	uint64_t *pairs = bolt_alloc(v->merge_count + 1, sizeof *pairs, e); /* by rank + 1 */
	size_t count = 0;

	if (!pairs)
		return -1;
	for (size_t slot = 0; slot <= v->pair_mask; slot++) {
		pairs[v->by_pair[slot] & 0xffffff] = v->by_pair[slot];
		count += v->by_pair[slot] != 0;
	}
	if (count)
		bolt_gguf_put_key(w, "tokenizer.ggml.merges", GGUF_STRING, count);
	for (size_t i = 1; i <= v->merge_count; i++) {
		bolt_text_cut(text, 0);
		spell(text, v, (int32_t)(pairs[i] >> 44));
		bolt_text_put(text, " ");
		spell(text, v, (int32_t)(pairs[i] >> 24 & 0xfffff));
		if (pairs[i])
			bolt_gguf_put_string(w, bolt_text_str(text).data);
	}
	free(pairs);
	return count ? 0 : bolt_fail(e, "a GGUF cannot hold a tokenizer that has no merges");
}

int bolt_vocab_write_gguf(const struct bolt_vocab *v, struct bolt_gguf_writer *w, uint32_t size, struct bolt_error *e)
{
	static const char *const splitters[] = { "pixtral", "smollm", "gpt-2" };
	const int32_t turn_end = bolt_vocab_find(v, bolt_str("<|im_end|>"), true),
	              start = bolt_vocab_find(v, bolt_str("<s>"), true);
	struct bolt_text text = { 0 };

	if (v->whole_pieces != (v->splitter == BOLT_SPLIT_TEKKEN))
		return bolt_fail(e, "a GGUF cannot hold this tokenizer's setting of ignore_merges");
	bolt_gguf_set_string(w, "tokenizer.ggml.model", "gpt2");
	bolt_gguf_set_string(w, "tokenizer.ggml.pre", splitters[v->splitter]);
	bolt_gguf_put_key(w, "tokenizer.ggml.tokens", GGUF_STRING, size);
	for (int32_t id = 0; id < (int32_t)size; id++, bolt_text_cut(&text, 0)) {
		spell(&text, v, id);
		bolt_gguf_put_string(w, bolt_text_str(&text).data);
	}
	bolt_gguf_put_key(w, "tokenizer.ggml.token_type", GGUF_I32, size);
	for (int32_t id = 0; id < (int32_t)size; id++)
		bolt_gguf_put_number(w, GGUF_I32,
		                     bolt_vocab_bytes(v, id).size == 0     ? GGUF_UNUSED_TOKEN
		                     : v->tokens[id].kind == BOLT_ORDINARY ? GGUF_NORMAL_TOKEN
		                     : v->tokens[id].kind == BOLT_MARKER   ? GGUF_USER_TOKEN
		                                                           : GGUF_CONTROL_TOKEN);
	const int status = put_merges(v, w, &text, e) < 0 ? -1 : text.failed ? bolt_fail_memory(e) : 0;
	bolt_text_free(&text);
	if (turn_end >= 0 || v->stops.count)
		bolt_gguf_set_number(w, "tokenizer.ggml.eos_token_id", GGUF_U32,
		                     turn_end >= 0 ? turn_end : *v->stops.data);
	if (start >= 0)
		bolt_gguf_set_number(w, "tokenizer.ggml.bos_token_id", GGUF_U32, start);
	bolt_gguf_set_number(w, "tokenizer.ggml.add_bos_token", GGUF_BOOL, false);
	if (v->chat_template.size)
		bolt_gguf_set_string(w, "tokenizer.chat_template", v->chat_template.data);
	return status;
}
