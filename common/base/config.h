/* The user's standing choices: XDG folders and config.yaml. */
#pragma once

#include "base/list.h"

/* Appends $variable, or else ~/fallback. */
void bolt_user_folder(struct bolt_text *path, const char *variable, const char *fallback);

/* Appends the model to use when no option names one: $BOLT_MODEL, or else the config file's. */
int bolt_default_model(struct bolt_text *name, struct bolt_error *e);
