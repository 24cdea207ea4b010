/*
 * What the host, in C, and the kernels, in CUDA, agree on: the layout of weights and inputs, each kernel's arguments,
 * and its shared memory.
 *
 * A matrix is cut into tiles of 16 outputs, and a tile into chunks of inputs.  A chunk of an input row is 512 bytes in
 * the form that the matrix's type multiplies.  Every product is the sum, in order, of its chunks' products, each made
 * by the same instructions.  So all the product kernels give the same bits, and the host may pick the fastest.
 */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/drafting.h"

enum {
	WARPS = 8, /* in a block, for most kernels */
	THREADS = 32 * WARPS,
	TILE = 16,
	CHUNK_BYTES = 512,
	BLOCK_CODES = 1024, /* a block of weights is this many bytes of codes, then its scales */
	LARGEST_BLOCK = BLOCK_CODES + 128,
	CODEBOOK_BYTES = 256 * 8,
};

enum cuda_form {
	FORM_F16,  /* 256 inputs, times a power of two that brings the largest near the top of the range */
	FORM_BF16, /* 128 inputs, each the sum of two bfloat16 */
	FORM_F32,  /* 128 inputs */
	FORM_COUNT,
};

/* A device-only weight type: an F32 matrix whose values are all exact in BF16, stored as BF16. */
enum { CUDA_F32_AS_BF16 = 128 };

BOLT_INLINE uint32_t cuda_form_of(uint32_t type)
{
	return type == BOLT_F32 || type == CUDA_F32_AS_BF16 ? FORM_F32 : type == BOLT_BF16 ? FORM_BF16 : FORM_F16;
}

BOLT_INLINE uint32_t cuda_chunk_inputs(uint32_t form)
{
	return form == FORM_F16 ? 256 : 128;
}

BOLT_INLINE uint32_t cuda_chunks(uint32_t form, uint32_t ins)
{
	return form == FORM_F16 ? howmany(ins, 256) : howmany(ins, 128);
}

/* In one chunk of one tile. */
BOLT_INLINE uint32_t cuda_blocks(uint32_t type)
{
	if (type == BOLT_Q8_0 || type == BOLT_BF16 || type == CUDA_F32_AS_BF16)
		return 4;
	return type == BOLT_IQ2_XXS ? 1 : type == BOLT_NVFP4 ? 2 : 8;
}

BOLT_INLINE uint32_t cuda_block_bytes(uint32_t type)
{
	return BLOCK_CODES + (type == BOLT_IQ2_XXS ? 32 : type == BOLT_NVFP4 ? 128 : type == BOLT_Q8_0 ? 64 : 0);
}

/* The types of foreign.cuh.  The two functions above are not for them. */
BOLT_INLINE bool cuda_is_foreign(uint32_t type)
{
	return type != BOLT_IQ2_XXS && type != BOLT_NVFP4 && type != BOLT_Q8_0 && type != BOLT_F16 &&
	       type != BOLT_BF16 && type != BOLT_F32 && type != CUDA_F32_AS_BF16;
}

BOLT_INLINE uint32_t cuda_foreign_row_bytes(uint32_t type, uint32_t ins)
{
	const struct bolt_community c = bolt_community(type);

	return c.weights ? ins / 32 * c.bytes / (c.weights / 32) : ins / 16 * bolt_exl3_half_bits(type);
}

/* Their codebooks follow IQ2_XXS's. */
BOLT_INLINE const uint16_t *cuda_codebooks(const uint64_t *entries)
{
	return (const uint16_t *)(entries + 256);
}

/* Unpacked weights are too small by this, which goes into the matrix's scale. */
BOLT_INLINE float cuda_unpacking_scale(uint32_t type)
{
	return type == BOLT_IQ2_XXS ? 0x1p11f : type == BOLT_NVFP4 ? 0x1p7f : cuda_is_foreign(type) ? 0x1p-6f : 1;
}

BOLT_INLINE uint32_t cuda_tile_bytes(uint32_t type, uint32_t ins)
{
	return cuda_chunks(cuda_form_of(type), ins) * cuda_blocks(type) * cuda_block_bytes(type);
}

/* Recorded launches are compared byte for byte, so arguments have no padding. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

struct cuda_kernel {
	const void *entry;
	size_t argument_bytes;
};

struct cuda_rows {
	float *data;
	size_t stride;
};

struct cuda_matrix {
	const uint8_t *data; /* NULL for an expert that is not on the card */
	uint32_t type, outs, ins;
	float scale;
};

