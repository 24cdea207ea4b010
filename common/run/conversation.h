/*
 * Messages, and the sequence that has read them.
 *
 * The template rewrites a turn once another follows it, and recurrent state cannot be wound back.  So each reply takes
 * a snapshot at the last token that the next prompt will share.  Then, while the user types, the reply is read again in
 * its rewritten form, which leaves the next turn only its own tokens to read.
 */
#pragma once

#include <pthread.h>

#include "run/run.h"

struct bolt_conversation {
	struct bolt_run *run;
	struct bolt_chat chat; /* its messages are ours */
	struct bolt_template template;
	struct bolt_encoder *encoder;
	struct bolt_sequence sequence;
	struct bolt_media media; /* of the last prompt */
	json_t *attached;        /* parts for the user's next message */

	struct bolt_request ahead;
	pthread_t reader;
	bool reading;
};

int bolt_conversation_open(struct bolt_conversation *c, struct bolt_run *run, struct bolt_error *e);
void bolt_conversation_close(struct bolt_conversation *c);

int bolt_conversation_attach(struct bolt_conversation *c, struct bolt_media_source source, struct bolt_error *e);

/* The text must be UTF-8.  A user's message takes what has been attached. */
int bolt_conversation_insert(struct bolt_conversation *c, size_t index, const char *role, struct bolt_str text,
                             struct bolt_error *e);

/*
 * Shows the model's reply and, unless it was interrupted before its first token, adds it to the messages.  `last` says
 * that no turn will follow.  Only the finish and the timing of *r are of use afterwards.
 */
int bolt_conversation_reply(struct bolt_conversation *c, bool last, struct bolt_request *r, struct bolt_error *e);

/* Starts reading, in the background, as much of the next prompt as is known. */
void bolt_conversation_read_ahead(struct bolt_conversation *c);

/* Waits for that to end, or with `abandon` makes it. */
void bolt_conversation_settle(struct bolt_conversation *c, bool abandon);

/* The file is the list of messages as JSON.  Saving refuses to replace a file that is not a conversation. */
int bolt_conversation_save(const struct bolt_conversation *c, const char *path, struct bolt_error *e);
int bolt_conversation_load(struct bolt_conversation *c, const char *path, struct bolt_error *e);
