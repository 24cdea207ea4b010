/* Proposes the next tokens of each line of ids, or scores the sources of drafts on finished ones. */
#include <err.h>
#include <signal.h>
#include <unistd.h>

#include "format/reader.h"
#include "measure/score.h"
#include "run/prediction.h"

struct stage {
	bool score;
	uint32_t skip;
	struct bolt_scorer scorer;
	struct bolt_ids ids;
};

static int take_line(struct stage *s, const struct bolt_reader *in, struct bolt_str line, struct bolt_error *e)
{
	const struct bolt_engine *engine = s->scorer.scheduler->engine;
	struct bolt_offer offer = { 0 };

	s->ids.count = 0;
	if (bolt_tokens_parse(&s->ids, line, engine->plan.limits.vocab, e) < 0 ||
	    (s->ids.count && bolt_request_check(engine, &(struct bolt_request){ s->ids }, e) < 0))
		return bolt_reader_blame(in, e);
	if (s->score)
		return bolt_scorer_add(&s->scorer, s->ids, s->skip, e);
	if (s->ids.count && bolt_scorer_propose(&s->scorer, s->ids, &offer, e) < 0)
		return -1;
	bolt_tokens_write(stdout, offer.ids, offer.count, false);
	putchar('\n');
	return bolt_flush(stdout, "standard output", e);
}

static int filter(struct stage *s, struct bolt_reader *in, struct bolt_error *e)
{
	struct bolt_str line;
	int got;

	while ((got = bolt_reader_next(in, BOLT_READ_LINE, false, &line, e)) > 0)
		if (take_line(s, in, line, e) < 0)
			return -1;
	if (got < 0 || (s->score && bolt_scorer_report(&s->scorer, stdout, isatty(STDOUT_FILENO), e) < 0))
		return -1;
	return bolt_flush(stdout, "standard output", e);
}

int main(int argc, char **argv)
{
	static const char usage[] = "bolt-draft [-m MODEL] [--draft FILE|copy] [--score] [option ...] [file ...]";
	struct bolt_engine_options setup = { .draft = "auto" };
	struct bolt_scheduler scheduler;
	struct bolt_ids prediction = { 0 };
	struct stage stage = { .scorer = { &scheduler, &prediction } };
	const char *prediction_path = NULL;
	const struct bolt_option options[] = {
		{ 0, "draft", "FILE|copy", "the drafter (the one beside the model), or none", BOLT_STRING,
		  &setup.draft },
		{ 0, "score", NULL, "report what each source gives on finished sequences", BOLT_FLAG, &stage.score },
		{ 0, "skip", "N", "tokens of each that are its prompt (0)", BOLT_COUNT, &stage.skip, 0, 1 << 30 },
		{ 0, "predict", "FILE", "ids of a prediction, to score too", BOLT_STRING, &prediction_path },
		BOLT_ENGINE_OPTIONS(setup),
		{ 0 },
	};
	struct bolt_reader in;
	struct bolt_error e;

	signal(SIGPIPE, SIG_DFL); /* a closed pipe ends a stage quietly, whatever its parent has set */
	int first = bolt_options_parse(argc, argv, usage, options, &e);
	if (first < 0)
		errx(2, "%s", e.text);
	if (first == 0)
		return 0;
	if (bolt_draft_is(&setup, "off"))
		errx(2, "--draft off leaves nothing to do");
	if (!stage.score && (stage.skip || prediction_path))
		errx(2, "--skip and --predict go with --score");
	struct bolt_engine *engine = bolt_engine_open(&setup, &e);
	if (!engine || bolt_scheduler_open(&scheduler, engine, &e) < 0 ||
	    (prediction_path && bolt_prediction_read(&prediction, prediction_path, engine, true, &e) < 0))
		errx(1, "%s", e.text);
	if (!engine->model->drafter && !stage.score && bolt_draft_is(&setup, "auto"))
		errx(1, "%s: %s; name one with --draft", engine->store->path,
		     engine->drafter_left_out ? "there is too little memory for the drafter beside it"
		                              : "no drafter lies beside it");

	bolt_reader_open(&in, argv + first, argc - first);
	int status = filter(&stage, &in, &e);
	if (status < 0)
		warnx("%s", e.text);
	bolt_reader_close(&in);
	bolt_scorer_free(&stage.scorer);
	bolt_scheduler_close(&scheduler);
	bolt_engine_close(engine);
	bolt_ids_free(&stage.ids);
	bolt_ids_free(&prediction);
	return status < 0;
}
