/* Requests to the model hub, through libcurl.  $HF_ENDPOINT says where, and the token goes to that host alone. */
#pragma once

#include <curl/curl.h>

#include "base/list.h"

struct bolt_http {
	CURL *curl;
	struct bolt_text endpoint, token;
};

struct bolt_http_request {
	const char *path; /* below the endpoint */
	bool head, follow;
	uint64_t from; /* the first byte wanted */
	/* Returns -1, after filling in the error, to give up. */
	int (*receive)(void *context, const char *bytes, size_t size, struct bolt_error *e);
	void *context;

	/* The answer.  A "linked" value describes the large file behind a redirect. */
	long status;
	char etag[80], linked_etag[80];
	uint64_t size, linked_size;
	bool range_refused;
	bool worth_retrying;
};

int bolt_http_open(struct bolt_http *h, struct bolt_error *e);
void bolt_http_close(struct bolt_http *h);
int bolt_http_send(struct bolt_http *h, struct bolt_http_request *r, struct bolt_error *e);
