/* Translates recorded launches into tasks, and assigns each task its blocks and its scratch memory. */
#include "kernels/cuda/program.h"

enum {
	/* The ring takes all shared memory but this much, which depends on whether a pass has more than 8 rows. */
	MIN_SCRATCH_BYTES = 19 << 10,
	MIN_WIDE_SCRATCH_BYTES = 36 << 10,

	/* Enough to cover the latency of VRAM.  More would only queue ahead of the consumers' loads. */
	MAX_STAGES_IN_FLIGHT = 3,

	MAX_BLOCK_ENCODED_UNITS = 4 * WARPS, /* what InputEncoder loads at once */
	MAX_BUSY_PERCENT = 70,               /* of the blocks, for the others to take a matmul on their own */
	MAX_ROW_GROUPS = 8,
	MAX_MATMUL_TASKS = BOLT_MAX_PRODUCTS * MAX_ROW_GROUPS, /* of one launch */
};

struct compiler {
	const struct cuda *c;
	struct cuda_program *program;
	const struct cuda_launch *launch; /* being translated */
	uint32_t launch_index, block_count, scratch_bytes;
	size_t encoded_offset;     /* the next free byte for encoded inputs */
	uint32_t busy_block_count; /* the first so many blocks have more expert items than the others */
};

/* The caller has checked that the program has a free entry. */
static struct cuda_task *append_task(struct compiler *compiler, enum cuda_task_kind kind, uint32_t block_count)
{
	struct cuda_program *program = compiler->program;
	struct cuda_task *task = &program->tasks[program->task_count];

	program->row_counts[program->task_count++] = compiler->launch->row_count;
	memset(task, 0, sizeof *task);
	task->kind = kind;
	task->block_count = (uint16_t)MIN(block_count, compiler->block_count);
	task->launch_index = (uint16_t)compiler->launch_index;
	task->x_count = (uint16_t)compiler->launch->grid.x;
	task->y_count = (uint16_t)MAX(compiler->launch->grid.y, 1u);
	return task;
}

/* A task with the launch's own grid and arguments. */
static struct cuda_task *append_grid_task(struct compiler *compiler, enum cuda_task_kind kind)
{
	const struct cuda_launch *launch = compiler->launch;
	struct cuda_task *task = append_task(compiler, kind, launch->grid.x * MAX(launch->grid.y, 1u));

	memcpy(task->bytes, launch + 1, launch->kernel->argument_bytes);
	return task;
}

/* Moves the last task to `index`, which is not before its dependency. */
static void move_last_task(struct cuda_program *program, uint32_t index)
{
	const uint32_t last = program->task_count - 1, row_count = program->row_counts[last];
	const struct cuda_task task = program->tasks[last];

	memmove(program->tasks + index + 1, program->tasks + index, (last - index) * sizeof task);
	memmove(program->row_counts + index + 1, program->row_counts + index, (last - index) * sizeof row_count);
	program->tasks[index] = task;
	program->row_counts[index] = row_count;
}

/*
 * Every block encodes a small input itself, if it fits in `available_bytes` of scratch memory.  A larger one is encoded
 * once, by a prepare task: that costs a dependency, but halves the bytes that each block reads.
 */
static bool plan_input(struct compiler *compiler, struct prepare_args *prepare, uint32_t task_row_count,
                       uint32_t available_bytes)
{
	const uint32_t unit_count = prepare->input.rows * prepare->to.count;
	const size_t bytes = roundup(cuda_get_encoded_input_bytes(unit_count), 128);

	prepare->to = (struct cuda_prepared){ .count = prepare->to.count, .form = prepare->to.form };
	if (prepare->input.rows <= 8 && unit_count <= MAX_BLOCK_ENCODED_UNITS &&
	    cuda_get_input_header_bytes(unit_count, true) + unit_count * CHUNK_BYTES <= available_bytes)
		return true;
	if (bytes > ENCODED_INPUT_BYTES ||
	    cuda_get_input_header_bytes(task_row_count * prepare->to.count, false) > available_bytes ||
	    2 * sizeof(float) * prepare->to.count > compiler->scratch_bytes)
		return false;
	if (compiler->encoded_offset + bytes > ENCODED_INPUT_BYTES)
		compiler->encoded_offset = 0;
	prepare->to.chunks = compiler->c->persistent.encoded_inputs + compiler->encoded_offset;
	prepare->to.scales = (float *)(prepare->to.chunks + (size_t)unit_count * CHUNK_BYTES);
	prepare->to.factors = prepare->to.scales + unit_count;
	compiler->encoded_offset += bytes;
	append_task(compiler, TASK_PREPARE, prepare->input.rows)->input =
	        (struct cuda_task_input){ .prepare = *prepare, .row_count = prepare->input.rows };
	/* As early as possible, so that its latency overlaps with the tasks in between. */
	move_last_task(compiler->program,
	               bolt_cuda_find_dependency(compiler->program, compiler->program->task_count - 1));
	return true;
}

