#pragma once

#include "engine/engine.h"

/* Reads a user's guess at a reply, as ids or as text. */
int bolt_prediction_read(struct bolt_ids *ids, const char *path, const struct bolt_engine *engine, bool as_ids,
                         struct bolt_error *e);
