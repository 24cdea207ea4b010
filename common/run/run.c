#include "run/run.h"

#include <errno.h>

#include "run/prediction.h"

static int read_schema(struct bolt_run *run, struct bolt_error *e)
{
	json_t *schema = bolt_json_load(run->schema_path, e);

	if (!schema)
		return -1;
	int status = bolt_grammar_compile(&run->grammar, &(struct bolt_grammar_request){ schema }, e);
	json_decref(schema);
	run->settings.grammar = &run->grammar;
	return status < 0 ? bolt_fail_in(e, "%s", run->schema_path) : 0;
}

int bolt_run_open(struct bolt_run *run, const struct bolt_engine_options *options, struct bolt_error *e)
{
	if (!(run->engine = bolt_engine_open(options, e)) || bolt_scheduler_open(&run->scheduler, run->engine, e) < 0)
		return -1;
	if ((run->schema_path && read_schema(run, e) < 0) ||
	    bolt_cache_open(&run->cache, run->engine, run->cache_options, e) < 0)
		return -1;
	if (run->ids || run->cache_options.folder) /* a chat has its own sequence, which serves it better */
		run->scheduler.cache = &run->cache;
	if (run->prediction_path &&
	    bolt_prediction_read(&run->prediction, run->prediction_path, run->engine, run->ids, e) < 0)
		return -1;
	if (run->timing_path &&
	    !(run->timing = strcmp(run->timing_path, "-") == 0 ? stderr : fopen(run->timing_path, "ae")))
		return bolt_fail(e, "%s: %s", run->timing_path, strerror(errno));
	return 0;
}

void bolt_run_close(struct bolt_run *run)
{
	if (run->timing && run->timing != stderr)
		fclose(run->timing);
	bolt_ids_free(&run->prediction);
	bolt_text_free(&run->media);
	bolt_text_free(&run->grammar.nodes);
	bolt_cache_close(&run->cache);
	bolt_scheduler_close(&run->scheduler);
	bolt_engine_close(run->engine);
}

int bolt_run_record(struct bolt_run *run, const struct bolt_request *r, struct bolt_error *e)
{
	return run->timing ? bolt_record_write(run->timing, run->timing_path, bolt_timing_json(&r->timing), e) : 0;
}
