#include "model/standin.h"

#include <math.h>
#include <strings.h>

#include "model/tensors.h"

static const char bolt_layers[] =
        "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME";

/* The count and the width of the experts in each E. */
static const uint16_t bolt_experts[40][2] = {
	{ 240, 2048 }, { 240, 1536 }, { 240, 2048 }, { 304, 2304 }, { 240, 2304 }, { 240, 2048 }, { 240, 2048 },
	{ 304, 2304 }, { 304, 2048 }, { 432, 2560 }, { 432, 2304 }, { 240, 2048 }, { 432, 2304 }, { 304, 2560 },
	{ 304, 2304 }, { 432, 2304 }, { 368, 2304 }, { 368, 2048 }, { 368, 2304 }, { 432, 2560 }, { 368, 2560 },
	{ 496, 2560 }, { 432, 2560 }, { 240, 2304 }, { 368, 2304 }, { 368, 2560 }, { 304, 2048 }, { 240, 2304 },
	{ 240, 2304 }, { 240, 2048 }, { 240, 2048 }, { 368, 2048 }, { 368, 2304 }, { 432, 2304 }, { 432, 2560 },
	{ 496, 2560 }, { 432, 2560 }, { 432, 2560 }, { 496, 2560 }, { 368, 2560 },
};

enum { BOLT_LAYERS = sizeof bolt_layers - 1, MOST_EXPERTS = 496, WIDEST_EXPERT = 2560, TOP = 9 };

int bolt_standin_preset(struct bolt_standin *s, const char *name, struct bolt_error *e)
{
	static const struct bolt_standin tiny = { 9, 256, 48, 768, 8192 },
	                                 full = { BOLT_LAYERS, 4096, MOST_EXPERTS, WIDEST_EXPERT, 131072 };
	struct bolt_standin preset = strcasecmp(name, "tiny") == 0 ? tiny : full;

	if (strcasecmp(name, "slice") == 0)
		preset.layers = 17;
	else if (strcasecmp(name, "tiny") != 0 && strcasecmp(name, "full") != 0)
		return bolt_fail(e, "'%s' is not a size of stand-in: tiny, slice or full", name);
	s->layers = s->layers ? s->layers : preset.layers;
	s->hidden = s->hidden ? s->hidden : preset.hidden;
	s->experts = s->experts ? s->experts : preset.experts;
	s->expert_width = s->expert_width ? s->expert_width : preset.expert_width;
	s->vocab = s->vocab ? s->vocab : preset.vocab;
	return s->hidden % 256 ? bolt_fail(e, "the hidden width must be a multiple of 256") : 0;
}

static void make_shape(struct bolt_shape *shape, const struct bolt_standin *s)
{
	*shape = (struct bolt_shape){
		.hidden = s->hidden,
		.vocab = s->vocab,
		.context = 262144,
		.epsilon = 1e-5f,
		.mamba = { s->hidden / 32, 64, 128, s->hidden >= 1024 ? 8 : 2, 4 },
		.head_width = 128,
		.latent = roundup(s->hidden / 4, 256),
		.shared = roundup(s->hidden / 16 * 21, 256),
		.expert_scale = 5,
		.expert_normalise = true,
		.layer_count = s->layers,
	};
	for (size_t l = 0, moe = 0; l < s->layers; l++) {
		char kind = bolt_layers[l % BOLT_LAYERS];
		const uint16_t *real = bolt_experts[moe % LEN(bolt_experts)];
		uint32_t experts = MAX(real[0] * s->experts / MOST_EXPERTS, 1u);
		if (kind == '*')
			shape->layers[l] = (struct bolt_layer_shape){ BOLT_ATTENTION, MAX(s->hidden / 128, 4u), 2 };
		if (kind == 'E')
			shape->layers[l] = (struct bolt_layer_shape){
				BOLT_EXPERTS,
				.width = roundup(howmany(real[1] * s->expert_width, WIDEST_EXPERT), 256),
				.experts = experts,
				.top = MIN(experts, TOP),
			};
		moe += kind == 'E';
	}
}

