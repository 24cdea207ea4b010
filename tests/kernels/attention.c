#include <stdio.h>

#include "tests/kernels/rig.h"

struct layer {
	struct bolt_attention op;
	struct mirror q, k, v, y, sinks;
	const double *rotated_q, *rotated_k;
	struct bolt_buffer *pool;
	uint32_t *pages;
	size_t page_bytes;
	struct bolt_span timed;
};

static double *rotated(const struct bolt_attention *op, struct mirror m)
{
	double *out = test_memory(m.rows * m.width, sizeof *out);
	size_t half = op->width / 2;

	for (size_t row = 0; row < m.rows; row++) {
		for (size_t pair = 0; pair < m.width / 2; pair++) {
			size_t i = pair % half, a = pair / half * op->width + (op->rope_adjacent ? 2 * i : i),
			       b = a + (op->rope_adjacent ? 1 : half);
			double angle =
			        op->rope_base > 0 ? (double)row * pow(op->rope_base, -(double)i / (double)half) : 0;
			out[row * m.width + a] = row_of(m, row)[a] * cos(angle) - row_of(m, row)[b] * sin(angle);
			out[row * m.width + b] = row_of(m, row)[a] * sin(angle) + row_of(m, row)[b] * cos(angle);
		}
	}
	return out;
}

/* The pages are scattered, and start full of NaN. */
static struct layer make_layer(struct rig *rig, struct bolt_attention op, uint32_t rows, uint32_t positions,
                               uint32_t threads, bool eight_bits)
{
	size_t pages = howmany(positions, BOLT_PAGE_TOKENS);
	struct layer l = { op, .page_bytes = op.cache + bolt_attention_page_bytes(op.kv_heads, op.width, eight_bits) };
	struct bolt_error e;

	rig_open(rig, (struct bolt_limits){ .rows = rows,
	                                    .threads = threads,
	                                    .attention_heads = op.heads,
	                                    .attention_width = op.width,
	                                    .pages = (uint32_t)pages,
	                                    .eight_bit_cache = eight_bits });
	l.q = rig_rows(rig, rows, (size_t)op.heads * op.width, -4, 4);
	l.k = rig_rows(rig, rows, (size_t)op.kv_heads * op.width, -2, 2);
	l.v = rig_rows(rig, rows, l.k.width, -1, 1);
	l.y = rig_rows(rig, rows, l.q.width, 0, 0);
	l.sinks = rig_rows(rig, 1, op.heads, 0, 8);
	l.rotated_q = rotated(&op, l.q);
	l.rotated_k = rotated(&op, l.k);
	l.pages = test_memory(pages, sizeof *l.pages);
	for (uint32_t i = 0; i < pages; i++) {
		uint32_t other = random_below(i + 1);
		l.pages[i] = l.pages[other];
		l.pages[other] = i;
	}
	assert_ok(l.pool = rig->ops->alloc(rig->device, pages * l.page_bytes, &e), e);
	rig->ops->write(rig->device, l.pool, 0, memset(test_memory(pages, l.page_bytes), 0xff, pages * l.page_bytes),
	                pages * l.page_bytes);
	return l;
}

static void run_rows(struct rig *rig, struct layer *l, uint32_t first, uint32_t rows, uint32_t position,
                     enum bolt_role role)
{
	l->op.q = rig_from(l->q, first);
	l->op.k = rig_from(l->k, first);
	l->op.v = rig_from(l->v, first);
	l->op.y = rig_from(l->y, first);
	rig_begin(rig, (struct bolt_span){ .rows = rows, .position = position, .role = role, .pages = l->pages },
	          l->pool, l->page_bytes);
	rig->ops->attention(rig->device, &l->op);
	rig_end(rig);
}

/* The cache keeps 11 bits, or 7. */
static double tolerance(bool eight_bits)
{
	return eight_bits ? 3.2e-2 : 2e-3;
}

