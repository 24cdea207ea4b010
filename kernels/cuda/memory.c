/* The back end's memory, on the card and pinned in the host. */
#include <stdlib.h>

#include "kernels/cuda/host.h"

/* The driver rounds allocations up to 2 MiB, so all come out of one arena.  Its slack is for alignment and tables. */
enum { ALIGNMENT = 256, ARENA_SLACK = 2 << 20 };

enum holding_kind { ON_CARD, PINNED, ON_HEAP };

struct cuda_holding {
	struct cuda_holding *next;
	enum holding_kind kind;
	void *memory;
};

static void *hold(struct cuda *c, enum holding_kind kind, size_t bytes, struct bolt_error *e)
{
	struct cuda_holding *h = bolt_alloc(1, sizeof *h, e);
	cudaError_t error = cudaSuccess;

	if (!h)
		return NULL;
	*h = (struct cuda_holding){ c->holdings, kind };
	c->holdings = h;
	if (kind == ON_HEAP)
		h->memory = bolt_alloc(bytes, 1, e);
	else
		error = kind == PINNED ? cudaHostAlloc(&h->memory, bytes, cudaHostAllocMapped)
		                       : cudaMalloc(&h->memory, bytes);
	if (error) {
		h->memory = NULL;
		bolt_error_set(e, "cannot allocate %.2f GiB %s the GPU: %s", GIB(bytes), kind == PINNED ? "for" : "on",
		               cudaGetErrorString(error));
	}
	return h->memory;
}

void *bolt_cuda_hold(struct cuda *c, size_t count, size_t size, struct bolt_error *e)
{
	return hold(c, ON_HEAP, count * size, e);
}

void *bolt_cuda_pin(struct cuda *c, size_t bytes, struct bolt_error *e)
{
	return hold(c, PINNED, bytes, e);
}

struct bolt_buffer *bolt_cuda_alloc(struct bolt_device *device, size_t bytes, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);

	if (c->arena.base && c->arena.used + bytes < c->limits.bytes + ARENA_SLACK)
		return carve(&c->arena, howmany(MAX(bytes, 1), ALIGNMENT), ALIGNMENT);
	return hold(c, ON_CARD, roundup(MAX(bytes, 1), 16), e);
}

void bolt_cuda_close_memory(struct cuda *c)
{
	for (struct cuda_holding *h = c->holdings, *next; h; h = next) {
		next = h->next;
		if (h->kind == ON_HEAP)
			free(h->memory);
		else if (h->memory)
			(h->kind == PINNED ? cudaFreeHost : cudaFree)(h->memory);
		free(h);
	}
}

/* At least one tile of any matrix. */
size_t bolt_cuda_slot_bytes(const struct bolt_limits *l)
{
	return MAX(sizeof(float) * TILE * l->ins, MIN((size_t)16 << 20, (size_t)4096 * l->ins));
}

/* Three experts of the widest type, which is 50 of Bolt's. */
size_t bolt_cuda_wave_bytes(const struct bolt_limits *l)
{
	return l->host_experts ? sizeof(float) * 3 * 2 * roundup(l->expert_width, 128) * roundup(l->expert_ins, 128)
	                       : 0;
}

/* Of an asynchronous pass. */
static size_t get_max_draw_count(const struct bolt_limits *l)
{
	return MIN(l->rows, (size_t)l->spans * MAX(l->draft_rows, 1u));
}

/* An asynchronous pass's draws or a wave of them, or at least one with a mask and every token adjusted. */
size_t bolt_cuda_draw_bytes(const struct bolt_limits *l)
{
	return MAX(get_max_draw_count(l), DRAW_WAVE) * sizeof(struct cuda_draw) +
	       l->vocab * (sizeof(struct bolt_adjustment) + 1) + 256;
}

/* With room for any form. */
static struct cuda_prepared lay_out_prepared(struct carver *c, size_t rows, uint32_t width)
{
	const size_t chunks = rows * cuda_chunks(FORM_F32, width);
	struct cuda_prepared p = { carve(c, chunks, CHUNK_BYTES) };

	p.scales = carve(c, chunks, sizeof(float));
	p.factors = carve(c, rows, sizeof(float));
	return p;
}

