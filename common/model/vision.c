/* The table of the vision encoder's tensors, and finding them in a file. */
#include "model/vision.h"

#include <stdlib.h>

#define RADIO "vision_model.radio_model.model."

enum extent { NONE, PATCH, PAIR, POSITIONS, PREFIX, WIDTH, MLP, MERGED, PROJECTOR, OUT };

/* A block's names lack their start.  One that ends in "." takes a suffix. */
static const struct entry {
	const char *gguf, *checkpoint;
	enum bolt_form form;
	enum bolt_type type;
	enum extent size[2];
} entries[] = {
/* clang-format off */
#define VECTOR BOLT_VECTOR, BOLT_F32
#define MATRIX(type) BOLT_MATRIX, BOLT_##type
	[VIT_PATCH] =           { "v.patch_embd.weight", RADIO "patch_generator.embedder.weight", MATRIX(F32),
	                          { PATCH, WIDTH } },
	[VIT_PAIR_PATCH] =      { "v.patch_embd.weight.1", RADIO "patch_generator.video_embedder.weight", MATRIX(F32),
	                          { PAIR, WIDTH } },
	[VIT_POSITIONS] =       { "v.position_embd.weight", RADIO "patch_generator.pos_embed", MATRIX(F32),
	                          { WIDTH, POSITIONS } },
	[VIT_PREFIX] =          { "v.class_embd", RADIO "patch_generator.cls_token.token", MATRIX(F32),
	                          { WIDTH, PREFIX } },
	[VIT_MERGE_NORM] =      { "mm.model.mlp.0.", "mlp1.0.", VECTOR, { MERGED } },
	[VIT_PROJECTOR_UP] =    { "mm.model.mlp.1.", "mlp1.1.", MATRIX(BF16), { MERGED, PROJECTOR } },
	[VIT_PROJECTOR_DOWN] =  { "mm.model.mlp.3.", "mlp1.3.", MATRIX(BF16), { PROJECTOR, OUT } },

	[VIT_ATTENTION_GAIN] =  { "ln1.weight", "norm1.weight", VECTOR, { WIDTH } },
	[VIT_ATTENTION_SHIFT] = { "ln1.bias", "norm1.bias", VECTOR, { WIDTH } },
	[VIT_QUERY] =           { "attn_q.", "attn.qkv.", MATRIX(BF16), { WIDTH, WIDTH } },
	[VIT_KEY] =             { "attn_k.", "attn.qkv.", MATRIX(BF16), { WIDTH, WIDTH } },
	[VIT_VALUE] =           { "attn_v.", "attn.qkv.", MATRIX(BF16), { WIDTH, WIDTH } },
	[VIT_OUT] =             { "attn_out.", "attn.proj.", MATRIX(BF16), { WIDTH, WIDTH } },
	[VIT_MLP_GAIN] =        { "ln2.weight", "norm2.weight", VECTOR, { WIDTH } },
	[VIT_MLP_SHIFT] =       { "ln2.bias", "norm2.bias", VECTOR, { WIDTH } },
	[VIT_UP] =              { "ffn_up.", "mlp.fc1.", MATRIX(BF16), { WIDTH, MLP } },
	[VIT_DOWN] =            { "ffn_down.", "mlp.fc2.", MATRIX(BF16), { MLP, WIDTH } },
	/* clang-format on */
};

bool bolt_vision_next_tensor(const struct bolt_vision_shape *s, struct bolt_vision_tensor *t)
{
	const uint64_t extents[] = {
		[NONE] = 1,
		[PATCH] = BOLT_PATCH_VALUES,
		[PAIR] = 2 * (uint64_t)BOLT_PATCH_VALUES,
		[POSITIONS] = (uint64_t)s->side * s->side,
		[PREFIX] = s->prefix,
		[WIDTH] = s->width,
		[MLP] = s->mlp,
		[MERGED] = 4 * (uint64_t)s->width,
		[PROJECTOR] = s->projector,
		[OUT] = s->out,
	};

	if (t->rank && ++t->part == VIT_PART_COUNT) {
		t->part = VIT_ATTENTION_GAIN;
		if (++t->block == s->blocks)
			return false;
	}
	const struct entry *entry = &entries[t->part];
	const uint64_t ins = extents[entry->size[0]], outs = extents[entry->size[1]];
	*t = (struct bolt_vision_tensor){
		t->part,         t->block, entry->form, entry->type, entry->size[1] ? 2 : 1, { ins, outs, 1, 1 },
		{ ins, outs, 1 }
	};
	t->biased = t->form == BOLT_MATRIX && t->part > VIT_ATTENTION_GAIN;
	if (t->part <= VIT_PAIR_PATCH) {
		memcpy(t->stored, (uint64_t[]){ BOLT_PATCH, BOLT_PATCH, ins / BOLT_PATCH / BOLT_PATCH, outs },
		       sizeof t->stored);
		t->rank = 4;
	}
	return true;
}

