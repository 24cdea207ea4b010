/* Text to ids.  Any bytes are taken: those that are not UTF-8 become one token each. */
#pragma once

#include "text/vocab.h"

/* As a tokenizer.json spells them. */
extern const char *const bolt_split_patterns[];

/* One thread's.  It borrows the vocabulary. */
struct bolt_encoder;

struct bolt_encoder *bolt_encoder_new(const struct bolt_vocab *v, struct bolt_error *e);
void bolt_encoder_free(struct bolt_encoder *encoder);

/*
 * Appends the ids of `text`.  `kinds` has a byte for each of the text's: an added token counts only where all its bytes
 * allow its kind, and is ordinary text elsewhere.  NULL allows every kind everywhere.
 */
int bolt_encode(struct bolt_encoder *encoder, struct bolt_ids *ids, struct bolt_str text, const char *kinds,
                struct bolt_error *e);
