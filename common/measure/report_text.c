/* Figures as tables and as lines. */
#include <math.h>

#include "measure/report.h"
#include "text/utf8.h"

enum { CELL = 256, TEST = 0, SIZE, RUN, VALUE, UNIT, LEAST, MOST, RATIO, EXTRAS };

/* The other members that are shown, after those. */
static const struct extra {
	const char *key, *title;
	double scale;
} extras[] = {
	{ "bandwidth_share", "% of bandwidth", 100 },
	{ "bandwidth_gb_s", "bandwidth GB/s", 1 },
	{ "each_tok_s", "each", 1 },
	{ "first_token_ms", "first token ms", 1 },
	{ "gap_p50_ms", "gap p50 ms", 1 },
	{ "gap_p99_ms", "gap p99 ms", 1 },
	{ "acceptance", "% accepted", 100 },
	{ "standard_error", "standard error", 1 },
	{ "kl_median", "median", 1 },
	{ "kl_p99", "p99", 1 },
	{ "same_top", "% same top", 100 },
	{ "predicted_mib", "predicted MiB", 1 },
	{ "answer_tok_s", "decode tokens/s", 1 },
	{ "error", "error" },
};

enum { COLUMNS = EXTRAS + LEN(extras) };

const char *bolt_short_number(char text[32], double value)
{
	*text = '\0';
	if (!isnan(value))
		snprintf(text, 32,
		         fabs(value) >= 1000 && fabs(value) < 1e15 ? "%.0f"
		         : fabs(value) >= 100                      ? "%.4g"
		                                                   : "%.3g",
		         value);
	return text;
}

void bolt_report_put(FILE *stream, const char *text, enum bolt_report_format format)
{
	const bool quoted = format == BOLT_CSV && strpbrk(text, ",\"");
	struct bolt_text clean = { 0 };

	bolt_utf8_mend(&clean, bolt_str(text), true);
	fputs(quoted ? "\"" : "", stream);
	text = bolt_text_str(&clean).data;
	if (format == BOLT_CSV && *text && strchr("=+-@ \t\r\n", *text)) /* a spreadsheet would run it */
		putc('\'', stream);
	for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
		const bool late_control = at[0] == 0xc2 && at[1] < 0xa0;
		if (*at < ' ' || *at == 0x7f || late_control)
			putc(' ', stream);
		else if (format == BOLT_SVG && strchr("<>&\"", *at))
			fprintf(stream, "&#%d;", *at);
		else if (format == BOLT_MARKDOWN && strchr("\\`*_[]<>|&~$", *at))
			fprintf(stream, "\\%c", *at);
		else if (format == BOLT_CSV && *at == '"')
			fputs("\"\"", stream);
		else
			putc(*at, stream);
		at += late_control;
	}
	fputs(quoted ? "\"" : "", stream);
	bolt_text_free(&clean);
}

static bool is_number(size_t column)
{
	return column >= VALUE && column != UNIT && column != COLUMNS - 1;
}

/* With no figure, the column's title. */
static const char *cell(char text[CELL], const struct bolt_report *r, const struct bolt_figure *f, size_t column)
{
	static const char *const titles[] = { "test", "size", "run", "result", "unit", "least", "most", "ratio" };

	if (!f)
		return column < EXTRAS ? titles[column] : extras[column - EXTRAS].title;
	const char *const words[] = { f->test, f->size, r && r->run_count > 1 ? r->runs[f->run] : "",
		                      [UNIT] = f->unit };
	const double numbers[] = { [VALUE] = f->value, [LEAST] = f->least, f->most, f->ratio };
	if (column == VALUE && strcmp(f->unit, "perplexity") == 0)
		return snprintf(text, CELL, "%.6g", f->value), text;
	if (column < EXTRAS)
		return is_number(column) ? bolt_short_number(text, numbers[column]) : words[column];
	const json_t *value = json_object_get(f->record, extras[column - EXTRAS].key);
	if (json_is_number(value))
		return bolt_short_number(text, json_number_value(value) * extras[column - EXTRAS].scale);
	return bolt_json_str(value).data;
}

