/* The terminal chat: its loop, its commands and Ctrl-C. */
#include <ctype.h>
#include <err.h>
#include <signal.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "run/conversation.h"
#include "run/display.h"
#include "run/editor.h"
#include "text/utf8.h"

struct chat {
	struct bolt_conversation conversation;
	FILE *terminal;
	bool over;
};

/* What Ctrl-C sets; NULL while the user is typing, when it only ends libedit's read. */
static atomic_bool *_Atomic interrupt;

static void on_interrupt(int number)
{
	atomic_bool *flag = interrupt;

	(void)number;
	if (flag)
		*flag = true;
}

/* While a reply is being written, a write that the signal breaks into has to go on. */
static void catch_interrupts(atomic_bool *flag)
{
	interrupt = flag;
	sigaction(SIGINT, &(struct sigaction){ .sa_handler = on_interrupt, .sa_flags = flag ? SA_RESTART : 0 }, NULL);
}

static json_t *messages(const struct chat *chat)
{
	return chat->conversation.chat.messages;
}

static bool role_at(const struct chat *chat, size_t index, const char *role)
{
	return bolt_message_is(json_array_get(messages(chat), index), role);
}

static void show_speed(const struct chat *chat, const struct bolt_request *r)
{
	const struct bolt_timing *t = &r->timing;

	if (bolt_request_shortfall(r))
		warnx("%s", bolt_request_shortfall(r));
	bolt_display_note(chat->terminal, "[%sread %zu in %.2f s, wrote %zu at %.1f tokens/s, context %zu of %u]\n",
	                  r->finish == BOLT_INTERRUPTED ? "stopped: " : "", t->prompt_tokens - t->cached_tokens,
	                  t->prefill_seconds, t->new_tokens, bolt_timing_decode_rate(t),
	                  t->prompt_tokens + t->new_tokens, chat->conversation.run->engine->plan.context);
}

/* If no reply comes of it, the messages go back to `before`, whose reference this takes. */
static int reply(struct chat *chat, json_t *before, struct bolt_error *e)
{
	struct bolt_conversation *c = &chat->conversation;
	size_t count = json_array_size(messages(chat));
	struct bolt_request r;

	catch_interrupts(&c->run->scheduler.interrupt);
	int status = bolt_conversation_reply(c, false, &r, e);
	catch_interrupts(NULL);
	c->run->scheduler.interrupt = false;
	if (json_array_size(messages(chat)) == count) {
		json_decref(messages(chat));
		c->chat.messages = before;
		if (status == 0)
			bolt_display_note(chat->terminal,
			                  "[stopped before the reply began; the conversation is as it was]\n");
		return status;
	}
	json_decref(before);
	show_speed(chat, &r);
	bolt_conversation_read_ahead(c);
	return status;
}

static int say(struct chat *chat, struct bolt_str text, struct bolt_error *e)
{
	json_t *before = json_copy(messages(chat));

	if (!before)
		return bolt_fail_memory(e);
	if (bolt_conversation_insert(&chat->conversation, json_array_size(before), "user", text, e) == 0)
		return reply(chat, before, e);
	json_decref(before);
	return -1;
}

static int retry(struct chat *chat, const char *argument, struct bolt_error *e)
{
	struct bolt_sampling *sampling = &chat->conversation.run->settings.sampling;
	size_t count = json_array_size(messages(chat)), kept = count - role_at(chat, count - 1, "assistant");

	(void)argument;
	if (!role_at(chat, kept - 1, "user") && !role_at(chat, kept - 1, "tool"))
		return bolt_fail(e, "there is nothing to retry yet");
	json_t *before = json_copy(messages(chat));
	if (!before)
		return bolt_fail_memory(e);
	bolt_conversation_settle(&chat->conversation, true);
	json_array_remove(messages(chat), kept);
	sampling->seed = bolt_random(&(uint64_t){ sampling->seed }) >> 11; /* the same seed would give the same reply */
	return reply(chat, before, e);
}

