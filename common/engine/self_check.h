#pragma once

#include "model/model.h"

/*
 * Runs a small problem through each of a device's kernels and through the CPU's plain ones, and fails if they differ.
 * From `limits` it takes the width of attention and the kind of cache.
 */
int bolt_self_check(const struct bolt_ops *ops, const struct bolt_limits *limits, const struct bolt_model *model,
                    struct bolt_error *e);
