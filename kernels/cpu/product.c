/*
 * Runs a list of products in two rounds.  The first gates, norms and rounds each input row.  The second multiplies:
 * its tasks are runs of strips, by blocks of rows.
 */
#include <math.h>

#include "kernels/cpu/cpu.h"

/* A task has about this many weights, so that claiming it costs little beside reading it. */
enum { TASK_WEIGHTS = 128 << 10 };

/* Prepared rows are interleaved, so one thread takes enough neighbours to fill whole lines of cache. */
enum { TASK_ROWS = 8 };

enum { PREPARING, MULTIPLYING };

struct round {
	struct cpu *cpu;
	const struct cpu_job *jobs;
	size_t count, tasks[2];
};

static const struct cpu_job *find_job(const struct round *r, size_t stage, size_t task)
{
	size_t low = 0;

	for (size_t high = r->count; high - low > 1;) {
		size_t middle = (low + high) / 2;
		if (r->jobs[middle].first_task[stage] <= task)
			low = middle;
		else
			high = middle;
	}
	return &r->jobs[low];
}

static size_t block_rows(const struct cpu_job *job, size_t first)
{
	return MIN(job->rows - first, (size_t)BLOCK_ROWS);
}

static char *prepared_block(const struct cpu_job *job, size_t first)
{
	return job->prepared + first * job->output.matrix->ins * sizeof(float);
}

/* A run of EXL3's, by the scales from `first` on. */
static void scale_run(float *y, const float *x, const void *scales, size_t first)
{
	float factors[BOLT_EXL3_RUN];

	bolt_type_decode(BOLT_F16, factors, (const char *)scales + 2 * first, LEN(factors));
	for (size_t i = 0; i < LEN(factors); i++)
		y[i] = x[i] * factors[i];
}

static void prepare_row(const struct cpu_kernels *k, const struct cpu_job *job, size_t row, float *changed)
{
	const struct bolt_input *in = job->input;
	size_t source = job->source ? job->source[row] : job->source_first + row;
	size_t ins = job->output.matrix->ins, first = row - row % BLOCK_ROWS;
	const float *x = cpu_row(in->x, source);

	if (in->gate.buffer) {
		k->gate(changed, x, cpu_row(in->gate, source), ins);
		x = changed;
	}
	if (in->gain) {
		for (size_t i = 0, width = ins / in->groups; i < ins; i += width)
			k->norm(changed + i, x + i, cpu_floats(in->gain) + i, width, in->epsilon);
		x = changed;
	}
	if (bolt_is_exl3(job->output.matrix->type)) {
		for (size_t i = 0; i < ins; i += BOLT_EXL3_RUN) {
			scale_run(changed + i, x + i, job->output.matrix->in_scales, i);
			bolt_hadamard(changed + i, BOLT_EXL3_RUN);
		}
		x = changed;
	}
	job->kernels->prepare(job->output.matrix->type, prepared_block(job, first), x, ins, row - first,
	                      block_rows(job, first));
}

static void prepare_task(void *context, size_t index, uint32_t thread)
{
	const struct round *r = context;
	const struct cpu_job *job = find_job(r, PREPARING, index);
	size_t first = (index - job->first_task[PREPARING]) * TASK_ROWS;

	for (size_t row = first; row < MIN(first + TASK_ROWS, job->rows); row++)
		prepare_row(&r->cpu->kernels, job, row, r->cpu->threads[thread].row);
}

/* Where the strip that computes output `out` starts.  The last one steps back, so as to stay inside the matrix. */
static size_t strip_start(const struct bolt_matrix *m, size_t out)
{
	return MIN(out, (size_t)MAX(m->outs, STRIP) - STRIP);
}

static const uint8_t *strip_weights(const struct cpu_job *job, size_t out)
{
	const struct bolt_matrix *m = job->output.matrix;

	return (const uint8_t *)(m->repack ? m->placed : m->data) + strip_start(m, out) * job->row_bytes;
}

struct task {
	const struct cpu_job *job;
	size_t row, out;
};

static struct task find_task(const struct round *r, size_t index)
{
	const struct cpu_job *job = find_job(r, MULTIPLYING, index);

	index -= job->first_task[MULTIPLYING];
	return (struct task){ job, index / job->tasks_per_block * BLOCK_ROWS,
		              index % job->tasks_per_block * job->strips_per_task * STRIP };
}

static void finish_row(const struct cpu_kernels *k, const struct bolt_output *o, float *restrict y,
                       float *restrict sums, size_t out, size_t n)
{
	const float scale = o->matrix->scale;

	for (size_t i = 0; i < n; i++)
		sums[i] *= scale;
	if (o->bias)
		for (size_t i = 0; i < n; i++)
			sums[i] += cpu_floats(o->bias)[out + i];
	if (o->activation == BOLT_RELU2)
		for (size_t i = 0; i < n; i++)
			sums[i] *= sums[i] > 0 ? sums[i] : 0;
	if (o->activation == BOLT_SILU)
		for (size_t i = 0; i < n; i++)
			sums[i] /= 1 + expf(-sums[i]);
	if (o->activation == BOLT_GELU)
		k->gelu(sums, sums, n);
	if (o->add)
		for (size_t i = 0; i < n; i++)
			sums[i] += y[i];
	memcpy(y, sums, n * sizeof *y);
}

