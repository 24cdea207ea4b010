/* What the fuzz targets share.  They run in a folder of their own, where seeds.py has left model.gguf. */
#pragma once

#include <stdlib.h>

#include "engine/engine.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool condition)
{
	if (!condition)
		abort();
}

const struct bolt_vocab *fuzz_vocab(void);

/* Up to the next NUL, which it steps over. */
struct bolt_str fuzz_part(struct bolt_str *rest);

/* With so many zeros after the bytes, which take no room. */
void fuzz_write(const char *path, struct bolt_str bytes, size_t zeros);

/* Describes it, opens it as whatever it is, and if that is a model, runs some tokens. */
void fuzz_model(const char *path);
