/* Whole files: mapped, read, or replaced in one step. */
#pragma once

#include <stdio.h>

#include "base/list.h"

struct bolt_mapped {
	const uint8_t *data;
	size_t size;
	dev_t device; /* of a whole file, like the next */
	ino_t inode;
};

/* BOLT_OVERREAD zeros follow it. */
int bolt_file_map(struct bolt_mapped *file, const char *path, struct bolt_error *e);
void bolt_file_unmap(struct bolt_mapped *file);

/* Maps the pages of a part in one step, which is quicker than a fault for each. */
void bolt_file_fetch(struct bolt_mapped part);
/* Stops a part of a mapped file from counting as ours, and if `evict`, from being cached.  It can still be read. */
void bolt_file_release(struct bolt_mapped part, bool evict);

/* Appends a text file of at most BOLT_MAX_INPUT bytes, unpacking it if it is gzipped. */
int bolt_file_read(struct bolt_text *text, const char *path, struct bolt_error *e);

#define BOLT_MAX_INPUT ((size_t)256 << 20)

/* Takes off a UTF-8 byte order mark. */
struct bolt_str bolt_skip_bom(struct bolt_str s);

/* FOLDER/NAME, in a buffer that lasts as long as the caller's block. */
#define BOLT_PATH(folder, name) bolt_path_join((char[BOLT_PATH_MAX]){ 0 }, folder, name)
#define BOLT_PATH_MAX 4608 /* beyond the system's limit, so that a path cut short is refused, not misread */
const char *bolt_path_join(char *path, const char *folder, const char *name);

bool bolt_file_exists(const char *path);
bool bolt_is_folder(const char *path);
bool bolt_ends_with(const char *name, const char *suffix);

/* Makes the folders that lead to `path`. */
int bolt_make_parents(const char *path, mode_t mode, struct bolt_error *e);

/* Fails unless the file system of `fd` has room. */
int bolt_check_space(int fd, uint64_t bytes, struct bolt_error *e);

/* A file that takes its name only once it is complete. */
struct bolt_new_file {
	FILE *stream;
	char path[BOLT_PATH_MAX], temporary[BOLT_PATH_MAX + 32];
};

int bolt_new_file_open(struct bolt_new_file *f, const char *path, struct bolt_error *e);
/* With these permissions, less the umask, unless it replaces a file that has others. */
int bolt_new_file_open_as(struct bolt_new_file *f, const char *path, mode_t mode, struct bolt_error *e);

/* Puts the file in place if `status` is 0 and it was all written; otherwise removes it and returns -1. */
int bolt_new_file_close(struct bolt_new_file *f, int status, struct bolt_error *e);

/* Flushes, and reports any write that has failed. */
int bolt_flush(FILE *stream, const char *name, struct bolt_error *e);
