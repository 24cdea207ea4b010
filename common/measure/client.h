/* A client of any server that speaks OpenAI's chat completions.  All times are taken here, by one clock. */
#pragma once

#include <curl/curl.h>

#include "base/progress.h"
#include "measure/child.h"
#include "measure/results.h"

struct bolt_client {
	struct bolt_text root; /* the URL, without /v1 */
	struct curl_slist *headers;
	json_t *model; /* its entry in /v1/models */
	struct bolt_child server;
	struct bolt_progress progress;
	bool no_tokenizer;
	double tokens_per_byte; /* then, as last seen */
	size_t template_tokens;
};

/* With no `url` it starts a bolt-serve, with `options`, and waits for that.  `name` may be NULL for the first model. */
int bolt_client_open(struct bolt_client *c, const char *url, const char *name, const struct bolt_option *options,
                     uint32_t slots, struct bolt_error *e);
void bolt_client_close(struct bolt_client *c);

/* One streamed request.  The caller gives the body, which bolt_ask_free() drops. */
struct bolt_ask {
	json_t *body;

	double started, first, last; /* of the text */
	struct bolt_series gaps;     /* between its pieces */
	struct bolt_text content;
	double prompt_tokens, cached_tokens, new_tokens, drafted, accepted;
	json_t *timings;

	CURL *curl;
	struct bolt_text unread;
	struct bolt_error error;
};

/* One user's message.  `fields` are copied in. */
json_t *bolt_client_body(const struct bolt_client *c, struct bolt_str message, uint32_t most, const json_t *fields);
/* All at once.  `label` is for the progress bar. */
int bolt_client_ask(struct bolt_client *c, struct bolt_ask *asks, size_t count, const char *label,
                    struct bolt_error *e);
void bolt_ask_free(struct bolt_ask *a);

/* Sends a first request, and from it learns what the template adds. */
int bolt_client_warm_up(struct bolt_client *c, struct bolt_str message, const json_t *fields, struct bolt_error *e);
/* The tokens in the prompt of this message: by /tokenize, or if the server has none by estimate.  A bolt_counter. */
ssize_t bolt_client_count(void *client, struct bolt_str message, struct bolt_error *e);
