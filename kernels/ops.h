/*
 * All that the model and the engine know about a device.
 *
 * A pass is begin(), a fixed list of operations, and end().  begin() hands over the batch; no operation takes a row
 * count or a position of its own, so the list is the same for every batch and a back end may record and replay it.
 * A pass may go on to other batches, each with its begin(), and nothing has to come back to the host between them.
 * A pass allocates no buffer, and only its end() reports a failure.  A GPU also runs passes asynchronously: see
 * submit().
 *
 * What an operation gives a row depends on that row, on its sequence's past and on its role, and on nothing else: not
 * on the other rows, the size of the batch or the number of threads.
 */
#pragma once

#include "base/blocks.h"

enum {
	BOLT_PAGE_TOKENS = 64,    /* positions in a page of the attention cache */
	BOLT_MAX_DRAFT_ROWS = 32, /* provisional rows of one sequence in a pass */
	BOLT_MAX_PRODUCTS = 3,    /* matrices in one product() */
	BOLT_MAX_TOP = 64,        /* experts that one row goes to */
	BOLT_MAX_TAPS = 8,        /* of the convolution */
	BOLT_WIDTH_UNIT = 16,     /* the width of a head, Mamba or attention, is a multiple of this */
	BOLT_MAX_HEAD_WIDTH = 256,
	BOLT_MAX_ALTERNATIVES = 20,
	BOLT_MAX_STAGED = 8,
	BOLT_EMBEDDED = -1,            /* in place of a token: the row is the batch's next embedding */
	BOLT_MAX_BATCHES = 4,          /* in a pass */
	BOLT_MAX_IN_FLIGHT = 2,        /* passes between submit() and wait() */
	BOLT_MAX_STOP_TOKENS = 8,      /* of a link */
	BOLT_LAST_SAMPLED = INT32_MIN, /* as a linked span's first token: the one sampled from the last accepted row */
};

/* In place of a token: element i of the batch's `ids`.  The same sum turns that back into i. */
#define BOLT_INDIRECT(i) (-2 - (int32_t)(i))

struct bolt_device;
struct bolt_buffer; /* memory on a device, opaque to all but its back end */
struct bolt_placed; /* likewise, what a back end knows of a matrix */

/* Rows of float32 in a buffer.  Both numbers count floats, and are multiples of 4 except for logits. */
struct bolt_rows {
	struct bolt_buffer *buffer;
	size_t offset, stride;
};

enum bolt_place { BOLT_HOST, BOLT_DEVICE };

/* y[outs] = scale * W[outs][ins] x[ins].  `data` is the file's bytes. */
struct bolt_matrix {
	const void *data;
	enum bolt_type type;
	enum bolt_place place;
	uint32_t outs, ins;
	float scale;
	bool repack; /* the CPU may keep a copy that is quicker to use; its place() clears this if it does not */
	const struct bolt_placed *placed;
	const void *in_scales, *out_scales; /* EXL3's, in halves; a table has only the first, its signs */
};

/* Of any matrix that is stored by rows, times its scale. */
static inline void bolt_matrix_row(float *to, const struct bolt_matrix *m, size_t row)
{
	const char *from = (const char *)m->data + row * bolt_type_bytes(m->type, m->ins);

	if (m->type > BOLT_EXL3_ROWS)
		bolt_exl3_row(m->type, to, from, m->in_scales, m->ins);
	else
		bolt_type_decode(m->type, to, from, m->ins);
	for (size_t i = 0; i < m->ins; i++)
		to[i] *= m->scale;
}

static inline size_t bolt_matrix_bytes(const struct bolt_matrix *m)
{
	return bolt_type_bytes(m->type, (size_t)m->outs * m->ins);
}

enum bolt_role {
	BOLT_PROMPT,
	BOLT_REPLY,
	BOLT_DRAFT, /* reply rows that leave the recurrent state as it was; a later span's `kept` accepts some */
};

