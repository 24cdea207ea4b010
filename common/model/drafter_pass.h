/* The drafter's two passes.  Each begins its batches, and leaves the pass for the caller to end. */
#pragma once

#include "model/forward.h"

struct bolt_drafter_pass {
	const struct bolt_forward *forward; /* the model's, whose work and logits it borrows */
	uint32_t sequences;                 /* the most that propose at once */
	struct bolt_rows taps;              /* [rows][tap_count][hidden] */
	struct bolt_buffer *candidates;     /* int32 [sequences][BOLT_NODES] */
	struct bolt_buffer *proposals;      /* int32 [sequences][BOLT_SLOTS] */
};

/* What it needs of the work buffer. */
size_t bolt_drafter_work_bytes(const struct bolt_drafter *d, uint32_t rows, uint32_t sequences);

/* Takes rows that the model has just read into their sequences' states.  The picks say which rows of the taps they are.
 */
void bolt_drafter_read(const struct bolt_drafter_pass *p, const struct bolt_batch *batch);

/*
 * Leaves the proposals on the device.  Both batches have a span for each sequence, at its pending token.  In `blocks`
 * that token is followed by masks, which are the picks; in `nodes` each row's token is its own one of the candidates.
 */
void bolt_drafter_propose(const struct bolt_drafter_pass *p, const struct bolt_batch *blocks,
                          const struct bolt_batch *nodes);
