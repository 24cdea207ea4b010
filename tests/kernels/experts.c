#include "tests/kernels/rig.h"

struct layer {
	struct bolt_experts op;
	struct mirror x, logits, bias, y;
	uint32_t rows;
	enum bolt_role role;
};

static struct layer make_layer(struct rig *rig, enum bolt_type type, struct bolt_limits limits)
{
	struct layer l = { .rows = limits.rows };

	limits.ins = MAX(limits.expert_width, limits.expert_ins);
	rig_open(rig, limits);
	l.x = rig_rows(rig, l.rows, limits.expert_ins, -1.7, 1.7);
	l.logits = rig_rows(rig, l.rows, limits.experts, -3, 3);
	l.bias = rig_rows(rig, 1, limits.experts, 48, 48.08);
	l.y = rig_rows(rig, l.rows, limits.expert_ins, -1, 1);
	l.op = (struct bolt_experts){ limits.experts, limits.top, 5, .normalise = true, .bias = l.bias.device.buffer,
		                      .y = l.y.device };
	struct bolt_matrix *up = random_matrices(type, limits.expert_width, limits.expert_ins, limits.experts),
	                   *down = random_matrices(type, limits.expert_ins, limits.expert_width, limits.experts);
	for (size_t e = 0; limits.host_experts && e < limits.experts; e++)
		up[e].place = down[e].place = e % 4 ? BOLT_HOST : BOLT_DEVICE;
	l.op.up = rig_place(rig, up, limits.experts);
	l.op.down = rig_place(rig, down, limits.experts);
	return l;
}

static void run_rows(struct rig *rig, struct layer *l, size_t first, uint32_t rows)
{
	l->op.input.x = rig_from(l->x, first);
	l->op.logits = rig_from(l->logits, first);
	rig_begin(rig, (struct bolt_span){ .rows = rows, .role = l->role }, NULL, 0);
	rig->ops->experts(rig->device, &l->op);
	rig_end(rig);
}

static double score(const struct layer *l, size_t row, size_t expert)
{
	return 1 / (1 + exp(-(double)row_of(l->logits, row)[expert]));
}

static bool is_chosen(const struct layer *l, size_t row, size_t expert)
{
	double own = score(l, row, expert) + l->bias.host[expert];
	size_t ahead = 0;

	for (size_t e = 0; e < l->op.count; e++) {
		double other = score(l, row, e) + l->bias.host[e];
		ahead += other > own || (other == own && e < expert);
	}
	return ahead < l->op.top;
}

static void reference_row(const struct layer *l, size_t row, double *sum)
{
	size_t ins = l->x.width, width = l->op.up->outs;
	double *x = test_memory(2 * (ins + width), sizeof *x), *hidden = x + ins,
	       *slack = test_memory(ins + width, sizeof *slack), *result = hidden + width;
	double total = 0;

	for (size_t i = 0; i < ins; i++) {
		x[i] = row_of(l->x, row)[i];
		sum[i] = 0;
	}
	for (size_t e = 0; e < l->op.count; e++) {
		if (!is_chosen(l, row, e))
			continue;
		reference_product(&l->op.up[e], x, hidden, slack);
		for (size_t i = 0; i < width; i++)
			hidden[i] *= fmax(hidden[i], 0);
		reference_product(&l->op.down[e], hidden, result, slack);
		for (size_t i = 0; i < ins; i++)
			sum[i] += score(l, row, e) * result[i];
		total += score(l, row, e);
	}
	for (size_t i = 0; i < ins; i++)
		sum[i] = sum[i] * l->op.scale / (l->op.normalise ? total : 1) + (l->op.add ? row_of(l->y, row)[i] : 0);
}

static void check_shape(struct rig *rig, enum bolt_type type, struct bolt_limits limits, bool plain_sum,
                        enum bolt_role role)
{
	struct layer l = make_layer(rig, type, limits);
	double *want = test_memory(l.x.width, sizeof *want);
	const double limit = type == BOLT_F32 ? 1e-5 : rig->rounds_inputs ? 0.02 : on_card(rig) ? 0.02 / 16 : 1e-5;

	l.role = role;
	/* Coarse values make exact ties, and no near ones. */
	for (size_t e = 0; e < limits.experts; e++) {
		l.bias.host[e] = 48 + (float)random_below(2) / 16;
		for (size_t row = 0; row < l.rows; row++)
			row_of(l.logits, row)[e] = roundf(row_of(l.logits, row)[e]);
	}
	rig_upload(rig, l.bias);
	rig_upload(rig, l.logits);
	l.op.normalise = !plain_sum;
	l.op.add = plain_sum;
	run_rows(rig, &l, 0, l.rows);
	struct mirror y = rig_download(rig, l.y);
	for (size_t row = 0; row < l.rows; row += limits.expert_width > 1024 ? 8 : 1) {
		double error = 0, size = 0;
		reference_row(&l, row, want);
		for (size_t i = 0; i < y.width; i++) {
			error = hypot(error, row_of(y, row)[i] - want[i]);
			size = hypot(size, want[i]);
		}
		assert_near(error / size, 0, limit, "relative error of row %zu, with %u experts", row, limits.experts);
	}

