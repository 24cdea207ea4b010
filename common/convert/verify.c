/* Looks for damage.  Opening a file checks its structure and its vectors; the matrices' scales are checked here. */
#include "base/progress.h"
#include "convert/convert.h"
#include "format/blob.h"
#include "text/vocab.h"

static bool is_finite(const struct bolt_matrix *m)
{
	const size_t count = (size_t)m->outs * m->ins;
	bool finite = true;

	if (bolt_is_exl3(m->type))
		return bolt_type_is_finite(BOLT_F16, m->in_scales, m->ins) &&
		       bolt_type_is_finite(BOLT_F16, m->out_scales, m->outs);
	if (!bolt_matrix_is_apart(m))
		return bolt_type_is_finite(m->type, m->data, count);
	for (size_t i = 0; i < count / 16; i++)
		finite &= ((const uint8_t *)m->in_scales)[i] < 0x7f;
	return finite;
}

static int check_items(const struct bolt_source *s, struct bolt_progress *progress, struct bolt_error *e)
{
	size_t done = 0, released = 0, total = 0;

	for (size_t i = 0; i < s->store->file_count; i++)
		total += s->store->files[i].size;
	for (const struct bolt_item *item = s->items; item < s->items + s->count; item++) {
		for (size_t i = 0; i < item->matrix_count; i++) {
			if (!is_finite(&item->matrices[i]))
				return bolt_fail(e, "%s: damaged: %s holds a value that is not finite", s->store->path,
				                 item->name);
			done += bolt_matrix_bytes(&item->matrices[i]);
			bolt_progress_update(progress, (double)done, (double)total);
			if (done - released > 128 << 20) {
				bolt_store_release(s->store);
				released = done;
			}
		}
	}
	return 0;
}

static int check_source(const struct bolt_store *store, bool vision, struct bolt_error *e)
{
	struct bolt_progress progress = { "reading", .bytes = true };
	struct bolt_source s;
	int status = bolt_source_open(&s, store, vision, e);

	if (status == 0 && s.model) {
		struct bolt_vocab *vocab = bolt_vocab_read(store, e);
		status = vocab ? 0 : -1;
		bolt_vocab_free(vocab);
	}
	if (status == 0)
		status = check_items(&s, &progress, e);
	bolt_progress_end(&progress);
	bolt_source_close(&s);
	return status;
}

int bolt_verify(FILE *to, const struct bolt_store *store, struct bolt_error *e)
{
	for (const struct bolt_hub_file *f = bolt_official_files; f < bolt_official_files + LEN(bolt_official_files);
	     f++) {
		if (store->file_count != 1 || store->files->size != f->size)
			continue;
		if (bolt_blob_check(*store->files, f, e) < 0)
			return bolt_fail_in(e, "%s", store->path);
		fprintf(to, "%s: sound: it has the SHA-256 of NVIDIA's %s\n", store->path, f->name);
		return 0;
	}
	if (check_source(store, false, e) < 0 ||
	    (store->config && bolt_has_vision(store) && check_source(store, true, e) < 0))
		return -1;
	fprintf(to, "%s: sound, as far as can be told without a checksum\n", store->path);
	return 0;
}
