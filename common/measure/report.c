/* Gathers records into figures. */
#include "measure/report.h"

#include <math.h>
#include <stdlib.h>

#include "text/utf8.h"

enum { MOST_FIGURES = 10000 };

static double number(const json_t *record, const char *key)
{
	return json_is_number(json_object_get(record, key)) ? json_number_value(json_object_get(record, key)) : NAN;
}

static void add_size(struct bolt_text *out, const json_t *record, const char *key, const char *before,
                     const char *after)
{
	const double n = number(record, key);
	const bool thousands = n >= 2048 && fmod(n, 1024) == 0;

	if (n > 0 || (n == 0 && *after == '%'))
		bolt_text_printf(out, "%s%s%.10g%s%.*s", out->size ? ", " : "", before, thousands ? n / 1024 : n,
		                 thousands ? "K" : "", (int)strlen(after) - (n == 1 && *after == ' '), after);
}

static void name_figure(struct bolt_figure *f, const char *test, const json_t *record)
{
	struct bolt_text size = { 0 };

	add_size(&size, record, "tokens", "", " tokens");
	add_size(&size, record, "depth", "depth ", "");
	add_size(&size, record, "context", "context ", "");
	add_size(&size, record, "streams", "", " streams");
	add_size(&size, record, "needles", "", " needles");
	add_size(&size, record, "position", "at ", "%");
	snprintf(f->test, sizeof f->test, "%s", test);
	snprintf(f->size, sizeof f->size, "%s", bolt_text_str(&size).data);
	f->test[bolt_utf8_valid(bolt_str(f->test))] = '\0';
	bolt_text_free(&size);
}

bool bolt_figure_of(struct bolt_figure *f, json_t *record)
{
	static const char *const kinds[][2] = { { "peak_mib", "MiB" },
		                                { "tok_s", "tokens/s" },
		                                { "perplexity", "perplexity" },
		                                { "kl_mean", "nats" },
		                                { "found", "found" } };
	const char *test = json_string_value(json_object_get(record, "test"));

	*f = (struct bolt_figure){ record, "", .value = NAN, NAN, NAN, NAN };
	for (size_t i = 0; i < LEN(kinds) && isnan(f->value); i++)
		f->unit = isnan(f->value = number(record, kinds[i][0])) ? "" : kinds[i][1];
	name_figure(f, test ? test : "", record);
	const json_t *runs = json_object_get(record, "runs");
	for (size_t i = 0; i < json_array_size(runs) && json_array_size(runs) > 1; i++) {
		f->least = fmin(f->least, json_number_value(json_array_get(runs, i)));
		f->most = fmax(f->most, json_number_value(json_array_get(runs, i)));
	}
	return test && (!isnan(f->value) || json_object_get(record, "error"));
}

static json_t *member(json_t *object, const char *key)
{
	if (!json_object_get(object, key))
		json_object_set_new(object, key, json_object());
	return json_object_get(object, key);
}

/* `tests` is {test: {size: {run: {record, values}}}}, and jansson keeps the order. */
static void file_record(json_t *tests, size_t run, json_t *record, size_t *count)
{
	struct bolt_figure f;

	if (!bolt_figure_of(&f, record))
		return;
	json_t *entry = member(member(member(tests, f.test), f.size), (char[]){ (char)('0' + run), 0 }),
	       *runs = json_object_get(record, "runs");
	if (json_object_size(entry) == 0)
		*count += json_object_set_new(entry, "values", json_array()) == 0;
	json_object_set(entry, "record", record);
	if (json_array_size(runs))
		json_array_extend(json_object_get(entry, "values"), runs);
	else
		json_array_append_new(json_object_get(entry, "values"), json_real(f.value));
}

/* A request's record counts as two tests, of whatever size. */
static void file_request(json_t *tests, size_t run, json_t *record, size_t *count)
{
	static const char *const halves[][2] = { { "requests' prefill", "prefill_tok_s" },
		                                 { "requests' decode", "decode_tok_s" } };

	for (size_t i = 0; i < LEN(halves); i++) {
		json_t *half = number(record, halves[i][1]) > 0 ? json_copy(record) : NULL;
		json_object_update_new(half, json_pack("{ss sO?}", "test", halves[i][0], "tok_s",
		                                       json_object_get(record, halves[i][1])));
		file_record(tests, run, half, count);
		json_decref(half);
	}
}

