/* A shape from the keys of a GGUF, and back.  Any number may be given once, or for each block. */
#include "model/tensors.h"

#define ARCHITECTURE "nemotron_h_moe"

static const struct bolt_gguf_key *find(const struct bolt_shape_reader *r, const char *name)
{
	struct bolt_str architecture = bolt_gguf_string(&r->store->gguf, "general.architecture");
	char full[128];

	snprintf(full, sizeof full, "%.*s.%s", (int)architecture.size, architecture.data, name);
	return bolt_gguf_find(&r->store->gguf, full);
}

static double number(struct bolt_shape_reader *r, const char *name, uint32_t block, double otherwise)
{
	return bolt_shape_number(r, name, bolt_gguf_number(find(r, name), block), otherwise);
}

static uint32_t count(struct bolt_shape_reader *r, const char *name, uint32_t block, double otherwise)
{
	return (uint32_t)number(r, name, block, otherwise);
}

/* No key holds the size of the vocabulary for certain, or a layer's count of experts at all.  0 for no such matrix. */
static uint32_t outs_of(const struct bolt_shape_reader *r, enum bolt_part part, uint32_t layer)
{
	char name[BOLT_NAME_MAX];
	const struct bolt_tensor *t = bolt_store_find(r->store, bolt_gguf_name(name, r->shape, part, layer, NULL));

	return t ? (uint32_t)MIN(t->size[1], UINT32_MAX) : 0;
}

static void add_attention(struct bolt_shape_reader *r, uint32_t block)
{
	uint32_t heads = count(r, "attention.head_count", block, BOLT_REQUIRED),
	         even = r->shape->hidden / MAX(heads, 1u);

	r->shape->head_width = count(r, "attention.key_length", block, even);
	bolt_shape_add_layer(r, (struct bolt_layer_shape){ BOLT_ATTENTION, heads,
	                                                   count(r, "attention.head_count_kv", block, heads) });
}

static void add_mamba(struct bolt_shape_reader *r, uint32_t block)
{
	uint32_t heads = count(r, "ssm.time_step_rank", block, BOLT_REQUIRED);

	r->shape->mamba = (struct bolt_mamba_shape){
		.heads = heads,
		.head_width = count(r, "ssm.inner_size", block, BOLT_REQUIRED) / MAX(heads, 1u),
		.state_width = count(r, "ssm.state_size", block, BOLT_REQUIRED),
		.groups = count(r, "ssm.group_count", block, BOLT_REQUIRED),
		.taps = count(r, "ssm.conv_kernel", block, BOLT_REQUIRED),
	};
	bolt_shape_add_layer(r, (struct bolt_layer_shape){ BOLT_MAMBA });
}

static void add_nemotron_block(struct bolt_shape_reader *r, uint32_t block)
{
	uint32_t width = count(r, "feed_forward_length", block, BOLT_REQUIRED);
	struct bolt_layer_shape layer = { BOLT_MLP, .width = width, .experts = outs_of(r, BOLT_ROUTER, block) };

	if (layer.experts) {
		layer.mixer = BOLT_EXPERTS;
		layer.width = count(r, "expert_feed_forward_length", block, width);
		layer.top = count(r, "expert_used_count", block, BOLT_REQUIRED);
	}
	if (count(r, "attention.head_count_kv", block, BOLT_REQUIRED))
		add_attention(r, block);
	else if (width == 0)
		add_mamba(r, block);
	else
		bolt_shape_add_layer(r, layer);
}

static void read_nemotron(struct bolt_shape_reader *r, uint32_t blocks)
{
	enum { SIGMOID = 2 };
	struct bolt_shape *s = r->shape;
	uint32_t groups = count(r, "expert_group_count", 0, 1), predictors = count(r, "nextn_predict_layers", 0, 0);
	double scale = number(r, "expert_weights_scale", 0, 1);

	s->latent = count(r, "moe_latent_size", 0, 0);
	s->shared = count(r, "expert_shared_feed_forward_length", 0, 0);
	s->expert_scale = scale > 0 ? (float)scale : 1;
	s->expert_normalise = count(r, "expert_weights_norm", 0, 0);
	bolt_shape_refuse(r, groups > 1 && count(r, "expert_group_used_count", 0, 1) < groups,
	                  "routing by groups of experts");
	bolt_shape_refuse(r, count(r, "expert_gating_func", 0, SIGMOID) != SIGMOID, "routing other than by sigmoid");
	for (uint32_t block = 0; block + predictors < blocks && r->status == 0; block++)
		add_nemotron_block(r, block);
}

static void read_llama(struct bolt_shape_reader *r, uint32_t blocks)
{
	struct bolt_shape *s = r->shape;
	struct bolt_str scaling = bolt_gguf_string(&r->store->gguf, "llama.rope.scaling.type");

	s->rope_base = (float)number(r, "rope.freq_base", 0, 10000);
	s->rope_adjacent = true; /* the converter has reordered the rows of q and k to suit */
	for (uint32_t block = 0; block < blocks && r->status == 0; block++) {
		add_attention(r, block);
		bolt_shape_add_layer(r, (struct bolt_layer_shape){ BOLT_MLP, .width = count(r, "feed_forward_length",
		                                                                            block, BOLT_REQUIRED) });
	}
	bolt_shape_refuse(r,
	                  (scaling.size && !bolt_str_is(scaling, "none")) ||
	                          bolt_store_find(r->store, "rope_freqs.weight") ||
	                          count(r, "rope.dimension_count", 0, s->head_width) != s->head_width,
	                  "scaled or partial RoPE");
}

