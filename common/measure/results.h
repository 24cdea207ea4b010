/* What a measurement found: series of numbers, and records that carry their circumstances. */
#pragma once

#include "base/options.h"
#include "format/streams.h"

/* It starts zeroed. */
struct bolt_series {
	struct bolt_text values; /* of double */
};

void bolt_series_add(struct bolt_series *s, double value);
size_t bolt_series_count(const struct bolt_series *s);
/* 0.5 is the median.  NAN if it is empty.  It sorts the series. */
double bolt_series_quantile(struct bolt_series *s, double share);
void bolt_series_free(struct bolt_series *s);

/* These two leave out a NAN. */
void bolt_record_set(json_t *record, const char *key, double value);
/* "runs" and their median, "tok_s".  It frees the series. */
void bolt_record_set_runs(json_t *record, struct bolt_series *rates);

struct bolt_results {
	json_t *common; /* members of every record */
	FILE *file;     /* beside standard output; or NULL */
	const char *path;
};

/* `settings` is a table of options, whose values go into every record.  Records are also appended to `path`, if any. */
int bolt_results_open(struct bolt_results *r, const struct bolt_option *settings, const char *path,
                      struct bolt_error *e);
void bolt_results_close(struct bolt_results *r);

/* Takes its reference, and writes it at once: as a line for people if standard output is a terminal. */
int bolt_results_add(struct bolt_results *r, json_t *record, struct bolt_error *e);