static int reset(struct chat *chat, const char *argument, struct bolt_error *e)
{
	size_t kept = role_at(chat, 0, "system");

	(void)argument, (void)e;
	bolt_conversation_settle(&chat->conversation, true);
	json_array_clear(chat->conversation.attached);
	while (json_array_size(messages(chat)) > kept)
		json_array_remove(messages(chat), json_array_size(messages(chat)) - 1);
	bolt_display_note(chat->terminal, "[new conversation%s]", kept ? ", same system prompt" : "");
	return 0;
}

static int set_system(struct chat *chat, const char *text, struct bolt_error *e)
{
	bool had = role_at(chat, 0, "system");

	bolt_conversation_settle(&chat->conversation, true);
	if (*text && bolt_conversation_insert(&chat->conversation, had, "system", bolt_str(text), e) < 0)
		return -1;
	if (had)
		json_array_remove(messages(chat), 0);
	bolt_display_note(chat->terminal, *text ? "[system prompt set]" : "[no system prompt]");
	return 0;
}

static int think(struct chat *chat, const char *how, struct bolt_error *e)
{
	struct bolt_chat *settings = &chat->conversation.chat;
	bool medium = strcasecmp(how, "medium") == 0, on = medium || strcasecmp(how, "on") == 0;

	if (chat->conversation.template.kind != BOLT_TEMPLATE_BOLT)
		return bolt_fail(e, "this model does not think before it answers");
	if (*how && !on && strcasecmp(how, "off") != 0)
		return bolt_fail(e, "/think takes on, off or medium");
	settings->think = *how ? on : !settings->think;
	settings->medium_effort = medium;
	bolt_display_note(chat->terminal, "[thinking %s]",
	                  medium            ? "on, medium effort"
	                  : settings->think ? "on"
	                                    : "off");
	return 0;
}

static const char *expand_home(char path[BOLT_PATH_MAX], const char *typed)
{
	const char *home = getenv("HOME");

	return home && strncmp(typed, "~/", 2) == 0 ? bolt_path_join(path, home, typed + 2) : typed;
}

static int save(struct chat *chat, const char *typed, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	if (bolt_conversation_save(&chat->conversation, expand_home(path, typed), e) < 0)
		return -1;
	bolt_display_note(chat->terminal, "[saved %zu messages]", json_array_size(messages(chat)));
	return 0;
}

static int load(struct chat *chat, const char *typed, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	if (bolt_conversation_load(&chat->conversation, expand_home(path, typed), e) < 0)
		return -1;
	bolt_conversation_settle(&chat->conversation, true);
	bolt_display_note(chat->terminal, "[loaded %zu messages]", json_array_size(messages(chat)));
	bolt_conversation_read_ahead(&chat->conversation);
	return 0;
}

/* A terminal puts quotes around a file that is dropped on it. */
static int attach(struct chat *chat, const char *typed, bool video, struct bolt_error *e)
{
	const size_t size = strlen(typed), quoted = size > 2 && strchr("'\"", *typed) && typed[size - 1] == *typed;
	char bare[BOLT_PATH_MAX], path[BOLT_PATH_MAX];

	snprintf(bare, sizeof bare, "%.*s", (int)(size - 2 * quoted), typed + quoted);
	if (bolt_conversation_attach(&chat->conversation,
	                             (struct bolt_media_source){ .path = expand_home(path, bare), video }, e) < 0)
		return -1;
	bolt_display_note(chat->terminal, "[the %s goes with your next message]", video ? "video" : "image");
	return 0;
}

static int image(struct chat *chat, const char *typed, struct bolt_error *e)
{
	return attach(chat, typed, false, e);
}

static int video(struct chat *chat, const char *typed, struct bolt_error *e)
{
	return attach(chat, typed, true, e);
}

static int quit(struct chat *chat, const char *argument, struct bolt_error *e)
{
	(void)argument, (void)e;
	chat->over = true;
	return 0;
}

static int help(struct chat *chat, const char *argument, struct bolt_error *e);

