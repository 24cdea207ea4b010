#include <stdlib.h>

#include "measure/quality.h"
#include "text/encode.h"

struct losses {
	size_t vocab, row, count;
	double sum, squares;
};

static void on_logits(struct bolt_request *r, const float *logits)
{
	struct losses *l = r->context;
	const size_t next = ++l->row;

	if (next <= r->tokens.count / 2 || next == r->tokens.count)
		return;
	const double loss = bolt_log_total(logits, l->vocab) - logits[r->tokens.data[next]];
	l->sum += loss;
	l->squares += loss * loss;
	l->count++;
}

static int score(struct bolt_engine *engine, struct bolt_ids ids, uint32_t window, struct losses *l,
                 struct bolt_error *e)
{
	struct bolt_progress progress = { "perplexity" };
	struct bolt_scheduler s;
	int status = bolt_scheduler_open(&s, engine, e);

	s.quiet = true;
	for (size_t at = 0; at < ids.count && status == 0; at += window) {
		struct bolt_request r = {
			{ ids.data + at, window }, BOLT_REPLY_DEFAULTS, .on_logits = on_logits, .context = l
		};
		r.settings.max_tokens = l->row = 0;
		for (status = bolt_scheduler_submit(&s, &r, e); status == 0 && s.count;) {
			bolt_progress_update(&progress, (double)(at + l->row), (double)ids.count);
			status = bolt_scheduler_step(&s, e);
		}
	}
	bolt_progress_end(&progress);
	bolt_scheduler_close(&s);
	return status;
}

/* The text's last newline is dropped, and no name in it is a control token. */
static int encode(const struct bolt_vocab *v, struct bolt_ids *ids, struct bolt_str text, struct bolt_error *e)
{
	struct bolt_text clean = { 0 };

	bolt_text_add_lines(&clean, bolt_skip_bom(text));
	bolt_text_cut(&clean, clean.size - (clean.size && clean.data[clean.size - 1] == '\n'));
	struct bolt_encoder *encoder = bolt_encoder_new(v, e);
	char *kinds = encoder ? bolt_alloc(clean.size + 1, 1, e) : NULL;
	const int status = clean.failed ? bolt_fail_memory(e)
	                   : kinds      ? bolt_encode(encoder, ids, bolt_text_str(&clean), kinds, e)
	                                : -1;
	free(kinds);
	bolt_encoder_free(encoder);
	bolt_text_free(&clean);
	return status;
}

int bolt_perplexity(struct bolt_engine *engine, struct bolt_str text, uint32_t window, uint32_t most,
                    struct bolt_results *results, struct bolt_error *e)
{
	struct losses l = { engine->plan.limits.vocab };
	struct bolt_ids ids = { 0 };
	int status = encode(engine->vocab, &ids, text, e);
	const size_t windows = MIN(ids.count / window, most ? most : SIZE_MAX);

	if (status == 0 && windows == 0)
		status = bolt_fail(e, "the text has %zu tokens, and a window takes %u", ids.count, window);
	if (status == 0)
		status = score(engine, (struct bolt_ids){ ids.data, windows * window }, window, &l, e);
	bolt_ids_free(&ids);
	if (status < 0)
		return -1;

	const struct bolt_timing timing = bolt_engine_timing(engine);
	const double count = (double)l.count, mean = l.sum / count, variance = fmax(l.squares / count - mean * mean, 0);
	json_t *record = json_pack("{ss sI sI sf sf}", "test", "perplexity", "tokens", (json_int_t)l.count, "windows",
	                           (json_int_t)windows, "perplexity", exp(mean), "standard_error",
	                           exp(mean) * sqrt(variance / fmax(count - 1, 1)));
	json_object_update_new(record, bolt_timing_json(&timing));
	return bolt_results_add(results, record, e);
}