static void lay_out_experts(struct cuda_work *w, const struct bolt_limits *l, struct carver *c)
{
	const size_t routes = (size_t)l->rows * l->top, fused = (size_t)MIN(l->rows, FUSED_MOST_ROWS) * l->top;
	struct cuda_routing *r = &w->experts.routing;

	w->experts.x = lay_out_prepared(c, l->rows, l->expert_ins);
	w->experts.hidden = lay_out_prepared(c, routes, l->expert_width);
	w->experts.results = carve(c, MAX(routes, fused * howmany(l->expert_width, PANEL)),
	                           roundup(l->expert_ins, 4) * sizeof(float));
	r->routes = carve(c, routes, sizeof *r->routes);
	r->order = carve(c, routes, sizeof *r->order);
	r->items = carve(c, l->experts + routes / FUSED_ROWS, sizeof *r->items);
	r->item_count = carve(c, 1, sizeof *r->item_count);
	w->experts.wave = carve(c, bolt_cuda_wave_bytes(l), 1);
	w->experts.wave_table = carve(c, 2 * (size_t)l->experts, sizeof(struct cuda_matrix));
}

static void lay_out_work(struct cuda_work *w, const struct bolt_limits *l, struct carver *c)
{
	const size_t splits = (size_t)MIN(l->rows, SPLIT_WAVE_ROWS) * l->attention_heads * MOST_SPLITS;
	struct carver each[] = { *c, *c, *c, *c, *c };

	/* In a model, only a Mamba layer norms in groups. */
	w->product.normed = carve(
	        &each[0], l->rows * (l->mamba.heads ? bolt_mamba_inner(&l->mamba) : roundup(l->ins, 4)), sizeof(float));
	w->product.x = lay_out_prepared(&each[0], l->rows, l->ins);
	lay_out_experts(w, l, &each[1]);
	w->partials = carve(&each[2], splits * PARTIAL_FLOATS, sizeof(float));
	w->sample.adjusted = carve(&each[3], (size_t)DRAW_WAVE * roundup(l->vocab, 4), sizeof(float));
	w->sample.records = carve(&each[3], DRAW_WAVE, sizeof *w->sample.records);
	w->lattice.summaries =
	        carve(&each[4], (size_t)l->spans * BOLT_SLOTS * MAX_SLICES, sizeof *w->lattice.summaries);
	w->lattice.edge_scores = carve(&each[4], (size_t)l->spans * BOLT_NODES * BOLT_RANKS, sizeof(float));
	for (size_t i = 0; i < LEN(each); i++)
		c->used = MAX(c->used, each[i].used);
}

/* The pages come last, so that a pass copies only as many as it has. */
static void lay_out_tables(struct cuda_pass_tables *tables, const struct bolt_limits *l, struct carver *c)
{
	for (struct cuda_tables *t = tables->batches; t < tables->batches + BOLT_MAX_BATCHES; t++) {
		t->spans = carve(c, l->spans, sizeof *t->spans);
		t->span_of_row = carve(c, l->rows, sizeof *t->span_of_row);
		t->picks = carve(c, l->rows, sizeof *t->picks);
		t->tokens = carve(c, l->rows, sizeof *t->tokens);
		t->pages = carve(c, l->pages, sizeof *t->pages);
	}
	tables->draws = carve(c, bolt_cuda_draw_bytes(l), 1);
	tables->links = carve(c, l->spans, sizeof *tables->links);
	tables->patches =
	        carve(c, (size_t)BOLT_MAX_BATCHES * l->spans + get_max_draw_count(l), sizeof *tables->patches);
}

static void lay_out_card(struct cuda *cuda, const struct bolt_limits *l, struct carver *c)
{
	cuda->codebook.entries = carve(c, 1, CODEBOOK_BYTES + sizeof bolt_codebooks);
	cuda->arrivals = carve(c, 1, sizeof *cuda->arrivals);
	cuda->end_times = carve(c, MAX_TASKS, sizeof *cuda->end_times);
	cuda->persistent.tasks = carve(c, STORED_TASKS, sizeof *cuda->persistent.tasks);
	cuda->persistent.counters = carve(c, 2, COUNTER_WORDS * sizeof *cuda->persistent.counters);
	cuda->persistent.abort_flag = carve(c, 1, sizeof *cuda->persistent.abort_flag);
	cuda->persistent.encoded_inputs = carve(c, ENCODED_INPUT_BYTES, 1);
	lay_out_tables(&cuda->device_tables, l, c);
	cuda->pipeline.drawn = carve(c, get_max_draw_count(l), sizeof *cuda->pipeline.drawn);
	for (size_t i = 0; i < LEN(cuda->slots); i++)
		cuda->slots[i].raw = carve(c, bolt_cuda_slot_bytes(l), 1);
	c->used = roundup(c->used, ALIGNMENT);
	lay_out_work(&cuda->work, l, c);
}

