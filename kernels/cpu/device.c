/* The CPU as a device: its threads and memory, and the operations that only move rows. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "kernels/cpu/cpu.h"

enum { HUGE_PAGE = 2 << 20 };

struct cpu_mapping {
	struct cpu_mapping *next;
	void *memory;
	size_t bytes;
};

static void lay_out_shared(struct cpu *cpu, const struct bolt_limits *l, struct carver *c)
{
	size_t wave = cpu_wave_rows(l), routes = (size_t)l->rows * l->top;

	cpu->span_of_row = carve(c, l->rows, sizeof *cpu->span_of_row);
	cpu->prepared = carve(c, BOLT_MAX_PRODUCTS * wave * roundup(l->ins, 16), sizeof(float));
	cpu->convolved = carve(c, l->rows + (size_t)l->spans * l->draft_rows,
	                       bolt_mamba_row_bytes(&l->mamba) + l->mamba.heads * sizeof(float));
	cpu->convolved_at = carve(c, l->spans, sizeof *cpu->convolved_at);
	cpu->partials = carve(c, bolt_cpu_attention_shared_floats(l), sizeof(float));
	cpu->experts.chosen = carve(c, routes, sizeof *cpu->experts.chosen);
	cpu->experts.start = carve(c, l->experts + 2, sizeof *cpu->experts.start);
	cpu->experts.rows = carve(c, routes, sizeof *cpu->experts.rows);
	cpu->experts.weights = carve(c, routes, sizeof(float));
	cpu->experts.hidden = carve(c, wave * l->expert_width, sizeof(float));
	cpu->experts.results = carve(c, wave * l->expert_ins, sizeof(float));
	cpu->experts.sums = carve(c, (size_t)l->rows * l->expert_ins, sizeof(float));
	cpu->experts.up = carve(c, l->experts, sizeof(struct cpu_job));
	cpu->experts.down = carve(c, l->experts, sizeof(struct cpu_job));
}

static void lay_out_thread(struct cpu_thread *t, const struct bolt_limits *l, struct carver *c)
{
	t->row = carve(c, l->ins, sizeof(float));
	t->sums = carve(c, (size_t)BLOCK_ROWS * BOLT_EXL3_RUN, sizeof(float));
	t->state = carve(c, (size_t)l->mamba.head_width * l->mamba.state_width, sizeof(float));
	t->scores = carve(c, l->experts, sizeof(float));
	t->partials = carve(c, bolt_cpu_attention_thread_floats(l), sizeof(float));
	t->weights = carve(c, l->vocab, sizeof(float));
	t->candidates = carve(c, l->vocab, sizeof *t->candidates);
}

static int check(const struct bolt_limits *limits, struct bolt_error *e)
{
	return limits->eight_bit_cache ? bolt_fail(e, "the 8-bit cache needs a GPU") : 0;
}

static size_t scratch_bytes(const struct bolt_limits *limits)
{
	struct carver shared = { 0 }, each = { 0 };

	lay_out_shared(&(struct cpu){ 0 }, limits, &shared);
	lay_out_thread(&(struct cpu_thread){ 0 }, limits, &each);
	return shared.used + limits->threads * each.used;
}

/* Address space only: memory is taken as it is touched. */
static struct bolt_buffer *alloc(struct bolt_device *device, size_t bytes, struct bolt_error *e)
{
	struct cpu *cpu = cpu_of(device);
	struct cpu_mapping *m = bolt_alloc(1, sizeof *m, e);

	if (!m)
		return NULL;
	m->bytes = MAX(bytes, 1);
	m->memory = mmap(NULL, m->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (m->memory == MAP_FAILED) {
		bolt_error_set(e, "too little memory: cannot allocate %.2f GiB: %s", GIB(bytes), strerror(errno));
		free(m);
		return NULL;
	}
	if (bytes >= HUGE_PAGE)
		madvise(m->memory, bytes, MADV_HUGEPAGE);
	m->next = cpu->mappings;
	cpu->mappings = m;
	return m->memory;
}

static void close_device(struct bolt_device *device)
{
	struct cpu *cpu = cpu_of(device);

	bolt_threads_stop(cpu->team);
	for (struct cpu_mapping *m = cpu->mappings, *next; m; m = next) {
		next = m->next;
		munmap(m->memory, m->bytes);
		free(m);
	}
	free(cpu);
}

static struct bolt_device *open_device(const struct bolt_limits *limits, const char *variant, struct bolt_error *e)
{
	struct cpu *cpu = bolt_alloc(1, sizeof *cpu + limits->threads * sizeof cpu->threads[0], e);
	struct carver scratch = { 0 };

