/* The drafter's settings, as a GGUF and as a config.json have them. */
#include "model/drafter.h"

#define ARCHITECTURE "dflash"
#define TAPS_KEY ARCHITECTURE ".target_layers"

enum { MOST_LAYERS = 64, WIDEST = 1 << 16 };

/* In a config.json, a key is looked for in "dflash_config" and then at the top. */
static const struct setting {
	const char *gguf, *config;
	size_t offset;
	bool real;
	uint32_t fixed; /* the only value that can run, in place of a member */
} settings[] = {
#define MEMBER(name) offsetof(struct bolt_drafter_shape, name)
	{ "dflash.embedding_length", "hidden_size", MEMBER(hidden) },
	{ "dflash.block_count", "num_hidden_layers", MEMBER(layers) },
	{ "dflash.feed_forward_length", "intermediate_size", MEMBER(mlp) },
	{ "dflash.attention.head_count", "num_attention_heads", MEMBER(heads) },
	{ "dflash.attention.head_count_kv", "num_key_value_heads", MEMBER(kv_heads) },
	{ "dflash.attention.key_length", "head_dim", MEMBER(head_width) },
	{ "dflash.attention.sliding_window", "sliding_window", MEMBER(window) },
	{ "dflash.attention.layer_norm_rms_epsilon", "rms_norm_eps", MEMBER(epsilon), true },
	{ "dflash.rope.freq_base", "rope_theta", MEMBER(rope_base), true },
	{ "dflash.block_size", "block_size", .fixed = BOLT_BLOCK_ROWS },
	{ "dflash.conv_kernel_size", "conv_kernel_size", .fixed = 2 },
	{ "dflash.conv_group_size", "conv_group_size", .fixed = BOLT_BLEND_GROUP },
	{ "lilicorr.candidate_topk", "lilicorr_candidate_topk", .fixed = BOLT_RANKS },
	{ "lilicorr.hidden_size", "lilicorr_hidden_size", MEMBER(width) },
	{ "lilicorr.num_layers", "lilicorr_num_layers", MEMBER(head_layers) },
	{ "lilicorr.num_heads", "lilicorr_num_heads", MEMBER(head_heads) },
	{ "lilicorr.mlp_hidden_size", "lilicorr_mlp_ratio", MEMBER(head_mlp) },
	{ "lilicorr.factor_dim", "lilicorr_factor_dim", MEMBER(factor) },
	{ "lilicorr.vector_eps", "lilicorr_vector_eps", MEMBER(least_length), true },
	{ "lilicorr.logit_scale", "lilicorr_logit_scale", MEMBER(score_scale), true },
	{ "tokenizer.ggml.mask_token_id", "mask_token_id", MEMBER(mask) },
};

static const json_t *config_value(const struct bolt_store *store, const char *key)
{
	const json_t *inner = bolt_json_get(bolt_json_get(store->config, "dflash_config"), key);

	return inner ? inner : bolt_json_get(store->config, key);
}

static double number_of(const json_t *value)
{
	return json_is_number(value) ? json_number_value(value) : NAN;
}

bool bolt_is_drafter(const struct bolt_store *store)
{
	if (store->config)
		return config_value(store, "lilicorr_hidden_size");
	return bolt_str_is(bolt_gguf_string(&store->gguf, "general.architecture"), ARCHITECTURE) &&
	       bolt_gguf_find(&store->gguf, "lilicorr.hidden_size");
}

static void read_setting(struct bolt_drafter_shape *s, struct bolt_shape_reader *r, const struct setting *setting)
{
	const bool checkpoint = r->store->config;
	const char *key = checkpoint ? setting->config : setting->gguf;
	double value = checkpoint ? number_of(config_value(r->store, key))
	                          : bolt_gguf_number(bolt_gguf_find(&r->store->gguf, key), 0);

	if (checkpoint && setting->offset == MEMBER(head_mlp))
		value *= s->width;
	value = bolt_shape_number(r, key, value, BOLT_REQUIRED);
	if (setting->fixed && value != setting->fixed && r->status == 0)
		r->status = bolt_fail(r->e, "not supported: a %s of %g, not %u", key, value, setting->fixed);
	if (setting->real)
		*(float *)((char *)s + setting->offset) = (float)value;
	else if (!setting->fixed)
		*(uint32_t *)((char *)s + setting->offset) = (uint32_t)value;
}

