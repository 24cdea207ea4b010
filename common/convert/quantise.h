/* From floats to blocks, with the least squared error that a short search finds. */
#pragma once

#include "base/blocks.h"

/* For the three plain types, Q8_0, Q4_K, Q6_K, NVFP4 and IQ2_XXS.  `count` is a whole number of blocks. */
void bolt_quantise(enum bolt_type type, void *blocks, const float *x, size_t count);

/* The largest that NVFP4 holds.  A tensor's scale brings its weights within that. */
#define BOLT_NVFP4_RANGE (6 * 448.0f)

/* In quantise_iq2.c. */
void bolt_quantise_iq2_xxs(struct bolt_iq2_xxs *block, const float *x);
