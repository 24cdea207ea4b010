/* A model on disk, GGUF or a folder of safetensors: its description, and its tensors by name.  Nothing is copied. */
#pragma once

#include "base/blocks.h"
#include "format/file.h"
#include "format/gguf.h"
#include "format/json.h"

struct bolt_tensor {
	char *name;
	const char *type_name;
	bool readable; /* otherwise only the name, the shape and type_name mean anything */
	enum bolt_type type;
	uint64_t size[4]; /* the fastest-varying first; 1 where the file gives none */
	uint64_t count;   /* of values */
	size_t bytes;     /* 0 unless it is readable, or one of the packed types of a checkpoint */
	const uint8_t *data;
};

struct bolt_store {
	char path[BOLT_PATH_MAX];
	struct bolt_gguf gguf; /* no keys for a folder */
	json_t *config;        /* a folder's config.json; NULL for a GGUF */
	struct bolt_tensor *tensors;
	size_t tensor_count;
	struct bolt_mapped *files;
	size_t file_count;
};

/* A folder without a config.json stands for the one model GGUF in it. */
struct bolt_store *bolt_store_open(const char *path, struct bolt_error *e);
void bolt_store_close(struct bolt_store *store);
/* Unmaps the pages that have been read.  They can be read again. */
void bolt_store_release(const struct bolt_store *store);

/* Whether this is one of its GGUFs or shards by any name, or might be one of its settings. */
bool bolt_store_has_file(const struct bolt_store *store, const char *path);

const struct bolt_tensor *bolt_store_find(const struct bolt_store *store, const char *name);

/* `t` may be NULL. */
static inline bool bolt_tensor_is(const struct bolt_tensor *t, const char *type_name)
{
	return t && strcmp(t->type_name, type_name) == 0;
}

/* A GGUF other than a vision file or a drafter, by its name. */
bool bolt_names_model_gguf(const char *name);

/* For a name that ends in -00002-of-00003.gguf, 2, and 3 in *count; for any other, 0. */
unsigned bolt_gguf_part(const char *name, unsigned *count);
/* Makes such a name that of another part. */
void bolt_gguf_name_part(char *name, unsigned part);

/* For the readers of the two formats. */
const struct bolt_mapped *bolt_store_add_file(struct bolt_store *store, const char *path, struct bolt_error *e);
int bolt_store_reserve(struct bolt_store *store, size_t more, struct bolt_error *e);
/* Checks that the tensor lies within `area`, a part of a file, and adds it.  `t` brings the type and the shape. */
int bolt_store_add_tensor(struct bolt_store *store, struct bolt_tensor t, struct bolt_str name, struct bolt_mapped area,
                          uint64_t offset, struct bolt_error *e);
int bolt_gguf_read(struct bolt_store *store, struct bolt_error *e);
int bolt_safetensors_read(struct bolt_store *store, struct bolt_error *e);
