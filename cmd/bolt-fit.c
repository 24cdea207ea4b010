/* Says what fits in memory, or finds out. */
#include <err.h>
#include <signal.h>

#include "measure/fit.h"

static int describe(const struct bolt_fit *fit, bool json, struct bolt_results *results, struct bolt_error *e)
{
	json_t *record = bolt_fit_describe(fit, e);

	if (!record)
		return -1;
	json_object_update_missing(record, results->common);
	if (json)
		return bolt_record_write(stdout, "standard output", record, e);
	bolt_fit_print(stdout, record);
	json_decref(record);
	return bolt_flush(stdout, "standard output", e);
}

int main(int argc, char **argv)
{
	static const char usage[] = "bolt-fit [-m MODEL] [--memory SIZE] [--sweep] [option ...]";
	enum { OWN_OPTIONS = 5 }; /* the rest are also bolt-run's */
	static struct bolt_fit fit = { { .draft = "auto" } };
	const char *output = NULL;
	float bandwidth = 0;
	bool json = false;
	const struct bolt_option options[] = {
		{ 0, "sweep", NULL, "run contexts of 4K, 8K and so on, up to -c", BOLT_FLAG, &fit.sweep },
		{ 'o', "output", "FILE", "also append a sweep's records there", BOLT_STRING, &output },
		{ 0, "json", NULL, "write the plan as JSON", BOLT_FLAG, &json },
		{ 0, "bandwidth", "GB/S", "of the device's memory (measured, if it is here)", BOLT_REAL, &bandwidth,
		  0.1, 1e6 },
		{ 'j', "sequences", "N", "slots to plan for (1, 4 and 16)", BOLT_COUNT, &fit.setup.plan.sequences, 1,
		  256 },
		{ 0, "draft", "FILE|copy|off", "the drafter (the one beside the model); copies alone; none",
		  BOLT_STRING, &fit.setup.draft },
		BOLT_ENGINE_OPTIONS(fit.setup),
		{ 0 },
	};
	struct bolt_results results;
	struct bolt_error e;

	signal(SIGPIPE, SIG_DFL); /* a closed pipe ends a stage quietly, whatever its parent has set */
	const int first = bolt_options_parse(argc, argv, usage, options, &e);
	if (first == 0)
		return 0;
	if (first != argc)
		errx(2, "%s%s", first < 0 ? "" : "usage: ", first < 0 ? e.text : usage);
	if (fit.sweep ? json || fit.setup.plan.sequences || bandwidth > 0 : output != NULL)
		errx(2, "-o is for --sweep, and --json, -j and --bandwidth are not");
	fit.bandwidth = bandwidth * 1e9;
	if (bolt_results_open(&results, options + OWN_OPTIONS, output, &e) < 0 || bolt_fit_open(&fit, &e) < 0 ||
	    (fit.sweep ? bolt_fit_sweep(&fit, options + OWN_OPTIONS, &results, &e)
	               : describe(&fit, json, &results, &e)) < 0)
		errx(1, "%s", e.text);
	bolt_store_close(fit.setup.store);
	bolt_results_close(&results);
	return 0;
}
