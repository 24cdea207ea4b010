/* Runs a recorded pass as one launch of the persistent kernel, and falls back to the graph executor after a failure. */
#include <err.h>
#include <stdlib.h>
#include <strings.h>

#include "kernels/cuda/program.h"

int bolt_cuda_open_executor(struct cuda *c, struct bolt_error *e)
{
	struct bolt_executor *executor = &c->device.executor;
	struct cuda_persistent *p = &c->persistent;
	const char *name = getenv("BOLT_CUDA_EXECUTOR");

	if (!name || !*name)
		name = CUDA_EMULATED ? "persistent" : "auto";
	executor->is_automatic = strcasecmp(name, "auto") == 0;
	executor->has_valid_timing = !CUDA_EMULATED;
	if (strcasecmp(name, "persistent") == 0)
		executor->persistent_row_mask = bolt_get_row_mask(1, BOLT_MAX_PERSISTENT_ROWS);
	else if (!executor->is_automatic && strcasecmp(name, "graph") != 0)
		return bolt_fail(e, "BOLT_CUDA_EXECUTOR is '%s', expected auto, persistent or graph", name);
	if (!(p->host_program = bolt_cuda_hold(c, 1, sizeof *p->host_program, e)))
		return -1;
	*p->host_abort_flag = 0;
	CUDA_TRY(c, cudaMemsetAsync, p->counters, 0, sizeof *p->counters * 2 * COUNTER_WORDS, c->stream);
	CUDA_TRY(c, cudaMemsetAsync, p->abort_flag, 0, sizeof *p->abort_flag, c->stream);
	return 0;
}

/* Programs are appended to c->persistent.tasks.  When that is full all are dropped, and recompiled on demand. */
static void compile_program(struct cuda *c, struct cuda_graph *pass)
{
	struct cuda_persistent *p = &c->persistent;
	struct persistent_args args = {
		.abort_flag = p->abort_flag,
		.host_abort_flag = p->host_abort_flag,
		.end_times = cuda_get_next_launch(c, nullptr)->end_time,
		.codebook = c->codebook,
	};

	if ((pass->is_unsupported = !bolt_cuda_compile_program(c, p->host_program, &args)))
		return;
	if (p->stored_task_count + args.task_count > STORED_TASKS) {
		for (size_t i = 0; i < LEN(c->graphs); i++)
			c->graphs[i].program.tasks = nullptr;
		p->stored_task_count = 0;
	}
	args.tasks = p->tasks + p->stored_task_count;
	CUDA_TRY(c, cudaMemcpyAsync, p->tasks + p->stored_task_count, p->host_program->tasks,
	         args.task_count * sizeof *p->tasks, cudaMemcpyHostToDevice, c->stream);
	p->stored_task_count += args.task_count;
	pass->program = args;
}

static void disable_persistent_kernel(struct cuda *c)
{
	c->device.executor.persistent_row_mask = 0;
	c->device.executor.has_failed = true;
}

bool bolt_cuda_launch_persistent(struct cuda *c, struct cuda_graph *pass)
{
	struct cuda_persistent *p = &c->persistent;
	struct bolt_executor *executor = &c->device.executor;

	if (p->row_count > BOLT_MAX_PERSISTENT_ROWS ||
	    !(executor->persistent_row_mask & bolt_get_row_mask(p->row_count, p->row_count)))
		return false;
	if (!pass->program.tasks && !pass->is_unsupported)
		compile_program(c, pass);
	if (pass->is_unsupported || c->error)
		return false;

	struct persistent_args args = pass->program;
	cudaLaunchAttribute cooperative = { .id = cudaLaunchAttributeCooperative, .val.cooperative = 1 };
	const cudaLaunchConfig_t config = {
		.gridDim = { c->card.processors, 1, 1 },
		.blockDim = { PERSISTENT_THREADS, 1, 1 },
		.dynamicSmemBytes = c->card.shared_bytes,
		.stream = c->stream,
		.attrs = &cooperative,
		.numAttrs = 1,
	};
	args.counters = p->counters + executor->persistent_pass_count % 2 * COUNTER_WORDS;
	args.next_counters = p->counters + (executor->persistent_pass_count + 1) % 2 * COUNTER_WORDS;
	const cudaError_t error =
	        cudaLaunchKernelExC(&config, bolt_cuda_persistent.entry, (void *[]){ &args, &(void *){ nullptr } });
	if (error) {
		cudaGetLastError();
		warnx("the GPU refused the persistent kernel (%s); using the graph executor",
		      cudaGetErrorString(error));
		disable_persistent_kernel(c);
		return false;
	}
	executor->persistent_pass_count++;
	return true;
}

int bolt_cuda_check_pass(struct cuda *c, struct bolt_error *e)
{
	volatile uint32_t *abort_flag = c->persistent.host_abort_flag;

	if (c->error || !abort_flag || !*abort_flag)
		return cuda_status(c, e);
	CUDA_TRY(c, cudaStreamSynchronize, c->stream); /* a later pass may have been queued */
	*abort_flag = c->pipeline.in_flight_count > 0; /* every pass in flight fails too */
	disable_persistent_kernel(c);
	return bolt_fail(e, "the persistent kernel timed out; using the graph executor from now on");
}
