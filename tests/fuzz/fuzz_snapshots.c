/* Damage to a sound snapshot: a change of length, then places and the bytes to put there.  None may be resumed from. */
#include <glob.h>

#include "engine/cache.h"
#include "tests/fuzz/support.h"

enum { TOKENS = 130 };

static const struct bolt_cache_options options = { 64 << 20, "cache" };
static int32_t ids[TOKENS];
static struct bolt_engine *engine;
static struct bolt_text sound;
static glob_t names;

static void make_snapshot(void)
{
	struct bolt_sequence s = { 0 };
	struct bolt_cache cache;
	struct bolt_error e;

	engine = bolt_engine_open(
	        &(struct bolt_engine_options){ "model.gguf", .device = BOLT_DEVICE_CPU, .plan = { 256, .threads = 1 } },
	        &e);
	require(engine && bolt_engine_load(engine, &e) == 0 && bolt_sequence_reserve(&engine->pool, &s, TOKENS));
	bolt_engine_add(engine, &s, ids, TOKENS, BOLT_PROMPT, 0);
	require(bolt_engine_run(engine, NULL, &e) == 0 && bolt_cache_open(&cache, engine, options, &e) == 0);
	bolt_cache_save(&cache, &s, BOLT_SHARED);
	bolt_cache_close(&cache);
	bolt_sequence_release(&engine->pool, &s);
	require(glob("cache/*.snapshot", 0, NULL, &names) == 0 && bolt_file_read(&sound, *names.gl_pathv, &e) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct bolt_text file = { 0 };
	struct bolt_sequence s = { 0 };
	struct bolt_cache cache;
	struct bolt_error e;

	if (!engine)
		make_snapshot();
	if (size < 2)
		return 0;
	bolt_text_add(&file, sound.data, sound.size);
	for (const uint8_t *at = data + 2; at + 4 <= data + size; at += 4)
		file.data[((size_t)at[0] << at[1] % 24 | at[2] % 8) % file.size] = (char)at[3];
	bolt_text_cut(&file, file.size >> data[0] / 8);
	const bool whole = file.size == sound.size && data[1] == 0 && memcmp(file.data, sound.data, file.size) == 0;
	fuzz_write(*names.gl_pathv, bolt_text_str(&file), data[1]);
	require(bolt_cache_open(&cache, engine, options, &e) == 0 && bolt_sequence_reserve(&engine->pool, &s, TOKENS));
	bolt_cache_resume(&cache, &s, (struct bolt_ids){ ids, TOKENS });
	require(s.tokens.count == (whole ? TOKENS : 0));
	bolt_sequence_release(&engine->pool, &s);
	bolt_cache_close(&cache);
	bolt_text_free(&file);
	return 0;
}