static void compare_row(const struct layer *l, struct mirror y, size_t row, double limit)
{
	const struct bolt_attention *op = &l->op;
	const double *q = l->rotated_q, *k = l->rotated_k;
	size_t width = op->width;

	for (size_t h = 0; h < op->heads; h++) {
		size_t kv = h / (op->heads / op->kv_heads) * width;
		double total = op->sinks ? exp((double)l->sinks.host[h]) : 0, sum[BOLT_MAX_HEAD_WIDTH] = { 0 };
		for (size_t t = op->window && row >= op->window ? row + 1 - op->window : 0;
		     t < (op->two_way ? y.rows : row + 1); t++) {
			double score = 0;
			for (size_t i = 0; i < width; i++)
				score += q[row * l->q.width + h * width + i] * k[t * l->k.width + kv + i];
			double weight = exp(score / sqrt((double)width));
			total += weight;
			for (size_t i = 0; i < width; i++)
				sum[i] += weight * row_of(l->v, t)[kv + i];
		}
		for (size_t i = 0; i < width; i++)
			assert_near(row_of(y, row)[h * width + i], sum[i] / total, limit,
			            "%u heads of width %zu, row %zu, head %zu", op->heads, width, row, h);
	}
}

static void compare(const struct layer *l, struct mirror y, double limit)
{
	for (size_t row = 0; row < y.rows; row += 1 + random_below(20))
		compare_row(l, y, row, limit);
}

static struct mirror run_in_pieces(struct rig *rig, struct layer *l, uint32_t longest, enum bolt_role role)
{
	const uint32_t rows = (uint32_t)l->q.rows;

	rig_upload(rig, l->q);
	rig_upload(rig, l->k);
	rig_upload(rig, l->y);
	for (uint32_t at = 0, n; at < rows; at += n) {
		n = longest >= rows ? rows : 1 + random_below(MIN(rows - at, longest));
		run_rows(rig, l, at, n, at, role);
	}
	return rig_download(rig, l->y);
}

/* A few rows at a time share the work out differently, and give the same bits.  On the CPU so do the two roles. */
static void check_cache(struct rig *rig, struct bolt_attention op, uint32_t rows, bool sinks, bool eight_bits)
{
	struct layer l = make_layer(rig, op, rows, rows, 2, eight_bits);
	const size_t bytes = rows * l.y.device.stride * sizeof(float);
	struct mirror whole;

	l.op.sinks = sinks ? l.sinks.device.buffer : NULL;
	for (enum bolt_role role = BOLT_PROMPT; role <= BOLT_REPLY; role++) {
		if (role == BOLT_PROMPT || on_card(rig))
			compare(&l, whole = run_in_pieces(rig, &l, rows, role), tolerance(eight_bits));
		if (!op.two_way)
			assert_memory_equal(run_in_pieces(rig, &l, rows > 500 && on_card(rig) ? 70 : 9, role).host,
			                    whole.host, bytes);
	}
}

static void check_shape(struct rig *rig, struct bolt_attention op, uint32_t rows, bool sinks)
{
	check_cache(rig, op, rows, sinks, false);
	if (on_card(rig))
		check_cache(rig, op, rows, sinks, true);
}

void check_attention(struct rig *rig)
{
	check_shape(rig, (struct bolt_attention){ 32, 2, 128, .cache = 4096 }, 130, false);
	check_shape(rig, (struct bolt_attention){ 9, 3, 64, .rope_base = 1e5f }, 600, false);
	check_shape(rig, (struct bolt_attention){ 5, 1, 16, .rope_base = 1e4f, .rope_adjacent = true }, 2100, true);
	check_shape(rig, (struct bolt_attention){ 2, 2, 80, .two_way = true }, 530, false);
	check_shape(rig, (struct bolt_attention){ 6, 1, 32, .window = 100 }, 1200, true);
	check_shape(rig, (struct bolt_attention){ 4, 2, 64, .window = 33, .two_way = true }, 70, true);
	/* More than one wave of the CPU's segments. */
	if (!on_card(rig))
		check_shape(rig, (struct bolt_attention){ 3, 3, 16, .window = 600 }, 5700, false);
}