/* A server's log also has its messages. */
static int read_run(json_t *tests, size_t run, char *const *path, size_t *count, struct bolt_error *e)
{
	const size_t before = *count;
	struct bolt_reader in;
	struct bolt_str line;
	int got;

	bolt_reader_open(&in, path, 1);
	while ((got = bolt_reader_next(&in, BOLT_READ_LINE, false, &line, e)) > 0) {
		if (bolt_trim(line).size == 0 || bolt_str_starts(line, "bolt-"))
			continue;
		json_t *record = bolt_json_parse(line, e);
		(json_object_get(record, "test") ? file_record : file_request)(tests, run, record, count);
		json_decref(record);
		if (record && *count <= MOST_FIGURES)
			continue;
		if (record)
			bolt_error_set(e, "more than %d figures", MOST_FIGURES);
		got = bolt_reader_blame(&in, e);
		break;
	}
	bolt_reader_close(&in);
	return got == 0 && *count == before ? bolt_fail(e, "%s: no record there has a figure", *path) : got;
}

static const char *spelled(char text[32], const json_t *value)
{
	return json_is_number(value)   ? bolt_short_number(text, json_number_value(value))
	       : json_is_string(value) ? json_string_value(value)
	                               : "not set";
}

/* Which steps were run is not a setting of any one of them. */
static json_t *circumstances(json_t *record)
{
	static const char *const own[] = { "stage", "version", "model", "server", "device", "kernels", "threads" };
	static const char *const steps[] = { "test",    "prompt",  "generate",  "depth",
		                             "streams", "needles", "positions", "profile" };
	json_t *all = json_object();

	json_object_update(all, json_object_get(record, "settings"));
	json_object_update(all, json_object_get(record, "hardware"));
	for (size_t i = 0; i < LEN(own); i++)
		json_object_set(all, own[i], json_object_get(record, own[i]));
	for (size_t i = 0; i < LEN(steps); i++)
		json_object_del(all, steps[i]);
	return all;
}

static void note_differences(struct bolt_report *r, const struct bolt_figure *first, const struct bolt_figure *f)
{
	json_t *one = circumstances(first->record), *other = circumstances(f->record), *keys = json_copy(one), *value;
	const char *key;
	char a[32], b[32];

	json_object_update(keys, other);
	json_object_foreach(keys, key, value) {
		if (json_equal(json_object_get(one, key), json_object_get(other, key)) ||
		    json_object_size(r->differences) > 40)
			continue;
		struct bolt_text said = { 0 };
		bolt_text_printf(&said, "%s: %s in %s, %s in %s", key, spelled(a, json_object_get(one, key)),
		                 r->runs[first->run], spelled(b, json_object_get(other, key)), r->runs[f->run]);
		json_object_set_new_nocheck(r->differences, bolt_text_str(&said).data, json_null());
		bolt_text_free(&said);
	}
	json_decref(one);
	json_decref(other);
	json_decref(keys);
}

static void add_figures(struct bolt_report *r, json_t *runs)
{
	const struct bolt_figure *first = &r->figures[r->count];
	json_t *entry, *value;
	const char *run;
	size_t i;

	json_object_foreach(runs, run, entry) {
		struct bolt_figure *f = &r->figures[r->count++];
		struct bolt_series values = { 0 };
		bolt_figure_of(f, json_incref(json_object_get(entry, "record")));
		json_array_foreach(json_object_get(entry, "values"), i, value)
			bolt_series_add(&values, json_number_value(value));
		f->run = (size_t)(*run - '0');
		f->value = bolt_series_quantile(&values, 0.5);
		f->least = bolt_series_count(&values) > 1 ? bolt_series_quantile(&values, 0) : NAN;
		f->most = bolt_series_count(&values) > 1 ? bolt_series_quantile(&values, 1) : NAN;
		f->ratio = f != first && first->run == 0 && first->value > 0 ? f->value / first->value : NAN;
		note_differences(r, first, f);
		bolt_series_free(&values);
	}
}

int bolt_report_read(struct bolt_report *r, char *const *paths, int count, struct bolt_error *e)
{
	static char *const standard[] = { "-" };
	json_t *tests = json_object(), *sizes, *runs;
	const char *test, *size;
	size_t figures = 0;
	int status = count > BOLT_MOST_RUNS ? bolt_fail(e, "a report takes up to %d files", BOLT_MOST_RUNS) : 0;

	*r = (struct bolt_report){ .differences = json_object() };
	for (paths = count ? paths : standard; status == 0 && r->run_count < (size_t)MAX(count, 1); r->run_count++) {
		r->runs[r->run_count] = paths[r->run_count];
		status = read_run(tests, r->run_count, paths + r->run_count, &figures, e);
	}
	if (status == 0 && !(r->figures = bolt_alloc(figures, sizeof *r->figures, e)))
		status = -1;
	json_object_foreach(status == 0 ? tests : NULL, test, sizes)
		json_object_foreach(sizes, size, runs)
			add_figures(r, runs);
	json_decref(tests);
	return status;
}

void bolt_report_free(struct bolt_report *r)
{
	for (size_t i = 0; i < r->count; i++)
		json_decref(r->figures[i].record);
	free(r->figures);
	json_decref(r->differences);
}
