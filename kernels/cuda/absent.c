/* The whole back end, in a build without nvcc. */
#include "kernels/ops.h"

const struct bolt_ops *bolt_cuda_find(struct bolt_card *card, struct bolt_error *e)
{
	(void)card;
	bolt_error_set(e, "this build has no CUDA back end, since make found no nvcc");
	return NULL;
}