static uint32_t get_input_scratch_bytes(const struct cuda_task_input *input)
{
	const uint32_t unit_count = input->row_count * input->prepare.to.count;
	const bool is_encoded_by_block = !input->prepare.to.chunks;

	return cuda_get_input_header_bytes(unit_count, is_encoded_by_block) +
	       (is_encoded_by_block ? unit_count * CHUNK_BYTES : 0);
}

/* What the partial products and running sums of one stage take. */
static uint32_t get_min_matmul_bytes(uint32_t type, uint32_t row_count)
{
	return cuda_get_stage_tile_count(type) * (PARTIAL_BYTES + SUM_BYTES) << cuda_get_row_pair_shift(row_count);
}

/* A smaller tile group rereads the input, and a smaller partial buffer needs more barriers.  The first costs more. */
static void lay_out_matmul_scratch(const struct compiler *compiler, struct cuda_task *task)
{
	struct cuda_matmul_task *matmul = &task->matmul;
	const uint32_t shift = cuda_get_row_pair_shift(matmul->input.row_count);
	const uint32_t step = cuda_get_stage_tile_count(matmul->job.matrix.type);
	const uint32_t tile_count = howmany(howmany(matmul->job.matrix.outs, TILE), task->block_count);

	matmul->block_tile_count = howmany(matmul->job.matrix.outs, TILE) / task->block_count;
	matmul->larger_block_count = howmany(matmul->job.matrix.outs, TILE) % task->block_count;
	matmul->sums_offset = get_input_scratch_bytes(&matmul->input);
	const uint32_t pair_bytes = (compiler->scratch_bytes - matmul->sums_offset) >> shift;
	const uint32_t max_group_size = MAX(MIN(pair_bytes - step * PARTIAL_BYTES, pair_bytes / 2) / SUM_BYTES, step);
	matmul->group_tile_count = howmany(tile_count, howmany(tile_count, max_group_size));
	matmul->partials_offset = matmul->sums_offset + (matmul->group_tile_count * SUM_BYTES << shift);
	matmul->partial_capacity = (pair_bytes - matmul->group_tile_count * SUM_BYTES) / PARTIAL_BYTES;
}

/* The relative time that a block takes for one tile.  A stage costs about as much as one chunk of NVFP4. */
static uint32_t estimate_tile_cost(const struct cuda_matmul_task *matmul)
{
	return matmul->input.prepare.to.count * MAX(cuda_blocks(matmul->job.matrix.type), 2u);
}

/* Whether the next launch is a routing that reads the output of `job`. */
static bool feeds_routing(const struct compiler *compiler, const struct cuda_job *job)
{
	const struct cuda_launch *next = cuda_get_next_launch(compiler->c, compiler->launch);
	const struct route_args *route = next && next->kernel == &bolt_cuda_route ? (const void *)(next + 1) : nullptr;

	return route && (job->y.data == route->router.logits.data || job->y.data == route->prepare.input.x.data);
}

/*
 * Divides the blocks from `first_block` on among `count` concurrent matmul tasks: each block goes to the task that
 * would otherwise finish last.  A router and its latent projection count as slower, so that they finish early and the
 * shared expert hides the latency of the routing.
 */
static void assign_blocks(const struct compiler *compiler, struct cuda_task *tasks, uint32_t count,
                          uint32_t first_block)
{
	const float routing_weight = compiler->launch->row_count == 1 ? 2.5f : 1.5f;
	float costs[MAX_MATMUL_TASKS];

	for (uint32_t i = 0; i < count; i++)
		costs[i] = (float)estimate_tile_cost(&tasks[i].matmul) *
		           (feeds_routing(compiler, &tasks[i].matmul.job) ? routing_weight : 1);
	for (uint32_t used = first_block + count; used < compiler->block_count; used++) {
		struct cuda_task *slowest = nullptr;
		float max_cost = 0;
		for (size_t i = 0; i < count; i++) {
			const uint32_t tile_count =
			        howmany(howmany(tasks[i].matmul.job.matrix.outs, TILE), tasks[i].block_count);
			if (tile_count > 1 && (float)tile_count * costs[i] > max_cost) {
				max_cost = (float)tile_count * costs[i];
				slowest = &tasks[i];
			}
		}
		if (slowest)
			slowest->block_count++;
	}
	for (struct cuda_task *task = tasks; task < tasks + count; first_block += task++->block_count) {
		task->first_block = (uint16_t)(first_block % compiler->block_count);
		lay_out_matmul_scratch(compiler, task);
	}
}

