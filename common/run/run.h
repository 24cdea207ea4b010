/* The modes of bolt-run, and what they share. */
#pragma once

#include "engine/scheduler.h"
#include "format/reader.h"
#include "text/template.h"

struct bolt_run {
	struct bolt_reply_settings settings;
	struct bolt_strings stops;
	struct bolt_text media; /* --image and --video, as struct bolt_given */
	const char *system, *timing_path, *prediction_path, *schema_path;
	struct bolt_cache_options cache_options;
	bool ids; /* in place of text */
	bool no_think, medium_effort;
	int template_kind;

	struct bolt_engine *engine;
	struct bolt_scheduler scheduler;
	struct bolt_cache cache;
	struct bolt_grammar grammar;
	FILE *timing;
	struct bolt_ids prediction;
};

/* The first part of `run` has been filled in, and the rest is zero. */
int bolt_run_open(struct bolt_run *run, const struct bolt_engine_options *options, struct bolt_error *e);
void bolt_run_close(struct bolt_run *run);

static inline size_t bolt_run_media_count(const struct bolt_run *run)
{
	return run->media.size / sizeof(struct bolt_given);
}

static inline struct bolt_media_source bolt_run_medium(const struct bolt_run *run, size_t index)
{
	const struct bolt_given *given = (const struct bolt_given *)run->media.data + index;

	return (struct bolt_media_source){ .path = given->word, .video = strcmp(given->name, "video") == 0 };
}

/* Writes a finished request's timing, if that was asked for. */
int bolt_run_record(struct bolt_run *run, const struct bolt_request *r, struct bolt_error *e);

/* Each line of ids gives a line of new ids, or an array of logits.  In lines.c. */
int bolt_run_lines(struct bolt_run *run, struct bolt_reader *in, bool logits, struct bolt_error *e);

/* One message, made of `text` and the files of `in`; either may be NULL.  In message.c. */
int bolt_run_message(struct bolt_run *run, const char *text, struct bolt_reader *in, struct bolt_error *e);

/* A conversation on the terminal.  In chat.c. */
int bolt_run_chat(struct bolt_run *run, struct bolt_error *e);
