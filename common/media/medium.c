#include "media/medium.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/progress.h"
#include "format/file.h"

struct reading {
	struct bolt_medium *m;
	const struct bolt_gallery_options *o;
	struct bolt_progress progress;
};

static size_t picture_values(const struct bolt_medium *m)
{
	return bolt_grid_patches(m->grid) * bolt_medium_patch_values(m);
}

static void count_tokens(struct bolt_medium *m, float prune)
{
	const size_t each = bolt_grid_patches(m->grid) / 4;

	m->pictures = howmany(m->clip.count, 2);
	m->tokens = MAX(each, (size_t)((double)(m->pictures * each) * (1 - rint(prune * 1e6) / 1e6)));
}

static int choose_grid(struct reading *r, const struct bolt_pixels *p, struct bolt_error *e)
{
	const struct bolt_sight *sight = &r->o->sight;
	const uint32_t width = p->orientation >= 5 ? p->height : p->width,
	               height = p->orientation >= 5 ? p->width : p->height;
	struct bolt_medium *m = r->m;

	m->grid = m->video ? bolt_frame_grid(width, height)
	                   : bolt_image_grid(width, height, sight->least_patches, sight->most_patches);
	if (m->grid.rows == 0 || bolt_grid_patches(m->grid) > bolt_most_patches(sight))
		return bolt_fail(e, "at %u x %u pixels it is too thin", width, height);
	count_tokens(m, r->o->prune);
	if (r->o->context && m->tokens > r->o->context)
		return bolt_fail(e, "its %zu tokens are more than the context of %u", m->tokens, r->o->context);
	if (r->o->counts_only)
		return 0;
	return (m->patches = bolt_alloc(m->pictures * picture_values(m), sizeof *m->patches, e)) ? 0 : -1;
}

static int take(void *reading, const struct bolt_pixels *p, uint32_t index, struct bolt_error *e)
{
	struct reading *r = reading;
	struct bolt_medium *m = r->m;

	if (index == 0 && choose_grid(r, p, e) < 0)
		return -1;
	if (!r->o->remote)
		bolt_progress_update(&r->progress, index, m->clip.count);
	return !m->patches ? 0
	                   : bolt_make_patches(m->patches + index / 2 * picture_values(m) +
	                                               index % 2 * (size_t)BOLT_PATCH_VALUES,
	                                       bolt_medium_patch_values(m), p, m->grid, &r->o->sight, e);
}

static int decode_base64(struct bolt_text *to, struct bolt_str text, struct bolt_error *e)
{
	EVP_ENCODE_CTX *state = EVP_ENCODE_CTX_new();
	uint8_t *bytes = (uint8_t *)bolt_text_extend(to, text.size / 4 * 3 + 3);
	int size = 0, more = 0, status = state && bytes && text.size < INT32_MAX ? 0 : bolt_fail_memory(e);

	if (status == 0) {
		EVP_DecodeInit(state);
		if (EVP_DecodeUpdate(state, bytes, &size, (const uint8_t *)text.data, (int)text.size) < 0 ||
		    EVP_DecodeFinal(state, bytes + size, &more) < 0)
			status = bolt_fail(e, "its data is not base64");
		bolt_text_cut(to, (size_t)size + (size_t)more);
	}
	EVP_ENCODE_CTX_free(state);
	return status;
}

static int open_video(const char *path, struct bolt_error *e)
{
	const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	struct stat about;

	if (fd < 0)
		return bolt_fail(e, "%s", strerror(errno));
	if (fstat(fd, &about) == 0 && S_ISREG(about.st_mode))
		return fd;
	close(fd);
	return bolt_fail(e, "not a regular file");
}

/* A last frame that is alone makes a pair with itself. */
static int read_clip(struct reading *r, int fd, struct bolt_error *e)
{
	struct bolt_medium *m = r->m;
	const int status = fd < 0 ? -1 : bolt_ffmpeg_clip(&m->clip, fd, take, r, e);

	if (fd >= 0)
		close(fd);
	for (size_t i = 0; status == 0 && m->patches && m->clip.count % 2 && i < bolt_grid_patches(m->grid); i++) {
		float *patch = m->patches + m->clip.count / 2 * picture_values(m) + i * bolt_medium_patch_values(m);
		memcpy(patch + BOLT_PATCH_VALUES, patch, BOLT_PATCH_VALUES * sizeof *patch);
	}
	return status;
}

static int read_pictures(struct reading *r, struct bolt_media_source source, struct bolt_text *bytes,
                         struct bolt_error *e)
{
	struct bolt_pixels p = { 0 };

