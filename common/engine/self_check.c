#include "engine/self_check.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/drafting.h"
#include "model/standin.h"

enum { ROWS = 130, WIDTH = 256, OUTS = 16, EXPERTS = 4, MANY_ROUTED = 33, POOL_BYTES = 80 << 10, NODE_WIDTH = 32 };

enum { MOST_TYPES = 32, MATRIX_BYTES = 36 << 10 };

static const enum bolt_type usual_types[] = { BOLT_NVFP4, BOLT_IQ2_XXS, BOLT_Q8_0, BOLT_F16, BOLT_BF16, BOLT_F32 };
/* A second F32 matrix follows them.  Like a router it is exact in BF16, so a GPU stores it in 16 bits. */
static constexpr size_t ROUTER_INDEX = LEN(usual_types);
static const struct bolt_mamba_shape mamba_shape = { 2, 32, 64, 1, 4 };

/* The same problem on one of the two devices. */
struct side {
	struct bolt_device *device;
	const struct bolt_limits *limits;
	struct bolt_rows x, y;
	struct bolt_buffer *pool, *ids;
	struct bolt_matrix table;
	struct bolt_matrix dense[MOST_TYPES], up[EXPERTS], down[EXPERTS];
	float result[ROWS * WIDTH];
};

struct problem {
	float x[ROWS * WIDTH];
	enum bolt_type types[MOST_TYPES];
	size_t type_count;
	uint8_t weights[MOST_TYPES + 2 * EXPERTS][MATRIX_BYTES];
	struct bolt_q8_0 table[WIDTH * WIDTH / 32];
	int32_t tokens[ROWS], ids[ROWS];
	struct side sides[2];
};

struct trial {
	const char *name;
	void (*run)(const struct side *s, size_t variant);
	uint32_t rows;
	enum bolt_role role;
	size_t variants; /* 0 for one of each type */
};

static struct bolt_rows from(struct bolt_rows rows, size_t offset)
{
	return (struct bolt_rows){ rows.buffer, offset, rows.stride };
}

static void product(const struct side *s, size_t type)
{
	s->device->ops->product(s->device,
	                        &(struct bolt_input){ s->x, .gain = s->x.buffer, .groups = 1, .epsilon = 1e-5f },
	                        &(struct bolt_output){ &s->dense[type], .y = s->y }, 1);
}

static void experts(const struct side *s, size_t variant)
{
	(void)variant;
	s->device->ops->experts(s->device,
	                        &(struct bolt_experts){ EXPERTS, 2, 1, .input.x = s->x, .logits = s->x, .y = s->y,
	                                                .bias = s->x.buffer, .up = s->up, .down = s->down });
}

static void mamba(const struct side *s, size_t variant)
{
	const struct bolt_buffer *x = s->x.buffer;

	(void)variant;
	s->device->ops->mamba(s->device, &(struct bolt_mamba){ mamba_shape, s->x, s->x, s->y, x, x, x, x, x });
}

/* The second call reads the convolution history that the first has saved. */
static void run_mamba_twice(const struct side *s, size_t variant)
{
	mamba(s, variant);
	mamba(s, variant);
}

/* The second has a ring, as the drafter does. */
static void attention(const struct side *s, size_t variant)
{
	const struct bolt_attention op = { 1,
		                           1,
		                           s->limits->attention_width,
		                           s->y,
		                           s->x,
		                           from(s->x, WIDTH / 2),
		                           from(s->y, WIDTH / 2),
		                           .ring = (uint32_t)variant };

	s->device->ops->copy(s->device, s->y, s->x, WIDTH); /* the queries may be overwritten */
	s->device->ops->attention(s->device, &op);
	s->device->ops->copy(s->device, s->y, op.y, WIDTH / 2);
}

