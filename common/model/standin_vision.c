/* A random vision encoder. */
#include "model/standin.h"
#include "model/vision.h"

static double element(const void *middle, size_t index, double u)
{
	(void)index;
	return *(const double *)middle + 0.5 * (u - 0.5);
}

static void put_tensors(struct bolt_standin_file *f, void *shape)
{
	static const double zero = 0, one = 1;
	char name[BOLT_NAME_MAX];

	for (struct bolt_vision_tensor t = { 0 }; bolt_vision_next_tensor(shape, &t);) {
		const bool table = t.part == VIT_POSITIONS || t.part == VIT_PREFIX;
		bolt_vision_name(name, t.part, t.block, false, NULL);
		if (t.form == BOLT_VECTOR)
			bolt_standin_vector(f, name, t.size, 1, element,
			                    t.part == VIT_ATTENTION_SHIFT || t.part == VIT_MLP_SHIFT ? &zero : &one);
		else
			bolt_standin_matrix(f, name, NULL, t.type, t.stored, t.rank,
			                    table ? 0.5f : 1 / sqrtf((float)t.size[0]));
		if (t.biased)
			bolt_standin_vector(f, bolt_vision_name(name, t.part, t.block, false, "bias"),
			                    (const uint64_t[]){ t.size[1], 1, 1 }, 1, element, &zero);
	}
}

/* Below Bolt's width it is a toy. */
int bolt_standin_write_vision(const struct bolt_standin *s, const char *path, const atomic_bool *stop,
                              struct bolt_error *e)
{
	struct bolt_standin_file f = { .seed = bolt_mix(s->seed + 2), .stop = stop, .e = e, s->hollow };
	struct bolt_vision_shape shape = bolt_usual_vision;

	if (s->hidden < shape.out) {
		shape.blocks = shape.heads = 2;
		shape.width = 160;
		shape.mlp = shape.projector = 640;
		shape.side = 32;
	}
	shape.out = s->hidden;
	bolt_vision_shape_write(&shape, &f.header);
	bolt_gguf_set_string(&f.header, "general.name", "C-RADIO stand-in (random weights)");
	return bolt_standin_file_write(&f, path, put_tensors, &shape);
}
