#include "engine/viewing.h"

#include <stdlib.h>
#include <xxhash.h>

#include "format/hub.h"

/* Some of each of the trunk's matrices.  Any training would have changed those. */
static uint64_t fingerprint(const struct bolt_vision *v)
{
	uint64_t hash = 0;

	for (const struct bolt_weight *w = *v->blocks; w < *v->blocks + VIT_PART_COUNT; w++)
		if (w->matrices)
			hash = XXH3_64bits_withSeed(w->matrices->data, MIN(bolt_matrix_bytes(w->matrices), 1024), hash);
	return hash;
}

static int open_encoder(struct bolt_viewing *v, const struct bolt_store *model, uint32_t width, const char *wanted,
                        struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	if (wanted && strcmp(wanted, "off") == 0)
		return bolt_fail(e, "images and video are turned off, by --vision off");
	if (wanted || !bolt_has_vision(model)) {
		if (wanted ? bolt_locate_model(path, wanted, e) < 0 : !bolt_find_vision(path, model->path, width, e))
			return -1;
		if (!(model = v->store = bolt_store_open(path, e)))
			return -1;
	}
	return (v->vision = bolt_vision_open(model, width, e)) ? 0 : -1;
}

int bolt_viewing_open(struct bolt_viewing *v, const struct bolt_store *model, uint32_t width, const char *wanted,
                      struct bolt_gallery_options options, struct bolt_error *e)
{
	struct bolt_error why;

	*v = (struct bolt_viewing){ 0 };
	if (open_encoder(v, model, width, wanted, &why) == 0) {
		options.sight = v->vision->shape.sight;
		options.encoder = fingerprint(v->vision);
	} else {
		options.refusal = *e = why;
	}
	bolt_gallery_open(&v->gallery, &options);
	return !v->vision && wanted && strcmp(wanted, "off") != 0 ? -1 : 0;
}

static void let_go(struct bolt_viewing *v)
{
	if (v->medium)
		bolt_gallery_put(&v->gallery, v->medium);
	free(v->pictures.residual);
	v->medium = NULL;
	v->pictures.residual = NULL;
}

void bolt_viewing_close(struct bolt_viewing *v)
{
	let_go(v);
	bolt_gallery_close(&v->gallery);
	bolt_vision_close(v->vision);
	bolt_store_close(v->store);
}

/* Weights that have to cross to a card serve as many of a clip's pictures as make the largest image. */
static int take_up(struct bolt_viewing *v, struct bolt_medium *m, bool resident, struct bolt_error *e)
{
	const struct bolt_vision_shape *s = &v->vision->shape;
	const size_t patches = bolt_grid_patches(m->grid),
	             count = resident ? 1 : MIN(m->pictures - m->done, bolt_most_patches(&s->sight) / patches);

	let_go(v);
	if (!m->rows && !(m->rows = bolt_alloc(m->pictures * (patches / 4), s->out * sizeof *m->rows, e)))
		return -1;
	v->pictures = (struct bolt_pictures){
		m->grid,
		count,
		m->video,
		m->patches + m->done * patches * bolt_medium_patch_values(m),
		bolt_alloc(count * (patches + s->prefix), s->width * sizeof(float), e),
		m->rows + m->done * (patches / 4) * s->out,
	};
	if (!v->pictures.residual)
		return -1;
	bolt_gallery_hold(&v->gallery, v->medium = m);
	v->step = 0;
	return 0;
}

static int keep_rows(struct bolt_viewing *v, struct bolt_error *e)
{
	const struct bolt_pictures *p = &v->pictures;
	const size_t width = v->vision->shape.out;
	struct bolt_medium *m = v->medium;

	if (!bolt_type_is_finite(BOLT_F32, p->rows, p->count * (bolt_grid_patches(p->grid) / 4) * width))
		return bolt_fail(e, "the vision file is damaged: it gives rows that are not finite");
	if (m->done + p->count == m->pictures && bolt_medium_finish(m, width, e) < 0)
		return -1;
	m->done += p->count;
	return 0;
}

double bolt_viewing_step(struct bolt_viewing *v, const struct bolt_vision_pass *pass, bool resident,
                         struct bolt_medium *m, struct bolt_error *e)
{
	const uint32_t steps = bolt_vision_steps(v->vision);

	if (!v->placed && bolt_vision_place(v->vision, pass->device, resident, e) < 0)
		return -1;
	v->placed = true;
	if (v->medium != m && take_up(v, m, resident, e) < 0)
		return -1;
	const double done = (m->done + (double)v->pictures.count * (v->step + 1) / steps) / m->pictures;
	int status = bolt_vision_step(pass, &v->pictures, v->step++, e);
	if (status == 0 && v->step == steps)
		status = keep_rows(v, e);
	if (status < 0 || v->step == steps)
		let_go(v);
	return status < 0 ? -1 : done;
}
