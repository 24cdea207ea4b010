#include "measure/results.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/machine.h"
#include "measure/report.h"

void bolt_series_add(struct bolt_series *s, double value)
{
	if (isfinite(value))
		bolt_text_add(&s->values, &value, sizeof value);
}

size_t bolt_series_count(const struct bolt_series *s)
{
	return s->values.size / sizeof(double);
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double bolt_series_quantile(struct bolt_series *s, double share)
{
	double *values = (double *)s->values.data;
	const size_t count = bolt_series_count(s);

	if (count == 0)
		return NAN;
	qsort(values, count, sizeof *values, ascending);
	const double at = share * (double)(count - 1), low = values[(size_t)at];
	return low + (at - floor(at)) * (values[(size_t)ceil(at)] - low);
}

void bolt_series_free(struct bolt_series *s)
{
	bolt_text_free(&s->values);
}

void bolt_record_set(json_t *record, const char *key, double value)
{
	if (isfinite(value))
		json_object_set_new(record, key, bolt_json_rounded(value));
}

void bolt_record_set_runs(json_t *record, struct bolt_series *rates)
{
	json_t *runs = json_array();

	for (size_t i = 0; i < bolt_series_count(rates); i++)
		json_array_append_new(runs, bolt_json_rounded(((const double *)rates->values.data)[i]));
	bolt_record_set(record, "tok_s", bolt_series_quantile(rates, 0.5));
	json_object_set_new(record, "runs", runs);
	bolt_series_free(rates);
}

static json_t *hardware(void)
{
	FILE *f = fopen("/proc/cpuinfo", "re");
	char line[256], name[128] = "";
	struct utsname system = { 0 };

	while (f && !*name && fgets(line, sizeof line, f))
		(void)sscanf(line, "model name : %127[^\n]", name);
	if (f)
		fclose(f);
	uname(&system);
	return json_pack("{so* si so so*}", "cpu", json_string(*name ? name : system.machine), "processors",
	                 (int)bolt_machine_threads(), "memory_gib",
	                 bolt_json_rounded(round(GIB(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)))), "linux",
	                 json_string(system.release));
}

int bolt_results_open(struct bolt_results *r, const struct bolt_option *settings, const char *path,
                      struct bolt_error *e)
{
	json_t *values = json_object();
	struct bolt_text text = { 0 };

	for (const struct bolt_option *o = settings; o->name; o++, bolt_text_cut(&text, 0))
		if (bolt_option_spell(o, &text))
			json_object_set_new(values, o->name, json_string(bolt_text_str(&text).data));
	bolt_text_free(&text);
	*r = (struct bolt_results){ json_pack("{ss ss so so}", "stage", program_invocation_short_name, "version",
		                              BOLT_VERSION, "hardware", hardware(), "settings", values),
		                    path ? fopen(path, "ae") : NULL, path };
	return path && !r->file ? bolt_fail(e, "%s: %s", path, strerror(errno)) : 0;
}

void bolt_results_close(struct bolt_results *r)
{
	json_decref(r->common);
	if (r->file)
		fclose(r->file);
}

int bolt_results_add(struct bolt_results *r, json_t *record, struct bolt_error *e)
{
	int status = json_object_update_missing(record, r->common) < 0 ? bolt_fail_memory(e) : 0;

	if (status == 0 && r->file)
		status = bolt_record_write(r->file, r->path, json_incref(record), e);
	if (status == 0 && isatty(STDOUT_FILENO))
		bolt_report_line(stdout, record);
	else if (status == 0)
		status = bolt_record_write(stdout, "standard output", json_incref(record), e);
	json_decref(record);
	return status;
}
