/* Figures as an SVG: a panel of bars for each test, each bar with its number, and a whisker for its range. */
#include <math.h>

#include "measure/report.h"

enum { WIDTH = 860, MARGIN = 20, LABELS = 230, BARS = 480, BAR = 16, LINE = 20 };

/* Okabe and Ito's, which people who are colour-blind can tell apart. */
static const char *const colours[BOLT_MOST_RUNS] = { "#0072b2", "#e69f00", "#009e73", "#cc79a7",
	                                             "#56b4e9", "#d55e00", "#f0e442", "#999999" };

/* With no stream, these only measure. */
static void put_text(FILE *stream, double x, int top, const char *style, const char *text)
{
	if (!stream)
		return;
	fprintf(stream, "<text x=\"%.1f\" y=\"%d\"%s>", x, top + 13, style);
	bolt_report_put(stream, text, BOLT_SVG);
	fputs("</text>\n", stream);
}

static void put_box(FILE *stream, double x, int top, double width, int height, const char *colour)
{
	if (stream)
		fprintf(stream, "<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>\n", x, top, width,
		        height, colour);
}

static void put_bar(FILE *stream, const struct bolt_figure *f, int top, double scale)
{
	const double left = MARGIN + LABELS;
	char label[80], number[32];

	if (f->value > 0)
		put_box(stream, left, top, fmax(f->value * scale, 1), BAR, colours[f->run]);
	if (f->most > f->least && f->least >= 0)
		put_box(stream, left + f->least * scale, top + BAR / 2 - 1, (f->most - f->least) * scale, 2, "#222");
	snprintf(label, sizeof label, isnan(f->ratio) ? "%s" : "%s (%.2f\u00d7)",
	         isnan(f->value) ? "failed" : bolt_short_number(number, f->value), f->ratio);
	put_text(stream, left + fmax(fmax(f->value, f->most), 0) * scale + 6, top, "", label);
}

static int put_panel(FILE *stream, const struct bolt_figure *first, const struct bolt_figure *end, int top)
{
	const char *unit = "";
	double largest = 0;
	char title[96];

	for (const struct bolt_figure *f = first; f < end; f++) {
		largest = fmax(largest, fmax(f->value, f->most));
		unit = *f->unit ? f->unit : unit;
	}
	largest = strcmp(unit, "found") == 0 || largest == 0 ? 1 : largest;
	snprintf(title, sizeof title, *unit ? "%s, %s" : "%s", first->test,
	         strcmp(unit, "found") == 0 ? "share found" : unit);
	put_text(stream, MARGIN, top, " font-weight=\"bold\" font-size=\"15\"", title);
	const int start = top += LINE;
	for (const struct bolt_figure *f = first; f < end; top += BAR + 2, f++) {
		if (f == first || strcmp(f->size, f[-1].size) != 0)
			put_text(stream, MARGIN + LABELS - 8, top += 6, " text-anchor=\"end\"", f->size);
		put_bar(stream, f, top, BARS / largest);
	}
	put_box(stream, MARGIN + LABELS - 1, start + 2, 1, top - start, "#888");
	return top + LINE;
}

static int put_all(FILE *stream, const struct bolt_report *r)
{
	const char *difference;
	json_t *unused;
	int top = MARGIN;

	for (size_t run = 0; run < r->run_count && r->run_count > 1; run++, top += LINE) {
		put_box(stream, MARGIN, top, BAR, BAR, colours[run]);
		put_text(stream, MARGIN + BAR + 6, top, "", r->runs[run]);
	}
	top += r->run_count > 1 ? LINE / 2 : 0;
	for (const struct bolt_figure *first = r->figures, *end = first; first < r->figures + r->count; first = end) {
		while (end < r->figures + r->count && strcmp(end->test, first->test) == 0)
			end++;
		top = put_panel(stream, first, end, top);
	}
	put_text(stream, MARGIN, top, " fill=\"#555\"",
	         "Bars are medians, and lines their ranges. Each panel has its own scale.");
	if (json_object_size(r->differences))
		put_text(stream, MARGIN, top += LINE, " font-weight=\"bold\"", "The settings differ:");
	json_object_foreach(r->differences, difference, unused)
		put_text(stream, MARGIN, top += LINE, " fill=\"#555\"", difference);
	return top + LINE + MARGIN;
}

void bolt_report_chart(FILE *stream, const struct bolt_report *r)
{
	const int height = put_all(NULL, r);

	fprintf(stream,
	        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%1$d\" height=\"%2$d\" viewBox=\"0 0 %1$d %2$d\" "
	        "font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n",
	        WIDTH, height);
	put_box(stream, 0, 0, WIDTH, height, "#fff");
	put_all(stream, r);
	fputs("</svg>\n", stream);
}
