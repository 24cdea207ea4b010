/* A shape from a checkpoint's config.json. */
#include <math.h>

#include "model/tensors.h"

/* A setting is looked for in the layer's own entry of block_configs, then in the model's. */
struct scope {
	struct bolt_shape_reader *reader;
	const json_t *model, *layer;
};

static const json_t *find(const struct scope *c, const char *name)
{
	const json_t *own = bolt_json_get(c->layer, name);

	return own ? own : bolt_json_get(c->model, name);
}

static double number(const struct scope *c, const char *name, double otherwise)
{
	const json_t *v = find(c, name);
	double value = json_is_number(v) ? json_number_value(v) : json_is_boolean(v) ? json_is_true(v) : NAN;

	return bolt_shape_number(c->reader, name, value, v ? BOLT_REQUIRED : otherwise);
}

static uint32_t count(const struct scope *c, const char *name, double otherwise)
{
	return (uint32_t)number(c, name, otherwise);
}

static bool differs(const struct scope *c, const char *name, const char *expected)
{
	return find(c, name) && !bolt_json_is(find(c, name), expected);
}

static void add_attention(const struct scope *c)
{
	struct bolt_shape *s = c->reader->shape;
	uint32_t heads = count(c, "num_attention_heads", BOLT_REQUIRED), even = s->hidden / MAX(heads, 1u);

	s->head_width = count(c, "head_dim", count(c, "attention_head_dim", even));
	bolt_shape_add_layer(
	        c->reader, (struct bolt_layer_shape){ BOLT_ATTENTION, heads, count(c, "num_key_value_heads", heads) });
}

static void add_mlp(const struct scope *c)
{
	bolt_shape_add_layer(c->reader, (struct bolt_layer_shape){
	                                        BOLT_MLP, .width = count(c, "intermediate_size", BOLT_REQUIRED) });
}

static void add_mamba(const struct scope *c)
{
	const json_t *limit = find(c, "time_step_limit");

	c->reader->shape->mamba = (struct bolt_mamba_shape){
		.heads = count(c, "mamba_num_heads", BOLT_REQUIRED),
		.head_width = count(c, "mamba_head_dim", BOLT_REQUIRED),
		.state_width = count(c, "ssm_state_size", BOLT_REQUIRED),
		.groups = count(c, "n_groups", BOLT_REQUIRED),
		.taps = count(c, "conv_kernel", BOLT_REQUIRED),
	};
	bolt_shape_refuse(c->reader,
	                  json_number_value(json_array_get(limit, 0)) > 0 || json_is_number(json_array_get(limit, 1)),
	                  "a time_step_limit");
	bolt_shape_add_layer(c->reader, (struct bolt_layer_shape){ BOLT_MAMBA });
}

/* From the tensors, since a rewritten config.json may have only one count and width for all the layers. */
static void measure_experts(const struct bolt_shape_reader *r, struct bolt_layer_shape *layer)
{
	const struct bolt_prefixes prefixes = bolt_checkpoint_prefixes(r->store, r->shape);
	struct bolt_tensor_spec spec = { BOLT_ROUTER, r->shape->layer_count };
	char name[BOLT_NAME_MAX];
	const struct bolt_tensor *t =
	        bolt_store_find(r->store, bolt_checkpoint_name(name, r->shape, prefixes, &spec, 0, NULL));

	layer->experts =
	        t ? (uint32_t)MIN(t->size[1], UINT32_MAX) : layer->top; /* the loader will say what is missing */
	spec.part = BOLT_EXPERTS_UP;
	if ((t = bolt_store_find(r->store, bolt_checkpoint_name(name, r->shape, prefixes, &spec, 0, "svh"))))
		layer->width = (uint32_t)MIN(t->count, UINT32_MAX);
	else if ((t = bolt_store_find(r->store, bolt_checkpoint_name(name, r->shape, prefixes, &spec, 0, NULL))))
		layer->width = (uint32_t)MIN(t->size[t->size[2] > 1 ? 2 : 1], UINT32_MAX);
	else
		layer->width = 1;
}

