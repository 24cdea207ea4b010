/*
 * The kernel harness.  Each family of operations has a check, against float64 arithmetic written out here, and a timing
 * at Bolt's sizes.  Both reach the device through ops.h alone, and both run on every variant that this machine has.
 */
#pragma once

#include <math.h>

#include "kernels/drafting.h"
#include "kernels/ops.h"
#include "tests/support.h"

enum rig_executor { EXECUTOR_DEFAULT, EXECUTOR_GRAPH, EXECUTOR_PERSISTENT };

struct rig {
	const struct bolt_ops *ops;
	const char *name, *variant;
	bool rounds_inputs; /* to 8 bits, before a quantised matrix */
	struct bolt_device *device;
	bool in_pass, joined; /* passes are being run together as one */

	/* For rig_compare_executors(). */
	enum rig_executor executor;
	uint64_t download_hash, min_persistent_pass_count;
};

static inline bool on_card(const struct rig *rig)
{
	return rig->ops != &bolt_cpu_ops;
}

/* The same rows on the host and on the device, with a guard after each. */
struct mirror {
	float *host;
	size_t rows, width;
	struct bolt_rows device;
};

static inline float *row_of(struct mirror m, size_t row)
{
	return m.host + row * m.device.stride;
}

/* Closes the device that was open before. */
void rig_open(struct rig *rig, struct bolt_limits limits);

/* Uniform between low and high.  After changing the host's copy, upload it. */
struct mirror rig_rows(struct rig *rig, size_t rows, size_t width, double low, double high);
void rig_upload(struct rig *rig, struct mirror m);
/* A new host copy of what the device has.  It checks the guards. */
struct mirror rig_download(struct rig *rig, struct mirror m);
/* Rows from `first` on. */
struct bolt_rows rig_from(struct mirror m, size_t first);

/* Random matrices, side by side at an odd address, that keep the RMS of an input.  They are yet to be placed. */
struct bolt_matrix *random_matrices(enum bolt_type type, uint32_t outs, uint32_t ins, size_t count);
struct bolt_matrix *rig_place(struct rig *rig, struct bolt_matrix *matrices, size_t count);
/* y = m x; `slack` gets the most that rounding x to 8 bits could move each y. */
void reference_product(const struct bolt_matrix *m, const double *x, double *y, double *slack);

/* Starts a pass over one span.  The batch lasts until the next. */
void rig_begin(struct rig *rig, struct bolt_span span, struct bolt_buffer *pool, size_t page_bytes);
void rig_end(struct rig *rig);

/*
 * Runs `check` under each executor of a GPU, with the same seed, and requires the same bits from every rig_download().
 * The persistent kernel must run each decode-phase pass of up to BOLT_MAX_PERSISTENT_ROWS rows, and each of BOLT_NODES.
 */
void rig_compare_executors(struct rig *rig, void (*check)(struct rig *));

/* The role that a batch of so many rows would have. */
static inline enum bolt_role timed_role(uint32_t rows)
{
	return rows == 1 ? BOLT_REPLY : rows <= BOLT_MAX_DRAFT_ROWS ? BOLT_DRAFT : BOLT_PROMPT;
}

#define assert_near(got, want, limit, what, ...)                                                                \
	assert_that(fabs((got) - (want)) <= (limit), what ": got %.9g, expected %.9g within %.3g", __VA_ARGS__, \
	            (double)(got), (double)(want), (double)(limit))

/*
 * Calls run(context, round) again and again, and prints the rates that one call's `madds` and `bytes` come to.  On a
 * card the passes of many calls become one, as the layers of a model are, and have the first one's span.
 */
void rig_time(struct rig *rig, const char *label, size_t rows, double madds, double bytes,
              void (*run)(struct rig *, void *, size_t), void *context);

/* A "wide" check has Bolt's own widths. */
void check_products(struct rig *rig), check_wide_products(struct rig *rig), time_products(struct rig *rig);
void check_types(struct rig *rig), time_types(struct rig *rig), check_exl3(struct rig *rig);
void check_mamba(struct rig *rig), check_wide_mamba(struct rig *rig), time_mamba(struct rig *rig);
void check_attention(struct rig *rig), check_wide_attention(struct rig *rig), time_attention(struct rig *rig);
void check_experts(struct rig *rig), check_wide_experts(struct rig *rig), time_experts(struct rig *rig);
void check_sampler(struct rig *rig), check_wide_sampler(struct rig *rig), time_sampler(struct rig *rig);
void check_decode_matmuls(struct rig *rig), check_decode_experts(struct rig *rig);
void check_decode_mamba(struct rig *rig), check_decode_attention(struct rig *rig);
void check_drafter(struct rig *rig), check_wide_drafter(struct rig *rig);
