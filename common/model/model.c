#include "model/model.h"

#include <math.h>
#include <stdlib.h>

struct loader {
	struct bolt_finder finder;
	const struct bolt_shape *shape;
	struct bolt_prefixes prefixes;
	struct bolt_tensor_spec spec;
};

static void spell(const struct bolt_finder *f, char name[BOLT_NAME_MAX], uint32_t expert, const char *suffix)
{
	const struct loader *l = (const struct loader *)f;

	if (f->store->config) {
		bolt_checkpoint_name(name, l->shape, l->prefixes, &l->spec, expert, suffix);
		return;
	}
	if (l->spec.part == BOLT_LATENT_IN || l->spec.part == BOLT_LATENT_OUT) { /* as Ollama spells them */
		snprintf(name, BOLT_NAME_MAX, "blk.%u.ffn_latent_%s.%s", l->spec.layer,
		         l->spec.part == BOLT_LATENT_IN ? "in" : "out", suffix ? suffix : "weight");
		if (bolt_store_find(f->store, name))
			return;
	}
	bolt_gguf_name(name, l->shape, l->spec.part, l->spec.layer, suffix);
}

static int bind(struct bolt_model *m, const struct bolt_store *store, struct bolt_error *e)
{
	struct loader l = { { store, spell }, &m->shape, bolt_checkpoint_prefixes(store, &m->shape) };

	for (l.spec = (struct bolt_tensor_spec){ 0 }; bolt_next_tensor(&m->shape, &l.spec);) {
		struct bolt_weight *w = &m->layers[l.spec.layer].parts[l.spec.part];
		if (bolt_weight_bind(w, &l.finder, l.spec.form, l.spec.size, e) < 0 ||
		    (l.spec.part == BOLT_SSM_TAPS && bolt_weight_transpose(w, l.spec.size[0], e) < 0))
			return bolt_fail_in(e, "%s", store->path);
		const bool table = l.spec.part == BOLT_EMBEDDING;
		if (w->matrices && (table && !m->shape.tied ? bolt_is_exl3(w->matrices->type)
		                    : table                 ? w->matrices->type >= BOLT_EXL3
		                                            : w->matrices->type >= BOLT_EXL3_ROWS))
			return bolt_fail(e, "%s: not supported: this form of EXL3 for %s", store->path, l.finder.name);
		if (l.spec.part == BOLT_SSM_A && store->config) /* a checkpoint holds log(-A) */
			for (size_t i = 0; i < w->value_count; i++)
				w->values[i] = -expf(w->values[i]);
	}
	return 0;
}

static void lay_out_sequence(struct bolt_model *m)
{
	const struct bolt_shape *s = &m->shape;

	for (size_t i = 0; i < s->layer_count; i++) {
		m->layers[i].state = m->state_bytes;
		m->layers[i].draft_row = m->draft_row_bytes;
		m->layers[i].cache = m->page_bytes;
		if (s->layers[i].mixer == BOLT_MAMBA) {
			m->state_bytes += bolt_mamba_state_bytes(&s->mamba);
			m->draft_row_bytes += bolt_mamba_row_bytes(&s->mamba);
		} else if (s->layers[i].mixer == BOLT_ATTENTION) {
			m->page_bytes +=
			        bolt_attention_page_bytes(s->layers[i].kv_heads, s->head_width, m->eight_bit_cache);
		}
	}
}

struct bolt_model *bolt_model_open(const struct bolt_store *store, bool eight_bit_cache, struct bolt_error *e)
{
	struct bolt_shape shape;

	if (bolt_shape_read(&shape, store, e) < 0)
		return NULL;
	struct bolt_model *m = bolt_alloc(1, sizeof *m + (shape.layer_count + 1) * sizeof m->layers[0], e);
	if (!m)
		return NULL;
	m->shape = shape;
	m->eight_bit_cache = eight_bit_cache;
	lay_out_sequence(m);
	if (bind(m, store, e) == 0)
		return m;
	bolt_model_close(m);
	return NULL;
}

void bolt_model_close(struct bolt_model *m)
{
	for (size_t l = 0; m && l <= m->shape.layer_count; l++)
		for (size_t part = 0; part < BOLT_PART_COUNT; part++)
			bolt_weight_free(&m->layers[l].parts[part]);
	free(m);
}

void bolt_model_limits(const struct bolt_model *m, struct bolt_limits *limits)
{
	const struct bolt_shape *s = &m->shape;

	limits->vocab = s->vocab;
	limits->hidden = s->hidden;
	limits->eight_bit_cache = m->eight_bit_cache;
	limits->mamba = s->mamba;
	limits->attention_width = s->head_width;
	for (const struct bolt_layer_shape *l = s->layers; l < s->layers + s->layer_count; l++) {
		limits->attention_heads = MAX(limits->attention_heads, l->heads);
		limits->top = MAX(limits->top, l->top);
	}
	for (struct bolt_tensor_spec t = { 0 }; bolt_next_tensor(s, &t);) {
		if (t.form != BOLT_VECTOR)
			limits->ins = MAX(limits->ins, (uint32_t)t.size[0]);
		if (t.part == BOLT_EXPERTS_UP) {
			limits->expert_ins = (uint32_t)t.size[0];
			limits->expert_width = MAX(limits->expert_width, (uint32_t)t.size[1]);
			limits->experts = MAX(limits->experts, (uint32_t)t.size[2]);
		}
	}
	if (m->drafter)
		bolt_drafter_limits(m->drafter, limits);
	if (m->vision)
		bolt_vision_limits(m->vision, limits);
}

void bolt_model_attach(struct bolt_model *m, struct bolt_drafter *drafter)
{
	if (m->drafter)
		m->state_bytes = m->drafter->state;
	if (!(m->drafter = drafter))
		return;
	drafter->state = m->state_bytes;
	m->state_bytes += bolt_drafter_state_bytes(drafter);
}
