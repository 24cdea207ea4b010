/* The engine's vision encoder: its file, and the medium that it is working on. */
#pragma once

#include "media/medium.h"
#include "model/vision_pass.h"

struct bolt_viewing {
	struct bolt_store *store;   /* NULL if the encoder is in the model's own files */
	struct bolt_vision *vision; /* NULL if there is none, and the gallery then says why */
	struct bolt_gallery gallery;
	bool placed;

	struct bolt_medium *medium;
	struct bolt_pictures pictures;
	uint32_t step;
};

/*
 * `wanted` is a path, "off", or NULL for the encoder that lies in or beside the model and gives rows of this width.
 * Only a path can fail.  `options` brings all but the sight, the encoder and the refusal.
 */
int bolt_viewing_open(struct bolt_viewing *v, const struct bolt_store *model, uint32_t width, const char *wanted,
                      struct bolt_gallery_options options, struct bolt_error *e);
void bolt_viewing_close(struct bolt_viewing *v);

/* Takes a medium one step towards its rows.  Returns the share of it that is done, or -1. */
double bolt_viewing_step(struct bolt_viewing *v, const struct bolt_vision_pass *pass, bool resident,
                         struct bolt_medium *m, struct bolt_error *e);

/* In beside.c.  If there is none, `why` tells of any that would not do. */
bool bolt_find_vision(char path[BOLT_PATH_MAX], const char *model, uint32_t width, struct bolt_error *why);
