/*
 * Launches.  In a pass without prompt rows they are only written down.  The list then runs as one persistent
 * kernel or, from its second occurrence on, as a graph.  Positions, pages and states reach the kernels through the
 * batch's tables, so every step of a reply writes the same list.
 */
#include <xxhash.h>

#include "kernels/cuda/host.h"

static void send(struct cuda *c, const struct cuda_launch *l, const void *arguments)
{
	cudaLaunchAttribute overlap = { .id = cudaLaunchAttributeProgrammaticStreamSerialization,
		                        .val.programmaticStreamSerializationAllowed = 1 };
	const cudaLaunchConfig_t config = {
		.gridDim = { l->grid.x, MAX(l->grid.y, 1u), MAX(l->grid.z, 1u) },
		.blockDim = { l->grid.threads, 1, 1 },
		.dynamicSmemBytes = l->grid.shared_bytes,
		.stream = c->stream,
		.attrs = &overlap,
		.numAttrs = c->card.overlaps && c->after_kernel,
	};

	void *parameters[] = { (void *)arguments, (void *)&l->end_time };

	CUDA_TRY(c, cudaLaunchKernelExC, &config, l->kernel->entry, parameters);
	c->after_kernel = true;
}

void bolt_cuda_launch(struct cuda *c, const struct cuda_kernel *kernel, struct cuda_grid grid, const void *arguments)
{
	struct cuda_launch l = { .kernel = kernel,
		                 .grid = grid,
		                 .size = (uint32_t)(sizeof l + kernel->argument_bytes) };

	if (grid.x == 0)
		return;
	if (!c->replayable) {
		send(c, &l, arguments);
		return;
	}
	l.row_count = c->batch->rows;
	if (c->launch_count == 0 || (c->batch->span_count && c->batch->spans->pages))
		c->persistent.row_count = l.row_count;
	if (c->device.profile && c->launch_count < MAX_TASKS) {
		l.end_time = c->end_times + c->launch_count;
		l.label = c->device.profile->label;
	}
	c->launch_count++;
	bolt_text_add(&c->launches, &l, sizeof l);
	bolt_text_add(&c->launches, arguments, kernel->argument_bytes);
}

static void send_all(struct cuda *c)
{
	for (const struct cuda_launch *l = nullptr; (l = cuda_get_next_launch(c, l));)
		send(c, l, l + 1);
}

static void capture(struct cuda *c, struct cuda_graph *g)
{
	cudaGraph_t graph = NULL;

	CUDA_TRY(c, cudaStreamBeginCapture, c->stream, cudaStreamCaptureModeThreadLocal);
	send_all(c);
	if (c->error) /* the stream must not stay captured */
		cudaStreamEndCapture(c->stream, &graph);
	CUDA_TRY(c, cudaStreamEndCapture, c->stream, &graph);
	CUDA_TRY(c, cudaGraphInstantiateWithFlags, &g->graph, graph, 0);
	if (graph)
		cudaGraphDestroy(graph);
}

/* The cache entry of the recorded launches.  A new one replaces the least recently used, and has last_used 0. */
static struct cuda_graph *find_pass(struct cuda *c)
{
	const XXH128_hash_t hash = XXH3_128bits(c->launches.data, c->launches.size);
	struct cuda_graph *oldest = c->graphs;

	for (struct cuda_graph *g = c->graphs; g < c->graphs + MOST_GRAPHS; g++) {
		if (g->hash[0] == hash.low64 && g->hash[1] == hash.high64)
			return g;
		oldest = g->last_used < oldest->last_used ? g : oldest;
	}
	if (oldest->graph)
		cudaGraphExecDestroy(oldest->graph);
	*oldest = (struct cuda_graph){ .hash = { hash.low64, hash.high64 } };
	return oldest;
}

static void launch_graph(struct cuda *c, struct cuda_graph *pass)
{
	if (pass->last_used == 0) {
		send_all(c);
		return;
	}
	if (!pass->graph)
		capture(c, pass);
	CUDA_TRY(c, cudaGraphLaunch, pass->graph, c->stream);
}

static void replay(struct cuda *c)
{
	struct cuda_graph *pass = find_pass(c);

	if (c->device.profile)
		bolt_cuda_start_timing(c);
	if (!bolt_cuda_launch_persistent(c, pass))
		launch_graph(c, pass);
	pass->last_used = ++c->flushes;
	if (c->device.profile)
		bolt_cuda_collect_timing(c);
}

void bolt_cuda_flush(struct cuda *c)
{
	if (c->launches.failed && !c->error) {
		c->error = cudaErrorMemoryAllocation;
		c->failed = "recording a pass";
	}
	if (c->launches.size && !c->error)
		replay(c);
	bolt_text_cut(&c->launches, 0);
	c->launch_count = 0;
	c->after_kernel = false;
}

/* Memory that is not pinned may be used again at once. */
void bolt_cuda_copy_in(struct cuda *c, void *to, const void *from, size_t bytes)
{
	bolt_cuda_flush(c);
	CUDA_TRY(c, cudaMemcpyAsync, to, from, bytes, cudaMemcpyHostToDevice, c->stream);
}

int bolt_cuda_finish(struct cuda *c, struct bolt_error *e)
{
	bolt_cuda_flush(c);
	CUDA_TRY(c, cudaStreamSynchronize, c->stream);
	return bolt_cuda_check_pass(c, e);
}
