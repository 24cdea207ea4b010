/* Sending responses, whole or as server-sent events. */
#include <poll.h>
#include <time.h>

#include "api/fields.h"
#include "api/http.h"

enum { PING_SECONDS = 5, LOOK_MS = 50 };

enum MHD_Result bolt_respond(struct bolt_exchange *x, int status, const char *type, struct MHD_Response *response)
{
	if (!response)
		return MHD_NO;
	MHD_add_response_header(response, "Content-Type", type);
	MHD_add_response_header(response, "Cache-Control", "no-store");
	MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
	if (status == 429 || status == 503)
		MHD_add_response_header(response, "Retry-After", "1");
	if (bolt_origin_is_allowed(x)) {
		const char *asked = bolt_header(x, "Access-Control-Request-Headers");
		MHD_add_response_header(response, "Access-Control-Allow-Origin", bolt_header(x, "Origin"));
		MHD_add_response_header(response, "Access-Control-Allow-Methods", "GET, POST");
		MHD_add_response_header(response, "Access-Control-Allow-Headers", asked ? asked : "Content-Type");
	}
	x->status = status;
	const enum MHD_Result result = MHD_queue_response(x->connection, (unsigned)status, response);
	MHD_destroy_response(response);
	return result;
}

enum MHD_Result bolt_respond_json(struct bolt_exchange *x, int status, json_t *body)
{
	char *text = json_dumps(body, JSON_COMPACT | JSON_REAL_PRECISION(17));

	json_decref(body);
	return bolt_respond(x, status, "application/json",
	                    text ? MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_FREE) : NULL);
}

enum MHD_Result bolt_respond_error(struct bolt_exchange *x, int status, const char *message)
{
	x->server->refused++;
	return bolt_respond_json(
	        x, status,
	        (x->route && x->route->protocol ? x->route->protocol->error : bolt_openai_error)(status, message));
}

static bool has_hung_up(const struct bolt_exchange *x)
{
	struct pollfd socket = { MHD_get_connection_info(x->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
		                 POLLRDHUP };

	return poll(&socket, 1, 0) > 0;
}

/* Under the lock.  Returns false if the client has gone.  The time spent waiting for the model is not the client's
 * idleness. */
static bool wait_for_job(struct bolt_exchange *x)
{
	struct timespec until;

	clock_gettime(CLOCK_MONOTONIC, &until);
	until.tv_nsec += LOOK_MS * 1000000L;
	until.tv_sec += until.tv_nsec / 1000000000;
	until.tv_nsec %= 1000000000;
	MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0u);
	pthread_cond_timedwait(&x->job->changed, &x->job->service->lock, &until);
	MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT, x->server->options.idle_seconds);
	return !has_hung_up(x);
}

static int failure_status(const struct bolt_job *job)
{
	return job->request.finish == BOLT_STUCK ? 400 : job->request.finish == BOLT_INTERRUPTED ? 503 : 500;
}

/* Waits until there is something to send.  False if nobody is left to send it to. */
static bool make_events(struct bolt_exchange *x)
{
	struct bolt_job *job = x->job;
	const double ping = bolt_now() + PING_SECONDS;
	bool listening = true;

	pthread_mutex_lock(&job->service->lock);
	for (bolt_job_catch_up(job); listening && job->out.size == 0 && !job->done && bolt_now() < ping;
	     bolt_job_catch_up(job))
		listening = wait_for_job(x);
	x->ended = job->done;
	if (job->done && job->failed)
		bolt_job_emit(job, job->protocol->error(failure_status(job), job->error.text));
	else if (job->done)
		job->protocol->end(job);
	else if (job->out.size == 0)
		bolt_text_put(&job->out, job->protocol->ping);
	pthread_mutex_unlock(&job->service->lock);
	return listening && !job->out.failed;
}

static ssize_t read_stream(void *exchange, uint64_t position, char *to, size_t room)
{
	struct bolt_exchange *x = exchange;
	struct bolt_text *out = &x->job->out;

	(void)position;
	if (x->sent == out->size) {
		bolt_text_cut(out, x->sent = 0);
		if (x->ended)
			return MHD_CONTENT_READER_END_OF_STREAM;
		if (!make_events(x))
			return MHD_CONTENT_READER_END_WITH_ERROR;
	}
	const size_t size = MIN(room, out->size - x->sent);
	memcpy(to, out->data + x->sent, size);
	x->sent += size;
	return (ssize_t)size;
}

static enum MHD_Result respond_whole(struct bolt_exchange *x)
{
	struct bolt_job *job = x->job;
	bool listening = true;

	pthread_mutex_lock(&job->service->lock);
	while (listening && !job->done)
		listening = wait_for_job(x);
	pthread_mutex_unlock(&job->service->lock);
	if (!listening)
		return MHD_NO;
	if (job->failed)
		return bolt_respond_error(x, failure_status(job), job->error.text);
	bolt_job_catch_up(job);
	return bolt_respond_json(x, 200, job->out.failed ? NULL : job->protocol->whole(job));
}

enum MHD_Result bolt_respond_with_job(struct bolt_exchange *x, json_t *body)
{
	struct bolt_error e;
	struct bolt_job *job = x->job = bolt_job_new(x->server->service, x->route->protocol, body, &e);

	if (job && job->stream && job->protocol->start)
		job->protocol->start(job);
	const int status = job ? bolt_service_submit(job->service, job, &e) : 400;
	if (status != 200)
		return bolt_respond_error(x, status, e.text);
	if (!job->stream)
		return respond_whole(x);
	return bolt_respond(x, 200, "text/event-stream",
	                    MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 16384, read_stream, x, NULL));
}