/* Some rows of one sequence.  The spans of a batch follow each other without gaps. */
struct bolt_span {
	uint32_t first, rows;
	uint32_t position; /* of the first row in its sequence */
	uint32_t kept;     /* draft rows of the last pass, folded into the state before these */
	enum bolt_role role;
	size_t state;          /* where the sequence's recurrent state starts in the pool, in bytes */
	const uint32_t *pages; /* its pages in the pool, enough for position + rows */
	float temperature;     /* of its draws, which a walk anticipates */
	uint64_t seed;
	uint32_t link; /* 1 + an index into the pass's links; 0 if `position` and `kept` are final */
};

/* It lives in host memory and stays unchanged until end(). */
struct bolt_batch {
	uint32_t rows, span_count, pick_count;
	const struct bolt_span *spans;
	const int32_t *tokens;   /* [rows] */
	const float *embeddings; /* one row for each BOLT_EMBEDDED */
	const uint32_t *picks;   /* the rows whose logits are wanted */
	struct bolt_buffer *pool;
	size_t page_bytes;
	const struct bolt_buffer *ids; /* int32 */
};

/* What a product multiplies: x, times silu(gate) if there is one, then an RMS norm of each group if there is a gain. */
struct bolt_input {
	struct bolt_rows x, gate;
	const struct bolt_buffer *gain;
	uint32_t groups;
	float epsilon;
	bool picked; /* only the batch's picks, giving one output row each */
	bool coarse; /* it may be rounded to BF16 for a matrix of that type */
};

enum bolt_activation { BOLT_LINEAR, BOLT_RELU2, BOLT_SILU, BOLT_GELU };

/* y = activation(matrix input + bias), or y += that. */
struct bolt_output {
	const struct bolt_matrix *matrix;
	const struct bolt_buffer *bias; /* or NULL */
	enum bolt_activation activation;
	bool add;
	struct bolt_rows y;
};

/* y = (x - its mean) / its deviation * gain + shift */
struct bolt_layer_norm {
	struct bolt_rows x, y;
	const struct bolt_buffer *gain, *shift;
	uint32_t width; /* a multiple of BOLT_WIDTH_UNIT */
	float epsilon;
};

struct bolt_mamba_shape {
	uint32_t heads, head_width, state_width, groups, taps;
};

/* The convolution and the scan of Mamba-2, times silu(gate). */
struct bolt_mamba {
	struct bolt_mamba_shape shape;
	struct bolt_rows raw;                /* x [heads][head_width], B and C [groups][state_width], dt [heads] */
	struct bolt_rows gate, y;            /* [heads][head_width] */
	const struct bolt_buffer *taps;      /* [taps][channels], oldest first */
	const struct bolt_buffer *conv_bias; /* [channels] */
	const struct bolt_buffer *dt_bias, *a, *d; /* [heads] */
	size_t state, drafts; /* bytes from the start of a sequence's state to this layer's two parts of it */
};

static inline size_t bolt_mamba_inner(const struct bolt_mamba_shape *s)
{
	return (size_t)s->heads * s->head_width;
}

static inline size_t bolt_mamba_channels(const struct bolt_mamba_shape *s)
{
	return bolt_mamba_inner(s) + 2 * (size_t)s->groups * s->state_width;
}

/* The scan's state and the convolution's history.  All zeros is the start of a sequence. */
static inline size_t bolt_mamba_state_bytes(const struct bolt_mamba_shape *s)
{
	return roundup(bolt_mamba_inner(s) * s->state_width + (s->taps - 1) * bolt_mamba_channels(s), 4) *
	       sizeof(float);
}

/* One saved draft row. */
static inline size_t bolt_mamba_row_bytes(const struct bolt_mamba_shape *s)
{
	return (bolt_mamba_channels(s) + s->heads) * sizeof(float);
}

/* Adds k and v to the cache, and attends to it, unless there are no heads.  q and k may be overwritten. */
struct bolt_attention {
	uint32_t heads, kv_heads, width;
	struct bolt_rows q, k, v, y;
	size_t cache;                    /* bytes from the start of a page to this layer's part */
	float rope_base;                 /* 0 for no rotation */
	bool rope_adjacent;              /* it turns neighbours, not elements half a head apart */
	uint32_t window;                 /* a row sees this many positions up to its own; 0 for all */
	bool two_way;                    /* a row also sees the later rows of its span */
	const struct bolt_buffer *sinks; /* [heads] scores that take weight and have no value; or NULL */
	const struct bolt_buffer *q_gain,
	        *k_gain; /* [width]: an RMS norm of each head, before it turns; or both NULL */
	float epsilon;
	/* If not 0, the cache is a ring of this many parts of pages, in 16 bits, and `cache` counts from the span's
	 * state. */
	uint32_t ring;
	/* If not 0, nothing is added, and every row sees the first so many positions.  There is then one span, and a
	 * key head for each head. */
	uint32_t extent;
};

