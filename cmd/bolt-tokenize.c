/* Text and conversations to token ids, and back. */
#include <err.h>
#include <signal.h>

#include "engine/engine.h"
#include "format/hub.h"
#include "format/reader.h"
#include "format/streams.h"
#include "text/python.h"
#include "text/template.h"
#include "text/turn.h"
#include "text/utf8.h"

struct stage {
	const char *model, *tools_path;
	bool decode, chat, nul, think, no_think;
	int template_kind;
	const char *vision;
	float prune;

	struct bolt_vocab *vocab;
	struct bolt_encoder *encoder;
	struct bolt_template template;
	json_t *tools;
	struct bolt_ids ids;
	struct bolt_gallery gallery;
};

static int encode_request(struct stage *s, struct bolt_str line, struct bolt_error *e)
{
	struct bolt_chat chat = BOLT_CHAT_DEFAULTS;
	struct bolt_media media = { &s->gallery, s->vocab, BOLT_MAX_INPUT / sizeof "<image>" };

	if (bolt_trim(line).size == 0)
		return 0;
	json_t *request = bolt_json_parse(line, e);
	chat.think = !s->no_think;
	chat.place = bolt_media_place;
	chat.media = &media;
	int status = request ? bolt_chat_from_request(&chat, request, e) : -1;
	if (status == 0)
		status = bolt_template_encode(&s->template, s->encoder, &chat, &s->ids, e);
	bolt_media_clear(&media);
	json_decref(request);
	return status;
}

static int encode(struct stage *s, struct bolt_str input, struct bolt_error *e)
{
	if ((s->chat ? encode_request(s, input, e) : bolt_encode(s->encoder, &s->ids, input, NULL, e)) < 0)
		return -1;
	bolt_tokens_write(stdout, s->ids.data, s->ids.count, false);
	putchar('\n');
	return 0;
}

static int decode_reply(struct stage *s, struct bolt_error *e)
{
	struct bolt_text line = { 0 };
	bool thinking = s->think;

	if (s->ids.count == 0) {
		putchar('\n');
		return 0;
	}
	for (size_t i = 0; i < s->ids.count && !s->no_think; i++)
		thinking |= s->ids.data[i] == s->vocab->think_end;
	json_t *message = bolt_reply_message(s->vocab, &s->ids, thinking, s->tools, e);
	if (!message)
		return -1;
	bolt_python_json(&line, message); /* it gives a number the fewest digits that keep it exact */
	int status = line.failed ? bolt_fail_memory(e) : 0;
	if (status == 0)
		puts(line.data);
	bolt_text_free(&line);
	json_decref(message);
	return status;
}

static int decode(struct stage *s, struct bolt_str words, bool line_ended, struct bolt_error *e)
{
	if (bolt_tokens_parse(&s->ids, words, s->vocab->size, e) < 0)
		return -1;
	if (s->chat)
		return decode_reply(s, e);
	for (size_t i = 0; i < s->ids.count; i++) {
		struct bolt_str bytes = bolt_vocab_bytes(s->vocab, s->ids.data[i]);
		fwrite_unlocked(bytes.data, 1, bytes.size, stdout);
	}
	if (s->nul && line_ended)
		putchar('\0');
	return 0;
}

static int filter(struct stage *s, struct bolt_reader *in, struct bolt_error *e)
{
	enum bolt_portion portion = s->chat ? BOLT_READ_LINE : s->decode ? BOLT_READ_WORDS : BOLT_READ_FILE;
	struct bolt_str input;
	int got;

	while ((got = bolt_reader_next(in, portion, false, &input, e)) > 0) {
		s->ids.count = 0;
		if ((s->decode ? decode(s, input, in->line_ended, e) : encode(s, input, e)) < 0)
			return portion == BOLT_READ_FILE ? bolt_fail_in(e, "%s", in->name) : bolt_reader_blame(in, e);
		if (bolt_flush(stdout, "standard output", e) < 0)
			return -1;
	}
	return got;
}