/* IQ2_XXS's magnitudes, a byte each.  With 16 copies in shared memory no two lanes wait for a bank. */
struct cuda_codebook {
	const uint64_t *entries;
	size_t copies;
};

struct cuda_span {
	uint8_t *state;
	uint32_t first, rows, position, kept, role;
	uint32_t pages; /* where its own start among the batch's */
	uint64_t seed;
	double temperature;
};

struct cuda_input {
	struct cuda_rows x, gate;
	const float *gain;
	const uint32_t *picks;
	uint32_t width, groups;
	float epsilon;
	uint32_t rows;
};

/* Input rows made ready by an earlier kernel. */
struct cuda_prepared {
	uint8_t *chunks; /* [rows][count][CHUNK_BYTES] */
	float *scales;   /* [rows][count], for each chunk's product */
	float *factors;  /* [rows], for the sum */
	uint32_t count, form;
};

struct cuda_job {
	struct cuda_matrix matrix;
	struct cuda_rows y;
	const float *bias;
	uint32_t activation, add;
	uint32_t first_part, parts; /* its outputs are shared among this many blocks, for each group of rows */
};

/* rows.cu */

struct rows_args {
	struct cuda_input input;
	struct cuda_rows y;
};

struct layer_norm_args {
	struct cuda_rows x, y;
	const float *gain, *shift;
	uint32_t width;
	float epsilon;
};

struct prepare_args {
	struct cuda_input input;
	struct cuda_prepared to;
};

enum { GIVEN_EMBEDDING = 1 << 30 }; /* plus an index, in place of a token */

struct embed_args {
	const uint8_t *table; /* as the file has it, in pinned memory like the next */
	const float *embeddings;
	const uint16_t *codebooks;
	const int32_t *tokens, *ids;
	struct cuda_rows y;
	uint32_t type, width;
	size_t row_bytes;
	uint32_t block_bytes; /* of 1024 values */
	float scale;
};

/* repack.cu */

struct repack_args {
	const uint8_t *from; /* whole tiles of rows, as the file has them */
	uint8_t *to;
	uint32_t type, ins, row_bytes, blocks;
};

/* product.cu */

enum { RING_DEPTH = 4, STAGED_ROWS = 4 };

struct product_args {
	struct cuda_input input;
	struct cuda_job jobs[BOLT_MAX_PRODUCTS];
	struct cuda_codebook codebook;
	uint32_t job_count, row_groups;
	uint32_t prefetch_bytes; /* of each block's weights, while the kernel before is still running */

	/* Bytes from the start of shared memory, where the codebook lies. */
	uint32_t rings, areas, area_bytes, scales, squares, factors, sums;
};

/* experts.cu, tiles.cu and fused.cu */

enum {
	PANEL = 2 * WARPS * TILE, /* outputs of a block */
	PANEL_ROWS = 64,
	FUSED_ROWS = 8,
	COMBINE_WIDTH = 64, /* outputs of a block of the weighted sum */
	ON_CPU = 1 << 30,   /* added to a route's expert */
};

/* Some of the routes to one expert: order[first] and on. */
struct cuda_item {
	struct cuda_matrix matrices[2]; /* up, down */
	uint32_t first, count;
};

struct cuda_routing {
	struct bolt_route *routes; /* [rows][top] */
	uint32_t *order;
	struct cuda_item *items;
	uint32_t *item_count;
	uint32_t top, item_rows;
};

struct cuda_router {
	struct cuda_rows logits;
	const float *bias;
	uint32_t expert_count, experts_per_token, normalizes;
	float scale;
};

struct route_args {
	struct prepare_args prepare;
	struct cuda_routing routing;
	struct cuda_router router;
	struct cuda_matrix first_up, first_down; /* the first entries of the two tables */
	const struct cuda_matrix *up, *down;     /* [count] */
	const struct cuda_span *spans;
	const uint32_t *span_of_row;
	struct bolt_route *host_routes; /* a second copy, or NULL */
	uint32_t *arrivals;
	uint32_t is_uniform; /* in each table all matrices have one type and scale, and are contiguous in VRAM */
	uint32_t routed;     /* the routes stand, and are only to be grouped for these matrices */
};

struct combine_args {
	struct cuda_routing routing;
	const struct cuda_matrix *down; /* NULL if all experts have down_scale */
	struct cuda_rows results;       /* [routes][parts] */
	struct cuda_rows from_cpu, y;
	uint32_t parts, width, add;
	float down_scale;
};

