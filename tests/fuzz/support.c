#include "tests/fuzz/support.h"

#include <fcntl.h>
#include <unistd.h>

#include "convert/convert.h"

const struct bolt_vocab *fuzz_vocab(void)
{
	static const struct bolt_vocab *v;

	v = v ? v : bolt_vocab_open("model.gguf", &(struct bolt_error){ "" });
	require(v);
	return v;
}

struct bolt_str fuzz_part(struct bolt_str *rest)
{
	const struct bolt_str part = { rest->data, strnlen(rest->data, rest->size) };

	*rest = bolt_str_from(*rest, rest->data + MIN(part.size + 1, rest->size));
	return part;
}

void fuzz_write(const char *path, struct bolt_str bytes, size_t zeros)
{
	const int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);

	require(write(fd, bytes.data, bytes.size) == (ssize_t)bytes.size &&
	        ftruncate(fd, (off_t)(bytes.size + zeros)) == 0);
	close(fd);
}

static void run_tokens(const char *path)
{
	const struct bolt_engine_options options = { path, .device = BOLT_DEVICE_CPU,
		                                     .plan = { 8, .chunk = 2, .threads = 1, .memory = 256 << 20 } };
	struct bolt_sequence s = { 0 };
	struct bolt_error e;
	struct bolt_engine *engine = bolt_engine_open(&options, &e);

	if (engine && bolt_engine_load(engine, &e) == 0 && bolt_sequence_reserve(&engine->pool, &s, 2)) {
		bolt_engine_add(engine, &s, (const int32_t[]){ 0, (int32_t)engine->model->shape.vocab - 1 }, 2,
		                BOLT_PROMPT, 1);
		require(bolt_engine_run(engine, NULL, &e) == 0);
		bolt_sequence_release(&engine->pool, &s);
	}
	bolt_engine_close(engine);
}

void fuzz_model(const char *path)
{
	struct bolt_error e;
	struct bolt_store *store = bolt_store_open(path, &e);
	struct bolt_source s;

	if (!store)
		return;
	FILE *nowhere = fopen("/dev/null", "we");
	require(nowhere && bolt_print_info(nowhere, store, false, &e) == 0);
	fclose(nowhere);
	for (int vision = 0; vision <= bolt_has_vision(store); vision++) {
		if (bolt_source_open(&s, store, vision, &e) == 0 && s.model)
			run_tokens(path);
		bolt_source_close(&s);
	}
	bolt_store_close(store);
}
