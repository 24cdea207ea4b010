/*
 * Models by name.  They are kept in Hugging Face's own cache, so that what its tools have downloaded is ours too:
 * models--OWNER--NAME holds blobs/DIGEST, links to those in snapshots/COMMIT, and the commit in refs/main.
 */
#pragma once

#include "format/file.h"

struct bolt_hub_file {
	char repository[200], commit[41], name[256];
	char digest[65]; /* SHA-256, or for a small file the SHA-1 of its Git blob */
	uint64_t size;
};

/* What the name "bolt" stands for: the model, its vision file and its drafter. */
extern const struct bolt_hub_file bolt_official_files[3];

/* Splits OWNER/NAME or OWNER/NAME:FILE.  False if it is neither. */
bool bolt_hub_parse(struct bolt_hub_file *f, const char *name);

/* Whether a file's name, which may come from a server, stays inside its snapshot and needs no escaping. */
bool bolt_hub_name_is_safe(const char *name);

/* The path of `part`, such as "blobs", in the repository's folder of the cache, then "/" and `name`. */
const char *bolt_hub_path(char path[BOLT_PATH_MAX], const struct bolt_hub_file *f, const char *part, const char *name);
const char *bolt_hub_snapshot_path(char path[BOLT_PATH_MAX], const struct bolt_hub_file *f);

/* Appends $HF_HOME, or its default. */
void bolt_hub_home(struct bolt_text *path);

/* Looks at the commit that f names, if it does, and then at the one last downloaded. */
bool bolt_find_download(char path[BOLT_PATH_MAX], struct bolt_hub_file f);

/* The path of the model that a user named: itself if it exists, or else a download.  NULL names the default model. */
int bolt_locate_model(char path[BOLT_PATH_MAX], const char *name, struct bolt_error *e);

/* The store at that path. */
struct bolt_store *bolt_open_named(const char *name, struct bolt_error *e);

/* Downloads what is missing of the named model, and checks it.  In pull.c, the only user of the network. */
int bolt_pull(const char *name, struct bolt_error *e);
