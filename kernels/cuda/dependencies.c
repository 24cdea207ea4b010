/*
 * Derives the dependencies between tasks from the memory that they read and write.  A task waits for the last earlier
 * task that it conflicts with, whose counter also covers all tasks before that one.
 */
#include "kernels/cuda/program.h"

/* Recurrent state and KV cache are reached through the batch's tables, so a layer's part is identified by its offset.
 */
enum address_space { SPACE_MEMORY, SPACE_SSM_STATE, SPACE_SCAN_INPUTS, SPACE_KV_CACHE, SPACE_ANCHOR_CACHE };

enum access_mode { ACCESS_READ, ACCESS_WRITE };

struct access {
	enum address_space space;
	enum access_mode mode;
	uintptr_t begin, end;
};

struct access_list {
	struct access items[12];
	size_t count;
};

static void add_range(struct access_list *list, enum access_mode mode, const void *start, size_t bytes)
{
	if (start)
		list->items[list->count++] =
		        (struct access){ .mode = mode, .begin = (uintptr_t)start, .end = (uintptr_t)start + bytes };
}

static void add_rows(struct access_list *list, enum access_mode mode, struct cuda_rows rows, size_t row_count,
                     size_t width)
{
	if (row_count)
		add_range(list, mode, rows.data, ((row_count - 1) * rows.stride + width) * sizeof(float));
}

static void add_layer_state(struct access_list *list, enum access_mode mode, enum address_space space, size_t offset)
{
	list->items[list->count++] =
	        (struct access){ .space = space, .mode = mode, .begin = offset, .end = offset + 1 };
}

static void add_raw_input(struct access_list *list, const struct cuda_input *input, uint32_t row_count)
{
	add_rows(list, ACCESS_READ, input->x, row_count, input->width);
	add_rows(list, ACCESS_READ, input->gate, row_count, input->width);
}

/* The scales and the factors follow the chunks. */
static void add_encoded_input(struct access_list *list, enum access_mode mode, const struct prepare_args *prepare)
{
	add_range(list, mode, prepare->to.chunks,
	          cuda_get_encoded_input_bytes(prepare->input.rows * prepare->to.count));
}

static void add_task_input(struct access_list *list, const struct cuda_task_input *input, uint32_t row_count)
{
	if (input->prepare.to.chunks)
		add_encoded_input(list, ACCESS_READ, &input->prepare);
	else
		add_raw_input(list, &input->prepare.input, row_count);
}

static void add_matmul(struct access_list *list, const struct cuda_matmul_task *matmul, uint32_t row_count)
{
	struct cuda_rows y = matmul->job.y;

	y.data += matmul->input.first_row * y.stride;
	add_task_input(list, &matmul->input, row_count);
	add_rows(list, ACCESS_WRITE, y, matmul->input.row_count, matmul->job.matrix.outs);
}

static void add_experts(struct access_list *list, const struct cuda_experts_task *experts, uint32_t row_count)
{
	const size_t route_count = (size_t)row_count * experts->router.experts_per_token;

	add_task_input(list, &experts->input, row_count);
	add_rows(list, ACCESS_READ, experts->router.logits, row_count, experts->router.expert_count);
	add_range(list, ACCESS_WRITE, experts->routes, route_count * sizeof *experts->routes);
	add_rows(list, ACCESS_WRITE, experts->results, route_count * experts->panel_count, experts->results.stride);
}

static void add_combine(struct access_list *list, const struct combine_args *a, uint32_t row_count)
{
	const size_t route_count = (size_t)row_count * a->routing.top;

	add_range(list, ACCESS_READ, a->routing.routes, route_count * sizeof *a->routing.routes);
	add_rows(list, ACCESS_READ, a->results, route_count * a->parts, a->width);
	add_rows(list, ACCESS_WRITE, a->y, row_count, a->width);
}

static void add_mamba(struct access_list *list, const struct cuda_task *task, uint32_t row_count)
{
	const struct mamba_args *a = &task->mamba;

	add_rows(list, ACCESS_READ, a->raw, row_count, a->channel_count + a->shape.heads);
	add_layer_state(list, task->kind == TASK_SCAN ? ACCESS_READ : ACCESS_WRITE, SPACE_SCAN_INPUTS, a->state);
	if (task->kind == TASK_SCAN) {
		add_layer_state(list, ACCESS_WRITE, SPACE_SSM_STATE, a->state);
		add_rows(list, ACCESS_READ, a->gate, row_count, bolt_mamba_inner(&a->shape));
		add_rows(list, ACCESS_WRITE, a->y, row_count, bolt_mamba_inner(&a->shape));
	}
}

