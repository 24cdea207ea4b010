/*
 * The routed experts.  Rows are grouped by expert, so that each matrix is read once, and the experts then run in waves
 * small enough for their hidden rows to stay in cache.  A row's results are added in order of expert, however the
 * waves fall.
 */
#include <math.h>

#include "kernels/cpu/cpu.h"

enum { COLUMNS = 256 }; /* of the result, for one task to add up */

struct block {
	struct cpu *cpu;
	const struct bolt_experts *op;
	size_t first, last; /* the wave's part of experts.rows */
};

static void route_row(void *context, size_t row, uint32_t thread)
{
	const struct block *b = context;
	const struct bolt_experts *op = b->op;
	struct bolt_route *chosen = b->cpu->experts.chosen + row * op->top;
	float *score = b->cpu->threads[thread].scores, rank[BOLT_MAX_TOP], total = 0, scale = op->scale;
	size_t held = 0;

	b->cpu->kernels.sigmoid(score, cpu_row(op->logits, row), op->count);
	for (uint32_t expert = 0; expert < op->count; expert++) {
		float value = score[expert] + cpu_floats(op->bias)[expert];
		size_t at = held;
		if (isnan(value)) /* a damaged router must show in the logits, not just lose an expert */
			scale = NAN;
		if (held < op->top)
			held++;
		else if (at > 0 && value > rank[at - 1])
			at--;
		else
			continue;
		for (; at > 0 && value > rank[at - 1]; at--) {
			rank[at] = rank[at - 1];
			chosen[at] = chosen[at - 1];
		}
		rank[at] = value;
		chosen[at] = (struct bolt_route){ expert, score[expert] };
	}
	for (size_t i = 0; i < op->top; i++)
		total += chosen[i].weight;
	for (size_t i = 0; i < op->top; i++)
		chosen[i].weight *= op->normalise ? scale / (total + 1e-20f) : scale;
}

/* A counting sort.  The counts start two places up, and filling moves each start into its own place. */
static void group_by_expert(struct cpu *cpu, const struct bolt_experts *op)
{
	const struct bolt_route *chosen = cpu->experts.chosen;
	uint32_t *start = cpu->experts.start, routes = cpu->batch->rows * op->top;

	memset(start, 0, (op->count + 2) * sizeof *start);
	for (size_t i = 0; i < routes; i++)
		if (chosen[i].expert < op->count)
			start[chosen[i].expert + 2]++;
	for (size_t expert = 0; expert < op->count; expert++)
		start[expert + 2] += start[expert + 1];
	for (uint32_t i = 0; i < routes; i++) {
		if (chosen[i].expert >= op->count)
			continue;
		uint32_t at = start[chosen[i].expert + 1]++;
		cpu->experts.rows[at] = i / op->top;
		cpu->experts.weights[at] = chosen[i].weight;
	}
}

static void add_columns(void *context, size_t index, uint32_t thread)
{
	const struct block *b = context;
	size_t width = b->op->down->outs, from = index * COLUMNS, n = MIN(width - from, (size_t)COLUMNS);

	(void)thread;
	for (size_t at = b->first; at < b->last; at++) {
		float *restrict y = b->cpu->experts.sums + b->cpu->experts.rows[at] * width + from;
		const float *result = b->cpu->experts.results + (at - b->first) * width + from;
		const float weight = b->cpu->experts.weights[at];
		for (size_t i = 0; i < n; i++)
			y[i] += weight * result[i];
	}
}

/* Runs as many experts from `expert` on as one wave holds, and returns the next. */
static size_t run_wave(struct block *b, size_t expert)
{
	struct cpu *cpu = b->cpu;
	const struct bolt_experts *op = b->op;
	const uint32_t *start = cpu->experts.start;
	const size_t width = op->up->outs, outs = op->down->outs, room = cpu_wave_rows(&cpu->limits);
	const struct bolt_input hidden = { .x = cpu_rows(cpu->experts.hidden, width) };
	size_t count = 0;

	b->first = start[expert];
	for (; expert < op->count && start[expert + 1] - b->first <= room; expert++) {
		size_t rows = start[expert + 1] - start[expert], at = start[expert] - b->first;
		if (rows == 0)
			continue;
		cpu->experts.up[count] = (struct cpu_job){
			.input = &op->input,
			.source = cpu->experts.rows + start[expert],
			.rows = rows,
			.output = { &op->up[expert], .activation = BOLT_RELU2,
			            .y = cpu_rows(cpu_row(hidden.x, at), width) },
		};
		cpu->experts.down[count++] = (struct cpu_job){
			.input = &hidden,
			.source_first = at,
			.rows = rows,
			.output = { &op->down[expert], .y = cpu_rows(cpu->experts.results + at * outs, outs) },
		};
	}
	b->last = start[expert];
	bolt_cpu_run_jobs(cpu, cpu->experts.up, count);
	bolt_cpu_run_jobs(cpu, cpu->experts.down, count);
	bolt_threads_for(cpu->team, howmany(outs, COLUMNS), add_columns, b);
	return expert;
}

static void finish_row(void *context, size_t row, uint32_t thread)
{
	const struct block *b = context;
	const size_t width = b->op->down->outs;
	const float *sums = b->cpu->experts.sums + row * width;
	float *y = cpu_row(b->op->y, row);

	(void)thread;
	for (size_t i = 0; i < width; i++)
		y[i] = b->op->add ? y[i] + sums[i] : sums[i];
}

void bolt_cpu_follow_routes(struct cpu *cpu, const struct bolt_experts *op)
{
	struct block b = { cpu, op };

	memset(cpu->experts.sums, 0, (size_t)cpu->batch->rows * op->down->outs * sizeof(float));
	group_by_expert(cpu, op);
	for (size_t expert = 0; expert < op->count;)
		expert = run_wave(&b, expert);
	bolt_threads_for(cpu->team, cpu->batch->rows, finish_row, &b);
}

void bolt_cpu_experts(struct bolt_device *device, const struct bolt_experts *op)
{
	struct cpu *cpu = cpu_of(device);

	bolt_threads_for(cpu->team, cpu->batch->rows, route_row, &(struct block){ cpu, op });
	bolt_cpu_follow_routes(cpu, op);
}
