#include "base/progress.h"

#include <stdio.h>
#include <unistd.h>

void bolt_progress_update(struct bolt_progress *p, double done, double total)
{
	static const char filled[] = "####################";
	const int width = sizeof filled - 1;
	double now = bolt_now(), unit = p->bytes ? 1e6 : 1;

	if (p->started == 0) {
		p->started = now;
		p->first = done;
	}
	if (now - p->started < 0.7 || now - p->drawn < 0.2 || done >= total || !isatty(STDERR_FILENO))
		return;
	if (done == 0)
		fprintf(stderr, "\r%.24s: %.0f s\033[K", p->label, now - p->started);
	else
		fprintf(stderr, "\r%.24s [%-*.*s] %.0f of %.0f %s, %.0f a second\033[K", p->label, width,
		        (int)(width * done / total), filled, done / unit, total / unit,
		        p->bytes  ? "MB"
		        : p->unit ? p->unit
		                  : "tokens",
		        (done - p->first) / unit / (now - p->started));
	p->drawn = now;
	p->shown = true;
}

void bolt_progress_end(struct bolt_progress *p)
{
	if (p->shown)
		fputs("\r\033[K", stderr);
	p->shown = false;
	p->started = 0;
}
