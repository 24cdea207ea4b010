/* The host's side of the CUDA back end.  Each operation has a file that chooses its kernels and their grids. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/list.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/tasks.h"

#ifndef CUDA_EMULATED
#define CUDA_EMULATED 0
#endif

enum {
	FUSED_MOST_ROWS = 32, /* of a batch whose experts take the fused kernel */
	SPLIT_WAVE_ROWS = 32, /* reply rows whose attention is split at a time */
	DRAW_WAVE = 32,
	MOST_EXPERTS = 4096,
	MOST_GRAPHS = 64,
};

struct bolt_placed {
	struct cuda_matrix matrix;
	const struct cuda_matrix *table; /* on the card: this, and those placed after it in the same call */
	size_t absent;                   /* how many of that call's are not on the card */
	bool is_uniform;                 /* all of that call's are in VRAM, contiguous, and of one type and scale */
};

/* What launches depend on. */
struct cuda_card {
	char architecture[16];
	uint32_t processors;
	size_t shared_bytes, l2_bytes; /* the first of one block */
	bool overlaps;                 /* a kernel can start before the last has ended */
};

/* Memory on the card for the results within an operation.  Operations never overlap, so they share it. */
struct cuda_work {
	struct {
		float *normed;
		struct cuda_prepared x;
	} product;
	struct {
		struct cuda_prepared x, hidden;
		struct cuda_routing routing;
		float *results;
		uint8_t *wave; /* experts from system memory */
		struct cuda_matrix *wave_table;
	} experts;
	float *partials;
	struct {
		float *adjusted;
		struct cuda_sample_records *records;
	} sample;
	struct {
		struct cuda_slice_summary *summaries;
		float *edge_scores;
	} lattice;
};

/* The batch, as kernels read it. */
struct cuda_tables {
	struct cuda_span *spans;
	uint32_t *span_of_row, *picks, *pages;
	int32_t *tokens;
};

/* All that a pass uploads.  The device has one copy, and pinned memory one for each pass in flight. */
struct cuda_pass_tables {
	struct cuda_tables batches[BOLT_MAX_BATCHES];
	char *draws; /* struct cuda_draw [], then their adjustments and masks */
	struct bolt_link *links;
	struct cuda_patch *patches;
};

/* The state of asynchronous passes. */
struct cuda_pipeline {
	bool is_recording; /* between start_submission() and submit() */
	uint32_t slot;     /* the index of the pinned tables that the next pass fills */
	uint32_t in_flight_count;
	struct exchange_args exchange; /* the next launch: the last pass's outputs, and the inputs so far of the next */
	uint32_t segment_count;
	uint32_t exported_draw_count, exported_id_count;
	cudaEvent_t exported;
	struct cuda_drawn *drawn; /* in device memory */
};

/* Weights cross in slots, so that one is filled while the last is copied and repacked. */
struct cuda_slot {
	uint8_t *pinned, *raw;
	cudaEvent_t copied, repacked;
};

/* A list of recorded launches, as each executor runs it. */
struct cuda_graph {
	uint64_t hash[2], last_used;
	cudaGraphExec_t graph;          /* NULL if these launches have been seen only once */
	struct persistent_args program; /* `tasks` is NULL until the list has been compiled */
	bool is_unsupported;            /* by the persistent kernel */
};

struct cuda_persistent {
	struct cuda_program *host_program;
	struct cuda_task *tasks; /* [STORED_TASKS] */
	uint32_t *counters;      /* [2][COUNTER_WORDS], which launches use in turn */
	uint32_t *abort_flag, *host_abort_flag;
	uint8_t *encoded_inputs;
	uint32_t stored_task_count;
	uint32_t row_count; /* of the recorded batch that has KV pages; without one, of the first */
};

struct cuda {
	struct bolt_device device;
	struct bolt_limits limits;
	struct cuda_card card;
	struct cpu *cpu; /* for the experts in system memory, and for its threads */
	cudaStream_t stream, copier;
	cudaError_t error; /* the first */
	const char *failed;

	struct cuda_holding *holdings;
	struct carver arena;
	struct cuda_work work;
	struct cuda_codebook codebook;
	uint32_t *arrivals; /* a counter of finished blocks, 0 between kernels */
	struct cuda_slot slots[2];
	struct bolt_placed staged[BOLT_MAX_STAGED];
	size_t slots_used, staged_count;

