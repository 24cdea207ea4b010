#include <stdio.h>

#include "tests/kernels/rig.h"

static const enum bolt_type types[] = { BOLT_NVFP4, BOLT_Q8_0, BOLT_IQ2_XXS, BOLT_BF16, BOLT_F16, BOLT_F32 };

static void multiply(struct rig *rig, const struct bolt_input *in, const struct bolt_output *out, uint32_t rows)
{
	rig_begin(rig, (struct bolt_span){ .rows = rows, .role = timed_role(rows) }, NULL, 0);
	rig->ops->product(rig->device, in, out, 1);
	rig_end(rig);
}

/* Whole numbers with 127 in every run of 16 lose nothing to rounding, so any error at all is the kernel's. */
static void make_exact(struct mirror x)
{
	for (size_t row = 0; row < x.rows; row++) {
		for (size_t i = 0; i < x.width; i++)
			row_of(x, row)[i] = row == 1 ? 127 : row == 2 ? -127 : (float)random_below(255) - 127;
		for (size_t i = 0; i + 16 <= x.width; i += 16)
			row_of(x, row)[i + random_below(16)] = row == 2 ? -127 : 127;
		for (size_t i = 0; i < x.width; i++)
			row_of(x, row)[i] = ldexpf(row_of(x, row)[i], (int)(i / 32 % 3) - 8);
	}
}

/* Every scale byte, and rows of the largest codes, which would overflow a sum kept in too few bits. */
static void make_extreme(const struct bolt_matrix *m)
{
	const struct bolt_type_info info = bolt_type_info(m->type);
	uint8_t *block = (uint8_t *)m->data;

	for (size_t b = 0; info.weights > 1 && b < (size_t)m->outs * m->ins / info.weights; b++, block += info.bytes) {
		size_t out = b * info.weights / m->ins, head = m->type == BOLT_NVFP4 ? 4 : 2;
		if (m->type == BOLT_NVFP4)
			block[b % 4] = (uint8_t)b;
		if (out < 3)
			memset(block + head, (const uint8_t[]){ 0x77, 0x80, 0xff }[out], info.bytes - head);
	}
}

static void check_shape(struct rig *rig, enum bolt_type type, uint32_t outs, uint32_t ins, uint32_t rows)
{
	struct bolt_matrix *m = random_matrices(type, outs, ins, 1);
	struct mirror x = rig_rows(rig, rows, ins, 0, 0), y = rig_rows(rig, rows, outs, 0, 0);
	double *input = test_memory(ins, sizeof *input), *want = test_memory(2 * (size_t)outs, sizeof *want),
	       *slack = want + outs;
	const bool community = bolt_community(type).weights;
	/* Tensor cores truncate each of a chunk's 256 terms, and take a community type's weights as halves. */
	const double error = !on_card(rig) ? 1e-6 : community ? 0x1p-11 : 0x1p-16;

	make_exact(x);
	if (!community)
		make_extreme(m);
	struct bolt_matrix copy = *m;
	copy.repack = true;
	rig_place(rig, m, 1);
	rig_upload(rig, x);
	multiply(rig, &(struct bolt_input){ x.device }, &(struct bolt_output){ m, .y = y.device }, rows);
	y = rig_download(rig, y);
	for (size_t row = 0; row < rows; row++) {
		for (size_t i = 0; i < ins; i++)
			input[i] = row_of(x, row)[i];
		reference_product(m, input, want, slack);
		for (size_t out = 0; out < outs; out++) /* 254 slack bounds the sum of the terms' sizes */
			assert_near(row_of(y, row)[out], want[out], 254 * error * slack[out],
			            "%s %u x %u, row %zu of %u, output %zu", bolt_type_info(type).name, outs, ins, row,
			            rows, out);
	}

	/* The last row alone gives the same bits. */
	multiply(rig, &(struct bolt_input){ rig_from(x, rows - 1) }, &(struct bolt_output){ m, .y = y.device }, 1);
	assert_memory_equal(rig_download(rig, y).host, row_of(y, rows - 1), outs * sizeof(float));

	/* So does a repacked copy. */
	if (on_card(rig) || !rig_place(rig, &copy, 1)->repack)
		return;
	for (uint32_t count = rows; count; count = count > 1) {
		const struct mirror again = rig_rows(rig, count, outs, 0, 0);
		multiply(rig, &(struct bolt_input){ x.device }, &(struct bolt_output){ &copy, .y = again.device },
		         count);
		const struct mirror got = rig_download(rig, again);
		for (size_t row = 0; row < count; row++)
			assert_memory_equal(row_of(got, row), row_of(y, row), outs * sizeof(float));
	}
}

