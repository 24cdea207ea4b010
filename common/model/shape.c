#include "model/shape.h"

#include <math.h>

enum { MAX_WIDTH = 1 << 20 }; /* of any row: it keeps every product of sizes far from overflow */

double bolt_shape_number(struct bolt_shape_reader *r, const char *name, double value, double otherwise)
{
	if (isnan(value) && otherwise != BOLT_REQUIRED)
		return otherwise;
	if (value >= 0 && value <= 1 << 30)
		return value;
	if (r->status == 0)
		r->status = isnan(value) ? bolt_fail(r->e, "the setting %s is missing", name)
		                         : bolt_fail(r->e, "the setting %s is out of range: %g", name, value);
	return 0;
}

void bolt_shape_refuse(struct bolt_shape_reader *r, bool present, const char *feature)
{
	if (present && r->status == 0)
		r->status = bolt_fail(r->e, "not supported: %s", feature);
}

void bolt_shape_refuse_architecture(struct bolt_shape_reader *r, struct bolt_str name)
{
	r->status = bolt_fail(r->e, "the architecture '%.*s' is not supported; %s", (int)MIN(name.size, 60u), name.data,
	                      bolt_str_starts(name, "gemma") ? "Bolt E4B is a Gemma, and this is for Bolt 74B-A9B"
	                                                     : "Bolt runs Nemotron-H and Llama models");
}

void bolt_shape_add_layer(struct bolt_shape_reader *r, struct bolt_layer_shape layer)
{
	bolt_shape_refuse(r, r->shape->layer_count == BOLT_MAX_LAYERS, "more than 512 layers");
	if (r->status == 0)
		r->shape->layers[r->shape->layer_count++] = layer;
}

static bool fits(uint64_t width)
{
	return width > 0 && width <= MAX_WIDTH;
}

static bool is_head_width(uint32_t width)
{
	return width > 0 && width <= BOLT_MAX_HEAD_WIDTH && width % BOLT_WIDTH_UNIT == 0;
}

static int check_layer(const struct bolt_shape *s, const struct bolt_layer_shape *l, struct bolt_error *e)
{
	const struct bolt_mamba_shape *m = &s->mamba;

	if (l->mixer == BOLT_MAMBA && (!is_head_width(m->head_width) || !fits(m->groups) || !fits(m->heads) ||
	                               m->heads % m->groups || m->state_width < 1 || m->state_width > 1024 ||
	                               !fits(bolt_mamba_channels(m)) || m->taps < 1 || m->taps > BOLT_MAX_TAPS))
		return bolt_fail(e, "%u Mamba heads of width %u in %u groups, with a state of %u and %u taps", m->heads,
		                 m->head_width, m->groups, m->state_width, m->taps);
	if (l->mixer == BOLT_ATTENTION && (!is_head_width(s->head_width) || !fits((uint64_t)l->heads * s->head_width) ||
	                                   !fits(l->kv_heads) || l->heads % l->kv_heads))
		return bolt_fail(e, "%u attention heads of width %u over %u key heads", l->heads, s->head_width,
		                 l->kv_heads);
	if (l->mixer == BOLT_EXPERTS && (!fits(l->experts) || l->top < 1 || l->top > MIN(l->experts, BOLT_MAX_TOP)))
		return bolt_fail(e, "%u of %u experts for each token", l->top, l->experts);
	if ((l->mixer == BOLT_EXPERTS || l->mixer == BOLT_MLP) && !fits(l->width))
		return bolt_fail(e, "a width of %u", l->width);
	return 0;
}

static int check(const struct bolt_shape *s, struct bolt_error *e)
{
	if (!fits(s->hidden) || !fits(s->vocab) || s->latent > MAX_WIDTH || s->shared > MAX_WIDTH || s->context < 2 ||
	    s->layer_count == 0)
		return bolt_fail(e, "not supported: %u layers of width %u, with %u tokens and a context of %u",
		                 s->layer_count, s->hidden, s->vocab, s->context);
	for (uint32_t l = 0; l < s->layer_count; l++)
		if (check_layer(s, &s->layers[l], e) < 0)
			return bolt_fail_in(e, "layer %u is not supported", l);
	return 0;
}

int bolt_shape_read(struct bolt_shape *s, const struct bolt_store *store, struct bolt_error *e)
{
	struct bolt_shape_reader r = { s, store, e };

	memset(s, 0, sizeof *s);
	if (store->config)
		bolt_shape_read_config(&r);
	else
		bolt_shape_read_gguf(&r);
	return r.status < 0 || check(s, e) < 0 ? bolt_fail_in(e, "%s", store->path) : 0;
}
