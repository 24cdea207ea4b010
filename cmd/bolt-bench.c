/* Measures speed and quality, and reports on what has been measured. */
#include <err.h>
#include <signal.h>
#include <strings.h>

#include "measure/ladder.h"
#include "measure/micro.h"
#include "measure/prompts.h"
#include "measure/quality.h"
#include "measure/report.h"

static const char usage[] =
        "bolt-bench [-m MODEL] micro | ladder | needle | perplexity [FILE] | kl A B | report [FILE ...] [option ...]";

static struct bolt_engine_options setup;
static struct bolt_ladder ladder = { .temperature = 1, .top_p = 0.95f, .seed = 42 };
static const char *url, *name, *output, *run_file;
static uint32_t windows;
static bool profile;
static int format;

/* Options come in groups, and each command takes some of them. */
enum { ENGINE, SIZES, MICRO, REQUESTS, LADDER, NEEDLE, PERPLEXITY, REPORT, FILES, GROUPS };

static const struct bolt_option *const groups[GROUPS] = {
	[ENGINE] =
	        (const struct bolt_option[]){
	                BOLT_ENGINE_OPTIONS(setup),
	                { 0, "draft", "FILE|auto|copy|off", "as for bolt-run; for micro, none unless given",
	                  BOLT_STRING, &setup.draft },
	                { 0 },
	        },
	[SIZES] =
	        (const struct bolt_option[]){
	                { 'p', "prompt", "LIST", "tokens for prefill", BOLT_COUNTS, &ladder.prompt, 0, 1 << 24 },
	                { 'n', "generate", "LIST", "tokens to write", BOLT_COUNTS, &ladder.generate, 0, 1 << 24 },
	                { 'd', "depth", "LIST", "tokens in the context before those", BOLT_COUNTS, &ladder.depth, 0,
	                  1 << 24 },
	                { 'j', "streams", "LIST", "sequences at once", BOLT_COUNTS, &ladder.streams, 0, 1024 },
	                { 'r', "runs", "N", "runs of each test", BOLT_COUNT, &ladder.runs, 1, 100 },
	                { 0 },
	        },
	[MICRO] =
	        (const struct bolt_option[]){
	                { 0, "profile", NULL, "micro: split a pass by operation", BOLT_FLAG, &profile },
	                { 0 },
	        },
	[REQUESTS] =
	        (const struct bolt_option[]){
	                { 0, "url", "URL", "a server to measure, in place of a model", BOLT_STRING, &url },
	                { 0, "name", "NAME", "which of its models (the first)", BOLT_STRING, &name },
	                { 0, "seed", "S", "of the sampling (42)", BOLT_U64, &ladder.seed },
	                { 0, "think", NULL, "leave the thinking on", BOLT_FLAG, &ladder.think },
	                { 0 },
	        },
	[LADDER] =
	        (const struct bolt_option[]){
	                { 0, "test", "NAME", "only decode, prefill, context or concurrency; may be repeated",
	                  BOLT_STRINGS, &ladder.tests },
	                { 0, "temp", "T", "temperature (1)", BOLT_REAL, &ladder.temperature, 0, 100 },
	                { 0, "top-p", "P", "(0.95)", BOLT_REAL, &ladder.top_p, 0, 1 },
	                { 0, "ignore-eos", NULL, "make every reply its full length", BOLT_FLAG, &ladder.ignore_eos },
	                { 0, "cached", NULL, "send prompts that the server has seen", BOLT_FLAG, &ladder.cached },
	                { 0 },
	        },
	[NEEDLE] =
	        (const struct bolt_option[]){
	                { 0, "needles", "LIST", "how many to hide (1,4)", BOLT_COUNTS, &ladder.needles, 1,
	                  BOLT_MOST_NEEDLES },
	                { 0, "positions", "LIST", "of the first, in percent (0-100+25)", BOLT_COUNTS, &ladder.positions,
	                  0, 100 },
	                { 0 },
	        },
	[PERPLEXITY] =
	        (const struct bolt_option[]){
	                { 0, "windows", "N", "perplexity: how many of -c tokens (512) to score (all)", BOLT_COUNT,
	                  &windows, 1, 1 << 24 },
	                { 0 },
	        },
	[REPORT] =
	        (const struct bolt_option[]){
	                { 'f', "format", BOLT_REPORT_FORMATS, "of a report", BOLT_CHOICE, &format },
	                { 0 },
	        },
	[FILES] =
	        (const struct bolt_option[]){
	                { 0, "run", "FILE", "YAML that sets these options by name", BOLT_STRING, &run_file },
	                { 'o', "output", "FILE", "also append the records there", BOLT_STRING, &output },
	                { 0 },
	        },
};

static const struct bolt_option *gather(struct bolt_option table[64], unsigned wanted)
{
	size_t count = 0;

	for (size_t group = 0; group < GROUPS; group++)
		for (const struct bolt_option *o = groups[group]; wanted >> group & 1 && o->name; o++)
			table[count++] = *o;
	table[count] = (struct bolt_option){ 0 };
	return table;
}

static int run_micro(char **operands, int count, struct bolt_results *results, struct bolt_error *e)
{
	const struct bolt_micro micro = { ladder.streams, ladder.prompt, ladder.generate,
		                          ladder.depth,   ladder.runs,   profile };

	(void)operands, (void)count;
	if (bolt_micro_plan(&micro, &setup.plan, e) < 0)
		errx(2, "%s", e->text);
	struct bolt_engine *engine = bolt_engine_open(&setup, e);
	const int status = engine ? bolt_micro_run(&micro, engine, results, e) : -1;
	bolt_engine_close(engine);
	return status;
}

