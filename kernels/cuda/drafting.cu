/* The drafter's kernels. */
#include "kernels/cuda/drafting.cuh"

SHARED_KERNEL(blend_rows, blend_args, 2, blend_rows);
SHARED_KERNEL(trail_rows, trail_args, 2, copy_trail_rows);
SHARED_KERNEL(summarize_draft_logits, lattice_args, 2, summarize_draft_logits);
SHARED_KERNEL(nominate, lattice_args, 2, select_draft_candidates);
SHARED_KERNEL(attend_nodes, lattice_args, 2, attend_nodes);
SHARED_KERNEL(pair_nodes, lattice_args, 2, concat_anchor_features);
SHARED_KERNEL(score_edges, lattice_args, 2, score_lattice_edges);
SHARED_KERNEL(walk, lattice_args, 2, select_lattice_path);
