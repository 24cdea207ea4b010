#include "api/fields.h"

#include <stdlib.h>

int bolt_field_flag(bool *target, const json_t *object, const char *key, struct bolt_error *e)
{
	const json_t *value = bolt_json_get(object, key);

	if (value && !json_is_boolean(value))
		return bolt_fail(e, "\"%s\" must be true or false", key);
	*target = value ? json_is_true(value) : *target;
	return 0;
}

/* -1 is how some clients say "no limit", and so leaves the default. */
int bolt_field_count(uint32_t *target, const json_t *object, const char *key, uint32_t most, struct bolt_error *e)
{
	const json_t *value = bolt_json_get(object, key);
	const double number = json_number_value(value);

	if (value && (!json_is_number(value) || number != floor(number) || number < -1 || number > most))
		return bolt_fail(e, "\"%s\" must be a whole number from 0 to %u", key, most);
	*target = value && number >= 0 ? (uint32_t)number : *target;
	return 0;
}

static int read_real(float *target, const json_t *object, const char *key, double least, double most,
                     struct bolt_error *e)
{
	const json_t *value = bolt_json_get(object, key);

	if (value && (!json_is_number(value) || json_number_value(value) < least || json_number_value(value) > most))
		return bolt_fail(e, "\"%s\" must be a number from %g to %g", key, least, most);
	*target = value ? (float)json_number_value(value) : *target;
	return 0;
}

/* These would change the reply, and cannot be applied.  They pass only with the value that changes nothing. */
static int refuse_unsupported(const json_t *body, struct bolt_error *e)
{
	static const struct {
		const char *key;
		double neutral;
	} fields[] = {
		{ "n", 1 },
		{ "best_of", 1 },
		{ "typical_p", 1 },
		{ "tfs_z", 1 },
		{ "length_penalty", 1 },
		{ "suffix" },
		{ "audio" },
		{ "functions" },
		{ "function_call" },
		{ "previous_response_id" },
		{ "conversation" },
		{ "background" },
		{ "web_search_options" },
		{ "mirostat" },
		{ "dry_multiplier" },
		{ "xtc_probability" },
		{ "dynatemp_range" },
		{ "top_a" },
		{ "grammar" },
		{ "json_schema" },
		{ "guided_json" },
		{ "guided_regex" },
		{ "guided_choice" },
		{ "guided_grammar" },
		{ "structured_outputs" },
		{ "min_tokens" },
		{ "use_beam_search" },
		{ "bad_words" },
		{ "stop_token_ids" },
		{ "allowed_token_ids" },
		{ "include_stop_str_in_output" },
		{ "continue_final_message" },
		{ "chat_template" },
		{ "truncate_prompt_tokens" },
		{ "mcp_servers" },
		{ "documents" },
		{ "lora" },
	};

	for (size_t i = 0; i < LEN(fields); i++) {
		const json_t *value = bolt_json_get(body, fields[i].key);
		const bool empty = !json_is_true(value) && !json_string_length(value) && !json_array_size(value) &&
		                   !json_is_object(value);
		if (json_is_number(value) ? json_number_value(value) != fields[i].neutral : !empty)
			return bolt_fail(e, "not supported: \"%s\"", fields[i].key);
	}
	return 0;
}

static int read_sampling(struct bolt_reply_settings *s, const json_t *body, struct bolt_error *e)
{
	static const char *const limits[] = { "n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens" };
	const json_t *seed = bolt_json_get(body, "seed");

	if (seed && !json_is_integer(seed))
		return bolt_fail(e, "\"seed\" must be a whole number");
	if (seed && json_integer_value(seed) != -1)
		s->sampling.seed = (uint64_t)json_integer_value(seed) & INT64_MAX;
	for (size_t i = 0; i < LEN(limits); i++)
		if (bolt_field_count(&s->max_tokens, body, limits[i], INT32_MAX, e) < 0)
			return -1;
	return read_real(&s->sampling.temperature, body, "temperature", 0, 100, e) ||
	                       read_real(&s->sampling.top_p, body, "top_p", 0, 1, e) ||
	                       read_real(&s->sampling.min_p, body, "min_p", 0, 1, e) ||
	                       bolt_field_count(&s->sampling.top_k, body, "top_k", INT32_MAX, e) ||
	                       read_real(&s->presence_penalty, body, "presence_penalty", -100, 100, e) ||
	                       read_real(&s->frequency_penalty, body, "frequency_penalty", -100, 100, e) ||
	                       read_real(&s->repeat_penalty, body, "repeat_penalty", 0.01, 100, e) ||
	                       read_real(&s->repeat_penalty, body, "repetition_penalty", 0.01, 100, e) ||
	                       bolt_field_flag(&s->ignore_stops, body, "ignore_eos", e)
	               ? -1
	               : 0;
}

