/* After the bytes come words of lower-case letters, with or without a space before them, shortest first. */
#include "model/standin.h"

enum { CONTROLS = 1000, FIRST_WORD = CONTROLS + 256, STEMS = 27, LETTERS = 26, SPELLING_MAX = 32 };

/* Words 0 to 26 are the space and the letters; each word from there on is an earlier one and a letter. */
static size_t spell_word(char *out, uint32_t word, const char *joint)
{
	if (word == 0)
		return (size_t)sprintf(out, "\xc4\xa0");
	if (word < STEMS)
		return (size_t)sprintf(out, "%c", 'a' + word - 1);
	size_t size = spell_word(out, (word - STEMS) / LETTERS, "");
	return size + (size_t)sprintf(out + size, "%s%c", joint, 'a' + (word - STEMS) % LETTERS);
}

static void spell_token(char *out, uint32_t id)
{
	static const char *const names[] = {
		"<unk>",    "<s>",         "</s>",         [10] = "<|im_start|>", "<|im_end|>",       "<think>",
		"</think>", "<tool_call>", "</tool_call>", "<tool_response>",     "</tool_response>", "<image>",
		"<img>",    "</img>",
	};
	int32_t letter = bolt_byte_letter((uint8_t)(id - CONTROLS));

	if (id < LEN(names) && names[id])
		sprintf(out, "%s", names[id]);
	else if (id < CONTROLS)
		sprintf(out, "<SPECIAL_%u>", id);
	else if (id >= FIRST_WORD)
		spell_word(out, id - FIRST_WORD + STEMS, "");
	else if (letter < 0x80)
		sprintf(out, "%c", letter);
	else
		sprintf(out, "%c%c", 0xc0 | letter >> 6, 0x80 | (letter & 0x3f));
}

void bolt_standin_vocab(struct bolt_gguf_writer *w, uint32_t size)
{
	char spelling[SPELLING_MAX];

	bolt_gguf_set_string(w, "tokenizer.ggml.model", "gpt2");
	bolt_gguf_set_string(w, "tokenizer.ggml.pre", "pixtral");
	bolt_gguf_put_key(w, "tokenizer.ggml.tokens", GGUF_STRING, size);
	for (uint32_t id = 0; id < size; id++) {
		spell_token(spelling, id);
		bolt_gguf_put_string(w, spelling);
	}
	bolt_gguf_put_key(w, "tokenizer.ggml.token_type", GGUF_I32, size);
	for (uint32_t id = 0; id < size; id++)
		bolt_gguf_put_number(w, GGUF_I32,
		                     id >= CONTROLS         ? GGUF_NORMAL_TOKEN
		                     : id >= 12 && id <= 17 ? GGUF_USER_TOKEN
		                                            : GGUF_CONTROL_TOKEN);
	bolt_gguf_put_key(w, "tokenizer.ggml.merges", GGUF_STRING, size - FIRST_WORD);
	for (uint32_t word = STEMS; word < size - FIRST_WORD + STEMS; word++) {
		spell_word(spelling, word, " ");
		bolt_gguf_put_string(w, spelling);
	}
	bolt_gguf_set_number(w, "tokenizer.ggml.bos_token_id", GGUF_U32, 1);
	bolt_gguf_set_number(w, "tokenizer.ggml.eos_token_id", GGUF_U32, 11);
	bolt_gguf_set_number(w, "tokenizer.ggml.add_bos_token", GGUF_BOOL, false);
}