	l.op.y = rig_from(l.y, l.rows - 1);
	rig_upload(rig, l.y);
	run_rows(rig, &l, l.rows - 1, 1);
	assert_memory_equal(row_of(rig_download(rig, l.y), l.rows - 1), row_of(y, l.rows - 1), y.width * sizeof(float));
}

void check_experts(struct rig *rig)
{
	check_shape(rig, BOLT_IQ2_XXS,
	            (struct bolt_limits){ .rows = 21, .experts = 48, .top = 9, .expert_width = 512, .expert_ins = 256 },
	            false, BOLT_REPLY);
	check_shape(rig, BOLT_Q8_0,
	            (struct bolt_limits){ .rows = 140, .experts = 3, .top = 3, .expert_width = 96, .expert_ins = 288 },
	            true, BOLT_PROMPT);
	check_shape(rig, BOLT_F32,
	            (struct bolt_limits){ .rows = 2, .experts = 37, .top = 22, .expert_width = 40, .expert_ins = 24 },
	            false, BOLT_REPLY);
	check_shape(rig, BOLT_NVFP4,
	            (struct bolt_limits){ .rows = 9, .experts = 70, .top = 40, .expert_width = 320, .expert_ins = 64 },
	            false, BOLT_REPLY);
	for (size_t i = 0; i < 2; i++)
		check_shape(rig, i ? BOLT_EXL3 + 4 : BOLT_Q4_K,
		            (struct bolt_limits){ .rows = 3,
		                                  .experts = 5,
		                                  .top = 2,
		                                  .expert_width = 256,
		                                  .expert_ins = 256,
		                                  .host_experts = on_card(rig) },
		            false, i ? BOLT_PROMPT : BOLT_REPLY);

	/* Most are in system memory; those of F32 need several waves. */
	for (enum bolt_role role = BOLT_PROMPT; role <= BOLT_REPLY && on_card(rig); role++) {
		struct bolt_limits split = { .rows = 35,
			                     .experts = 24,
			                     .top = 5,
			                     .expert_width = 256,
			                     .expert_ins = 256,
			                     .host_experts = true };
		check_shape(rig, BOLT_IQ2_XXS, split, false, role);
		split.rows = 5;
		check_shape(rig, BOLT_F32, split, true, role);
	}
}

void check_decode_experts(struct rig *rig)
{
	static const struct bolt_limits cases[] = {
		{ .rows = 2, .experts = 37, .top = 9, .expert_width = 256, .expert_ins = 256 },
		{ .rows = 3, .experts = 5, .top = 2, .expert_width = 768, .expert_ins = 512 },
		{ .rows = 8, .experts = 130, .top = 3, .expert_width = 256, .expert_ins = 256 },
		/* An expert with more than 8 rows has two work items for each panel. */
		{ .rows = 9, .experts = 2, .top = 2, .expert_width = 256, .expert_ins = 1024 },
		{ .rows = 16, .experts = 12, .top = 9, .expert_width = 512, .expert_ins = 256 },
	};

	for (size_t i = 0; i < LEN(cases); i++)
		check_shape(rig, BOLT_IQ2_XXS, cases[i], i % 2, i % 2 ? BOLT_DRAFT : BOLT_REPLY);
}

void check_wide_experts(struct rig *rig)
{
	check_shape(
	        rig, BOLT_IQ2_XXS,
	        (struct bolt_limits){ .rows = 33, .experts = 496, .top = 9, .expert_width = 2560, .expert_ins = 1024 },
	        false, BOLT_REPLY);
}

enum { TIMED_ROWS = 1024 };

static void run(struct rig *rig, void *context, size_t round)
{
	struct layer *l = context;

	run_rows(rig, l, round * l->rows % TIMED_ROWS, l->rows);
}

void time_experts(struct rig *rig)
{
	enum { EXPERTS = 368, TOP = 9, WIDTH = 2304, LATENT = 1024 };
	static const uint32_t row_counts[] = { 1, 8, 16, 128, TIMED_ROWS };
	const double weights = 2.0 * WIDTH * LATENT;
	struct layer l = make_layer(rig, BOLT_IQ2_XXS,
	                            (struct bolt_limits){ .rows = TIMED_ROWS,
	                                                  .experts = EXPERTS,
	                                                  .top = TOP,
	                                                  .expert_width = WIDTH,
	                                                  .expert_ins = LATENT });

	for (size_t i = 0; i < LEN(row_counts); i++) {
		l.rows = row_counts[i];
		l.role = timed_role(l.rows);
		double used = EXPERTS * (1 - pow(1 - (double)TOP / EXPERTS, l.rows));
		rig_time(rig, "routing and experts", l.rows, weights * TOP * l.rows, used * weights * 66 / 256, run,
		         &l);
	}
}
