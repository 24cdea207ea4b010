/* A progress bar on stderr.  It appears only on a terminal, and only once the job has taken a moment. */
#pragma once

#include "base/base.h"

struct bolt_progress {
	const char *label;
	bool bytes;
	const char *unit; /* otherwise; NULL for tokens */
	bool shown;
	double started, drawn, first;
};

void bolt_progress_update(struct bolt_progress *p, double done, double total);

/* Erases the bar. */
void bolt_progress_end(struct bolt_progress *p);
