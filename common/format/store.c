#include "format/store.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

/* What downloads leave in place of a model.  A real file has a NUL among its first bytes. */
static const char *impostor_of(struct bolt_str start)
{
	if (memchr(start.data, 0, start.size))
		return NULL;
	if (bolt_str_starts(start, "version https://git-lfs"))
		return "a Git LFS pointer";
	start = bolt_skip_bom(start);
	while (start.size && strchr(" \t\r\n", *start.data))
		start = bolt_str_from(start, start.data + 1);
	return bolt_str_starts(start, "<") ? "a web page" : NULL;
}

const struct bolt_mapped *bolt_store_add_file(struct bolt_store *store, const char *path, struct bolt_error *e)
{
	struct bolt_mapped *files = reallocarray(store->files, store->file_count + 1, sizeof *files);

	if (!files) {
		(void)bolt_fail_memory(e);
		return NULL;
	}
	store->files = files;
	if (bolt_file_map(&files[store->file_count], path, e) < 0)
		return NULL;
	const struct bolt_mapped *file = &files[store->file_count++];
	const char *impostor = impostor_of((struct bolt_str){ (const char *)file->data, MIN(file->size, 256) });
	if (impostor)
		bolt_error_set(e, "%s: not a GGUF or a shard, but %s; download it again", path, impostor);
	return impostor ? NULL : file;
}

int bolt_store_reserve(struct bolt_store *store, size_t more, struct bolt_error *e)
{
	struct bolt_tensor *tensors = reallocarray(store->tensors, store->tensor_count + more + 1, sizeof *tensors);

	if (!tensors)
		return bolt_fail_memory(e);
	store->tensors = tensors;
	return 0;
}

int bolt_store_add_tensor(struct bolt_store *store, struct bolt_tensor t, struct bolt_str name, struct bolt_mapped area,
                          uint64_t offset, struct bolt_error *e)
{
	int shown = (int)MIN(name.size, (size_t)200);

	t.count = 1;
	for (size_t i = 0; i < LEN(t.size); i++)
		if (__builtin_mul_overflow(t.count, t.size[i], &t.count) || t.count >> 56)
			return bolt_fail(e, "damaged: tensor %.*s has an impossible shape", shown, name.data);
	if (t.readable && t.size[0] % MAX(bolt_type_info(t.type).weights, 1u))
		return bolt_fail(e, "damaged: the rows of %.*s are not whole %s blocks", shown, name.data, t.type_name);
	t.bytes = t.readable ? bolt_type_bytes(t.type, t.count) : t.bytes;
	if (offset > area.size || t.bytes > area.size - offset)
		return bolt_fail(e, "truncated: the file ends before tensor %.*s does", shown, name.data);
	t.data = area.data + offset;
	if (!(t.name = strndup(name.data, name.size)))
		return bolt_fail_memory(e);
	store->tensors[store->tensor_count++] = t;
	return 0;
}

static int by_name(const void *a, const void *b)
{
	return strcmp(((const struct bolt_tensor *)a)->name, ((const struct bolt_tensor *)b)->name);
}

static int by_address(const void *a, const void *b)
{
	uintptr_t x = (uintptr_t)((const struct bolt_tensor *)a)->data,
	          y = (uintptr_t)((const struct bolt_tensor *)b)->data;

	return (x > y) - (x < y);
}

/* A damaged offset or shape would otherwise go unnoticed, and give wrong answers. */
static int index_tensors(struct bolt_store *store, struct bolt_error *e)
{
	struct bolt_tensor *t = store->tensors;

	qsort(t, store->tensor_count, sizeof *t, by_address);
	for (size_t i = 1; i < store->tensor_count; i++)
		if (t[i].bytes && (uintptr_t)t[i - 1].data + t[i - 1].bytes > (uintptr_t)t[i].data)
			return bolt_fail(e, "%s: damaged: tensors %s and %s overlap", store->path, t[i - 1].name,
			                 t[i].name);
	qsort(t, store->tensor_count, sizeof *t, by_name);
	for (size_t i = 1; i < store->tensor_count; i++)
		if (by_name(&t[i - 1], &t[i]) == 0)
			return bolt_fail(e, "%s: damaged: two tensors are named %s", store->path, t[i].name);
	return 0;
}

bool bolt_names_model_gguf(const char *name)
{
	return bolt_ends_with(name, ".gguf") && !strcasestr(name, "mmproj") && !strcasestr(name, "lilicorr");
}

static int find_only_gguf(struct bolt_store *store, const char *folder, struct bolt_error *e)
{
	DIR *list = opendir(folder);
	size_t found = 0;

	for (const struct dirent *entry; list && (entry = readdir(list));) {
		if (!bolt_names_model_gguf(entry->d_name) || bolt_gguf_part(entry->d_name, &(unsigned){ 0 }) > 1)
			continue;
		bolt_path_join(store->path, folder, entry->d_name);
		found++;
	}
	if (list)
		closedir(list);
	if (found == 1)
		return 0;
	return bolt_fail(e, "%s: %s", folder,
	                 found ? "it holds several GGUFs; name one" : "it holds neither a config.json nor a GGUF");
}

static int read_store(struct bolt_store *store, const char *path, struct bolt_error *e)
{
	snprintf(store->path, sizeof store->path, "%s", path);
	if (bolt_file_exists(BOLT_PATH(path, "config.json")))
		return bolt_safetensors_read(store, e);
	if (bolt_ends_with(path, ".safetensors"))
		return bolt_fail(e, "%s: name the folder that holds this file and its config.json", path);
	if (bolt_is_folder(path) && find_only_gguf(store, path, e) < 0)
		return -1;
	return bolt_gguf_read(store, e);
}

struct bolt_store *bolt_store_open(const char *path, struct bolt_error *e)
{
	struct bolt_store *store = bolt_alloc(1, sizeof *store, e);

	if (store && bolt_store_reserve(store, 0, e) == 0 && read_store(store, path, e) == 0 &&
	    index_tensors(store, e) == 0)
		return store;
	bolt_store_close(store);
	return NULL;
}

void bolt_store_close(struct bolt_store *store)
{
	if (!store)
		return;
	for (size_t i = 0; i < store->tensor_count; i++)
		free(store->tensors[i].name);
	for (size_t i = 0; i < store->file_count; i++)
		bolt_file_unmap(&store->files[i]);
	json_decref(store->config);
	free(store->gguf.keys);
	free(store->tensors);
	free(store->files);
	free(store);
}

void bolt_store_release(const struct bolt_store *store)
{
	for (size_t i = 0; i < store->file_count; i++)
		bolt_file_release(store->files[i], false);
}

bool bolt_store_has_file(const struct bolt_store *store, const char *path)
{
	struct stat about;

	for (size_t i = stat(path, &about) == 0 ? store->file_count : 0; i--;)
		if (store->files[i].device == about.st_dev && store->files[i].inode == about.st_ino)
			return true;
	return store->config && (bolt_ends_with(path, ".json") || bolt_ends_with(path, ".jinja"));
}

const struct bolt_tensor *bolt_store_find(const struct bolt_store *store, const char *name)
{
	const struct bolt_tensor wanted = { .name = (char *)name };

	return bsearch(&wanted, store->tensors, store->tensor_count, sizeof wanted, by_name);
}
