/* The vision encoder's dimensions, from its tensors, and its settings, from a GGUF's keys or a config.json. */
#include "model/shape.h"
#include "model/vision.h"

#define PROJECTOR_TYPE "nemotron_omni"

enum { PIXELS = BOLT_PATCH * BOLT_PATCH, WIDEST = 1 << 16, MOST_BLOCKS = 128, MOST_PATCHES = 1 << 16 };

const struct bolt_vision_shape bolt_usual_vision = {
	.width = 1280,
	.blocks = 32,
	.heads = 16,
	.mlp = 5120,
	.prefix = 10,
	.side = 128,
	.projector = 20480,
	.out = 4096,
	.sight.least_patches = 1024,
	.sight.most_patches = 13312,
	.epsilon = 1e-6f,
	.sight.mean = { 0.48145466f, 0.4578275f, 0.40821073f },
	.sight.deviation = { 0.26862954f, 0.26130258f, 0.27577711f },
};

/* A key of a config.json is looked for in "vision_config" and then at the top. */
static double setting(struct bolt_shape_reader *r, const char *gguf, const char *config, size_t index, double otherwise)
{
	const json_t *top = r->store->config, *value = bolt_json_get(bolt_json_get(top, "vision_config"), config);

	if (!top)
		return bolt_shape_number(r, gguf, bolt_gguf_number(bolt_gguf_find(&r->store->gguf, gguf), index),
		                         otherwise);
	value = value ? value : bolt_json_get(top, config);
	value = json_is_array(value) ? json_array_get(value, index) : value;
	return bolt_shape_number(r, config, json_is_number(value) ? json_number_value(value) : NAN, otherwise);
}

/* 0 if the tensor is missing. */
static uint32_t extent(const struct bolt_store *store, enum bolt_vision_part part, uint32_t block, size_t axis)
{
	char name[BOLT_NAME_MAX];
	const struct bolt_tensor *t = bolt_store_find(store, bolt_vision_name(name, part, block, store->config, NULL));

	return t ? (uint32_t)MIN(t->size[axis], UINT32_MAX) : 0;
}

static void read_settings(struct bolt_vision_shape *s, struct bolt_shape_reader *r)
{
	const struct bolt_vision_shape *usual = &bolt_usual_vision;
	const uint32_t unit = r->store->config ? 1 : PIXELS;

	s->heads = (uint32_t)setting(r, "clip.vision.attention.head_count", "num_attention_heads", 0, usual->heads);
	s->epsilon = (float)setting(r, "clip.vision.attention.layer_norm_epsilon", "layer_norm_eps", 0, usual->epsilon);
	s->sight.least_patches = (uint32_t)setting(r, "clip.vision.image_min_pixels", "min_num_patches", 0,
	                                           usual->sight.least_patches * unit) /
	                         unit;
	s->sight.most_patches = (uint32_t)setting(r, "clip.vision.image_max_pixels", "max_num_patches", 0,
	                                          usual->sight.most_patches * unit) /
	                        unit;
	for (size_t i = 0; i < LEN(s->sight.mean); i++) {
		s->sight.mean[i] = (float)setting(r, "clip.vision.image_mean", "norm_mean", i, usual->sight.mean[i]);
		s->sight.deviation[i] =
		        (float)setting(r, "clip.vision.image_std", "norm_std", i, usual->sight.deviation[i]);
		bolt_shape_refuse(r, s->sight.deviation[i] < 1e-6f, "a standard deviation of 0");
	}
	s->blocks = (uint32_t)setting(r, "clip.vision.block_count", "num_hidden_layers", 0, usual->blocks);
}

static bool is_width(uint32_t width)
{
	return width > 0 && width <= WIDEST && width % (2 * BOLT_WIDTH_UNIT) == 0;
}

