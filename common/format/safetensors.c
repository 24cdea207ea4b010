/* Reads a checkpoint folder: config.json, and model.safetensors or the shards that its index names. */
#include <stdlib.h>

#include "format/store.h"

static int read_tensor(struct bolt_store *store, const char *name, const json_t *entry, struct bolt_mapped area,
                       struct bolt_error *e)
{
	static const enum bolt_type floats[] = { BOLT_F32, BOLT_F16, BOLT_BF16 };
	static const char *const packed[] = { "U8", "I8", "F8_E4M3", "I16", "I32", "I64" };
	struct bolt_tensor t = { .size = { 1, 1, 1, 1 }, .type_name = "unknown" };
	json_t *shape;
	json_int_t from, to;
	const char *dtype;
	size_t count = 1;

	if (json_unpack((json_t *)entry, "{s:s, s:o, s:[II]}", "dtype", &dtype, "shape", &shape, "data_offsets", &from,
	                &to) < 0 ||
	    !json_is_array(shape) || from < 0 || to < from)
		return bolt_fail(e, "damaged: the entry of tensor %s is malformed", name);
	for (size_t i = 0; i < LEN(floats); i++) {
		if (strcmp(dtype, bolt_type_info(floats[i]).name) != 0)
			continue;
		t.type = floats[i];
		t.type_name = bolt_type_info(t.type).name;
		t.readable = true;
	}
	for (size_t i = 0, rank = json_array_size(shape); i < rank; i++) {
		size_t size = (size_t)json_integer_value(json_array_get(shape, rank - 1 - i));
		t.size[MIN(i, LEN(t.size) - 1)] *= size;
		count *= size;
	}
	for (size_t i = 0; i < LEN(packed); i++) {
		if (strcmp(dtype, packed[i]) != 0)
			continue;
		t.type_name = packed[i];
		t.bytes = count * (strtoul(dtype + 1, NULL, 10) / 8);
	}
	if ((t.readable || t.bytes) && (t.readable ? bolt_type_bytes(t.type, count) : t.bytes) != (size_t)(to - from))
		return bolt_fail(e, "damaged: the shape of tensor %s does not match its bytes", name);
	return bolt_store_add_tensor(store, t, bolt_str(name), area, (uint64_t)from, e);
}

static int read_header(struct bolt_store *store, struct bolt_mapped file, struct bolt_error *e)
{
	uint64_t size = UINT64_MAX;
	const char *name;
	json_t *entry;

	if (file.size >= sizeof size)
		memcpy(&size, file.data, sizeof size);
	if (size > BOLT_MAX_INPUT || size > file.size - sizeof size)
		return bolt_fail(e, "truncated, or not a safetensors file");
	json_t *header = bolt_json_parse((struct bolt_str){ (const char *)file.data + sizeof size, size }, e);
	if (!header)
		return bolt_fail_in(e, "damaged header");
	const struct bolt_mapped area = { file.data + sizeof size + size, file.size - sizeof size - size };
	int status = bolt_store_reserve(store, json_object_size(header), e);
	json_object_foreach(header, name, entry)
		if (status == 0 && strcmp(name, "__metadata__") != 0)
			status = read_tensor(store, name, entry, area, e);
	json_decref(header);
	return status;
}

static int read_shard(struct bolt_store *store, const char *name, struct bolt_error *e)
{
	const char *path = BOLT_PATH(store->path, name);
	const struct bolt_mapped *file = bolt_store_add_file(store, path, e);

	if (!file)
		return -1;
	return read_header(store, *file, e) < 0 ? bolt_fail_in(e, "%s", path) : 0;
}

static int read_shards(struct bolt_store *store, const char *path, struct bolt_error *e)
{
	json_t *index = bolt_json_load(path, e), *seen = json_object(), *shard;
	int status = index ? 0 : -1;
	const char *tensor;

	json_object_foreach(json_object_get(index, "weight_map"), tensor, shard) {
		const char *name = json_string_value(shard);
		if (!name || strchr(name, '/'))
			status = bolt_fail(e, "%s: the shard of %s is not a file of this folder", path, tensor);
		else if (!json_object_get(seen, name))
			status = json_object_set_new(seen, name, json_true()) ? bolt_fail_memory(e)
			                                                      : read_shard(store, name, e);
		if (status < 0)
			break;
	}
	json_decref(seen);
	json_decref(index);
	return status;
}

int bolt_safetensors_read(struct bolt_store *store, struct bolt_error *e)
{
	const char *index = BOLT_PATH(store->path, "model.safetensors.index.json");

	if (!(store->config = bolt_json_load(BOLT_PATH(store->path, "config.json"), e)))
		return -1;
	return bolt_file_exists(index) ? read_shards(store, index, e) : read_shard(store, "model.safetensors", e);
}
