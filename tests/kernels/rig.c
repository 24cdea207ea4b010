#include "tests/kernels/rig.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/machine.h"
#include "model/standin.h"

enum { GUARD = 4, JOINED_CALLS = 32 };
static const float guard_value = -12345;

void rig_open(struct rig *rig, struct bolt_limits limits)
{
	struct bolt_error e;

	if (rig->device)
		rig->ops->close(rig->device);
	limits.spans = MAX(limits.spans, 1u);
	limits.threads = limits.threads ? limits.threads : bolt_machine_threads();
	assert_ok(rig->device = rig->ops->open(&limits, rig->variant, &e), e);
	rig->min_persistent_pass_count = 0;
	if (rig->executor != EXECUTOR_DEFAULT)
		rig->device->executor.persistent_row_mask =
		        rig->executor == EXECUTOR_PERSISTENT ? bolt_get_row_mask(1, BOLT_MAX_PERSISTENT_ROWS) : 0;
}

void rig_compare_executors(struct rig *rig, void (*check)(struct rig *))
{
	const uint64_t seed = test_seed;
	uint64_t hashes[EXECUTOR_PERSISTENT + 1];

	for (enum rig_executor executor = EXECUTOR_GRAPH; executor <= EXECUTOR_PERSISTENT; executor++) {
		test_seed = seed;
		rig->executor = executor;
		rig->download_hash = 0;
		check(rig);
		hashes[executor] = rig->download_hash;
	}
	assert_that(hashes[EXECUTOR_GRAPH] == hashes[EXECUTOR_PERSISTENT], "the executors' results differ");
}

static size_t bytes_of(struct mirror m)
{
	return m.rows * m.device.stride * sizeof *m.host;
}

struct mirror rig_rows(struct rig *rig, size_t rows, size_t width, double low, double high)
{
	struct mirror m = { NULL, rows, width, { .stride = roundup(width, 4) + GUARD } };
	struct bolt_error e;

	m.host = test_memory(bytes_of(m), 1);
	for (size_t i = 0; i < rows * m.device.stride; i++)
		m.host[i] = i % m.device.stride < width ? (float)random_between(low, high) : guard_value;
	assert_ok(m.device.buffer = rig->ops->alloc(rig->device, bytes_of(m), &e), e);
	rig_upload(rig, m);
	return m;
}

void rig_upload(struct rig *rig, struct mirror m)
{
	rig->ops->write(rig->device, m.device.buffer, 0, m.host, bytes_of(m));
}

struct mirror rig_download(struct rig *rig, struct mirror m)
{
	struct bolt_error e;

	m.host = test_memory(bytes_of(m), 1);
	assert_ok(rig->ops->read(rig->device, m.host, m.device.buffer, 0, bytes_of(m), &e) == 0, e);
	for (size_t row = 0; row < m.rows; row++)
		for (size_t i = m.width; i < m.device.stride; i++)
			assert_that(row_of(m, row)[i] == guard_value, "a write went past the end of row %zu", row);
	if (rig->executor != EXECUTOR_DEFAULT)
		rig->download_hash = XXH3_64bits_withSeed(m.host, bytes_of(m), rig->download_hash);
	return m;
}

struct bolt_rows rig_from(struct mirror m, size_t first)
{
	return (struct bolt_rows){ m.device.buffer, first * m.device.stride, m.device.stride };
}

struct bolt_matrix *random_matrices(enum bolt_type type, uint32_t outs, uint32_t ins, size_t count)
{
	const size_t bytes =
	        bolt_type_bytes(type, (size_t)outs * ins) + (bolt_is_exl3(type) ? 2 * ((size_t)outs + ins) : 0);
	struct bolt_matrix *m = test_memory(count, sizeof *m);
	char *data = (char *)test_memory(count * bytes + 2 + (bolt_community(type).weights ? BOLT_OVERREAD : 0), 1) + 2;

	for (size_t i = 0; i < count; i++)
		m[i] = bolt_random_matrix(data + i * bytes, type, outs, ins, 1 / sqrtf((float)ins), &test_seed);
	return m;
}

struct bolt_matrix *rig_place(struct rig *rig, struct bolt_matrix *matrices, size_t count)
{
	struct bolt_error e;

	assert_ok(rig->ops->place(rig->device, matrices, count, &e) == 0, e);
	return matrices;
}

static void rotate(double *x, size_t count)
{
	for (double *run = x, turned[BOLT_EXL3_RUN]; run < x + count; run += BOLT_EXL3_RUN) {
		for (unsigned i = 0; i < BOLT_EXL3_RUN; i++) {
			turned[i] = 0;
			for (unsigned j = 0; j < BOLT_EXL3_RUN; j++)
				turned[i] += (__builtin_parity(i & j) ? -run[j] : run[j]) / sqrt(BOLT_EXL3_RUN);
		}
		memcpy(run, turned, sizeof turned);
	}
}

