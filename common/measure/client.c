#include "measure/client.h"

#include <err.h>
#include <inttypes.h>
#include <stdlib.h>

#include "engine/sampler.h"
#include "format/file.h"
#include "text/utf8.h"

static CURL *prepare(const struct bolt_client *c, const char *path, const json_t *body, curl_write_callback receive,
                     void *context)
{
	CURL *curl = curl_easy_init();
	char *text = body ? json_dumps(body, JSON_COMPACT | JSON_REAL_PRECISION(6)) : NULL;

	curl_easy_setopt(curl, CURLOPT_URL, BOLT_PATH(c->root.data, path));
	curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
	curl_easy_setopt(curl, CURLOPT_HTTPHEADER, c->headers);
	curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 30L);
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, context);
	if (c->server.pid)
		curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
	if (text)
		curl_easy_setopt(curl, CURLOPT_COPYPOSTFIELDS, text);
	free(text);
	return curl;
}

static size_t collect(char *bytes, size_t one, size_t size, void *text)
{
	bolt_text_add(text, bytes, size);
	return ((struct bolt_text *)text)->size > BOLT_MAX_INPUT ? 0 : one * size;
}

static int explain(const json_t *answer, const char *otherwise, struct bolt_error *e)
{
	const json_t *error = json_object_get(answer, "error"),
	             *message = json_is_string(error) ? error : json_object_get(error ? error : answer, "message");

	return bolt_fail(e, "%.300s", json_is_string(message) ? json_string_value(message) : otherwise);
}

static int check(CURL *curl, CURLcode code, const struct bolt_text *body, struct bolt_error *e)
{
	long status = 0;

	curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
	if (code != CURLE_OK)
		return bolt_fail(e, "%s", curl_easy_strerror(code));
	if (status == 200)
		return 0;
	json_t *answer = bolt_json_parse(bolt_text_str(body), e);
	explain(answer, "refused", e);
	json_decref(answer);
	return bolt_fail_in(e, "HTTP %ld", status);
}

/* Takes the body's reference. */
static json_t *call(const struct bolt_client *c, const char *path, json_t *body, struct bolt_error *e)
{
	struct bolt_text text = { 0 };
	CURL *curl = prepare(c, path, body, collect, &text);
	json_t *answer =
	        check(curl, curl_easy_perform(curl), &text, e) == 0 ? bolt_json_parse(bolt_text_str(&text), e) : NULL;

	curl_easy_cleanup(curl);
	bolt_text_free(&text);
	json_decref(body);
	return answer;
}

static int start_server(struct bolt_client *c, const struct bolt_option *options, uint32_t slots, struct bolt_error *e)
{
	char key[17], count[12];
	const char *url = NULL;

	snprintf(key, sizeof key, "%016" PRIx64, bolt_random_seed());
	snprintf(count, sizeof count, "%u", slots);
	setenv("BOLT_API_KEY", key, true);
	if (bolt_child_start(&c->server, "bolt-serve", options, (const char *const[]){ "--port=0", "-j", count, NULL },
	                     bolt_str(""), e) < 0)
		return -1;
	while (!url && bolt_child_runs(&c->server))
		url = strstr(bolt_child_output(&c->server, 2).data, "http://");
	if (!url)
		return bolt_child_blame(&c->server, e);
	bolt_text_add(&c->root, url, strcspn(url, ","));
	return 0;
}

/* What it has said of a slow path is passed on. */
static int await_server(struct bolt_client *c, struct bolt_error *e)
{
	json_t *health;

	while (!(health = call(c, "health", NULL, e)))
		if (!bolt_child_runs(&c->server))
			return bolt_child_blame(&c->server, e);
	json_decref(health);
	bolt_child_output(&c->server, 2);
	for (char *rest = c->server.said.data, *line; (line = strsep(&rest, "\n"));)
		if (*line && *line != '{' && !strstr(line, "http://"))
			fprintf(stderr, "%s\n", line);
	return 0;
}

