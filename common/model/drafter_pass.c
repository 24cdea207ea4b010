#include "model/drafter_pass.h"

/* With a row for each of a block's. */
struct block_rows {
	struct bolt_rows x, mix, blended, q, k, v, attended, gate, up, out, passed, anchor, start;
};

struct node_rows {
	struct bolt_rows embedded, features, h, triple, narrow, wide, entering, leaving;
};

struct context_rows {
	struct bolt_rows fused, k, v, anchor;
};

struct pass {
	const struct bolt_drafter *d;
	const struct bolt_drafter_shape *s;
	struct bolt_device *device;
	uint32_t layer;
};

/* Both return the floats that they use. */
static size_t lay_out_proposing(struct block_rows *b, struct node_rows *n, const struct bolt_drafter_shape *s,
                                struct bolt_buffer *work, size_t sequences)
{
	const size_t queries = (size_t)s->heads * s->head_width, keys = (size_t)s->kv_heads * s->head_width;
	size_t used = 0, rows = sequences * BOLT_BLOCK_ROWS;
#define TAKE(member, width) member = bolt_take_rows(work, &used, rows, width)

	TAKE(b->x, s->hidden);
	TAKE(b->mix, 4 * s->hidden / BOLT_BLEND_GROUP);
	TAKE(b->blended, s->hidden);
	TAKE(b->q, queries);
	TAKE(b->k, keys);
	TAKE(b->v, keys);
	TAKE(b->attended, queries);
	TAKE(b->gate, s->mlp);
	TAKE(b->up, s->mlp);
	TAKE(b->out, s->hidden);
	TAKE(b->passed, s->width);
	TAKE(b->anchor, s->width);
	TAKE(b->start, s->factor);
	rows = sequences * BOLT_NODES;
	TAKE(n->embedded, s->hidden);
	TAKE(n->features, BOLT_FEATURES);
	TAKE(n->h, s->width);
	TAKE(n->triple, 3 * (size_t)s->width);
	TAKE(n->narrow, s->width);
	TAKE(n->wide, s->head_mlp);
	TAKE(n->entering, s->factor);
	TAKE(n->leaving, s->factor);
	return used;
}

static size_t lay_out_reading(struct context_rows *c, const struct bolt_drafter_shape *s, struct bolt_buffer *work,
                              size_t rows)
{
	size_t used = 0;

	TAKE(c->fused, s->hidden);
	TAKE(c->k, (size_t)s->kv_heads * s->head_width);
	TAKE(c->v, (size_t)s->kv_heads * s->head_width);
	TAKE(c->anchor, s->width);
	return used;
}

size_t bolt_drafter_work_bytes(const struct bolt_drafter *d, uint32_t rows, uint32_t sequences)
{
	const size_t proposing =
	        lay_out_proposing(&(struct block_rows){ 0 }, &(struct node_rows){ 0 }, &d->shape, NULL, sequences);
	const size_t reading = lay_out_reading(&(struct context_rows){ 0 }, &d->shape, NULL, rows);

	return MAX(proposing, reading) * sizeof(float);
}

static const struct bolt_weight *weight(const struct pass *p, enum bolt_drafter_part part)
{
	return &p->d->weights[(part < LILI_ATTENTION_NORM ? 0 : p->layer * LILI_PART_COUNT) + part];
}

static struct bolt_buffer *vector(const struct pass *p, enum bolt_drafter_part part)
{
	return weight(p, part)->vector;
}

static struct bolt_input normed(const struct pass *p, struct bolt_rows x, enum bolt_drafter_part gain)
{
	return (struct bolt_input){ x, .gain = vector(p, gain), .groups = 1, .epsilon = p->s->epsilon };
}

static struct bolt_output into(const struct pass *p, enum bolt_drafter_part part, struct bolt_rows y)
{
	return (struct bolt_output){ weight(p, part)->matrices, vector(p, part), .y = y };
}

enum finish { SET, ADD, SILU };

static void project(const struct pass *p, struct bolt_input input, enum bolt_drafter_part part, enum finish finish,
                    struct bolt_rows y)
{
	struct bolt_output output = into(p, part, y);

	output.add = finish == ADD;
	output.activation = finish == SILU ? BOLT_SILU : BOLT_LINEAR;
	p->device->ops->product(p->device, &input, &output, 1);
}

