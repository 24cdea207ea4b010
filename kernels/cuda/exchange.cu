/* The one block that runs between two asynchronous passes.  It overlaps neither.  See pipeline.c. */
#include "kernels/cuda/warp.cuh"

static DEVICE void upload_tables(const exchange_args &a)
{
	uint32_t index = 0;

	for (uint32_t offset = threadIdx.x; offset < a.vector_count; offset += EXCHANGE_THREADS) {
		while (offset >= a.segments[index].end_offset)
			index++;
		const cuda_segment &segment = a.segments[index];
		static_cast<uint4 *>(segment.destination)[offset - segment.start_offset] =
		        static_cast<const uint4 *>(segment.source)[offset - segment.start_offset];
	}
}

static DEVICE void apply_patch(const exchange_args &a, const cuda_patch &patch, const int32_t *sampled)
{
	const bolt_link &link = a.links[patch.link_index];
	const uint32_t accepted_count = bolt_link_count_accepted(&link, a.draw_count ? sampled : nullptr, a.ids);
	const uint32_t rejected_count = link.row_count - accepted_count;

	if (patch.span) {
		patch.span->position -= rejected_count;
		patch.span->kept -= min(patch.span->kept, rejected_count);
	}
	if (patch.token) {
		/* Non-finite logits give -1, which the host reports.  It must not index the embedding table. */
		const int32_t token = sampled[link.first_row + accepted_count - 1];
		*patch.token = token < 0 ? 0 : token;
	}
	if (patch.draw)
		patch.draw->key = bolt_draw_key(patch.seed, patch.position - rejected_count);
}

static DEVICE void exchange(const exchange_args &a)
{
	int32_t *sampled = shared_at<int32_t>(0);

	wait_for_previous_kernel();
	for (uint32_t i = threadIdx.x; i < a.draw_count; i += EXCHANGE_THREADS)
		a.host_sampled[i] = sampled[i] = a.drawn[i].choice.token;
	for (uint32_t i = threadIdx.x; i < a.id_count; i += EXCHANGE_THREADS)
		a.host_ids[i] = a.ids[i];
	upload_tables(a);
	__syncthreads();
	for (uint32_t i = threadIdx.x; i < a.patch_count; i += EXCHANGE_THREADS)
		apply_patch(a, a.patches[i], sampled);
}

KERNEL(exchange, exchange_args, EXCHANGE_THREADS, 1, exchange);
