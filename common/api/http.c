#include "api/http.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEEPEST = 100, MOST_CONNECTIONS = 900 };

static bool is_too_deep(struct bolt_str json)
{
	size_t depth = 0;
	bool quoted = false;

	for (size_t i = 0; i < json.size && depth <= DEEPEST; i++) {
		const char c = json.data[i];
		i += c == '\\';
		quoted ^= c == '"';
		depth += quoted ? 0 : (size_t)((c == '[' || c == '{') - (depth && (c == ']' || c == '}')));
	}
	return depth > DEEPEST;
}

static enum MHD_Result dispatch(struct bolt_exchange *x, const char *method)
{
	const struct bolt_str text = bolt_skip_bom(bolt_text_str(&x->body));
	struct bolt_error e;

	if (strcmp(method, "OPTIONS") == 0)
		return bolt_respond(x, 204, "text/plain",
		                    MHD_create_response_from_buffer(0, "", MHD_RESPMEM_PERSISTENT));
	if (strcmp(method, "POST") != 0)
		return x->route->handle(x, NULL);
	if (x->body.failed)
		return bolt_respond_error(x, 413, "the body is larger than the limit");
	if (is_too_deep(text))
		return bolt_respond_error(x, 400, "the body is nested more than 100 deep");
	json_t *body = bolt_json_parse(text, &e);
	bolt_text_free(&x->body);
	if (json_is_object(body))
		return x->route->handle(x, body);
	const enum MHD_Result result = bolt_respond_error(x, 400, body ? "the body must be a JSON object" : e.text);
	json_decref(body);
	return result;
}

/* It is called with the headers, with each piece of the body, and once more at the end. */
static enum MHD_Result on_request(void *server, struct MHD_Connection *connection, const char *url, const char *method,
                                  const char *version, const char *piece, size_t *size, void **exchange)
{
	struct bolt_exchange *x = *exchange;
	struct bolt_error e;

	(void)version;
	if (!x) {
		if (!(x = *exchange = bolt_alloc(1, sizeof *x, &e)))
			return MHD_NO;
		*x = (struct bolt_exchange){ server, connection, bolt_route_find(url), .started = bolt_now() };
		x->server->exchanges++;
		const int status = bolt_guard(x, method, &e);
		return status ? bolt_respond_error(x, status, e.text) : MHD_YES;
	}
	if (*size == 0)
		return dispatch(x, method);

	/* A body of no stated length cannot be answered until it ends, so one that goes far past the limit is cut off.
	 */
	x->received += *size;
	x->body.failed |= x->received > x->server->options.body_bytes;
	bolt_text_add(&x->body, piece, *size);
	*size = 0;
	return x->received / 2 > x->server->options.body_bytes ? MHD_NO : MHD_YES;
}

/* Nothing that the client wrote goes in, not even its path. */
static void log_line(const struct bolt_exchange *x, bool delivered)
{
	const struct bolt_timing *t = x->job && x->job->request.timing.finish ? &x->job->request.timing : NULL;
	json_t *record = t ? bolt_timing_json(t) : json_object();

	json_object_update_new(record, json_pack("{ss? si sI}", "route", x->route ? x->route->path : NULL, "status",
	                                         delivered ? x->status : 499, "total_ms",
	                                         (json_int_t)(1000 * (bolt_now() - x->started))));
	flockfile(stderr);
	bolt_record_write(stderr, "the log", record, &(struct bolt_error){ "" });
	funlockfile(stderr);
}

static void on_completed(void *server, struct MHD_Connection *connection, void **exchange,
                         enum MHD_RequestTerminationCode why)
{
	struct bolt_exchange *x = *exchange;

	(void)connection;
	if (!x)
		return;
	if (x->job)
		bolt_job_cancel(x->job);
	log_line(x, why == MHD_REQUEST_TERMINATED_COMPLETED_OK || x->status >= 400);
	bolt_job_free(x->job);
	bolt_text_free(&x->body);
	free(x);
	((struct bolt_server *)server)->exchanges--;
}

static bool is_loopback(const struct sockaddr *address)
{
	if (address->sa_family == AF_INET6)
		return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
	return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static int listen_at(struct bolt_server *s, const struct addrinfo *a, struct bolt_error *e)
{
	struct sockaddr_storage bound;
	socklen_t size = sizeof bound;
	char host[64], port[8];

	if (!is_loopback(a->ai_addr) && !s->options.key)
		return bolt_fail(e, "other machines could reach it there, so it needs an API key; see --api-key-file");
	const int fd = socket(a->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) < 0 ||
	    bind(fd, a->ai_addr, a->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0 ||
	    getsockname(fd, (struct sockaddr *)&bound, &size) < 0) {
		bolt_error_set(e, "%s", strerror(errno));
		if (fd >= 0)
			close(fd);
		return -1;
	}
	getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
	            NI_NUMERICHOST | NI_NUMERICSERV);
	snprintf(s->address, sizeof s->address, a->ai_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
	return fd;
}

int bolt_server_start(struct bolt_server *s, const struct bolt_http_options *options, struct bolt_service *service,
                      struct bolt_error *e)
{
	struct addrinfo *found = NULL;
	char port[12];

	*s = (struct bolt_server){ *options, service };
	snprintf(port, sizeof port, "%u", options->port);
	const int problem = getaddrinfo(options->host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found);
	const int fd = problem ? bolt_fail(e, "%s", gai_strerror(problem)) : listen_at(s, found, e);
	if (found)
		freeaddrinfo(found);
	if (fd < 0)
		return bolt_fail_in(e, "%s port %s", options->host, port);
	json_object_seed(0); /* before there are threads to race for it */
	s->daemon = MHD_start_daemon(
	        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_POLL | MHD_USE_ITC, 0, NULL,
	        NULL, on_request, s, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_NOTIFY_COMPLETED, on_completed, s,
	        MHD_OPTION_CONNECTION_TIMEOUT, options->idle_seconds, MHD_OPTION_CONNECTION_LIMIT,
	        (unsigned)MOST_CONNECTIONS, MHD_OPTION_END);
	return s->daemon ? 0 : bolt_fail(e, "cannot start the HTTP server");
}

void bolt_server_stop(struct bolt_server *s)
{
	for (const double until = bolt_now() + 3; s->exchanges && bolt_now() < until;)
		usleep(10000);
	if (s->daemon)
		MHD_stop_daemon(s->daemon);
}
