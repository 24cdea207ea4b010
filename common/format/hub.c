#include "format/hub.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/config.h"
#include "format/store.h"

#define BOLT "NVIDIA-Nemotron-3.5-Bolt-74B-A9B-24GB"
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.+"

const struct bolt_hub_file bolt_official_files[3] = {
	{ "nvidia/" BOLT "-GGUF", "e0fecb69cb3e5e4c5e8a056fa2aec98c78e91246", BOLT ".gguf",
	  "91d63363e782c8a3d5f4be42816eba8e0d42dd2530bd07a7d0d2dc440599af75", 22018326528 },
	{ "nvidia/" BOLT "-GGUF", "e0fecb69cb3e5e4c5e8a056fa2aec98c78e91246", "mmproj-" BOLT ".gguf",
	  "0ee891eadc7bf0cae6289b249c74eb1ef420534351f6ef8b64d49f0ca6a926b0", 1733692736 },
	{ "nvidia/" BOLT "-LiLiCorr-GGUF", "f640c389aa24ddbe13150ef8753495446a488858", BOLT "-LiLiCorr.gguf",
	  "080e1ea41c9562a7804dbf30c6fbd4d17e216c6b8ff666f88e6edb1816010194", 998242560 },
};

bool bolt_hub_name_is_safe(const char *name)
{
	for (size_t size; (size = strspn(name, NAME_LETTERS)) && *name != '.'; name += size + 1)
		if (name[size] != '/')
			return name[size] == '\0';
	return false;
}

bool bolt_hub_parse(struct bolt_hub_file *f, const char *name)
{
	size_t size = strcspn(name, ":");
	const char *file = name + size + (name[size] == ':');

	*f = (struct bolt_hub_file){ 0 };
	if (size >= sizeof f->repository || strlen(file) >= sizeof f->name)
		return false;
	memcpy(f->repository, name, size);
	memcpy(f->name, file, strlen(file));
	const char *slash = strchr(f->repository, '/');
	return slash && !strchr(slash + 1, '/') && bolt_hub_name_is_safe(f->repository) &&
	       !bolt_ends_with(f->repository, ".gguf") && (!*file || bolt_hub_name_is_safe(file));
}

void bolt_hub_home(struct bolt_text *path)
{
	const char *set = getenv("HF_HOME");

	if (set && *set) {
		bolt_text_put(path, set);
	} else {
		bolt_user_folder(path, "XDG_CACHE_HOME", ".cache");
		bolt_text_put(path, "/huggingface");
	}
}

const char *bolt_hub_path(char path[BOLT_PATH_MAX], const struct bolt_hub_file *f, const char *part, const char *name)
{
	const char *set = getenv("HF_HUB_CACHE");
	struct bolt_text folder = { 0 };
	int owner = (int)strcspn(f->repository, "/");

	if (set && *set) {
		bolt_text_put(&folder, set);
	} else {
		bolt_hub_home(&folder);
		bolt_text_put(&folder, "/hub");
	}
	bolt_text_printf(&folder, "/models--%.*s--%s/%s", owner, f->repository, f->repository + owner + 1, part);
	bolt_path_join(path, folder.failed ? "/dev/null" : folder.data, name);
	bolt_text_free(&folder);
	return path;
}

const char *bolt_hub_snapshot_path(char path[BOLT_PATH_MAX], const struct bolt_hub_file *f)
{
	return bolt_hub_path(path, f, "snapshots", BOLT_PATH(f->commit, f->name));
}

bool bolt_find_download(char path[BOLT_PATH_MAX], struct bolt_hub_file f)
{
	if (*f.commit && bolt_file_exists(bolt_hub_snapshot_path(path, &f)))
		return true;
	FILE *ref = fopen(bolt_hub_path(path, &f, "refs", "main"), "re");
	if (!ref)
		return false;
	bool known = fscanf(ref, "%40[0-9a-f]", f.commit) == 1;
	fclose(ref);
	return known && bolt_file_exists(bolt_hub_snapshot_path(path, &f));
}

static int locate(char path[BOLT_PATH_MAX], const char *name, struct bolt_error *e)
{
	struct bolt_hub_file f = bolt_official_files[0];
	bool official = strcasecmp(name, "bolt") == 0;

	/* "bolt" is the model even beside a checkout of this project, which has the same name. */
	if (!official && bolt_file_exists(name)) {
		snprintf(path, BOLT_PATH_MAX, "%s", name);
		return 0;
	}
	int problem = errno;
	if (!official && !bolt_hub_parse(&f, name))
		return bolt_fail(e, "%s: %s", name, strerror(problem));
	if (!bolt_find_download(path, f))
		return bolt_fail(e, "%s: no such file, and not downloaded; try: bolt-convert --pull %s", name, name);
	return 0;
}

int bolt_locate_model(char path[BOLT_PATH_MAX], const char *name, struct bolt_error *e)
{
	struct bolt_text usual = { 0 };
	int status = !name && bolt_default_model(&usual, e) < 0 ? -1 : locate(path, name ? name : usual.data, e);

	bolt_text_free(&usual);
	return status;
}

struct bolt_store *bolt_open_named(const char *name, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	return bolt_locate_model(path, name, e) < 0 ? NULL : bolt_store_open(path, e);
}
