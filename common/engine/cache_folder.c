/*
 * Snapshots on disk.  A file is named KEY-HASH.snapshot, for what made it and for its tokens.  It holds a header, the
 * tokens, the state and the pages.  Files are disposable: one that cannot be used is removed.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "engine/cache.h"

#define SUFFIX ".snapshot"

enum {
	LAYOUT = 1,         /* of the file, and of every back end's state and pages */
	LEAST_TOKENS = 128, /* beyond a snapshot that is there already: fewer are read as soon as a file is */
};

struct header {
	uint64_t key, tokens, checksum; /* of all that follows, each part seeded by the last */
};

struct bolt_filed {
	struct bolt_filed *next;
	struct bolt_ids tokens;
};

static uint64_t hash(uint64_t seed, const void *bytes, size_t size)
{
	return XXH3_64bits_withSeed(bytes, size, seed);
}

/* Reading the whole file would take as long as loading it, so its time and a little of each tensor stand for it. */
static uint64_t hash_store(uint64_t key, const struct bolt_store *store)
{
	struct stat about;

	if (store && stat(store->path, &about) == 0 && S_ISREG(about.st_mode))
		key = hash(key, &about.st_mtim, sizeof about.st_mtim);
	for (size_t i = 0; store && i < store->tensor_count; i += 1 + store->tensor_count / 1024) {
		const struct bolt_tensor *t = &store->tensors[i];
		key = hash(hash(key, t->size, sizeof t->size), t->data + t->bytes / 2, MIN(t->bytes / 2, 256));
	}
	return key;
}

static uint64_t key_of(const struct bolt_engine *engine)
{
	char maker[256];
	const int size = snprintf(maker, sizeof maker, "%s %d %s %.16s %zu %zu", BOLT_VERSION, LAYOUT,
	                          engine->ops->name, engine->options.kernels ? engine->options.kernels : "",
	                          engine->plan.snapshot_bytes, engine->model->page_bytes);
	const uint64_t key = hash(hash(0, maker, (size_t)size), &engine->model->shape, sizeof engine->model->shape);

	return hash_store(hash_store(key, engine->store), engine->drafter_store);
}

static const char *path_of(char path[BOLT_PATH_MAX], const struct bolt_cache *c, const struct bolt_ids *tokens)
{
	snprintf(path, BOLT_PATH_MAX, "%s/%016" PRIx64 "-%016" PRIx64 SUFFIX, c->options.folder, c->key,
	         hash(0, tokens->data, tokens->count * sizeof *tokens->data));
	return path;
}

static size_t file_bytes(const struct bolt_cache *c, size_t tokens)
{
	return sizeof(struct header) + tokens * sizeof(int32_t) + c->engine->plan.snapshot_bytes +
	       howmany(tokens, BOLT_PAGE_TOKENS) * c->engine->model->page_bytes;
}

static void remember(struct bolt_cache *c, const int32_t *tokens, size_t count)
{
	struct bolt_filed *f = calloc(1, sizeof *f);

	if (!f)
		return;
	bolt_ids_add(&f->tokens, tokens, count);
	f->next = c->files;
	c->files = f;
}

static void forget(struct bolt_filed **at)
{
	struct bolt_filed *f = *at;

	*at = f->next;
	bolt_ids_free(&f->tokens);
	free(f);
}

/* NULL unless its header and its size are right. */
static const struct header *map(const struct bolt_cache *c, struct bolt_mapped *file, const char *path)
{
	if (bolt_file_map(file, path, &(struct bolt_error){ "" }) < 0 || file->size < sizeof(struct header))
		return NULL;
	const struct header *h = (const struct header *)file->data;
	return h->key == c->key && h->tokens && h->tokens < file->size && file->size == file_bytes(c, h->tokens) ? h
	                                                                                                         : NULL;
}

/* Finished or not: one that was being written when its program died is ours too. */
static int is_ours(const struct dirent *entry)
{
	return strspn(entry->d_name, "0123456789abcdef-") == 33 &&
	       strncmp(entry->d_name + 33, SUFFIX, strlen(SUFFIX)) == 0;
}

/* Removes the files, of any model, that were used longest ago, until `bytes` more fit. */
static void make_room(const struct bolt_cache *c, size_t bytes)
{
	for (bool removed = true; removed;) {
		struct dirent **entries = NULL;
		const int count = scandir(c->options.folder, &entries, is_ours, NULL);
		char oldest[BOLT_PATH_MAX] = "";
		double earliest = INFINITY;
		size_t total = bytes;
		for (int i = 0; i < count; i++) {
			const char *path = BOLT_PATH(c->options.folder, entries[i]->d_name);
			struct stat about = { 0 };
			lstat(path, &about);
			const double used = (double)about.st_mtim.tv_sec + 1e-9 * (double)about.st_mtim.tv_nsec;
			total += (size_t)about.st_size;
			if (used < earliest)
				memcpy(oldest, path, sizeof oldest);
			earliest = fmin(earliest, used);
			free(entries[i]);
		}
		free(entries);
		removed = total > c->options.folder_bytes && unlink(oldest) == 0;
	}
}

