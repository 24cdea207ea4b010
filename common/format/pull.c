/* Works out which files a model's name stands for, and puts them in the cache. */
#include <err.h>
#include <errno.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "format/blob.h"
#include "format/store.h"

/* Asks for the digest and the size.  The first answer has them for a large file, and the last for a small one. */
static int describe(struct bolt_http *h, struct bolt_hub_file *f, const char *url_path, struct bolt_error *e)
{
	struct bolt_http_request r = { url_path, .head = true };

	if (bolt_http_send(h, &r, e) < 0)
		return -1;
	r.follow = r.status >= 300 && !r.linked_size;
	if (r.follow && bolt_http_send(h, &r, e) < 0)
		return -1;
	const char *digest = *r.linked_etag ? r.linked_etag : r.etag;
	if (strlen(digest) != 40 && strlen(digest) != 64)
		return bolt_fail(e, "the hub gave no checksum");
	memcpy(f->digest, digest, strlen(digest) + 1);
	f->size = r.linked_size ? r.linked_size : r.size;
	return 0;
}

static bool is_whole(const char *path, uint64_t size)
{
	struct stat about;

	return stat(path, &about) == 0 && (uint64_t)about.st_size == size;
}

static int link_blob(const struct bolt_hub_file *f, const char *link, struct bolt_error *e)
{
	struct bolt_text target = { 0 };

	for (const char *slash = f->name; (slash = strchr(slash + 1, '/'));)
		bolt_text_put(&target, "../");
	bolt_text_printf(&target, "../../blobs/%s", f->digest);
	unlink(link);
	int status =
	        target.failed || symlink(target.data, link) < 0 ? bolt_fail(e, "%s: %s", link, strerror(errno)) : 0;
	bolt_text_free(&target);
	return status;
}

static int fetch_file(struct bolt_http *h, struct bolt_hub_file *f, struct bolt_error *e)
{
	char url_path[BOLT_PATH_MAX], blob[BOLT_PATH_MAX], link[BOLT_PATH_MAX];

	snprintf(url_path, sizeof url_path, "%s/resolve/%s/%s", f->repository, f->commit, f->name);
	if (!*f->digest && describe(h, f, url_path, e) < 0)
		return -1;
	if (is_whole(bolt_hub_snapshot_path(link, f), f->size))
		return 0;
	if (!is_whole(bolt_hub_path(blob, f, "blobs", f->digest), f->size)) {
		if (f->size >= 1000000 && isatty(STDERR_FILENO))
			warnx("fetching %s, %.0f MB", f->name, (double)f->size / 1e6);
		if (bolt_make_parents(blob, 0777, e) < 0 || bolt_blob_fetch(h, f, url_path, blob, e) < 0)
			return -1;
	}
	return bolt_make_parents(link, 0777, e) < 0 ? -1 : link_blob(f, link, e);
}

static int fetch(struct bolt_http *h, struct bolt_hub_file f, struct bolt_error *e)
{
	return fetch_file(h, &f, e) < 0 ? bolt_fail_in(e, "%s", f.name) : 0;
}

/* With the other parts, if it is one of a split GGUF. */
static int fetch_parts(struct bolt_http *h, struct bolt_hub_file f, struct bolt_error *e)
{
	unsigned count = 0;

	if (!bolt_gguf_part(f.name, &count))
		return fetch(h, f, e);
	for (; count; count--) {
		bolt_gguf_name_part(f.name, count);
		if (fetch(h, f, e) < 0)
			return -1;
	}
	return 0;
}

static int gather(void *text, const char *bytes, size_t size, struct bolt_error *e)
{
	bolt_text_add(text, bytes, size);
	return ((struct bolt_text *)text)->size > BOLT_MAX_INPUT ? bolt_fail(e, "the hub's list of files is too long")
	                                                         : 0;
}

