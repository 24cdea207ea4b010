/* The header of a GGUF. */
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_write("input.gguf", (struct bolt_str){ (const char *)data, size }, size % 16 == 1 ? 0 : 16 << 20);
	fuzz_model("input.gguf");
	return 0;
}