static size_t letters(const char *text)
{
	size_t count = 0;

	for (; *text; text++)
		count += (*text & 0xc0) != 0x80;
	return count;
}

/* A column of width 0 is empty, and left out. */
static void put_row(FILE *stream, const struct bolt_report *r, const struct bolt_figure *f, const size_t *widths,
                    enum bolt_report_format format)
{
	size_t blanks = 0;
	char text[CELL];

	for (size_t column = 0; column < COLUMNS; column++) {
		const char *word = cell(text, r, f, column);
		if (widths[column] == 0)
			continue;
		const size_t spare = format == BOLT_TABLE ? widths[column] - letters(word) : 0;
		fputs(format == BOLT_MARKDOWN        ? (column ? " | " : "| ")
		      : format == BOLT_CSV && column ? ","
		                                     : "",
		      stream);
		blanks += is_number(column) ? spare : 0;
		fprintf(stream, "%*s", *word ? (int)blanks : 0, "");
		bolt_report_put(stream, word, format);
		blanks = (*word ? 0 : blanks) + (is_number(column) ? 0 : spare) + (format == BOLT_TABLE ? 2 : 0);
	}
	fputs(format == BOLT_MARKDOWN ? " |\n" : "\n", stream);
}

void bolt_report_table(FILE *stream, const struct bolt_report *r, enum bolt_report_format format)
{
	size_t widths[COLUMNS] = { 1 };
	const char *difference;
	char text[CELL];
	json_t *unused;

	for (size_t column = 0; column < COLUMNS; column++) {
		for (size_t i = 0; i < r->count; i++)
			widths[column] = MAX(widths[column], letters(cell(text, r, &r->figures[i], column)));
		widths[column] = widths[column] ? MAX(widths[column], letters(cell(text, r, NULL, column))) : 0;
	}
	put_row(stream, r, NULL, widths, format);
	for (size_t column = 0; format == BOLT_MARKDOWN && column <= COLUMNS; column++)
		fputs(column == COLUMNS ? "|\n" : !widths[column] ? "" : is_number(column) ? "|--:" : "|---", stream);
	for (size_t i = 0; i < r->count; i++)
		put_row(stream, r, &r->figures[i], widths, format);

	FILE *notes = format == BOLT_CSV ? stderr : stream;
	if (json_object_size(r->differences))
		fprintf(notes, "%sThe settings differ:\n%s", notes == stream ? "\n" : "",
		        format == BOLT_MARKDOWN ? "\n" : "");
	json_object_foreach(r->differences, difference, unused) {
		fputs("- ", notes);
		bolt_report_put(notes, difference, format == BOLT_CSV ? BOLT_TABLE : format);
		putc('\n', notes);
	}
}

void bolt_report_line(FILE *stream, json_t *record)
{
	json_t *profile = json_object_get(record, "profile"), *floors = json_object_get(record, "profile_floor"), *ms;
	struct bolt_figure f;
	const char *name;
	char text[CELL], other[CELL];
	double total = 0;
	bool more = false;

	bolt_figure_of(&f, record);
	fprintf(stream, "%-16s %-30s %8s %s", f.test, f.size, cell(text, NULL, &f, VALUE), f.unit);
	if (!isnan(f.least))
		fprintf(stream, " (%s to %s)", cell(text, NULL, &f, LEAST), cell(other, NULL, &f, MOST));
	for (size_t column = EXTRAS; column < COLUMNS; column++) {
		if (!*cell(text, NULL, &f, column))
			continue;
		fprintf(stream, "%s%s: ", more ? "; " : "\n    ", cell(other, NULL, NULL, column));
		bolt_report_put(stream, cell(text, NULL, &f, column), BOLT_TABLE);
		more = true;
	}
	putc('\n', stream);
	json_object_foreach(profile, name, ms)
		total += json_number_value(ms);
	json_object_foreach(profile, name, ms)
		fprintf(stream, "    %10.3f ms %3.0f %%  floor %8.3f ms  %s\n", json_number_value(ms),
		        100 * json_number_value(ms) / total, json_number_value(json_object_get(floors, name)), name);
}