/* The hub's description of the repository.  It fills in the commit. */
static json_t *look_up(struct bolt_http *h, struct bolt_hub_file *f, struct bolt_error *e)
{
	struct bolt_text body = { 0 };
	struct bolt_http_request r = { BOLT_PATH("api/models", f->repository), .follow = true, .receive = gather,
		                       .context = &body };
	json_t *about = bolt_http_send(h, &r, e) < 0 ? NULL : bolt_json_parse(bolt_text_str(&body), e);
	struct bolt_str commit = bolt_json_str(json_object_get(about, "sha"));

	bolt_text_free(&body);
	if (about && (commit.size != 40 || strspn(commit.data, "0123456789abcdef") != 40)) {
		bolt_error_set(e, "the hub named no commit");
		json_decref(about);
		return NULL;
	}
	memcpy(f->commit, commit.data, commit.size);
	return about;
}

static bool names_shard(const char *name)
{
	return strncmp(name, "model", 5) == 0 && bolt_ends_with(name, ".safetensors") && !strchr(name, '/');
}

static bool names_checkpoint_part(const char *name)
{
	static const char *const parts[] = { "config.json",    "generation_config.json", "model.safetensors.index.json",
		                             "tokenizer.json", "tokenizer_config.json",  "chat_template.jinja" };

	for (size_t i = 0; i < LEN(parts); i++)
		if (strcmp(name, parts[i]) == 0)
			return true;
	return names_shard(name);
}

static const char *file_name(const json_t *files, size_t index)
{
	return bolt_json_str(json_object_get(json_array_get(files, index), "rfilename")).data;
}

/* The checkpoint if there is one, or else the only GGUF. */
static int fetch_model(struct bolt_http *h, struct bolt_hub_file f, const json_t *files, struct bolt_error *e)
{
	size_t shards = 0, ggufs = 0;
	const char *example = NULL;

	for (size_t i = 0; i < json_array_size(files); i++) {
		shards += names_shard(file_name(files, i));
		if (bolt_names_model_gguf(file_name(files, i)) &&
		    bolt_gguf_part(file_name(files, i), &(unsigned){ 0 }) <= 1 && ggufs++ == 0)
			example = file_name(files, i);
	}
	if (!shards && !ggufs)
		return bolt_fail(e, "it holds neither safetensors nor a GGUF");
	if (!shards && ggufs > 1)
		return bolt_fail(e, "it holds %zu GGUFs; choose one, as in %s:%s", ggufs, f.repository, example);
	for (size_t i = 0; i < json_array_size(files); i++) {
		const char *name = file_name(files, i);
		if (shards ? !names_checkpoint_part(name) : !bolt_names_model_gguf(name))
			continue;
		if (!bolt_hub_name_is_safe(name) || strlen(name) >= sizeof f.name)
			return bolt_fail(e, "the hub lists a file with an unusable name: %s", name);
		memcpy(f.name, name, strlen(name) + 1);
		if (fetch(h, f, e) < 0)
			return -1;
	}
	return 0;
}

/* Last of all, so that a name never leads to half a model. */
static int record_commit(const struct bolt_hub_file *f, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];
	struct bolt_new_file ref;

	if (bolt_make_parents(bolt_hub_path(path, f, "refs", "main"), 0777, e) < 0 ||
	    bolt_new_file_open(&ref, path, e) < 0)
		return -1;
	fputs(f->commit, ref.stream);
	return bolt_new_file_close(&ref, 0, e);
}

static int pull_repository(struct bolt_http *h, const char *name, struct bolt_error *e)
{
	struct bolt_hub_file f;

	if (!bolt_hub_parse(&f, name))
		return bolt_fail(e, "expected bolt, OWNER/NAME or OWNER/NAME:FILE");
	json_t *about = look_up(h, &f, e);
	if (!about)
		return -1;
	int status = *f.name ? fetch_parts(h, f, e) : fetch_model(h, f, json_object_get(about, "siblings"), e);
	json_decref(about);
	return status < 0 ? -1 : record_commit(&f, e);
}

int bolt_pull(const char *name, struct bolt_error *e)
{
	struct bolt_http h;
	int status = bolt_http_open(&h, e);

	if (strcasecmp(name, "bolt") == 0)
		for (size_t i = 0; status == 0 && i < LEN(bolt_official_files); i++)
			status = fetch(&h, bolt_official_files[i], e);
	else if (status == 0)
		status = pull_repository(&h, name, e);
	bolt_http_close(&h);
	return status < 0 ? bolt_fail_in(e, "%s", name) : 0;
}