/* A layer's part of a page: halves, or bytes with a float32 scale for each head. */
BOLT_INLINE size_t bolt_attention_page_bytes(uint32_t kv_heads, uint32_t width, bool eight_bits)
{
	return 2 * (size_t)kv_heads * BOLT_PAGE_TOKENS *
	       (eight_bits ? width + sizeof(float) : width * sizeof(uint16_t));
}

/*
 * y = the sum, over the `top` experts with the largest sigmoid(logits) + bias, of weight * down relu2(up x).  A weight
 * is scale * sigmoid(logits), divided by the chosen sigmoids' sum if `normalise`.  A tie goes to the lower index.
 */
struct bolt_experts {
	uint32_t count, top;
	float scale;
	bool normalise;
	bool add;                /* y += the sum; y may then be the input */
	struct bolt_input input; /* of one group, and not picked */
	struct bolt_rows logits, y;
	const struct bolt_buffer *bias;
	const struct bolt_matrix *up, *down; /* [count], all of one shape; an expert's two have one place */
};

struct bolt_route {
	uint32_t expert;
	float weight;
};

#define BOLT_LEAST_TEMPERATURE 1e-6f /* any lower counts as 0 */

/* The filters apply in this order, after the temperature. */
struct bolt_sampling {
	float temperature; /* 0 takes the largest logit, and the lowest id of equals */
	uint32_t top_k;    /* 0 for all */
	float top_p, min_p;
	uint64_t seed;
};

/* At most one for each token.  A positive logit is divided by `penalty` and a negative one multiplied; then `bias` is
 * added. */
struct bolt_adjustment {
	int32_t token;
	float penalty, bias;
};

struct bolt_choice {
	int32_t token;
	float logprob; /* under the model's own distribution, before any adjustment or filter */
};

/* One token to be drawn: the arg-max of logit / temperature plus Gumbel noise keyed on seed, position and token. */
struct bolt_draw {
	uint32_t row, position;
	struct bolt_sampling sampling;
	const struct bolt_adjustment *adjustments;
	size_t adjustment_count;
	const uint8_t *allowed; /* a bit for each token, lowest first; or NULL */
	bool logprobs;
	uint32_t alternative_count;
	struct bolt_choice *alternatives; /* receives the likeliest tokens, if `logprobs` */
	struct bolt_choice drawn;         /* token -1 if the logits are not finite or nothing is allowed */
	uint32_t link;                    /* as in a span, for `position` */
};

/*
 * A span of the previous pass, whose result the host has not seen.  The spans and draws that refer to it are filled in
 * as if all its rows were accepted.  The device subtracts the rejected rows from their `position` and a nonzero `kept`.
 */
struct bolt_link {
	uint32_t first_row, row_count, stop_token_count;
	int32_t tokens[BOLT_MAX_DRAFT_ROWS]; /* of its rows; may be BOLT_INDIRECT() */
	int32_t stop_tokens[BOLT_MAX_STOP_TOKENS];
};

/*
 * Counts the rows up to the first whose sampled token is a stop token or differs from the next row's token.  `sampled`
 * has a token for each row of the link's pass, and `ids` is that pass's.  With no `sampled`, all rows are accepted.
 */
BOLT_INLINE uint32_t bolt_link_count_accepted(const struct bolt_link *link, const int32_t *sampled, const int32_t *ids)
{
	for (uint32_t count = 1; sampled && count < link->row_count; count++) {
		const int32_t token = sampled[link->first_row + count - 1], draft = link->tokens[count];
		bool is_last = token != (draft < 0 ? ids[BOLT_INDIRECT(draft)] : draft);
		for (uint32_t i = 0; i < link->stop_token_count; i++)
			is_last |= token == link->stop_tokens[i];
		if (is_last)
			return count;
	}
	return link->row_count;
}

