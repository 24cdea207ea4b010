/* Describes a file.  Names and strings go through JSON, which escapes whatever a terminal would obey. */
#include <stdlib.h>

#include "convert/convert.h"
#include "text/utf8.h"

enum { LONGEST_LIST = 1024, LONGEST_LINE = 100 };

static json_t *value_of(const struct bolt_gguf_key *key, size_t index, const uint8_t **cursor)
{
	const double number = bolt_gguf_number(key, index);

	if (key->type == GGUF_STRING)
		return bolt_json_text(bolt_gguf_next_string(cursor));
	if (key->type == GGUF_BOOL)
		return json_boolean(number != 0);
	if (key->type == GGUF_F32 || key->type == GGUF_F64 || fabs(number) > 0x1p62)
		return isfinite(number) ? json_real(number) : json_null();
	return json_integer((json_int_t)number);
}

static json_t *keys_of(const struct bolt_gguf *g)
{
	json_t *keys = json_object();

	for (const struct bolt_gguf_key *key = g->keys; key < g->keys + g->key_count; key++) {
		const uint8_t *cursor = key->data;
		json_t *name = bolt_json_text(key->name);
		json_t *value = !key->array                 ? value_of(key, 0, &cursor)
		                : key->count > LONGEST_LIST ? json_pack("{sI}", "count", (json_int_t)key->count)
		                                            : json_array();
		for (size_t i = 0; json_is_array(value) && i < key->count; i++)
			json_array_append_new(value, value_of(key, i, &cursor));
		json_object_set_new(keys, json_string_value(name), value);
		json_decref(name);
	}
	return keys;
}

static void add_to(json_t *sums, const char *name, uint64_t more)
{
	json_object_set_new(sums, name,
	                    json_integer(json_integer_value(json_object_get(sums, name)) + (json_int_t)more));
}

static json_t *describe(const struct bolt_store *store)
{
	json_t *tensors = json_array(), *types = json_object();

	for (const struct bolt_tensor *t = store->tensors; t < store->tensors + store->tensor_count; t++) {
		json_t *shape = json_array();
		size_t rank = LEN(t->size);
		while (rank > 1 && t->size[rank - 1] == 1)
			rank--;
		for (size_t i = 0; i < rank; i++)
			json_array_append_new(shape, json_integer((json_int_t)t->size[i]));
		json_array_append_new(tensors,
		                      json_pack("{so ss so sI}", "name", bolt_json_text(bolt_str(t->name)), "type",
		                                t->type_name, "shape", shape, "bytes", (json_int_t)t->bytes));
		if (!json_object_get(types, t->type_name))
			json_object_set_new(types, t->type_name, json_object());
		add_to(json_object_get(types, t->type_name), "tensors", 1);
		add_to(json_object_get(types, t->type_name), "bytes", t->bytes);
	}
	return json_pack("{so so so}", "keys", store->config ? json_incref(store->config) : keys_of(&store->gguf),
	                 "tensors", tensors, "types", types);
}

struct line {
	char text[LONGEST_LINE + 3];
	size_t size;
};

/* It stops the encoder when the line is full, for a value may take gigabytes. */
static int add_to_line(const char *bytes, size_t size, void *context)
{
	struct line *line = context;

	size = MIN(size, sizeof line->text - line->size);
	memcpy(line->text + line->size, bytes, size);
	line->size += size;
	return line->size < sizeof line->text ? 0 : -1;
}

/* A name goes without its quotes. */
static void print_cut(FILE *to, const json_t *value, bool name, int width)
{
	struct line line = { "" };

	json_dump_callback(value, add_to_line, &line, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(7));
	const int size = MAX((int)line.size - 2 * name, 0);
	fprintf(to, "%-*.*s%s", width, MIN(size, LONGEST_LINE), line.text + name, size > LONGEST_LINE ? "..." : "");
}

static json_int_t count_of(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

static void print_text(FILE *to, const json_t *about)
{
	const char *key;
	json_t *value;
	size_t index;

	json_object_foreach(json_object_get(about, "keys"), key, value) {
		json_t *name = json_string(key);
		print_cut(to, name, true, 52);
		fputc(' ', to);
		print_cut(to, value, false, 0);
		fputc('\n', to);
		json_decref(name);
	}
	fputc('\n', to);
	json_array_foreach(json_object_get(about, "tensors"), index, value) {
		print_cut(to, json_object_get(value, "name"), true, 52);
		fprintf(to, " %-8s ", json_string_value(json_object_get(value, "type")));
		print_cut(to, json_object_get(value, "shape"), false, 20);
		fprintf(to, " %12lld\n", count_of(value, "bytes"));
	}
	fputc('\n', to);
	json_object_foreach(json_object_get(about, "types"), key, value)
		fprintf(to, "%-8s %7lld tensors %15lld bytes %8.2f GiB\n", key, count_of(value, "tensors"),
		        count_of(value, "bytes"), GIB(count_of(value, "bytes")));
}

int bolt_print_info(FILE *to, const struct bolt_store *store, bool json, struct bolt_error *e)
{
	json_t *about = describe(store);

	if (!about)
		return bolt_fail_memory(e);
	if (json) {
		json_dumpf(about, to, JSON_COMPACT | JSON_REAL_PRECISION(9));
		fputc('\n', to);
	} else {
		print_text(to, about);
	}
	json_decref(about);
	return 0;
}
