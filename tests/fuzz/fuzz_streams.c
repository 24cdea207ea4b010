/* Lines of ids, the header of logits, and text, which must come back from its ids. */
#include "format/reader.h"
#include "tests/fuzz/support.h"

static void read_ids(enum bolt_portion portion)
{
	struct bolt_reader in;
	struct bolt_ids ids = { 0 };
	struct bolt_error e;
	struct bolt_str text;

	bolt_reader_open(&in, (char *[]){ "input" }, 1);
	while (bolt_reader_next(&in, portion, false, &text, &e) > 0)
		bolt_tokens_parse(&ids, text, 1000, &e);
	for (size_t i = 0; i < ids.count; i++)
		require(ids.data[i] >= 0 && ids.data[i] < 1000);
	bolt_ids_free(&ids);
	bolt_reader_close(&in);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct bolt_encoder *encoder;
	const struct bolt_str input = { (const char *)data, size };
	struct bolt_text back = { 0 };
	struct bolt_ids ids = { 0 };
	struct bolt_error e;

	fuzz_write("input", input, 0);
	read_ids(BOLT_READ_LINE);
	read_ids(BOLT_READ_WORDS);
	FILE *stream = fopen("input", "re");
	require(stream);
	bolt_logits_next(stream, &(size_t){ 0 }, &(size_t){ 0 }, &e);
	fclose(stream);

	encoder = encoder ? encoder : bolt_encoder_new(fuzz_vocab(), &e);
	require(bolt_encode(encoder, &ids, input, NULL, &e) == 0);
	bolt_vocab_decode(&back, fuzz_vocab(), &ids);
	require(back.size == size && memcmp(bolt_text_str(&back).data, data, size) == 0);
	bolt_text_free(&back);
	bolt_ids_free(&ids);
	return 0;
}
