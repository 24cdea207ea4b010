#include "model/forward.h"

/* One layer's view of a pass. */
struct pass {
	const struct bolt_forward *f;
	const struct bolt_shape *shape;
	const struct bolt_layer *layer;
	const struct bolt_layer_shape *size;
	struct bolt_rows h; /* [hidden]: the residual */
	size_t used;        /* floats of the work buffer, which each layer divides anew */
};

static struct bolt_rows take(struct pass *p, size_t width)
{
	return bolt_take_rows(p->f->work, &p->used, p->f->limits->rows, width);
}

static bool ends_layer(enum bolt_part part)
{
	return part == BOLT_SSM_OUT || part == BOLT_ATTENTION_OUT || part == BOLT_LATENT_OUT ||
	       part == BOLT_SHARED_DOWN || part == BOLT_MLP_DOWN;
}

/* A layer takes no more than rows for each matrix's side that is not the residual. */
size_t bolt_forward_bytes(const struct bolt_model *m, const struct bolt_limits *limits)
{
	size_t widest = 0;

	for (size_t l = 0; l < m->shape.layer_count; l++) {
		size_t width = bolt_stride_for(m->shape.hidden);
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT; part++) {
			const struct bolt_matrix *matrix = m->layers[l].parts[part].matrices;
			width += matrix ? bolt_stride_for(ends_layer(part) ? matrix->ins : matrix->outs) : 0;
		}
		widest = MAX(widest, width);
	}
	return widest * limits->rows * sizeof(float);
}

static bool has(const struct pass *p, enum bolt_part part)
{
	return p->layer->parts[part].matrices;
}

static const struct bolt_buffer *vector(const struct pass *p, enum bolt_part part)
{
	return p->layer->parts[part].vector;
}

static struct bolt_input normed(const struct pass *p, struct bolt_rows x, enum bolt_part gain)
{
	return (struct bolt_input){ .x = x, .gain = vector(p, gain), .groups = 1, .epsilon = p->shape->epsilon };
}

/* A matrix's product, in rows of its own. */
static struct bolt_output fresh(struct pass *p, enum bolt_part part, enum bolt_activation activation)
{
	const struct bolt_matrix *m = p->layer->parts[part].matrices;

	return (struct bolt_output){ m, vector(p, part), activation, .y = take(p, m->outs) };
}

static void project(const struct pass *p, const struct bolt_output *outputs, size_t count)
{
	const struct bolt_input u = normed(p, p->h, BOLT_NORM);

	p->f->device->ops->product(p->f->device, &u, outputs, count);
}

static void add_to_residual(const struct pass *p, enum bolt_part part, struct bolt_input input)
{
	const struct bolt_output sum = { p->layer->parts[part].matrices, vector(p, part), .add = true, .y = p->h };

	p->f->device->ops->product(p->f->device, &input, &sum, 1);
}

static void mamba(struct pass *p)
{
	const struct bolt_mamba_shape *shape = &p->shape->mamba;
	const struct bolt_output in = fresh(p, BOLT_SSM_IN, BOLT_LINEAR); /* z [inner], then x, B, C and dt */
	const struct bolt_mamba op = {
		.shape = *shape,
		.raw = { in.y.buffer, in.y.offset + bolt_mamba_inner(shape), in.y.stride },
		.gate = in.y,
		.y = take(p, bolt_mamba_inner(shape)),
		.taps = vector(p, BOLT_SSM_TAPS),
		.conv_bias = vector(p, BOLT_SSM_CONV_BIAS),
		.dt_bias = vector(p, BOLT_SSM_DT_BIAS),
		.a = vector(p, BOLT_SSM_A),
		.d = vector(p, BOLT_SSM_D),
		.state = p->layer->state,
		.drafts = p->f->model->state_bytes + p->layer->draft_row * p->f->limits->draft_rows,
	};
	struct bolt_input gated = normed(p, op.y, BOLT_SSM_NORM);

	gated.groups = shape->groups;
	project(p, &in, 1);
	p->f->device->ops->mamba(p->f->device, &op);
	add_to_residual(p, BOLT_SSM_OUT, gated);
}