static int read_stops(struct bolt_strings *stops, const json_t *given, struct bolt_error *e)
{
	for (size_t i = 0; given && i < (json_is_array(given) ? json_array_size(given) : 1); i++) {
		const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
		if (!json_is_string(stop) || stops->count == LEN(stops->item) || json_string_length(stop) > 1000 ||
		    strlen(json_string_value(stop)) != json_string_length(stop))
			return bolt_fail(e, "the stops must be at most %zu strings of at most 1000 bytes, without NUL",
			                 LEN(stops->item));
		if (json_string_length(stop))
			stops->item[stops->count++] = json_string_value(stop);
	}
	return 0;
}

static int read_biases(struct bolt_job *job, json_t *biases, struct bolt_error *e)
{
	const uint32_t vocab = job->service->engine->plan.limits.vocab;
	const char *key;
	json_t *value;

	if (biases && !json_is_object(biases))
		return bolt_fail(e, "\"logit_bias\" must be an object");
	json_object_foreach(biases, key, value) {
		const unsigned long token = strtoul(key, NULL, 10);
		struct bolt_adjustment bias = { (int32_t)token, 1 };
		if (!*key || key[strspn(key, "0123456789")] || (*key == '0' && key[1]) || token >= vocab)
			return bolt_fail(e, "\"logit_bias\": '%.20s' is not a token id from 0 to %u", key, vocab - 1);
		if (read_real(&bias.bias, biases, key, -100, 100, e) < 0)
			return bolt_fail_in(e, "\"logit_bias\"");
		bolt_text_add(&job->biases, &bias, sizeof bias);
	}
	return 0;
}

/* Bolt has three efforts: none, medium and full. */
static int read_effort(struct bolt_chat *chat, const json_t *effort, struct bolt_error *e)
{
	static const char *const names[] = { "none", "off", "minimal", "low", "medium", "high", "xhigh", "max" };
	size_t i = 0;

	while (effort && i < LEN(names) && !bolt_json_is(effort, names[i]))
		i++;
	if (i == LEN(names))
		return bolt_fail(e, "an effort of reasoning must be none, minimal, low, medium or high");
	if (effort) {
		chat->think = i >= 2;
		chat->medium_effort = i >= 2 && i <= 4;
	}
	return 0;
}

static int read_thinking(struct bolt_job *job, struct bolt_error *e)
{
	static const char *const budgets[] = { "thinking_token_budget", "thinking_budget", "thinking_budget_tokens",
		                               "reasoning_budget" };
	const json_t *body = job->body, *options = bolt_json_get(body, "chat_template_kwargs"),
	             *thinking = bolt_json_get(body, "thinking"), *reasoning = bolt_json_get(body, "reasoning");
	const json_t *const efforts[] = { bolt_json_get(body, "reasoning_effort"), bolt_json_get(reasoning, "effort"),
		                          bolt_json_get(bolt_json_get(body, "output_config"), "effort"),
		                          bolt_json_get(options, "reasoning_effort") };
	uint32_t *budget = &job->request.settings.think_budget;

	for (size_t i = 0; i < LEN(efforts); i++)
		if (read_effort(&job->chat, efforts[i], e) < 0)
			return -1;
	for (size_t i = 0; i < 2 * LEN(budgets); i++)
		if (bolt_field_count(budget, i % 2 ? options : body, budgets[i / 2], INT32_MAX, e) < 0)
			return -1;
	if (thinking)
		job->chat.think =
		        !json_is_false(thinking) && !bolt_json_is(json_object_get(thinking, "type"), "disabled");
	return bolt_field_count(budget, thinking, "budget_tokens", INT32_MAX, e) ||
	                       bolt_field_count(budget, reasoning, "max_tokens", INT32_MAX, e) ||
	                       bolt_field_flag(&job->chat.think, reasoning, "enabled", e) ||
	                       bolt_field_flag(&job->chat.think, body, "enable_thinking", e) ||
	                       bolt_chat_read_options(&job->chat, body, e)
	               ? -1
	               : 0;
}

