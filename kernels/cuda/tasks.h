/*
 * The program of the persistent kernel, as the host writes it and the kernel reads it.
 *
 * A program is a list of tasks.  Every block executes the list in order, and skips the tasks that give it no work.  It
 * increments a task's counter after the task, so a counter that equals the block count means that this task and all
 * earlier ones are complete.
 */
#pragma once

#include "kernels/cuda/args.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
	PERSISTENT_THREADS = THREADS + 2 * 32, /* the consumer warps, the producer warp and the signal warp */
	MAX_TASKS = 2048,
	STORED_TASKS = 12 * MAX_TASKS, /* of all the programs in VRAM */
	ENCODED_INPUT_BYTES = 2 << 20, /* of VRAM, which prepare tasks use in rotation */
	TASK_BYTES = 256,
	TASK_SLOTS = 16,    /* task descriptors in shared memory */
	COUNTER_STRIDE = 8, /* in words: each counter has its own sector */
	COUNTER_WORDS = MAX_TASKS * COUNTER_STRIDE,

	/* A stage of the ring gives each consumer warp two blocks of weights. */
	STAGE_BYTES = 2 * WARPS * LARGEST_BLOCK,
	MIN_STAGES = 2,
	MAX_STAGES = 12,

	PERSISTENT_MAX_EXPERTS = 512,
	PERSISTENT_MAX_ROUTES = 256,
};

/* The kernels whose bodies the persistent kernel calls unchanged: each(name, argument type, body). */
/* clang-format off */
#define CUDA_SHARED_KERNELS(each) \
	each(rows, rows_args, write_rows) \
	each(embed, embed_args, embed) \
	each(combine, combine_args, combine) \
	each(cache_rows, attention_args, cache_rows) \
	each(merge_splits, attention_args, merge_splits) \
	each(summarize_sample_slices, sample_args, summarize_sample_slices) \
	each(sum_candidate_masses, sample_args, sum_candidate_masses) \
	each(draw, sample_args, select_sampled_token) \
	each(blend_rows, blend_args, blend_rows) \
	each(trail_rows, trail_args, copy_trail_rows) \
	each(summarize_draft_logits, lattice_args, summarize_draft_logits) \
	each(nominate, lattice_args, select_draft_candidates) \
	each(attend_nodes, lattice_args, attend_nodes) \
	each(pair_nodes, lattice_args, concat_anchor_features) \
	each(score_edges, lattice_args, score_lattice_edges) \
	each(walk, lattice_args, select_lattice_path)
/* clang-format on */

#define CUDA_TASK_KIND(name, Args, body) TASK_##name,
enum cuda_task_kind {
	TASK_PREPARE,
	TASK_MATMUL,
	TASK_EXPERTS,
	TASK_SCAN,
	TASK_SAVE_SCAN_INPUTS,
	TASK_ATTENTION,
	CUDA_SHARED_KERNELS(CUDA_TASK_KIND)
};

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

/* The input of a matmul or of the experts. */
struct cuda_task_input {
	/* Without `to.chunks` each block encodes the rows itself, at the start of its scratch memory. */
	struct prepare_args prepare;
	uint32_t first_row, row_count;
};

/* In VRAM: for each row and chunk, the encoded inputs, the scale, and room for the row's norm factor. */
BOLT_INLINE uint32_t cuda_get_encoded_input_bytes(uint32_t unit_count)
{
	return unit_count * (CHUNK_BYTES + 2 * 4);
}

/*
 * The scratch memory of such a task starts with the rows' norm factors and the units' scales.  If the block encodes the
 * rows, InputEncoder's two floats for each unit and then the chunks follow.
 */
BOLT_INLINE uint32_t cuda_get_input_header_bytes(uint32_t unit_count, bool is_encoded_by_block)
{
	return roundup((+BOLT_MAX_PERSISTENT_ROWS + WARPS + unit_count * (is_encoded_by_block ? 3 : 1)) * 4, 16);
}

struct cuda_matmul_task {
	struct cuda_task_input input;
	struct cuda_job job;
	uint32_t block_tile_count, larger_block_count; /* the first so many blocks have one more tile */
	uint32_t group_tile_count;                     /* tiles whose running sums fit at sums_offset */
	uint32_t partial_capacity;                     /* (tile, band) entries that fit at partials_offset */
	uint32_t sums_offset, partials_offset;
};