static void add_experts(const struct scope *c)
{
	struct bolt_shape *s = c->reader->shape;
	struct bolt_layer_shape layer = { BOLT_EXPERTS, .top = count(c, "num_experts_per_tok", BOLT_REQUIRED) };

	measure_experts(c->reader, &layer);
	s->latent = count(c, "moe_latent_size", 0);
	s->shared = count(c, "moe_shared_expert_intermediate_size", 0);
	s->expert_scale = (float)number(c, "routed_scaling_factor", 1);
	s->expert_normalise = count(c, "norm_topk_prob", 1);
	bolt_shape_refuse(c->reader, count(c, "topk_group", 1) < count(c, "n_group", 1),
	                  "routing by groups of experts");
	bolt_shape_add_layer(c->reader, layer);
}

static void add_layer(const struct scope *c, struct bolt_str kind)
{
	static const struct {
		const char *name;
		void (*add)(const struct scope *);
	} kinds[] = {
		{ "M", add_mamba },     { "mamba", add_mamba },         { "linear_attention", add_mamba },
		{ "*", add_attention }, { "attention", add_attention }, { "full_attention", add_attention },
		{ "E", add_experts },   { "moe", add_experts },         { "-", add_mlp },
		{ "mlp", add_mlp },
	};

	for (size_t i = 0; i < LEN(kinds); i++) {
		if (bolt_str_is(kind, kinds[i].name)) {
			kinds[i].add(c);
			return;
		}
	}
	bolt_shape_refuse(c->reader, true, "a layer that is not Mamba, attention, experts or an MLP");
}

/* The layers are listed in one of three ways.  Those that predict further tokens are listed apart, and not read. */
static void read_nemotron(struct scope c)
{
	const json_t *blocks = find(&c, "block_configs"), *names = find(&c, "layers_block_type");
	struct bolt_str letters = bolt_json_str(find(&c, "hybrid_override_pattern"));
	size_t layers = blocks ? json_array_size(blocks) : names ? json_array_size(names) : letters.size;

	c.reader->shape->epsilon = (float)number(&c, "layer_norm_epsilon", 1e-5);
	bolt_shape_refuse(c.reader, differs(&c, "mlp_hidden_act", "relu2") || differs(&c, "mamba_hidden_act", "silu"),
	                  "activations other than relu2 and silu");
	for (size_t l = 0; l < layers && c.reader->status == 0; l++) {
		c.layer = json_array_get(blocks, l);
		const json_t *name = blocks ? json_object_get(c.layer, "block_type") : json_array_get(names, l);
		add_layer(&c, blocks || names ? bolt_json_str(name) : (struct bolt_str){ letters.data + l, 1 });
	}
}

static void read_llama(struct scope c)
{
	struct bolt_shape *s = c.reader->shape;

	c.layer = find(&c, "rope_parameters");
	s->llama = true;
	s->epsilon = (float)number(&c, "rms_norm_eps", 1e-6);
	s->rope_base = (float)number(&c, "rope_theta", 10000);
	bolt_shape_refuse(c.reader, find(&c, "rope_scaling") || differs(&c, "rope_type", "default"), "scaled RoPE");
	bolt_shape_refuse(c.reader, differs(&c, "hidden_act", "silu"), "an activation other than silu");
	for (uint32_t n = count(&c, "num_hidden_layers", BOLT_REQUIRED); n && c.reader->status == 0; n--) {
		add_attention(&c);
		add_mlp(&c);
	}
}

void bolt_shape_read_config(struct bolt_shape_reader *r)
{
	const json_t *root = r->store->config, *inner = bolt_json_get(root, "llm_config");
	struct scope c = { r, inner ? inner : root };
	struct bolt_str type = bolt_json_str(find(&c, "model_type"));
	bool llama = bolt_str_is(type, "llama");
	struct bolt_shape *s = r->shape;

	if (!llama && !bolt_str_is(type, "nemotron_h") && !bolt_str_is(type, "nemotron_h_puzzle")) {
		bolt_shape_refuse_architecture(r, type);
		return;
	}
	const json_t *quantised = bolt_json_get(root, "quantization_config"),
	             *method = bolt_json_get(quantised, "quant_method");
	bolt_shape_refuse(r, method && !bolt_json_is(method, "exl3") && !bolt_json_get(quantised, "config_groups"),
	                  "safetensors that are quantised otherwise than as NVIDIA's pack or EXL3");
	s->hidden = count(&c, "hidden_size", BOLT_REQUIRED);
	s->vocab = count(&c, "vocab_size", BOLT_REQUIRED);
	s->context = count(&c, "max_position_embeddings", BOLT_REQUIRED);
	s->tied = count(&c, "tie_word_embeddings", 0);
	(llama ? read_llama : read_nemotron)(c);
}
