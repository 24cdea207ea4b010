/* The drafter's own operations.  They are small beside its products, and so are plain C. */
#include "kernels/drafting.h"
#include "kernels/cpu/cpu.h"

struct work {
	struct cpu *cpu;
	const void *op;
};

static const struct bolt_span *span_of(const struct cpu *cpu, size_t row)
{
	return &cpu->batch->spans[cpu->span_of_row[row]];
}

static void blend_row(void *context, size_t row, uint32_t thread)
{
	const struct work *w = context;
	const struct bolt_blend *op = w->op;
	float *y = cpu_row(op->y, row), *normed = w->cpu->threads[thread].row;

	if (!op->add)
		memset(y, 0, op->width * sizeof *y);
	for (size_t tap = 0; tap < 2 && row >= span_of(w->cpu, row)->first + tap; tap++) {
		const float *u = cpu_row(op->input.x, row - tap), *base = cpu_row(op->base, tap);
		const float *mix = cpu_row(op->mix, row) + tap * op->width / BOLT_BLEND_GROUP;
		if (op->input.gain) {
			w->cpu->kernels.norm(normed, u, cpu_floats(op->input.gain), op->width, op->input.epsilon);
			u = normed;
		}
		for (size_t i = 0; i < op->width; i++)
			y[i] += (base[i] + mix[i / BOLT_BLEND_GROUP]) * u[i];
	}
}

void bolt_cpu_blend(struct bolt_device *device, const struct bolt_blend *op)
{
	struct cpu *cpu = cpu_of(device);

	bolt_threads_for(cpu->team, cpu->batch->rows, blend_row, &(struct work){ cpu, op });
}

void bolt_cpu_trail(struct bolt_device *device, const struct bolt_trail *op)
{
	const struct cpu *cpu = cpu_of(device);
	const size_t bytes = op->width * sizeof(float);

	for (uint32_t row = 0; row < cpu->batch->rows; row++) {
		const struct bolt_span *span = span_of(cpu, row);
		const uint32_t position = op->recall ? span->position - 1 : span->position + row - span->first;
		char *kept = (char *)cpu->batch->pool + span->state + op->state + position % BOLT_TRAIL_ROWS * bytes;
		if (op->recall)
			memcpy(cpu_row(op->x, row), kept, bytes);
		else
			memcpy(kept, cpu_row(op->x, row), bytes);
	}
}

static void nominate(void *context, size_t index, uint32_t thread)
{
	const struct work *w = context;
	const struct bolt_lattice *op = w->op;
	const uint32_t vocab = w->cpu->limits.vocab;
	const size_t slot = index % BOLT_SLOTS;
	const float *logits = cpu_row(op->from[0], index),
	            *passed = cpu_row(op->from[1], index / BOLT_SLOTS * BOLT_BLOCK_ROWS + slot + 1);
	int32_t *ids = (int32_t *)op->ids + index * BOLT_RANKS;

	bolt_largest_logits(ids, BOLT_RANKS, logits, vocab);
	const float top = logits[ids[0]],
	            first = -logf(w->cpu->kernels.exponentiate(w->cpu->threads[thread].weights, logits, vocab, top, 1));
	for (uint32_t rank = 0; rank < BOLT_RANKS; rank++) {
		float *h = cpu_row(op->to[1], index * BOLT_RANKS + rank);
		const float *of_slot = cpu_floats(op->vectors[2]) + slot * op->width,
		            *of_rank = cpu_floats(op->vectors[3]) + (size_t)rank * op->width;
		bolt_node_features(cpu_row(op->to[0], index * BOLT_RANKS + rank), logits[ids[rank]] - top + first,
		                   first, rank, cpu_floats(op->vectors[0]), cpu_floats(op->vectors[1]));
		for (size_t i = 0; i < op->width; i++)
			h[i] = passed[i] + of_slot[i] + of_rank[i];
	}
}

/* n is a multiple of BOLT_WIDTH_UNIT. */
static float dot(const float *a, const float *b, size_t n)
{
	float sums[BOLT_WIDTH_UNIT] = { 0 }, sum = 0;

	for (size_t i = 0; i < n; i += LEN(sums))
		for (size_t j = 0; j < LEN(sums); j++)
			sums[j] += a[i + j] * b[i + j];
	for (size_t j = 0; j < LEN(sums); j++)
		sum += sums[j];
	return sum;
}

