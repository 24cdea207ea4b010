/*
 * Attention over the paged cache.  Keys are cut into segments at fixed positions; each segment is summed on its own and
 * the sums are merged in order.  Many rows go through their segments a tile at a time, sharing what is in cache.  A few
 * rows give each segment to a thread.  The arithmetic is the same either way.
 */
#include <math.h>

#include "kernels/cpu/cpu.h"

enum {
	SEGMENT = 8 * BOLT_PAGE_TOKENS,
	TILE_ROWS = 16,
	ALIKE_ROWS = 32,
	WAVE = 16, /* segments for each thread between two merges */
};

struct layer {
	struct cpu *cpu;
	const struct bolt_attention *op;
	size_t group;             /* queries for each key */
	size_t partial_floats;    /* for one group */
	size_t units;             /* rows times key heads */
	size_t segment, segments; /* the wave in hand */
};

/* The queries of one row that share a key head. */
struct unit {
	const struct bolt_span *span;
	size_t row, kv_head, from, to; /* it sees positions from `from` to `to` - 1 */
};

static size_t partial_floats(size_t queries, size_t width)
{
	return roundup(queries * (width + 2), 16);
}

size_t bolt_cpu_attention_thread_floats(const struct bolt_limits *limits)
{
	return 2 * (size_t)TILE_ROWS * partial_floats(limits->attention_heads, limits->attention_width);
}

/* With fewer units than this, whole units cannot keep the threads evenly busy. */
static size_t few_units(const struct bolt_limits *limits)
{
	return 4 * (size_t)limits->threads;
}

size_t bolt_cpu_attention_shared_floats(const struct bolt_limits *limits)
{
	return (few_units(limits) + (size_t)WAVE * limits->threads) *
	       partial_floats(limits->attention_heads, limits->attention_width);
}

static struct partial partial_at(const struct layer *l, float *base, size_t index)
{
	float *sum = base + index * l->partial_floats, *top = sum + l->group * l->op->width;

	return (struct partial){ top, top + l->group, sum };
}

static struct unit unit_of(const struct layer *l, size_t row, size_t kv_head)
{
	const struct bolt_span *span = &l->cpu->batch->spans[l->cpu->span_of_row[row]];
	size_t seen = span->position + row - span->first + 1, window = l->op->window;

	return (struct unit){ span, row, kv_head, window && seen > window ? seen - window : 0,
		              l->op->two_way ? span->position + span->rows : seen };
}

/* The keys of one head in the page that holds `position`; its values follow them. */
static uint16_t *page_keys(const struct layer *l, const struct bolt_span *span, size_t kv_head, size_t position)
{
	const struct bolt_batch *batch = l->cpu->batch;
	const struct bolt_attention *op = l->op;
	const size_t page = position / BOLT_PAGE_TOKENS, head_bytes = bolt_attention_page_bytes(1, op->width, false);
	const size_t start = op->ring ? span->state + page % op->ring * op->kv_heads * head_bytes
	                              : span->pages[page] * batch->page_bytes;

	return (uint16_t *)((char *)batch->pool + start + op->cache + kv_head * head_bytes);
}

static void rotate(const struct bolt_attention *op, float *q, float *k, size_t position)
{
	size_t half = op->width / 2;
	double angle = (double)position, ratio = pow(op->rope_base, -1 / (double)half);

	for (size_t i = 0; i < half; i++) {
		float sine = (float)sin(angle), cosine = (float)cos(angle);
		size_t first = op->rope_adjacent ? 2 * i : i, second = op->rope_adjacent ? first + 1 : first + half;
		for (size_t h = 0; h < op->heads + op->kv_heads; h++) {
			float *x = h < op->heads ? q + h * op->width : k + (h - op->heads) * op->width;
			float a = x[first], b = x[second];
			x[first] = a * cosine - b * sine;
			x[second] = a * sine + b * cosine;
		}
		angle *= ratio;
	}
}

static void prepare_query(const struct layer *l, float *to, const float *q)
{
	const size_t width = l->op->width;
	const float scale = 1 / sqrtf((float)width);

	for (size_t i = 0; i < width; i++)
		to[i] = q[i] * scale;
	l->cpu->kernels.round_query(to, width);
}

