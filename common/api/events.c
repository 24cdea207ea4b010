/* Cuts a turn into the blocks and the deltas that every protocol is made of. */
#include "api/job.h"
#include "text/python.h"

static int append(const char *bytes, size_t size, void *text)
{
	bolt_text_add(text, bytes, size);
	return 0;
}

void bolt_job_emit(struct bolt_job *job, json_t *event)
{
	if (job->protocol->named_events)
		bolt_text_printf(&job->out, "event: %s\n", bolt_json_str(json_object_get(event, "type")).data);
	bolt_text_put(&job->out, "data: ");
	job->out.failed |= json_dump_callback(event, append, &job->out, JSON_COMPACT | JSON_REAL_PRECISION(15)) < 0;
	bolt_text_put(&job->out, "\n\n");
	json_decref(event);
}

enum bolt_block_kind bolt_block_kind(const json_t *block)
{
	return (enum bolt_block_kind)json_integer_value(json_object_get(block, "kind"));
}

json_t *bolt_block_text(const json_t *block)
{
	return json_object_get(block, "text");
}

bool bolt_job_was_cut(const struct bolt_job *job)
{
	return job->request.finish == BOLT_LENGTH || job->request.finish == BOLT_CONTEXT_FULL;
}

static json_t *last_block(const struct bolt_job *job)
{
	return json_array_get(job->blocks, json_array_size(job->blocks) - 1);
}

/* A block of text gets its whole text only now, so that nothing is copied twice. */
static void close_block(struct bolt_job *job)
{
	json_t *block = last_block(job);
	const bool thought = bolt_block_kind(block) == BOLT_BLOCK_REASONING;
	const size_t from = (size_t)json_integer_value(json_object_get(block, "from"));
	const struct bolt_text *all = thought ? &job->turn.text.reasoning : &job->turn.text.content;

	if (!job->block_open)
		return;
	if (bolt_block_kind(block) != BOLT_BLOCK_CALL)
		json_object_set_new(
		        block, "text",
		        json_stringn(all->data + from, (thought ? job->reasoning_sent : job->content_sent) - from));
	if (job->stream && job->protocol->close_block)
		job->protocol->close_block(job, block);
	job->block_open = false;
}

static void open_block(struct bolt_job *job, json_t *block)
{
	close_block(job);
	job->out.failed |= json_array_append_new(job->blocks, block) < 0;
	job->block_open = !job->out.failed;
	if (job->block_open && job->stream && job->protocol->open_block)
		job->protocol->open_block(job, block);
}

static void send_text(struct bolt_job *job, enum bolt_block_kind kind, struct bolt_str all, size_t *sent)
{
	if (all.size <= *sent)
		return;
	if (!job->block_open || bolt_block_kind(last_block(job)) != kind)
		open_block(job, json_pack("{si sI}", "kind", kind, "from", (json_int_t)*sent));
	if (job->stream)
		job->protocol->delta(job, last_block(job), bolt_str_from(all, all.data + *sent));
	*sent = all.size;
}

static void send_call(struct bolt_job *job, const json_t *call)
{
	json_t *arguments = json_object_get(call, "arguments");
	struct bolt_text text = { 0 };

	bolt_python_json(&text, arguments);
	open_block(job, json_pack("{si so sO sO ss%}", "kind", BOLT_BLOCK_CALL, "id",
	                          json_sprintf("call_%s%zu", job->id, job->calls_sent), "name",
	                          json_object_get(call, "name"), "arguments", arguments, "text", text.data, text.size));
	if (job->stream)
		job->protocol->delta(job, last_block(job), bolt_text_str(&text));
	close_block(job);
	bolt_text_free(&text);
}

void bolt_job_catch_up(struct bolt_job *job)
{
	const size_t calls = MIN(json_array_size(job->turn.calls), job->one_call ? 1 : SIZE_MAX);

	send_text(job, BOLT_BLOCK_REASONING, bolt_text_str(&job->turn.text.reasoning), &job->reasoning_sent);
	send_text(job, BOLT_BLOCK_TEXT, bolt_turn_content(&job->turn), &job->content_sent);
	for (; job->calls_sent < calls; job->calls_sent++)
		send_call(job, json_array_get(job->turn.calls, job->calls_sent));
	if (job->done)
		close_block(job);
}
