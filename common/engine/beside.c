/* Looks for a model's drafter and its vision file. */
#include <dirent.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "engine/drafting.h"
#include "engine/viewing.h"
#include "format/hub.h"

struct search {
	const struct bolt_shape *shape;
	char best[BOLT_PATH_MAX];
	size_t depth; /* of its last tap, plus 1 */
};

/* One for a shallower model of the same width would run too, and be no use; so the deepest wins. */
static void try_path(struct search *s, const char *path)
{
	struct bolt_drafter_shape shape;
	struct bolt_error ignored;
	struct bolt_store *store = bolt_store_open(path, &ignored);

	if (store && bolt_drafter_shape_read(&shape, store, s->shape, &ignored) == 0 &&
	    shape.taps[shape.tap_count - 1] >= s->depth) {
		snprintf(s->best, sizeof s->best, "%s", path);
		s->depth = shape.taps[shape.tap_count - 1] + 1;
	}
	bolt_store_close(store);
}

/* Copies get renamed, so every GGUF that is small enough is opened.  Of folders, only those with the name are. */
static void try_folder(struct search *s, const char *folder, const char *except)
{
	struct dirent **entries = NULL;
	const int count = scandir(folder, &entries, NULL, alphasort);
	struct stat about;

	for (int i = 0; i < count; i++) {
		const char *name = entries[i]->d_name, *path = BOLT_PATH(folder, name);
		if (strcmp(name, except) != 0 && stat(path, &about) == 0 &&
		    (S_ISDIR(about.st_mode) ? strcasestr(name, "lilicorr") != NULL
		                            : bolt_ends_with(name, ".gguf") && GIB(about.st_size) < 3))
			try_path(s, path);
		free(entries[i]);
	}
	free(entries);
}

bool bolt_find_drafter(char path[BOLT_PATH_MAX], const char *model, const struct bolt_shape *shape)
{
	char folder[BOLT_PATH_MAX], name[BOLT_PATH_MAX];
	struct search s = { shape };

	snprintf(folder, sizeof folder, "%s", model);
	snprintf(name, sizeof name, "%s", model);
	try_folder(&s, dirname(folder), basename(name));
	if (s.depth == 0 && strcmp(basename(name), bolt_official_files[0].name) == 0 &&
	    bolt_find_download(path, bolt_official_files[2]))
		try_path(&s, path);
	memcpy(path, s.best, sizeof s.best);
	return s.depth > 0;
}

static int is_vision_file(const struct dirent *entry)
{
	return strcasestr(entry->d_name, "mmproj") && bolt_ends_with(entry->d_name, ".gguf");
}

static bool suits(const char *path, uint32_t width, struct bolt_error *why)
{
	struct bolt_store *store = bolt_store_open(path, why);
	struct bolt_vision *v = store ? bolt_vision_open(store, width, why) : NULL;
	const bool opened = v;

	bolt_vision_close(v);
	bolt_store_close(store);
	return opened;
}

/* Of several, the one that has the model's name in its own. */
static void try_for_vision(char *path, const char *folder, const char *name, uint32_t width, struct bolt_error *why)
{
	struct dirent **entries = NULL;
	const int count = scandir(folder, &entries, is_vision_file, alphasort);

	for (int i = 0; i < count; i++) {
		if ((!*path || strstr(entries[i]->d_name, name)) &&
		    suits(BOLT_PATH(folder, entries[i]->d_name), width, why))
			bolt_path_join(path, folder, entries[i]->d_name);
		free(entries[i]);
	}
	free(entries);
}

bool bolt_find_vision(char path[BOLT_PATH_MAX], const char *model, uint32_t width, struct bolt_error *why)
{
	char copies[2][BOLT_PATH_MAX];

	snprintf(copies[0], BOLT_PATH_MAX, "%s", model);
	snprintf(copies[1], BOLT_PATH_MAX, "%s", model);
	const char *folder = dirname(copies[0]), *name = basename(copies[1]);
	bolt_error_set(
	        why,
	        "images and video need a vision file, and no mmproj*.gguf lies beside the model; name one with --vision");
	*path = '\0';
	try_for_vision(path, model, name, width, why);
	if (!*path)
		try_for_vision(path, folder, name, width, why);
	return *path;
}
