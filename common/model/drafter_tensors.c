#include <stdio.h>

#include "model/drafter.h"

enum extent {
	NONE,
	TWO,
	FEATURES,
	RANKS,
	SLOTS,
	NODES,
	HIDDEN,
	TAPS,
	MIX,
	QUERIES,
	KEYS,
	HEAD,
	HEADS,
	MLP,
	WIDTH,
	TRIPLE,
	HEAD_HEADS,
	HEAD_MLP,
	FACTOR
};

/*
 * In a name, # is the layer; for a GGUF the head's layers count on from the backbone's, and the features' come last.
 * A name that ends in "." or "_" takes a suffix.
 */
static const struct entry {
	const char *gguf, *checkpoint;
	enum bolt_form form;
	enum bolt_type type;
	enum extent size[3];
} entries[] = {
/* clang-format off */
#define VECTOR BOLT_VECTOR, BOLT_F32
#define MATRIX(type) BOLT_MATRIX, BOLT_##type
#define BOTH(name) "lilicorr." name, "lilicorr." name
	[LILI_FC] =             { "fc.", "fc.", MATRIX(NVFP4), { TAPS, HIDDEN } },
	[LILI_CONTEXT_NORM] =   { "enc.output_norm.", "hidden_norm.", VECTOR, { HIDDEN } },
	[LILI_FINAL_NORM] =     { "output_norm.", "norm.", VECTOR, { HIDDEN } },
	[LILI_TOKEN] =          { BOTH("token_proj."), MATRIX(NVFP4), { HIDDEN, WIDTH } },
	[LILI_PASSED] =         { BOTH("pass_hidden_proj."), MATRIX(NVFP4), { HIDDEN, WIDTH } },
	[LILI_CONTEXT] =        { BOTH("context_proj."), MATRIX(NVFP4), { HIDDEN, WIDTH } },
	[LILI_FEATURE_GAIN] =   { "blk.#.ffn_norm.", "lilicorr.feature_norm.", VECTOR, { FEATURES } },
	[LILI_FEATURE_BIAS] =   { "blk.#.ffn_norm.bias", "lilicorr.feature_norm.bias", VECTOR, { FEATURES } },
	[LILI_FEATURE_UP] =     { "blk.#.ffn_up.", "lilicorr.feature_mlp.up_proj.", MATRIX(F32), { FEATURES, WIDTH } },
	[LILI_FEATURE_DOWN] =   { "blk.#.ffn_down.", "lilicorr.feature_mlp.down_proj.", MATRIX(F32), { WIDTH, WIDTH } },
	[LILI_RANKS] =          { "lilicorr.rank_embedding.", "lilicorr.rank_embedding", VECTOR, { WIDTH, RANKS } },
	[LILI_SLOTS] =          { "lilicorr.slot_embedding.", "lilicorr.slot_embedding", VECTOR, { WIDTH, SLOTS } },
	[LILI_NODE_BIAS] =      { "lilicorr.attention_bias.bias", "lilicorr.", VECTOR, { NODES, NODES, HEAD_HEADS } },
	[LILI_NODE_NORM] =      { BOTH("output_norm."), VECTOR, { WIDTH } },
	[LILI_ANCHOR_NORM] =    { BOTH("anchor_norm."), VECTOR, { WIDTH } },
	[LILI_FACTOR] =         { BOTH("factor_input_proj."), MATRIX(F32), { TRIPLE, WIDTH } },
	[LILI_ENTERING] =       { BOTH("in_head."), MATRIX(F32), { WIDTH, FACTOR } },
	[LILI_LEAVING] =        { BOTH("out_head."), MATRIX(F32), { WIDTH, FACTOR } },
	[LILI_START] =          { BOTH("anchor_out_head."), MATRIX(F32), { WIDTH, FACTOR } },

	[LILI_ATTENTION_NORM] = { "blk.#.attn_norm.", "layers.#.input_layernorm.", VECTOR, { HIDDEN } },
	[LILI_ATTENTION_BASE] = { "blk.#.attn_conv_base", "layers.#.attention_conv.base_kernel", VECTOR,
	                          { HIDDEN, TWO, TWO } },
	[LILI_ATTENTION_MIX] =  { "blk.#.attn_conv_proj.", "layers.#.attention_conv.kernel_projection.", MATRIX(BF16),
	                          { HIDDEN, MIX } },
	[LILI_MLP_NORM] =       { "blk.#.ffn_norm.", "layers.#.post_attention_layernorm.", VECTOR, { HIDDEN } },
	[LILI_MLP_BASE] =       { "blk.#.ffn_conv_base", "layers.#.mlp_conv.base_kernel", VECTOR,
	                          { HIDDEN, TWO, TWO } },
	[LILI_MLP_MIX] =        { "blk.#.ffn_conv_proj.", "layers.#.mlp_conv.kernel_projection.", MATRIX(BF16),
	                          { HIDDEN, MIX } },
	[LILI_QUERY] =          { "blk.#.attn_q.", "layers.#.self_attn.q_proj.", MATRIX(BF16), { HIDDEN, QUERIES } },
	[LILI_KEY] =            { "blk.#.attn_k.", "layers.#.self_attn.k_proj.", MATRIX(BF16), { HIDDEN, KEYS } },
	[LILI_VALUE] =          { "blk.#.attn_v.", "layers.#.self_attn.v_proj.", MATRIX(BF16), { HIDDEN, KEYS } },
	[LILI_QUERY_NORM] =     { "blk.#.attn_q_norm.", "layers.#.self_attn.q_norm.", VECTOR, { HEAD } },
	[LILI_KEY_NORM] =       { "blk.#.attn_k_norm.", "layers.#.self_attn.k_norm.", VECTOR, { HEAD } },
	[LILI_SINKS] =          { "blk.#.attn_sinks.", "layers.#.self_attn.attention_sink_bias", VECTOR, { HEADS } },
	[LILI_OUT] =            { "blk.#.attn_output.", "layers.#.self_attn.o_proj.", MATRIX(BF16),
	                          { QUERIES, HIDDEN } },
	[LILI_GATE] =           { "blk.#.ffn_gate.", "layers.#.mlp.gate_proj.", MATRIX(NVFP4), { HIDDEN, MLP } },
	[LILI_UP] =             { "blk.#.ffn_up.", "layers.#.mlp.up_proj.", MATRIX(NVFP4), { HIDDEN, MLP } },
	[LILI_DOWN] =           { "blk.#.ffn_down.", "layers.#.mlp.down_proj.", MATRIX(NVFP4), { MLP, HIDDEN } },

	[LILI_HEAD_NORM] =      { "blk.#.attn_norm.", "lilicorr.layers.#.attn_norm.", VECTOR, { WIDTH } },
	[LILI_HEAD_QKV] =       { "lilicorr.layers.#.attn.in_proj.", "lilicorr.layers.#.attn.in_proj_", MATRIX(F32),
	                          { WIDTH, TRIPLE } },
	[LILI_HEAD_OUT] =       { "blk.#.attn_output.", "lilicorr.layers.#.attn.out_proj.", MATRIX(NVFP4),
	                          { WIDTH, WIDTH } },
	[LILI_HEAD_MLP_NORM] =  { "blk.#.ffn_norm.", "lilicorr.layers.#.mlp_norm.", VECTOR, { WIDTH } },
	[LILI_HEAD_UP] =        { "blk.#.ffn_up.", "lilicorr.layers.#.mlp.up_proj.", MATRIX(NVFP4),
	                          { WIDTH, HEAD_MLP } },
	[LILI_HEAD_DOWN] =      { "blk.#.ffn_down.", "lilicorr.layers.#.mlp.down_proj.", MATRIX(NVFP4),
	                          { HEAD_MLP, WIDTH } },
	/* clang-format on */
};

