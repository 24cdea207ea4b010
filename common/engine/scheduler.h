/*
 * Runs requests together.  Each pass takes a round of every reply under way, its pending token and its drafts, and a
 * chunk of prompt rows from the requests in the order they came.  What a request gets does not depend on the others.
 * On a GPU, while every request is decoding, the next pass is queued before the host has seen this one's tokens.
 */
#pragma once

#include <stdatomic.h>

#include "base/progress.h"
#include "engine/cache.h"
#include "engine/guesser.h"
#include "engine/sampler.h"

enum bolt_finish {
	BOLT_RUNNING,
	BOLT_STOPPED,
	BOLT_LENGTH,
	BOLT_CONTEXT_FULL,
	BOLT_INTERRUPTED,
	BOLT_STUCK,
	BOLT_FAILED
};

struct bolt_mark {
	size_t at;
	enum bolt_occasion occasion;
};

/* The caller fills in the first part, zeroes the rest, and keeps it in place until it has finished. */
struct bolt_request {
	struct bolt_ids tokens; /* the prompt; the reply is appended */
	struct bolt_reply_settings settings;
	/* Any may be NULL.  False from the first ends the reply. */
	bool (*on_token)(struct bolt_request *r, int32_t token);
	void (*on_logits)(struct bolt_request *r, const float *logits); /* for each prompt token in turn */
	void (*on_finish)(struct bolt_request *r);                      /* the scheduler does not touch it again */
	void *context;
	/* Set if on_token() may return false.  Otherwise `sequence` may then hold drafts that follow the last token. */
	bool has_stop_condition;
	struct bolt_media *media;          /* of the prompt, which they have stamped; or NULL */
	const struct bolt_ids *prediction; /* a guess at the reply, which is borrowed; or NULL */
	/* A sequence that outlives the request, so that what it has read of this prompt is not read again; or NULL. */
	struct bolt_sequence *sequence;
	size_t snapshot_at;        /* a length of prompt at which that sequence takes its snapshot; or 0 */
	struct bolt_mark marks[8]; /* where it leaves snapshots in the cache; see bolt_request_mark() */
	bool keeps_end;            /* and where it ends or is cancelled, and at intervals before */
	bool cold;                 /* it has nothing to do with the cache */
	atomic_bool cancelled;     /* any thread may set it */

	enum bolt_finish finish;
	struct bolt_error error;  /* with BOLT_FAILED, and with BOLT_INTERRUPTED if a pass has failed */
	struct bolt_choice drawn; /* during on_token() */
	struct bolt_timing timing;

	struct bolt_request *next;
	struct bolt_sequence own;
	struct bolt_sampler sampler;
	struct bolt_guesser guesser;
	bool admitted, resumed;
	size_t saved; /* tokens of its last snapshot */

	/* In the pass under way. */
	const struct bolt_bid *bid; /* if it is replying */
	bool reading;
	uint32_t rows, first_pick, first_draw, draws, first_proposal;
	double started, first_token;

	struct {
		uint32_t first_row, first_proposal;
	} queued; /* in the pass behind that one */
};

struct bolt_scheduler {
	struct bolt_engine *engine;
	struct bolt_request *requests; /* unfinished, oldest first */
	size_t count;
	atomic_bool interrupt; /* while it is set, a step finishes every request; a signal handler may set it */
	atomic_bool quiet;     /* no progress bar for a long prompt */
	/* The caller may set these three. */
	struct bolt_cache *cache;
	/* Chunks are cut short, so that no reply freezes, and a short prompt gets half of each beside a long one. */
	bool responsive;
	bool is_synchronous; /* disables pipelining; for tests */

	struct bolt_ids last_prompt;
	double seconds_per_row; /* of prompts, lately */
	struct bolt_progress progress, looking;
	struct bolt_policy policy;
	struct bolt_bid *bids, *queued_bids;
	size_t bid_count;
	bool needs_admission;      /* a request has arrived or finished since memory was last assigned */
	double pass_start_seconds; /* when the device started the oldest pass in flight */
	float *logits;
	struct bolt_trie trie; /* built for the first request with a grammar */
};

int bolt_scheduler_open(struct bolt_scheduler *s, struct bolt_engine *engine, struct bolt_error *e);
void bolt_scheduler_close(struct bolt_scheduler *s);

/* Refuses a prompt that is empty or does not fit.  It needs no weights. */
int bolt_request_check(const struct bolt_engine *engine, const struct bolt_request *r, struct bolt_error *e);

/* Whether that is its message for one that does not fit. */
bool bolt_error_is_length(const char *message);

/* Checks the request, loads the engine if need be, and puts the request last in line. */
int bolt_scheduler_submit(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e);

/* One pass.  After a failure every request has finished. */
int bolt_scheduler_step(struct bolt_scheduler *s, struct bolt_error *e);

/* Asks for a snapshot after so many of the prompt's tokens.  In prefix.c, like the next four, which are the
 * scheduler's. */
void bolt_request_mark(struct bolt_request *r, size_t at, enum bolt_occasion occasion);
/* False while it should wait for another request to read their common prefix. */
bool bolt_prefix_start(struct bolt_scheduler *s, struct bolt_request *r);
size_t bolt_prefix_next_stop(const struct bolt_scheduler *s, const struct bolt_request *r);
void bolt_prefix_note_prompt(struct bolt_scheduler *s, struct bolt_request *r);
void bolt_prefix_keep_end(struct bolt_scheduler *s, struct bolt_sequence *sequence);

/* The rows that a plan should give each of so many sequences for drafts.  Each costs Bolt 1.6 MiB. */
uint32_t bolt_draft_rows(uint32_t sequences);

/* The replies' part of a pass, in round.c: choosing the drafts, adding a reply's rows, and handing over its tokens. */
void bolt_round_choose(struct bolt_scheduler *s);
void bolt_round_add(struct bolt_scheduler *s, struct bolt_request *r);
void bolt_round_add_draws(struct bolt_engine *engine, struct bolt_request *r, uint32_t rows);
/* Whether the pass that has been built may be submitted: all admitted requests decode, with unconstrained draws. */
bool bolt_round_can_submit(const struct bolt_scheduler *s);
/* Submits the rounds that follow those in flight.  False if they have to wait for the result. */
bool bolt_round_queue_next(struct bolt_scheduler *s);
/* Makes the queued rounds the current ones, after those have been delivered. */
void bolt_round_promote_queued(struct bolt_scheduler *s);
int bolt_round_deliver(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e);
int bolt_fail_damaged(const struct bolt_engine *engine, struct bolt_error *e);

/* Why a finished reply is not whole, for the user; NULL if it is. */
const char *bolt_request_shortfall(const struct bolt_request *r);