	if (source.video)
		return read_clip(
		        r, source.path ? open_video(source.path, e) : bolt_memory_file(bolt_text_str(bytes), e), e);
	r->m->clip.count = 1;
	const int status = bolt_image_decode(&p, bolt_text_str(bytes), e) < 0 ? -1 : take(r, &p, 0, e);
	free(p.rgb);
	return status;
}

static int take_digest(struct bolt_medium *m, uint64_t encoder, struct bolt_error *e)
{
	const uint64_t settings[] = { encoder, m->video, m->grid.columns, m->grid.rows, m->tokens };
	EVP_MD_CTX *state = EVP_MD_CTX_new();
	const bool taken = state && EVP_DigestInit_ex(state, EVP_sha256(), NULL) &&
	                   EVP_DigestUpdate(state, settings, sizeof settings) &&
	                   EVP_DigestUpdate(state, m->patches, m->pictures * picture_values(m) * sizeof *m->patches) &&
	                   EVP_DigestFinal_ex(state, (uint8_t *)m->digest, NULL);

	EVP_MD_CTX_free(state);
	return taken ? 0 : bolt_fail_memory(e);
}

int bolt_medium_read(struct bolt_medium *m, struct bolt_media_source source, const struct bolt_gallery_options *o,
                     struct bolt_error *e)
{
	struct reading r = { m, o, { "decoding", .unit = "frames" } };
	struct bolt_text bytes = { 0 };
	int status = !source.path   ? decode_base64(&bytes, source.base64, e)
	             : source.video ? 0
	                            : bolt_file_read(&bytes, source.path, e);

	m->video = source.video;
	if (status == 0 && (status = read_pictures(&r, source, &bytes, e)) < 0 && source.path)
		bolt_error_locate(e, "%s", source.path);
	bolt_progress_end(&r.progress);
	bolt_text_free(&bytes);
	if (status < 0)
		return -1;
	count_tokens(m, o->prune);
	return m->patches ? take_digest(m, o->encoder, e) : 0;
}

void bolt_medium_free(struct bolt_medium *m)
{
	if (m) {
		free(m->patches);
		free(m->rows);
	}
	free(m);
}

void bolt_medium_spell(struct bolt_text *out, const struct bolt_medium *m)
{
	for (uint32_t picture = 0; picture < m->pictures; picture++) {
		for (uint32_t frame = 2 * picture; m->video && frame < MIN(2 * picture + 2, m->clip.count); frame++)
			bolt_text_printf(out, "%s %u sampled at %.2f seconds",
			                 frame % 2 ? " and frame"
			                 : frame   ? "\nFrame"
			                           : "Frame",
			                 frame + 1, m->clip.milliseconds[frame] / 1000.0);
		bolt_text_put(out, m->video ? ": <img>" : "<img>");
		for (size_t i = 0; i < bolt_medium_share(m, picture); i++)
			bolt_text_put(out, "<image>");
		bolt_text_put(out, "</img>");
	}
}

struct change {
	float size;
	uint32_t row;
};

static float change_between(const float *a, const float *b, size_t width)
{
	double aa = 0, ab = 0, bb = 0;

	for (size_t i = 0; i < width; i++) {
		aa += a[i] * a[i];
		ab += a[i] * b[i];
		bb += b[i] * b[i];
	}
	return (float)(1 - ab / fmax(sqrt(aa * bb), 1e-30));
}

static int by_row(const void *a, const void *b)
{
	return (int)((const struct change *)a)->row - (int)((const struct change *)b)->row;
}

static int largest_first(const void *a, const void *b)
{
	const float x = ((const struct change *)a)->size, y = ((const struct change *)b)->size;

	return x != y ? (x < y) - (x > y) : by_row(a, b);
}

int bolt_medium_finish(struct bolt_medium *m, size_t width, struct bolt_error *e)
{
	const size_t each = bolt_grid_patches(m->grid) / 4, count = m->pictures * each;
	struct change *changes = bolt_alloc(count, sizeof *changes, e);

	if (!changes)
		return -1;
	for (uint32_t row = 0; row < count; row++)
		changes[row] = (struct change){ row < each || m->tokens == count
			                                ? 255
			                                : change_between(m->rows + row * width,
			                                                 m->rows + (row - each) * width, width),
			                        row };
	qsort(changes, count, sizeof *changes, largest_first);
	qsort(changes, m->tokens, sizeof *changes, by_row);
	for (size_t i = 0; i < m->tokens; i++) {
		memmove(m->rows + i * width, m->rows + changes[i].row * width, width * sizeof *m->rows);
		m->kept[changes[i].row / each]++;
	}
	free(changes);
	free(m->patches);
	m->patches = NULL;
	return 0;
}