/* The gate and the gain may be NULL. */
static void reference_input(double *to, const float *x, const float *gate, const float *gain, size_t groups,
                            size_t width)
{
	for (size_t g = 0; g < groups * width; g += width) {
		double squares = 0;
		for (size_t i = g; i < g + width; i++) {
			to[i] = gate ? (double)x[i] * gate[i] / (1 + exp(-(double)gate[i])) : x[i];
			squares += to[i] * to[i];
		}
		for (size_t i = g; gain && i < g + width; i++)
			to[i] *= gain[i] / sqrt(squares / (double)width + 1e-5);
	}
}

/* Of the slack.  Roundings are independent, so a third of their worst sum is already far out. */
static double allowed_share(const struct rig *rig, enum bolt_type type)
{
	if (on_card(rig) && type != BOLT_F32 && type != BOLT_BF16)
		return 0.3 / 16; /* 11 bits */
	return rig->rounds_inputs && bolt_type_info(type).weights > 1 && !bolt_is_exl3(type) ? 0.3 : 1e-3;
}

/* Gate, norm by groups, picked rows, bias, activation and residual, all at once. */
static void check_fused(struct rig *rig, enum bolt_type type, uint32_t groups, uint32_t width, uint32_t count)
{
	const uint32_t outs = bolt_is_exl3(type) ? BOLT_EXL3_RUN : 72, ins = groups * width, rows = count + 3;
	const struct bolt_matrix *m = rig_place(rig, random_matrices(type, outs, ins, 1), 1);
	struct mirror x = rig_rows(rig, rows, ins, -1e5, 1e5), gate = rig_rows(rig, rows, ins, -100, 100),
	              gain = rig_rows(rig, 1, ins, 0.5, 2);
	struct mirror bias = rig_rows(rig, 1, outs, -1, 1), before = rig_rows(rig, rows, outs, -1, 1);
	uint32_t *picks = test_memory(count, sizeof *picks);
	const struct bolt_batch batch = { rows, 1, count, &(struct bolt_span){ .rows = rows }, .picks = picks };
	double *input = test_memory(ins, sizeof *input), want[BOLT_EXL3_RUN], slack[BOLT_EXL3_RUN];

	for (size_t p = 0; p < count; p++)
		picks[p] = random_below(rows);
	rig->ops->begin(rig->device, &batch);
	rig->ops->product(rig->device,
	                  &(struct bolt_input){ x.device, gate.device, gain.device.buffer, groups, 1e-5f, true },
	                  &(struct bolt_output){ m, bias.device.buffer, BOLT_RELU2, true, before.device }, 1);
	rig_end(rig);
	struct mirror y = rig_download(rig, before);
	for (size_t p = 0; p < count; p++) {
		reference_input(input, row_of(x, picks[p]), row_of(gate, picks[p]), gain.host, groups, width);
		reference_product(m, input, want, slack);
		for (size_t out = 0; out < outs; out++) {
			double v = fmax(want[out] + bias.host[out], 0), error = slack[out] * allowed_share(rig, type);
			assert_near(row_of(y, p)[out], row_of(before, p)[out] + v * v, error * (2 * v + error) + 1e-6,
			            "fused %s, output %zu", bolt_type_info(type).name, out);
		}
	}
	assert_memory_equal(row_of(y, count), row_of(before, count), outs * sizeof(float));
}

