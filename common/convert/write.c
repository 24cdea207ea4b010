/* Writes a GGUF.  Threads take pieces of a tensor, and each puts its own in place. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/progress.h"
#include "base/threads.h"
#include "convert/convert.h"
#include "convert/quantise.h"

enum {
	PIECE = 1 << 18, /* weights, unless one row has more */
	COPIED_PIECE = 1 << 22,
	SCRATCH = 512 << 20, /* bytes, for all the threads */
	MAPPED = 128 << 20,  /* bytes of the input that are read between releases */
};

struct tally {
	double error, power;
	float largest;
};

struct writing {
	const struct bolt_conversion *c;
	const struct bolt_store *store;
	struct bolt_threads *team;
	struct bolt_new_file file;
	struct bolt_progress progress;
	uint64_t offset, total;
	size_t room; /* floats in each of a thread's three buffers */
	float *scratch;
	atomic_int failure; /* an errno */
	atomic_uint_least64_t done, read;

	/* Of the tensor in hand. */
	const struct bolt_item *item;
	bool copied, direct;
	size_t rows, pieces; /* in a piece, and in a matrix */
	struct tally *tallies;
	float *scales;
};

static bool is_copied(const struct bolt_item *item)
{
	for (size_t i = 0; i < item->matrix_count; i++)
		if (item->matrices[i].type != item->type)
			return false;
	return true;
}

static bool has_scale(const struct bolt_item *item)
{
	bool scaled = false;

	for (size_t i = 0; i < item->matrix_count; i++)
		scaled |= item->matrices[i].scale != 1;
	return item->type == BOLT_NVFP4 || (scaled && is_copied(item));
}

static void put(struct writing *w, const void *bytes, size_t size, uint64_t offset)
{
	const int fd = fileno(w->file.stream);

	for (size_t done = 0; done < size && !w->failure;) {
		const ssize_t written = pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
		if (written < 0)
			w->failure = errno;
		else
			done += (size_t)written;
	}
	w->done += size;
}

/* llama.cpp turns neighbours where a checkpoint turns rows that are half a head apart. */
static size_t source_row(const struct bolt_item *item, size_t row)
{
	const size_t width = item->rope_width;

	return width ? row - row % width + row % width / 2 + row % 2 * (width / 2) : row;
}

struct piece {
	const struct bolt_matrix *m;
	size_t first, rows;
	float *x, *back;
	uint8_t *blocks;
};

static struct piece piece_of(const struct writing *w, size_t index, uint32_t thread)
{
	const struct bolt_matrix *m = &w->item->matrices[index / w->pieces];
	const size_t first = index % w->pieces * w->rows;
	float *own = w->scratch + 3 * w->room * thread;

	return (struct piece){ m,   first,         MIN(w->rows, m->outs - first),
		               own, own + w->room, (uint8_t *)(own + 2 * w->room) };
}

static void gather_blocks(const struct writing *w, const struct piece *p)
{
	const size_t bytes = bolt_type_bytes(p->m->type, p->m->ins);

	for (size_t r = 0; r < p->rows; r++) {
		const size_t row = source_row(w->item, p->first + r);
		if (bolt_matrix_is_apart(p->m))
			bolt_gather_nvfp4((struct bolt_nvfp4 *)(p->blocks + r * bytes), p->m, row, 1);
		else
			memcpy(p->blocks + r * bytes, (const char *)p->m->data + row * bytes, bytes);
	}
}

static void read_floats(const struct writing *w, const struct piece *p, float divisor)
{
	const float factor = p->m->scale / divisor;

	gather_blocks(w, p);
	bolt_type_decode(p->m->type, p->x, p->blocks, p->rows * p->m->ins);
	for (size_t i = 0; i < p->rows * p->m->ins; i++)
		p->x[i] *= factor;
}

/* The system maps more than is read, so whole files are let go of. */
static void end_piece(struct writing *w, const struct piece *p)
{
	const uint64_t bytes = p->rows * bolt_type_bytes(p->m->type, p->m->ins),
	               read = atomic_fetch_add(&w->read, bytes) + bytes;

	if (read / MAPPED != (read - bytes) / MAPPED)
		bolt_store_release(w->store);
}

static void measure_piece(void *writing, size_t index, uint32_t thread)
{
	struct writing *w = writing;
	const struct piece p = piece_of(w, index, thread);
	float largest = 0;

	if (*w->c->stop)
		return;
	read_floats(w, &p, 1);
	for (size_t i = 0; i < p.rows * p.m->ins; i++)
		largest = MAX(largest, fabsf(p.x[i]));
	w->tallies[index].largest = largest;
	end_piece(w, &p);
}