/* The inputs and outputs of an asynchronous pass, other than its batches. */
struct bolt_submission {
	const struct bolt_link *links; /* at most one for each span of the previous pass */
	size_t link_count;
	struct bolt_rows logits;
	const struct bolt_draw *draws; /* none, or one for each row; without adjustments, mask or logprobs */
	size_t draw_count;
	const struct bolt_buffer *ids; /* int32 [id_count], which wait() returns */
	size_t id_count;
};

/* Largest first; of equals, the lowest id.  Whatever the logits, the ids are tokens. */
static inline void bolt_largest_logits(int32_t *ids, uint32_t count, const float *logits, uint32_t vocab)
{
	for (uint32_t token = 0; token < vocab; token++) {
		uint32_t at = MIN(token, count);
		for (; at > 0 && logits[token] > logits[ids[at - 1]]; at--)
			if (at < count)
				ids[at] = ids[at - 1];
		if (at < count)
			ids[at] = (int32_t)token;
	}
}

BOLT_INLINE uint64_t bolt_draw_key(uint64_t seed, uint32_t position)
{
	return bolt_mix(bolt_mix(seed + 0x9e3779b97f4a7c15) + position);
}

/* The noise is -log(-log(u)), where u is bolt_unit() of these. */
BOLT_INLINE uint64_t bolt_draw_bits(uint64_t key, uint32_t token)
{
	return bolt_mix(key + (token + 1) * (uint64_t)0x9e3779b97f4a7c15);
}

/* In drafting.h. */
struct bolt_blend;
struct bolt_trail;
struct bolt_lattice;

/* The most that any pass will ask for.  A back end sizes its scratch memory from this. */
struct bolt_limits {
	uint32_t rows, spans, draft_rows;
	uint32_t threads;
	uint32_t pages;       /* of all the spans together */
	uint32_t hidden, ins; /* of the embedding, and of any matrix */
	uint32_t vocab, experts, top, expert_width, expert_ins, attention_heads, attention_width;
	struct bolt_mamba_shape mamba;
	bool eight_bit_cache;
	bool host_experts; /* some have their place in host memory */
	size_t bytes;      /* that alloc() and place() will take in all; 0 if that is not known */
};

struct bolt_ops {
	const char *name;
	size_t overhead; /* bytes of the device's memory that the program or the driver takes */

	/* These three need no device: a refusal of what it cannot run, what open() takes, and what place() does. */
	int (*check)(const struct bolt_limits *limits, struct bolt_error *e);
	size_t (*scratch_bytes)(const struct bolt_limits *limits);
	size_t (*matrix_bytes)(const struct bolt_matrix *m);
	/* Nor does this: the bytes a second that its memory gives, measured on a buffer of this size; or 0. */
	double (*bandwidth)(size_t bytes, uint32_t threads);
	/* `variant` names a set of the CPU's kernels; NULL is the fastest that works here. */
	struct bolt_device *(*open)(const struct bolt_limits *limits, const char *variant, struct bolt_error *e);
	void (*close)(struct bolt_device *device);

	/* Buffers last until close().  If zero() or write() fails, so does the next call that can. */
	struct bolt_buffer *(*alloc)(struct bolt_device *device, size_t bytes, struct bolt_error *e);
	void (*zero)(struct bolt_device *device, struct bolt_buffer *to, size_t offset, size_t bytes);
	void (*write)(struct bolt_device *device, struct bolt_buffer *to, size_t offset, const void *from,
	              size_t bytes);
	int (*read)(struct bolt_device *device, void *to, const struct bolt_buffer *from, size_t offset, size_t bytes,
	            struct bolt_error *e);
	/* Makes matrices resident where their `place` says, in any form that loses nothing. */
	int (*place)(struct bolt_device *device, struct bolt_matrix *matrices, size_t count, struct bolt_error *e);
	/* Makes the one table of embed() readable.  It stays in host memory. */
	int (*place_table)(struct bolt_device *device, const struct bolt_matrix *table, struct bolt_error *e);
	/*
	 * Puts a matrix in a buffer, for the products that follow, until BOLT_MAX_STAGED more have been staged.  NULL
	 * for a device that reads host memory.
	 */
	void (*stage)(struct bolt_device *device, struct bolt_matrix *m, struct bolt_buffer *to, size_t offset);

