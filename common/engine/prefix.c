/* How requests use the prefix cache: where they start from, whom they wait for, and where they leave snapshots. */
#include "engine/scheduler.h"

enum {
	LEAST_GAIN = 16,   /* tokens, for which a snapshot is worth its copy */
	LEAST_SHARED = 64, /* for which it is, on the mere chance that a third request will share them */
	INTERVAL = 16384,
};

void bolt_request_mark(struct bolt_request *r, size_t at, enum bolt_occasion occasion)
{
	for (size_t i = 0; i < LEN(r->marks) && at && at < r->tokens.count; i++) {
		if (r->marks[i].at && r->marks[i].at != at)
			continue;
		r->marks[i] = (struct bolt_mark){ at, MAX(r->marks[i].occasion, occasion) };
		return;
	}
}

static bool uses_cache(const struct bolt_scheduler *s, const struct bolt_request *r)
{
	return s->cache && !r->on_logits && !r->cold;
}

/* An older request that has yet to read what this one shares with it will leave a snapshot there. */
static bool waits(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_ids prompt, size_t *overlap)
{
	for (struct bolt_request *older = s->requests; older != r; older = older->next) {
		const size_t common = bolt_ids_common(&older->tokens, &prompt), read = older->sequence->tokens.count;
		*overlap = MAX(*overlap, common);
		if (!older->admitted || older->timing.new_tokens || !uses_cache(s, older) || common < LEAST_SHARED ||
		    common <= read)
			continue;
		bolt_request_mark(older, MIN(common, older->tokens.count - 1), BOLT_LASTING);
		if (common >= read + LEAST_GAIN || older->resumed)
			return true;
	}
	return false;
}

bool bolt_prefix_start(struct bolt_scheduler *s, struct bolt_request *r)
{
	/* A reply needs the logits of the prompt's last token, so that one is read even if it has been before. */
	const struct bolt_ids prompt = { r->tokens.data, r->tokens.count - (r->settings.max_tokens > 0) };
	size_t overlap = 0;

	if (r->resumed || !uses_cache(s, r))
		return true;
	if (waits(s, r, prompt, &overlap))
		return false;
	r->resumed = true;
	bolt_cache_resume(s->cache, r->sequence, prompt);
	r->timing.cached_tokens = r->saved = r->sequence->tokens.count;

	/* Where two prompts have parted, a third may. */
	const size_t of_last = bolt_ids_common(&s->last_prompt, &prompt),
	             of_cached = bolt_cache_overlap(s->cache, prompt);
	overlap = MAX(overlap, MAX(of_last, of_cached));
	if (overlap >= r->saved + LEAST_SHARED)
		bolt_request_mark(r, overlap, BOLT_LASTING);
	s->last_prompt.count = 0;
	bolt_ids_add(&s->last_prompt, r->tokens.data, r->tokens.count);
	return true;
}

static struct bolt_mark next_mark(const struct bolt_request *r, size_t after)
{
	struct bolt_mark next = { r->keeps_end ? roundup(after + 1, INTERVAL) : SIZE_MAX, BOLT_LASTING };

	for (const struct bolt_mark *m = r->marks; m < r->marks + LEN(r->marks); m++)
		if (m->at > after && m->at <= next.at && m->at >= r->saved + LEAST_GAIN)
			next = *m;
	return next;
}

size_t bolt_prefix_next_stop(const struct bolt_scheduler *s, const struct bolt_request *r)
{
	return uses_cache(s, r) ? next_mark(r, r->sequence->tokens.count).at : SIZE_MAX;
}

void bolt_prefix_note_prompt(struct bolt_scheduler *s, struct bolt_request *r)
{
	const size_t read = r->sequence->tokens.count;
	const struct bolt_mark mark = next_mark(r, read - 1);

	if (!uses_cache(s, r) || mark.at != read)
		return;
	bolt_cache_save(s->cache, r->sequence, mark.occasion);
	r->saved = read;
}

void bolt_prefix_keep_end(struct bolt_scheduler *s, struct bolt_sequence *sequence)
{
	if (!s->cache || !sequence->has_state || sequence->tokens.count < LEAST_GAIN)
		return;
	if (sequence->unfolded) {
		bolt_engine_add(s->engine, sequence, NULL, 0, BOLT_REPLY, 0);
		if (bolt_engine_run(s->engine, NULL, &(struct bolt_error){ "" }) < 0)
			return;
	}
	bolt_cache_save(s->cache, sequence, BOLT_PASSING);
}