static void store_row(const struct layer *l, size_t row)
{
	const struct bolt_attention *op = l->op;
	const struct bolt_span *span = &l->cpu->batch->spans[l->cpu->span_of_row[row]];
	size_t width = op->width, position = span->position + row - span->first, slot = position % BOLT_PAGE_TOKENS;
	float *q = cpu_row(op->q, row), *k = cpu_row(op->k, row), *v = cpu_row(op->v, row);

	for (size_t h = 0; op->k_gain && h < op->heads + op->kv_heads; h++) {
		float *x = h < op->heads ? q + h * width : k + (h - op->heads) * width;
		l->cpu->kernels.norm(x, x, cpu_floats(h < op->heads ? op->q_gain : op->k_gain), width, op->epsilon);
	}
	if (op->rope_base > 0)
		rotate(op, q, k, position);
	for (size_t h = 0; h < op->heads; h++)
		prepare_query(l, q + h * width, q + h * width);
	for (size_t h = 0; h < op->kv_heads; h++) {
		uint16_t *keys = page_keys(l, span, h, position), *values = keys + width * BOLT_PAGE_TOKENS;
		for (size_t i = 0; i < width; i++) {
			keys[i * BOLT_PAGE_TOKENS + slot] = bolt_float_half(k[h * width + i]);
			values[slot * width + i] = bolt_float_half(v[h * width + i]);
		}
	}
}

/* Neighbouring positions share cache lines of keys, so a task takes a run of rows. */
static void store_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;

	(void)thread;
	for (size_t row = index * 32; row < MIN(l->cpu->batch->rows, (index + 1) * 32); row++)
		store_row(l, row);
}

/* An empty sum; or, given sinks, one that holds only them. */
static void start_partial(const struct layer *l, struct partial p, const float *sinks)
{
	memset(p.sum, 0, l->group * l->op->width * sizeof *p.sum);
	for (size_t q = 0; q < l->group; q++) {
		p.top[q] = sinks ? sinks[q] : -INFINITY;
		p.total[q] = sinks ? 1 : 0;
	}
}

static void start_unit(const struct layer *l, const struct unit *u, struct partial p)
{
	start_partial(l, p, l->op->sinks ? cpu_floats(l->op->sinks) + u->kv_head * l->group : NULL);
}

static bool sees(const struct unit *u, size_t segment)
{
	return segment * SEGMENT < u->to && (segment + 1) * SEGMENT > u->from;
}

/* A page at a time, so that it is rounded once for all the units that see it.  `parts` has a partial for each. */
static void sum_segment(const struct layer *l, const struct unit *units, size_t count, size_t segment, float *parts)
{
	const size_t width = l->op->width;
	struct rounded_page page;

	page.source = NULL;
	for (size_t i = 0; i < count; i++)
		start_partial(l, partial_at(l, parts, i), NULL);
	for (size_t at = segment * SEGMENT; at < (segment + 1) * SEGMENT; at += BOLT_PAGE_TOKENS) {
		for (const struct unit *u = units; u < units + count; u++) {
			if (u->to <= at || u->from >= at + BOLT_PAGE_TOKENS)
				continue;
			const uint16_t *keys = page_keys(l, u->span, u->kv_head, at);
			l->cpu->kernels.attend(&(struct attend){
			        cpu_row(l->op->q, u->row) + u->kv_head * l->group * width, l->group, width,
			        MAX(u->from, at) - at, MIN(u->to - at, (size_t)BOLT_PAGE_TOKENS), keys,
			        keys + width * BOLT_PAGE_TOKENS, partial_at(l, parts, (size_t)(u - units)), &page });
		}
	}
}

static void merge(const struct layer *l, struct partial into, struct partial part)
{
	size_t width = l->op->width;

	for (size_t q = 0; q < l->group; q++) {
		float top = MAX(into.top[q], part.top[q]), a = expf(into.top[q] - top), b = expf(part.top[q] - top);
		into.top[q] = top;
		into.total[q] = into.total[q] * a + part.total[q] * b;
		for (size_t i = q * width; i < (q + 1) * width; i++)
			into.sum[i] = into.sum[i] * a + part.sum[i] * b;
	}
}

static void finish_unit(const struct layer *l, const struct unit *u, struct partial p)
{
	size_t width = l->op->width;
	float *y = cpu_row(l->op->y, u->row) + u->kv_head * l->group * width;

	for (size_t q = 0; q < l->group; q++) {
		float scale = 1 / p.total[q];
		for (size_t i = q * width; i < (q + 1) * width; i++)
			y[i] = p.sum[i] * scale;
	}
}

static size_t tile_rows(const struct layer *l)
{
	return MIN(l->units / few_units(&l->cpu->limits), (size_t)TILE_ROWS);
}

static void tile_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;
	size_t first = index / l->op->kv_heads * tile_rows(l), rows = MIN(tile_rows(l), l->cpu->batch->rows - first);
	float *memory = l->cpu->threads[thread].partials, *parts = memory + TILE_ROWS * l->partial_floats;
	struct unit units[TILE_ROWS];

	for (size_t r = 0; r < rows; r++) {
		units[r] = unit_of(l, first + r, index % l->op->kv_heads);
		start_unit(l, &units[r], partial_at(l, memory, r));
	}
	for (size_t segment = 0; segment < l->segments; segment++) {
		sum_segment(l, units, rows, segment, parts);
		for (size_t r = 0; r < rows; r++)
			if (sees(&units[r], segment))
				merge(l, partial_at(l, memory, r), partial_at(l, parts, r));
	}
	for (size_t r = 0; r < rows; r++)
		finish_unit(l, &units[r], partial_at(l, memory, r));
}