/* With no heads, so that it only adds to the layer's ring. */
static struct bolt_attention caching(const struct pass *p, struct bolt_rows k, struct bolt_rows v)
{
	return (struct bolt_attention){
		.kv_heads = p->s->kv_heads,
		.width = p->s->head_width,
		.q = k,
		.k = k,
		.v = v,
		.cache = p->d->state + p->layer * bolt_drafter_ring_bytes(p->s),
		.rope_base = p->s->rope_base,
		.window = p->s->window,
		.two_way = true,
		.sinks = vector(p, LILI_SINKS),
		.q_gain = vector(p, LILI_QUERY_NORM),
		.k_gain = vector(p, LILI_KEY_NORM),
		.epsilon = p->s->epsilon,
		.ring = bolt_drafter_ring(p->s),
	};
}

/* The head's anchor comes from the last committed row, which is not known until drafts have been checked. */
static void trail(const struct pass *p, struct bolt_rows anchor, bool recall)
{
	const size_t state = p->d->state + p->s->layers * bolt_drafter_ring_bytes(p->s);

	p->device->ops->trail(p->device, &(struct bolt_trail){ anchor, p->s->width, state, recall });
}

static struct pass start(const struct bolt_forward *f, const struct bolt_batch *batch)
{
	f->device->ops->begin(f->device, batch);
	return (struct pass){ f->model->drafter, &f->model->drafter->shape, f->device };
}

void bolt_drafter_read(const struct bolt_drafter_pass *pass, const struct bolt_batch *batch)
{
	struct pass p = start(pass->forward, batch);
	struct context_rows c;

	lay_out_reading(&c, p.s, pass->forward->work, pass->forward->limits->rows);
	project(&p, (struct bolt_input){ pass->taps, .picked = true }, LILI_FC, SET, c.fused);

	const struct bolt_input context = normed(&p, c.fused, LILI_CONTEXT_NORM);
	project(&p, context, LILI_CONTEXT, SET, c.anchor);
	trail(&p, c.anchor, false);
	for (; p.layer < p.s->layers; p.layer++) {
		const struct bolt_output outputs[] = { into(&p, LILI_KEY, c.k), into(&p, LILI_VALUE, c.v) };
		const struct bolt_attention op = caching(&p, c.k, c.v);
		p.device->ops->product(p.device, &context, outputs, LEN(outputs));
		p.device->ops->attention(p.device, &op);
	}
}

static void attend(const struct pass *p, const struct block_rows *b)
{
	const struct bolt_output outputs[] = { into(p, LILI_QUERY, b->q), into(p, LILI_KEY, b->k),
		                               into(p, LILI_VALUE, b->v) };
	struct bolt_attention op = caching(p, b->k, b->v);

	op.heads = p->s->heads;
	op.q = b->q;
	op.y = b->attended;
	p->device->ops->product(p->device, &(struct bolt_input){ b->blended }, outputs, LEN(outputs));
	p->device->ops->attention(p->device, &op);
	project(p, (struct bolt_input){ b->attended }, LILI_OUT, SET, b->out);
}

static void mlp(const struct pass *p, const struct block_rows *b)
{
	const struct bolt_output outputs[] = { into(p, LILI_GATE, b->gate), into(p, LILI_UP, b->up) };

	p->device->ops->product(p->device, &(struct bolt_input){ b->blended }, outputs, LEN(outputs));
	project(p, (struct bolt_input){ b->up, b->gate }, LILI_DOWN, SET, b->out);
}

/* A sublayer lies between two blends, whose coefficients both come from its normed input. */
static void sublayer(const struct pass *p, const struct block_rows *b, enum bolt_drafter_part norm,
                     void (*body)(const struct pass *, const struct block_rows *))
{
	const uint32_t hidden = p->s->hidden;
	struct bolt_blend op = {
		normed(p, b->x, norm), { vector(p, norm + 1), 0, hidden }, b->mix, b->blended, hidden
	};

	project(p, op.input, norm + 2, SET, b->mix);
	p->device->ops->blend(p->device, &op);
	body(p, b);
	op.input = (struct bolt_input){ b->out };
	op.base.offset += 2 * (size_t)hidden;
	op.mix.offset += 2 * hidden / BOLT_BLEND_GROUP;
	op.y = b->x;
	op.add = true;
	p->device->ops->blend(p->device, &op);
}

static void embed(const struct bolt_forward *f, struct bolt_rows y)
{
	f->device->ops->embed(f->device, y, bolt_model_trunk(f->model)->parts[BOLT_EMBEDDING].matrices);
}

