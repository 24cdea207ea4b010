/* The CPU back end's own structure.  Each operation has a file that shares its work among the threads. */
#pragma once

#include "base/threads.h"
#include "kernels/cpu/kernels.h"

/* One matrix applied to some rows. */
struct cpu_job {
	const struct bolt_input *input;
	const uint32_t *source; /* which rows of the input; NULL for those from source_first on */
	size_t source_first, rows;
	struct bolt_output output;

	/* Filled in by bolt_cpu_run_jobs. */
	const struct product_kernels *kernels;
	char *prepared;
	size_t row_bytes, first_task[2], strips_per_task, tasks_per_block;
};

/* Hands out consecutive pieces of memory.  With no base it only adds up their sizes. */
struct carver {
	char *base;
	size_t used;
};

static inline void *carve(struct carver *c, size_t count, size_t size)
{
	size_t at = c->used;

	c->used += roundup(count * size, 64);
	return c->base ? c->base + at : NULL;
}

struct cpu_thread {
	float *row;           /* [ins]: an input row, gated and normed */
	float *sums;          /* [BLOCK_ROWS][STRIP] */
	float *state;         /* one head's, for draft rows to run on */
	float *scores;        /* [experts] */
	float *partials;      /* attention's, for a tile of rows */
	float *weights;       /* [vocab] */
	uint64_t *candidates; /* [vocab] */
};

struct cpu {
	struct bolt_device device;
	struct bolt_limits limits;
	struct cpu_kernels kernels;
	struct bolt_threads *team;
	struct cpu_mapping *mappings;
	const struct bolt_batch *batch;

	uint32_t *span_of_row;
	char *prepared;
	float *convolved;
	size_t *convolved_at; /* [spans] */
	float *partials;
	struct {
		struct bolt_route *chosen; /* [rows][top] */
		uint32_t *start, *rows;    /* by expert: rows[start[e]] to rows[start[e + 1] - 1] go to e */
		float *weights;            /* beside rows */
		float *hidden, *results;   /* of one wave */
		float *sums;               /* [rows][outs] */
		struct cpu_job *up, *down;
	} experts;
	struct cpu_thread threads[];
};

static inline struct cpu *cpu_of(struct bolt_device *device)
{
	return (struct cpu *)device;
}

/* On the CPU a buffer is its memory. */
static inline const float *cpu_floats(const struct bolt_buffer *buffer)
{
	return (const float *)buffer;
}

static inline struct bolt_rows cpu_rows(float *data, size_t stride)
{
	return (struct bolt_rows){ (struct bolt_buffer *)data, 0, stride };
}

static inline float *cpu_row(struct bolt_rows rows, size_t row)
{
	return (float *)rows.buffer + rows.offset + row * rows.stride;
}

/* Rows that the experts work on at a time. */
static inline size_t cpu_wave_rows(const struct bolt_limits *limits)
{
	return MAX(limits->rows, limits->top);
}

/* Together the jobs have at most BOLT_MAX_PRODUCTS * cpu_wave_rows() rows. */
void bolt_cpu_run_jobs(struct cpu *cpu, struct cpu_job *jobs, size_t count);

/* The experts without their routing: the routes are in experts.chosen, where any past op->count is left out. */
void bolt_cpu_follow_routes(struct cpu *cpu, const struct bolt_experts *op);

/* Floats of scratch that attention needs for each thread, and for all together. */
size_t bolt_cpu_attention_thread_floats(const struct bolt_limits *limits);
size_t bolt_cpu_attention_shared_floats(const struct bolt_limits *limits);

/* In the form that a matrix has once it is placed.  A repacked one is at its `placed`. */
size_t bolt_cpu_row_bytes(const struct bolt_matrix *m), bolt_cpu_matrix_bytes(const struct bolt_matrix *m);

int bolt_cpu_place(struct bolt_device *device, struct bolt_matrix *matrices, size_t count, struct bolt_error *e);
void bolt_cpu_product(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
                      size_t count);
void bolt_cpu_mamba(struct bolt_device *device, const struct bolt_mamba *op);
void bolt_cpu_attention(struct bolt_device *device, const struct bolt_attention *op);
void bolt_cpu_experts(struct bolt_device *device, const struct bolt_experts *op);
void bolt_cpu_blend(struct bolt_device *device, const struct bolt_blend *op);
void bolt_cpu_trail(struct bolt_device *device, const struct bolt_trail *op);
void bolt_cpu_lattice(struct bolt_device *device, const struct bolt_lattice *op);
int bolt_cpu_sample(struct bolt_device *device, struct bolt_rows logits, struct bolt_draw *draws, size_t count,
                    struct bolt_error *e);

double bolt_cpu_bandwidth(size_t bytes, uint32_t threads);