static void quantise_piece(struct writing *w, const struct piece *p, float scale, struct tally *tally)
{
	const size_t count = p->rows * p->m->ins;
	double error = 0, power = 0;

	read_floats(w, p, scale);
	for (size_t i = 0; i < count; i++)
		power += (double)p->x[i] * p->x[i];
	tally->power = power * scale * scale;
	if (!isfinite(power))
		return;
	bolt_quantise(w->item->type, p->blocks, p->x, count);
	bolt_type_decode(w->item->type, p->back, p->blocks, count);
	for (size_t i = 0; i < count; i++)
		error += (double)(p->back[i] - p->x[i]) * (p->back[i] - p->x[i]);
	tally->error = error * scale * scale;
}

/* Its blocks are in the file as they are wanted. */
static bool is_direct(const struct bolt_item *item)
{
	bool apart = false;

	for (size_t i = 0; i < item->matrix_count; i++)
		apart |= bolt_matrix_is_apart(&item->matrices[i]);
	return !apart && !item->rope_width && is_copied(item);
}

static void write_piece(void *writing, size_t index, uint32_t thread)
{
	struct writing *w = writing;
	const struct piece p = piece_of(w, index, thread);
	const size_t matrix = index / w->pieces, bytes = bolt_type_bytes(w->item->type, p.m->ins);
	const uint8_t *blocks = p.blocks;

	if (*w->c->stop || w->failure)
		return;
	if (!w->copied)
		quantise_piece(w, &p, w->scales[matrix], &w->tallies[index]);
	else if (w->direct)
		blocks = (const uint8_t *)p.m->data + p.first * bytes;
	else
		gather_blocks(w, &p);
	if (w->direct)
		bolt_file_fetch((struct bolt_mapped){ blocks, p.rows * bytes });
	put(w, blocks, p.rows * bytes, w->offset + (matrix * p.m->outs + p.first) * bytes);
	end_piece(w, &p);
	if (thread == 0)
		bolt_progress_update(&w->progress, (double)w->done, (double)w->total);
}

static void choose_scales(struct writing *w)
{
	const struct bolt_item *item = w->item;
	const bool measured = !w->copied && item->type == BOLT_NVFP4;

	if (measured)
		bolt_threads_for(w->team, item->matrix_count * w->pieces, measure_piece, w);
	for (size_t i = 0; i < item->matrix_count; i++) {
		float largest = 0;
		for (size_t piece = 0; piece < w->pieces; piece++)
			largest = MAX(largest, w->tallies[i * w->pieces + piece].largest);
		w->scales[i] = w->copied ? item->matrices[i].scale : largest > 1e-30f ? largest / BOLT_NVFP4_RANGE : 1;
	}
}

static void advance(struct writing *w, size_t bytes)
{
	/* The disk works meanwhile, and there is little left for the last fsync. */
	sync_file_range(fileno(w->file.stream), (off_t)w->offset, (off_t)bytes, SYNC_FILE_RANGE_WRITE);
	w->offset += roundup(bytes, GGUF_ALIGNMENT);
}

static int write_matrices(struct writing *w, struct bolt_error *e)
{
	const struct bolt_item *item = w->item;
	const struct bolt_matrix *m = item->matrices;
	const size_t count = item->matrix_count;
	struct tally sum = { 0 };

	choose_scales(w);
	bolt_threads_for(w->team, count * w->pieces, write_piece, w);
	advance(w, count * bolt_type_bytes(item->type, (size_t)m->ins * m->outs));
	if (has_scale(item)) {
		put(w, w->scales, count * sizeof *w->scales, w->offset);
		advance(w, count * sizeof *w->scales);
	}
	for (size_t i = 0; i < count * w->pieces; i++) {
		sum.error += w->tallies[i].error;
		sum.power += w->tallies[i].power;
	}
	if (!isfinite(sum.power))
		return bolt_fail(e, "damaged: %s holds a value that is not finite", item->name);
	if (sum.error > 0 && !*w->c->stop && !w->failure) {
		bolt_progress_end(&w->progress);
		fprintf(w->c->report, "%s\t%s\t%s\t%.5f\n", item->name, bolt_type_info(m->type).name,
		        bolt_type_info(item->type).name, sqrt(sum.error / sum.power));
	}
	return 0;
}

