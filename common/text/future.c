/* Which parts of a prompt later prompts will share. */
#include "text/template.h"

static int add_message(json_t *messages, const char *role, const char *text)
{
	return json_array_append_new(messages, json_pack("{ss ss}", "role", role, "content", text));
}

int bolt_template_encode_future(const struct bolt_template *t, struct bolt_encoder *encoder,
                                const struct bolt_chat *chat, const char *answer, const char *message,
                                struct bolt_ids *ids, struct bolt_error *e)
{
	struct bolt_chat future = *chat;

	future.messages = json_copy(chat->messages);
	const bool failed = (answer && add_message(future.messages, "assistant", answer) < 0) ||
	                    add_message(future.messages, "user", message) < 0;
	const int status = failed ? bolt_fail_memory(e) : bolt_template_encode(t, encoder, &future, ids, e);
	json_decref(future.messages);
	return status;
}

int bolt_template_shared(const struct bolt_template *t, struct bolt_encoder *encoder, const struct bolt_chat *chat,
                         const char *answer, const struct bolt_ids *ids, size_t *shared, struct bolt_error *e)
{
	struct bolt_ids future = { 0 };
	const int status = bolt_template_encode_future(t, encoder, chat, answer, "a", &future, e);

	*shared = bolt_ids_common(ids, &future);
	bolt_ids_free(&future);
	return status;
}

/* Every turn opens with the same control token, which no text can produce. */
size_t bolt_template_preamble(const struct bolt_ids *ids)
{
	for (size_t i = 1; i < ids->count; i++)
		if (ids->data[i] == ids->data[0])
			return i + 1;
	return 0;
}
