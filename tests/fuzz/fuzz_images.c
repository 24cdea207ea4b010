/* A JPEG or a PNG, as far as its patches. */
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct bolt_gallery_options o = { { 4, 16, .deviation = { 1, 1, 1 } } };
	struct bolt_error e;
	struct bolt_medium *m = bolt_alloc(1, sizeof *m, &e);

	require(m && setenv("PATH", "/nonexistent", 1) == 0);
	fuzz_write("input", (struct bolt_str){ (const char *)data, size }, 0);
	bolt_medium_read(m, (struct bolt_media_source){ .path = "input" }, &o, &e);
	bolt_medium_free(m);
	return 0;
}
