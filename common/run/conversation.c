#include "run/conversation.h"

#include <sys/stat.h>

#include "run/display.h"
#include "text/utf8.h"

int bolt_conversation_open(struct bolt_conversation *c, struct bolt_run *run, struct bolt_error *e)
{
	*c = (struct bolt_conversation){ run, BOLT_CHAT_DEFAULTS };
	c->chat.think = !run->no_think;
	c->chat.medium_effort = run->medium_effort;
	c->media = bolt_engine_media(run->engine);
	c->chat.place = bolt_media_place;
	c->chat.media = &c->media;
	if (!(c->chat.messages = json_array()) || !(c->attached = json_array()))
		return bolt_fail_memory(e);
	if (bolt_template_choose(&c->template, run->engine->vocab, run->template_kind, e) < 0 ||
	    !(c->encoder = bolt_encoder_new(run->engine->vocab, e)))
		return -1;
	for (size_t i = 0; i < bolt_run_media_count(run); i++)
		if (bolt_conversation_attach(c, bolt_run_medium(run, i), e) < 0)
			return -1;
	return run->system ? bolt_conversation_insert(c, 0, "system", bolt_str(run->system), e) : 0;
}

void bolt_conversation_close(struct bolt_conversation *c)
{
	bolt_conversation_settle(c, true);
	bolt_sequence_release(&c->run->engine->pool, &c->sequence);
	bolt_encoder_free(c->encoder);
	bolt_media_clear(&c->media);
	json_decref(c->chat.messages);
	json_decref(c->attached);
}

int bolt_conversation_attach(struct bolt_conversation *c, struct bolt_media_source source, struct bolt_error *e)
{
	json_t *part = bolt_media_part(c->media.gallery, source.path, source.video, e);

	return !part ? -1 : json_array_append_new(c->attached, part) < 0 ? bolt_fail_memory(e) : 0;
}

/* Its media may not be those of the last prompt, which are held meanwhile so that none has to be encoded again. */
static int encode(struct bolt_conversation *c, const char *future, struct bolt_ids *ids, struct bolt_error *e)
{
	struct bolt_media before = c->media;

	c->media = bolt_engine_media(c->run->engine);
	const int status =
	        future ? bolt_template_encode_future(&c->template, c->encoder, &c->chat, NULL, future, ids, e)
	               : bolt_template_encode(&c->template, c->encoder, &c->chat, ids, e);
	bolt_media_clear(&before);
	return status;
}

static json_t *new_message(const char *role, struct bolt_str text)
{
	return json_pack("{ss ss%}", "role", role, "content", text.data, text.size);
}

int bolt_conversation_insert(struct bolt_conversation *c, size_t index, const char *role, struct bolt_str text,
                             struct bolt_error *e)
{
	size_t valid = bolt_utf8_valid(text);

	if (valid < text.size)
		return bolt_fail(e, "the %s message is not UTF-8 text: see its byte %zu", role, valid + 1);
	if (json_array_size(c->attached) == 0 || strcmp(role, "user") != 0)
		return json_array_insert_new(c->chat.messages, index, new_message(role, text)) < 0 ? bolt_fail_memory(e)
		                                                                                   : 0;

	json_t *parts = json_copy(c->attached), *message = json_pack("{ss so}", "role", role, "content", parts);
	json_array_clear(c->attached);
	if (!message ||
	    json_array_append_new(parts, json_pack("{ss ss%}", "type", "text", "text", text.data, text.size)) < 0) {
		json_decref(message);
		return bolt_fail_memory(e);
	}
	return json_array_insert_new(c->chat.messages, index, message) < 0 ? bolt_fail_memory(e) : 0;
}

static int drive(struct bolt_scheduler *s, struct bolt_request *r, struct bolt_error *e)
{
	int status = bolt_scheduler_submit(s, r, e);

	while (status == 0 && r->finish == BOLT_RUNNING)
		status = bolt_scheduler_step(s, e);
	/* A queued pass may have failed while it committed the last rows. */
	if (status < 0 && r->finish != BOLT_RUNNING)
		bolt_sequence_rewind(&s->engine->pool, r->sequence, r->sequence->snapshot_at);
	return r->finish == BOLT_FAILED ? bolt_fail(e, "%s", r->error.text) : status;
}

struct turn {
	struct bolt_reply reply;
	struct bolt_display display;
};

static bool on_token(struct bolt_request *r, int32_t token)
{
	struct turn *t = r->context;

	bolt_reply_push(&t->reply, token);
	bolt_display_update(&t->display, &t->reply);
	return !t->reply.stopped && !ferror(stdout);
}

static int keep_reply(struct bolt_conversation *c, const struct bolt_reply *reply, struct bolt_error *e)
{
	json_t *message = new_message("assistant", bolt_text_str(&reply->content));

	if (reply->reasoning.size &&
	    json_object_set_new(message, "reasoning_content",
	                        json_stringn(reply->reasoning.data, reply->reasoning.size)) < 0) {
		json_decref(message);
		return bolt_fail_memory(e);
	}
	return json_array_append_new(c->chat.messages, message) < 0 ? bolt_fail_memory(e) : 0;
}