	if (!cpu)
		return NULL;
	if (bolt_cpu_kernels(&cpu->kernels, variant, e) < 0 || !(cpu->team = bolt_threads_start(limits->threads, e)) ||
	    !(scratch.base = (char *)alloc(&cpu->device, scratch_bytes(limits), e))) {
		close_device(&cpu->device);
		return NULL;
	}
	cpu->device = (struct bolt_device){ &bolt_cpu_ops, cpu->kernels.name };
	cpu->limits = *limits;
	lay_out_shared(cpu, limits, &scratch);
	for (size_t i = 0; i < limits->threads; i++)
		lay_out_thread(&cpu->threads[i], limits, &scratch);
	return &cpu->device;
}

static void zero(struct bolt_device *device, struct bolt_buffer *to, size_t offset, size_t bytes)
{
	(void)device;
	memset((char *)to + offset, 0, bytes);
}

static void write_buffer(struct bolt_device *device, struct bolt_buffer *to, size_t offset, const void *from,
                         size_t bytes)
{
	(void)device;
	memcpy((char *)to + offset, from, bytes);
}

static int read_buffer(struct bolt_device *device, void *to, const struct bolt_buffer *from, size_t offset,
                       size_t bytes, struct bolt_error *e)
{
	(void)device;
	(void)e;
	memcpy(to, (const char *)from + offset, bytes);
	return 0;
}

static int place_table(struct bolt_device *device, const struct bolt_matrix *table, struct bolt_error *e)
{
	(void)device;
	(void)table;
	(void)e;
	return 0;
}

static void begin(struct bolt_device *device, const struct bolt_batch *batch)
{
	struct cpu *cpu = cpu_of(device);

	cpu->batch = batch;
	for (uint32_t s = 0; s < batch->span_count; s++)
		for (size_t row = 0; row < batch->spans[s].rows; row++)
			cpu->span_of_row[batch->spans[s].first + row] = s;
}

static int end(struct bolt_device *device, struct bolt_error *e)
{
	(void)e;
	cpu_of(device)->batch = NULL;
	return 0;
}

struct lookup {
	const struct bolt_batch *batch;
	const struct bolt_matrix *table;
	struct bolt_rows y;
};

static void look_up(void *context, size_t row, uint32_t thread)
{
	const struct lookup *l = context;
	const struct bolt_matrix *table = l->table;
	float *to = cpu_row(l->y, row);
	int32_t token = l->batch->tokens[row];

	(void)thread;
	if (token == BOLT_EMBEDDED)
		return;
	if (token < 0)
		token = ((const int32_t *)l->batch->ids)[BOLT_INDIRECT(token)];
	bolt_matrix_row(to, table, (size_t)token);
}

static void embed(struct bolt_device *device, struct bolt_rows y, const struct bolt_matrix *table)
{
	const struct bolt_batch *batch = cpu_of(device)->batch;

	bolt_threads_for(cpu_of(device)->team, batch->rows, look_up, &(struct lookup){ batch, table, y });
	for (size_t row = 0, given = 0; row < batch->rows; row++)
		if (batch->tokens[row] == BOLT_EMBEDDED)
			memcpy(cpu_row(y, row), batch->embeddings + given++ * table->ins, table->ins * sizeof(float));
}

static void copy(struct bolt_device *device, struct bolt_rows y, struct bolt_rows x, uint32_t width)
{
	for (size_t row = 0; row < cpu_of(device)->batch->rows; row++)
		memcpy(cpu_row(y, row), cpu_row(x, row), width * sizeof(float));
}

struct norming {
	const struct cpu *cpu;
	const struct bolt_layer_norm *op;
};

static void norm_row(void *context, size_t row, uint32_t thread)
{
	const struct norming *n = context;
	const struct bolt_layer_norm *op = n->op;
	const float *x = cpu_row(op->x, row);
	float *y = cpu_row(op->y, row), sums[BOLT_WIDTH_UNIT] = { 0 }, mean = 0;

	(void)thread;
	for (size_t first = 0; first < op->width; first += LEN(sums))
		for (size_t i = 0; i < LEN(sums); i++)
			sums[i] += x[first + i];
	for (size_t i = 0; i < LEN(sums); i++)
		mean += sums[i] / (float)op->width;
	for (size_t i = 0; i < op->width; i++)
		y[i] = x[i] - mean;
	n->cpu->kernels.norm(y, y, cpu_floats(op->gain), op->width, op->epsilon);
	for (size_t i = 0; i < op->width; i++)
		y[i] += cpu_floats(op->shift)[i];
}

static void layer_norm(struct bolt_device *device, const struct bolt_layer_norm *op)
{
	struct cpu *cpu = cpu_of(device);

	bolt_threads_for(cpu->team, cpu->batch->rows, norm_row, &(struct norming){ cpu, op });
}

const struct bolt_ops bolt_cpu_ops = {
	.name = "cpu",
	.overhead = 48 << 20, /* the program, the tokenizer, stacks */
	.check = check,
	.scratch_bytes = scratch_bytes,
	.matrix_bytes = bolt_cpu_matrix_bytes,
	.bandwidth = bolt_cpu_bandwidth,
	.open = open_device,
	.close = close_device,
	.alloc = alloc,
	.zero = zero,
	.write = write_buffer,
	.read = read_buffer,
	.place = bolt_cpu_place,
	.place_table = place_table,
	.begin = begin,
	.embed = embed,
	.copy = copy,
	.product = bolt_cpu_product,
	.layer_norm = layer_norm,
	.mamba = bolt_cpu_mamba,
	.attention = bolt_cpu_attention,
	.experts = bolt_cpu_experts,
	.blend = bolt_cpu_blend,
	.trail = bolt_cpu_trail,
	.lattice = bolt_cpu_lattice,
	.end = end,
	.sample = bolt_cpu_sample,
};