/* Each writes its own columns. */
static void vision(const struct side *s, size_t variant)
{
	const struct bolt_ops *ops = s->device->ops;
	struct bolt_attention op = { 0, 1, 80, from(s->x, WIDTH / 2), s->x, s->x, from(s->y, WIDTH / 2), .ring = 1 };

	(void)variant;
	ops->layer_norm(s->device, &(struct bolt_layer_norm){ s->x, s->y, s->x.buffer, s->x.buffer, WIDTH / 4, 1e-6f });
	ops->product(s->device, &(struct bolt_input){ s->x },
	             &(struct bolt_output){ s->dense, .activation = BOLT_GELU, .y = from(s->y, WIDTH / 4) }, 1);
	ops->attention(s->device, &op);
	op.heads = 1;
	op.extent = 17;
	ops->attention(s->device, &op);
}

static void embedding(const struct side *s, size_t variant)
{
	(void)variant;
	s->device->ops->embed(s->device, s->y, &s->table);
}

/* Each writes its own columns.  The trail is 0 unless the span's last row has come round to the place before its first.
 */
static void blend_and_trail(const struct side *s, size_t variant)
{
	const struct bolt_input input = { s->x, .gain = s->x.buffer, .groups = 1 };

	(void)variant;
	s->device->ops->blend(s->device, &(struct bolt_blend){ input, s->x, s->x, s->y, WIDTH / 2 });
	s->device->ops->trail(s->device, &(struct bolt_trail){ s->x, WIDTH / 2 });
	s->device->ops->trail(s->device, &(struct bolt_trail){ from(s->y, WIDTH / 2), WIDTH / 2, .recall = true });
}

/* A walk gives ids, which show as the rows that they look up. */
static void lattice(const struct side *s, size_t variant)
{
	const struct bolt_buffer *x = s->x.buffer;
	struct bolt_lattice op = { BOLT_NOMINATE,
		                   NODE_WIDTH,
		                   { s->x, s->x, from(s->x, NODE_WIDTH) },
		                   { s->y, from(s->y, NODE_WIDTH) },
		                   { x, x, x, x },
		                   s->ids,
		                   2,
		                   1e-5f,
		                   8 };

	s->device->ops->lattice(s->device, &op);
	op.step = (enum bolt_lattice_step)variant;
	op.to[0] = op.step == BOLT_WALK ? (struct bolt_rows){ s->ids } : from(s->y, WIDTH / 2);
	s->device->ops->lattice(s->device, &op);
	if (op.step == BOLT_WALK)
		embedding(s, 0);
}

static void add_type(struct problem *p, enum bolt_type type)
{
	size_t i = 0;

	while (i < p->type_count && p->types[i] != type)
		i++;
	if (i == p->type_count && i < MOST_TYPES && type < BOLT_EXL3_ROWS)
		p->types[p->type_count++] = type;
}

static void list_types(struct problem *p, const struct bolt_model *m)
{
	for (size_t i = 0; i < LEN(usual_types); i++)
		add_type(p, usual_types[i]);
	p->types[p->type_count++] = BOLT_F32;
	for (size_t l = 0; m && l <= m->shape.layer_count; l++)
		for (const struct bolt_weight *w = m->layers[l].parts; w < m->layers[l].parts + BOLT_PART_COUNT; w++)
			for (size_t i = 0; i < w->matrix_count; i++)
				add_type(p, w->matrices[i].type);
}

static void make_problem(struct problem *p)
{
	struct side *s = p->sides;
	uint64_t seed = 0;
	size_t used = 0;

	for (int32_t i = 0; i < ROWS; i++) {
		p->tokens[i] = i < BOLT_SLOTS ? BOLT_INDIRECT(i) : i;
		p->ids[i] = i;
	}
	for (size_t i = 0; i < LEN(p->x); i++)
		p->x[i] = (float)(2 * bolt_unit(bolt_random(&seed)) - 1);
	for (size_t i = 0; i < p->type_count; i++)
		s[0].dense[i] = s[1].dense[i] =
		        bolt_random_matrix(p->weights[used++], p->types[i],
		                           bolt_is_exl3(p->types[i]) ? BOLT_EXL3_RUN : OUTS, WIDTH, 0.1f, &seed);
	bolt_truncate_to_bf16((float *)p->weights[ROUTER_INDEX], (size_t)OUTS * WIDTH);
	s[0].table = s[1].table = bolt_random_matrix(p->table, BOLT_Q8_0, WIDTH, WIDTH, 0.1f, &seed);
	for (size_t i = 0; i < EXPERTS; i++) {
		s[0].up[i] = s[1].up[i] = bolt_random_matrix(p->weights[used++], BOLT_IQ2_XXS, 32, WIDTH, 0.1f, &seed);
		s[0].down[i] = s[1].down[i] = bolt_random_matrix(p->weights[used++], BOLT_Q8_0, WIDTH, 32, 0.1f, &seed);
	}
}