enum { TILES_DENSE, TILES_UP, TILES_DOWN };

struct tiles_args {
	struct cuda_prepared x, hidden;
	struct cuda_job jobs[BOLT_MAX_PRODUCTS]; /* for experts, the first one's `outs`, `y` and `parts` */
	struct cuda_routing routing;
	struct cuda_codebook codebook;
	uint32_t mode, job_count;
	size_t rows;
};

/* After the codebook: two stages of inputs with their scales, which later hold the hidden rows; then lists of rows. */
BOLT_INLINE uint32_t cuda_tiles_shared_bytes(uint32_t rows)
{
	return rows * (2 * CHUNK_BYTES + 4 * 4);
}

/* mamba.cu */

enum {
	SCAN_WIDTH = 64, /* of a head, for one block */
	SCAN_STATE = 128,
	SCAN_TAPS = 4,
	SCAN_ROWS = 8,
	SCAN_COLUMNS = 2 * SCAN_WIDTH + 2 * SCAN_STATE + 4,
	SCAN_SHARED_BYTES = SCAN_ROWS * SCAN_COLUMNS * 4,
	SAVE_CHANNELS = 4 * THREADS, /* of a block that updates the convolution history */
};

struct mamba_args {
	struct cuda_rows raw, gate, y;
	const float *taps, *conv_bias, *dt_bias, *a, *d;
	const struct cuda_span *spans;
	size_t state, drafts;
	struct bolt_mamba_shape shape;
	uint32_t channel_count; /* of the convolution */
};

/* attention.cu */

enum {
	STEP_KEYS = 32,
	WIDEST_HEAD = 128,
	MOST_SPLITS = 128,
	PARTIAL_FLOATS = WIDEST_HEAD + 4, /* the sums, the largest score, the total weight */
};

struct attention_args {
	struct cuda_rows q, k, v, y;
	uint8_t *cache; /* this layer's part of page 0; NULL for a ring */
	size_t page_bytes, ring_start, extent;
	const struct cuda_span *spans;
	const uint32_t *span_of_row, *pages;
	const float *sinks, *q_gain, *k_gain;
	double rope_log2_step; /* log2 of the ratio between the frequencies of adjacent pairs */
	float *partials;       /* [rows][heads][splits]; NULL for prompt rows, which are not split */
	uint32_t heads, kv_heads, width, window, two_way, eight_bits, has_rope, rope_adjacent;
	float epsilon;
	uint32_t first_row, end_row, first_span, splits, ring;
};

BOLT_INLINE uint32_t cuda_attention_stages(bool eight_bits)
{
	return eight_bits ? 3 : 2;
}

/* Keys and values, each row padded off the banks of the last; then their scales. */
BOLT_INLINE uint32_t cuda_attention_stage_bytes(uint32_t width, bool eight_bits)
{
	return 2 * STEP_KEYS * ((eight_bits ? width : 2 * width) + 16 + 4);
}

/* tokens.cuh */

enum {
	SLICE_RUN_TOKENS = 32,
	SLICE_BLOCK_TOKENS = 16 * THREADS, /* more if the vocabulary exceeds MAX_SLICE_BLOCKS such blocks */
	MAX_SLICE_BLOCKS = 32,
	MAX_SLICES = MAX_SLICE_BLOCKS * WARPS,
	RADIX_BIN_COUNT = 2048,
	TOKEN_SHARED_BYTES = 4 * RADIX_BIN_COUNT + 16 * THREADS + 128,
};

BOLT_INLINE uint32_t cuda_get_slice_block_count(uint32_t vocab_size)
{
	const uint32_t block_count = howmany(vocab_size, SLICE_BLOCK_TOKENS);

	return block_count < MAX_SLICE_BLOCKS ? block_count : (uint32_t)MAX_SLICE_BLOCKS;
}

struct __attribute__((aligned(16))) cuda_slice_summary {
	uint64_t max_key;     /* 0 for an empty slice */
	uint32_t second_bits; /* the high word of the second-largest key */
	float mass;           /* the sum of exp(logit - the slice's largest logit) */
};

/* sample.cu */

enum { SAMPLE_CANDIDATE_COUNT = 4 };

/* The token with the best Gumbel score in a slice.  Scores are for weight 1 at the slice's largest logit. */
struct __attribute__((aligned(16))) cuda_slice_winner {
	uint64_t key;
	float score, second_score;
};

