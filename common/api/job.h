/* One request for text, whichever protocol it came in; and the service that runs them. */
#pragma once

#include "engine/scheduler.h"
#include "text/template.h"
#include "text/turn.h"
#include "text/utf8.h"

/* A token of the prompt or the reply, with what else was likely there. */
struct bolt_scored {
	struct bolt_choice own, alternatives[BOLT_MAX_ALTERNATIVES];
};

enum bolt_block_kind { BOLT_BLOCK_REASONING, BOLT_BLOCK_TEXT, BOLT_BLOCK_CALL };

struct bolt_job {
	struct bolt_service *service;
	const struct bolt_protocol *protocol;
	json_t *body;
	char id[17];
	json_int_t created;

	/* What the protocol reads.  The JSON is the job's own. */
	struct bolt_chat chat; /* with no messages, the prompt is given as it is */
	json_t *prefill;       /* text with which the answer starts; or NULL */
	const json_t *schema;  /* of the answer; or NULL */
	bool must_call, one_call, stream, usage_chunk, echo;
	const char *only_call;
	struct bolt_strings stops;
	struct bolt_ids prediction;
	struct bolt_text biases, echoed;
	struct bolt_grammar grammar;
	struct bolt_media media;
	struct bolt_request request;
	size_t prompt_tokens;

	/* The engine's thread writes these, under the service's lock. */
	struct bolt_job *next;
	pthread_cond_t changed;
	struct bolt_turn turn;
	struct bolt_text scored; /* of struct bolt_scored */
	size_t thought_tokens;
	bool done, failed;
	struct bolt_error error;

	/* The connection's, as it turns those into the protocol's events. */
	struct bolt_text out;
	json_t *blocks; /* of {kind, text} or {kind, id, name, arguments} */
	bool block_open;
	size_t reasoning_sent, content_sent, calls_sent, scored_sent, text_offset, events;
};

struct bolt_service_options {
	struct bolt_engine_options engine;
	struct bolt_cache_options cache;
	struct bolt_reply_settings settings;
	int template_kind;
	uint32_t queue;
	const char *name;
};

struct bolt_totals {
	size_t requests, prompt_tokens, cached_tokens, new_tokens, drafted, accepted, cache_bytes;
	double prefill_seconds, decode_seconds;
};

struct bolt_service {
	struct bolt_service_options options;
	struct bolt_engine *engine;
	struct bolt_template template;
	struct bolt_error no_template; /* why not, if it has none */
	struct bolt_scheduler scheduler;
	struct bolt_cache cache;

	pthread_mutex_t lock;
	pthread_cond_t work;
	struct bolt_job *arrived;
	size_t jobs; /* arrived or running */
	bool ready, draining;
	struct bolt_totals totals;
};

/* In service.c.  It reads only the model's headers. */
int bolt_service_open(struct bolt_service *s, const struct bolt_service_options *options, struct bolt_error *e);
void bolt_service_close(struct bolt_service *s);

/* Loads the model and runs jobs, until it has been drained. */
int bolt_service_run(struct bolt_service *s, struct bolt_error *e);
/* No more jobs are taken.  Called again, it ends those that are running. */
void bolt_service_drain(struct bolt_service *s);

/* Returns an HTTP status.  After 200 the job must stay in place until it is done. */
int bolt_service_submit(struct bolt_service *s, struct bolt_job *job, struct bolt_error *e);

/*
 * A wire protocol.  The four in the middle add the events of a stream to job->out; they and the last are called under
 * the lock.  A block is the newest of job->blocks.
 */
struct bolt_protocol {
	int (*read)(struct bolt_job *job, struct bolt_error *e);
	void (*start)(struct bolt_job *job);
	void (*open_block)(struct bolt_job *job, const json_t *block),
	        (*close_block)(struct bolt_job *job, const json_t *block);
	void (*delta)(struct bolt_job *job, const json_t *block, struct bolt_str text);
	void (*end)(struct bolt_job *job);
	json_t *(*whole)(struct bolt_job *job);
	json_t *(*error)(int status, const char *message);
	const char *ping; /* for a silence */
	bool named_events;
};

extern const struct bolt_protocol bolt_chat_protocol, bolt_completions_protocol, bolt_responses_protocol,
        bolt_messages_protocol;

/* In job.c.  It takes the body's reference, and returns a job whose prompt is ready, or NULL. */
struct bolt_job *bolt_job_new(struct bolt_service *s, const struct bolt_protocol *protocol, json_t *body,
                              struct bolt_error *e);
/* It waits until the job is done, which that must be to be freed. */
void bolt_job_cancel(struct bolt_job *job);
void bolt_job_free(struct bolt_job *job);
int bolt_job_encode(const struct bolt_service *s, struct bolt_ids *ids, struct bolt_str text, struct bolt_error *e);

/* In events.c.  Under the lock, it brings the blocks and, for a stream, `out` up to date. */
void bolt_job_catch_up(struct bolt_job *job);
/* Takes the event's reference. */
void bolt_job_emit(struct bolt_job *job, json_t *event);
enum bolt_block_kind bolt_block_kind(const json_t *block);
/* A block's text, or a call's arguments as JSON text. */
json_t *bolt_block_text(const json_t *block);
bool bolt_job_was_cut(const struct bolt_job *job);