static bool translate_matmul(struct compiler *compiler, const struct product_args *a)
{
	struct cuda_program *program = compiler->program;
	struct prepare_args inputs[FORM_COUNT] = {};
	const uint32_t header_bytes =
	        cuda_get_input_header_bytes(BOLT_MAX_PERSISTENT_ROWS * cuda_chunks(FORM_F32, a->input.width), false);
	const bool is_wide =
	        header_bytes + get_min_matmul_bytes(BOLT_IQ2_XXS, BOLT_MAX_PERSISTENT_ROWS) <= compiler->scratch_bytes;
	const uint32_t row_count = a->input.rows, group_size = is_wide ? BOLT_MAX_PERSISTENT_ROWS : 8;

	if (row_count > MAX_ROW_GROUPS * group_size)
		return false;
	for (const struct cuda_job *job = a->jobs; job < a->jobs + a->job_count; job++) {
		const uint32_t form = cuda_form_of(job->matrix.type);
		const uint32_t type = form == FORM_F16 ? BOLT_IQ2_XXS : job->matrix.type;
		if (inputs[form].to.count)
			continue;
		inputs[form] =
		        (struct prepare_args){ .input = a->input,
			                       .to = { .count = cuda_chunks(form, a->input.width), .form = form } };
		if (!plan_input(compiler, &inputs[form], MIN(row_count, group_size),
		                compiler->scratch_bytes - get_min_matmul_bytes(type, MIN(row_count, group_size))))
			return false;
	}

	const uint32_t first_index = program->task_count;
	for (const struct cuda_job *job = a->jobs; job < a->jobs + a->job_count; job++)
		for (uint32_t row = 0; row < row_count; row += group_size)
			append_task(compiler, TASK_MATMUL, 1)->matmul = (struct cuda_matmul_task){
				.input = { .prepare = inputs[cuda_form_of(job->matrix.type)],
				           .first_row = row,
				           .row_count = MIN(row_count - row, group_size) },
				.job = *job,
			};
	/*
	 * A matmul that is independent of the experts before it runs on the blocks that they leave idle, and ahead of
	 * the weighted sum, whose dependency it then hides.
	 */
	const bool overlaps_experts = first_index && first_index + 1 == program->task_count &&
	                              program->tasks[first_index - 1].kind == TASK_combine &&
	                              bolt_cuda_find_dependency(program, first_index) < first_index;
	assign_blocks(compiler, program->tasks + first_index, program->task_count - first_index,
	              overlaps_experts ? compiler->busy_block_count : 0);
	if (overlaps_experts)
		move_last_task(program, first_index - 1);
	return true;
}

/* The routing launch and the fused experts' launch after it become one task. */
static bool translate_experts(struct compiler *compiler, const struct route_args *a)
{
	const struct cuda_launch *next = cuda_get_next_launch(compiler->c, compiler->launch);
	const uint32_t row_count = compiler->launch->row_count, route_count = row_count * a->router.experts_per_token;
	struct cuda_experts_task experts = {
		.input = { .prepare = a->prepare, .row_count = row_count },
		.router = a->router,
		.up_weights = a->first_up.data,
		.down_weights = a->first_down.data,
		.up_scale = a->first_up.scale,
		.routes = a->routing.routes,
		.panel_count = a->first_up.outs / PANEL,
	};

	if (!next || next->kernel != &bolt_cuda_fused_experts || !a->is_uniform || a->first_up.type != BOLT_IQ2_XXS ||
	    a->first_down.type != BOLT_IQ2_XXS || row_count > BOLT_MAX_PERSISTENT_ROWS ||
	    route_count > PERSISTENT_MAX_ROUTES || a->router.expert_count > PERSISTENT_MAX_EXPERTS ||
	    !plan_input(compiler, &experts.input.prepare, row_count,
	                compiler->scratch_bytes - sizeof(struct cuda_experts_scratch)))
		return false;
	experts.results = ((const struct tiles_args *)(next + 1))->jobs[0].y;
	experts.scratch_offset = get_input_scratch_bytes(&experts.input);

	/* Only for one row is the item count known here. */
	const uint32_t item_count = route_count * experts.panel_count, remainder = item_count % compiler->block_count;
	append_task(compiler, TASK_EXPERTS, item_count)->experts = experts;
	compiler->busy_block_count =
	        row_count == 1 && remainder * 100 <= compiler->block_count * MAX_BUSY_PERCENT ? remainder : 0;
	return true;
}

