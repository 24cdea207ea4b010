#include "run/prediction.h"

#include "text/encode.h"

/* A model writes no byte order mark and, like the prompt that it was shown, no CR before a newline. */
int bolt_prediction_read(struct bolt_ids *ids, const char *path, const struct bolt_engine *engine, bool as_ids,
                         struct bolt_error *e)
{
	struct bolt_text file = { 0 }, text = { 0 };
	struct bolt_encoder *encoder = NULL;
	int status = bolt_file_read(&file, path, e);

	bolt_text_add_lines(&text, bolt_skip_bom(bolt_text_str(&file)));
	for (size_t i = 0; as_ids && i < text.size; i++)
		text.data[i] = (char)(text.data[i] == '\n' ? ' ' : text.data[i]);
	if (status == 0 && text.failed)
		status = bolt_fail_memory(e);
	if (status == 0 && as_ids && bolt_tokens_parse(ids, bolt_text_str(&text), engine->plan.limits.vocab, e) < 0)
		status = bolt_fail_in(e, "%s", path);
	if (status == 0 && !as_ids &&
	    (!(encoder = bolt_encoder_new(engine->vocab, e)) ||
	     bolt_encode(encoder, ids, bolt_text_str(&text), NULL, e) < 0))
		status = bolt_fail_in(e, "%s", path);
	bolt_encoder_free(encoder);
	bolt_text_free(&file);
	bolt_text_free(&text);
	return status;
}
