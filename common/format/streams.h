/* The three streams between stages: tokens, logits and timing.  bolt(7) defines them. */
#pragma once

#include <stdio.h>

#include "format/json.h"

/* Appends the ids in `text`, each below `vocab`. */
int bolt_tokens_parse(struct bolt_ids *ids, struct bolt_str text, uint32_t vocab, struct bolt_error *e);

/* Writes ids with blanks between them, and one before them if they continue a line. */
void bolt_tokens_write(FILE *stream, const int32_t *ids, size_t count, bool continued);

/* The header of a NumPy array of float32; its rows follow as they are in memory. */
void bolt_logits_begin(FILE *stream, size_t rows, size_t vocab);

/* Reads such a header.  0 at the end of the stream, or else 1. */
int bolt_logits_next(FILE *stream, size_t *rows, size_t *vocab, struct bolt_error *e);

/* One record of timing.  What does not apply stays zero, and is left out. */
struct bolt_timing {
	const char *model, *device, *kernels;
	uint32_t threads;
	double load_seconds;

	/* A request. */
	const char *finish;
	uint64_t seed;
	size_t prompt_tokens, cached_tokens, new_tokens;
	double prefill_seconds;           /* from its first pass to its first token */
	double vision_seconds;            /* of that, in the vision encoder */
	double decode_seconds;            /* from there to its last */
	size_t rounds, drafted, accepted; /* passes in that time, and their drafts */
};

double bolt_timing_prefill_rate(const struct bolt_timing *t);
double bolt_timing_decode_rate(const struct bolt_timing *t);

json_t *bolt_timing_json(const struct bolt_timing *t);
/* To three decimals. */
json_t *bolt_json_rounded(double value);
/* Takes its reference. */
int bolt_record_write(FILE *stream, const char *name, json_t *record, struct bolt_error *e);