const char *bolt_vision_name(char name[BOLT_NAME_MAX], enum bolt_vision_part part, uint32_t block, bool checkpoint,
                             const char *suffix)
{
	const char *stem = checkpoint ? entries[part].checkpoint : entries[part].gguf;

	suffix = !bolt_ends_with(stem, ".") ? "" : suffix ? suffix : "weight";
	if (part < VIT_ATTENTION_GAIN)
		snprintf(name, BOLT_NAME_MAX, "%s%s", stem, suffix);
	else
		snprintf(name, BOLT_NAME_MAX, "%s%u.%s%s", checkpoint ? RADIO "blocks." : "v.blk.", block, stem,
		         suffix);
	return name;
}

bool bolt_has_vision(const struct bolt_store *store)
{
	char name[BOLT_NAME_MAX];

	return bolt_store_find(store, bolt_vision_name(name, VIT_PATCH, 0, store->config, NULL));
}

struct loader {
	struct bolt_finder finder;
	struct bolt_vision_tensor tensor;
	bool fused; /* Q, K and V are one tensor */
};

static bool is_fused(const struct loader *l)
{
	return l->fused && l->tensor.part >= VIT_QUERY && l->tensor.part <= VIT_VALUE;
}

static void spell(const struct bolt_finder *f, char name[BOLT_NAME_MAX], uint32_t expert, const char *suffix)
{
	const struct loader *l = (const struct loader *)f;

	(void)expert;
	if (is_fused(l) && !f->store->config)
		snprintf(name, BOLT_NAME_MAX, "v.blk.%u.attn_qkv.%s", l->tensor.block, suffix ? suffix : "weight");
	else
		bolt_vision_name(name, l->tensor.part, l->tensor.block, f->store->config, suffix);
}

/* The first four have no suffix, and formats fold them in different ways. */
static int bind_table(struct bolt_weight *w, struct loader *l, struct bolt_error *e)
{
	const struct bolt_tensor *t = bolt_find_tensor(&l->finder, 0, NULL);
	const uint64_t *size = l->tensor.size;

	if (!t)
		return bolt_fail(e, "the tensor %s is missing", l->finder.name);
	if (!t->readable || bolt_type_info(t->type).weights != 1 || t->count != size[0] * size[1])
		return bolt_fail(e, "%s is not %u x %u of floats", t->name, (unsigned)size[0], (unsigned)size[1]);
	if (!(w->matrices = bolt_alloc(1, sizeof *w->matrices, e)))
		return -1;
	w->matrix_count = 1;
	*w->matrices = (struct bolt_matrix){ t->data, t->type, .outs = size[1], .ins = size[0], .scale = 1 };
	return 0;
}

static int bind(struct bolt_weight *w, struct loader *l, struct bolt_error *e)
{
	const struct bolt_vision_tensor *t = &l->tensor;
	const uint64_t size[] = { t->size[0], t->size[1] * (is_fused(l) ? 3 : 1), 1 };

	if (t->part <= VIT_PREFIX)
		return bind_table(w, l, e);
	if (bolt_weight_bind(w, &l->finder, t->form, size, e) < 0)
		return -1;
	if (t->biased && !w->values)
		return bolt_fail(e, "the tensor %s is missing", l->finder.name);
	if (w->matrices && w->matrices->in_scales)
		return bolt_fail(e, "not supported: a vision encoder in EXL3 or in a checkpoint's NVFP4");
	if (w->matrices && w->values && is_fused(l)) {
		const size_t third = t->part - VIT_QUERY;
		w->value_count = w->matrices->outs = (uint32_t)t->size[1];
		w->matrices->data = (const char *)w->matrices->data + third * bolt_matrix_bytes(w->matrices);
		memmove(w->values, w->values + third * w->value_count, w->value_count * sizeof *w->values);
	}
	return 0;
}

struct bolt_vision *bolt_vision_open(const struct bolt_store *store, uint32_t width, struct bolt_error *e)
{
	struct loader l = { { store, spell },
		            .fused = store->config || bolt_store_find(store, "v.blk.0.attn_qkv.weight") };
	struct bolt_vision_shape shape;
	struct bolt_vision *v = NULL;
	int status = bolt_vision_shape_read(&shape, store, e);

	if (status == 0 && width && shape.out != width)
		status = bolt_fail(e, "it is for a model of width %u, and this one's is %u", shape.out, width);
	if (status == 0 && (v = bolt_alloc(1, sizeof *v + shape.blocks * sizeof *v->blocks, e)))
		v->shape = shape;
	while (v && status == 0 && bolt_vision_next_tensor(&shape, &l.tensor))
		status = bind(&v->blocks[l.tensor.block][l.tensor.part], &l, e);
	if (v && status == 0)
		return v;
	bolt_vision_close(v);
	bolt_error_locate(e, "%s", store->path);
	return NULL;
}

void bolt_vision_close(struct bolt_vision *v)
{
	for (size_t block = 0; v && block < v->shape.blocks; block++)
		for (size_t part = 0; part < VIT_PART_COUNT; part++)
			bolt_weight_free(&v->blocks[block][part]);
	free(v);
}