static int read_prediction(struct bolt_job *job, const json_t *prediction, struct bolt_error *e)
{
	json_t *text = prediction ? bolt_content_text(json_object_get(prediction, "content"), "", e) : NULL;
	const int status = !prediction ? 0
	                   : text      ? bolt_job_encode(job->service, &job->prediction, bolt_json_str(text), e)
	                               : -1;

	json_decref(text);
	return status < 0 ? bolt_fail_in(e, "\"prediction\"") : 0;
}

int bolt_fields_read(struct bolt_job *job, struct bolt_error *e)
{
	const json_t *body = job->body;
	bool cached = true;

	if (bolt_field_flag(&cached, body, "cache_prompt", e) < 0)
		return -1;
	job->request.cold = !cached;
	return refuse_unsupported(body, e) || read_sampling(&job->request.settings, body, e) ||
	                       read_stops(&job->stops, bolt_json_get(body, "stop"), e) ||
	                       read_stops(&job->stops, bolt_json_get(body, "stop_sequences"), e) ||
	                       read_biases(job, bolt_json_get(body, "logit_bias"), e) || read_thinking(job, e) ||
	                       read_prediction(job, bolt_json_get(body, "prediction"), e) ||
	                       bolt_field_flag(&job->stream, body, "stream", e) ||
	                       bolt_field_flag(&job->usage_chunk, bolt_json_get(body, "stream_options"),
	                                       "include_usage", e)
	               ? -1
	               : 0;
}

int bolt_fields_format(struct bolt_job *job, const json_t *format, struct bolt_error *e)
{
	const json_t *type = json_object_get(format, "type"), *inner = bolt_json_get(format, "json_schema");

	if (!format || bolt_json_is(type, "text"))
		return 0;
	job->schema = bolt_json_get(inner ? inner : format, "schema");
	if (!job->schema && bolt_json_is(type, "json_object") &&
	    json_object_set_new((json_t *)format, "schema", json_pack("{ss}", "type", "object")) == 0)
		job->schema = json_object_get(format, "schema");
	if (!job->schema || !(bolt_json_is(type, "json_object") || bolt_json_is(type, "json_schema")))
		return bolt_fail(e,
		                 "the format of the response must be text, json_object, or json_schema with a schema");
	return 0;
}

int bolt_fields_tool_choice(struct bolt_job *job, struct bolt_error *e)
{
	json_t *choice = bolt_json_get(job->body, "tool_choice");
	const json_t *type = json_is_object(choice) ? json_object_get(choice, "type") : choice;
	bool several = true;

	if (bolt_field_flag(&several, job->body, "parallel_tool_calls", e) < 0 ||
	    bolt_field_flag(&job->one_call, choice, "disable_parallel_tool_use", e) < 0)
		return -1;
	if (bolt_json_is(type, "function") || bolt_json_is(type, "tool"))
		job->only_call = json_string_value(json_object_get(bolt_function_of(choice), "name"));
	job->one_call |= !several || job->only_call;
	job->must_call = job->only_call || bolt_json_is(type, "required") || bolt_json_is(type, "any");
	job->request.settings.no_calls = bolt_json_is(type, "none");
	if (choice && !job->must_call && !job->request.settings.no_calls && !bolt_json_is(type, "auto"))
		return bolt_fail(e, "\"tool_choice\" must be auto, none, required or a named tool");
	return 0;
}
