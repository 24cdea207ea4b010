#include "convert/source.h"

#include <stdlib.h>

#include "text/vocab.h"

/* With no room yet it only counts.  What NVIDIA keeps in float32 stays so. */
static void add(struct bolt_source *s, struct bolt_item item, const uint64_t *size, const struct bolt_weight *w,
                const char *bias_name)
{
	struct bolt_item bias = { .size = { w->value_count }, 1, w->values, .type = BOLT_F32 };

	memcpy(item.size, size, item.rank * sizeof *size);
	item.matrices = w->matrices;
	item.matrix_count = w->matrix_count;
	item.values = w->matrices ? NULL : w->values;
	item.type = w->matrices && item.usual != BOLT_F32 ? w->matrices->type : BOLT_F32;
	if (s->items)
		s->items[s->count] = item;
	s->count++;
	if (!w->matrices || !w->values)
		return;
	snprintf(bias.name, sizeof bias.name, "%s", bias_name);
	bias.rope_width = item.rope_width;
	if (s->items)
		s->items[s->count] = bias;
	s->count++;
}

static void list_model(struct bolt_source *s)
{
	const struct bolt_shape *shape = &s->model->shape;
	char bias[BOLT_NAME_MAX];

	for (struct bolt_tensor_spec t = { 0 }; bolt_next_tensor(shape, &t);) {
		struct bolt_item item = { .rank = t.rank, .usual = t.type };
		item.takes_scale = t.part != BOLT_EMBEDDING && t.part != BOLT_LATENT_IN && t.part != BOLT_LATENT_OUT;
		if (shape->llama && !shape->rope_adjacent && (t.part == BOLT_QUERY || t.part == BOLT_KEY))
			item.rope_width = shape->head_width;
		bolt_gguf_name(item.name, shape, t.part, t.layer, NULL);
		add(s, item, t.size, &s->model->layers[t.layer].parts[t.part],
		    bolt_gguf_name(bias, shape, t.part, t.layer, "bias"));
	}
}

static void list_drafter(struct bolt_source *s)
{
	const struct bolt_drafter_shape *shape = &s->drafter->shape;
	char bias[BOLT_NAME_MAX];

	for (struct bolt_drafter_tensor t = { 0 }; bolt_drafter_next_tensor(shape, &t);) {
		struct bolt_item item = { .rank = t.rank, .usual = t.type };
		item.takes_scale = t.type == BOLT_NVFP4;
		bolt_drafter_name(item.name, shape, &t, false, NULL);
		add(s, item, t.size, &s->drafter->weights[t.layer * LILI_PART_COUNT + t.part],
		    bolt_drafter_name(bias, shape, &t, false, "bias"));
	}
}

static void list_vision(struct bolt_source *s)
{
	char bias[BOLT_NAME_MAX];

	for (struct bolt_vision_tensor t = { 0 }; bolt_vision_next_tensor(&s->vision->shape, &t);) {
		struct bolt_item item = { .rank = t.rank, .usual = t.type };
		bolt_vision_name(item.name, t.part, t.block, false, NULL);
		add(s, item, t.stored, &s->vision->blocks[t.block][t.part],
		    bolt_vision_name(bias, t.part, t.block, false, "bias"));
	}
}

static int open_model(struct bolt_source *s, struct bolt_error *e)
{
	struct bolt_model *m = s->model = bolt_model_open(s->store, false, e);

	for (size_t l = 0; m && l < m->shape.layer_count; l++)
		if (m->shape.layers[l].mixer == BOLT_MAMBA &&
		    bolt_weight_transpose(&m->layers[l].parts[BOLT_SSM_TAPS], bolt_mamba_channels(&m->shape.mamba), e) <
		            0)
			return -1;
	return m ? 0 : -1;
}

int bolt_source_open(struct bolt_source *s, const struct bolt_store *store, bool vision, struct bolt_error *e)
{
	*s = (struct bolt_source){ store };
	if (vision || (!store->config && bolt_has_vision(store)))
		s->vision = bolt_vision_open(store, 0, e);
	else if (bolt_is_drafter(store))
		s->drafter = bolt_drafter_open(store, NULL, e);
	else if (open_model(s, e) < 0)
		return -1;
	if (!s->vision && !s->drafter && !s->model)
		return -1;

	void (*list)(struct bolt_source *) = s->vision ? list_vision : s->drafter ? list_drafter : list_model;
	list(s);
	if (!(s->items = bolt_alloc(s->count, sizeof *s->items, e)))
		return -1;
	s->count = 0;
	list(s);
	return 0;
}

void bolt_source_close(struct bolt_source *s)
{
	bolt_model_close(s->model);
	bolt_drafter_close(s->drafter);
	bolt_vision_close(s->vision);
	free(s->items);
}

/* A GGUF's own description, less what a conversion changes. */
static void copy_description(const struct bolt_gguf *g, struct bolt_gguf_writer *w)
{
	for (const struct bolt_gguf_key *key = g->keys; key < g->keys + g->key_count; key++) {
		struct bolt_str name = key->name;
		if (bolt_str_skip(&name, "general.") && !bolt_str_is(name, "architecture") &&
		    !bolt_str_is(name, "alignment") && !bolt_str_is(name, "file_type"))
			bolt_gguf_copy_key(w, key);
	}
}

static int put_tokenizer(const struct bolt_store *model, uint32_t size, bool drafter, struct bolt_gguf_writer *w,
                         struct bolt_error *e)
{
	const struct bolt_gguf *g = &model->gguf;

	for (const struct bolt_gguf_key *key = g->keys; key < g->keys + g->key_count; key++)
		if (bolt_str_starts(key->name, "tokenizer.") &&
		    !(drafter && bolt_str_is(key->name, "tokenizer.ggml.mask_token_id")))
			bolt_gguf_copy_key(w, key);
	if (!model->config)
		return 0;
	struct bolt_vocab *vocab = bolt_vocab_read(model, e);
	const int status = vocab ? bolt_vocab_write_gguf(vocab, w, size, e) : -1;
	bolt_vocab_free(vocab);
	return status;
}

int bolt_source_keys(const struct bolt_source *s, const struct bolt_store *model, struct bolt_gguf_writer *w,
                     struct bolt_error *e)
{
	struct bolt_shape target;

	if (s->vision)
		bolt_vision_shape_write(&s->vision->shape, w);
	else if (s->drafter)
		bolt_drafter_shape_write(&s->drafter->shape, w);
	else
		bolt_shape_write(&s->model->shape, w);
	copy_description(&s->store->gguf, w);
	if (!s->drafter)
		return s->vision ? 0 : put_tokenizer(s->store, s->model->shape.vocab, false, w, e);
	if (bolt_shape_read(&target, model, e) < 0)
		return -1;
	if (bolt_drafter_shape_read(&(struct bolt_drafter_shape){ 0 }, s->store, &target, e) < 0)
		return bolt_fail_in(e, "%s", s->store->path);
	return put_tokenizer(model, target.vocab, true, w, e);
}
