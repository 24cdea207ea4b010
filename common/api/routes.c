/* The table of routes, and those that run no job. */
#include "api/fields.h"
#include "api/http.h"

static enum MHD_Result health(struct bolt_exchange *x, json_t *body)
{
	struct bolt_service *s = x->server->service;

	(void)body;
	pthread_mutex_lock(&s->lock);
	const char *status = s->draining ? "stopping" : s->ready ? "ready" : "loading";
	pthread_mutex_unlock(&s->lock);
	return bolt_respond_json(x, strcmp(status, "ready") == 0 ? 200 : 503, json_pack("{ss}", "status", status));
}

/* Codex wants "models" to be there, and takes an empty list as its own defaults. */
static enum MHD_Result models(struct bolt_exchange *x, json_t *body)
{
	const struct bolt_service *s = x->server->service;
	json_t *model = json_pack("{ss ss ss ss si ss si}", "id", s->options.name, "object", "model", "type", "model",
	                          "display_name", s->options.name, "created", 0, "owned_by", "bolt", "max_model_len",
	                          (int)s->engine->plan.context);

	(void)body;
	return bolt_respond_json(
	        x, 200, json_pack("{ss s[o] s[] sb}", "object", "list", "data", model, "models", "has_more", false));
}

static enum MHD_Result metrics(struct bolt_exchange *x, json_t *body)
{
	struct bolt_service *s = x->server->service;
	struct bolt_text text = { 0 };

	(void)body;
	pthread_mutex_lock(&s->lock);
	const struct bolt_totals t = s->totals;
	const size_t jobs = s->jobs, running = MIN(jobs, s->engine->plan.limits.spans);
	pthread_mutex_unlock(&s->lock);
	const struct {
		const char *name, *help;
		double value;
	} all[] = {
		{ "requests_total", "Requests for text that have ended.", (double)t.requests },
		{ "errors_total", "Requests that were answered with an error.", (double)x->server->refused },
		{ "requests_running", "Requests that have a slot.", (double)running },
		{ "requests_waiting", "Requests that wait for one.", (double)(jobs - running) },
		{ "prompt_tokens_total", "Tokens of prompts.", (double)t.prompt_tokens },
		{ "cached_tokens_total", "Those that did not have to be read.", (double)t.cached_tokens },
		{ "new_tokens_total", "Tokens of replies.", (double)t.new_tokens },
		{ "drafted_tokens_total", "Tokens that were guessed.", (double)t.drafted },
		{ "accepted_tokens_total", "Those that were right.", (double)t.accepted },
		{ "prefill_seconds_total", "The sum of the requests' times to read their prompts.", t.prefill_seconds },
		{ "decode_seconds_total", "The sum of their times to reply.", t.decode_seconds },
		{ "cache_bytes", "Memory that the prefix cache holds.", (double)t.cache_bytes },
	};
	for (size_t i = 0; i < LEN(all); i++)
		bolt_text_printf(&text, "# HELP bolt_%1$s %2$s\n# TYPE bolt_%1$s %3$s\nbolt_%1$s %4$.15g\n",
		                 all[i].name, all[i].help, bolt_ends_with(all[i].name, "_total") ? "counter" : "gauge",
		                 all[i].value);
	return bolt_respond(x, 200, "text/plain; version=0.0.4",
	                    MHD_create_response_from_buffer(text.size, text.data, MHD_RESPMEM_MUST_FREE));
}

static enum MHD_Result count_tokens(struct bolt_exchange *x, json_t *body)
{
	struct bolt_error e;

	if (!(x->job = bolt_job_new(x->server->service, x->route->protocol, body, &e)))
		return bolt_respond_error(x, 400, e.text);
	return bolt_respond_json(x, 200, json_pack("{sI}", "input_tokens", (json_int_t)x->job->prompt_tokens));
}

/* Of "messages", or of text under either of the names that other servers use. */
static enum MHD_Result tokenize(struct bolt_exchange *x, json_t *body)
{
	struct bolt_service *s = x->server->service;
	struct bolt_error e;

	if (!json_object_get(body, "prompt"))
		json_object_set(body, "prompt", json_object_get(body, "content"));
	if (!(x->job = bolt_job_new(
	              s, json_object_get(body, "messages") ? &bolt_chat_protocol : &bolt_completions_protocol, body,
	              &e)))
		return bolt_respond_error(x, 400, e.text);
	const struct bolt_ids *ids = &x->job->request.tokens;
	json_t *list = json_array();
	for (size_t i = 0; i < ids->count; i++)
		json_array_append_new(list, json_integer(ids->data[i]));
	return bolt_respond_json(x, 200,
	                         json_pack("{so sI si}", "tokens", list, "count", (json_int_t)ids->count,
	                                   "max_model_len", (int)s->engine->plan.context));
}

static enum MHD_Result detokenize(struct bolt_exchange *x, json_t *body)
{
	const struct bolt_engine *engine = x->server->service->engine;
	struct bolt_ids ids = { 0 };
	struct bolt_text bytes = { 0 };
	struct bolt_error e;
	const int status = bolt_ids_from_json(&ids, json_object_get(body, "tokens"), engine->plan.limits.vocab, &e);

	bolt_vocab_decode(&bytes, engine->vocab, &ids);
	json_t *text = bolt_json_text(bolt_text_str(&bytes)),
	       *both = json_pack("{sO sO}", "content", text, "prompt", text);
	json_decref(text);
	json_decref(body);
	bolt_ids_free(&ids);
	bolt_text_free(&bytes);
	if (status == 0)
		return bolt_respond_json(x, 200, both);
	json_decref(both);
	return bolt_respond_error(x, 400, e.text);
}

const struct bolt_route_entry *bolt_route_find(const char *path)
{
	static const struct bolt_route_entry routes[] = {
		{ "POST", "/v1/chat/completions", bolt_respond_with_job, &bolt_chat_protocol },
		{ "POST", "/v1/completions", bolt_respond_with_job, &bolt_completions_protocol },
		{ "POST", "/v1/responses", bolt_respond_with_job, &bolt_responses_protocol },
		{ "POST", "/v1/messages", bolt_respond_with_job, &bolt_messages_protocol },
		{ "POST", "/v1/messages/count_tokens", count_tokens, &bolt_messages_protocol },
		{ "POST", "/tokenize", tokenize },
		{ "POST", "/detokenize", detokenize },
		{ "GET", "/v1/models", models },
		{ "GET", "/health", health },
		{ "GET", "/metrics", metrics },
	};

	for (size_t i = 0; i < LEN(routes); i++)
		if (strcmp(path, routes[i].path) == 0)
			return &routes[i];
	return NULL;
}
