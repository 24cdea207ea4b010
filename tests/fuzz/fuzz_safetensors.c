/* A config.json, a shard's header and a tokenizer.json, with NULs between. */
#include <sys/stat.h>

#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct bolt_str rest = { (const char *)data, size };
	const struct bolt_str config = fuzz_part(&rest), header = fuzz_part(&rest);
	struct bolt_text shard = { 0 };

	mkdir("input", 0700);
	bolt_text_add(&shard, &(uint64_t){ header.size }, sizeof(uint64_t));
	bolt_text_add(&shard, header.data, header.size);
	fuzz_write("input/config.json", config, 0);
	fuzz_write("input/model.safetensors", bolt_text_str(&shard), 16 << 20);
	fuzz_write("input/tokenizer.json", rest, 0);
	bolt_text_free(&shard);
	fuzz_model("input");
	return 0;
}
