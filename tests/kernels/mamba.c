#include "tests/kernels/rig.h"

struct layer {
	struct bolt_mamba op;
	struct mirror raw, gate, y, taps, conv_bias, dt_bias, a, d;
	struct bolt_buffer *pool;
	size_t sequence_bytes;
	uint32_t rows;
};

static struct layer make_layer(struct rig *rig, struct bolt_mamba_shape shape, uint32_t rows, size_t sequences)
{
	size_t channels = bolt_mamba_channels(&shape), state_bytes = bolt_mamba_state_bytes(&shape);
	struct layer l = { .rows = rows,
		           .sequence_bytes = state_bytes + BOLT_MAX_DRAFT_ROWS * bolt_mamba_row_bytes(&shape) };
	struct bolt_error e;

	rig_open(rig, (struct bolt_limits){ .rows = rows, .draft_rows = BOLT_MAX_DRAFT_ROWS, .mamba = shape });
	l.raw = rig_rows(rig, rows, channels + shape.heads, -3, 3);
	l.gate = rig_rows(rig, rows, bolt_mamba_inner(&shape), -4, 4);
	l.y = rig_rows(rig, rows, bolt_mamba_inner(&shape), 0, 0);
	l.taps = rig_rows(rig, 1, shape.taps * channels, -0.8, 0.8);
	l.conv_bias = rig_rows(rig, 1, channels, -0.2, 0.2);
	l.dt_bias = rig_rows(rig, 1, shape.heads, -11.7, 8.5);
	l.a = rig_rows(rig, 1, shape.heads, -6.8, 8.8);
	l.d = rig_rows(rig, 1, shape.heads, -3.8, 7.8);
	for (size_t h = 0; h < shape.heads; h++)
		l.a.host[h] = -expf(l.a.host[h]);
	l.dt_bias.host[0] = 19; /* on both sides of where softplus becomes its argument */
	rig_upload(rig, l.a);
	rig_upload(rig, l.dt_bias);
	assert_ok(l.pool = rig->ops->alloc(rig->device, sequences * l.sequence_bytes, &e), e);
	rig->ops->zero(rig->device, l.pool, 0, sequences * l.sequence_bytes);
	l.op = (struct bolt_mamba){ shape,
		                    l.raw.device,
		                    l.gate.device,
		                    l.y.device,
		                    l.taps.device.buffer,
		                    l.conv_bias.device.buffer,
		                    l.dt_bias.device.buffer,
		                    l.a.device.buffer,
		                    l.d.device.buffer,
		                    .drafts = state_bytes };
	return l;
}

static void run_span(struct rig *rig, struct layer *l, struct bolt_span span)
{
	l->op.raw = rig_from(l->raw, span.position);
	l->op.gate = rig_from(l->gate, span.position);
	l->op.y = rig_from(l->y, span.position);
	rig_begin(rig, span, l->pool, 0);
	rig->ops->mamba(rig->device, &l->op);
	rig_end(rig);
}

static void convolve(const struct layer *l, size_t row, double *out)
{
	size_t channels = bolt_mamba_channels(&l->op.shape), taps = l->op.shape.taps;

	for (size_t c = 0; c < channels; c++) {
		double sum = l->conv_bias.host[c];
		for (size_t age = 0; age < taps && age <= row; age++)
			sum += (double)l->taps.host[(taps - 1 - age) * channels + c] * row_of(l->raw, row - age)[c];
		out[c] = sum / (1 + exp(-sum));
	}
}

