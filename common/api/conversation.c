/* Puts a job's messages and tools in the one form that the template reads. */
#include "api/fields.h"

json_t *bolt_content_text(const json_t *content, const char *between, struct bolt_error *e)
{
	struct bolt_text text = { 0 };
	json_t *part, *joined = NULL;
	size_t i;

	if (!content || json_is_null(content) || json_is_string(content))
		return json_is_string(content) ? json_incref((json_t *)content) : json_string("");
	int status = json_is_array(content) ? 0 : bolt_fail(e, "content must be text or a list of parts");
	json_array_foreach(content, i, part) {
		const json_t *own = json_is_string(part) ? part : json_object_get(part, "text");
		if (!json_is_string(own) && status == 0)
			status = bolt_fail(e, "not supported: content of the type '%.40s' in this place",
			                   bolt_json_str(json_object_get(part, "type")).data);
		bolt_text_put(&text, i ? between : "");
		bolt_text_add(&text, bolt_json_str(own).data, bolt_json_str(own).size);
	}
	if (status == 0 && (text.failed || !(joined = json_stringn(bolt_text_str(&text).data, text.size))))
		(void)bolt_fail_memory(e);
	bolt_text_free(&text);
	return joined;
}

static bool is_medium(const json_t *part)
{
	return bolt_part_is(part, "image") || bolt_part_is(part, "video");
}

/* Moves a run of texts to the parts, as one. */
static int end_run(json_t *parts, json_t *run, const char *between, struct bolt_error *e)
{
	json_t *text = bolt_content_text(run, between, e);

	json_array_clear(run);
	return !text ? -1
	       : json_array_append_new(parts, json_pack("{ss so}", "type", "text", "text", text)) < 0
	               ? bolt_fail_memory(e)
	               : 0;
}

json_t *bolt_content_parts(const json_t *content, const char *between, struct bolt_error *e)
{
	json_t *parts = json_array(), *run = json_array(), *part, *result = NULL;
	int status = 0;
	size_t i;

	json_array_foreach(content, i, part) {
		if (is_medium(part) && status == 0)
			status = end_run(parts, run, between, e);
		if (json_array_append(is_medium(part) ? parts : run, part) < 0)
			status = bolt_fail_memory(e);
	}
	if (status == 0 && json_array_size(parts) == 0)
		result = bolt_content_text(content, between, e);
	else if (status == 0 && end_run(parts, run, between, e) == 0)
		result = json_incref(parts);
	json_decref(parts);
	json_decref(run);
	return result;
}

int bolt_job_add_message(struct bolt_job *job, json_t *message, struct bolt_error *e)
{
	json_t *list = job->chat.messages = job->chat.messages ? job->chat.messages : json_array(),
	       *first = json_array_get(list, 0);

	if (bolt_message_is(message, "developer"))
		json_object_set_new(message, "role", json_string("system"));
	if (json_array_size(list) != 1 || !bolt_message_is(first, "system") || !bolt_message_is(message, "system") ||
	    json_is_array(json_object_get(first, "content")) || json_is_array(json_object_get(message, "content")))
		return json_array_append_new(list, message) < 0 ? bolt_fail_memory(e) : 0;
	json_t *both = json_pack("[OO]", json_object_get(first, "content"), json_object_get(message, "content"));
	const int status = json_object_set_new(first, "content", bolt_content_text(both, "\n\n", e));
	json_decref(both);
	json_decref(message);
	return status;
}

int bolt_job_add_text(struct bolt_job *job, const char *role, const json_t *content, const char *between,
                      struct bolt_error *e)
{
	json_t *text = content ? bolt_content_parts(content, between, e) : NULL;

	return !content ? 0
	       : text   ? bolt_job_add_message(job, json_pack("{ss so}", "role", role, "content", text), e)
	                : -1;
}

int bolt_job_add_tool(struct bolt_job *job, const json_t *tool, const char *schema_key, struct bolt_error *e)
{
	json_t *name = json_object_get(tool, "name"), *strict = json_object_get(tool, "strict");

	if (json_string_length(name) == 0)
		return bolt_fail(e, "a tool has no name");
	job->chat.tools = job->chat.tools ? job->chat.tools : json_array();
	json_t *own = json_pack("{sO sO* sO* sO*}", "name", name, "description", bolt_json_get(tool, "description"),
	                        "parameters", bolt_json_get(tool, schema_key), "strict",
	                        json_is_true(strict) ? strict : NULL);
	return json_array_append_new(job->chat.tools, own) < 0 ? bolt_fail_memory(e) : 0;
}
