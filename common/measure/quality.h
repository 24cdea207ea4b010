/* How well a model predicts a text, and how far two streams of logits differ. */
#pragma once

#include "engine/scheduler.h"
#include "measure/results.h"

/* As llama-perplexity does: whole windows that do not overlap, each scored on its second half.  `most` may be 0. */
int bolt_perplexity(struct bolt_engine *engine, struct bolt_str text, uint32_t window, uint32_t most,
                    struct bolt_results *results, struct bolt_error *e);

/* Of the second from the first.  Either may be a pipe, and one may be "-". */
int bolt_divergence(char *const paths[2], struct bolt_results *results, struct bolt_error *e);