int bolt_vision_shape_read(struct bolt_vision_shape *s, const struct bolt_store *store, struct bolt_error *e)
{
	const struct bolt_str kind = bolt_gguf_string(&store->gguf, "clip.projector_type");
	struct bolt_shape_reader r = { NULL, store, e };

	if (!bolt_has_vision(store))
		return bolt_fail(e, "it holds no vision encoder");
	if (!store->config && !bolt_str_is(kind, PROJECTOR_TYPE))
		return bolt_fail(e, "not supported: the projector '%.*s'; Bolt's is " PROJECTOR_TYPE,
		                 (int)MIN(kind.size, 60u), kind.data);
	*s = (struct bolt_vision_shape){
		.width = extent(store, VIT_PREFIX, 0, 0),
		.mlp = extent(store, VIT_UP, 0, 1),
		.prefix = extent(store, VIT_PREFIX, 0, 1),
		.side = (uint32_t)sqrt(extent(store, VIT_POSITIONS, 0, 1)),
		.projector = extent(store, VIT_PROJECTOR_UP, 0, 1),
		.out = extent(store, VIT_PROJECTOR_DOWN, 0, 1),
	};
	s->sight.width = s->out;
	read_settings(s, &r);
	for (size_t i = 0; i < store->tensor_count; i++)
		bolt_shape_refuse(&r,
		                  strstr(store->tensors[i].name, "vision_final_layernorm") ||
		                          strstr(store->tensors[i].name, "v.post_ln."),
		                  "a norm after the vision encoder's last block");
	bolt_shape_refuse(&r,
	                  !is_width(s->width) || !is_width(s->mlp) || !is_width(s->projector) || !is_width(s->out) ||
	                          !s->heads || s->width % (s->heads * (uint64_t)BOLT_WIDTH_UNIT) ||
	                          s->width / s->heads > BOLT_MAX_HEAD_WIDTH || !s->blocks || s->blocks > MOST_BLOCKS ||
	                          !s->side || s->prefix > BOLT_PAGE_TOKENS,
	                  "the vision encoder's widths, or it lacks a tensor");
	bolt_shape_refuse(&r,
	                  s->sight.least_patches < 4 || s->sight.least_patches > s->sight.most_patches ||
	                          s->sight.most_patches > MOST_PATCHES,
	                  "the vision encoder's limits on patches");
	return r.status;
}

void bolt_vision_shape_write(const struct bolt_vision_shape *s, struct bolt_gguf_writer *w)
{
	const struct {
		const char *name;
		uint32_t value;
	} counts[] = {
		{ "clip.vision.embedding_length", s->width },
		{ "clip.vision.feed_forward_length", s->mlp },
		{ "clip.vision.block_count", s->blocks },
		{ "clip.vision.attention.head_count", s->heads },
		{ "clip.vision.image_size", 512 },
		{ "clip.vision.patch_size", BOLT_PATCH },
		{ "clip.vision.projection_dim", s->out },
		{ "clip.vision.projector.scale_factor", 2 },
		{ "clip.vision.image_min_pixels", s->sight.least_patches * PIXELS },
		{ "clip.vision.image_max_pixels", s->sight.most_patches * PIXELS },
	};

	bolt_gguf_set_string(w, "general.architecture", "clip");
	bolt_gguf_set_string(w, "clip.projector_type", PROJECTOR_TYPE);
	bolt_gguf_set_number(w, "clip.has_vision_encoder", GGUF_BOOL, true);
	bolt_gguf_set_number(w, "clip.use_gelu", GGUF_BOOL, true);
	for (size_t i = 0; i < LEN(counts); i++)
		bolt_gguf_set_number(w, counts[i].name, GGUF_U32, counts[i].value);
	bolt_gguf_set_number(w, "clip.vision.attention.layer_norm_epsilon", GGUF_F32, s->epsilon);
	for (size_t i = 0; i < 2; i++) {
		bolt_gguf_put_key(w, i ? "clip.vision.image_std" : "clip.vision.image_mean", GGUF_F32,
		                  LEN(s->sight.mean));
		for (size_t channel = 0; channel < LEN(s->sight.mean); channel++)
			bolt_gguf_put_number(w, GGUF_F32, (i ? s->sight.deviation : s->sight.mean)[channel]);
	}
}