int bolt_client_open(struct bolt_client *c, const char *url, const char *name, const struct bolt_option *options,
                     uint32_t slots, struct bolt_error *e)
{
	struct bolt_text header = { 0 };

	*c = (struct bolt_client){ 0 };
	if (url && strchr(url, '@'))
		return bolt_fail(e, "the URL goes into the results, so put its key in $BOLT_API_KEY");
	if (!url && start_server(c, options, slots, e) < 0)
		return -1;
	bolt_text_put(&c->root, url ? url : "");
	if (c->root.failed)
		return bolt_fail_memory(e);
	bolt_text_cut(&c->root, c->root.size - bolt_ends_with(c->root.data, "/"));
	bolt_text_cut(&c->root, c->root.size - (bolt_ends_with(c->root.data, "/v1") ? 3 : 0));
	bolt_text_printf(&header, "Authorization: Bearer %s", getenv("BOLT_API_KEY") ? getenv("BOLT_API_KEY") : "none");
	c->headers = curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
	c->headers = curl_slist_append(c->headers, bolt_text_str(&header).data);
	bolt_text_free(&header);
	if (!url && await_server(c, e) < 0)
		return -1;

	json_t *models = call(c, "v1/models", NULL, e), *each;
	size_t i;
	json_array_foreach(json_object_get(models, "data"), i, each)
		if (!c->model && (!name || bolt_json_is(json_object_get(each, "id"), name)))
			c->model = json_incref(each);
	if (models && !c->model)
		bolt_error_set(e, "it lists no model%s%s", name ? " named " : "", name ? name : "");
	json_decref(models);
	return c->model ? 0 : bolt_fail_in(e, "%s/v1/models", c->root.data);
}

void bolt_client_close(struct bolt_client *c)
{
	bolt_child_close(&c->server);
	curl_slist_free_all(c->headers);
	json_decref(c->model);
	bolt_text_free(&c->root);
}

json_t *bolt_client_body(const struct bolt_client *c, struct bolt_str message, uint32_t most, const json_t *fields)
{
	json_t *body = json_pack("{sO? s[{ss ss%}] si sb s{sb}}", "model", json_object_get(c->model, "id"), "messages",
	                         "role", "user", "content", message.data, message.size, "max_tokens", (int)most,
	                         "stream", true, "stream_options", "include_usage", true);

	json_object_update(body, (json_t *)fields);
	return body;
}

static void take_number(double *target, const json_t *object, const char *key)
{
	if (json_is_number(json_object_get(object, key)))
		*target = json_number_value(json_object_get(object, key));
}