/* A config.json counts the layers that taps leave, and a GGUF those that they enter. */
static void read_taps(struct bolt_drafter_shape *s, struct bolt_shape_reader *r)
{
	const json_t *list = config_value(r->store, "target_layer_ids");
	const struct bolt_gguf_key *key = r->store->config ? NULL : bolt_gguf_find(&r->store->gguf, TAPS_KEY);
	const size_t count = key ? key->count : json_array_size(list);

	bolt_shape_refuse(r, count == 0 || count > LEN(s->taps), "a drafter with no taps, or more than 16");
	for (; s->tap_count < count && r->status == 0; s->tap_count++) {
		const double layer =
		        key ? bolt_gguf_number(key, s->tap_count) - 1 : number_of(json_array_get(list, s->tap_count));
		s->taps[s->tap_count] =
		        (uint32_t)bolt_shape_number(r, key ? TAPS_KEY : "target_layer_ids", layer, BOLT_REQUIRED);
	}
}

static bool is_width(uint64_t width, uint32_t most)
{
	return width > 0 && width <= most && width % BOLT_WIDTH_UNIT == 0;
}

static bool can_run(const struct bolt_drafter_shape *s)
{
	return s->layers && s->layers <= MOST_LAYERS && s->head_layers && s->head_layers <= MOST_LAYERS &&
	       s->hidden % (2 * BOLT_BLEND_GROUP) == 0 && is_width(s->head_width, BOLT_MAX_HEAD_WIDTH) &&
	       is_width((uint64_t)s->heads * s->head_width, WIDEST) && s->kv_heads && s->heads % s->kv_heads == 0 &&
	       s->window >= BOLT_BLOCK_ROWS && s->window <= WIDEST && is_width(s->mlp, WIDEST) &&
	       is_width(s->head_mlp, WIDEST) && is_width(s->factor, WIDEST) && is_width(s->width, WIDEST) &&
	       s->head_heads && s->width % s->head_heads == 0 && is_width(s->width / s->head_heads, WIDEST);
}

int bolt_drafter_shape_read(struct bolt_drafter_shape *s, const struct bolt_store *store,
                            const struct bolt_shape *target, struct bolt_error *e)
{
	struct bolt_shape_reader r = { NULL, store, e };

	*s = (struct bolt_drafter_shape){ 0 };
	if (!bolt_is_drafter(store))
		return bolt_fail(e, "it is not a LiLiCorr drafter");
	for (size_t i = 0; i < LEN(settings); i++)
		read_setting(s, &r, &settings[i]);
	read_taps(s, &r);
	if (r.status < 0)
		return -1;
	if (!can_run(s))
		return bolt_fail(e, "not supported: the drafter's widths, or its counts of layers and heads");
	if (!target)
		return 0;
	if (s->hidden != target->hidden)
		return bolt_fail(e, "it drafts for a model of width %u, and this one's is %u", s->hidden,
		                 target->hidden);
	if (s->mask >= target->vocab || target->vocab < BOLT_RANKS)
		return bolt_fail(e, "it drafts for a model with more than %u tokens", target->vocab);
	for (size_t i = 0; i < s->tap_count; i++)
		if (s->taps[i] >= target->layer_count)
			return bolt_fail(e, "it reads layer %u of a model, and this one has %u", s->taps[i],
			                 target->layer_count);
	return 0;
}

void bolt_drafter_shape_write(const struct bolt_drafter_shape *s, struct bolt_gguf_writer *w)
{
	bolt_gguf_set_string(w, "general.architecture", ARCHITECTURE);
	for (const struct setting *setting = settings; setting < settings + LEN(settings); setting++) {
		const void *member = (const char *)s + setting->offset;
		if (setting->real)
			bolt_gguf_set_number(w, setting->gguf, GGUF_F32, *(const float *)member);
		else
			bolt_gguf_set_number(w, setting->gguf, GGUF_U32,
			                     setting->fixed ? setting->fixed : *(const uint32_t *)member);
	}
	bolt_gguf_put_key(w, TAPS_KEY, GGUF_I32, s->tap_count);
	for (size_t i = 0; i < s->tap_count; i++)
		bolt_gguf_put_number(w, GGUF_I32, s->taps[i] + 1);

	/* Other engines want these too. */
	bolt_gguf_set_number(w, ARCHITECTURE ".context_length", GGUF_U32, 262144);
	bolt_gguf_set_number(w, ARCHITECTURE ".attention.value_length", GGUF_U32, s->head_width);
	bolt_gguf_set_number(w, ARCHITECTURE ".attention.causal", GGUF_BOOL, false);
	bolt_gguf_put_key(w, ARCHITECTURE ".attention.sliding_window_pattern", GGUF_BOOL, s->layers);
	for (size_t i = 0; i < s->layers; i++)
		bolt_gguf_put_number(w, GGUF_BOOL, true);
}