/* The RMS of a matrix's weights.  Mixers add little each, so that the embedding stays a fair share of the residual. */
static float matrix_rms(const struct bolt_shape *shape, const struct bolt_tensor_spec *t)
{
	const float share = 1.5f / sqrtf((float)shape->layer_count), keeps_size = 1 / sqrtf((float)t->size[0]);
	const float gain[BOLT_PART_COUNT] = {
		[BOLT_HEAD] = 3,
		[BOLT_QUERY] = 2,
		[BOLT_SSM_OUT] = share,
		[BOLT_ATTENTION_OUT] = share,
		[BOLT_LATENT_OUT] = share / 4,
		[BOLT_SHARED_DOWN] = share / 2,
	};

	return t->part == BOLT_EMBEDDING ? 1 : keeps_size * (gain[t->part] > 0 ? gain[t->part] : 1);
}

/* An element of a vector, from u in (0, 1).  The ranges cover those measured on the real weights. */
static double vector_value(enum bolt_part part, double u)
{
	switch (part) {
	case BOLT_SSM_TAPS:
		return 1.7 * (u - 0.5);
	case BOLT_SSM_CONV_BIAS:
		return 0.3 * (u - 0.5);
	case BOLT_SSM_DT_BIAS:
		return -11.7 + 11 * u;
	case BOLT_SSM_A:
		return -exp(-6.8 + 15.6 * u);
	case BOLT_SSM_D:
		return -3.8 + 11.6 * u;
	case BOLT_ROUTER_BIAS:
		return 48 + 0.08 * u;
	default:
		return 0.65 + 0.7 * u;
	}
}

struct target {
	const struct bolt_standin *options;
	struct bolt_shape shape;
	struct bolt_tensor_spec spec;
};

static double element(const void *target, size_t index, double u)
{
	const struct target *t = target;
	const size_t spacing = MAX(t->spec.size[0] / TOP, (size_t)1);
	const bool pinned =
	        t->options->pinned && t->spec.part == BOLT_ROUTER_BIAS && index % spacing == 0 && index / spacing < TOP;

	return (float)vector_value(t->spec.part, u) + (pinned ? 2.0f : 0);
}

static void put_tensors(struct bolt_standin_file *f, void *target)
{
	struct target *t = target;
	const struct bolt_tensor_spec *spec = &t->spec;
	char name[BOLT_NAME_MAX], scale[BOLT_NAME_MAX];

	for (t->spec = (struct bolt_tensor_spec){ 0 }; bolt_next_tensor(&t->shape, &t->spec);) {
		bolt_gguf_name(name, &t->shape, spec->part, spec->layer, NULL);
		if (spec->form == BOLT_VECTOR)
			bolt_standin_vector(f, name, spec->size, spec->rank, element, t);
		else
			bolt_standin_matrix(f, name, bolt_gguf_name(scale, &t->shape, spec->part, spec->layer, "scale"),
			                    spec->type, spec->size, spec->rank, matrix_rms(&t->shape, spec));
	}
}

int bolt_standin_write(const struct bolt_standin *s, const char *path, const atomic_bool *stop, struct bolt_error *e)
{
	/* The only F32 matrices are the routers, which Bolt's GGUF widens from BF16. */
	struct bolt_standin_file f = {
		.seed = bolt_mix(s->seed), .stop = stop, .e = e, s->hollow, .truncates_to_bf16 = true
	};
	struct target t = { s };

	make_shape(&t.shape, s);
	bolt_shape_write(&t.shape, &f.header);
	bolt_gguf_set_string(&f.header, "general.name", "Bolt stand-in (random weights)");
	bolt_standin_vocab(&f.header, t.shape.vocab);
	return bolt_standin_file_write(&f, path, put_tensors, &t);
}
