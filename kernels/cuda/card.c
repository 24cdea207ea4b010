/* Finding a card, and what it can do. */
#include <stdio.h>

#include "kernels/cuda/host.h"

/* Of the overhead, this much is still to be taken once a context exists: code, graphs, the rounding of allocations. */
enum { LATER_OVERHEAD = 128 << 20 };

static int explain(cudaError_t error, struct bolt_error *e)
{
	int driver = 0;

	cudaDriverGetVersion(&driver);
	if (driver == 0)
		return bolt_fail(e, "there is no NVIDIA driver");
	if (error == cudaErrorInsufficientDriver)
		return bolt_fail(e, "the NVIDIA driver is for CUDA %d, and this build needs %d", driver / 1000,
		                 CUDART_VERSION / 1000);
	return bolt_fail(e, "%s", cudaGetErrorString(error));
}

static int describe(struct bolt_card *card, struct bolt_error *e)
{
	struct cudaDeviceProp about;
	struct cudaFuncAttributes kernel;
	size_t available, total;
	cudaError_t error = cudaGetDeviceProperties(&about, 0);

	if (error)
		return explain(error, e);
	snprintf(card->name, sizeof card->name, "%.*s", (int)sizeof card->name - 1, about.name);
	if (about.major < 8)
		return bolt_fail(e, "%s has compute capability %d.%d, and the kernels need 8.0", card->name,
		                 about.major, about.minor);
	if ((error = cudaMemGetInfo(&available, &total)) ||
	    (error = cudaFuncGetAttributes(&kernel, bolt_cuda_rows.entry)))
		return bolt_fail(e, "%s: %s", card->name, cudaGetErrorString(error));
	card->memory = available + bolt_cuda_ops.overhead - LATER_OVERHEAD;
	card->unified = about.integrated;
	return 0;
}

const struct bolt_ops *bolt_cuda_find(struct bolt_card *card, struct bolt_error *e)
{
	return card && describe(card, e) < 0 ? NULL : &bolt_cuda_ops;
}

void bolt_cuda_start(struct cuda *c)
{
#define ADDRESS(name) &bolt_cuda_##name,
	static const struct cuda_kernel *const kernels[] = { &bolt_cuda_persistent, CUDA_KERNELS(ADDRESS) };
	struct cudaDeviceProp about = { 0 };
	struct cudaFuncAttributes built = { 0 };

	CUDA_TRY(c, cudaGetDeviceProperties, &about, 0);
	CUDA_TRY(c, cudaFuncGetAttributes, &built, bolt_cuda_rows.entry);
	c->card = (struct cuda_card){
		.processors = (uint32_t)about.multiProcessorCount,
		.shared_bytes = about.sharedMemPerBlockOptin,
		.l2_bytes = (size_t)about.l2CacheSize,
		.overlaps =
		        built.ptxVersion >= 90, /* what counts is the code that runs, which may be an older card's */
	};
	snprintf(c->card.architecture, sizeof c->card.architecture, "sm_%d", 10 * about.major + about.minor);

	/* Kernels can share a multiprocessor only if they agree on how its memory is divided. */
	for (size_t i = 0; i < LEN(kernels); i++) {
		CUDA_TRY(c, cudaFuncSetAttribute, kernels[i]->entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
		         (int)c->card.shared_bytes);
		CUDA_TRY(c, cudaFuncSetAttribute, kernels[i]->entry, cudaFuncAttributePreferredSharedMemoryCarveout,
		         100);
	}
	CUDA_TRY(c, cudaStreamCreateWithFlags, &c->stream, cudaStreamNonBlocking);
	CUDA_TRY(c, cudaStreamCreateWithFlags, &c->copier, cudaStreamNonBlocking);
	CUDA_TRY(c, cudaEventCreateWithFlags, &c->routed, cudaEventDisableTiming);
	CUDA_TRY(c, cudaEventCreateWithFlags, &c->pipeline.exported, cudaEventDisableTiming);
	for (size_t i = 0; i < LEN(c->slots); i++) {
		CUDA_TRY(c, cudaEventCreateWithFlags, &c->slots[i].copied, cudaEventDisableTiming);
		CUDA_TRY(c, cudaEventCreateWithFlags, &c->slots[i].repacked, cudaEventDisableTiming);
	}
}

/* The driver's own copy, counting bytes read and bytes written. */
double bolt_cuda_bandwidth(size_t bytes, uint32_t threads)
{
	enum { TRIALS = 4, COPIES = 4 };
	const size_t half = bytes / 2;
	cudaStream_t stream = NULL;
	void *memory = NULL;
	double best = 0;
	bool sound = !cudaMalloc(&memory, bytes) && !cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) &&
	             !cudaMemsetAsync(memory, 0x5a, bytes, stream);

	(void)threads;
	for (int trial = 0; sound && trial < TRIALS; trial++) {
		const double start = bolt_now();
		for (int i = 0; i < COPIES; i++)
			sound &=
			        !cudaMemcpyAsync((char *)memory + half, memory, half, cudaMemcpyDeviceToDevice, stream);
		sound &= !cudaStreamSynchronize(stream);
		const double rate = COPIES * (double)bytes / (bolt_now() - start);
		best = MAX(best, rate);
	}
	if (stream)
		cudaStreamDestroy(stream);
	if (memory)
		cudaFree(memory);
	return sound ? best : 0;
}