static const struct command {
	const char *name, *argument, *help; /* an argument in brackets may be left out */
	int (*run)(struct chat *, const char *, struct bolt_error *);
} commands[] = {
	{ "/help", "", "show this", help },
	{ "/reset", "", "start a new conversation", reset },
	{ "/retry", "", "answer the last message again", retry },
	{ "/think", "[on|off|medium]", "think before answering, or not", think },
	{ "/system", "[TEXT]", "set the system prompt, or remove it", set_system },
	{ "/image", "FILE", "add an image to the next message", image },
	{ "/video", "FILE", "likewise a video", video },
	{ "/save", "FILE", "write the messages as JSON", save },
	{ "/load", "FILE", "go on from a saved conversation", load },
	{ "/quit", "", "leave, as Ctrl-D does", quit },
	{ "/exit", "", NULL, quit },
};

static int help(struct chat *chat, const char *argument, struct bolt_error *e)
{
	(void)argument, (void)e;
	for (const struct command *c = commands; c < commands + LEN(commands); c++)
		if (c->help)
			fprintf(chat->terminal, "  %-7s %-16s %s\n", c->name, c->argument, c->help);
	fputs("Ctrl-C stops a reply.  A paste is one message; Alt-Enter or a final \\ starts another line.\n",
	      chat->terminal);
	return 0;
}

static int obey(struct chat *chat, struct bolt_str name, struct bolt_str rest, struct bolt_error *e)
{
	for (const struct command *c = commands; c < commands + LEN(commands); c++) {
		if (strlen(c->name) != name.size || strncasecmp(c->name, name.data, name.size) != 0)
			continue;
		if (rest.size ? !*c->argument : isalpha((unsigned char)*c->argument))
			return bolt_fail(e, "usage: %s %s", c->name, c->argument);
		char *argument = strndup(rest.data, rest.size);
		int status = argument ? c->run(chat, argument, e) : bolt_fail_memory(e);
		free(argument);
		return status;
	}
	return bolt_fail(e, "%.*s is not a command; /help lists them, and a blank before it makes it a message",
	                 (int)name.size, name.data);
}

/* A slash and a word make a command.  A path or a comment that starts with a slash is a message. */
static int handle(struct chat *chat, struct bolt_str text, struct bolt_error *e)
{
	size_t size = 1;

	while (size < text.size && isalpha((unsigned char)text.data[size]))
		size++;
	if (text.data[0] != '/' || size == 1 || (size < text.size && !isspace((unsigned char)text.data[size])))
		return say(chat, text, e);
	return obey(chat, (struct bolt_str){ text.data, size }, bolt_trim(bolt_str_from(text, text.data + size)), e);
}

static void converse(struct chat *chat, struct bolt_editor *editor)
{
	struct bolt_error e;
	struct bolt_str text;

	catch_interrupts(NULL);
	bolt_display_note(chat->terminal, "Type a message.  /help lists the commands, and Ctrl-D leaves.");
	bolt_conversation_read_ahead(&chat->conversation);
	while (!chat->over) {
		enum bolt_typed typed = bolt_editor_read(editor, &text);
		chat->over = typed == BOLT_TYPED_END;
		if (typed == BOLT_TYPED_TEXT && text.size && handle(chat, text, &e) < 0)
			warnx("%s", e.text);
	}
}

int bolt_run_chat(struct bolt_run *run, struct bolt_error *e)
{
	struct chat chat = { .terminal = isatty(STDOUT_FILENO) ? stdout : stderr };
	struct bolt_editor editor = { 0 };
	bool ready = bolt_conversation_open(&chat.conversation, run, e) == 0 && bolt_engine_load(run->engine, e) == 0 &&
	             bolt_editor_open(&editor, chat.terminal, e) == 0;

	if (ready)
		converse(&chat, &editor);
	bolt_editor_close(&editor);
	bolt_conversation_close(&chat.conversation);
	return ready ? 0 : -1;
}