static void run_backbone(const struct bolt_forward *f, const struct bolt_batch *batch, const struct block_rows *b)
{
	const struct bolt_weight *head =
	        &bolt_model_trunk(f->model)->parts[f->model->shape.tied ? BOLT_EMBEDDING : BOLT_HEAD];
	struct pass p = start(f, batch);
	struct bolt_input last = normed(&p, b->x, LILI_FINAL_NORM);

	embed(f, b->x);
	for (; p.layer < p.s->layers; p.layer++) {
		sublayer(&p, b, LILI_ATTENTION_NORM, attend);
		sublayer(&p, b, LILI_MLP_NORM, mlp);
	}
	project(&p, last, LILI_PASSED, SET, b->passed);
	trail(&p, b->anchor, true);
	project(&p, normed(&p, b->anchor, LILI_ANCHOR_NORM), LILI_START, SET, b->start);
	last.picked = true;
	p.device->ops->product(p.device, &last, &(struct bolt_output){ head->matrices, head->vector, .y = f->logits },
	                       1);
}

static void head_layer(const struct pass *p, const struct node_rows *n)
{
	const struct bolt_lattice attention = {
		BOLT_ATTEND_NODES,        p->s->width, { n->triple }, { n->narrow }, { vector(p, LILI_NODE_BIAS) },
		.heads = p->s->head_heads
	};

	project(p, normed(p, n->h, LILI_HEAD_NORM), LILI_HEAD_QKV, SET, n->triple);
	p->device->ops->lattice(p->device, &attention);
	project(p, (struct bolt_input){ n->narrow }, LILI_HEAD_OUT, ADD, n->h);
	project(p, normed(p, n->h, LILI_HEAD_MLP_NORM), LILI_HEAD_UP, SILU, n->wide);
	project(p, (struct bolt_input){ n->wide }, LILI_HEAD_DOWN, ADD, n->h);
}

static void run_head(const struct bolt_drafter_pass *pass, const struct bolt_batch *batch, const struct block_rows *b,
                     const struct node_rows *n)
{
	struct pass p = start(pass->forward, batch);
	const struct bolt_output ends[] = { into(&p, LILI_ENTERING, n->entering), into(&p, LILI_LEAVING, n->leaving) };
	const struct bolt_lattice nominate = {
		BOLT_NOMINATE,
		p.s->width,
		{ pass->forward->logits, b->passed },
		{ n->features, n->h },
		{ vector(&p, LILI_FEATURE_GAIN), vector(&p, LILI_FEATURE_BIAS), vector(&p, LILI_SLOTS),
		  vector(&p, LILI_RANKS) },
		pass->candidates,
	};
	const struct bolt_lattice pair = {
		BOLT_PAIR_NODES,
		p.s->width,
		{ n->h, b->anchor },
		{ n->triple },
		{ vector(&p, LILI_NODE_NORM), vector(&p, LILI_ANCHOR_NORM) },
		.epsilon = p.s->epsilon,
	};
	const struct bolt_lattice walk = {
		BOLT_WALK,
		p.s->factor,
		{ b->start, n->entering, n->leaving },
		{ { pass->proposals } },
		.ids = pass->candidates,
		.epsilon = p.s->least_length,
		.scale = p.s->score_scale,
	};

	p.device->ops->lattice(p.device, &nominate);
	embed(pass->forward, n->embedded);
	project(&p, (struct bolt_input){ n->embedded }, LILI_TOKEN, ADD, n->h);
	project(&p, (struct bolt_input){ n->features }, LILI_FEATURE_UP, SILU, n->narrow);
	project(&p, (struct bolt_input){ n->narrow }, LILI_FEATURE_DOWN, ADD, n->h);
	for (; p.layer < p.s->head_layers; p.layer++)
		head_layer(&p, n);
	p.device->ops->lattice(p.device, &pair);
	project(&p, (struct bolt_input){ n->triple }, LILI_FACTOR, SILU, n->narrow);
	p.device->ops->product(p.device, &(struct bolt_input){ n->narrow }, ends, LEN(ends));
	p.device->ops->lattice(p.device, &walk);
}

void bolt_drafter_propose(const struct bolt_drafter_pass *p, const struct bolt_batch *blocks,
                          const struct bolt_batch *nodes)
{
	struct block_rows b;
	struct node_rows n;

	lay_out_proposing(&b, &n, &p->forward->model->drafter->shape, p->forward->work, p->sequences);
	run_backbone(p->forward, blocks, &b);
	run_head(p, nodes, &b, &n);
}