static bool in_backbone(enum bolt_drafter_part part)
{
	return part >= LILI_ATTENTION_NORM && part < LILI_HEAD_NORM;
}

static uint32_t layers_with(const struct bolt_drafter_shape *s, enum bolt_drafter_part part)
{
	return in_backbone(part) ? s->layers : part >= LILI_HEAD_NORM ? s->head_layers : 1;
}

bool bolt_drafter_next_tensor(const struct bolt_drafter_shape *s, struct bolt_drafter_tensor *t)
{
	const uint64_t extents[] = {
		[NONE] = 1,
		[TWO] = 2,
		[FEATURES] = BOLT_FEATURES,
		[RANKS] = BOLT_RANKS,
		[SLOTS] = BOLT_SLOTS,
		[NODES] = BOLT_NODES,
		[HIDDEN] = s->hidden,
		[TAPS] = (uint64_t)s->tap_count * s->hidden,
		[MIX] = 4 * s->hidden / BOLT_BLEND_GROUP,
		[QUERIES] = (uint64_t)s->heads * s->head_width,
		[KEYS] = (uint64_t)s->kv_heads * s->head_width,
		[HEAD] = s->head_width,
		[HEADS] = s->heads,
		[MLP] = s->mlp,
		[WIDTH] = s->width,
		[TRIPLE] = 3 * (uint64_t)s->width,
		[HEAD_HEADS] = s->head_heads,
		[HEAD_MLP] = s->head_mlp,
		[FACTOR] = s->factor,
	};

	if (t->rank && ++t->layer == layers_with(s, t->part)) {
		t->layer = 0;
		if (++t->part == LILI_PART_COUNT)
			return false;
	}
	const struct entry *entry = &entries[t->part];
	*t = (struct bolt_drafter_tensor){ t->part, t->layer, entry->form, entry->type };
	t->biased = t->form == BOLT_MATRIX && t->part != LILI_FC && !in_backbone(t->part);
	for (size_t i = 0; i < LEN(t->size); i++) {
		t->size[i] = extents[entry->size[i]];
		t->rank += entry->size[i] != NONE;
	}
	return true;
}

const char *bolt_drafter_name(char name[BOLT_NAME_MAX], const struct bolt_drafter_shape *s,
                              const struct bolt_drafter_tensor *t, bool checkpoint, const char *suffix)
{
	const char *pattern = checkpoint ? entries[t->part].checkpoint : entries[t->part].gguf,
	           *mark = strchr(pattern, '#');
	const uint32_t before = in_backbone(t->part)        ? 0
	                        : t->part >= LILI_HEAD_NORM ? s->layers
	                                                    : s->layers + s->head_layers;

	suffix = !strchr("._", pattern[strlen(pattern) - 1]) ? "" : suffix ? suffix : "weight";
	if (mark)
		snprintf(name, BOLT_NAME_MAX, "%.*s%u%s%s", (int)(mark - pattern), pattern,
		         t->layer + (*pattern == 'b' ? before : 0), mark + 1, suffix);
	else
		snprintf(name, BOLT_NAME_MAX, "%s%s", pattern, suffix);
	return name;
}