	/* Host memory that kernels and copies can reach. */
	struct {
		struct cuda_pass_tables tables[BOLT_MAX_IN_FLIGHT];
		int32_t *sampled, *ids;
		uint8_t *embedding;
		float *embedded, *expert_inputs, *expert_sums;
		struct bolt_route *routes;
		struct cuda_drawn *drawn;
	} pinned;
	cudaEvent_t routed;
	struct cuda_matrix *wave_table; /* [2][experts] */
	struct bolt_matrix *wave;       /* [2][experts] */

	const struct bolt_batch *batch;
	struct cuda_tables tables; /* the current batch's part of the next */
	struct cuda_pass_tables device_tables;
	uint32_t batches, prompt_rows;
	struct cuda_pipeline pipeline;

	struct bolt_text launches; /* waiting for bolt_cuda_flush() */
	bool replayable, after_kernel;
	struct cuda_graph graphs[MOST_GRAPHS];
	uint64_t flushes;
	uint32_t launch_count;         /* in `launches` */
	unsigned long long *end_times; /* [MAX_TASKS], in VRAM */
	struct cuda_persistent persistent;
};

static inline struct cuda *cuda_of(struct bolt_device *device)
{
	return (struct cuda *)device;
}

static inline const struct cuda_pass_tables *cuda_get_pinned_tables(const struct cuda *c)
{
	return &c->pinned.tables[c->pipeline.slot];
}

/* A buffer is its address on the card. */
static inline struct cuda_rows cuda_rows(struct bolt_rows rows)
{
	return (struct cuda_rows){ rows.buffer ? (float *)rows.buffer + rows.offset : NULL, rows.stride };
}