static void add_attention(struct access_list *list, const struct cuda_task *task, uint32_t row_count)
{
	const struct attention_args *a = &task->attention.args;
	const size_t query_width = (size_t)a->heads * a->width, key_width = (size_t)a->kv_heads * a->width;
	const size_t partial_bytes =
	        sizeof(float) * PARTIAL_FLOATS * a->splits * a->heads * (a->end_row - a->first_row);
	const size_t cache_offset = a->ring ? a->ring_start : (uintptr_t)a->cache;

	if (task->kind == TASK_cache_rows) {
		const enum access_mode mode = a->k_gain || a->has_rope ? ACCESS_WRITE : ACCESS_READ;
		add_rows(list, mode, a->q, a->heads ? row_count : 0, query_width);
		add_rows(list, mode, a->k, row_count, key_width);
		add_rows(list, ACCESS_READ, a->v, row_count, key_width);
		add_layer_state(list, ACCESS_WRITE, SPACE_KV_CACHE, cache_offset);
	} else if (task->kind == TASK_ATTENTION) {
		add_rows(list, ACCESS_READ, a->q, row_count, query_width);
		add_layer_state(list, ACCESS_READ, SPACE_KV_CACHE, cache_offset);
		add_range(list, ACCESS_WRITE, a->partials, partial_bytes);
	} else {
		add_range(list, ACCESS_READ, a->partials, partial_bytes);
		add_rows(list, ACCESS_WRITE, a->y, row_count, query_width);
	}
}

static struct access_list list_accesses(const struct cuda_program *program, uint32_t task_index)
{
	const struct cuda_task *task = &program->tasks[task_index];
	const uint32_t row_count = program->row_counts[task_index];
	struct access_list list = {};

	switch (task->kind) {
	case TASK_PREPARE:
		add_raw_input(&list, &task->input.prepare.input, row_count);
		add_encoded_input(&list, ACCESS_WRITE, &task->input.prepare);
		break;
	case TASK_MATMUL:
		add_matmul(&list, &task->matmul, row_count);
		break;
	case TASK_EXPERTS:
		add_experts(&list, &task->experts, row_count);
		break;
	case TASK_combine:
		add_combine(&list, &task->combine, row_count);
		break;
	case TASK_SCAN:
	case TASK_SAVE_SCAN_INPUTS:
		add_mamba(&list, task, row_count);
		break;
	case TASK_cache_rows:
	case TASK_ATTENTION:
	case TASK_merge_splits:
		add_attention(&list, task, row_count);
		break;
	case TASK_rows:
		add_raw_input(&list, &task->rows.input, row_count);
		add_rows(&list, ACCESS_WRITE, task->rows.y, task->rows.input.rows, task->rows.input.width);
		break;
	case TASK_trail_rows:
		add_rows(&list, task->trail_rows.recall ? ACCESS_WRITE : ACCESS_READ, task->trail_rows.x, row_count,
		         task->trail_rows.width);
		add_layer_state(&list, task->trail_rows.recall ? ACCESS_READ : ACCESS_WRITE, SPACE_ANCHOR_CACHE,
		                task->trail_rows.state);
		break;
	default: /* the other tasks form serial chains, and conflict with all memory */
		list.items[list.count++] = (struct access){ .mode = ACCESS_WRITE, .end = UINTPTR_MAX };
	}
	return list;
}

/* `spaces` has a bit for each address space to consider. */
static bool have_conflict(const struct access_list *first, const struct access_list *second, unsigned spaces)
{
	for (const struct access *a = first->items; a < first->items + first->count; a++)
		for (const struct access *b = second->items; b < second->items + second->count; b++)
			if (a->space == b->space && spaces >> a->space & 1 &&
			    (a->mode == ACCESS_WRITE || b->mode == ACCESS_WRITE) && a->begin < b->end &&
			    b->begin < a->end)
				return true;
	return false;
}

/* Searches the tasks before `end_index` for a conflict with task `task_index`. */
static uint32_t find_conflict(const struct cuda_program *program, uint32_t task_index, uint32_t end_index,
                              unsigned spaces)
{
	const struct access_list accesses = list_accesses(program, task_index);

	for (; end_index; end_index--) {
		const uint32_t kind = program->tasks[end_index - 1].kind;
		if (!(spaces >> SPACE_MEMORY & 1) && kind != TASK_SCAN && kind != TASK_cache_rows)
			continue;
		const struct access_list earlier = list_accesses(program, end_index - 1);
		if (have_conflict(&earlier, &accesses, spaces))
			break;
	}
	return end_index;
}

uint32_t bolt_cuda_find_dependency(const struct cuda_program *program, uint32_t task_index)
{
	return find_conflict(program, task_index, task_index, ~0u);
}

bool bolt_cuda_set_dependencies(struct cuda_program *program)
{
	for (uint32_t i = 0; i < program->task_count; i++) {
		struct cuda_task *task = &program->tasks[i];
		/* The producer reads SSM state and old keys early, so only an attention's own cache_rows may precede
		 * it. */
		const uint32_t writer =
		        task->kind == TASK_ATTENTION ? find_conflict(program, i, i, 1 << SPACE_KV_CACHE) : 0;
		if ((task->kind == TASK_SCAN && find_conflict(program, i, i, 1 << SPACE_SSM_STATE)) ||
		    (writer && find_conflict(program, i, writer - 1, 1 << SPACE_KV_CACHE)))
			return false;
		task->dependency = (uint16_t)bolt_cuda_find_dependency(program, i);
		if (task->kind == TASK_SAVE_SCAN_INPUTS) /* its loads need not wait for the scan */
			task->early_dependency = (uint16_t)find_conflict(program, i, i, 1 << SPACE_MEMORY);
		if (task->dependency)
			program->tasks[task->dependency - 1].is_signaled = true;
		if (task->early_dependency)
			program->tasks[task->early_dependency - 1].is_signaled = true;
	}
	return true;
}
