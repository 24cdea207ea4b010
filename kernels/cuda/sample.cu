/* The sampler's kernels. */
#include "kernels/cuda/sample.cuh"

SHARED_KERNEL(summarize_sample_slices, sample_args, 2, summarize_sample_slices);
SHARED_KERNEL(sum_candidate_masses, sample_args, 2, sum_candidate_masses);
SHARED_KERNEL(draw, sample_args, 2, select_sampled_token);
