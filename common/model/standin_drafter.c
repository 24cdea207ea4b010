/* A random drafter.  Its activations are as large as the real one's, far past what a half can hold. */
#include "model/drafter.h"
#include "model/standin.h"

struct spread {
	double middle, rms;
};

static double element(const void *spread, size_t index, double u)
{
	const struct spread *s = spread;

	(void)index;
	return s->middle + s->rms * sqrt(12) * (u - 0.5);
}

static struct spread spread_of(enum bolt_drafter_part part)
{
	static const struct spread unusual[LILI_PART_COUNT] = {
		[LILI_CONTEXT_NORM] = { 3, 0.6 }, [LILI_ATTENTION_NORM] = { 0.1, 0.02 },
		[LILI_MLP_NORM] = { 0.1, 0.02 },  [LILI_ATTENTION_BASE] = { 0, 20 },
		[LILI_MLP_BASE] = { 0, 20 },      [LILI_SINKS] = { 5.5, 1.5 },
		[LILI_FEATURE_BIAS] = { 0, 0.2 }, [LILI_RANKS] = { 0, 0.2 },
		[LILI_SLOTS] = { 0, 2 },          [LILI_NODE_BIAS] = { 0, 3 },
	};

	return unusual[part].rms > 0 ? unusual[part] : (struct spread){ 1, 0.2 };
}

/* By how much a matrix multiplies the RMS of its input.  The first attention leads the residual. */
static float gain_of(const struct bolt_drafter_tensor *t)
{
	static const float gains[LILI_PART_COUNT] = {
		[LILI_FC] = 20,  [LILI_ATTENTION_MIX] = 80, [LILI_MLP_MIX] = 80, [LILI_QUERY] = 17,
		[LILI_KEY] = 17, [LILI_VALUE] = 17,         [LILI_OUT] = 8000,   [LILI_GATE] = 17,
		[LILI_UP] = 17,  [LILI_DOWN] = 40,          [LILI_HEAD_OUT] = 4,
	};

	return MAX(gains[t->part], 1) * (t->part == LILI_OUT && t->layer == 0 ? 10.0f : 1);
}

static void put_tensors(struct bolt_standin_file *f, void *shape)
{
	char name[BOLT_NAME_MAX], other[BOLT_NAME_MAX];

	for (struct bolt_drafter_tensor t = { 0 }; bolt_drafter_next_tensor(shape, &t);) {
		const struct spread spread = t.biased ? (struct spread){ 0, 0.2 } : spread_of(t.part);
		bolt_drafter_name(name, shape, &t, false, NULL);
		if (t.form == BOLT_VECTOR)
			bolt_standin_vector(f, name, t.size, t.rank, element, &spread);
		else
			bolt_standin_matrix(f, name, bolt_drafter_name(other, shape, &t, false, "scale"), t.type,
			                    t.size, t.rank, gain_of(&t) / sqrtf((float)t.size[0]));
		if (t.biased)
			bolt_standin_vector(f, bolt_drafter_name(other, shape, &t, false, "bias"),
			                    (const uint64_t[]){ t.size[1], 1, 1 }, 1, element, &spread);
	}
}

int bolt_standin_write_drafter(const struct bolt_standin *s, const char *path, const atomic_bool *stop,
                               struct bolt_error *e)
{
	static const uint32_t real_taps[] = { 1, 18, 35, 51, 68, 85 }, real_layers = 88;
	const uint32_t width = roundup(s->hidden / 4, 128);
	struct bolt_standin_file f = { .seed = bolt_mix(~s->seed), .stop = stop, .e = e, s->hollow };
	struct bolt_drafter_shape shape = {
		.hidden = s->hidden,
		.layers = 5,
		.heads = MAX(s->hidden / 128, 4u),
		.kv_heads = 2,
		.head_width = 128,
		.mlp = 3 * s->hidden,
		.window = s->hidden / 4,
		.mask = 990,
		.width = width,
		.head_layers = 2,
		.head_heads = width / 128,
		.head_mlp = 2 * width,
		.factor = width,
		.epsilon = 1e-6f,
		.rope_base = 1e4f,
		.least_length = 1e-4f,
		.score_scale = 8,
		.tap_count = LEN(real_taps),
	};

	for (size_t i = 0; i < LEN(real_taps); i++)
		shape.taps[i] = real_taps[i] * s->layers / real_layers;
	bolt_drafter_shape_write(&shape, &f.header);
	bolt_gguf_set_string(&f.header, "general.name", "LiLiCorr stand-in (random weights)");
	bolt_standin_vocab(&f.header, s->vocab);
	return bolt_standin_file_write(&f, path, put_tensors, &shape);
}
