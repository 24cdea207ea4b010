/* Timing records, from any stage, for people to read. */
#pragma once

#include "format/reader.h"
#include "measure/results.h"

enum bolt_report_format { BOLT_TABLE, BOLT_MARKDOWN, BOLT_CSV, BOLT_SVG };
#define BOLT_REPORT_FORMATS "table|markdown|csv|svg"

enum { BOLT_MOST_RUNS = 8 };

/* What one run found for one test at one size. */
struct bolt_figure {
	json_t *record; /* the last, for its other members */
	const char *unit;
	size_t run;
	char test[48], size[64];
	double value, least, most; /* NAN if it failed */
	double ratio;              /* to the first run's; or NAN */
};

struct bolt_report {
	const char *runs[BOLT_MOST_RUNS]; /* their names */
	size_t run_count;
	struct bolt_figure *figures; /* by test, size and run, each in the order that it first came */
	size_t count;
	json_t *differences; /* in the circumstances of the runs: an object whose keys say them */
};

/* Each file is a run; with none, standard input is. */
int bolt_report_read(struct bolt_report *r, char *const *paths, int count, struct bolt_error *e);
void bolt_report_free(struct bolt_report *r);

/* False for a record that has none. */
bool bolt_figure_of(struct bolt_figure *f, json_t *record);

/* In report_text.c. */
void bolt_report_table(FILE *stream, const struct bolt_report *r, enum bolt_report_format format);
void bolt_report_line(FILE *stream, json_t *record);
/* Three or four digits, and no exponent where one can be avoided.  Empty for NAN. */
const char *bolt_short_number(char text[32], double value);
/* Text of a record's, on one line, which stays text in that format. */
void bolt_report_put(FILE *stream, const char *text, enum bolt_report_format format);

/* In chart.c. */
void bolt_report_chart(FILE *stream, const struct bolt_report *r);