/* Some matrices that share an input, as in a layer of Bolt. */
struct together {
	const char *name;
	uint32_t ins, groups; /* no norm without groups */
	struct {
		enum bolt_type type;
		uint32_t outs;
	} matrices[BOLT_MAX_PRODUCTS];
};

static const struct together bolt_products[] = {
	{ "Mamba in", 4096, 1, { { BOLT_NVFP4, 18560 } } },
	{ "Mamba out", 8192, 8, { { BOLT_NVFP4, 4096 } } },
	{ "query, key, value", 4096, 1, { { BOLT_Q8_0, 4096 }, { BOLT_Q8_0, 256 }, { BOLT_Q8_0, 256 } } },
	{ "router, latent, shared", 4096, 1, { { BOLT_F32, 496 }, { BOLT_Q8_0, 1024 }, { BOLT_IQ2_XXS, 5376 } } },
	{ "latent out", 1024, 0, { { BOLT_Q8_0, 4096 } } },
	{ "shared down", 5376, 0, { { BOLT_IQ2_XXS, 4096 } } },
	{ "head", 4096, 1, { { BOLT_Q8_0, 131072 } } },
};

struct layer {
	struct mirror x, gain, y[BOLT_MAX_PRODUCTS];
	struct bolt_input input;
	struct bolt_output outputs[BOLT_MAX_PRODUCTS];
	size_t count, copies;
	uint32_t rows;
};

static struct layer make_layer(struct rig *rig, const struct together *t, uint32_t rows, size_t copies)
{
	struct layer l = { .copies = copies, .rows = rows };

	rig_open(rig, (struct bolt_limits){ .rows = rows, .ins = t->ins });
	l.x = rig_rows(rig, rows, t->ins, -3, 3);
	l.gain = rig_rows(rig, 1, t->ins, 0.5, 2);
	l.input = (struct bolt_input){ l.x.device, .gain = t->groups ? l.gain.device.buffer : NULL, t->groups, 1e-5f };
	for (; l.count < BOLT_MAX_PRODUCTS && t->matrices[l.count].outs; l.count++) {
		const uint32_t outs = t->matrices[l.count].outs;
		l.y[l.count] = rig_rows(rig, rows, outs, 0, 0);
		l.outputs[l.count].y = l.y[l.count].device;
		struct bolt_matrix *m = random_matrices(t->matrices[l.count].type, outs, t->ins, copies);
		for (size_t i = 0; i < copies; i++)
			m[i].repack = true;
		l.outputs[l.count].matrix = rig_place(rig, m, copies);
	}
	return l;
}

static void run_layer(struct rig *rig, void *layer, size_t round)
{
	struct layer l = *(const struct layer *)layer;

	for (size_t i = 0; i < l.count; i++)
		l.outputs[i].matrix += round % l.copies;
	rig_begin(rig, (struct bolt_span){ .rows = l.rows, .role = timed_role(l.rows) }, NULL, 0);
	rig->ops->product(rig->device, &l.input, l.outputs, l.count);
	rig_end(rig);
}

/* The last row is checked in full.  Any number of rows before it leaves its bits as they are. */
static void check_together(struct rig *rig, const struct together *t, const uint32_t *row_counts)
{
	const uint32_t most = row_counts[0], groups = MAX(t->groups, 1u);
	struct layer l = make_layer(rig, t, most, 1);
	double *input = test_memory(t->ins, sizeof *input);
	const float *first[BOLT_MAX_PRODUCTS] = { NULL };

	run_layer(rig, &l, 0);
	reference_input(input, row_of(l.x, most - 1), NULL, t->groups ? l.gain.host : NULL, groups, t->ins / groups);
	for (size_t i = 0; i < l.count; i++) {
		const struct bolt_matrix *m = l.outputs[i].matrix;
		double *want = test_memory(2 * (size_t)m->outs, sizeof *want), *slack = want + m->outs;
		first[i] = row_of(rig_download(rig, l.y[i]), most - 1);
		reference_product(m, input, want, slack);
		for (size_t out = 0; out < m->outs; out++)
			assert_near(first[i][out], want[out], slack[out] * allowed_share(rig, m->type),
			            "%s, matrix %zu, output %zu", t->name, i, out);
	}
	while ((l.rows = *++row_counts)) {
		l.input.x = rig_from(l.x, most - l.rows);
		for (size_t i = 0; i < l.count; i++)
			rig_upload(rig, l.y[i]);
		run_layer(rig, &l, 0);
		for (size_t i = 0; i < l.count; i++)
			assert_memory_equal(row_of(rig_download(rig, l.y[i]), l.rows - 1), first[i],
			                    l.y[i].width * sizeof(float));
	}
}