static void write_vector(struct writing *w, const struct bolt_item *item)
{
	size_t count = 1;

	for (size_t i = 0; i < item->rank; i++)
		count *= item->size[i];
	for (size_t first = 0; first < count; first += w->room) {
		const size_t n = MIN(w->room, count - first);
		for (size_t i = 0; i < n; i++)
			w->scratch[i] = item->values[source_row(item, first + i)];
		put(w, w->scratch, n * sizeof(float), w->offset + first * sizeof(float));
	}
	advance(w, count * sizeof(float));
}

static int write_item(struct writing *w, const struct bolt_item *item, struct bolt_error *e)
{
	int status = 0;

	if (item->values) {
		write_vector(w, item);
	} else {
		w->item = item;
		w->copied = is_copied(item);
		w->direct = is_direct(item);
		w->rows = MAX((w->direct ? COPIED_PIECE : PIECE) / item->matrices->ins, 1u);
		w->pieces = howmany(item->matrices->outs, w->rows);
		w->tallies = bolt_alloc(item->matrix_count * w->pieces, sizeof *w->tallies, e);
		w->scales = bolt_alloc(item->matrix_count, sizeof *w->scales, e);
		status = w->tallies && w->scales ? write_matrices(w, e) : -1;
		free(w->tallies);
		free(w->scales);
	}
	if (status == 0 && w->failure)
		return bolt_fail(e, "cannot write to %s: %s", w->file.path, strerror(w->failure));
	return status == 0 && *w->c->stop ? bolt_fail(e, "interrupted") : status;
}

static int declare(struct writing *w, const struct bolt_source *s, struct bolt_gguf_writer *header,
                   struct bolt_error *e)
{
	char name[BOLT_NAME_MAX];

	for (const struct bolt_item *item = s->items; item < s->items + s->count; item++) {
		for (size_t i = 0; i < item->matrix_count; i++)
			if (item->matrices[i].type >= BOLT_EXL3)
				return bolt_fail(e, "%s: a GGUF cannot hold EXL3; the pack runs as it is",
				                 s->store->path);
		bolt_gguf_put_tensor(header, item->name, item->type, item->size, item->rank);
		if (has_scale(item)) {
			snprintf(name, sizeof name, "%.*sscale", (int)(strlen(item->name) - strlen("weight")),
			         item->name);
			bolt_gguf_put_tensor(header, name, BOLT_F32, &(uint64_t){ item->matrix_count }, 1);
		}
		w->room = MAX(w->room, item->matrices ? item->matrices->ins : 0);
	}
	w->total = header->data_bytes;
	return 0;
}

static int write_all(struct writing *w, const struct bolt_source *s, struct bolt_gguf_writer *header,
                     struct bolt_error *e)
{
	const size_t each = 3 * w->room * sizeof(float);
	const uint32_t threads = (uint32_t)MIN(w->c->threads, howmany(SCRATCH, each));
	FILE *stream = w->file.stream;

	if (bolt_gguf_write_header(header, stream, e) < 0 || bolt_flush(stream, w->file.path, e) < 0)
		return -1;
	w->offset = (uint64_t)ftello(stream);
	if (bolt_check_space(fileno(stream), w->total, e) < 0)
		return bolt_fail_in(e, "%s", w->file.path);
	fallocate(fileno(stream), 0, 0, (off_t)(w->offset + w->total)); /* it speeds the writes, where it works */
	if (ftruncate(fileno(stream), (off_t)(w->offset + w->total)) < 0)
		return bolt_fail(e, "cannot write to %s: %s", w->file.path, strerror(errno));
	if (!(w->scratch = bolt_alloc(threads, each, e)) || !(w->team = bolt_threads_start(threads, e)))
		return -1;
	for (size_t i = 0; i < s->count; i++)
		if (write_item(w, &s->items[i], e) < 0)
			return -1;
	return 0;
}

int bolt_convert(const struct bolt_source *s, const char *path, const struct bolt_conversion *c, struct bolt_error *e)
{
	struct writing w = { c, s->store, .progress = { "writing", .bytes = true }, .room = PIECE };
	struct bolt_gguf_writer header = { 0 };
	int status = -1;

	if (declare(&w, s, &header, e) == 0 && bolt_source_keys(s, c->model, &header, e) == 0 &&
	    bolt_new_file_open(&w.file, path, e) == 0)
		status = bolt_new_file_close(&w.file, write_all(&w, s, &header, e), e);
	bolt_progress_end(&w.progress);
	bolt_threads_stop(w.team);
	bolt_text_free(&header.keys);
	bolt_text_free(&header.tensors);
	free(w.scratch);
	return status;
}