static int open_side(struct side *s, const struct problem *p, const struct bolt_ops *ops, struct bolt_error *e)
{
	s->x.stride = s->y.stride = WIDTH;
	if (!(s->device = ops->open(s->limits, "plain", e)) || !(s->x.buffer = ops->alloc(s->device, sizeof p->x, e)) ||
	    !(s->y.buffer = ops->alloc(s->device, sizeof p->x, e)) ||
	    !(s->pool = ops->alloc(s->device, POOL_BYTES, e)) || !(s->ids = ops->alloc(s->device, sizeof p->ids, e)) ||
	    ops->place_table(s->device, &s->table, e) < 0)
		return -1;
	s->device->executor.persistent_row_mask = 0; /* the persistent kernel is compared with these kernels later */
	ops->write(s->device, s->x.buffer, 0, p->x, sizeof p->x);
	for (size_t i = 0; i < p->type_count; i++)
		if (ops->place(s->device, &s->dense[i], 1, e) < 0)
			return -1;
	return ops->place(s->device, s->up, EXPERTS, e) < 0 ? -1 : ops->place(s->device, s->down, EXPERTS, e);
}

static int run_trial(const struct problem *p, struct side *s, const struct trial *t, size_t variant,
                     struct bolt_error *e)
{
	const struct bolt_ops *ops = s->device->ops;
	const uint32_t pages[howmany(ROWS, BOLT_PAGE_TOKENS)] = { 0 }; /* attention's rows all fit the first */
	const struct bolt_span span = { .rows = t->rows, .role = t->role, .pages = pages };
	const struct bolt_batch batch = { t->rows,
		                          1,
		                          .spans = &span,
		                          .tokens = p->tokens,
		                          .ids = s->ids,
		                          .pool = s->pool,
		                          .page_bytes = POOL_BYTES };
	const size_t bytes = sizeof(float) * t->rows * WIDTH;

	ops->zero(s->device, s->y.buffer, 0, bytes);
	ops->write(s->device, s->ids, 0, p->ids, sizeof p->ids);
	ops->zero(s->device, s->pool, 0, POOL_BYTES);
	ops->begin(s->device, &batch);
	t->run(s, variant);
	return ops->end(s->device, e) < 0 ? -1 : ops->read(s->device, s->result, s->y.buffer, 0, bytes, e);
}

static int refuse(const char *name, struct bolt_error *e)
{
	return bolt_fail(
	        e, "its %s from the CPU's, so its text could not be trusted; use --device cpu, and report this", name);
}

static int compare(struct problem *p, const struct trial *t, size_t variant, struct bolt_error *e)
{
	const double limit = t->run == attention && p->sides[1].limits->eight_bit_cache ? 2e-2 : 2e-3;
	const float *want = p->sides[0].result, *got = p->sides[1].result;
	double error = 0, size = 0;

	if (run_trial(p, &p->sides[0], t, variant, e) < 0 || run_trial(p, &p->sides[1], t, variant, e) < 0)
		return -1;
	for (size_t i = 0; i < (size_t)t->rows * WIDTH; i++) {
		error += (got[i] - want[i]) * (got[i] - want[i]);
		size += want[i] * want[i];
	}
	return error <= limit * limit * size ? 0 : refuse(t->name, e);
}

/* The last of `params` repeats, so that top-p both accepts and rejects the best-scoring token. */
static int compare_draws(struct problem *p, struct bolt_error *e)
{
	static const struct bolt_sampling params[] = {
		{ 0, 0, 0.9f }, { 1, 0, 0.9f }, { 2, 40, 0.9f }, { 1, 200, 0.9f }, { 1, 0, 0.5f }
	};
	struct bolt_draw draws[2][12];

	for (size_t i = 0; i < 2; i++) {
		const struct side *s = &p->sides[i];
		for (uint32_t d = 0; d < LEN(draws[i]); d++)
			draws[i][d] = (struct bolt_draw){ d, d, params[MIN(d, LEN(params) - 1)] };
		if (s->device->ops->sample(s->device, s->x, draws[i], LEN(draws[i]), e) < 0)
			return -1;
	}
	for (size_t d = 0; d < LEN(draws[0]); d++)
		if (draws[0][d].drawn.token != draws[1][d].drawn.token)
			return refuse("sampling differs", e);
	return 0;
}

