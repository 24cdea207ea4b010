/* Byte-pair merging of one piece of text. */
#pragma once

#include "text/vocab.h"

/* Working memory, kept between pieces.  It starts zeroed. */
struct bolt_merger {
	struct bolt_merge_part *parts;
	uint64_t *tree;
	size_t room;
};

/* Appends the ids of a piece that is not empty.  It fails on a byte that the vocabulary lacks. */
int bolt_merge(struct bolt_merger *m, const struct bolt_vocab *v, struct bolt_ids *ids, struct bolt_str piece,
               struct bolt_error *e);
void bolt_merger_free(struct bolt_merger *m);