static void attention(struct pass *p)
{
	struct bolt_output qkv[3];

	for (int i = 0; i < 3; i++)
		qkv[i] = fresh(p, BOLT_QUERY + i, BOLT_LINEAR);
	const struct bolt_attention op = {
		.heads = p->size->heads,
		.kv_heads = p->size->kv_heads,
		.width = p->shape->head_width,
		.q = qkv[0].y,
		.k = qkv[1].y,
		.v = qkv[2].y,
		.y = take(p, qkv[0].matrix->outs),
		.cache = p->layer->cache,
		.rope_base = p->shape->rope_base,
		.rope_adjacent = p->shape->rope_adjacent,
	};
	project(p, qkv, LEN(qkv));
	p->f->device->ops->attention(p->f->device, &op);
	add_to_residual(p, BOLT_ATTENTION_OUT, (struct bolt_input){ op.y });
}

/* The router and the shared expert read the full width; the routed experts read the latent, where there is one. */
static void experts(struct pass *p)
{
	struct bolt_output first[3] = { fresh(p, BOLT_ROUTER, BOLT_LINEAR) };
	size_t count = 1;
	struct bolt_experts op = {
		.count = p->size->experts,
		.top = p->size->top,
		.scale = p->shape->expert_scale,
		.normalise = p->shape->expert_normalise,
		.input = normed(p, p->h, BOLT_NORM),
		.logits = first[0].y,
		.y = p->h,
		.add = !has(p, BOLT_LATENT_IN),
		.bias = vector(p, BOLT_ROUTER_BIAS),
		.up = p->layer->parts[BOLT_EXPERTS_UP].matrices,
		.down = p->layer->parts[BOLT_EXPERTS_DOWN].matrices,
	};

	if (has(p, BOLT_LATENT_IN)) {
		first[count++] = fresh(p, BOLT_LATENT_IN, BOLT_LINEAR);
		op.input = (struct bolt_input){ first[1].y };
		op.y = take(p, p->shape->latent);
	}
	if (has(p, BOLT_SHARED_UP))
		first[count++] = fresh(p, BOLT_SHARED_UP, BOLT_RELU2);
	project(p, first, count);
	p->f->device->ops->experts(p->f->device, &op);
	/* The shared expert comes first because it does not depend on the routed ones, so a backend can overlap them.
	 */
	if (has(p, BOLT_SHARED_DOWN))
		add_to_residual(p, BOLT_SHARED_DOWN, (struct bolt_input){ first[count - 1].y });
	if (has(p, BOLT_LATENT_OUT))
		add_to_residual(p, BOLT_LATENT_OUT, (struct bolt_input){ op.y });
}

static void mlp(struct pass *p)
{
	bool gated = has(p, BOLT_MLP_GATE);
	struct bolt_output first[2] = { fresh(p, BOLT_MLP_UP, gated ? BOLT_LINEAR : BOLT_RELU2) };

	if (gated)
		first[1] = fresh(p, BOLT_MLP_GATE, BOLT_LINEAR);
	project(p, first, 1 + gated);
	add_to_residual(p, BOLT_MLP_DOWN, (struct bolt_input){ .x = first[0].y, .gate = first[1].y });
}

static void head(const struct pass *p)
{
	enum bolt_part part = p->shape->tied ? BOLT_EMBEDDING : BOLT_HEAD;
	const struct bolt_output logits = { p->layer->parts[part].matrices, vector(p, part), .y = p->f->logits };
	struct bolt_input last = normed(p, p->h, BOLT_FINAL_NORM);

	last.picked = true;
	p->f->device->ops->product(p->f->device, &last, &logits, 1);
}

bool bolt_forward(const struct bolt_forward *f, const struct bolt_batch *batch, const struct bolt_watcher *watcher)
{
	static void (*const mixers[])(struct pass *) = {
		[BOLT_MAMBA] = mamba,
		[BOLT_ATTENTION] = attention,
		[BOLT_EXPERTS] = experts,
		[BOLT_MLP] = mlp,
	};
	const struct bolt_ops *ops = f->device->ops;
	struct pass p = { f, &f->model->shape, bolt_model_trunk(f->model) };

	p.h = take(&p, p.shape->hidden);
	ops->begin(f->device, batch);
	ops->embed(f->device, p.h, p.layer->parts[BOLT_EMBEDDING].matrices);
	for (uint32_t l = 0; l < p.shape->layer_count; l++) {
		if (watcher && !watcher->go_on(watcher->context, (double)l / p.shape->layer_count))
			return false;
		struct pass layer = p;
		layer.layer = &f->model->layers[l];
		layer.size = &p.shape->layers[l];
		mixers[layer.size->mixer](&layer);
		for (size_t i = 0; i < f->tap_count; i++)
			if (f->taps[i].layer == l)
				ops->copy(f->device, f->taps[i].to, p.h, p.shape->hidden);
	}
	head(&p);
	return true;
}