/* An asynchronous pass without batches, which only returns its ids. */
static int check_submission(struct problem *p, struct bolt_error *e)
{
	const struct side *s = &p->sides[1];
	const struct bolt_ops *ops = s->device->ops;
	int32_t actual[LEN(p->ids)];

	if (!ops->submit)
		return 0;
	ops->write(s->device, s->ids, 0, p->ids, sizeof p->ids);
	ops->start_submission(s->device);
	ops->submit(s->device, &(struct bolt_submission){ .ids = s->ids, .id_count = LEN(p->ids) });
	if (ops->wait(s->device, NULL, actual, e) < 0)
		return -1;
	return memcmp(actual, p->ids, sizeof actual) == 0 ? 0 : refuse("asynchronous results differ", e);
}

int bolt_self_check(const struct bolt_ops *ops, const struct bolt_limits *limits, const struct bolt_model *model,
                    struct bolt_error *e)
{
	/* The counts of rows reach each kernel of a family.  A reply's pass that comes again is replayed. */
	static const struct trial trials[] = {
		{ "products differ", product, 1, BOLT_REPLY },
		{ "products differ", product, 9, BOLT_REPLY },
		{ "products differ", product, ROWS, BOLT_PROMPT },
		{ "experts differ", experts, 2, BOLT_REPLY, 2 },
		{ "experts differ", experts, MANY_ROUTED, BOLT_PROMPT, 1 },
		{ "Mamba scan differs", mamba, 14, BOLT_PROMPT, 1 },
		{ "Mamba scan differs", run_mamba_twice, 2, BOLT_PROMPT, 1 },
		{ "attention differs", attention, 40, BOLT_PROMPT, 1 },
		{ "attention differs", attention, 40, BOLT_REPLY, 2 },
		{ "vision encoder differs", vision, 20, BOLT_PROMPT, 1 },
		{ "embedding differs", embedding, 9, BOLT_REPLY, 1 },
		{ "drafter differs", blend_and_trail, BOLT_TRAIL_ROWS, BOLT_DRAFT, 1 },
		{ "drafter differs", lattice, BOLT_NODES, BOLT_DRAFT, BOLT_WALK + 1 },
	};
	const struct bolt_limits plain = {
		.rows = ROWS,
		.spans = 1,
		.threads = 1,
		.pages = 1,
		.ins = WIDTH,
		.vocab = WIDTH,
		.experts = EXPERTS,
		.top = 2,
		.expert_width = 32,
		.expert_ins = WIDTH,
		.attention_heads = 1,
		.attention_width = limits->attention_heads ? limits->attention_width : 64,
		.mamba = mamba_shape,
	};
	struct bolt_limits own = plain;
	struct problem *p = bolt_alloc(1, sizeof *p, e);

	if (!p)
		return -1;
	own.eight_bit_cache = limits->eight_bit_cache;
	p->sides[0].limits = &plain;
	p->sides[1].limits = &own;
	list_types(p, model);
	make_problem(p);
	int status = open_side(&p->sides[0], p, &bolt_cpu_ops, e) < 0 ? -1 : open_side(&p->sides[1], p, ops, e);
	for (const struct trial *t = trials; t < trials + LEN(trials); t++)
		for (size_t variant = 0; variant < (t->variants ? t->variants : p->type_count) && status == 0;
		     variant++)
			status = compare(p, t, variant, e);
	if (status == 0)
		status = compare_draws(p, e);
	if (status == 0)
		status = check_submission(p, e);
	for (size_t i = 0; i < 2; i++)
		if (p->sides[i].device)
			p->sides[i].device->ops->close(p->sides[i].device);
	free(p);
	return status;
}
