/* Measures the operations inside a recorded pass, from the time at which each launch or task ends on the GPU. */
#include "kernels/cuda/host.h"

void bolt_cuda_start_timing(struct cuda *c)
{
	CUDA_TRY(c, cudaMemsetAsync, c->end_times, 0, MAX_TASKS * sizeof *c->end_times, c->stream);
}

/* Operations overlap, so each is charged from the latest earlier end to its own.  The first has no such start. */
void bolt_cuda_collect_timing(struct cuda *c)
{
	unsigned long long end_times[MAX_TASKS], latest = 0;

	CUDA_TRY(c, cudaMemcpyAsync, end_times, c->end_times, sizeof end_times, cudaMemcpyDeviceToHost, c->stream);
	CUDA_TRY(c, cudaStreamSynchronize, c->stream);
	for (const struct cuda_launch *l = nullptr; !c->error && (l = cuda_get_next_launch(c, l)) && l->end_time;) {
		const unsigned long long end_time = MAX(end_times[l->end_time - c->end_times], latest);
		c->device.profile->seconds[l->label] += latest ? (double)(end_time - latest) * 1e-9 : 0;
		latest = end_time;
	}
}
