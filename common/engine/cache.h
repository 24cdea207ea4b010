/*
 * The prefix cache.  Recurrent state cannot be wound back, so a prefix can be reused only where a snapshot was taken:
 * a copy, in system memory or on disk, of a sequence's state and of its pages.
 */
#pragma once

#include "engine/engine.h"

/* Why a snapshot is taken, which says how long it is worth keeping. */
enum bolt_occasion {
	BOLT_PASSING, /* the next request of its conversation will outdate it */
	BOLT_LASTING,
	BOLT_SHARED, /* other conversations start with it, so it also goes to disk at once */
};

struct bolt_cache_options {
	size_t memory;
	const char *folder; /* or NULL */
	size_t folder_bytes;
};

/* clang-format off */
#define BOLT_CACHE_OPTIONS(o) \
	{ 0, "cache-memory", "SIZE", "system memory for prompts that have been read", BOLT_BYTES, &(o).memory }, \
	{ 0, "cache-dir", "FOLDER", "keep them there too, from one run to the next", BOLT_STRING, &(o).folder }, \
	{ 0, "cache-dir-size", "SIZE", "the most that it may hold (16G)", BOLT_BYTES, &(o).folder_bytes }
/* clang-format on */

struct bolt_page {
	size_t users;
	char bytes[];
};

struct bolt_snapshot {
	struct bolt_snapshot *next;
	struct bolt_ids tokens;
	enum bolt_occasion occasion;
	double used; /* the cache's clock then */
	char *state;
	struct bolt_page *pages[];
};

struct bolt_cache {
	struct bolt_engine *engine;
	struct bolt_cache_options options;
	struct bolt_snapshot *snapshots;
	size_t bytes;
	char *spare;  /* a dropped state, for the one that replaces it: fresh memory costs more than the copy */
	double clock; /* in tokens: it advances by the worth of what is evicted */

	/* The folder. */
	uint64_t key;
	struct bolt_filed *files;
};

int bolt_cache_open(struct bolt_cache *c, struct bolt_engine *engine, struct bolt_cache_options options,
                    struct bolt_error *e);
/* It first files what is worth filing. */
void bolt_cache_close(struct bolt_cache *c);

/* Nothing may be unfolded.  A snapshot that cannot be kept is only a loss of speed. */
void bolt_cache_save(struct bolt_cache *c, const struct bolt_sequence *from, enum bolt_occasion occasion);

/* Brings a sequence, which has reserved room for `tokens`, as far as it can along them. */
void bolt_cache_resume(struct bolt_cache *c, struct bolt_sequence *s, struct bolt_ids tokens);

/* The longest prefix that `tokens` shares with anything in memory. */
size_t bolt_cache_overlap(const struct bolt_cache *c, struct bolt_ids tokens);

/* Between cache.c and cache_folder.c. */
size_t bolt_cache_usable(const struct bolt_cache *c, const struct bolt_ids *saved, const struct bolt_ids *tokens);
void bolt_cache_restore_state(struct bolt_cache *c, struct bolt_sequence *s, const void *state, struct bolt_ids tokens);
void bolt_cache_restore_page(struct bolt_cache *c, struct bolt_sequence *s, size_t index, const void *bytes);
int bolt_folder_open(struct bolt_cache *c, struct bolt_error *e);
void bolt_folder_close(struct bolt_cache *c);
void bolt_folder_save(struct bolt_cache *c, const struct bolt_snapshot *s);
/* Only if it has more than `least` of them. */
bool bolt_folder_resume(struct bolt_cache *c, struct bolt_sequence *s, struct bolt_ids tokens, size_t least);
