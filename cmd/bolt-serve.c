/* Serves a model over HTTP. */
#include <err.h>
#include <signal.h>
#include <stdlib.h>

#include "api/http.h"
#include "text/utf8.h"

static sigset_t endings;

static void *await_signals(void *service)
{
	for (int number; sigwait(&endings, &number) == 0;)
		bolt_service_drain(service);
	return NULL;
}

static const char *read_key(struct bolt_text *text, const char *path)
{
	const char *set = getenv("BOLT_API_KEY");
	struct bolt_error e;

	if (!path)
		return set && *set ? set : NULL;
	if (bolt_file_read(text, path, &e) < 0)
		errx(1, "%s", e.text);
	const struct bolt_str key = bolt_trim(bolt_skip_bom(bolt_text_str(text)));
	if (key.size && memchr(key.data, '\0', key.size))
		errx(1, "%s: it holds a zero byte, as UTF-16 does; save the key as UTF-8", path);
	if (key.size == 0 || memchr(key.data, '\n', key.size))
		errx(1, "%s: it must hold a key, on one line", path);
	bolt_text_cut(text, (size_t)(key.data - text->data) + key.size);
	return key.data;
}

static int serve(const struct bolt_service_options *setup, const struct bolt_http_options *http, struct bolt_error *e)
{
	static struct bolt_service service;
	struct bolt_server server = { 0 };
	pthread_t signals;

	sigaddset(&endings, SIGTERM);
	sigaddset(&endings, SIGINT);
	pthread_sigmask(SIG_BLOCK, &endings, NULL);
	int status = bolt_service_open(&service, setup, e) < 0 ? -1 : bolt_server_start(&server, http, &service, e);
	if (status == 0 && bolt_thread_spawn(&signals, await_signals, &service) != 0)
		errx(1, "cannot start a thread");
	if (status == 0) {
		warnx("listening on http://%s, with %u slots and a context of %u", server.address,
		      service.engine->plan.limits.spans, service.engine->plan.context);
		status = bolt_service_run(&service, e);
	}
	bolt_server_stop(&server);
	bolt_service_close(&service);
	return status;
}

int main(int argc, char **argv)
{
	static const char usage[] = "bolt-serve [-m MODEL] [--port N] [option ...]";
	struct bolt_service_options setup = {
		{ .draft = "auto", .plan.sequences = 16 }, .settings = BOLT_REPLY_DEFAULTS, .queue = 64, .name = "bolt"
	};
	struct bolt_http_options http = { "127.0.0.1", .port = 8080, .idle_seconds = 60, .body_bytes = 32 << 20 };
	struct bolt_text key = { 0 };
	const char *key_path = NULL;
	const struct bolt_option options[] = {
		{ 0, "port", "N", "the port; 0 for any that is free (8080)", BOLT_COUNT, &http.port, 0, 65535 },
		{ 0, "host", "ADDRESS", "where to listen (127.0.0.1)", BOLT_STRING, &http.host },
		{ 0, "api-key-file", "FILE", "holds the key that clients must send ($BOLT_API_KEY)", BOLT_STRING,
		  &key_path },
		{ 0, "allow-host", "NAME", "another name that clients may call it by; may be repeated", BOLT_STRINGS,
		  &http.hosts },
		{ 0, "allow-origin", "URL", "a site whose pages may use it; may be repeated", BOLT_STRINGS,
		  &http.origins },
		{ 0, "name", "NAME", "what it calls the model (bolt)", BOLT_STRING, &setup.name },
		{ 'j', "sequences", "N", "requests to run at once (16)", BOLT_COUNT, &setup.engine.plan.sequences, 1,
		  256 },
		{ 0, "queue", "N", "requests that may wait beyond those (64)", BOLT_COUNT, &setup.queue, 0, 512 },
		{ 0, "max-body", "SIZE", "the largest request (32M)", BOLT_BYTES, &http.body_bytes },
		{ 0, "idle", "SECONDS", "after which a silent connection is closed (60)", BOLT_COUNT,
		  &http.idle_seconds, 1, 86400 },
		{ 0, "template", BOLT_TEMPLATE_NAMES, "the chat template to use", BOLT_CHOICE, &setup.template_kind },
		{ 0, "draft", "FILE|copy|off", "the drafter (the one beside the model); copies alone; none",
		  BOLT_STRING, &setup.engine.draft },
		BOLT_CACHE_OPTIONS(setup.cache),
		BOLT_PRUNE_OPTION(setup.engine.prune),
		BOLT_ENGINE_OPTIONS(setup.engine),
		{ 0 },
	};
	struct bolt_error e;

	signal(SIGPIPE, SIG_IGN);
	setlinebuf(stderr);
	int first = bolt_options_parse(argc, argv, usage, options, &e);
	if (first == 0)
		return 0;
	if (first != argc)
		errx(2, "%s%s", first < 0 ? "" : "usage: ", first < 0 ? e.text : usage);
	if (bolt_utf8_valid(bolt_str(setup.name)) < strlen(setup.name))
		errx(2, "--name must be UTF-8");
	http.key = read_key(&key, key_path);
	const int status = serve(&setup, &http, &e);
	if (status < 0)
		warnx("%s", e.text);
	bolt_text_free(&key);
	return status < 0;
}
