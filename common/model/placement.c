/* Which weights become resident on a device, and putting them there. */
#include <math.h>
#include <stdlib.h>

#include "base/progress.h"
#include "model/model.h"

static bool is_routed(enum bolt_part part)
{
	return part == BOLT_EXPERTS_UP || part == BOLT_EXPERTS_DOWN;
}

/* An embedding that is also the head is read whole for every token, like anything dense. */
static bool is_dense(const struct bolt_model *m, enum bolt_part part)
{
	return !is_routed(part) && (part != BOLT_EMBEDDING || m->shape.tied);
}

void bolt_model_repack(struct bolt_model *m)
{
	for (struct bolt_layer *l = m->layers; l < m->layers + m->shape.layer_count; l++)
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT; part++)
			if (l->parts[part].matrices && is_dense(m, part))
				l->parts[part].matrices->repack = true;
}

struct bolt_model_bytes bolt_model_bytes(const struct bolt_model *m, const struct bolt_ops *ops)
{
	struct bolt_model_bytes bytes = { 0 };

	for (size_t l = 0; l <= m->shape.layer_count; l++) {
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT; part++) {
			const struct bolt_weight *w = &m->layers[l].parts[part];
			for (size_t i = 0; i < w->matrix_count && (is_routed(part) || is_dense(m, part)); i++)
				*(is_routed(part) ? &bytes.experts : &bytes.dense) +=
				        ops->matrix_bytes(&w->matrices[i]);
			bytes.dense += w->value_count * sizeof *w->values;
		}
	}
	for (size_t i = 0; m->drafter && i < m->drafter->weight_count; i++) {
		const struct bolt_weight *w = &m->drafter->weights[i];
		bytes.dense += (w->matrices ? ops->matrix_bytes(w->matrices) : 0) + w->value_count * sizeof *w->values;
	}
	return bytes;
}

size_t bolt_model_get_matrix_bytes(const struct bolt_model *m, const struct bolt_matrix *matrix)
{
	const size_t file_bytes = bolt_matrix_bytes(matrix);

	return m->backend ? MIN(file_bytes, m->backend->matrix_bytes(matrix)) : file_bytes;
}

double bolt_model_traffic(const struct bolt_model *m, uint32_t rows, uint32_t sequences, size_t depth)
{
	const size_t state = m->drafter ? m->drafter->state : m->state_bytes;
	double bytes = sequences * (2 * (double)state + (double)(depth * m->page_bytes) / BOLT_PAGE_TOKENS);

	for (size_t l = 0; l <= m->shape.layer_count; l++) {
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT; part++) {
			const struct bolt_weight *w = &m->layers[l].parts[part];
			const double count = (double)w->matrix_count,
			             used = is_routed(part) ? bolt_get_expected_expert_count(
			                                              count, m->shape.layers[l].top, rows)
			                                    : is_dense(m, part);
			bytes += w->matrices ? used * (double)bolt_model_get_matrix_bytes(m, w->matrices) : 0;
		}
	}
	return bytes;
}

/* Of the layers whose experts have no place yet. */
static struct bolt_layer *fewest_experts(struct bolt_model *m)
{
	struct bolt_layer *best = NULL;
	size_t fewest = SIZE_MAX;

	for (struct bolt_layer *l = m->layers; l < m->layers + m->shape.layer_count; l++) {
		const struct bolt_weight *up = &l->parts[BOLT_EXPERTS_UP];
		if (up->matrix_count && up->matrix_count <= fewest && up->matrices->place == BOLT_HOST) {
			best = l;
			fewest = up->matrix_count;
		}
	}
	return best;
}

/* The fewer experts a layer has, the more often each is wanted.  Whole layers spare a card its waits for the CPU. */
static void choose_experts(struct bolt_model *m, const struct bolt_ops *ops, size_t budget)
{
	for (struct bolt_layer *l; (l = fewest_experts(m));) {
		struct bolt_matrix *up = l->parts[BOLT_EXPERTS_UP].matrices,
		                   *down = l->parts[BOLT_EXPERTS_DOWN].matrices;
		for (size_t i = 0; i < l->parts[BOLT_EXPERTS_UP].matrix_count; i++) {
			size_t bytes = ops->matrix_bytes(&up[i]) + ops->matrix_bytes(&down[i]);
			if (bytes > budget)
				return;
			budget -= bytes;
			up[i].place = down[i].place = BOLT_DEVICE;
		}
	}
}

static int place_weight(struct bolt_weight *w, struct bolt_device *device, struct bolt_error *e)
{
	if (bolt_weight_place_vector(w, device, e) < 0 || bolt_weight_gather(w, e) < 0)
		return -1;
	return w->matrix_count ? device->ops->place(device, w->matrices, w->matrix_count, e) : 0;
}

static void release_pages(const struct bolt_weight *w, const struct bolt_matrix *m, enum bolt_pages pages)
{
	if ((pages != BOLT_KEEP_PAGES || m->repack) && !w->blocks)
		bolt_release_rows(m, 0, m->outs, pages == BOLT_EVICT_PAGES);
}

struct placing {
	struct bolt_device *device;
	enum bolt_pages pages;
	struct bolt_progress progress;
	size_t done, total;
	const struct bolt_weight *table;
};

static int place(struct placing *p, struct bolt_weight *w, bool dense, struct bolt_error *e)
{
	if (w->matrices && dense)
		w->matrices->place = BOLT_DEVICE;
	/* `total` is in planned bytes, which placement may reduce. */
	for (const struct bolt_matrix *m = w->matrices; m && m < w->matrices + w->matrix_count; m++)
		p->done += m->place == BOLT_DEVICE ? p->device->ops->matrix_bytes(m) : 0;
	if (place_weight(w, p->device, e) < 0)
		return -1;
	for (const struct bolt_matrix *m = w->matrices; m && m < w->matrices + w->matrix_count; m++)
		if (m->place == BOLT_DEVICE)
			release_pages(w, m, p->pages);
	if (w->blocks && w->matrices && w->matrix_count == 1 && w->matrices->place == BOLT_DEVICE &&
	    p->pages != BOLT_KEEP_PAGES && w != p->table) {
		free(w->blocks);
		w->blocks = NULL;
	}
	bolt_progress_update(&p->progress, (double)p->done, (double)p->total);
	return 0;
}

/*
 * From the last layer to the first.  A file that has just been written or copied, and nearly fills memory, has its end
 * in the page cache; reading it from the start would push out each part just before it was needed.
 */
int bolt_model_place(struct bolt_model *m, struct bolt_device *device, struct bolt_model_bytes bytes,
                     enum bolt_pages pages, struct bolt_error *e)
{
	const struct bolt_weight *table = &bolt_model_trunk(m)->parts[BOLT_EMBEDDING];
	struct placing p = { device, pages, { "loading", .bytes = true }, .total = bytes.dense + bytes.experts, table };
	const size_t layers = m->shape.layer_count;
	int status = 0;

	choose_experts(m, device->ops, bytes.experts);
	for (size_t step = 0; step <= layers; step++) {
		struct bolt_layer *layer = &m->layers[step < layers ? layers - 1 - step : layers];
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT && status == 0; part++)
			status = place(&p, &layer->parts[part], is_dense(m, part), e);
	}
	for (size_t i = 0; m->drafter && i < m->drafter->weight_count && status == 0; i++)
		status = place(&p, &m->drafter->weights[i], true, e);
	if (status == 0)
		status = device->ops->place_table(device, table->matrices, e);
	release_pages(table, table->matrices, pages);
	bolt_progress_end(&p.progress);
	m->backend = status == 0 ? device->ops : NULL;
	return status;
}
