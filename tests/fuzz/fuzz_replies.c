/* A list of tools, a NUL and the text of a reply, which must make a message that can go back into a prompt. */
#include "tests/fuzz/support.h"
#include "text/turn.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct bolt_encoder *encoder;
	struct bolt_str rest = { (const char *)data, size };
	struct bolt_chat chat = BOLT_CHAT_DEFAULTS;
	struct bolt_ids ids = { 0 };
	struct bolt_error e;
	json_t *tools = bolt_json_parse(fuzz_part(&rest), &e);

	encoder = encoder ? encoder : bolt_encoder_new(fuzz_vocab(), &e);
	require(bolt_encode(encoder, &ids, rest, NULL, &e) == 0);
	chat.messages = json_pack(
	        "[o]", bolt_reply_message(fuzz_vocab(), &ids, size % 2, json_is_array(tools) ? tools : NULL, &e));
	require(chat.messages &&
	        bolt_template_encode(&(struct bolt_template){ BOLT_TEMPLATE_BOLT }, encoder, &chat, &ids, &e) == 0);
	json_decref(chat.messages);
	json_decref(tools);
	bolt_ids_free(&ids);
	return 0;
}