static void attend_node(void *context, size_t row, uint32_t thread)
{
	const struct work *w = context;
	const struct bolt_lattice *op = w->op;
	const size_t width = op->width / op->heads, first = row - row % BOLT_NODES;
	float scores[BOLT_NODES], *y = memset(cpu_row(op->to[0], row), 0, op->width * sizeof *y);

	(void)thread;
	for (size_t head = 0, at = 0; head < op->heads; head++, at += width) {
		const float *bias = cpu_floats(op->vectors[0]) + (head * BOLT_NODES + row - first) * BOLT_NODES;
		for (size_t j = 0; j < BOLT_NODES; j++)
			scores[j] = dot(cpu_row(op->from[0], row) + at,
			                cpu_row(op->from[0], first + j) + op->width + at, width) /
			                    sqrtf((float)width) +
			            bias[j];
		const float total = w->cpu->kernels.exponentiate(scores, scores, BOLT_NODES,
		                                                 w->cpu->kernels.largest(scores, BOLT_NODES), 1);
		for (size_t j = 0; j < BOLT_NODES; j++) {
			const float *v = cpu_row(op->from[0], first + j) + 2 * (size_t)op->width,
			            weight = scores[j] / total;
			for (size_t i = at; i < at + width; i++)
				y[i] += weight * v[i];
		}
	}
}

static void pair_node(void *context, size_t row, uint32_t thread)
{
	const struct work *w = context;
	const struct bolt_lattice *op = w->op;
	float *u = cpu_row(op->to[0], row), *a = u + op->width;

	(void)thread;
	w->cpu->kernels.norm(u, cpu_row(op->from[0], row), cpu_floats(op->vectors[0]), op->width, op->epsilon);
	w->cpu->kernels.norm(a, cpu_row(op->from[1], row / BOLT_NODES * BOLT_BLOCK_ROWS), cpu_floats(op->vectors[1]),
	                     op->width, op->epsilon);
	for (size_t i = 0; i < op->width; i++)
		a[op->width + i] = u[i] * a[i];
}

static void walk(void *context, size_t index, uint32_t thread)
{
	const struct work *w = context;
	const struct bolt_lattice *op = w->op;
	const struct bolt_span *span = &w->cpu->batch->spans[index];
	const int32_t *ids = (const int32_t *)op->ids;
	const float *leaving = cpu_row(op->from[0], index * BOLT_BLOCK_ROWS);

	(void)thread;
	for (uint32_t slot = 0; slot < BOLT_SLOTS; slot++) {
		const size_t first = span->first + slot * BOLT_RANKS;
		size_t chosen = first;
		float best = -INFINITY;
		for (size_t node = first; node < first + BOLT_RANKS; node++) {
			const float *entering = cpu_row(op->from[1], node);
			const struct bolt_edge edge = { dot(leaving, entering, op->width),
				                        dot(leaving, leaving, op->width),
				                        dot(entering, entering, op->width) };
			const float score =
			        bolt_edge_score(edge, op->epsilon, op->scale) +
			        bolt_walk_noise(span->temperature, span->seed, span->position + slot + 1, ids[node]);
			chosen = score > best ? node : chosen;
			best = fmaxf(best, score);
		}
		((int32_t *)op->to[0].buffer)[index * BOLT_SLOTS + slot] = ids[chosen];
		leaving = cpu_row(op->from[2], chosen);
	}
}

void bolt_cpu_lattice(struct bolt_device *device, const struct bolt_lattice *op)
{
	static const struct {
		void (*task)(void *, size_t, uint32_t);
		size_t count; /* for each span */
	} steps[] = {
		[BOLT_NOMINATE] = { nominate, BOLT_SLOTS },
		[BOLT_ATTEND_NODES] = { attend_node, BOLT_NODES },
		[BOLT_PAIR_NODES] = { pair_node, BOLT_NODES },
		[BOLT_WALK] = { walk, 1 },
	};
	struct cpu *cpu = cpu_of(device);

	bolt_threads_for(cpu->team, cpu->batch->span_count * steps[op->step].count, steps[op->step].task,
	                 &(struct work){ cpu, op });
}
