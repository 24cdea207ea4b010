#include "model/tensors.h"

/* A part with a dimension of 0 is one that the model lacks. */
enum dimension {
	NONE,
	ONE,
	HIDDEN,
	VOCAB,
	UNTIED_VOCAB,
	PROJECTED,
	INNER,
	CHANNELS,
	TAPS,
	SSM_HEADS,
	GROUP_WIDTH,
	GROUPS,
	QUERIES,
	KEYS,
	EXPERTS,
	LATENT,
	EXPERT_INS,
	WIDTH,
	GATED_WIDTH,
	SHARED,
};

enum { TRUNK = -2, EVERY_LAYER = -1 };

static const struct entry {
	int owner; /* or a mixer */
	enum bolt_form form;
	enum bolt_type type;
	enum dimension size[3];
	const char *gguf, *nemotron, *llama;
} table[BOLT_PART_COUNT] = {
	/* clang-format off */
	[BOLT_EMBEDDING] =     { TRUNK, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, VOCAB },
	                         "token_embd", "embeddings", "embed_tokens" },
	[BOLT_FINAL_NORM] =    { TRUNK, BOLT_VECTOR, BOLT_F32, { HIDDEN },
	                         "output_norm.weight", "norm_f.weight", "norm.weight" },
	[BOLT_HEAD] =          { TRUNK, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, UNTIED_VOCAB },
	                         "output", "lm_head", "lm_head" },
	[BOLT_NORM] =          { EVERY_LAYER, BOLT_VECTOR, BOLT_F32, { HIDDEN },
	                         "attn_norm.weight", "norm.weight", "input_layernorm.weight" },

	[BOLT_SSM_IN] =        { BOLT_MAMBA, BOLT_MATRIX, BOLT_NVFP4, { HIDDEN, PROJECTED },
	                         "ssm_in", "mixer.in_proj" },
	[BOLT_SSM_TAPS] =      { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { TAPS, CHANNELS },
	                         "ssm_conv1d.weight", "mixer.conv1d.weight" },
	[BOLT_SSM_CONV_BIAS] = { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { CHANNELS },
	                         "ssm_conv1d.bias", "mixer.conv1d.bias" },
	[BOLT_SSM_DT_BIAS] =   { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { SSM_HEADS },
	                         "ssm_dt.bias", "mixer.dt_bias" },
	[BOLT_SSM_A] =         { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { ONE, SSM_HEADS },
	                         "ssm_a", "mixer.A_log" },
	[BOLT_SSM_D] =         { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { ONE, SSM_HEADS },
	                         "ssm_d", "mixer.D" },
	[BOLT_SSM_NORM] =      { BOLT_MAMBA, BOLT_VECTOR, BOLT_F32, { GROUP_WIDTH, GROUPS },
	                         "ssm_norm.weight", "mixer.norm.weight" },
	[BOLT_SSM_OUT] =       { BOLT_MAMBA, BOLT_MATRIX, BOLT_NVFP4, { INNER, HIDDEN },
	                         "ssm_out", "mixer.out_proj" },

	[BOLT_QUERY] =         { BOLT_ATTENTION, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, QUERIES },
	                         "attn_q", "mixer.q_proj", "self_attn.q_proj" },
	[BOLT_KEY] =           { BOLT_ATTENTION, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, KEYS },
	                         "attn_k", "mixer.k_proj", "self_attn.k_proj" },
	[BOLT_VALUE] =         { BOLT_ATTENTION, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, KEYS },
	                         "attn_v", "mixer.v_proj", "self_attn.v_proj" },
	[BOLT_ATTENTION_OUT] = { BOLT_ATTENTION, BOLT_MATRIX, BOLT_Q8_0, { QUERIES, HIDDEN },
	                         "attn_output", "mixer.o_proj", "self_attn.o_proj" },

	[BOLT_ROUTER] =        { BOLT_EXPERTS, BOLT_MATRIX, BOLT_F32, { HIDDEN, EXPERTS },
	                         "ffn_gate_inp", "mixer.gate" },
	[BOLT_ROUTER_BIAS] =   { BOLT_EXPERTS, BOLT_VECTOR, BOLT_F32, { EXPERTS },
	                         "exp_probs_b.bias", "mixer.gate.e_score_correction_bias" },
	[BOLT_LATENT_IN] =     { BOLT_EXPERTS, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, LATENT },
	                         "ffn_latent_down", "mixer.fc1_latent_proj" },
	[BOLT_LATENT_OUT] =    { BOLT_EXPERTS, BOLT_MATRIX, BOLT_Q8_0, { LATENT, HIDDEN },
	                         "ffn_latent_up", "mixer.fc2_latent_proj" },
	[BOLT_EXPERTS_UP] =    { BOLT_EXPERTS, BOLT_STACK, BOLT_IQ2_XXS, { EXPERT_INS, WIDTH, EXPERTS },
	                         "ffn_up_exps", "up_proj" },
	[BOLT_EXPERTS_DOWN] =  { BOLT_EXPERTS, BOLT_STACK, BOLT_IQ2_XXS, { WIDTH, EXPERT_INS, EXPERTS },
	                         "ffn_down_exps", "down_proj" },
	[BOLT_SHARED_UP] =     { BOLT_EXPERTS, BOLT_MATRIX, BOLT_IQ2_XXS, { HIDDEN, SHARED },
	                         "ffn_up_shexp", "mixer.shared_experts.up_proj" },
	[BOLT_SHARED_DOWN] =   { BOLT_EXPERTS, BOLT_MATRIX, BOLT_IQ2_XXS, { SHARED, HIDDEN },
	                         "ffn_down_shexp", "mixer.shared_experts.down_proj" },

	[BOLT_MLP_GATE] =      { BOLT_MLP, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, GATED_WIDTH },
	                         "ffn_gate", NULL, "mlp.gate_proj" },
	[BOLT_MLP_UP] =        { BOLT_MLP, BOLT_MATRIX, BOLT_Q8_0, { HIDDEN, WIDTH },
	                         "ffn_up", "mixer.up_proj", "mlp.up_proj" },
	[BOLT_MLP_DOWN] =      { BOLT_MLP, BOLT_MATRIX, BOLT_Q8_0, { WIDTH, HIDDEN },
	                         "ffn_down", "mixer.down_proj", "mlp.down_proj" },
	/* clang-format on */
};

