/* Finds the drafter's weights in its files. */
#include "model/drafter.h"

#include <stdlib.h>

struct loader {
	struct bolt_finder finder;
	const struct bolt_drafter_shape *shape;
	struct bolt_drafter_tensor tensor;
};

static void spell(const struct bolt_finder *f, char name[BOLT_NAME_MAX], uint32_t expert, const char *suffix)
{
	const struct loader *l = (const struct loader *)f;

	(void)expert;
	bolt_drafter_name(name, l->shape, &l->tensor, f->store->config, suffix);
}

/* A GGUF has the finished table.  A checkpoint has a bias for each distance between slots, and one more for none. */
static int build_node_bias(struct bolt_weight *w, struct bolt_finder *f, size_t heads, struct bolt_error *e)
{
	enum { DISTANCES = 2 * BOLT_SLOTS + 1 };
	float *apart = bolt_read_values(f, bolt_find_tensor(f, 0, "relative_slot_bias"), heads * DISTANCES, e);
	float *same = apart ? bolt_read_values(f, bolt_find_tensor(f, 0, "same_slot_bias"), heads, e) : NULL;

	w->value_count = heads * BOLT_NODES * BOLT_NODES;
	w->values = same ? bolt_alloc(w->value_count, sizeof *w->values, e) : NULL;
	for (size_t i = 0; w->values && i < w->value_count; i++) {
		const size_t head = i / BOLT_NODES / BOLT_NODES, query = i / BOLT_NODES % BOLT_NODES / BOLT_RANKS,
		             key = i % BOLT_NODES / BOLT_RANKS;
		w->values[i] = apart[head * DISTANCES + BOLT_SLOTS + query - key] + (query == key ? same[head] : 0);
	}
	free(apart);
	free(same);
	return w->values ? 0 : -1;
}

static int bind(struct bolt_drafter *d, const struct bolt_store *store, struct bolt_error *e)
{
	struct loader l = { { store, spell }, &d->shape };
	const struct bolt_drafter_tensor *t = &l.tensor;

	while (bolt_drafter_next_tensor(&d->shape, &l.tensor)) {
		struct bolt_weight *w = &d->weights[t->layer * LILI_PART_COUNT + t->part];
		if (t->part == LILI_NODE_BIAS && store->config
		            ? build_node_bias(w, &l.finder, d->shape.head_heads, e) < 0
		            : bolt_weight_bind(w, &l.finder, t->form, t->size, e) < 0)
			return -1;
		if (t->biased && !w->values)
			return bolt_fail(e, "the tensor %s is missing", l.finder.name);
	}
	return 0;
}

struct bolt_drafter *bolt_drafter_open(const struct bolt_store *store, const struct bolt_shape *target,
                                       struct bolt_error *e)
{
	struct bolt_drafter_shape shape;
	struct bolt_drafter *d = NULL;

	if (bolt_drafter_shape_read(&shape, store, target, e) == 0) {
		const size_t count = (size_t)MAX(shape.layers, shape.head_layers) * LILI_PART_COUNT;
		if ((d = bolt_alloc(1, sizeof *d + count * sizeof *d->weights, e)))
			*d = (struct bolt_drafter){ shape, .weight_count = count };
	}
	if (d && bind(d, store, e) == 0)
		return d;
	bolt_drafter_close(d);
	bolt_error_locate(e, "%s", store->path);
	return NULL;
}

void bolt_drafter_close(struct bolt_drafter *d)
{
	for (size_t i = 0; d && i < d->weight_count; i++)
		bolt_weight_free(&d->weights[i]);
	free(d);
}

void bolt_drafter_limits(const struct bolt_drafter *d, struct bolt_limits *limits)
{
	limits->attention_heads = MAX(limits->attention_heads, d->shape.heads);
	limits->attention_width = MAX(limits->attention_width, d->shape.head_width);
	for (size_t i = 0; i < d->weight_count; i++)
		if (d->weights[i].matrices)
			limits->ins = MAX(limits->ins, d->weights[i].matrices->ins);
}
