/* JPEG and PNG, through their libraries.  Anything else goes to ffmpeg. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <jerror.h>
#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>

#include "media/picture.h"

#define EXIF_START "Exif\0\0"

enum { EXIF_START_BYTES = sizeof EXIF_START - 1, MOST_SCANS = 100 };

int bolt_pixels_alloc(struct bolt_pixels *p, uint32_t width, uint32_t height, struct bolt_error *e)
{
	if (!width || !height || (uint64_t)width * height > BOLT_MOST_PIXELS)
		return bolt_fail(e, "it has %u x %u pixels, and the limit is %d million", width, height,
		                 BOLT_MOST_PIXELS / 1000000);
	if (p->rgb && p->width == width && p->height == height)
		return 0;
	free(p->rgb);
	*p = (struct bolt_pixels){ bolt_alloc((size_t)width * height, 4, e), width, height };
	return p->rgb ? 0 : -1;
}

void bolt_pixels_flatten(struct bolt_pixels *p)
{
	const uint8_t *from = p->rgb, *end = from + 4 * (size_t)p->width * p->height;

	for (uint8_t *to = p->rgb; from < end; from += 4, to += 3) {
		const uint32_t alpha = from[3];
		if (alpha == 255)
			memmove(to, from, 3);
		else
			for (size_t i = 0; i < 3; i++)
				to[i] = (uint8_t)((from[i] * alpha + 255 * (255 - alpha) + 127) / 255);
	}
}

static uint32_t orientation_of(const uint8_t *tiff, size_t size)
{
	struct bolt_text whole = { 0 };
	uint32_t value = 0;

	bolt_text_add(&whole, EXIF_START, EXIF_START_BYTES);
	bolt_text_add(&whole, tiff, size);
	ExifData *exif = whole.failed ? NULL : exif_data_new_from_data((uint8_t *)whole.data, (unsigned)whole.size);
	const ExifEntry *entry = exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : NULL;
	if (entry && entry->size >= 2)
		value = exif_get_short(entry->data, exif_data_get_byte_order(exif));
	exif_data_unref(exif);
	bolt_text_free(&whole);
	return value <= 8 ? value : 0;
}

struct jpeg {
	struct jpeg_decompress_struct info;
	struct jpeg_error_mgr errors;
	struct jpeg_progress_mgr progress;
	jmp_buf escape;
	struct bolt_error *e;
};

static void jpeg_failed(j_common_ptr info)
{
	struct jpeg *j = (struct jpeg *)info;
	char text[JMSG_LENGTH_MAX];

	info->err->format_message(info, text);
	bolt_error_set(j->e, "a damaged JPEG: %s", text);
	longjmp(j->escape, 1);
}

/* After these the library makes up pixels.  Its other warnings are met in sound photographs. */
static void jpeg_warned(j_common_ptr info, int level)
{
	const int code = info->err->msg_code;

	if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
	                  code == JWRN_MUST_RESYNC))
		jpeg_failed(info);
}

/* Each scan is a pass over the whole image, and takes only a few bytes of the file. */
static void jpeg_progressed(j_common_ptr info)
{
	struct jpeg *j = (struct jpeg *)info;

	if (j->info.input_scan_number <= MOST_SCANS)
		return;
	bolt_error_set(j->e, "a JPEG of more than %d scans", MOST_SCANS);
	longjmp(j->escape, 1);
}

/* Adobe's programs, which write nearly all of these, store the inks inverted. */
static void from_cmyk(struct bolt_pixels *p, bool inverted)
{
	const uint32_t flip = inverted ? 0 : 255;

	for (size_t i = 0; i < (size_t)p->width * p->height; i++)
		for (size_t c = 0; c < 3; c++)
			p->rgb[3 * i + c] =
			        (uint8_t)(((p->rgb[4 * i + c] ^ flip) * (p->rgb[4 * i + 3] ^ flip) + 127) / 255);
}

static int read_jpeg(struct jpeg *j, struct bolt_pixels *p, struct bolt_str file)
{
	struct jpeg_decompress_struct *info = &j->info;

	jpeg_create_decompress(info);
	info->progress = &j->progress;
	jpeg_mem_src(info, (const uint8_t *)file.data, file.size);
	jpeg_save_markers(info, JPEG_APP0 + 1, 0xffff);
	jpeg_read_header(info, TRUE);
	if (bolt_pixels_alloc(p, info->image_width, info->image_height, j->e) < 0)
		return -1;
	for (jpeg_saved_marker_ptr m = info->marker_list; m && !p->orientation; m = m->next)
		if (m->data_length > EXIF_START_BYTES && memcmp(m->data, EXIF_START, EXIF_START_BYTES) == 0)
			p->orientation = orientation_of(m->data + EXIF_START_BYTES, m->data_length - EXIF_START_BYTES);
	info->out_color_space = info->num_components == 4 ? JCS_CMYK : JCS_RGB;
	jpeg_start_decompress(info);
	while (info->output_scanline < p->height)
		jpeg_read_scanlines(
		        info,
		        &(JSAMPROW){ p->rgb + (size_t)info->output_scanline * p->width * info->output_components }, 1);
	if (info->num_components == 4)
		from_cmyk(p, info->saw_Adobe_marker);
	return 0;
}

