#include "format/http.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "format/hub.h"

struct transfer {
	struct bolt_http_request *request;
	struct bolt_error *e;
	bool refused; /* by the receiver */
};

/* $HF_TOKEN, or else the one that Hugging Face's own login stored. */
static int find_token(struct bolt_text *token, struct bolt_error *e)
{
	const char *set = getenv("HF_TOKEN");
	struct bolt_text path = { 0 };
	int status = 0;

	bolt_hub_home(&path);
	bolt_text_put(&path, "/token");
	bolt_text_put(token, set ? set : "");
	if (!set && !path.failed && bolt_file_exists(path.data))
		status = bolt_file_read(token, path.data, e);
	bolt_text_cut(token, strcspn(bolt_text_str(token).data, " \t\r\n"));
	bolt_text_free(&path);
	return status;
}

int bolt_http_open(struct bolt_http *h, struct bolt_error *e)
{
	const char *endpoint = getenv("HF_ENDPOINT");

	*h = (struct bolt_http){ curl_easy_init() };
	bolt_text_put(&h->endpoint, endpoint && *endpoint ? endpoint : "https://huggingface.co");
	if (find_token(&h->token, e) < 0)
		return -1;
	return !h->curl || h->endpoint.failed || h->token.failed ? bolt_fail_memory(e) : 0;
}

void bolt_http_close(struct bolt_http *h)
{
	curl_easy_cleanup(h->curl);
	bolt_text_free(&h->endpoint);
	bolt_text_free(&h->token);
}

static size_t on_header(char *bytes, size_t one, size_t size, void *context)
{
	struct bolt_http_request *r = context;
	char line[256], name[32], value[sizeof r->etag];

	snprintf(line, sizeof line, "%.*s", (int)size, bytes);
	if (sscanf(line, "%31[^:]:%*[ W/\"]%79[0-9a-f]", name, value) != 2)
		return one * size;
	if (strcasecmp(name, "etag") == 0)
		memcpy(r->etag, value, sizeof value);
	else if (strcasecmp(name, "x-linked-etag") == 0)
		memcpy(r->linked_etag, value, sizeof value);
	else if (strcasecmp(name, "content-length") == 0)
		r->size = strtoull(value, NULL, 10);
	else if (strcasecmp(name, "x-linked-size") == 0)
		r->linked_size = strtoull(value, NULL, 10);
	return one * size;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
	struct transfer *t = context;

	t->refused = t->request->receive && t->request->receive(t->request->context, bytes, size, t->e) < 0;
	return t->refused ? 0 : one * size;
}

static void configure(struct bolt_http *h, struct transfer *t)
{
	const struct bolt_http_request *r = t->request;
	CURL *c = h->curl;

	curl_easy_reset(c);
	curl_easy_setopt(c, CURLOPT_URL, BOLT_PATH(h->endpoint.data, r->path));
	curl_easy_setopt(c, CURLOPT_USERAGENT, "bolt/" BOLT_VERSION);
	curl_easy_setopt(c, CURLOPT_NOBODY, (long)r->head);
	curl_easy_setopt(c, CURLOPT_FOLLOWLOCATION, (long)r->follow);
	curl_easy_setopt(c, CURLOPT_MAXREDIRS, 10L);
	curl_easy_setopt(c, CURLOPT_FAILONERROR, 1L);
	curl_easy_setopt(c, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)r->from);
	curl_easy_setopt(c, CURLOPT_BUFFERSIZE, 512L << 10);
	curl_easy_setopt(c, CURLOPT_CONNECTTIMEOUT, 30L);
	curl_easy_setopt(c, CURLOPT_LOW_SPEED_LIMIT, 1L);
	curl_easy_setopt(c, CURLOPT_LOW_SPEED_TIME, 300L);
	curl_easy_setopt(c, CURLOPT_HEADERFUNCTION, on_header);
	curl_easy_setopt(c, CURLOPT_HEADERDATA, r);
	curl_easy_setopt(c, CURLOPT_WRITEFUNCTION, on_body);
	curl_easy_setopt(c, CURLOPT_WRITEDATA, t);
	if (h->token.size) {
		curl_easy_setopt(c, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
		curl_easy_setopt(c, CURLOPT_XOAUTH2_BEARER, h->token.data);
	}
}

int bolt_http_send(struct bolt_http *h, struct bolt_http_request *r, struct bolt_error *e)
{
	struct transfer t = { r, e };

	configure(h, &t);
	CURLcode code = curl_easy_perform(h->curl);
	curl_easy_getinfo(h->curl, CURLINFO_RESPONSE_CODE, &r->status);
	r->range_refused = code == CURLE_RANGE_ERROR;
	r->worth_retrying = !t.refused && r->status && (r->status < 400 || r->status >= 500);
	if (code == CURLE_OK)
		return 0;
	if (t.refused)
		return -1;
	if (r->status == 401 || r->status == 403)
		return bolt_fail(e,
		                 "the hub refused (HTTP %ld); check the name, and set HF_TOKEN if the model is gated",
		                 r->status);
	if (r->status >= 400)
		return bolt_fail(e, "%s (HTTP %ld)", r->status == 404 ? "not found on the hub" : "the hub failed",
		                 r->status);
	return bolt_fail(e, "download failed: %s", curl_easy_strerror(code));
}