static int run_requests(char **operands, int count, struct bolt_results *results, struct bolt_error *e)
{
	struct bolt_text given = { 0 };
	struct bolt_client client;

	(void)operands, (void)count;
	for (const struct bolt_option *o = groups[ENGINE]; url && o->name; o++)
		if (bolt_option_spell(o, &given))
			errx(2, "--%s does not apply to another server", o->name);
	if (bolt_ladder_check(&ladder, e) < 0)
		errx(2, "%s", e->text);
	ladder.temperature = ladder.needles.count ? 0 : ladder.temperature;
	int status = bolt_client_open(&client, url, name, groups[ENGINE], bolt_ladder_slots(&ladder), e);
	if (status == 0)
		status = (ladder.needles.count ? bolt_needles_run : bolt_ladder_run)(&ladder, &client, results, e);
	bolt_client_close(&client);
	return status;
}

static int run_perplexity(char **operands, int count, struct bolt_results *results, struct bolt_error *e)
{
	struct bolt_engine *engine = NULL;
	struct bolt_reader in;
	struct bolt_str text;
	const uint32_t window = setup.plan.context;

	if (window < 4)
		errx(2, "a window needs at least 4 tokens");
	setup.plan.all_logits = true;
	bolt_reader_open(&in, operands, count);
	const int status =
	        (engine = bolt_engine_open(&setup, e)) && bolt_reader_next(&in, BOLT_READ_FILE, false, &text, e) > 0
	                ? bolt_perplexity(engine, text, window, windows, results, e)
	                : -1;
	bolt_reader_close(&in);
	bolt_engine_close(engine);
	return status;
}

static int run_divergence(char **operands, int count, struct bolt_results *results, struct bolt_error *e)
{
	(void)count;
	return bolt_divergence(operands, results, e);
}

static int run_report(char **operands, int count, struct bolt_results *results, struct bolt_error *e)
{
	struct bolt_report report;
	const int status = bolt_report_read(&report, operands, count, e);

	(void)results;
	if (status == 0 && format == BOLT_SVG)
		bolt_report_chart(stdout, &report);
	else if (status == 0)
		bolt_report_table(stdout, &report, format);
	bolt_report_free(&report);
	return status < 0 ? -1 : bolt_flush(stdout, "standard output", e);
}

#define MEASURES (1 << ENGINE | 1 << FILES)

static const struct command {
	const char *name;
	int (*run)(char **operands, int count, struct bolt_results *results, struct bolt_error *e);
	unsigned groups;
	int least, most; /* operands */
	const char *defaults[8];
} commands[] = {
	{ "micro", run_micro, MEASURES | 1 << SIZES | 1 << MICRO, .defaults = { "", "-p512", "-n32", "-d0", "-r3" } },
	{ "ladder", run_requests, MEASURES | 1 << SIZES | 1 << REQUESTS | 1 << LADDER,
	  .defaults = { "", "-p2K,8K,32K", "-n512", "-d16K-128K*2", "-j1-16*2", "-r3" } },
	{ "needle", run_requests, MEASURES | 1 << SIZES | 1 << REQUESTS | 1 << NEEDLE,
	  .defaults = { "", "-d4K-64K*4", "-r1", "--needles=1,4", "--positions=0-100+25" } },
	{ "perplexity", run_perplexity, MEASURES | 1 << PERPLEXITY, 0, 1, { "", "-c512" } },
	{ "kl", run_divergence, 1 << FILES, 2, 2, { "" } },
	{ "report", run_report, 1 << REPORT, 0, INT32_MAX, { "" } },
};

static int parse(int argc, char **argv, unsigned wanted)
{
	struct bolt_option table[64];
	struct bolt_error e;

	ladder.tests.count = 0;
	const int first = bolt_options_parse(argc, argv, usage, gather(table, wanted), &e);
	if (first < 0)
		errx(2, "%s", e.text);
	return first;
}

/* The command's defaults, then the file, then the command line again. */
static int settle_options(const struct command *c, int argc, char **argv, yaml_document_t **kept)
{
	struct bolt_option table[64];
	struct bolt_error e;
	int count = 0;

	while (c->defaults[count])
		count++;
	parse(count, memcpy((char *[LEN(c->defaults)]){ 0 }, c->defaults, sizeof c->defaults), c->groups);
	if (run_file && bolt_options_read(run_file, gather(table, c->groups), kept, &e) < 0)
		errx(1, "%s", e.text);
	const struct bolt_strings tests = ladder.tests;
	const int first = parse(argc, argv, c->groups);
	ladder.tests = ladder.tests.count ? ladder.tests : tests;
	return first;
}

int main(int argc, char **argv)
{
	const struct command *c = commands;
	struct bolt_option table[64];
	struct bolt_results results;
	struct bolt_error e;
	yaml_document_t *kept = NULL;

	signal(SIGPIPE, SIG_DFL); /* a closed pipe ends a stage quietly, whatever its parent has set */
	int first = parse(argc, argv, ~0u);
	if (first == 0)
		return 0;
	while (first < argc && c < commands + LEN(commands) && strcasecmp(argv[first], c->name) != 0)
		c++;
	if (first == argc || c == commands + LEN(commands) || argc - first - 1 < c->least || argc - first - 1 > c->most)
		errx(2, "usage: %s", usage);
	first = settle_options(c, argc, argv, &kept) + 1;
	int status = bolt_results_open(&results, gather(table, c->groups & ~(1u << FILES)), output, &e);
	if (status == 0)
		status = c->run(argv + first, argc - first, &results, &e);
	if (status < 0)
		warnx("%s", e.text);
	bolt_results_close(&results);
	bolt_yaml_forget(kept);
	return status < 0;
}