static void take_event(struct bolt_ask *a, json_t *event, double now)
{
	const json_t *delta = json_object_get(json_array_get(json_object_get(event, "choices"), 0), "delta"),
	             *usage = json_object_get(event, "usage");
	const struct bolt_str content = bolt_json_str(json_object_get(delta, "content"));
	json_t *timings = json_object_get(event, "timings");

	if (content.size || json_string_length(json_object_get(delta, "reasoning_content")) ||
	    json_string_length(json_object_get(delta, "reasoning"))) {
		if (a->first > 0)
			bolt_series_add(&a->gaps, now - a->last);
		a->first = a->first > 0 ? a->first : now;
		a->last = now;
	}
	bolt_text_add(&a->content, content.data, content.size);
	take_number(&a->prompt_tokens, usage, "prompt_tokens");
	take_number(&a->new_tokens, usage, "completion_tokens");
	take_number(&a->cached_tokens, json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
	take_number(&a->drafted, timings, json_object_get(timings, "draft_n") ? "draft_n" : "drafted");
	take_number(&a->accepted, timings, json_object_get(timings, "draft_n") ? "draft_n_accepted" : "accepted");
	a->timings = a->timings ? a->timings : json_incref(timings);
	if (bolt_json_get(event, "error"))
		explain(event, "the stream ended in an error", &a->error);
	/* A reply of one token may have no text, and then ends when it would have come. */
	if (a->first == 0 && a->new_tokens > 0)
		a->first = a->last = now;
}

/* The body of a refusal has no events, and stays unread. */
static size_t receive_events(char *bytes, size_t one, size_t size, void *ask)
{
	struct bolt_ask *a = ask;
	const double now = bolt_now();
	long status = 0;

	curl_easy_getinfo(a->curl, CURLINFO_RESPONSE_CODE, &status);
	size = collect(bytes, one, size, &a->unread);
	struct bolt_str rest = bolt_text_str(&a->unread);
	for (const char *end; status == 200 && (end = bolt_str_find(rest, "\n")); rest = bolt_str_from(rest, end + 1)) {
		struct bolt_str line = bolt_str_to(rest, end);
		json_t *event =
		        bolt_str_skip(&line, "data:") ? bolt_json_parse(line, &(struct bolt_error){ "" }) : NULL;
		take_event(a, event, now);
		json_decref(event);
	}
	if (rest.size)
		memmove(a->unread.data, rest.data, rest.size);
	bolt_text_cut(&a->unread, rest.size);
	return size;
}

static void show_progress(struct bolt_client *c, const struct bolt_ask *asks, size_t count)
{
	double done = 0, total = 0;

	for (size_t i = 0; i < count; i++) {
		done += (double)bolt_series_count(&asks[i].gaps);
		total += json_number_value(json_object_get(asks[i].body, "max_tokens"));
	}
	bolt_progress_update(&c->progress, done, total);
}

int bolt_client_ask(struct bolt_client *c, struct bolt_ask *asks, size_t count, const char *label, struct bolt_error *e)
{
	CURLM *all = curl_multi_init();
	int status = 0, left;

	c->progress.label = label;
	for (struct bolt_ask *a = asks; a < asks + count; a++)
		curl_multi_add_handle(all, a->curl = prepare(c, "v1/chat/completions", a->body, receive_events, a));
	for (size_t i = 0; i < count; i++)
		asks[i].started = bolt_now();
	while (curl_multi_perform(all, &left) == CURLM_OK && left) {
		show_progress(c, asks, count);
		curl_multi_poll(all, NULL, 0, 500, NULL);
	}
	bolt_progress_end(&c->progress);
	for (const CURLMsg *done; (done = curl_multi_info_read(all, &left));)
		for (struct bolt_ask *a = asks; a < asks + count && status == 0; a++)
			status = a->curl == done->easy_handle ? check(a->curl, done->data.result, &a->unread, e) : 0;
	for (struct bolt_ask *a = asks; a < asks + count; a++) {
		if (status == 0 && (*a->error.text || a->prompt_tokens == 0))
			status = bolt_fail(e, "%s",
			                   *a->error.text ? a->error.text : "the stream ended without its usage");
		curl_multi_remove_handle(all, a->curl);
		curl_easy_cleanup(a->curl);
	}
	curl_multi_cleanup(all);
	return status;
}

void bolt_ask_free(struct bolt_ask *a)
{
	json_decref(a->body);
	json_decref(a->timings);
	bolt_series_free(&a->gaps);
	bolt_text_free(&a->content);
	bolt_text_free(&a->unread);
}

/* llama.cpp calls the text "content", and vLLM "prompt". */
ssize_t bolt_client_count(void *client, struct bolt_str message, struct bolt_error *e)
{
	struct bolt_client *c = client;

	if (c->no_tokenizer)
		return (ssize_t)(c->tokens_per_byte * (double)message.size);
	json_t *answer = call(c, "tokenize",
	                      json_pack("{sO? ss% ss%}", "model", json_object_get(c->model, "id"), "content",
	                                message.data, message.size, "prompt", message.data, message.size),
	                      e);
	const size_t count = json_array_size(json_object_get(answer, "tokens"));
	if (answer && !count)
		bolt_error_set(e, "/tokenize gave no tokens");
	json_decref(answer);
	return count ? (ssize_t)(count + c->template_tokens) : -1;
}

int bolt_client_warm_up(struct bolt_client *c, struct bolt_str message, const json_t *fields, struct bolt_error *e)
{
	struct bolt_ask a = { bolt_client_body(c, message, 8, fields) };
	const int status = bolt_client_ask(c, &a, 1, "warming up", e);
	const ssize_t own = status == 0 ? bolt_client_count(c, message, e) : 0;

	if ((c->no_tokenizer = own < 0))
		warnx("the server has no /tokenize, so the sizes of prompts are estimates; the records have the real ones");
	c->tokens_per_byte = a.prompt_tokens / (double)message.size;
	c->template_tokens = (size_t)fmax(a.prompt_tokens - (double)own, 0);
	if (json_object_get(a.timings, "stage")) /* it is ours, and says where it runs */
		json_object_set(c->model, "timings", a.timings);
	bolt_ask_free(&a);
	return status;
}