static int guard_jpeg(struct jpeg *j, struct bolt_pixels *p, struct bolt_str file)
{
	if (setjmp(j->escape))
		return -1;
	return read_jpeg(j, p, file);
}

static int decode_jpeg(struct bolt_pixels *p, struct bolt_str file, struct bolt_error *e)
{
	struct jpeg j = { .progress.progress_monitor = jpeg_progressed, .e = e };

	j.info.err = jpeg_std_error(&j.errors);
	j.errors.error_exit = jpeg_failed;
	j.errors.emit_message = jpeg_warned;
	const int status = guard_jpeg(&j, p, file);
	jpeg_destroy_decompress(&j.info);
	return status;
}

static void png_failed(png_structp png, const char *text)
{
	bolt_error_set(png_get_error_ptr(png), "a damaged PNG: %s", text);
	png_longjmp(png, 1);
}

static void png_warned(png_structp png, const char *text)
{
	(void)png, (void)text;
}

static void png_wants(png_structp png, uint8_t *to, size_t size)
{
	struct bolt_str *rest = png_get_io_ptr(png);

	if (size > rest->size)
		png_error(png, "it is cut short");
	memcpy(to, rest->data, size);
	*rest = bolt_str_from(*rest, rest->data + size);
}

static int read_png(png_structp png, png_infop info, struct bolt_pixels *p, struct bolt_error *e)
{
	png_uint_32 size;
	uint8_t *tiff;

	png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
	png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, (const uint8_t *)"zTXt\0iTXt\0iCCP", 3);
	png_read_info(png, info);
	if (bolt_pixels_alloc(p, png_get_image_width(png, info), png_get_image_height(png, info), e) < 0)
		return -1;
	png_set_expand(png);
	png_set_strip_16(png);
	png_set_gray_to_rgb(png);
	const int passes = png_set_interlace_handling(png);
	png_read_update_info(png, info);
	for (size_t y = 0; y < (size_t)passes * p->height; y++)
		png_read_row(png, p->rgb + y % p->height * png_get_rowbytes(png, info), NULL);
	png_read_end(png, info);
	if (png_get_channels(png, info) == 4)
		bolt_pixels_flatten(p);
	if (png_get_eXIf_1(png, info, &size, &tiff))
		p->orientation = orientation_of(tiff, size);
	return 0;
}

static int guard_png(png_structp png, png_infop info, struct bolt_pixels *p, struct bolt_error *e)
{
	if (setjmp(png_jmpbuf(png)))
		return -1;
	return read_png(png, info, p, e);
}

static int decode_png(struct bolt_pixels *p, struct bolt_str file, struct bolt_error *e)
{
	png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, e, png_failed, png_warned);
	png_infop info = png_create_info_struct(png);

	png_set_read_fn(png, &file, png_wants);
	const int status = info ? guard_png(png, info, p, e) : bolt_fail_memory(e);
	png_destroy_read_struct(&png, &info, NULL);
	return status;
}

int bolt_image_decode(struct bolt_pixels *p, struct bolt_str file, struct bolt_error *e)
{
	if (file.size == 0)
		return bolt_fail(e, "it is empty");
	if (bolt_str_starts(file, "\xff\xd8"))
		return decode_jpeg(p, file, e);
	if (bolt_str_starts(file, "\x89PNG"))
		return decode_png(p, file, e);
	if (file.size > 12 && (memcmp(file.data + 4, "ftyphei", 7) == 0 || memcmp(file.data + 4, "ftypmif1", 8) == 0))
		return bolt_fail(e, "not supported: HEIC; convert it to JPEG"); /* ffmpeg would give one of its tiles */

	const int fd = bolt_memory_file(file, e), status = fd < 0 ? -1 : bolt_ffmpeg_image(p, fd, e);
	if (fd >= 0)
		close(fd);
	return status < 0 ? bolt_fail_in(e, "neither JPEG nor PNG") : 0;
}
