/* A byte-level BPE vocabulary: its tokens, its merges, and what a model's files say about chatting with it. */
#pragma once

#include "format/store.h"

enum {
	BOLT_MAX_VOCAB = 1 << 20,
	BOLT_MAX_MERGES = (1 << 24) - 1,
	BOLT_MAX_TOKEN_BYTES = 4096,
	BOLT_MAX_ADDED_BYTES = 64,
};

/* Added tokens are cut out of a text before anything else.  The kinds are bits, to say which a text may hold. */
enum bolt_token_kind {
	BOLT_ORDINARY = 0,
	BOLT_CONTROL = 1,
	BOLT_MARKER = 2, /* the tags of thinking and of tools, which a reply shows */
	BOLT_IMAGE = 4,
	BOLT_ANY_KIND = 7,
	BOLT_VIDEO = 8, /* no token is one, but such text may place a video */
};

enum bolt_splitter { BOLT_SPLIT_TEKKEN, BOLT_SPLIT_SMOLLM, BOLT_SPLIT_GPT2 };

struct bolt_token {
	uint32_t start;
	uint32_t size : 28, kind : 4;
};

struct bolt_vocab {
	uint32_t size;
	struct bolt_token *tokens;
	struct bolt_text bytes;
	enum bolt_splitter splitter;
	bool whole_pieces; /* a piece that is itself a token is not merged */

	int32_t think, think_end, call, call_end; /* or -1 */
	struct bolt_ids stops;
	struct bolt_text chat_template; /* Jinja source, or empty */

	/* Open-addressed, with 0 for a free slot; the number of slots is the mask plus 1. */
	uint64_t *by_bytes; /* the hash's top half, then id + 1 */
	uint64_t *by_pair;  /* left and right in 20 bits each, then rank + 1 */
	size_t bytes_mask, pair_mask;
	int32_t *merged; /* by rank */
	uint32_t merge_count;
	int32_t of_byte[256];      /* or -1 */
	uint64_t added_sizes[256]; /* by first byte: bit n - 1 is set if an added token has n bytes */
	bool added_ends[256];
};

/* From a model, or from a tokenizer.json, which may be gzipped. */
struct bolt_vocab *bolt_vocab_open(const char *path, struct bolt_error *e);
struct bolt_vocab *bolt_vocab_read(const struct bolt_store *store, struct bolt_error *e);
void bolt_vocab_free(struct bolt_vocab *v);

/* Empty for an id of the model's that the tokenizer lacks. */
static inline struct bolt_str bolt_vocab_bytes(const struct bolt_vocab *v, int32_t id)
{
	if ((uint32_t)id >= v->size)
		return (struct bolt_str){ "", 0 };
	return (struct bolt_str){ v->bytes.data + v->tokens[id].start, v->tokens[id].size };
}

/* Appends the bytes of each. */
void bolt_vocab_decode(struct bolt_text *out, const struct bolt_vocab *v, const struct bolt_ids *ids);

/* The id of the added or of the ordinary token with these bytes, or -1. */
int32_t bolt_vocab_find(const struct bolt_vocab *v, struct bolt_str bytes, bool added);

/* The slot of by_pair that holds this pair, or the free one where it belongs. */
static inline uint64_t *bolt_vocab_pair_slot(const struct bolt_vocab *v, uint64_t pair)
{
	for (size_t at = pair * 0x9e3779b97f4a7c15 >> 36;; at++) {
		uint64_t *slot = &v->by_pair[at & v->pair_mask];
		if (*slot == 0 || *slot >> 24 == pair)
			return slot;
	}
}

/* The rank of the merge of two tokens, or -1. */
static inline int32_t bolt_vocab_rank(const struct bolt_vocab *v, int32_t left, int32_t right)
{
	return (int32_t)(*bolt_vocab_pair_slot(v, (uint64_t)left << 20 | (uint64_t)right) & 0xffffff) - 1;
}

/* For the readers of the two formats, in this order.  Only an added token is spelled as it is. */
int bolt_vocab_start(struct bolt_vocab *v, size_t tokens, size_t merges, struct bolt_error *e);
int bolt_vocab_set_token(struct bolt_vocab *v, size_t id, struct bolt_str spelling, bool added, struct bolt_error *e);
void bolt_vocab_index(struct bolt_vocab *v);
int bolt_vocab_add_merge(struct bolt_vocab *v, struct bolt_str left, struct bolt_str right, struct bolt_error *e);
/* The same for "LEFT RIGHT". */
int bolt_vocab_add_merge_line(struct bolt_vocab *v, struct bolt_str line, struct bolt_error *e);
/* Passes over anything that is not an id. */
void bolt_vocab_add_stop(struct bolt_vocab *v, double id);

int bolt_vocab_read_gguf(struct bolt_vocab *v, const struct bolt_gguf *g, struct bolt_error *e);
/* The model may have more ids than it has tokens. */
int bolt_vocab_write_gguf(const struct bolt_vocab *v, struct bolt_gguf_writer *w, uint32_t size, struct bolt_error *e);
/* It also looks beside the file, for the chat template and the stop tokens. */
int bolt_vocab_read_json(struct bolt_vocab *v, const char *path, struct bolt_error *e);