/* Once a call has failed, none is made. */
#define CUDA_TRY(c, function, ...) \
	((void)((c)->error == cudaSuccess && ((c)->error = function(__VA_ARGS__)) && ((c)->failed = #function)))

static inline int cuda_status(const struct cuda *c, struct bolt_error *e)
{
	return c->error ? bolt_fail(e, "the GPU failed in %s: %s", c->failed, cudaGetErrorString(c->error)) : 0;
}

/* card.c: asks the driver about the card, and readies the kernels. */
void bolt_cuda_start(struct cuda *c);
double bolt_cuda_bandwidth(size_t bytes, uint32_t threads);

/* memory.c */
size_t bolt_cuda_scratch_bytes(const struct bolt_limits *limits);
size_t bolt_cuda_slot_bytes(const struct bolt_limits *limits);
size_t bolt_cuda_wave_bytes(const struct bolt_limits *limits);
size_t bolt_cuda_draw_bytes(const struct bolt_limits *limits);
int bolt_cuda_open_memory(struct cuda *c, struct bolt_error *e);
void bolt_cuda_close_memory(struct cuda *c);
struct bolt_buffer *bolt_cuda_alloc(struct bolt_device *device, size_t bytes, struct bolt_error *e);
/* Zeroed host memory that lasts until close(). */
void *bolt_cuda_hold(struct cuda *c, size_t count, size_t size, struct bolt_error *e);
void *bolt_cuda_pin(struct cuda *c, size_t bytes, struct bolt_error *e);

/* launch.c */
struct cuda_grid {
	uint32_t x, y, z; /* blocks; 0 counts as 1, except in x */
	uint32_t threads, shared_bytes;
};

/* An entry of c->launches.  The kernel's arguments follow it. */
struct cuda_launch {
	const struct cuda_kernel *kernel;
	unsigned long long *end_time; /* in c->end_times while the device has a profile; otherwise NULL */
	struct cuda_grid grid;
	uint32_t size;             /* with the arguments */
	uint32_t row_count, label; /* of the batch, and of the profile */
};

/* The recorded launch after `launch`, or the first for NULL.  Returns NULL after the last. */
static inline const struct cuda_launch *cuda_get_next_launch(const struct cuda *c, const struct cuda_launch *launch)
{
	const char *next = launch ? (const char *)launch + launch->size : c->launches.data;

	return next < c->launches.data + c->launches.size ? (const struct cuda_launch *)next : nullptr;
}

void bolt_cuda_launch(struct cuda *c, const struct cuda_kernel *kernel, struct cuda_grid grid, const void *arguments);
/* Sends the waiting launches to the card.  Due before anything else goes into the stream. */
void bolt_cuda_flush(struct cuda *c);
void bolt_cuda_copy_in(struct cuda *c, void *to, const void *from, size_t bytes);
int bolt_cuda_finish(struct cuda *c, struct bolt_error *e);

/* executor.c */
int bolt_cuda_open_executor(struct cuda *c, struct bolt_error *e);
/* Launches c->launches, whose cache entry is `pass`.  Returns false if the graph executor has to run them. */
bool bolt_cuda_launch_persistent(struct cuda *c, struct cuda_graph *pass);
/* Due after waiting for a pass.  Fails after a CUDA error, and once after a timeout of the persistent kernel. */
int bolt_cuda_check_pass(struct cuda *c, struct bolt_error *e);

/* timing.c: before and after the recorded launches run, while the device has a profile. */
void bolt_cuda_start_timing(struct cuda *c);
void bolt_cuda_collect_timing(struct cuda *c);

/* pipeline.c */
void bolt_cuda_start_submission(struct bolt_device *device);
/* Adds the current batch's tables, which `pinned` holds with page_count pages, to the upload that submit() launches. */
void bolt_cuda_defer_tables(struct cuda *c, const struct cuda_tables *pinned, size_t page_count);
void bolt_cuda_submit(struct bolt_device *device, const struct bolt_submission *submission);
int bolt_cuda_wait(struct bolt_device *device, int32_t *sampled, int32_t *ids, struct bolt_error *e);

/* device.c: resets the recording state, after a pass's last operation. */
void bolt_cuda_end_recording(struct cuda *c);

/* sample.c: without the draw's adjustments and mask. */
struct cuda_draw bolt_cuda_convert_draw(const struct cuda *c, struct cuda_rows logits, const struct bolt_draw *draw);

/* Such an embedding table is kept as halves, which is what EXL3's own engine makes of each row. */
static inline bool cuda_expands_table(enum bolt_type type)
{
	return type > BOLT_EXL3_ROWS || type == BOLT_NVFP4 || type == BOLT_IQ2_XXS;
}

/* place.c */
size_t bolt_cuda_matrix_bytes(const struct bolt_matrix *m);
int bolt_cuda_place(struct bolt_device *device, struct bolt_matrix *matrices, size_t count, struct bolt_error *e);
int bolt_cuda_place_table(struct bolt_device *device, const struct bolt_matrix *table, struct bolt_error *e);
void bolt_cuda_stage(struct bolt_device *device, struct bolt_matrix *m, struct bolt_buffer *to, size_t offset);
/* Packs those whose place is BOLT_DEVICE one after another at `to`. */
void bolt_cuda_upload(struct cuda *c, uint8_t *to, const struct bolt_matrix *matrices, size_t count);

/* product.c */
struct cuda_input bolt_cuda_input(const struct cuda *c, const struct bolt_input *input, uint32_t width);
void bolt_cuda_write_rows(struct cuda *c, struct cuda_rows y, struct cuda_input input);
/* With no copies, unless it is needed. */
struct cuda_codebook bolt_cuda_codebook(const struct cuda *c, bool needed);
void bolt_cuda_launch_tiles(struct cuda *c, const struct tiles_args *a, uint32_t type, uint32_t groups, uint32_t parts);

/* offload.c: the routes of a layer that lead to system memory, once the host has them. */
void bolt_cuda_offload(struct cuda *c, const struct bolt_experts *op, const struct route_args *routing);

/* experts.c: the products of the routes that have just been grouped, of which there are at most `routes`. */
void bolt_cuda_run_items(struct cuda *c, const struct bolt_experts *op, const struct route_args *routing,
                         uint32_t routes);
void bolt_cuda_launch_route(struct cuda *c, const struct route_args *a);

void bolt_cuda_product(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
                       size_t count);
void bolt_cuda_attention(struct bolt_device *device, const struct bolt_attention *op);
void bolt_cuda_experts(struct bolt_device *device, const struct bolt_experts *op);
void bolt_cuda_blend(struct bolt_device *device, const struct bolt_blend *op);
void bolt_cuda_trail(struct bolt_device *device, const struct bolt_trail *op);
void bolt_cuda_lattice(struct bolt_device *device, const struct bolt_lattice *op);
int bolt_cuda_sample(struct bolt_device *device, struct bolt_rows logits, struct bolt_draw *draws, size_t count,
                     struct bolt_error *e);

extern const struct bolt_ops bolt_cuda_ops;

/*
 * sample_launch.c: samples draws[draw_count] into drawn[draw_count], with draw_count <= DRAW_WAVE.  Both tables must be
 * device-visible; `drawn` is only written.  The launches depend only on these arguments and the vocabulary size.
 */
void bolt_cuda_launch_sampling(struct cuda *c, const struct cuda_draw *draws, struct cuda_drawn *drawn,
                               uint32_t draw_count);