static int take_turn(struct bolt_conversation *c, bool last, struct bolt_request *r, struct turn *t,
                     struct bolt_error *e)
{
	if (encode(c, NULL, &r->tokens, e) < 0 ||
	    (!last &&
	     bolt_template_shared(&c->template, c->encoder, &c->chat, "a", &r->tokens, &r->snapshot_at, e) < 0) ||
	    bolt_media_stamp(&c->media, &r->tokens, e) < 0)
		return -1;
	r->snapshot_at = MIN(r->snapshot_at, r->tokens.count - 1); /* a retry needs one token left to read */
	if (c->run->cache.options.folder) {
		bolt_request_mark(r, bolt_template_preamble(&r->tokens), BOLT_SHARED);
		bolt_request_mark(r, r->tokens.count - 1, BOLT_PASSING);
	}
	t->reply.thinking = bolt_prompt_thinks(t->reply.vocab, &r->tokens);
	bolt_display_start(&t->display);
	if (drive(&c->run->scheduler, r, e) < 0 || bolt_reply_end(&t->reply, e) < 0)
		return -1;
	bolt_display_end(&t->display, &t->reply);
	if ((r->finish != BOLT_INTERRUPTED || r->timing.new_tokens) && keep_reply(c, &t->reply, e) < 0)
		return -1;
	return bolt_flush(stdout, "standard output", e) < 0 ? -1 : bolt_run_record(c->run, r, e);
}

int bolt_conversation_reply(struct bolt_conversation *c, bool last, struct bolt_request *r, struct bolt_error *e)
{
	struct turn t = { .reply = { c->run->engine->vocab, &c->run->stops } };

	c->run->scheduler.quiet = false;
	bolt_conversation_settle(c, false);
	*r = (struct bolt_request){ .media = &c->media,
		                    .settings = c->run->settings,
		                    .on_token = on_token,
		                    .has_stop_condition = c->run->stops.count > 0,
		                    .context = &t,
		                    .prediction = &c->run->prediction,
		                    .sequence = &c->sequence };
	int status = take_turn(c, last, r, &t, e);
	r->context = NULL;
	bolt_ids_free(&r->tokens);
	bolt_reply_free(&t.reply);
	return status;
}

/* A failure here is met again, and reported, by the turn that follows. */
static void *read_ahead(void *conversation)
{
	struct bolt_conversation *c = conversation;

	drive(&c->run->scheduler, &c->ahead, &(struct bolt_error){ 0 });
	return NULL;
}

void bolt_conversation_read_ahead(struct bolt_conversation *c)
{
	struct bolt_ids *known = &c->ahead.tokens;
	struct bolt_error ignored;

	c->run->scheduler.quiet = true;
	c->ahead = (struct bolt_request){ .media = &c->media, .settings.repeat_penalty = 1, .sequence = &c->sequence };
	if (encode(c, "b", known, &ignored) == 0 &&
	    bolt_template_shared(&c->template, c->encoder, &c->chat, NULL, known, &known->count, &ignored) == 0 &&
	    bolt_media_stamp(&c->media, known, &ignored) == 0 &&
	    bolt_ids_common(known, &c->sequence.tokens) < known->count)
		c->reading = bolt_thread_spawn(&c->reader, read_ahead, c) == 0;
	if (!c->reading)
		bolt_ids_free(known);
}

void bolt_conversation_settle(struct bolt_conversation *c, bool abandon)
{
	if (!c->reading)
		return;
	if (abandon)
		c->run->scheduler.interrupt = true;
	pthread_join(c->reader, NULL);
	if (abandon)
		c->run->scheduler.interrupt = false;
	c->reading = false;
	bolt_ids_free(&c->ahead.tokens);
}

/* A list of messages, or a request that has one. */
static json_t *read_messages(const char *path, struct bolt_error *e)
{
	json_t *root = bolt_json_load(path, e);
	json_t *messages = json_incref(json_is_object(root) ? json_object_get(root, "messages") : root);

	if (root && bolt_chat_check_messages(messages, e) < 0) {
		bolt_error_locate(e, "%s: not a conversation", path);
		json_decref(messages);
		messages = NULL;
	}
	json_decref(root);
	return messages;
}

int bolt_conversation_load(struct bolt_conversation *c, const char *path, struct bolt_error *e)
{
	json_t *messages = read_messages(path, e);

	if (!messages)
		return -1;
	json_decref(c->chat.messages);
	c->chat.messages = messages;
	return 0;
}

static bool may_replace(const char *path)
{
	struct bolt_error ignored;
	struct stat about;

	if (stat(path, &about) < 0 || about.st_size == 0)
		return true;
	json_t *old = bolt_json_load(path, &ignored);
	bool conversation = bolt_chat_check_messages(old, &ignored) == 0;
	json_decref(old);
	return conversation;
}

int bolt_conversation_save(const struct bolt_conversation *c, const char *path, struct bolt_error *e)
{
	struct bolt_new_file f;

	if (!may_replace(path))
		return bolt_fail(e, "%s: it exists and is not a saved conversation, so it was left alone", path);
	if (bolt_new_file_open(&f, path, e) < 0)
		return -1;
	int status = json_dumpf(c->chat.messages, f.stream, JSON_INDENT(2)) < 0 && !ferror(f.stream)
	                     ? bolt_fail_memory(e)
	                     : 0;
	putc('\n', f.stream);
	return bolt_new_file_close(&f, status, e);
}