void bolt_shape_read_gguf(struct bolt_shape_reader *r)
{
	struct bolt_str architecture = bolt_gguf_string(&r->store->gguf, "general.architecture");
	struct bolt_shape *s = r->shape;

	s->llama = bolt_str_is(architecture, "llama");
	if (!s->llama && !bolt_str_is(architecture, ARCHITECTURE) && !bolt_str_is(architecture, "nemotron_h")) {
		bolt_shape_refuse_architecture(r, architecture);
		return;
	}
	s->hidden = count(r, "embedding_length", 0, BOLT_REQUIRED);
	s->context = count(r, "context_length", 0, BOLT_REQUIRED);
	s->vocab = outs_of(r, BOLT_EMBEDDING, 0);
	if (s->vocab == 0)
		s->vocab = count(r, "vocab_size", 0, 1); /* the loader will say what is missing */
	s->tied = s->llama && outs_of(r, BOLT_HEAD, 0) == 0;
	const char *epsilon = "attention.layer_norm_rms_epsilon";
	s->epsilon = (float)number(r, find(r, epsilon) ? epsilon : "attention.layer_norm_epsilon", 0, BOLT_REQUIRED);
	(s->llama ? read_llama : read_nemotron)(r, count(r, "block_count", 0, BOLT_REQUIRED));
}

static const char *architecture_of(const struct bolt_shape *s)
{
	for (size_t l = 0; l < s->layer_count; l++)
		if (s->layers[l].experts)
			return ARCHITECTURE;
	return s->llama ? "llama" : "nemotron_h";
}

static void put(struct bolt_gguf_writer *w, const struct bolt_shape *s, const char *name, enum bolt_gguf_type type,
                double value)
{
	char full[128];

	snprintf(full, sizeof full, "%s.%s", architecture_of(s), name);
	bolt_gguf_set_number(w, full, type, value);
}

/* The member of each layer's shape that lies at `offset`. */
static void put_by_layer(struct bolt_gguf_writer *w, const struct bolt_shape *s, const char *name, size_t offset)
{
	char full[128];

	snprintf(full, sizeof full, "%s.%s", architecture_of(s), name);
	bolt_gguf_put_key(w, full, GGUF_I32, s->layer_count);
	for (size_t l = 0; l < s->layer_count; l++)
		bolt_gguf_put_number(w, GGUF_I32, *(const uint32_t *)((const char *)&s->layers[l] + offset));
}

static void write_experts(struct bolt_gguf_writer *w, const struct bolt_shape *s, uint32_t most)
{
	put_by_layer(w, s, "expert_feed_forward_length", offsetof(struct bolt_layer_shape, width));
	put_by_layer(w, s, "expert_used_count", offsetof(struct bolt_layer_shape, top));
	put(w, s, "expert_count", GGUF_U32, most);
	put(w, s, "expert_shared_count", GGUF_U32, s->shared > 0);
	put(w, s, "expert_shared_feed_forward_length", GGUF_U32, s->shared);
	put(w, s, "expert_group_count", GGUF_U32, 1);
	put(w, s, "expert_group_used_count", GGUF_U32, 1);
	put(w, s, "expert_gating_func", GGUF_U32, 2);
	put(w, s, "expert_weights_norm", GGUF_BOOL, s->expert_normalise);
	put(w, s, "expert_weights_scale", GGUF_F32, s->expert_scale);
	put(w, s, "moe_latent_size", GGUF_U32, s->latent);
}

void bolt_shape_write(const struct bolt_shape *s, struct bolt_gguf_writer *w)
{
	uint32_t experts = 0, heads = 1;

	for (size_t l = 0; l < s->layer_count; l++) {
		experts = MAX(experts, s->layers[l].experts);
		heads = MAX(heads, s->layers[l].heads);
	}
	bolt_gguf_set_string(w, "general.architecture", architecture_of(s));
	put(w, s, "block_count", GGUF_U32, s->layer_count >> s->llama);
	put(w, s, "context_length", GGUF_U32, s->context);
	put(w, s, "embedding_length", GGUF_U32, s->hidden);
	put(w, s, "vocab_size", GGUF_U32, s->vocab);
	put(w, s, "attention.head_count", GGUF_U32, heads);
	put(w, s, "attention.key_length", GGUF_U32, s->head_width);
	put(w, s, "attention.value_length", GGUF_U32, s->head_width);
	put(w, s, "attention.layer_norm_rms_epsilon", GGUF_F32, s->epsilon);
	if (s->llama) {
		put(w, s, "feed_forward_length", GGUF_U32, s->layers[1].width);
		put(w, s, "attention.head_count_kv", GGUF_U32, s->layers[0].kv_heads);
		put(w, s, "rope.freq_base", GGUF_F32, s->rope_base);
		put(w, s, "rope.dimension_count", GGUF_U32, s->head_width);
		return;
	}
	put_by_layer(w, s, "feed_forward_length", offsetof(struct bolt_layer_shape, width));
	put_by_layer(w, s, "attention.head_count_kv", offsetof(struct bolt_layer_shape, kv_heads));
	put(w, s, "attention.layer_norm_epsilon", GGUF_F32, s->epsilon);
	put(w, s, "ssm.conv_kernel", GGUF_U32, s->mamba.taps);
	put(w, s, "ssm.inner_size", GGUF_U32, (double)bolt_mamba_inner(&s->mamba));
	put(w, s, "ssm.state_size", GGUF_U32, s->mamba.state_width);
	put(w, s, "ssm.group_count", GGUF_U32, s->mamba.groups);
	put(w, s, "ssm.time_step_rank", GGUF_U32, s->mamba.heads);
	if (experts)
		write_experts(w, s, experts);
}