static void reference_exl3(const struct bolt_matrix *m, const double *x, double *y, double *slack)
{
	float *scales = test_memory((size_t)m->ins + m->outs, sizeof *scales);
	double *turned = test_memory(m->ins, sizeof *turned), size = 0;

	bolt_type_decode(BOLT_F16, scales, m->in_scales, m->ins);
	bolt_type_decode(BOLT_F16, scales + m->ins, m->out_scales, m->outs);
	for (size_t i = 0; i < m->ins; i++)
		size = hypot(size, turned[i] = x[i] * scales[i]);
	rotate(turned, m->ins);
	memset(y, 0, m->outs * sizeof *y);
	for (size_t i = 0; i < m->ins; i++) {
		for (size_t out = 0; out < m->outs; out++) {
			const size_t tile = i / 16 * (m->outs / 16) + out / 16;
			y[out] +=
			        turned[i] *
			        bolt_exl3_weight(m->type, (const char *)m->data + bolt_type_bytes(m->type, 256 * tile),
			                         i % 16, out % 16);
		}
	}
	rotate(y, m->outs);
	for (size_t out = 0; out < m->outs; out++) {
		y[out] *= scales[m->ins + out];
		slack[out] = fabsf(scales[m->ins + out]) * size * sqrt(m->ins) / 127;
	}
}

void reference_product(const struct bolt_matrix *m, const double *x, double *y, double *slack)
{
	float *w = test_memory(m->ins, sizeof *w);
	double *step = test_memory(howmany(m->ins, 32), sizeof *step);

	if (bolt_is_exl3(m->type)) {
		reference_exl3(m, x, y, slack);
		return;
	}
	for (size_t i = 0; i < m->ins; i++)
		step[i / 32] = fmax(step[i / 32], fabs(x[i]) / 127);
	for (size_t out = 0; out < m->outs; out++) {
		bolt_type_decode(m->type, w, (const char *)m->data + bolt_type_bytes(m->type, out * m->ins), m->ins);
		y[out] = slack[out] = 0;
		for (size_t i = 0; i < m->ins; i++) {
			y[out] += m->scale * x[i] * w[i];
			slack[out] += m->scale * step[i / 32] / 2 * fabsf(w[i]);
		}
	}
}

/* The first batch of a pass selects the executor.  The drafter's BOLT_NODES rows likewise follow a smaller batch. */
static void add_leading_batch(struct rig *rig)
{
	static const struct bolt_span span = { .rows = 1, .role = BOLT_REPLY };
	static const struct bolt_batch batch = { .rows = 1, .span_count = 1, .spans = &span };
	const struct mirror rows = rig_rows(rig, 2, 4, 0, 0);

	rig->ops->begin(rig->device, &batch);
	rig->ops->copy(rig->device, rig_from(rows, 1), rows.device, 4);
}

void rig_begin(struct rig *rig, struct bolt_span span, struct bolt_buffer *pool, size_t page_bytes)
{
	static struct bolt_span only;
	static struct bolt_batch batch;

	if (rig->in_pass)
		return;
	rig->in_pass = true;
	if (rig->executor != EXECUTOR_DEFAULT && span.rows == BOLT_NODES && !pool) {
		add_leading_batch(rig);
		span.role = BOLT_REPLY;
		rig->min_persistent_pass_count++;
	}
	rig->min_persistent_pass_count +=
	        span.role != BOLT_PROMPT && span.rows && span.rows <= BOLT_MAX_PERSISTENT_ROWS;
	only = span;
	batch = (struct bolt_batch){
		.rows = span.rows, .span_count = 1, .spans = &only, .pool = pool, .page_bytes = page_bytes
	};
	rig->ops->begin(rig->device, &batch);
}

void rig_end(struct rig *rig)
{
	struct bolt_error e;

	if (rig->joined)
		return;
	rig->in_pass = false;
	assert_ok(rig->ops->end(rig->device, &e) == 0, e);
	if (rig->executor == EXECUTOR_PERSISTENT)
		assert_that(rig->device->executor.persistent_pass_count >= rig->min_persistent_pass_count,
		            "the persistent kernel did not run a decode-phase pass");
}

/* Every joined pass has the same rounds, so that it can be replayed. */
static size_t run_calls(struct rig *rig, void (*run)(struct rig *, void *, size_t), void *context, size_t round)
{
	if (!on_card(rig)) {
		run(rig, context, round);
		return 1;
	}
	for (size_t i = 0; i < JOINED_CALLS; i++) {
		rig->joined = i + 1 < JOINED_CALLS;
		run(rig, context, i);
	}
	return JOINED_CALLS;
}

void rig_time(struct rig *rig, const char *label, size_t rows, double madds, double bytes,
              void (*run)(struct rig *, void *, size_t), void *context)
{
	size_t rounds = 0;
	double best = INFINITY;

	for (int trial = 0; trial < 4; trial++) {
		double start = bolt_now(), seconds;
		size_t first = rounds;
		do
			rounds += run_calls(rig, run, context, rounds);
		while ((seconds = bolt_now() - start) < 0.08);
		best = fmin(best, seconds / (double)(rounds - first));
	}
	printf("%-7s %-28s %5zu %10.1f %9.1f %7.1f\n", rig->name, label, rows, best * 1e6, madds / best / 1e9,
	       bytes / best / 1e9);
	fflush(stdout);
}
