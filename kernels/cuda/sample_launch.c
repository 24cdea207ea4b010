/* Launches the sampling kernels. */
#include "kernels/cuda/host.h"

void bolt_cuda_launch_sampling(struct cuda *c, const struct cuda_draw *draws, struct cuda_drawn *drawn,
                               uint32_t draw_count)
{
	const uint32_t vocab_size = c->limits.vocab;
	const struct sample_args a = {
		draws, drawn, c->work.sample.adjusted, c->work.sample.records, vocab_size, roundup(vocab_size, 4)
	};
	const struct cuda_grid slice_grid = { cuda_get_slice_block_count(vocab_size), draw_count, 1, THREADS,
		                              TOKEN_SHARED_BYTES };

	if (draw_count == 0)
		return;
	bolt_cuda_launch(c, &bolt_cuda_summarize_sample_slices, slice_grid, &a);
	bolt_cuda_launch(c, &bolt_cuda_sum_candidate_masses, slice_grid, &a);
	bolt_cuda_launch(c, &bolt_cuda_draw, (struct cuda_grid){ draw_count, 1, 1, THREADS, TOKEN_SHARED_BYTES }, &a);
}