/* The accumulator of an MMA gives a lane two rows.  Scratch memory holds 1 << this many pairs of rows. */
BOLT_INLINE uint32_t cuda_get_row_pair_shift(uint32_t row_count)
{
	return (uint32_t)((row_count > 2) + (row_count > 4) + (row_count > 8));
}

enum {
	SUM_BYTES = TILE * 2 * 4,          /* of a tile, for each row pair */
	PARTIAL_BYTES = WARPS * SUM_BYTES, /* of a tile and a band, for each row pair */
};

/* A stage has two tiles of a type whose chunk is one block, and otherwise some blocks of one tile. */
BOLT_INLINE uint32_t cuda_get_stage_tile_count(uint32_t type)
{
	return cuda_blocks(type) == 1 ? 2 : 1;
}

/* Routing, and the up and down projections of IQ2_XXS experts. */
struct cuda_experts_task {
	struct cuda_task_input input;
	struct cuda_router router;
	const uint8_t *up_weights, *down_weights; /* of expert 0; the others follow */
	struct bolt_route *routes;
	struct cuda_rows results; /* [routes][panels] */
	uint32_t panel_count, scratch_offset, padding;
	float up_scale;
};

/* At scratch_offset. */
struct cuda_experts_scratch {
	union {
		float hidden[FUSED_ROWS][PANEL + 16]; /* the padding holds the row's scale and its route's index */
		uint32_t row_masks[PERSISTENT_MAX_EXPERTS];
	};
	uint16_t route_experts[PERSISTENT_MAX_ROUTES];
};

struct cuda_attention_task {
	struct attention_args args;
	uint32_t warp_count, span_count; /* of a query block, and of the batch */
};

#define CUDA_TASK_MEMBER(name, Args, body) struct Args name;
struct cuda_task {
	uint8_t kind;
	uint8_t is_signaled; /* another task waits for this one's counter */
	/* One more than the index of the task whose counter to wait for, or 0.  See dependencies.c. */
	uint16_t dependency, early_dependency;
	uint16_t first_block, block_count; /* the blocks with work, modulo the grid size */
	uint16_t launch_index;             /* of the recorded launch that this task is part of */
	uint16_t x_count, y_count;         /* that launch's grid */
	union {
		struct cuda_task_input input;
		struct cuda_matmul_task matmul;
		struct cuda_experts_task experts;
		struct mamba_args mamba;
		struct cuda_attention_task attention;
		CUDA_SHARED_KERNELS(CUDA_TASK_MEMBER)
		uint8_t bytes[TASK_BYTES - 16];
	};
};
static_assert(sizeof(struct cuda_task) == TASK_BYTES);

/* Shared memory holds the control block, and then, from offset 0, the scratch memory, the codebook and the ring. */
struct persistent_args {
	const struct cuda_task *tasks;
	uint32_t *counters,
	        *next_counters; /* [MAX_TASKS][COUNTER_STRIDE]; the kernel zeroes those of the next launch */
	uint32_t *abort_flag, *host_abort_flag; /* set by a timeout; the second is in pinned memory */
	unsigned long long *end_times;          /* [launches], in nanoseconds; or NULL */
	struct cuda_codebook codebook;
	uint32_t task_count, stage_count, max_stages_in_flight;
	uint32_t codebook_offset, ring_offset, padding;
};

/* The control block.  Each uint64_t is an mbarrier. */
struct cuda_control {
	struct cuda_task tasks[TASK_SLOTS];
	struct persistent_args args;
	uint64_t task_loaded[TASK_SLOTS], task_produced[TASK_SLOTS];
	uint64_t stage_full[MAX_STAGES], stage_empty[MAX_STAGES];
	uint64_t routed;
	/* The experts that the current experts task uses: an index, under a mask of at most FUSED_ROWS rows. */
	uint32_t active_experts[PERSISTENT_MAX_ROUTES];
	uint32_t active_count, padding;
};

enum { CONTROL_BYTES = roundup(sizeof(struct cuda_control), 128) };

#pragma GCC diagnostic pop

extern const struct cuda_kernel bolt_cuda_persistent;

#ifdef __cplusplus
}
#endif
