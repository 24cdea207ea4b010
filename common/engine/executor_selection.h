/* Chooses a GPU's executor for each batch size, by running both on the loaded model. */
#pragma once

#include "engine/engine.h"

/*
 * Enables the persistent kernel for the batch sizes where it gives the graph executor's bits and is faster.  A mismatch
 * or a timeout disables it, with a message on stderr.  Only a failure of the graph executor is an error.
 */
int bolt_engine_select_executors(struct bolt_engine *engine, struct bolt_error *e);