static uint64_t measure(const struct bolt_shape *s, const struct bolt_layer_shape *l, enum dimension d)
{
	const struct bolt_mamba_shape *m = &s->mamba;
	const uint64_t sizes[] = {
		[NONE] = 1,
		[ONE] = 1,
		[HIDDEN] = s->hidden,
		[VOCAB] = s->vocab,
		[UNTIED_VOCAB] = s->tied ? 0 : s->vocab,
		[PROJECTED] = bolt_mamba_inner(m) + bolt_mamba_channels(m) + m->heads,
		[INNER] = bolt_mamba_inner(m),
		[CHANNELS] = bolt_mamba_channels(m),
		[TAPS] = m->taps,
		[SSM_HEADS] = m->heads,
		[GROUP_WIDTH] = bolt_mamba_inner(m) / MAX(m->groups, 1u),
		[GROUPS] = m->groups,
		[QUERIES] = (uint64_t)l->heads * s->head_width,
		[KEYS] = (uint64_t)l->kv_heads * s->head_width,
		[EXPERTS] = l->experts,
		[LATENT] = s->latent,
		[EXPERT_INS] = s->latent ? s->latent : s->hidden,
		[WIDTH] = l->width,
		[GATED_WIDTH] = s->llama ? l->width : 0,
		[SHARED] = s->shared,
	};

	return sizes[d];
}