static bool translate_attention(struct compiler *compiler, const struct attention_args *a)
{
	const struct cuda_grid *grid = &compiler->launch->grid;
	struct cuda_task *task = append_grid_task(compiler, TASK_ATTENTION);

	task->attention.warp_count = grid->threads / 32;
	task->attention.span_count = grid->z;
	task->block_count = (uint16_t)MIN(grid->x * grid->y * grid->z, compiler->block_count);
	return !a->extent;
}

static bool translate_shared_kernel(struct compiler *compiler)
{
#define MATCH_KERNEL(name, Args, body) { &bolt_cuda_##name, TASK_##name },
	static const struct {
		const struct cuda_kernel *kernel;
		enum cuda_task_kind kind;
	} kernels[] = { { &bolt_cuda_scan, TASK_SCAN },
		        { &bolt_cuda_save_scan_inputs, TASK_SAVE_SCAN_INPUTS },
		        CUDA_SHARED_KERNELS(MATCH_KERNEL) };
	const struct cuda_launch *launch = compiler->launch;

	for (size_t i = 0; i < LEN(kernels); i++) {
		if (kernels[i].kernel != launch->kernel)
			continue;
		struct cuda_task *task = append_grid_task(compiler, kernels[i].kind);
		/* These are off the critical path, and the last blocks have the fewest tiles of the next matmul. */
		if (task->kind == TASK_SAVE_SCAN_INPUTS || task->kind == TASK_rows)
			task->first_block = (uint16_t)(compiler->block_count - task->block_count);
		return launch->grid.shared_bytes <= compiler->scratch_bytes;
	}
	return false;
}

static bool translate_launch(struct compiler *compiler)
{
	const struct cuda_kernel *kernel = compiler->launch->kernel;
	const void *arguments = compiler->launch + 1;

	if (compiler->program->task_count + MAX_MATMUL_TASKS + FORM_COUNT > MAX_TASKS)
		return false;
	if (kernel == &bolt_cuda_product_8 || kernel == &bolt_cuda_product_16)
		return translate_matmul(compiler, arguments);
	if (kernel == &bolt_cuda_route)
		return translate_experts(compiler, arguments);
	if (kernel == &bolt_cuda_attend_64 || kernel == &bolt_cuda_attend_64_8bit || kernel == &bolt_cuda_attend_128 ||
	    kernel == &bolt_cuda_attend_128_8bit)
		return translate_attention(compiler, arguments);
	if (kernel == &bolt_cuda_fused_experts) /* with offloaded experts its routing is in an earlier list */
		return compiler->program->task_count &&
		       compiler->program->tasks[compiler->program->task_count - 1].kind == TASK_EXPERTS;
	return translate_shared_kernel(compiler);
}

/* A prepare task runs on the last blocks of the task before it, which have the least work in that task. */
static void assign_prepare_blocks(struct cuda_program *program, uint32_t block_count)
{
	uint32_t end = 0;

	for (struct cuda_task *task = program->tasks; task < program->tasks + program->task_count; task++) {
		if (task->kind == TASK_PREPARE)
			end = task->first_block = (uint16_t)((end + block_count - task->block_count) % block_count);
		else
			end = task->first_block + task->block_count;
	}
}

static bool lay_out_shared_memory(const struct cuda *c, struct persistent_args *args)
{
	const uint32_t codebook_bytes = (uint32_t)c->codebook.copies * CODEBOOK_BYTES,
	               total = (uint32_t)c->card.shared_bytes - CONTROL_BYTES;
	const uint32_t scratch_bytes = c->persistent.row_count > 8 ? MIN_WIDE_SCRATCH_BYTES : MIN_SCRATCH_BYTES;

	if (total < codebook_bytes + scratch_bytes + MIN_STAGES * STAGE_BYTES)
		return false;
	args->stage_count = MIN((total - codebook_bytes - scratch_bytes) / STAGE_BYTES, MAX_STAGES);
	args->max_stages_in_flight = MIN(args->stage_count, MAX_STAGES_IN_FLIGHT);
	args->ring_offset = (total - args->stage_count * STAGE_BYTES) / 128 * 128;
	args->codebook_offset = args->ring_offset - codebook_bytes;
	return true;
}

bool bolt_cuda_compile_program(const struct cuda *c, struct cuda_program *program, struct persistent_args *args)
{
	struct compiler compiler = { .c = c, .program = program, .block_count = c->card.processors };

	program->task_count = 0;
	if (!lay_out_shared_memory(c, args))
		return false;
	compiler.scratch_bytes = args->codebook_offset;
	for (; (compiler.launch = cuda_get_next_launch(c, compiler.launch)); compiler.launch_index++)
		if (!translate_launch(&compiler))
			return false;
	assign_prepare_blocks(program, compiler.block_count);
	args->task_count = program->task_count;
	return bolt_cuda_set_dependencies(program);
}
