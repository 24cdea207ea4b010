/* Input from a command's operands, or from stdin when there are none.  It never waits for more than it needs. */
#pragma once

#include "base/list.h"

enum bolt_portion {
	BOLT_READ_FILE,  /* all of one operand, untouched */
	BOLT_READ_LINE,  /* without its end; a file's byte order mark is dropped */
	BOLT_READ_WORDS, /* the same, or else as many whole words of the line as have arrived */
};

enum { BOLT_READ_END = 0, BOLT_READ_GOT = 1, BOLT_READ_LATER = 2 };

struct bolt_reader {
	const char *name; /* of the file being read */
	size_t line;      /* of the last portion */
	bool line_ended;  /* with the last portion */

	char *const *operands;
	int remaining, fd;
	bool drained;
	struct bolt_text buffer;
	size_t used, searched;
};

void bolt_reader_open(struct bolt_reader *r, char *const *operands, int count);
void bolt_reader_close(struct bolt_reader *r);

/* The portion lasts until the next call, and is at most BOLT_MAX_INPUT bytes.  BOLT_READ_LATER only if `hurry`. */
int bolt_reader_next(struct bolt_reader *r, enum bolt_portion portion, bool hurry, struct bolt_str *got,
                     struct bolt_error *e);

/* Puts the file and the line before the message in e, and returns -1. */
int bolt_reader_blame(const struct bolt_reader *r, struct bolt_error *e);
