/* Runs a model: a chat, one message, or lines of ids. */
#include <err.h>
#include <signal.h>
#include <unistd.h>

#include "run/run.h"

static void complete_options(struct bolt_run *run, struct bolt_engine_options *setup, const char *message, bool tokens,
                             bool logits)
{
	struct bolt_reply_settings *s = &run->settings;
	const bool ids = run->ids = tokens || logits;

	if (tokens + logits + (message != NULL) > 1)
		errx(2, "-p, --tokens and --logits exclude each other");
	if (ids && (run->system || run->medium_effort))
		errx(2, "--system and --medium-effort do not apply to ids; see bolt-tokenize --chat");
	if (logits && isatty(STDOUT_FILENO))
		errx(2, "logits are binary; send them to a file or a pipe");
	if (ids && s->think_budget == BOLT_AUTOMATIC) /* lines of ids get only what the model says */
		s->think_budget = run->no_think ? 0 : BOLT_UNLIMITED;
	setup->plan.all_logits = logits;
	if (!ids)
		setup->plan.sequences = 1;
	if (logits)
		setup->draft = run->prediction_path = NULL;
	if (!bolt_draft_is(setup, "off") || run->prediction_path)
		setup->plan.draft_rows = bolt_draft_rows(setup->plan.sequences);
}

int main(int argc, char **argv)
{
	static const char usage[] = "bolt-run [-m MODEL] [-p TEXT | --tokens | --logits] [option ...] [file ...]";
	struct bolt_engine_options setup = { .draft = "auto" };
	struct bolt_run run = { BOLT_REPLY_DEFAULTS };
	struct bolt_reply_settings *s = &run.settings;
	const char *message = NULL;
	bool tokens = false, logits = false;
	const struct bolt_option options[] = {
		{ 'p', "prompt", "TEXT", "the message; the files named are appended", BOLT_STRING, &message },
		{ 0, "tokens", NULL, "each line of ids gives a line of new ids", BOLT_FLAG, &tokens },
		{ 0, "logits", NULL, "each line of ids gives its logits, as .npy", BOLT_FLAG, &logits },
		{ 0, "image", "FILE", "show the model an image; may be repeated", BOLT_ORDERED, &run.media },
		{ 0, "video", "FILE", "likewise a video", BOLT_ORDERED, &run.media },
		BOLT_PRUNE_OPTION(setup.prune),
		{ 's', "system", "TEXT", "the system prompt", BOLT_STRING, &run.system },
		{ 0, "no-think", NULL, "answer without thinking first", BOLT_FLAG, &run.no_think },
		{ 0, "medium-effort", NULL, "ask for shorter thinking", BOLT_FLAG, &run.medium_effort },
		{ 0, "think-budget", "N", "most tokens of thinking", BOLT_COUNT, &s->think_budget, 0, 1 << 30 },
		{ 0, "template", BOLT_TEMPLATE_NAMES, "the chat template to use", BOLT_CHOICE, &run.template_kind },
		{ 'n', "max-tokens", "N", "most new tokens (until the context is full)", BOLT_COUNT, &s->max_tokens, 0,
		  1 << 30 },
		{ 0, "stop", "TEXT", "end the answer at this text; may be repeated", BOLT_STRINGS, &run.stops },
		{ 0, "json-schema", "FILE", "make the answer JSON that fits this schema", BOLT_STRING,
		  &run.schema_path },
		{ 0, "ignore-eos", NULL, "go on past the model's stop tokens", BOLT_FLAG, &s->ignore_stops },
		{ 0, "temp", "T", "temperature; 0 is greedy (1)", BOLT_REAL, &s->sampling.temperature, 0, 100 },
		{ 0, "top-p", "P", "keep the likeliest tokens that add up to P (0.95)", BOLT_REAL, &s->sampling.top_p,
		  0, 1 },
		{ 0, "top-k", "K", "keep the K likeliest tokens (all)", BOLT_COUNT, &s->sampling.top_k, 0, 1 << 30 },
		{ 0, "min-p", "P", "drop tokens under P times the likeliest (0)", BOLT_REAL, &s->sampling.min_p, 0, 1 },
		{ 0, "repeat-penalty", "X", "scale the logits of tokens already written (1)", BOLT_REAL,
		  &s->repeat_penalty, 0.01, 100 },
		{ 0, "presence-penalty", "X", "subtract X from those logits (0)", BOLT_REAL, &s->presence_penalty, -100,
		  100 },
		{ 0, "frequency-penalty", "X", "subtract X for each time written (0)", BOLT_REAL, &s->frequency_penalty,
		  -100, 100 },
		{ 0, "seed", "S", "the same seed gives the same reply (random)", BOLT_U64, &s->sampling.seed },
		{ 0, "draft", "FILE|copy|off", "the drafter (the one beside the model); copies alone; none",
		  BOLT_STRING, &setup.draft },
		{ 0, "predict", "FILE", "a guess at the reply, which speeds it up where right", BOLT_STRING,
		  &run.prediction_path },
		{ 'j', "sequences", "N", "lines to run at once (1)", BOLT_COUNT, &setup.plan.sequences, 1, 1024 },
		{ 0, "timing", "FILE", "append a JSON record for each request", BOLT_STRING, &run.timing_path },
		BOLT_CACHE_OPTIONS(run.cache_options),
		BOLT_ENGINE_OPTIONS(setup),
		{ 0 },
	};
	struct bolt_reader in;
	struct bolt_error e;

	s->sampling.seed = bolt_random_seed();
	signal(SIGPIPE, SIG_DFL); /* a closed pipe ends a stage quietly, whatever its parent has set */
	int first = bolt_options_parse(argc, argv, usage, options, &e);
	if (first < 0)
		errx(2, "%s", e.text);
	if (first == 0)
		return 0;
	complete_options(&run, &setup, message, tokens, logits);

	bolt_reader_open(&in, argv + first, argc - first);
	int status = bolt_run_open(&run, &setup, &e);
	if (status == 0 && run.ids)
		status = bolt_run_lines(&run, &in, logits, &e);
	else if (status == 0 && (message || first < argc || !isatty(STDIN_FILENO)))
		status = bolt_run_message(&run, message, message && first == argc ? NULL : &in, &e);
	else if (status == 0)
		status = bolt_run_chat(&run, &e);
	if (status < 0)
		warnx("%s", e.text);
	bolt_run_close(&run);
	bolt_reader_close(&in);
	return status < 0;
}