/* Fills in the rest of a spec from its part and its layer, if the model has that tensor. */
static bool describe(const struct bolt_shape *s, struct bolt_tensor_spec *spec)
{
	const struct entry *entry = &table[spec->part];
	bool trunk = spec->layer == s->layer_count;
	const struct bolt_layer_shape *l = &s->layers[trunk ? 0 : spec->layer];

	if (trunk ? entry->owner != TRUNK : entry->owner != EVERY_LAYER && entry->owner != (int)l->mixer)
		return false;
	spec->form = entry->form;
	spec->type = entry->type;
	spec->rank = 0;
	for (size_t i = 0; i < LEN(spec->size); i++) {
		spec->rank += entry->size[i] != NONE;
		spec->size[i] = measure(s, l, entry->size[i]);
	}
	return spec->size[0] && spec->size[1];
}

bool bolt_next_tensor(const struct bolt_shape *s, struct bolt_tensor_spec *spec)
{
	size_t index = spec->rank ? (size_t)spec->layer * BOLT_PART_COUNT + spec->part + 1 : 0;

	for (; index / BOLT_PART_COUNT <= s->layer_count; index++) {
		spec->layer = (uint32_t)(index / BOLT_PART_COUNT);
		spec->part = (enum bolt_part)(index % BOLT_PART_COUNT);
		if (describe(s, spec))
			return true;
	}
	return false;
}

static const char *end_name(char *name, int used, enum bolt_part part, const char *stem, const char *suffix)
{
	if (table[part].form == BOLT_VECTOR)
		snprintf(name + used, (size_t)(BOLT_NAME_MAX - used), "%s", stem);
	else
		snprintf(name + used, (size_t)(BOLT_NAME_MAX - used), "%s.%s", stem, suffix ? suffix : "weight");
	return name;
}

static bool is_second_norm(const struct bolt_shape *s, enum bolt_part part, uint32_t layer)
{
	return s->llama && part == BOLT_NORM && layer % 2;
}

const char *bolt_gguf_name(char name[BOLT_NAME_MAX], const struct bolt_shape *s, enum bolt_part part, uint32_t layer,
                           const char *suffix)
{
	int used =
	        table[part].owner == TRUNK ? 0 : snprintf(name, BOLT_NAME_MAX, "blk.%u.", s->llama ? layer / 2 : layer);

	return end_name(name, used, part, is_second_norm(s, part, layer) ? "ffn_norm.weight" : table[part].gguf,
	                suffix);
}

const char *bolt_checkpoint_name(char name[BOLT_NAME_MAX], const struct bolt_shape *s, struct bolt_prefixes prefixes,
                                 const struct bolt_tensor_spec *spec, uint32_t expert, const char *suffix)
{
	const struct entry *entry = &table[spec->part];
	const char *stem = is_second_norm(s, spec->part, spec->layer) ? "post_attention_layernorm.weight"
	                   : s->llama                                 ? entry->llama
	                                                              : entry->nemotron;
	int used = snprintf(name, BOLT_NAME_MAX, "%s%s", prefixes.model, spec->part == BOLT_HEAD ? "" : prefixes.trunk);

	if (entry->owner != TRUNK)
		used += snprintf(name + used, (size_t)(BOLT_NAME_MAX - used), "layers.%u.",
		                 s->llama ? spec->layer / 2 : spec->layer);
	if (entry->form == BOLT_STACK)
		used += snprintf(name + used, (size_t)(BOLT_NAME_MAX - used), "mixer.experts.%u.", expert);
	return end_name(name, used, spec->part, stem, suffix);
}

struct bolt_prefixes bolt_checkpoint_prefixes(const struct bolt_store *store, const struct bolt_shape *s)
{
	static const struct bolt_prefixes known[] = {
		{ "language_model.", "backbone." },
		{ "language_model.", "model." },
		{ "", "backbone." },
		{ "", "model." },
	};
	const struct bolt_tensor_spec spec = { BOLT_FINAL_NORM };
	char name[BOLT_NAME_MAX];
	size_t i = 0;

	while (i + 1 < LEN(known) && !bolt_store_find(store, bolt_checkpoint_name(name, s, known[i], &spec, 0, NULL)))
		i++;
	return known[i];
}
