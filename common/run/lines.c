/* Lines of ids, several at a time.  Results come out in the order of the input, the oldest as it is made. */
#include <err.h>
#include <stdlib.h>

#include "run/run.h"
#include "text/reply.h"

/* Finished lines may wait behind a long one, but not without end. */
enum { MOST_WAITING = 4096 };

struct line {
	struct bolt_request request;
	struct bolt_media media;
	struct bolt_reply reply; /* only to look for stop texts */
	const char *file;
	size_t number, vocab;
	size_t written; /* ids of the reply, or rows of logits */
};

struct queue {
	struct bolt_run *run;
	bool logits;
	struct line *ring[MOST_WAITING];
	size_t first, count;
	size_t media_used;
};

static bool on_token(struct bolt_request *r, int32_t token)
{
	struct line *line = r->context;

	bolt_reply_push(&line->reply, token);
	return !line->reply.stopped;
}

/* Prompts are read in order, so logits need not wait anywhere. */
static void on_logits(struct bolt_request *r, const float *logits)
{
	struct line *line = r->context;

	if (line->written++ == 0)
		bolt_logits_begin(stdout, r->tokens.count, line->vocab);
	fwrite(logits, sizeof *logits, line->vocab, stdout);
}

static void free_line(struct line *line)
{
	bolt_ids_free(&line->request.tokens);
	bolt_media_clear(&line->media);
	bolt_reply_free(&line->reply);
	free(line);
}

static void drop_first(struct queue *q)
{
	free_line(q->ring[q->first]);
	q->first = (q->first + 1) % MOST_WAITING;
	q->count--;
}

/* Each line goes on where the last stopped, and after the last medium comes the first again. */
static int fill(struct queue *q, struct line *line, struct bolt_error *e)
{
	const size_t count = bolt_run_media_count(q->run),
	             places = bolt_media_places(&line->media, &line->request.tokens);

	while (count && line->media.tokens < places)
		if (bolt_media_add(&line->media, bolt_run_medium(q->run, q->media_used++ % count), e) < 0)
			return -1;
	line->request.media = &line->media;
	return bolt_media_stamp(&line->media, &line->request.tokens, e);
}

static int submit(struct queue *q, struct line *line, const struct bolt_reader *in, struct bolt_str text,
                  struct bolt_error *e)
{
	struct bolt_run *run = q->run;
	struct bolt_request *r = &line->request;

	if (bolt_tokens_parse(&r->tokens, text, (uint32_t)line->vocab, e) < 0)
		return bolt_reader_blame(in, e);
	if (r->tokens.count == 0) {
		r->finish = BOLT_STOPPED;
		return 0;
	}
	line->reply = (struct bolt_reply){ run->engine->vocab, &run->stops,
		                           bolt_prompt_thinks(run->engine->vocab, &r->tokens) };
	if (bolt_request_check(run->engine, r, e) < 0 || fill(q, line, e) < 0)
		return bolt_reader_blame(in, e);
	if (run->cache_options.folder)
		bolt_request_mark(r, r->tokens.count - 1, BOLT_PASSING);
	return bolt_scheduler_submit(&run->scheduler, r, e);
}

static int add_line(struct queue *q, const struct bolt_reader *in, struct bolt_str text, struct bolt_error *e)
{
	struct line *line = bolt_alloc(1, sizeof *line, e);

	if (!line)
		return -1;
	*line = (struct line){
		.request = { .settings = q->run->settings,
		             .on_token = q->run->stops.count ? on_token : NULL,
		             .has_stop_condition = q->run->stops.count > 0,
		             .on_logits = q->logits ? on_logits : NULL,
		             .context = line,
		             .prediction = &q->run->prediction },
		.media = bolt_engine_media(q->run->engine),
		.file = in->name,
		.number = in->line,
		.vocab = q->run->engine->plan.limits.vocab,
	};
	if (q->logits)
		line->request.settings.max_tokens = 0;
	if (submit(q, line, in, text, e) < 0) {
		free_line(line);
		return -1;
	}
	q->ring[(q->first + q->count++) % MOST_WAITING] = line;
	return 0;
}

/* Writes what can be written, and drops the lines that are done with. */
static int write_ready(struct queue *q, struct bolt_error *e)
{
	for (; q->count; drop_first(q)) {
		struct line *line = q->ring[q->first];
		const struct bolt_request *r = &line->request;
		if (!q->logits && r->timing.new_tokens > line->written) {
			bolt_tokens_write(stdout, r->tokens.data + r->timing.prompt_tokens + line->written,
			                  r->timing.new_tokens - line->written, line->written);
			line->written = r->timing.new_tokens;
		}
		if (r->finish == BOLT_RUNNING)
			break;
		if (r->finish == BOLT_FAILED)
			return bolt_fail(e, "%s: line %zu: %s", line->file, line->number, r->error.text);
		if (!q->logits)
			putchar('\n');
		else if (r->tokens.count == 0)
			bolt_logits_begin(stdout, 0, line->vocab);
		if (bolt_flush(stdout, "standard output", e) < 0 ||
		    (r->tokens.count && bolt_run_record(q->run, r, e) < 0))
			return -1;
		if (bolt_request_shortfall(r))
			warnx("%s: line %zu: %s", line->file, line->number, bolt_request_shortfall(r));
	}
	return bolt_flush(stdout, "standard output", e);
}

static bool wants_input(const struct queue *q)
{
	size_t running = q->run->scheduler.count;

	/* An empty array has to be written before the logits of any later line. */
	if (q->logits && q->count > running)
		return false;
	return running < q->run->engine->plan.limits.spans && q->count < MOST_WAITING;
}

int bolt_run_lines(struct bolt_run *run, struct bolt_reader *in, bool logits, struct bolt_error *e)
{
	struct queue q = { run, logits };
	struct bolt_error bad_input;
	struct bolt_str text;
	int status = 0, input = BOLT_READ_GOT;

	/* After a bad line, those before it are still finished. */
	while (status == 0 && (input > 0 || q.count)) {
		while (input > 0 && wants_input(&q) &&
		       (input = bolt_reader_next(in, BOLT_READ_LINE, q.count, &text, &bad_input)) == BOLT_READ_GOT)
			if (add_line(&q, in, text, &bad_input) < 0)
				input = -1;
		if (run->scheduler.count)
			status = bolt_scheduler_step(&run->scheduler, e);
		if (status == 0)
			status = write_ready(&q, e);
	}
	run->scheduler.interrupt = true;
	bolt_scheduler_step(&run->scheduler, e);
	while (q.count)
		drop_first(&q);
	if (status == 0 && input == 0 && q.media_used < bolt_run_media_count(run))
		return bolt_fail(e, "%s: no line has <image> tokens left for it",
		                 bolt_run_medium(run, q.media_used).path);
	return status == 0 && input < 0 ? bolt_fail(e, "%s", bad_input.text) : status;
}
