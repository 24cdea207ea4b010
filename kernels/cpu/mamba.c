/*
 * Mamba-2's convolution, then its scan.  A span's kept draft rows go through both again, ahead of its new rows, from
 * the raw values that their own pass saved.  The scan is the plain recurrence, so chunking cannot change a result.
 */
#include <math.h>

#include "kernels/cpu/cpu.h"

enum { CHANNELS = 512 }; /* for one task of the convolution */

struct layer {
	struct cpu *cpu;
	const struct bolt_mamba *op;
	size_t inner, channels, raw_width;
	size_t stride; /* of a convolved row: the channels, then each head's step, then its decay */
	size_t parts;  /* convolution tasks for each span */
};

/* One span's memory. */
struct view {
	const struct bolt_span *span;
	float *state, *history, *drafts, *convolved;
	size_t rows; /* kept and new */
};

static struct view view_of(const struct layer *l, size_t index)
{
	const struct bolt_span *span = &l->cpu->batch->spans[index];
	char *base = (char *)l->cpu->batch->pool + span->state;
	float *state = (float *)(base + l->op->state);

	return (struct view){
		.span = span,
		.state = state,
		.history = state + l->inner * l->op->shape.state_width,
		.drafts = (float *)(base + l->op->drafts),
		.convolved = l->cpu->convolved + l->cpu->convolved_at[index] * l->stride,
		.rows = span->kept + span->rows,
	};
}

/* The raw rows in order of time: the history, the kept drafts, the new ones. */
static const float *raw_row(const struct layer *l, const struct view *v, size_t time)
{
	size_t past = l->op->shape.taps - 1;

	if (time < past)
		return v->history + time * l->channels;
	if (time < past + v->span->kept)
		return v->drafts + (time - past) * l->raw_width;
	return cpu_row(l->op->raw, v->span->first + time - past - v->span->kept);
}

static void save_drafts(const struct layer *l, const struct view *v, size_t from, size_t n)
{
	for (size_t row = 0; v->span->role == BOLT_DRAFT && row < v->span->rows; row++)
		memcpy(v->drafts + row * l->raw_width + from, cpu_row(l->op->raw, v->span->first + row) + from,
		       n * sizeof(float));
}

static void convolve_channels(const struct layer *l, const struct view *v, size_t from)
{
	const struct bolt_mamba *op = l->op;
	size_t n = MIN(l->channels - from, (size_t)CHANNELS), taps = op->shape.taps;
	size_t committed = v->span->role == BOLT_DRAFT ? v->span->kept : v->rows;
	const float *window[BOLT_MAX_TAPS];

	for (size_t row = 0; row < v->rows; row++) {
		for (size_t t = 0; t < taps; t++)
			window[t] = raw_row(l, v, row + t) + from;
		l->cpu->kernels.convolve(v->convolved + row * l->stride + from, window, cpu_floats(op->taps) + from,
		                         l->channels, taps, cpu_floats(op->conv_bias) + from, n);
	}
	for (size_t t = 0; committed && t + 1 < taps; t++)
		memcpy(v->history + t * l->channels + from, raw_row(l, v, committed + t) + from, n * sizeof(float));
	save_drafts(l, v, from, n);
}

static void take_steps(const struct layer *l, const struct view *v)
{
	const struct bolt_mamba *op = l->op;
	size_t heads = op->shape.heads;

	for (size_t row = 0; row < v->rows; row++) {
		const float *dt = raw_row(l, v, row + op->shape.taps - 1) + l->channels;
		float *step = v->convolved + row * l->stride + l->channels;
		for (size_t h = 0; h < heads; h++) {
			float t = dt[h] + cpu_floats(op->dt_bias)[h];
			step[h] = t > 20 ? t : log1pf(expf(t));
			/* A subnormal decay would slow every step of the scan, and adds nothing that a float can hold.
			 */
			float exponent = step[h] * cpu_floats(op->a)[h];
			step[heads + h] = exponent < -80 ? 0 : expf(exponent);
		}
	}
	save_drafts(l, v, l->channels, heads);
}

static void convolve_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;
	const struct view v = view_of(l, index / l->parts);
	size_t part = index % l->parts;

	(void)thread;
	if (part == 0)
		take_steps(l, &v);
	else
		convolve_channels(l, &v, (part - 1) * CHANNELS);
}

static void scan_rows(const struct layer *l, struct scan s, size_t head, const float *convolved)
{
	const struct bolt_mamba_shape *shape = &l->op->shape;

	s.x = convolved + head * s.width;
	s.b = convolved + l->inner + head / (shape->heads / shape->groups) * s.state_width;
	s.c = s.b + shape->groups * s.state_width;
	s.step = convolved + l->channels + head;
	s.decay = s.step + shape->heads;
	l->cpu->kernels.scan(&s);
}

static void scan_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;
	const struct bolt_mamba *op = l->op;
	const struct view v = view_of(l, index / op->shape.heads);
	size_t head = index % op->shape.heads, floats = (size_t)op->shape.head_width * op->shape.state_width;
	struct scan s = {
		.state = v.state + head * floats,
		.width = op->shape.head_width,
		.state_width = op->shape.state_width,
		.rows = v.span->kept,
		.stride = l->stride,
		.d = cpu_floats(op->d)[head],
		.y_stride = op->y.stride,
	};

	scan_rows(l, s, head, v.convolved);
	if (v.span->role == BOLT_DRAFT)
		s.state = memcpy(l->cpu->threads[thread].state, s.state, floats * sizeof(float));
	s.rows = v.span->rows;
	s.y = cpu_row(op->y, v.span->first) + head * s.width;
	scan_rows(l, s, head, v.convolved + v.span->kept * l->stride);
	for (size_t row = 0; row < s.rows; row++)
		l->cpu->kernels.gate(s.y + row * s.y_stride, s.y + row * s.y_stride,
		                     cpu_row(op->gate, v.span->first + row) + head * s.width, s.width);
}

void bolt_cpu_mamba(struct bolt_device *device, const struct bolt_mamba *op)
{
	struct cpu *cpu = cpu_of(device);
	const struct bolt_batch *batch = cpu->batch;
	size_t channels = bolt_mamba_channels(&op->shape), heads = op->shape.heads, rows = 0;
	struct layer l = {
		.cpu = cpu,
		.op = op,
		.inner = bolt_mamba_inner(&op->shape),
		.channels = channels,
		.raw_width = channels + heads,
		.stride = channels + 2 * heads,
		.parts = 1 + howmany(channels, CHANNELS),
	};

	for (size_t s = 0; s < batch->span_count; s++) {
		cpu->convolved_at[s] = rows;
		rows += batch->spans[s].kept + batch->spans[s].rows;
	}
	bolt_threads_for(cpu->team, batch->span_count * l.parts, convolve_task, &l);
	bolt_threads_for(cpu->team, batch->span_count * heads, scan_task, &l);
}