static struct mirror multiply_into_new_rows(struct rig *rig, const struct bolt_matrix *m, struct mirror x,
                                            uint32_t row_count)
{
	const struct mirror y = rig_rows(rig, row_count, m->outs, 0, 0);

	multiply(rig, &(struct bolt_input){ x.device }, &(struct bolt_output){ m, .y = y.device }, row_count);
	return rig_download(rig, y);
}

/*
 * A GPU stores an F32 matrix in 16 bits if its values are exact in BF16.  A copy whose last value is `last_value`,
 * which is not, stays F32, and all its other outputs must have the same bits.  The two are placed in one call.
 */
static void check_bf16_storage(struct rig *rig, uint32_t outs, uint32_t ins, uint32_t row_count, float last_value)
{
	const size_t value_count = (size_t)outs * ins;
	struct bolt_matrix *matrices = random_matrices(BOLT_F32, outs, ins, 2);
	uint8_t *exact = (uint8_t *)matrices[0].data, *inexact = (uint8_t *)matrices[1].data;
	const size_t planned_bytes = rig->ops->matrix_bytes(matrices);

	for (size_t i = 0; i < value_count; i++)
		memset(exact + i * sizeof(float), 0, 2);
	memcpy(exact, (const float[]){ -0.0f, 0x1p-130f, 0x1.fep100f }, 3 * sizeof(float));
	memcpy(inexact, exact, value_count * sizeof(float));
	memcpy(inexact + (value_count - 1) * sizeof(float), &last_value, sizeof(float));
	assert_int_equal(rig->ops->matrix_bytes(&matrices[0]), planned_bytes);
	rig_place(rig, matrices, 2);
	assert_int_equal(rig->ops->matrix_bytes(&matrices[0]), planned_bytes / 2);
	assert_int_equal(rig->ops->matrix_bytes(&matrices[1]), planned_bytes);

	const struct mirror x = rig_rows(rig, row_count, ins, -3, 3);
	const struct mirror actual = multiply_into_new_rows(rig, &matrices[0], x, row_count),
	                    expected = multiply_into_new_rows(rig, &matrices[1], x, row_count);
	for (size_t row = 0; row < row_count; row++)
		assert_memory_equal(row_of(actual, row), row_of(expected, row), (outs - 1) * sizeof(float));
}

static void check_bf16_storage_shapes(struct rig *rig)
{
	rig_open(rig, (struct bolt_limits){ .rows = 19, .ins = 1200 });
	check_bf16_storage(rig, 33, 41, 1, 1 + 0x1p-23f);
	check_bf16_storage(rig, 50, 1200, 8, 1 + 0x1p-8f);
	check_bf16_storage(rig, 17, 256, 19, INFINITY);
	/* With 99 KB of shared memory, an input this wide takes the panel kernel. */
	rig_open(rig, (struct bolt_limits){ .rows = 16, .ins = 204800 });
	check_bf16_storage(rig, 2, 204800, 16, 0.1f);
}

