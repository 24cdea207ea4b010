/* Another of our programs, as a process of its own.  It does not outlive us. */
#pragma once

#include <sys/resource.h>

#include "base/options.h"

struct bolt_child {
	pid_t pid;           /* 0 once it has ended */
	int streams[3];      /* files in memory */
	int status;          /* as from wait(2) */
	struct rusage usage; /* then */
	struct bolt_text said;
};

/* Its arguments are `words`, which end in NULL, after the options of `table` that have values. */
int bolt_child_start(struct bolt_child *c, const char *program, const struct bolt_option *table,
                     const char *const *words, struct bolt_str input, struct bolt_error *e);
/* Waits a moment. */
bool bolt_child_runs(struct bolt_child *c);
/* What it has written so far to stream 1 or 2.  It lasts until the next call. */
struct bolt_str bolt_child_output(struct bolt_child *c, int stream);
/* Why it has ended: its last words, or the signal.  Returns -1. */
int bolt_child_blame(struct bolt_child *c, struct bolt_error *e);
void bolt_child_close(struct bolt_child *c);