static void lay_out_pinned(struct cuda *cuda, const struct bolt_limits *l, struct carver *c)
{
	const size_t offloaded = l->host_experts ? l->rows : 0;

	for (size_t i = 0; i < LEN(cuda->pinned.tables); i++)
		lay_out_tables(&cuda->pinned.tables[i], l, c);
	cuda->pinned.sampled = carve(c, get_max_draw_count(l), sizeof *cuda->pinned.sampled);
	cuda->pinned.ids = carve(c, l->rows, sizeof *cuda->pinned.ids);
	for (size_t i = 0; i < LEN(cuda->slots); i++)
		cuda->slots[i].pinned = carve(c, bolt_cuda_slot_bytes(l), 1);
	cuda->persistent.host_abort_flag = carve(c, 1, sizeof *cuda->persistent.host_abort_flag);
	cuda->pinned.embedded = carve(c, (size_t)l->rows * l->hidden, sizeof(float));
	cuda->pinned.expert_inputs = carve(c, offloaded * l->expert_ins, sizeof(float));
	cuda->pinned.expert_sums = carve(c, offloaded * l->expert_ins, sizeof(float));
	cuda->pinned.routes = carve(c, offloaded * l->top, sizeof(struct bolt_route));
	cuda->pinned.drawn = carve(c, DRAW_WAVE, sizeof(struct cuda_drawn));
}

size_t bolt_cuda_scratch_bytes(const struct bolt_limits *limits)
{
	struct carver c = { 0 };

	lay_out_card(&(struct cuda){ 0 }, limits, &c);
	return c.used;
}

static void write_codebook(struct cuda *c)
{
	static const uint64_t sizes[4] = { 8, 25, 43 };
	uint64_t entries[256] = { 0 };

	for (size_t i = 0; i < LEN(entries); i++)
		for (size_t j = 0; j < 8; j++)
			entries[i] |= sizes[bolt_iq2_xxs_codebook[i] >> 2 * j & 3] << 8 * j;
	bolt_cuda_copy_in(c, (void *)c->codebook.entries, entries, sizeof entries);
	bolt_cuda_copy_in(c, (void *)cuda_codebooks(c->codebook.entries), bolt_codebooks, sizeof bolt_codebooks);
	c->codebook.copies = c->card.shared_bytes >= 160 << 10 ? 16 : 1;
}

int bolt_cuda_open_memory(struct cuda *c, struct bolt_error *e)
{
	const struct bolt_limits *l = &c->limits;
	struct carver card = { 0 }, pinned = { 0 };

	lay_out_pinned(c, l, &pinned);
	if (!(pinned.base = hold(c, PINNED, pinned.used, e)) ||
	    !(card.base = hold(c, ON_CARD, bolt_cuda_scratch_bytes(l), e)) ||
	    (l->bytes && !(c->arena.base = hold(c, ON_CARD, l->bytes + ARENA_SLACK, e))) ||
	    !(c->wave_table = bolt_cuda_hold(c, 2 * (size_t)l->experts, sizeof *c->wave_table, e)) ||
	    !(c->wave = bolt_cuda_hold(c, 2 * (size_t)l->experts, sizeof *c->wave, e)))
		return -1;
	pinned.used = 0;
	lay_out_pinned(c, l, &pinned);
	lay_out_card(c, l, &card);
	if (bolt_cuda_open_executor(c, e) < 0)
		return -1;
	write_codebook(c);
	CUDA_TRY(c, cudaMemsetAsync, c->arrivals, 0, sizeof *c->arrivals, c->stream);
	return bolt_cuda_finish(c, e);
}