static void compare(const struct layer *l, struct mirror y)
{
	const struct bolt_mamba_shape *s = &l->op.shape;
	size_t inner = bolt_mamba_inner(s), channels = bolt_mamba_channels(s), width = s->state_width;
	double *state = test_memory(inner * width, sizeof *state), *v = test_memory(channels, sizeof *v);

	for (size_t row = 0; row < l->rows; row++) {
		convolve(l, row, v);
		for (size_t i = 0; i < inner; i++) {
			size_t h = i / s->head_width;
			const double *b = v + inner + h / (s->heads / s->groups) * width, *c = b + s->groups * width;
			double step = log1p(exp((double)row_of(l->raw, row)[channels + h] + l->dt_bias.host[h]));
			double decay = exp(step * l->a.host[h]), want = l->d.host[h] * v[i],
			       size = fabs(want) + step + 1;
			for (size_t n = 0; n < width; n++) {
				state[i * width + n] = decay * state[i * width + n] + step * v[i] * b[n];
				want += state[i * width + n] * c[n];
				size += fabs(state[i * width + n] * c[n]);
			}
			double gate = row_of(l->gate, row)[i] / (1 + exp(-(double)row_of(l->gate, row)[i]));
			assert_near(row_of(y, row)[i], want * gate, 2e-5 * size * fabs(gate),
			            "heads of width %u, row %zu, channel %zu", s->head_width, row, i);
		}
	}
}

static void check_shape(struct rig *rig, struct bolt_mamba_shape shape, uint32_t length)
{
	struct layer l = make_layer(rig, shape, length, 2);

	run_span(rig, &l, (struct bolt_span){ .rows = length });
	struct mirror whole = rig_download(rig, l.y);
	compare(&l, whole);

	/* A second sequence takes the same rows in pieces, some as drafts of which only a part is kept. */
	rig_upload(rig, l.y);
	for (uint32_t at = 0, kept = 0; at < length;) {
		uint32_t rows = random_below(MIN(length - at, BOLT_MAX_DRAFT_ROWS) + 1);
		enum bolt_role role = (enum bolt_role)random_below(3);
		run_span(rig, &l, (struct bolt_span){ 0, rows, at, kept, role, l.sequence_bytes });
		kept = role == BOLT_DRAFT ? random_below(rows + 1) : 0;
		at += role == BOLT_DRAFT ? kept : rows;
	}
	assert_memory_equal(rig_download(rig, l.y).host, whole.host, length * whole.device.stride * sizeof(float));
}

void check_mamba(struct rig *rig)
{
	check_shape(rig, (struct bolt_mamba_shape){ 16, 64, 128, 2, 4 }, 150);
	check_shape(rig, (struct bolt_mamba_shape){ 6, 80, 13, 3, 4 }, 150);
	check_shape(rig, (struct bolt_mamba_shape){ 5, 16, 16, 1, 1 }, 150);
}

void check_decode_mamba(struct rig *rig)
{
	check_shape(rig, (struct bolt_mamba_shape){ 8, 64, 128, 2, 4 }, 90);
	check_shape(rig, (struct bolt_mamba_shape){ 6, 80, 13, 3, 4 }, 90);
	check_shape(rig, (struct bolt_mamba_shape){ 5, 16, 16, 1, 1 }, 90);
}

static const struct bolt_mamba_shape bolt_shape = { 128, 64, 128, 8, 4 };

void check_wide_mamba(struct rig *rig)
{
	check_shape(rig, bolt_shape, 50);
}

enum { TIMED_SEQUENCES = 40 };

/* A draft also folds in the last one. */
static void run(struct rig *rig, void *context, size_t round)
{
	struct layer l = *(const struct layer *)context;
	const enum bolt_role role = timed_role(l.rows);

	l.op.state += round % TIMED_SEQUENCES * l.sequence_bytes;
	l.op.drafts += l.op.state;
	run_span(rig, &l, (struct bolt_span){ .rows = l.rows, .kept = role == BOLT_DRAFT ? l.rows : 0, .role = role });
}

void time_mamba(struct rig *rig)
{
	static const uint32_t row_counts[] = { 1, 8, 512 };
	const struct bolt_mamba_shape shape = bolt_shape;
	const double floats = (double)bolt_mamba_inner(&shape) * shape.state_width;
	struct layer l = make_layer(rig, shape, 512, TIMED_SEQUENCES);

	for (size_t i = 0; i < LEN(row_counts); i++) {
		l.rows = row_counts[i];
		rig_time(rig, "convolution and scan", l.rows, 3 * floats * l.rows, 8 * floats, run, &l);
	}
}