void check_products(struct rig *rig)
{
	static const uint32_t shapes[][3] = {
		/* outputs, blocks or runs of 32 inputs, rows */
		{ 1, 1, 1 }, { 31, 1, 3 }, { 32, 1, 4 }, { 33, 3, 5 }, { 240, 21, 2 }, { 64, 2, 128 }, { 40, 1, 131 },
	};
	static const struct together mixed[] = {
		{ "three forms", 2304, 1, { { BOLT_F32, 24 }, { BOLT_BF16, 270 }, { BOLT_IQ2_XXS, 300 } } },
		{ "groups", 3072, 3, { { BOLT_F16, 20 }, { BOLT_NVFP4, 520 }, { BOLT_Q8_0, 50 } } },
		{ "many tiles", 256, 0, { { BOLT_NVFP4, 3000 } } },
		{ "many inputs", 70144, 1, { { BOLT_Q8_0, 16 } } },
	};

	rig_open(rig, (struct bolt_limits){ .rows = 133, .ins = 21 * 256, .threads = 3 });
	for (const enum bolt_type *type = types; type < types + LEN(types); type++) {
		for (size_t i = 0; i < LEN(shapes); i++)
			check_shape(rig, *type, shapes[i][0], shapes[i][1] * MAX(bolt_type_info(*type).weights, 32u),
			            shapes[i][2]);
		check_fused(rig, *type, 2, 512, 2);
		check_fused(rig, *type, 1, 256, 130);
	}
	check_shape(rig, BOLT_BF16, 50, 41, 3);
	check_fused(rig, BOLT_F32, 3, 21, 2);
	check_fused(rig, BOLT_Q8_0, 2, 768, 9);
	for (size_t i = 0; i < LEN(mixed); i++)
		check_together(rig, &mixed[i], (const uint32_t[]){ 129, 19, 7, 1, 0 });
	check_together(rig, &(struct together){ "many loads", 128, 0, { { BOLT_F32, 12000 } } },
	               (const uint32_t[]){ 1, 0 });
	if (on_card(rig))
		check_bf16_storage_shapes(rig);
}

/* Every native type, with partial tiles and chunks; then several bands, tile groups, and both together. */
void check_decode_matmuls(struct rig *rig)
{
	static const uint32_t row_counts[] = { BOLT_NODES, 16, 9, 8, 3, 2, 1, 0 };
	static const struct together cases[] = {
		{ "IQ2_XXS", 768, 1, { { BOLT_IQ2_XXS, 83 } } },
		{ "NVFP4, Q8_0", 320, 1, { { BOLT_NVFP4, 33 }, { BOLT_Q8_0, 50 } } },
		{ "floats", 329, 0, { { BOLT_F16, 17 }, { BOLT_BF16, 50 }, { BOLT_F32, 1 } } },
		{ "bands", 2304, 1, { { BOLT_F32, 24 }, { BOLT_BF16, 37 }, { BOLT_IQ2_XXS, 100 } } },
		{ "norm groups", 3072, 3, { { BOLT_F16, 20 }, { BOLT_NVFP4, 70 }, { BOLT_Q8_0, 50 } } },
	}, tile_groups = { "tile groups", 256, 0, { { BOLT_NVFP4, 6501 } } },
	   banded_groups = { "tile groups with bands", 2304, 1, { { BOLT_IQ2_XXS, 1700 } } };

	for (size_t i = 0; i < LEN(cases); i++)
		check_together(rig, &cases[i], row_counts);
	check_together(rig, &tile_groups, (const uint32_t[]){ 9, 3, 1, 0 });
	check_together(rig, &banded_groups, (const uint32_t[]){ 16, 8, 0 });
	rig_open(rig, (struct bolt_limits){ .rows = BOLT_NODES, .ins = 1200 });
	for (const uint32_t *row_count = row_counts; *row_count; row_count++)
		check_bf16_storage(rig, 19, 1100, *row_count, 0.1f);
}

