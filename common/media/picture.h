/* From the bytes of a file to the patches that the vision encoder takes. */
#pragma once

#include "base/list.h"
#include "base/sight.h"

enum {
	BOLT_MOST_PIXELS = 1 << 27,
	BOLT_MOST_SECONDS = 600,
	BOLT_MOST_FRAMES = 256,
};

struct bolt_pixels {
	uint8_t *rgb; /* for free(3) */
	uint32_t width, height;
	uint32_t orientation; /* as in EXIF; 0 counts as 1 */
};

/* In image.c.  Free the pixels even after a failure. */
int bolt_image_decode(struct bolt_pixels *p, struct bolt_str file, struct bolt_error *e);

/* Makes room for four bytes a pixel, if the size is within the limit. */
int bolt_pixels_alloc(struct bolt_pixels *p, uint32_t width, uint32_t height, struct bolt_error *e);
/* From RGBA to RGB, over white. */
void bolt_pixels_flatten(struct bolt_pixels *p);

/* In ffmpeg.c.  `file` is a descriptor that can seek. */
int bolt_ffmpeg_image(struct bolt_pixels *p, int file, struct bolt_error *e);
/* Such a descriptor for some bytes, or -1. */
int bolt_memory_file(struct bolt_str bytes, struct bolt_error *e);

/* The frames that are taken from a video. */
struct bolt_clip {
	uint32_t count;
	uint32_t milliseconds[BOLT_MOST_FRAMES];
};

/* Calls take() for each.  Until the last has come, the count is only the most that there can be. */
int bolt_ffmpeg_clip(struct bolt_clip *clip, int file,
                     int (*take)(void *context, const struct bolt_pixels *p, uint32_t index, struct bolt_error *e),
                     void *context, struct bolt_error *e);

/* In patches.c.  The reference's rules, which give no patches to an image that is too thin. */
struct bolt_grid bolt_image_grid(uint32_t width, uint32_t height, uint32_t least, uint32_t most);
struct bolt_grid bolt_frame_grid(uint32_t width, uint32_t height);

/* Turns it upright, stretches it over the grid and normalises it.  Patches are `stride` floats apart. */
int bolt_make_patches(float *patches, size_t stride, const struct bolt_pixels *p, struct bolt_grid grid,
                      const struct bolt_sight *sight, struct bolt_error *e);
