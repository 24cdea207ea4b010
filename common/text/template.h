/* Conversations to prompts.  The templates are C, not Jinja: a model's own is only recognised, never run. */
#pragma once

#include "text/encode.h"

enum bolt_template_kind { BOLT_TEMPLATE_AUTO, BOLT_TEMPLATE_BOLT, BOLT_TEMPLATE_CHATML };
#define BOLT_TEMPLATE_NAMES "auto|bolt|chatml"

struct bolt_template {
	enum bolt_template_kind kind;
	struct bolt_str system; /* ChatML's text for a conversation without one; it points into the vocabulary */
};

/* What to render.  The JSON is borrowed. */
struct bolt_chat {
	json_t *messages, *tools;
	bool think, medium_effort, truncate_thinking, generation_prompt;
	/*
	 * Appends what stands for a part that is an image or a video, the index'th so far that has been placed. Returns
	 * 1, or 0 to leave the placeholder, or -1.  May be NULL.
	 */
	int (*place)(void *media, size_t index, const json_t *part, bool video, struct bolt_text *out,
	             struct bolt_error *e);
	void *media;
};

#define BOLT_CHAT_DEFAULTS { .think = true, .truncate_thinking = true, .generation_prompt = true }

/* `wanted` overrides what the model's files say. */
int bolt_template_choose(struct bolt_template *t, const struct bolt_vocab *v, enum bolt_template_kind wanted,
                         struct bolt_error *e);

/* Reads {messages, tools, chat_template_kwargs} over the settings that `chat` already has. */
int bolt_chat_from_request(struct bolt_chat *chat, json_t *request, struct bolt_error *e);

/* The last of those three alone. */
int bolt_chat_read_options(struct bolt_chat *chat, const json_t *request, struct bolt_error *e);

/* Checks the form of a list of messages. */
int bolt_chat_check_messages(const json_t *messages, struct bolt_error *e);

/* A tool or a call without OpenAI's wrapper, which it may or may not have. */
json_t *bolt_function_of(json_t *item);

/* Appends the prompt's ids.  Control tokens that were typed into the conversation stay text. */
int bolt_template_encode(const struct bolt_template *t, struct bolt_encoder *encoder, const struct bolt_chat *chat,
                         struct bolt_ids *ids, struct bolt_error *e);

/*
 * How many of a prompt's ids the next will share if the assistant answers, perhaps with `answer`, and a user then
 * writes.  Templates rewrite a turn once another follows it.  In future.c, like the next two.
 */
int bolt_template_shared(const struct bolt_template *t, struct bolt_encoder *encoder, const struct bolt_chat *chat,
                         const char *answer, const struct bolt_ids *ids, size_t *shared, struct bolt_error *e);
int bolt_template_encode_future(const struct bolt_template *t, struct bolt_encoder *encoder,
                                const struct bolt_chat *chat, const char *answer, const char *message,
                                struct bolt_ids *ids, struct bolt_error *e);
/* Where the prompt's second turn starts: other conversations are likely to share all before it.  0 if it has none. */
size_t bolt_template_preamble(const struct bolt_ids *ids);

/* For the renderers: a prompt, and for each of its bytes the kinds of token that it may be part of. */
struct bolt_prompt {
	struct bolt_text text, kinds;
};

/* Gives these kinds to the text that has been added since the last call. */
void bolt_prompt_seal(struct bolt_prompt *p, int kinds);
void bolt_prompt_add(struct bolt_prompt *p, struct bolt_str text, int kinds);
/* The template's own words. */
void bolt_prompt_put(struct bolt_prompt *p, const char *text);

/* Appends a message's content, and returns the kinds of token that it may hold. */
int bolt_message_content(struct bolt_text *out, const json_t *message);
/* Whether its type is MEDIUM, MEDIUM_url or input_MEDIUM. */
bool bolt_part_is(const json_t *part, const char *medium);
/* Puts what chat->place() gives in place of the placeholders.  In placeholders.c. */
int bolt_prompt_expand(struct bolt_prompt *p, const struct bolt_chat *chat, struct bolt_error *e);
bool bolt_message_is(const json_t *message, const char *role);

/* <|im_start|>ROLE, the content, the suffix and <|im_end|>. */
void bolt_prompt_turn(struct bolt_prompt *p, const json_t *message, const char *suffix);

int bolt_render_bolt(struct bolt_prompt *p, const struct bolt_chat *chat, struct bolt_error *e);
