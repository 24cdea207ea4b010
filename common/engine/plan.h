/* The memory plan: what goes where, in bytes.  The engine allocates what it says and nothing else of any size. */
#pragma once

#include "model/model.h"

enum { BOLT_MOST_DRAFTERS = 16 }; /* sequences for which the drafter proposes in one pass */

struct bolt_plan_request {
	uint32_t context;    /* tokens of one sequence; 0 for the most that fit */
	uint32_t sequences;  /* at once */
	uint32_t chunk;      /* prompt rows in a pass */
	uint32_t draft_rows; /* of one sequence in a pass */
	bool all_logits;     /* of prompt rows too */
	uint32_t threads;
	size_t memory; /* of the device, that may be used */
	bool own_memory;
};

struct bolt_plan {
	struct bolt_limits limits;
	uint32_t context, picks;
	uint32_t reply_rows, drafters;   /* in a pass */
	struct bolt_model_bytes weights; /* that are resident */
	size_t absent_bytes;             /* of the other experts: for a card in system memory, for the CPU on disk */
	size_t vision_bytes; /* taken at the first image, from what is left over; 0 if the encoder is streamed */
	size_t work_bytes, tap_bytes, logit_bytes, scratch_bytes, snapshot_bytes;
	bool own_memory; /* the device's is not the system's, so snapshots and parked sequences take none of it */

	/* The pool is cut into units.  A page of the cache takes one, and a sequence's state a run of them. */
	size_t unit_bytes, units, state_units;
};

int bolt_plan_make(struct bolt_plan *plan, const struct bolt_model *m, const struct bolt_ops *ops,
                   const struct bolt_plan_request *request, struct bolt_error *e);