/* Without a vision file, images are counted as Bolt's counts them. */
static int open_gallery(struct stage *s, const char *path, struct bolt_error *e)
{
	struct bolt_gallery_options o = { bolt_usual_vision.sight, .prune = s->prune, .counts_only = true };
	struct bolt_store *store = bolt_store_open(path, e);
	struct bolt_shape shape;
	struct bolt_viewing v;
	int status = 0;

	if (store && bolt_shape_read(&shape, store, e) == 0) {
		status = bolt_viewing_open(&v, store, shape.hidden, s->vision, o, e);
		o.sight = v.vision ? v.vision->shape.sight : o.sight;
		bolt_viewing_close(&v);
	}
	bolt_store_close(store);
	bolt_gallery_open(&s->gallery, &o);
	return status;
}

static int prepare(struct stage *s, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	if (bolt_locate_model(path, s->model, e) < 0 || !(s->vocab = bolt_vocab_open(path, e)))
		return -1;
	if (s->tools_path && !(s->tools = bolt_json_load(s->tools_path, e)))
		return -1;
	if (s->tools && !json_is_array(s->tools))
		return bolt_fail(e, "%s: expected a JSON list of tools", s->tools_path);
	if (!s->decode && !(s->encoder = bolt_encoder_new(s->vocab, e)))
		return -1;
	if (!s->chat || s->decode)
		return 0;
	return open_gallery(s, path, e) < 0 ? -1 : bolt_template_choose(&s->template, s->vocab, s->template_kind, e);
}

int main(int argc, char **argv)
{
	struct stage s = { 0 };
	const struct bolt_option options[] = {
		{ 'm', "model", "MODEL", "a model, or a tokenizer.json", BOLT_STRING, &s.model },
		{ 'd', "decode", NULL, "ids to text; with --chat, replies to messages", BOLT_FLAG, &s.decode },
		{ 'z', "null", NULL, "with -d, end each sequence with NUL", BOLT_FLAG, &s.nul },
		{ 0, "chat", NULL, "each line is a JSON request, or a reply's ids", BOLT_FLAG, &s.chat },
		{ 0, "no-think", NULL, "thinking is off unless a request says otherwise", BOLT_FLAG, &s.no_think },
		{ 0, "think", NULL, "a reply without </think> is all reasoning", BOLT_FLAG, &s.think },
		{ 0, "tools", "FILE", "the tools' schemas, to give arguments their types", BOLT_STRING, &s.tools_path },
		{ 0, "template", BOLT_TEMPLATE_NAMES, "the chat template to use", BOLT_CHOICE, &s.template_kind },
		{ 0, "vision", "FILE", "the vision file (the one beside the model)", BOLT_STRING, &s.vision },
		BOLT_PRUNE_OPTION(s.prune),
		{ 0 },
	};
	struct bolt_reader in;
	struct bolt_error e;

	signal(SIGPIPE, SIG_DFL); /* a closed pipe ends a stage quietly, whatever its parent has set */
	int first = bolt_options_parse(argc, argv, "bolt-tokenize [-m MODEL] [-d] [--chat] [option ...] [file ...]",
	                               options, &e);
	if (first < 0)
		errx(2, "%s", e.text);
	if (first == 0)
		return 0;
	if (s.nul && (!s.decode || s.chat))
		errx(2, "-z goes with -d, and not with --chat");
	if ((s.tools_path || s.think) && !(s.decode && s.chat))
		errx(2, "--tools and --think go with --chat -d");
	if (s.think && s.no_think)
		errx(2, "--think and --no-think exclude each other");
	bolt_reader_open(&in, argv + first, argc - first);
	if (prepare(&s, &e) < 0 || filter(&s, &in, &e) < 0)
		errx(1, "%s", e.text);
	bolt_reader_close(&in);
	bolt_ids_free(&s.ids);
	json_decref(s.tools);
	bolt_gallery_close(&s.gallery);
	bolt_encoder_free(s.encoder);
	bolt_vocab_free(s.vocab);
	return 0;
}
