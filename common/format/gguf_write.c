#include "format/gguf.h"

static void put_integer(struct bolt_text *t, uint64_t value, size_t size)
{
	bolt_text_add(t, &value, size);
}

static void put_string(struct bolt_text *t, const char *string)
{
	put_integer(t, strlen(string), 8);
	bolt_text_put(t, string);
}

void bolt_gguf_put_key(struct bolt_gguf_writer *w, const char *name, enum bolt_gguf_type type, size_t count)
{
	put_string(&w->keys, name);
	if (count)
		put_integer(&w->keys, GGUF_ARRAY, 4);
	put_integer(&w->keys, type, 4);
	if (count)
		put_integer(&w->keys, count, 8);
	w->key_count++;
}

void bolt_gguf_put_number(struct bolt_gguf_writer *w, enum bolt_gguf_type type, double value)
{
	put_integer(&w->keys, type == GGUF_F32 ? bolt_float_bits((float)value) : (uint64_t)(int64_t)value,
	            type == GGUF_BOOL ? 1 : 4);
}

void bolt_gguf_put_string(struct bolt_gguf_writer *w, const char *string)
{
	put_string(&w->keys, string);
}

void bolt_gguf_set_number(struct bolt_gguf_writer *w, const char *name, enum bolt_gguf_type type, double value)
{
	bolt_gguf_put_key(w, name, type, 0);
	bolt_gguf_put_number(w, type, value);
}

void bolt_gguf_set_string(struct bolt_gguf_writer *w, const char *name, const char *string)
{
	bolt_gguf_put_key(w, name, GGUF_STRING, 0);
	bolt_gguf_put_string(w, string);
}

void bolt_gguf_copy_key(struct bolt_gguf_writer *w, const struct bolt_gguf_key *key)
{
	put_integer(&w->keys, key->name.size, 8);
	bolt_text_add(&w->keys, key->name.data, (size_t)((const char *)key->end - key->name.data));
	w->key_count++;
}

void bolt_gguf_put_tensor(struct bolt_gguf_writer *w, const char *name, enum bolt_type type, const uint64_t *size,
                          uint32_t rank)
{
	size_t count = 1;

	put_string(&w->tensors, name);
	put_integer(&w->tensors, rank, 4);
	for (size_t i = 0; i < rank; i++) {
		put_integer(&w->tensors, size[i], 8);
		count *= size[i];
	}
	put_integer(&w->tensors, type, 4);
	put_integer(&w->tensors, w->data_bytes, 8);
	w->data_bytes += roundup(bolt_type_bytes(type, count), GGUF_ALIGNMENT);
	w->tensor_count++;
}

int bolt_gguf_write_header(struct bolt_gguf_writer *w, FILE *stream, struct bolt_error *e)
{
	const uint64_t version = 3, start[] = { GGUF_MAGIC | version << 32, w->tensor_count, w->key_count };
	bool failed = w->keys.failed || w->tensors.failed;

	fwrite(start, 1, sizeof start, stream);
	fwrite(bolt_text_str(&w->keys).data, 1, w->keys.size, stream);
	fwrite(bolt_text_str(&w->tensors).data, 1, w->tensors.size, stream);
	bolt_gguf_align(stream);
	bolt_text_free(&w->keys);
	bolt_text_free(&w->tensors);
	return failed ? bolt_fail_memory(e) : 0;
}

void bolt_gguf_align(FILE *stream)
{
	static const char zeros[GGUF_ALIGNMENT];

	fwrite(zeros, 1, (size_t)-ftello(stream) % GGUF_ALIGNMENT, stream);
}
