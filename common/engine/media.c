#include "engine/media.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <strings.h>

#include "kernels/ops.h"

static int32_t row_id(const struct bolt_media *m)
{
	return bolt_vocab_find(m->vocab, bolt_str("<image>"), true);
}

void bolt_media_clear(struct bolt_media *m)
{
	for (size_t i = 0; i < m->count; i++) {
		bolt_gallery_put(m->gallery, m->items[i].medium);
		bolt_ids_free(&m->items[i].ids);
	}
	free(m->items);
	*m = (struct bolt_media){ m->gallery, m->vocab, m->most_tokens };
}

int bolt_media_add(struct bolt_media *m, struct bolt_media_source source, struct bolt_error *e)
{
	struct bolt_showing *items = reallocarray(m->items, m->count + 1, sizeof *items);

	if (!items)
		return bolt_fail_memory(e);
	m->items = items;
	items[m->count] = (struct bolt_showing){ bolt_gallery_get(m->gallery, source, e) };
	if (!items[m->count].medium)
		return -1;
	m->tokens += items[m->count++].medium->tokens;
	if (row_id(m) < 0 || bolt_vocab_find(m->vocab, bolt_str("<img>"), true) < 0)
		return bolt_fail(e, "this model's tokenizer has no tokens for images");
	if (m->tokens > m->most_tokens)
		return bolt_fail(
		        e,
		        "the prompt of over %zu tokens, with its images and video, is longer than the context of %zu",
		        m->tokens, m->most_tokens);
	return 0;
}

/* Under any of the names that protocols and programs use. */
static const json_t *address_of(const json_t *part)
{
	static const char *const keys[] = { "image_url", "video_url", "image", "video", "url", "path", "source" };

	for (size_t i = 0; i < LEN(keys); i++) {
		const json_t *value = bolt_json_get(part, keys[i]), *url = bolt_json_get(value, "url");
		if (value)
			return url ? url : value;
	}
	return NULL;
}

/* A bare word, where no file has that name, is only a label. */
static bool names_something(const json_t *address)
{
	const char *text = json_string_value(address);

	return text ? strpbrk(text, "./:") || bolt_file_exists(text) : address != NULL;
}

static int read_address(struct bolt_media_source *source, const json_t *address, bool remote, struct bolt_error *e)
{
	struct bolt_str text = bolt_json_str(address);
	const char *comma = memchr(text.data, ',', text.size);

	if (json_is_string(json_object_get(address, "data"))) {
		source->base64 = bolt_json_str(json_object_get(address, "data"));
	} else if (strncasecmp(text.data, "data:", 5) == 0) {
		if (!comma || comma - text.data < 12 || strncasecmp(comma - 7, ";base64", 7) != 0)
			return bolt_fail(e, "its data URL is not in base64");
		source->base64 = bolt_str_from(text, comma + 1);
	} else if (remote) {
		return bolt_fail(e, "it must come as a data URL: the server fetches no URL and reads no file");
	} else if (text.size == 0 || (!bolt_str_skip(&text, "file://") && bolt_str_find(text, "://"))) {
		return bolt_fail(e, "it must be a path or a data URL: nothing is fetched");
	} else {
		source->path = text.data;
	}
	return 0;
}

int bolt_media_place(void *media, size_t index, const json_t *part, bool video, struct bolt_text *out,
                     struct bolt_error *e)
{
	struct bolt_media *m = media;
	struct bolt_media_source source = { .video = video };

	if (!names_something(address_of(part)) && !m->gallery->options.remote)
		return 0;
	if (index == m->count && (read_address(&source, address_of(part), m->gallery->options.remote, e) < 0 ||
	                          bolt_media_add(m, source, e) < 0))
		return m->tokens > m->most_tokens ? -1
		                                  : bolt_fail_in(e, "%s %zu", video ? "video" : "image", index + 1);
	bolt_medium_spell(out, m->items[index].medium);
	return 1;
}

static int read_as_url(struct bolt_text *url, const char *path, struct bolt_error *e)
{
	struct bolt_text bytes = { 0 };
	int status = bolt_file_read(&bytes, path, e);

	bolt_text_put(url, "data:application/octet-stream;base64,");
	uint8_t *to = status < 0 ? NULL : (uint8_t *)bolt_text_extend(url, howmany(bytes.size, 3) * 4);
	if (to)
		EVP_EncodeBlock(to, (const uint8_t *)bolt_text_str(&bytes).data, (int)bytes.size);
	bolt_text_free(&bytes);
	return status == 0 && url->failed ? bolt_fail_memory(e) : status;
}

