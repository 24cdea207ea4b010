/* One file of the hub's cache, fetched by its digest. */
#pragma once

#include "format/http.h"
#include "format/hub.h"

/* Fails unless these bytes have f's digest. */
int bolt_blob_check(struct bolt_mapped file, const struct bolt_hub_file *f, struct bolt_error *e);

/* Leaves the whole, checked file at `path`.  What an interruption leaves in PATH.incomplete is not fetched again. */
int bolt_blob_fetch(struct bolt_http *h, const struct bolt_hub_file *f, const char *url_path, const char *path,
                    struct bolt_error *e);