static struct unit nth_unit(const struct layer *l, size_t index)
{
	return unit_of(l, index / l->op->kv_heads, index % l->op->kv_heads);
}

/* The shared partials hold each unit's running sum, then a wave's sums as [segments][units]. */
static void segment_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;
	const struct unit u = nth_unit(l, index % l->units);
	size_t segment = l->segment + index / l->units;

	(void)thread;
	if (sees(&u, segment))
		sum_segment(l, &u, 1, segment, l->cpu->partials + (l->units + index) * l->partial_floats);
}

static void merge_task(void *context, size_t index, uint32_t thread)
{
	const struct layer *l = context;
	const struct unit u = nth_unit(l, index);
	struct partial running = partial_at(l, l->cpu->partials, index);

	(void)thread;
	if (l->segment == 0)
		start_unit(l, &u, running);
	for (size_t s = 0; s < l->segments; s++)
		if (sees(&u, l->segment + s))
			merge(l, running, partial_at(l, l->cpu->partials, (s + 1) * l->units + index));
	if ((l->segment + l->segments) * SEGMENT >= u.to)
		finish_unit(l, &u, running);
}

/* With an extent, rows all see the same keys, and so go together as the queries of a group would. */
static void extent_task(void *context, size_t index, uint32_t thread)
{
	struct layer l = *(const struct layer *)context;
	const struct bolt_attention *op = l.op;
	const size_t tiles = howmany(l.cpu->batch->rows, ALIKE_ROWS), first = index % tiles * ALIKE_ROWS,
	             head = index / tiles, width = op->width;
	struct rounded_page page;
	alignas(64) float q[ALIKE_ROWS * BOLT_MAX_HEAD_WIDTH], sums[ALIKE_ROWS * (BOLT_MAX_HEAD_WIDTH + 2)];

	(void)thread;
	l.group = MIN(l.cpu->batch->rows - first, ALIKE_ROWS);
	page.source = NULL;
	struct attend a = { q, l.group, width, .out = partial_at(&l, sums, 0), &page };
	for (size_t r = 0; r < l.group; r++)
		prepare_query(&l, q + r * width, cpu_row(op->q, first + r) + head * width);
	start_partial(&l, a.out, NULL);
	for (size_t at = 0; at < op->extent; at += BOLT_PAGE_TOKENS) {
		a.to = MIN(op->extent - at, (size_t)BOLT_PAGE_TOKENS);
		a.keys = page_keys(&l, l.cpu->batch->spans, head, at);
		a.values = a.keys + width * BOLT_PAGE_TOKENS;
		l.cpu->kernels.attend(&a);
	}
	for (size_t r = 0; r < l.group; r++)
		for (size_t i = 0; i < width; i++)
			cpu_row(op->y, first + r)[head * width + i] = a.out.sum[r * width + i] / a.out.total[r];
}

void bolt_cpu_attention(struct bolt_device *device, const struct bolt_attention *op)
{
	struct cpu *cpu = cpu_of(device);
	const struct bolt_batch *batch = cpu->batch;
	struct layer l = { cpu, op, .group = op->heads / op->kv_heads, .units = (size_t)batch->rows * op->kv_heads };
	size_t segments = 0;

	if (op->extent) {
		bolt_threads_for(cpu->team, (size_t)howmany(batch->rows, ALIKE_ROWS) * op->heads, extent_task, &l);
		return;
	}
	l.partial_floats = partial_floats(l.group, op->width);
	for (size_t s = 0; s < batch->span_count; s++)
		segments = MAX(segments, howmany(batch->spans[s].position + batch->spans[s].rows, SEGMENT));
	bolt_threads_for(cpu->team, howmany(batch->rows, 32), store_task, &l);
	if (op->heads == 0)
		return;
	if (l.units >= few_units(&cpu->limits)) {
		l.segments = segments;
		bolt_threads_for(cpu->team, howmany(batch->rows, tile_rows(&l)) * op->kv_heads, tile_task, &l);
		return;
	}
	for (; l.units && l.segment < segments; l.segment += l.segments) {
		l.segments = MIN(segments - l.segment, (size_t)WAVE * cpu->limits.threads / l.units);
		bolt_threads_for(cpu->team, l.segments * l.units, segment_task, &l);
		bolt_threads_for(cpu->team, l.units, merge_task, &l);
	}
}
