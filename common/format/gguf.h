/* The keys of a GGUF file, as read (store.h has the tensors), and a writer for its header. */
#pragma once

#include <stdio.h>

#include "base/blocks.h"
#include "base/list.h"

enum bolt_gguf_type {
	GGUF_U8,
	GGUF_I8,
	GGUF_U16,
	GGUF_I16,
	GGUF_U32,
	GGUF_I32,
	GGUF_F32,
	GGUF_BOOL,
	GGUF_STRING,
	GGUF_ARRAY,
	GGUF_U64,
	GGUF_I64,
	GGUF_F64,
};

enum { GGUF_MAGIC = 0x46554747, GGUF_ALIGNMENT = 32 };

enum { GGUF_NORMAL_TOKEN = 1, GGUF_CONTROL_TOKEN = 3, GGUF_USER_TOKEN = 4, GGUF_UNUSED_TOKEN = 5 };

/* GPT-2's printable stand-in for a byte.  Tokens are spelled in these, here and in a tokenizer.json. */
static inline int32_t bolt_byte_letter(uint8_t byte)
{
	if (byte <= 32)
		return 256 + byte;
	if (byte >= 127 && byte <= 160)
		return 256 + 33 + byte - 127;
	return byte == 173 ? 256 + 67 : byte;
}

/* Its values have been checked to lie within the file. */
struct bolt_gguf_key {
	struct bolt_str name;
	enum bolt_gguf_type type; /* of an element, in an array */
	bool array;
	uint64_t count;
	const uint8_t *data, *end;
};

struct bolt_gguf {
	struct bolt_gguf_key *keys;
	size_t key_count;
};

const struct bolt_gguf_key *bolt_gguf_find(const struct bolt_gguf *g, const char *name);

/* Element `index` of an array, or a lone number whatever the index.  NAN for anything else, a NULL key included. */
double bolt_gguf_number(const struct bolt_gguf_key *key, size_t index);

/* Empty unless the key holds one string. */
struct bolt_str bolt_gguf_string(const struct bolt_gguf *g, const char *name);

/* Steps through an array of strings; *cursor starts as the key's data. */
struct bolt_str bolt_gguf_next_string(const uint8_t **cursor);

/* Starts zeroed.  Declare the keys and the tensors, write the header, then each tensor's data, aligned. */
struct bolt_gguf_writer {
	struct bolt_text keys, tensors;
	uint64_t key_count, tensor_count, data_bytes;
};

/* Starts a key; its value follows, or `count` of them.  A count of 0 means a lone value. */
void bolt_gguf_put_key(struct bolt_gguf_writer *w, const char *name, enum bolt_gguf_type type, size_t count);
/* For GGUF_U32, GGUF_I32, GGUF_F32 and GGUF_BOOL. */
void bolt_gguf_put_number(struct bolt_gguf_writer *w, enum bolt_gguf_type type, double value);
void bolt_gguf_put_string(struct bolt_gguf_writer *w, const char *string);

/* A key and its lone value. */
void bolt_gguf_set_number(struct bolt_gguf_writer *w, const char *name, enum bolt_gguf_type type, double value);
void bolt_gguf_set_string(struct bolt_gguf_writer *w, const char *name, const char *string);
void bolt_gguf_copy_key(struct bolt_gguf_writer *w, const struct bolt_gguf_key *key);

void bolt_gguf_put_tensor(struct bolt_gguf_writer *w, const char *name, enum bolt_type type, const uint64_t *size,
                          uint32_t rank);

/* Frees what the writer holds. */
int bolt_gguf_write_header(struct bolt_gguf_writer *w, FILE *stream, struct bolt_error *e);
void bolt_gguf_align(FILE *stream);
