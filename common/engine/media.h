/*
 * The images and clips of a prompt.  A prompt's ids say only how large each is, so before it is read, every id from a
 * medium's first row to its last is replaced by a stamp that comes from the pixels.  All that compares ids, such as the
 * prefix cache, then tells pictures apart.
 */
#pragma once

#include "media/medium.h"
#include "text/template.h"

enum { BOLT_FIRST_STAMP = 1 << 30 };

struct bolt_showing {
	struct bolt_medium *medium;
	size_t at;           /* in the prompt */
	struct bolt_ids ids; /* that the stamps replaced */
	bool settled;        /* those have the rows where pruning has left them */
};

/* Set the first three members. */
struct bolt_media {
	struct bolt_gallery *gallery;
	const struct bolt_vocab *vocab;
	size_t most_tokens;
	struct bolt_showing *items; /* in the prompt's order */
	size_t count, tokens;
};

/* It can then be used again. */
void bolt_media_clear(struct bolt_media *m);
int bolt_media_add(struct bolt_media *m, struct bolt_media_source source, struct bolt_error *e);

/* For bolt_chat, with the media as its context.  It adds those that it has not met before. */
int bolt_media_place(void *media, size_t index, const json_t *part, bool video, struct bolt_text *out,
                     struct bolt_error *e);

/* A part of a message that stands for a file.  An image goes into it whole. */
json_t *bolt_media_part(struct bolt_gallery *g, const char *path, bool video, struct bolt_error *e);

/* How many of the ids stand for rows. */
size_t bolt_media_places(const struct bolt_media *m, const struct bolt_ids *ids);
int bolt_media_stamp(struct bolt_media *m, struct bolt_ids *ids, struct bolt_error *e);

/* The first that has rows after `position` and has yet to be encoded; or NULL.  `m` may be NULL. */
const struct bolt_showing *bolt_media_pending(const struct bolt_media *m, size_t position);

/*
 * Takes the stamps out of some tokens, the first of which is at `position`.  In their place come ids, and BOLT_EMBEDDED
 * for each row that is appended to `rows`.  Returns how many those are.
 */
size_t bolt_media_unstamp(struct bolt_media *m, int32_t *tokens, size_t position, size_t count, float *rows);