	void (*begin)(struct bolt_device *device, const struct bolt_batch *batch);
	/* y = the row of `table` that each token names.  Only one batch of a pass may have embeddings. */
	void (*embed)(struct bolt_device *device, struct bolt_rows y, const struct bolt_matrix *table);
	void (*copy)(struct bolt_device *device, struct bolt_rows y, struct bolt_rows x, uint32_t width);
	void (*product)(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
	                size_t count);
	void (*layer_norm)(struct bolt_device *device, const struct bolt_layer_norm *op);
	void (*mamba)(struct bolt_device *device, const struct bolt_mamba *op);
	void (*attention)(struct bolt_device *device, const struct bolt_attention *op);
	void (*experts)(struct bolt_device *device, const struct bolt_experts *op);
	void (*blend)(struct bolt_device *device, const struct bolt_blend *op);
	void (*trail)(struct bolt_device *device, const struct bolt_trail *op);
	void (*lattice)(struct bolt_device *device, const struct bolt_lattice *op);
	int (*end)(struct bolt_device *device, struct bolt_error *e);

	/* After the last operation of a pass, before or after end().  It leaves the logits as they are. */
	int (*sample)(struct bolt_device *device, struct bolt_rows logits, struct bolt_draw *draws, size_t count,
	              struct bolt_error *e);

	/*
	 * An asynchronous pass is start_submission(), its batches, and submit() in place of sample() and end().  It has
	 * no prompt rows, embeddings or experts in host memory, and no buffer is accessed before submit().  wait()
	 * blocks until the oldest pass in flight is complete, and returns a token for each of its draws, and its ids.
	 * All three are NULL on the CPU.
	 */
	void (*start_submission)(struct bolt_device *device);
	void (*submit)(struct bolt_device *device, const struct bolt_submission *submission);
	int (*wait)(struct bolt_device *device, int32_t *sampled, int32_t *ids, struct bolt_error *e);
};

enum { BOLT_MAX_PERSISTENT_ROWS = 16 };

/* The bits for the row counts from min_row_count to max_row_count, which is at most BOLT_MAX_PERSISTENT_ROWS. */
static inline uint32_t bolt_get_row_mask(uint32_t min_row_count, uint32_t max_row_count)
{
	return (2u << max_row_count) - (1u << min_row_count);
}

/* A GPU runs a pass without prompt rows as a graph of kernels, or as one persistent kernel.  Both give the same bits.
 */
struct bolt_executor {
	uint32_t persistent_row_mask; /* bit n selects the persistent kernel for passes of n rows, where it can run them
	                               */
	bool is_automatic;            /* the device's user is to compare the executors, and set the mask */
	bool has_valid_timing;        /* false on the emulator */
	bool has_failed;              /* a launch was refused or timed out, which has cleared the mask */
	uint64_t persistent_pass_count; /* launched so far */
};

enum { BOLT_MAX_PROFILE_LABELS = 64 };

/* Receives the time that a GPU spends on the operations of passes without prompt rows.  Such passes then synchronize.
 */
struct bolt_pass_profile {
	uint32_t label; /* of the operations that follow */
	double seconds[BOLT_MAX_PROFILE_LABELS];
};

/* The start of every back end's own structure. */
struct bolt_device {
	const struct bolt_ops *ops;
	const char *variant;
	struct bolt_executor executor;
	struct bolt_pass_profile *profile; /* or NULL */
};

extern const struct bolt_ops bolt_cpu_ops;

/* Whether that variant has any use for a matrix's `repack`. */
bool bolt_cpu_repacks(const char *variant);

struct bolt_card {
	char name[64];
	size_t memory; /* free, counting the driver's overhead as free */
	bool unified;  /* its memory is the system's */
};

/* The operations of the first CUDA card; or NULL, with the reason.  With no `card` none is looked for. */
const struct bolt_ops *bolt_cuda_find(struct bolt_card *card, struct bolt_error *e);
