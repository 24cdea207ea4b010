/* An image or a clip on its way to the model; and the gallery, which keeps those that may be asked about again. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "media/picture.h"

enum { BOLT_DIGEST_WORDS = 8 };

/* It is one picture, or one for each pair of frames.  Each gives the model a row for every four patches. */
struct bolt_medium {
	bool video;
	struct bolt_grid grid;
	struct bolt_clip clip;
	uint32_t pictures;
	size_t tokens;                      /* of them all, after any pruning */
	uint32_t digest[BOLT_DIGEST_WORDS]; /* of all that decides its rows */

	/* For the engine's thread alone.  The patches are freed once all the pictures are done. */
	float *patches, *rows;
	uint32_t done;
	uint32_t kept[BOLT_MOST_FRAMES / 2]; /* rows of each picture, from then on */

	/* The gallery's. */
	struct bolt_medium *next;
	uint32_t key[BOLT_DIGEST_WORDS];
	size_t users;
};

static inline size_t bolt_medium_patch_values(const struct bolt_medium *m)
{
	return (size_t)BOLT_PATCH_VALUES * (m->video ? 2 : 1);
}

/* Its rows are shared out evenly, until pruning has shown where they are. */
static inline size_t bolt_medium_share(const struct bolt_medium *m, size_t picture)
{
	return m->tokens / m->pictures + (picture < m->tokens % m->pictures);
}

struct bolt_gallery_options {
	struct bolt_sight sight;
	uint64_t encoder;          /* tells one vision file from another */
	float prune;               /* the share of a clip's rows to drop */
	uint32_t context;          /* of the model; or 0 */
	bool counts_only;          /* no patches are wanted */
	bool remote;               /* it serves clients, so it reads no files and shows no progress */
	struct bolt_error refusal; /* why nothing can be shown, if that is so */
};

/* Any thread may use it. */
struct bolt_gallery {
	struct bolt_gallery_options options;
	pthread_mutex_t lock;
	sem_t decoders;
	struct bolt_medium *media; /* the last used first */
};

void bolt_gallery_open(struct bolt_gallery *g, const struct bolt_gallery_options *options);
void bolt_gallery_close(struct bolt_gallery *g);

/* Either the first, or the second. */
struct bolt_media_source {
	struct bolt_str base64;
	const char *path;
	bool video;
};

/* Each medium that is got, or held, is put back. */
struct bolt_medium *bolt_gallery_get(struct bolt_gallery *g, struct bolt_media_source source, struct bolt_error *e);
void bolt_gallery_hold(struct bolt_gallery *g, struct bolt_medium *m);
void bolt_gallery_put(struct bolt_gallery *g, struct bolt_medium *m);

/* In medium.c.  It starts zeroed. */
int bolt_medium_read(struct bolt_medium *m, struct bolt_media_source source, const struct bolt_gallery_options *o,
                     struct bolt_error *e);
void bolt_medium_free(struct bolt_medium *m);
/* Appends what stands for it in a prompt. */
void bolt_medium_spell(struct bolt_text *out, const struct bolt_medium *m);
/* Once every picture has its rows, drops those that changed least since the picture before. */
int bolt_medium_finish(struct bolt_medium *m, size_t width, struct bolt_error *e);