json_t *bolt_media_part(struct bolt_gallery *g, const char *path, bool video, struct bolt_error *e)
{
	struct bolt_media_source source = { .path = video ? path : NULL, video };
	struct bolt_text url = { 0 };
	struct bolt_medium *m = NULL;
	char whole[BOLT_PATH_MAX];
	json_t *part = NULL;

	if (video || read_as_url(&url, path, e) == 0) {
		source.base64 = video ? bolt_str("") : bolt_str(strchr(url.data, ',') + 1);
		if (!(m = bolt_gallery_get(g, source, e)) && !video && !*g->options.refusal.text)
			bolt_error_locate(e, "%s", path);
	}
	if (m) {
		const char *type = video ? "video_url" : "image_url";
		if (!(part = json_pack("{ss s{ss}}", "type", type, type, "url",
		                       video ? realpath(path, whole) : url.data)))
			bolt_error_set(e, "%s: its name is not UTF-8, or memory ran out", path);
		bolt_gallery_put(g, m);
	}
	bolt_text_free(&url);
	return part;
}

size_t bolt_media_places(const struct bolt_media *m, const struct bolt_ids *ids)
{
	const int32_t row = row_id(m);
	size_t places = 0;

	for (size_t i = 0; i < ids->count; i++)
		places += ids->data[i] == row;
	return places;
}

/* Steps *at over the next run of a medium's places, and returns where that starts. */
static size_t next_run(const struct bolt_ids *ids, int32_t row, size_t *at)
{
	while (*at < ids->count && ids->data[*at] != row)
		++*at;
	const size_t start = *at;
	while (*at < ids->count && ids->data[*at] == row)
		++*at;
	return start;
}

int bolt_media_stamp(struct bolt_media *m, struct bolt_ids *ids, struct bolt_error *e)
{
	const int32_t row = row_id(m);
	size_t at = 0;

	for (size_t index = 0; index < m->count; index++) {
		struct bolt_showing *s = &m->items[index];
		const struct bolt_medium *medium = s->medium;
		for (size_t picture = 0; picture < medium->pictures; picture++) {
			const size_t start = next_run(ids, row, &at);
			s->at = picture ? s->at : start;
			if (at - start != bolt_medium_share(medium, picture))
				return bolt_fail(
				        e, "%s %zu needs a run of %zu <image> tokens, and the prompt has one of %zu",
				        medium->video ? "video" : "image", index + 1,
				        bolt_medium_share(medium, picture), at - start);
		}
		s->ids.count = s->settled = 0;
		bolt_ids_add(&s->ids, ids->data + s->at, at - s->at);
		if (s->ids.failed)
			return bolt_fail_memory(e);
		for (size_t i = 0; i < s->ids.count; i++)
			ids->data[s->at + i] =
			        (int32_t)(BOLT_FIRST_STAMP |
			                  (medium->digest[i % BOLT_DIGEST_WORDS] + s->ids.data[i]) % BOLT_FIRST_STAMP);
	}
	return 0;
}

const struct bolt_showing *bolt_media_pending(const struct bolt_media *m, size_t position)
{
	for (size_t i = 0; m && i < m->count; i++)
		if (m->items[i].at + m->items[i].ids.count > position && m->items[i].medium->patches)
			return &m->items[i];
	return NULL;
}

/* The same labels, and as many rows in all, so it is done in place: the labels to the back, then all to the front. */
static void settle(struct bolt_showing *s, int32_t row)
{
	int32_t *ids = s->ids.data, *end = ids + s->ids.count, *label = end;

	for (int32_t *from = end; from-- > ids;)
		if (*from != row)
			*--label = from[1] == row ? ~*from : *from; /* the last before a run is marked */
	for (size_t picture = 0; picture < s->medium->pictures; picture++) {
		for (size_t i = 0; i < s->medium->kept[picture]; i++)
			*ids++ = row;
		for (bool last = false; label < end && !last; label++) {
			last = *label < 0;
			*ids++ = last ? ~*label : *label;
		}
	}
	s->settled = true;
}

size_t bolt_media_unstamp(struct bolt_media *m, int32_t *tokens, size_t position, size_t count, float *rows)
{
	const size_t width = m->gallery->options.sight.width;
	const int32_t row = row_id(m);
	size_t added = 0;

	for (struct bolt_showing *s = m->items; s < m->items + m->count; s++) {
		if (s->at >= position + count || s->at + s->ids.count <= position)
			continue;
		if (!s->settled)
			settle(s, row);
		for (size_t at = s->at, index = 0; at < MIN(s->at + s->ids.count, position + count); at++) {
			const int32_t id = s->ids.data[at - s->at];
			if (at >= position)
				tokens[at - position] = id == row ? BOLT_EMBEDDED : id;
			if (at >= position && id == row)
				memcpy(rows + added++ * width, s->medium->rows + index * width, width * sizeof *rows);
			index += id == row;
		}
	}
	return added;
}
