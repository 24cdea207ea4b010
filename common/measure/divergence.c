#include <errno.h>
#include <stdlib.h>

#include "measure/quality.h"

struct side {
	const char *path;
	FILE *stream;
	bool is_stdin;
	size_t rows, vocab;
	float *row;
};

struct sums {
	struct bolt_series each;
	double total, agreeing;
};

static int compare_row(struct side sides[2], struct sums *sums, struct bolt_error *e)
{
	const size_t vocab = sides->vocab;
	double totals[2], kl = 0;
	int32_t tops[2] = { 0 };

	for (size_t i = 0; i < 2; i++) {
		if (fread(sides[i].row, sizeof(float), vocab, sides[i].stream) != vocab)
			return bolt_fail(e, "%s: it ends inside an array", sides[i].path);
		if (!isfinite(totals[i] = bolt_log_total(sides[i].row, vocab)))
			return bolt_fail(e, "%s: row %zu is not finite", sides[i].path,
			                 bolt_series_count(&sums->each) + 1);
		bolt_largest_logits(&tops[i], 1, sides[i].row, (uint32_t)vocab);
	}
	/* These terms are never negative, and what they add to the usual ones sums to 0: so no rounding is left over.
	 */
	for (size_t i = 0; i < vocab; i++) {
		const double p = sides[0].row[i] - totals[0], q = sides[1].row[i] - totals[1];
		kl += exp(p) > 0 ? exp(p) * (p - q - 1) + exp(q) : exp(q);
	}
	if (!isfinite(kl))
		return bolt_fail(e, "%s rules out a token that %s allows", sides[1].path, sides[0].path);
	bolt_series_add(&sums->each, fmax(kl, 0));
	sums->total += fmax(kl, 0);
	sums->agreeing += tops[0] == tops[1];
	return 0;
}

static int compare(struct side sides[2], struct sums *sums, struct bolt_error *e)
{
	for (size_t array = 1;; array++) {
		int got[2];
		for (size_t i = 0; i < 2; i++)
			if ((got[i] = bolt_logits_next(sides[i].stream, &sides[i].rows, &sides[i].vocab, e)) < 0)
				return bolt_fail_in(e, "%s", sides[i].path);
		if (got[0] != got[1])
			return bolt_fail(e, "%s has no array %zu", sides[got[0]].path, array);
		if (!got[0])
			return bolt_series_count(&sums->each) ? 0 : bolt_fail(e, "there are no logits");
		if (sides[0].rows != sides[1].rows || sides[0].vocab != sides[1].vocab)
			return bolt_fail(e, "array %zu is %zu x %zu in one stream, and %zu x %zu in the other", array,
			                 sides[0].rows, sides[0].vocab, sides[1].rows, sides[1].vocab);
		if (sides->vocab == 0 || sides->vocab > BOLT_MAX_VOCAB)
			return bolt_fail(e, "array %zu has %zu columns; the limit is %d", array, sides->vocab,
			                 BOLT_MAX_VOCAB);
		for (size_t row = 0; row < sides->rows; row++)
			if (compare_row(sides, sums, e) < 0)
				return -1;
	}
}

int bolt_divergence(char *const paths[2], struct bolt_results *results, struct bolt_error *e)
{
	struct side sides[2] = { { paths[0] }, { paths[1] } };
	struct sums sums = { 0 };
	int status = 0;

	for (struct side *s = sides; s < sides + 2 && status == 0; s++) {
		s->is_stdin = strcmp(s->path, "-") == 0;
		if (!(s->stream = s->is_stdin ? stdin : fopen(s->path, "re")) ||
		    !(s->row = malloc(BOLT_MAX_VOCAB * sizeof *s->row)))
			status = bolt_fail(e, "%s: %s", s->path, strerror(errno));
	}
	if (status == 0 && (status = compare(sides, &sums, e)) == 0) {
		const double count = (double)bolt_series_count(&sums.each),
		             median = bolt_series_quantile(&sums.each, 0.5),
		             worst = bolt_series_quantile(&sums.each, 0.99);
		status = bolt_results_add(results,
		                          json_pack("{ss sI sf sf sf sf}", "test", "kl", "tokens", (json_int_t)count,
		                                    "kl_mean", sums.total / count, "kl_median", median, "kl_p99", worst,
		                                    "same_top", sums.agreeing / count),
		                          e);
	}
	for (struct side *s = sides; s < sides + 2; s++) {
		if (s->stream && !s->is_stdin)
			fclose(s->stream);
		free(s->row);
	}
	bolt_series_free(&sums.each);
	return status;
}