/* Passes of the decode-phase row counts, from an empty cache and at `depth`, with each cache type. */
static void check_decode_passes(struct rig *rig, struct bolt_attention op, uint32_t depth)
{
	static const uint32_t row_counts[] = { 1, 2, 3, 8, 9, 16 };
	enum { TOTAL_ROW_COUNT = 39 };

	for (int is_eight_bit = 0; is_eight_bit < 2; is_eight_bit++) {
		const uint32_t length = depth + TOTAL_ROW_COUNT;
		struct layer l = make_layer(rig, op, length, length, 2, is_eight_bit);
		l.op.heads = 0; /* only fills the cache */
		if (depth)
			run_rows(rig, &l, 0, depth, 0, BOLT_PROMPT);
		l.op.heads = op.heads;
		l.op.sinks = op.window ? l.sinks.device.buffer : nullptr;
		for (uint32_t i = 0, position = depth; i < LEN(row_counts); position += row_counts[i++])
			run_rows(rig, &l, position, row_counts[i], position, i % 2 ? BOLT_DRAFT : BOLT_REPLY);
		const struct mirror y = rig_download(rig, l.y);
		for (size_t row = depth; row < length; row++)
			compare_row(&l, y, row, tolerance(is_eight_bit));
	}
}

void check_decode_attention(struct rig *rig)
{
	check_decode_passes(rig, (struct bolt_attention){ 32, 2, 128, .cache = 4096 }, 0);
	check_decode_passes(rig, (struct bolt_attention){ 9, 3, 64, .rope_base = 1e5f }, 110);
	check_decode_passes(rig, (struct bolt_attention){ 6, 1, 32, .window = 100 }, 170);
	/* With so many KV heads there are few splits, and each has several steps. */
	check_decode_passes(rig, (struct bolt_attention){ 32, 32, 16 }, 540);
}

enum { DEEP_ROWS = 256 };

/* Fills the cache with the same rows again and again.  A window of one saves attending to them. */
static struct layer make_deep_layer(struct rig *rig, uint32_t depth, uint32_t rows, bool eight_bits)
{
	struct layer l =
	        make_layer(rig, (struct bolt_attention){ 32, 2, 128, .window = 1 }, rows, depth + rows, 0, eight_bits);

	l.op.heads = l.op.kv_heads;
	for (uint32_t at = 0; at < depth; at += rows)
		run_rows(rig, &l, 0, rows, at, BOLT_PROMPT);
	l.op.heads = 32;
	l.op.window = 0;
	rig_upload(rig, l.q);
	return l;
}

/* Deep enough that every split of a card has several steps.  Keys that all come equally often act as if they came once.
 */
void check_wide_attention(struct rig *rig)
{
	enum { DEPTH = 40 * DEEP_ROWS };

	for (int eight_bits = 0; eight_bits <= on_card(rig); eight_bits++) {
		struct layer l = make_deep_layer(rig, DEPTH, DEEP_ROWS, eight_bits);
		for (enum bolt_role role = BOLT_PROMPT; role <= BOLT_REPLY; role++) {
			rig_upload(rig, l.q);
			run_rows(rig, &l, DEEP_ROWS - 1, 1, DEPTH - 1, role);
			compare_row(&l, rig_download(rig, l.y), DEEP_ROWS - 1, tolerance(eight_bits));
		}
	}
}

/* The CPU scales the queries where they lie. */
static void run(struct rig *rig, void *context, size_t round)
{
	struct layer *l = context;

	(void)round;
	if (!on_card(rig))
		rig_upload(rig, (struct mirror){ l->q.host, l->timed.rows, l->q.width, l->q.device });
	run_rows(rig, l, 0, l->timed.rows, l->timed.position, timed_role(l->timed.rows));
}

/* On a card the cache is deep enough not to fit in L2. */
void time_attention(struct rig *rig)
{
	const uint32_t depth = on_card(rig) ? 262144 : 16384, row_counts[] = { 1, 8, on_card(rig) ? DEEP_ROWS : 64 };

	for (int eight_bits = 0; eight_bits <= on_card(rig); eight_bits++) {
		struct layer l = make_deep_layer(rig, depth, DEEP_ROWS, eight_bits);
		char label[40];
		snprintf(label, sizeof label, "attention at %uK, %d bits", depth >> 10, eight_bits ? 8 : 16);
		for (size_t i = 0; i < LEN(row_counts); i++) {
			l.timed = (struct bolt_span){ .rows = row_counts[i], .position = depth };
			rig_time(rig, label, row_counts[i], 2.0 * row_counts[i] * depth * 32 * 128,
			         (double)l.page_bytes * depth / BOLT_PAGE_TOKENS, run, &l);
		}
	}
}