#define NUMBER(name, number, ...) number,
#define EXL3(codebook, bits) (BOLT_EXL3 + 32 * BOLT_EXL3_##codebook + (int)(2 * (bits)))
static const enum bolt_type community_types[] = { BOLT_COMMUNITY_TYPES(NUMBER) };
static const enum bolt_type exl3_types[] = { EXL3(MUL1, 1), EXL3(MUL1, 1.5), EXL3(MUL1, 2), EXL3(MUL1, 2.5),
	                                     EXL3(MUL1, 3), EXL3(MUL1, 3.5), EXL3(MUL1, 4), EXL3(MCG, 5),
	                                     EXL3(MUL1, 6), EXL3(3INST, 7),  EXL3(MCG, 8) };

void check_types(struct rig *rig)
{
	static const struct together mixed = {
		"every family", 768, 1, { { BOLT_Q4_K, 40 }, { EXL3(MUL1, 2), 384 }, { BOLT_Q8_0, 50 } }
	};

	rig_open(rig, (struct bolt_limits){ .rows = 133, .ins = 768, .threads = 3 });
	for (const enum bolt_type *type = community_types; type < community_types + LEN(community_types); type++) {
		check_shape(rig, *type, 33, 3 * bolt_type_info(*type).weights, 5);
		if (!on_card(rig))
			check_shape(rig, *type, 64, 2 * bolt_type_info(*type).weights, 3);
		check_fused(rig, *type, 1, 256, (uint32_t)(type - community_types) % 6 ? 2 : 34);
	}
	for (size_t i = 0; i < LEN(exl3_types); i++)
		check_fused(rig, exl3_types[i], 1, i % 2 ? 384 : 256, 2);
	check_together(rig, &mixed, (const uint32_t[]){ 129, 19, 1, 0 });
}

void check_wide_products(struct rig *rig)
{
	static const uint32_t all[] = { 129, 9, 1, 0 }, few[] = { 8, 1, 0 };

	for (const struct together *t = bolt_products; t < bolt_products + LEN(bolt_products); t++)
		check_together(rig, t, t->matrices->outs > 8192 ? few : all);
}

/* Copies of the matrices take turns, so that none is in cache. */
static void time_together(struct rig *rig, const struct together *t)
{
	const uint32_t row_counts[] = { 1, 8, 16, 128, on_card(rig) ? 1024 : 512 };
	const size_t counts = t->matrices->outs > 65536 ? 3 : LEN(row_counts);
	size_t weights = 0, bytes = 1;

	for (size_t i = 0; i < BOLT_MAX_PRODUCTS; i++) {
		weights += (size_t)t->matrices[i].outs * t->ins;
		bytes += bolt_type_bytes(t->matrices[i].type, (size_t)t->matrices[i].outs * t->ins);
	}
	struct layer l = make_layer(rig, t, row_counts[counts - 1], howmany(256 << 20, bytes));
	for (size_t i = 0; i < counts; i++) {
		l.rows = row_counts[i];
		rig_time(rig, t->name, l.rows, (double)weights * l.rows, (double)bytes, run_layer, &l);
	}
}

void time_products(struct rig *rig)
{
	for (size_t i = 0; i < LEN(bolt_products); i++)
		time_together(rig, &bolt_products[i]);
	time_together(rig, &(struct together){ "BF16", 4096, 1, { { BOLT_BF16, 4096 } } });
	time_together(rig, &(struct together){ "F16", 4096, 1, { { BOLT_F16, 4096 } } });
}

void time_types(struct rig *rig)
{
	static const enum bolt_type timed[] = { BOLT_Q4_K,    BOLT_Q6_K,  BOLT_Q2_K,     BOLT_IQ4_XS,
		                                BOLT_IQ3_XXS, BOLT_IQ1_S, EXL3(MUL1, 2), EXL3(MUL1, 4) };
	char name[32];

	for (const enum bolt_type *type = timed; type < timed + LEN(timed); type++) {
		snprintf(name, sizeof name, "%s, %.2f bits", bolt_type_info(*type).name,
		         (double)bolt_type_bytes(*type, 256) / 32);
		time_together(rig, &(struct together){ name, 4096, 1, { { *type, 4096 } } });
	}
}