/* The intermediate results of one draw. */
struct cuda_sample_records {
	struct cuda_slice_summary summaries[MAX_SLICES], raw_summaries[MAX_SLICES]; /* after and before the modifiers */
	struct cuda_slice_winner winners[MAX_SLICES];
	float masses[1 + SAMPLE_CANDIDATE_COUNT][MAX_SLICES]; /* the total, then the weight above each candidate */
};

struct cuda_draw {
	const float *logits;
	const struct bolt_adjustment *adjustments;
	const uint8_t *allowed;
	uint64_t key;
	uint32_t adjustment_count, logprobs, alternative_count, top_k;
	float temperature, top_p;
	double min_p;
};

struct cuda_drawn {
	struct bolt_choice choice, alternatives[BOLT_MAX_ALTERNATIVES];
};

struct sample_args {
	const struct cuda_draw *draws;
	struct cuda_drawn *drawn;
	float *adjusted;                     /* [draws][adjusted_stride] */
	struct cuda_sample_records *records; /* [draws] */
	uint32_t vocab_size, adjusted_stride;
};

/* exchange.cu */

enum { EXCHANGE_THREADS = 1024, MAX_SEGMENTS = 5 * BOLT_MAX_BATCHES + 3 };

/* A copy from pinned to device memory.  Offsets count 16-byte vectors through the concatenation of all segments. */
struct cuda_segment {
	void *destination;
	const void *source;
	uint32_t start_offset, end_offset;
};

/* A span or a draw that depends on links[link_index].  The pointers that do not apply are NULL. */
struct cuda_patch {
	struct cuda_span *span;
	int32_t *token;
	struct cuda_draw *draw;
	uint64_t seed; /* of the draw, like `position` */
	uint32_t position, link_index;
};

struct exchange_args {
	/* The previous pass's results, and their destinations in pinned memory. */
	const struct cuda_drawn *drawn;
	const int32_t *ids;
	int32_t *host_sampled, *host_ids;
	uint32_t draw_count, id_count;

	/* The next pass's tables.  Two of the segments fill `links` and `patches`. */
	const struct bolt_link *links;
	const struct cuda_patch *patches;
	uint32_t patch_count, vector_count;
	struct cuda_segment segments[MAX_SEGMENTS];
};

/* drafting.cu */

enum {
	BLOCK_COLUMNS = 4 * THREADS,
	NORM_SHARED_BYTES = 8 * WARPS,
	NODE_BLOCK_QUERIES = 4,
	NODE_ATTENTION_SHARED_BYTES = 4 * WARPS * (32 + 33),
	PATH_SHARED_BYTES = 8 * BOLT_NODES,
};

struct blend_args {
	struct cuda_input input;
	struct cuda_rows base, mix, y;
	const struct cuda_span *spans;
	const uint32_t *span_of_row;
	size_t add;
};

struct trail_args {
	struct cuda_rows x;
	const struct cuda_span *spans;
	const uint32_t *span_of_row;
	size_t state;
	uint32_t width, recall;
};

struct lattice_args {
	struct cuda_rows from[3], to[2];
	const float *vectors[4];
	int32_t *ids;
	struct cuda_slice_summary *summaries; /* [spans][BOLT_SLOTS][MAX_SLICES] */
	float *edge_scores;                   /* [spans][BOLT_SLOTS][previous rank][rank] */
	const struct cuda_span *spans;
	uint32_t width, heads, vocab;
	float epsilon;
	double scale;
};

#pragma GCC diagnostic pop

/* clang-format off */
#define CUDA_KERNELS(each) \
	each(rows) each(prepare) each(repack) each(product_8) each(product_16) each(tiles) each(fused_experts) \
	each(route) each(combine) each(scan) each(cache_rows) each(attend_64) each(attend_128) each(attend_64_8bit) \
	each(attend_128_8bit) each(merge_splits) each(draw) each(embed) each(blend_rows) each(trail_rows) \
	each(summarize_sample_slices) each(sum_candidate_masses) each(summarize_draft_logits) each(score_edges) \
	each(nominate) each(attend_nodes) each(pair_nodes) each(walk) each(foreign_product) each(foreign_tiles) \
	each(layer_norm) each(save_scan_inputs) each(exchange)
/* clang-format on */

#define CUDA_DECLARE(name) extern const struct cuda_kernel bolt_cuda_##name;
CUDA_KERNELS(CUDA_DECLARE)

#ifdef __cplusplus
}
#endif