int bolt_folder_open(struct bolt_cache *c, struct bolt_error *e)
{
	const char *folder = c->options.folder;
	struct dirent **entries = NULL;
	struct stat about;

	if (bolt_make_parents(BOLT_PATH(folder, "file"), 0700, e) < 0)
		return -1;
	if (stat(folder, &about) < 0 || access(folder, R_OK | W_OK | X_OK) < 0)
		return bolt_fail(e, "%s: %s", folder, strerror(errno));
	if (!S_ISDIR(about.st_mode) || about.st_uid != geteuid() || about.st_mode & S_IWOTH)
		return bolt_fail(
		        e, "%s: a cache holds prompts, so it must be a folder of yours that not everyone can write",
		        folder);
	c->key = key_of(c->engine);
	make_room(c, 0);

	const int count = scandir(folder, &entries, is_ours, NULL);
	for (int i = 0; i < count; i++) {
		const char *path = BOLT_PATH(folder, entries[i]->d_name);
		struct bolt_mapped file = { 0 };
		if (strtoull(entries[i]->d_name, NULL, 16) == c->key && bolt_ends_with(path, SUFFIX)) {
			const struct header *h = map(c, &file, path);
			if (h)
				remember(c, (const int32_t *)(h + 1), h->tokens);
			else
				unlink(path);
		}
		bolt_file_unmap(&file);
		free(entries[i]);
	}
	free(entries);
	return 0;
}

void bolt_folder_close(struct bolt_cache *c)
{
	while (c->files)
		forget(&c->files);
}

static struct bolt_filed **longest(struct bolt_cache *c, const struct bolt_ids *tokens, size_t *most)
{
	struct bolt_filed **best = NULL;

	for (struct bolt_filed **at = &c->files; *at; at = &(*at)->next) {
		const size_t usable = bolt_cache_usable(c, &(*at)->tokens, tokens);
		best = usable > *most ? at : best;
		*most = MAX(usable, *most);
	}
	return best;
}

static void put(FILE *stream, struct header *h, const void *bytes, size_t size)
{
	h->checksum = hash(h->checksum, bytes, size);
	if (size)
		fwrite(bytes, 1, size, stream);
}

void bolt_folder_save(struct bolt_cache *c, const struct bolt_snapshot *s)
{
	struct header h = { c->key, s->tokens.count };
	char path[BOLT_PATH_MAX];
	struct bolt_new_file f;
	struct bolt_error e;
	size_t filed = 0;

	for (struct bolt_filed **at;
	     (at = longest(c, &s->tokens, &filed)) && !bolt_file_exists(path_of(path, c, &(*at)->tokens)); filed = 0)
		forget(at);
	if (h.tokens < filed + LEAST_TOKENS || file_bytes(c, h.tokens) > c->options.folder_bytes)
		return;
	make_room(c, file_bytes(c, h.tokens));
	int status = bolt_new_file_open_as(&f, path_of(path, c, &s->tokens), 0600, &e);
	if (status == 0) {
		fwrite(&h, sizeof h, 1, f.stream);
		put(f.stream, &h, s->tokens.data, h.tokens * sizeof *s->tokens.data);
		put(f.stream, &h, s->state, c->engine->plan.snapshot_bytes);
		for (size_t i = 0; i < howmany(h.tokens, BOLT_PAGE_TOKENS); i++)
			put(f.stream, &h, s->pages[i]->bytes, c->engine->model->page_bytes);
		if (fseeko(f.stream, 0, SEEK_SET) == 0)
			fwrite(&h, sizeof h, 1, f.stream);
		status = bolt_new_file_close(&f, 0, &e);
	}
	if (status == 0)
		remember(c, s->tokens.data, h.tokens);
	else
		warnx("a snapshot was not kept: %s", e.text);
}

static bool restore(struct bolt_cache *c, struct bolt_sequence *s, const struct header *h, struct bolt_ids tokens)
{
	const size_t state_bytes = c->engine->plan.snapshot_bytes, page_bytes = c->engine->model->page_bytes;
	const char *state = (const char *)(h + 1) + h->tokens * sizeof *tokens.data, *pages = state + state_bytes;
	uint64_t checksum = hash(hash(0, h + 1, h->tokens * sizeof *tokens.data), state, state_bytes);

	for (size_t i = 0; i < howmany(h->tokens, BOLT_PAGE_TOKENS); i++)
		checksum = hash(checksum, pages + i * page_bytes, page_bytes);
	if (checksum != h->checksum ||
	    bolt_cache_usable(c, &(struct bolt_ids){ (int32_t *)(h + 1), h->tokens }, &tokens) != tokens.count)
		return false;
	bolt_cache_restore_state(c, s, state, tokens);
	for (size_t i = 0; i < howmany(tokens.count, BOLT_PAGE_TOKENS); i++)
		bolt_cache_restore_page(c, s, i, pages + i * page_bytes);
	return true;
}

bool bolt_folder_resume(struct bolt_cache *c, struct bolt_sequence *s, struct bolt_ids tokens, size_t least)
{
	char path[BOLT_PATH_MAX];

	for (;;) {
		size_t most = least;
		struct bolt_filed **at = longest(c, &tokens, &most);
		struct bolt_mapped file = { 0 };
		if (!at)
			return false;
		const struct header *h = map(c, &file, path_of(path, c, &(*at)->tokens));
		const bool restored = h && restore(c, s, h, (struct bolt_ids){ tokens.data, most });
		bolt_file_unmap(&file);
		if (restored) {
			utimensat(AT_FDCWD, path, NULL, 0);
			return true;
		}
		unlink(path);
		forget(at);
	}
}
