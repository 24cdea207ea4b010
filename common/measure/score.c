#include "measure/score.h"

static struct bolt_ids first_of(struct bolt_ids ids, size_t count)
{
	return (struct bolt_ids){ ids.data, count };
}

/* A line that goes on from the last is read only from where that ended. */
static int catch_up(struct bolt_scorer *s, struct bolt_ids ids, struct bolt_error *e)
{
	struct bolt_engine *engine = s->scheduler->engine;
	struct bolt_request r = { ids, { .repeat_penalty = 1 }, .sequence = &s->sequence };
	int status = ids.count ? bolt_scheduler_submit(s->scheduler, &r, e) : bolt_engine_load(engine, e);

	while (status == 0 && s->scheduler->count)
		status = bolt_scheduler_step(s->scheduler, e);
	if (status < 0)
		return -1;
	bolt_sequence_rewind(&engine->pool, &s->sequence, ids.count);
	return bolt_sequence_reserve(&engine->pool, &s->sequence, ids.count) ? 0 : bolt_fail_memory(e);
}

int bolt_scorer_propose(struct bolt_scorer *s, struct bolt_ids ids, struct bolt_offer *offer, struct bolt_error *e)
{
	struct bolt_engine *engine = s->scheduler->engine;
	struct bolt_matcher copy;

	if (!engine->model->drafter) {
		bolt_matcher_start(&copy, &ids, &ids);
		bolt_matcher_offer(&copy, offer, BOLT_SLOTS);
		bolt_matcher_free(&copy);
		return 0;
	}
	if (catch_up(s, first_of(ids, ids.count - 1), e) < 0)
		return -1;
	bolt_drafting_ask(engine->drafting, &s->sequence, ids.data[ids.count - 1], &(struct bolt_sampling){ 0 });
	if (bolt_engine_run(engine, NULL, e) < 0)
		return -1;
	offer->count = BOLT_SLOTS;
	memcpy(offer->ids, engine->drafting->proposed, BOLT_SLOTS * sizeof *offer->ids);
	return 0;
}

/* Returns the tokens of the round, the model's own included. */
static size_t tally_round(struct bolt_tally *t, const struct bolt_offer *offer, struct bolt_ids ids, size_t known)
{
	size_t depth = 0;

	for (; depth < offer->count && known + depth + 1 < ids.count; depth++) {
		t->reached[depth]++;
		if (offer->ids[depth] != ids.data[known + depth])
			break;
		t->right[depth]++;
	}
	t->rounds++;
	t->tokens += depth + 1;
	return depth + 1;
}

static void score_matches(struct bolt_tally *t, struct bolt_ids ids, size_t prompt, const struct bolt_ids *prediction)
{
	struct bolt_ids history = first_of(ids, prompt);
	struct bolt_matcher m;
	struct bolt_offer offer;

	bolt_matcher_start(&m, prediction ? prediction : &history, &history);
	for (size_t known = prompt + 1; known < ids.count; known += tally_round(t, &offer, ids, known)) {
		while (history.count < known) {
			history.count++;
			bolt_matcher_advance(&m);
		}
		bolt_matcher_offer(&m, &offer, BOLT_MOST_DRAFTS);
	}
	bolt_matcher_free(&m);
}

int bolt_scorer_add(struct bolt_scorer *s, struct bolt_ids ids, size_t prompt, struct bolt_error *e)
{
	struct bolt_offer offer;

	if (prompt + 1 >= ids.count)
		return 0;
	score_matches(&s->tallies[BOLT_FROM_COPY], ids, prompt, NULL);
	if (s->prediction->count)
		score_matches(&s->tallies[BOLT_FROM_PREDICTION], ids, prompt, s->prediction);
	for (size_t known = prompt + 1; s->scheduler->engine->model->drafter && known < ids.count;) {
		if (bolt_scorer_propose(s, first_of(ids, known), &offer, e) < 0)
			return -1;
		known += tally_round(&s->tallies[BOLT_FROM_DRAFTER], &offer, ids, known);
	}
	return 0;
}

static int write_json(FILE *stream, const char *name, const struct bolt_tally *t, struct bolt_error *e)
{
	json_t *reached = json_array(), *acceptance = json_array();

	for (size_t i = 0; i < LEN(t->reached) && t->reached[i]; i++) {
		json_array_append_new(reached, json_integer((json_int_t)t->reached[i]));
		json_array_append_new(acceptance, json_real((double)t->right[i] / (double)t->reached[i]));
	}
	json_t *record = json_pack("{ss sI sI sf so so}", "source", name, "rounds", (json_int_t)t->rounds, "tokens",
	                           (json_int_t)t->tokens, "tokens_per_round", (double)t->tokens / (double)t->rounds,
	                           "reached", reached, "acceptance", acceptance);
	if (!record)
		return bolt_fail_memory(e);
	json_dumpf(record, stream, JSON_REAL_PRECISION(4));
	json_decref(record);
	return 0;
}

int bolt_scorer_report(const struct bolt_scorer *s, FILE *stream, bool table, struct bolt_error *e)
{
	static const char *const names[] = { "copy", "predict", "drafter" };

	if (table)
		fputs("source    rounds  tokens a round  % accepted at depth 1 to 7\n", stream);
	for (size_t source = 0; source < LEN(names); source++) {
		const struct bolt_tally *t = &s->tallies[source];
		if (t->rounds == 0)
			continue;
		if (table)
			fprintf(stream, "%-7s %8zu %15.2f ", names[source], t->rounds,
			        (double)t->tokens / (double)t->rounds);
		else if (write_json(stream, names[source], t, e) < 0)
			return -1;
		for (size_t i = 0; table && i < BOLT_SLOTS && t->reached[i]; i++)
			fprintf(stream, " %3.0f", 100 * (double)t->right[i] / (double)t->reached[i]);
		putc('\n', stream);
	}
	return 0;
}

void bolt_scorer_free(struct bolt_scorer *s)
{
	bolt_sequence_release(&s->scheduler->engine->pool, &s->sequence);
}
