/* A body, read as each protocol's, as far as its prompt and its first event. */
#include "api/job.h"
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct bolt_protocol *const protocols[] = { &bolt_chat_protocol, &bolt_completions_protocol,
		                                                 &bolt_responses_protocol, &bolt_messages_protocol };
	static const struct bolt_service_options options = { { "model.gguf", .device = BOLT_DEVICE_CPU,
		                                               .plan = { 4096, 1 } },
		                                             .settings = BOLT_REPLY_DEFAULTS,
		                                             .name = "bolt" };
	static struct bolt_service service;
	struct bolt_error e;

	if (!service.engine)
		require(setenv("PATH", "/nonexistent", 1) == 0 && bolt_service_open(&service, &options, &e) == 0);
	json_t *body = bolt_json_parse((struct bolt_str){ (const char *)data, size }, &e);
	for (size_t i = 0; json_is_object(body) && i < LEN(protocols); i++) {
		*e.text = '\0';
		struct bolt_job *job = bolt_job_new(&service, protocols[i], json_deep_copy(body), &e);
		json_t *refusal = protocols[i]->error(400, e.text);
		require(refusal && (job || *e.text));
		if (job && protocols[i]->start)
			protocols[i]->start(job);
		if (job)
			bolt_media_stamp(&job->media, &job->request.tokens, &e);
		json_decref(refusal);
		bolt_job_free(job);
	}
	json_decref(body);
	return 0;
}
