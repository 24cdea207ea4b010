/* The HTTP server: a thread for each connection, which sees at once when its client hangs up. */
#pragma once

#include <microhttpd.h>

#include "api/job.h"

struct bolt_http_options {
	const char *host, *key;
	uint32_t port, idle_seconds;
	size_t body_bytes;
	struct bolt_strings origins, hosts;
};

struct bolt_server {
	struct bolt_http_options options;
	struct bolt_service *service;
	struct MHD_Daemon *daemon;
	char address[80];                 /* as in a URL */
	atomic_size_t exchanges, refused; /* under way; answered with an error */
};

int bolt_server_start(struct bolt_server *s, const struct bolt_http_options *options, struct bolt_service *service,
                      struct bolt_error *e);
/* It first gives replies that are finished a little time to be sent. */
void bolt_server_stop(struct bolt_server *s);

/* One request and its response. */
struct bolt_exchange {
	struct bolt_server *server;
	struct MHD_Connection *connection;
	const struct bolt_route_entry *route; /* or NULL */
	struct bolt_text body;
	struct bolt_job *job;
	int status;
	bool ended; /* its stream has had its last event */
	size_t received, sent;
	double started;
};

struct bolt_route_entry {
	const char *method, *path;
	/* `body` is NULL for a GET; the handler takes its reference. */
	enum MHD_Result (*handle)(struct bolt_exchange *x, json_t *body);
	const struct bolt_protocol *protocol; /* whose errors it gives */
};

/* In routes.c. */
const struct bolt_route_entry *bolt_route_find(const char *path);

/* In guard.c.  0 if the request may go on, or else a status. */
int bolt_guard(const struct bolt_exchange *x, const char *method, struct bolt_error *e);
const char *bolt_header(const struct bolt_exchange *x, const char *name);
bool bolt_origin_is_allowed(const struct bolt_exchange *x);

/* In respond.c.  The first two take the reference of what they send. */
enum MHD_Result bolt_respond(struct bolt_exchange *x, int status, const char *type, struct MHD_Response *response);
enum MHD_Result bolt_respond_json(struct bolt_exchange *x, int status, json_t *body);
enum MHD_Result bolt_respond_error(struct bolt_exchange *x, int status, const char *message);
/* Runs a job, and streams it or waits for it. */
enum MHD_Result bolt_respond_with_job(struct bolt_exchange *x, json_t *body);