/* One run of outputs. */
static void multiply_exl3(const struct cpu_kernels *k, struct task task, struct strip s)
{
	const struct bolt_output *o = &task.job->output;
	const size_t tile_bytes = bolt_type_bytes(s.type, 256);
	const float *sums = s.y;
	float run[BOLT_EXL3_RUN];

	s.row_bytes = o->matrix->outs / 16 * tile_bytes;
	for (size_t i = 0; i < LEN(run); i += STRIP, s.y += s.rows * STRIP) {
		s.weights = (const uint8_t *)o->matrix->data + (task.out + i) / 16 * tile_bytes;
		task.job->kernels->multiply(&s);
	}
	for (size_t row = 0; row < s.rows; row++) {
		for (size_t i = 0; i < LEN(run); i += STRIP)
			memcpy(run + i, sums + i * s.rows + row * STRIP, STRIP * sizeof *run);
		bolt_hadamard(run, LEN(run));
		scale_run(run, run, o->matrix->out_scales, task.out);
		finish_row(k, o, cpu_row(o->y, task.row + row) + task.out, run, task.out, LEN(run));
	}
}

static void multiply_task(void *context, size_t index, size_t next, uint32_t thread)
{
	const struct round *r = context;
	const struct task task = find_task(r, index), after = next < r->tasks[MULTIPLYING] ? find_task(r, next) : task;
	const struct cpu_job *job = task.job;
	const struct cpu_kernels *k = &r->cpu->kernels;
	const struct bolt_matrix *m = job->output.matrix;
	size_t end = MIN(task.out + job->strips_per_task * STRIP, m->outs);
	struct strip s = {
		.type = m->type,
		.row_bytes = job->row_bytes,
		.outs = MIN(m->outs, STRIP),
		.ins = m->ins,
		.rows = block_rows(job, task.row),
		.x = prepared_block(job, task.row),
		.y = r->cpu->threads[thread].sums,
	};

	if (bolt_is_exl3(m->type)) {
		multiply_exl3(k, task, s);
		return;
	}
	for (size_t out = task.out; out < end; out += STRIP) {
		s.weights = strip_weights(job, out);
		s.ahead = out + STRIP < end ? strip_weights(job, out + STRIP) : strip_weights(after.job, after.out);
		for (size_t row = 0; row < s.rows; row++)
			for (size_t i = 0; i < STRIP; i += 16)
				__builtin_prefetch(cpu_row(job->output.y, task.row + row) + out + i, 1, 2);
		job->kernels->multiply(&s);
		for (size_t row = 0; row < s.rows; row++) {
			float *y = cpu_row(job->output.y, task.row + row) + out, *sums = s.y + row * STRIP;
			if (end - out >= STRIP)
				finish_row(k, &job->output, y, sums, out, STRIP);
			else
				finish_row(k, &job->output, y, sums + out - strip_start(m, out), out, end - out);
		}
	}
}

static const struct product_kernels *kernels_for(const struct cpu_kernels *k, const struct cpu_job *job)
{
	const struct bolt_matrix *m = job->output.matrix;

	if (m->repack)
		return &k->repacked;
	if (m->outs < STRIP || m->ins % 32)
		return &bolt_cpu_plain.product;
	return job->input->coarse && m->type == BOLT_BF16 && k->coarse.multiply ? &k->coarse : &k->product;
}

void bolt_cpu_run_jobs(struct cpu *cpu, struct cpu_job *jobs, size_t count)
{
	struct round r = { cpu, jobs, count };
	struct carver prepared = { cpu->prepared, 0 };

	for (struct cpu_job *job = jobs; job < jobs + count; job++) {
		const struct bolt_matrix *m = job->output.matrix;
		job->kernels = kernels_for(&cpu->kernels, job);
		job->prepared = carve(&prepared, job->rows * m->ins, sizeof(float));
		job->row_bytes = bolt_cpu_row_bytes(m);
		memcpy(job->first_task, r.tasks, sizeof r.tasks);
		job->strips_per_task =
		        bolt_is_exl3(m->type) ? BOLT_EXL3_RUN / STRIP : howmany(TASK_WEIGHTS, (size_t)STRIP * m->ins);
		job->tasks_per_block = howmany(m->outs, job->strips_per_task * STRIP);
		r.tasks[PREPARING] += howmany(job->rows, TASK_ROWS);
		r.tasks[MULTIPLYING] += howmany(job->rows, BLOCK_ROWS) * job->tasks_per_block;
	}
	bolt_threads_for(cpu->team, r.tasks[PREPARING], prepare_task, &r);
	bolt_threads_for_ahead(cpu->team, r.tasks[MULTIPLYING], multiply_task, &r);
}

void bolt_cpu_product(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
                      size_t count)
{
	struct cpu *cpu = cpu_of(device);
	struct cpu_job jobs[BOLT_MAX_PRODUCTS];

	for (size_t i = 0; i < count; i++)
		jobs[i] = (struct cpu_job){
			.input = input,
			.source = input->picked ? cpu->batch->picks : NULL,
			.rows = input->picked ? cpu->batch->pick_count : cpu->batch->rows,
			.output = outputs[i],
		};
	bolt_cpu_run_jobs(cpu, jobs, count);
}
