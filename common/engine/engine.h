/* A model made ready to run: its files, its plan, its device and its pool; and one pass at a time over sequences. */
#pragma once

#include "base/options.h"
#include "base/threads.h"
#include "engine/drafting.h"
#include "engine/media.h"
#include "engine/viewing.h"
#include "format/streams.h"
#include "model/forward.h"
#include "text/vocab.h"

enum { BOLT_DEVICE_AUTO, BOLT_DEVICE_CPU, BOLT_DEVICE_CUDA };

/* What is 0 or NULL is chosen to suit the machine. */
struct bolt_engine_options {
	const char *model, *kernels;
	const char *draft;  /* "auto", a drafter's path, "copy", or for no drafts "off" or NULL */
	const char *vision; /* a path, "off", or NULL for what comes with the model */
	float prune;
	bool remote; /* its requests come from clients */
	int device, eight_bit_cache;
	struct bolt_plan_request plan;
	const struct bolt_card *card; /* to plan for, without looking for one */
	struct bolt_store *store;     /* the model's, if the caller has it open and will close it */
};

/* The entries of a command's table of options. */
/* clang-format off */
#define BOLT_ENGINE_OPTIONS(o) \
	{ 'm', "model", "MODEL", "a GGUF, a checkpoint folder or a downloaded name", BOLT_STRING, &(o).model }, \
	{ 'c', "context", "N", "tokens in a sequence", BOLT_COUNT, &(o).plan.context, 1, 1 << 30 }, \
	{ 't', "threads", "N", "threads (all the processors allowed)", BOLT_COUNT, &(o).plan.threads, 1, BOLT_MAX_THREADS }, \
	{ 0, "device", "auto|cpu|cuda", "where to run", BOLT_CHOICE, &(o).device }, \
	{ 0, "kernels", "NAME", "plain, avx2, avxvnni, avx512 or neon (the fastest here)", BOLT_STRING, &(o).kernels }, \
	{ 0, "chunk", "N", "prompt tokens in a pass (to suit the device)", BOLT_COUNT, &(o).plan.chunk, 1, 16384 }, \
	{ 0, "cache", "16|8", "bits for each element of the attention cache (16)", BOLT_CHOICE, &(o).eight_bit_cache }, \
	{ 0, "vision", "FILE|off", "the vision file (the one beside the model)", BOLT_STRING, &(o).vision }, \
	{ 0, "memory", "SIZE", "the device's memory to plan for (what is available)", BOLT_BYTES, &(o).plan.memory }
#define BOLT_PRUNE_OPTION(rate) \
	{ 0, "prune", "SHARE", "drop this share of a video's tokens, those that change least (0)", BOLT_REAL, &(rate), 0, 1 }
/* clang-format on */

/* What updates the sequences when a pass is complete. */
struct bolt_pass_record {
	struct bolt_span *spans;
	struct bolt_sequence **sequences; /* NULL for a span that has been discarded */
	int32_t *ids;
	size_t span_count, draw_count;
};

struct bolt_engine {
	struct bolt_engine_options options;
	struct bolt_store *store, *drafter_store;
	struct bolt_model *model; /* its drafter is ours */
	struct bolt_vocab *vocab;
	struct bolt_viewing viewing;
	const struct bolt_ops *ops;
	struct bolt_card card;         /* if that is the device */
	struct bolt_error passed_over; /* if not, why */
	bool drafter_left_out;         /* for want of memory */
	struct bolt_plan plan;
	double load_seconds;

	/* Once loaded. */
	struct bolt_device *device;
	struct bolt_pool pool;
	struct bolt_forward forward;
	struct bolt_drafting *drafting; /* NULL without a drafter */

	/* The pass being put together. */
	struct bolt_batch batch;
	struct bolt_span *spans;
	struct bolt_sequence **sequences;
	int32_t *ids, *tokens; /* as the sequences will note them, and as the model takes them */
	float *embeddings;
	size_t embedding_count;
	uint32_t *picks;
	struct bolt_draw *draws; /* from its logits, at most one for each pick; they stay until the next is added */
	size_t draw_count;

	/* The passes in flight, oldest first.  links[i] describes span i of the first, while there is a second. */
	struct bolt_pass_record in_flight[BOLT_MAX_IN_FLIGHT];
	size_t in_flight_count;
	struct bolt_link *links;
	int32_t *sampled;
};

static inline bool bolt_engine_on_card(const struct bolt_engine *engine)
{
	return engine->ops != &bolt_cpu_ops;
}

static inline bool bolt_draft_is(const struct bolt_engine_options *o, const char *word)
{
	return strcmp(o->draft ? o->draft : "off", word) == 0;
}

/* Reads the headers and makes the plan.  This is quick, so that bad input can be refused before the weights load. */
struct bolt_engine *bolt_engine_open(const struct bolt_engine_options *options, struct bolt_error *e);
void bolt_engine_close(struct bolt_engine *engine);

/* The parts of those two that are in choose.c. */
int bolt_engine_choose(struct bolt_engine *engine, struct bolt_error *e);
void bolt_engine_drop_drafter(struct bolt_engine *engine);

/* Loads the weights, unless that has been done, and says on stderr if the path taken is a slow one. */
int bolt_engine_load(struct bolt_engine *engine, struct bolt_error *e);

/* A record with the members that describe the engine. */
struct bolt_timing bolt_engine_timing(const struct bolt_engine *engine);

/*
 * Adds rows of a sequence, which has reserved room for them, to the next pass.  The last `picks` get logits; the row of
 * the first is returned.  No rows at all just fold kept drafts into the state.  If the sequence has rows in flight,
 * these continue from the last one that is accepted, ids[0] may be BOLT_LAST_SAMPLED, and the pass must be submitted.
 */
uint32_t bolt_engine_add(struct bolt_engine *engine, struct bolt_sequence *s, const int32_t *ids, uint32_t rows,
                         enum bolt_role role, uint32_t picks);

/* Gives the rows that were added last what their stamps stand for, which has been encoded. */
void bolt_engine_show(struct bolt_engine *engine, struct bolt_media *media);

/* An empty list, for one of its prompts. */
static inline struct bolt_media bolt_engine_media(struct bolt_engine *engine)
{
	return (struct bolt_media){ &engine->viewing.gallery, engine->vocab, engine->plan.context };
}

/* One step of the vision encoder, between two passes.  Returns the share of the medium that is done, or -1. */
double bolt_engine_look(struct bolt_engine *engine, struct bolt_medium *m, struct bolt_error *e);

enum { BOLT_ABANDONED = 1 };

/*
 * Runs the pass.  Returns 0, -1, or if the watcher says so BOLT_ABANDONED: its sequences are then at their snapshots.
 * While one pass is in flight, this one must have no rows.
 */
int bolt_engine_run(struct bolt_engine *engine, const struct bolt_watcher *watcher, struct bolt_error *e);

/* False on the CPU, with experts in host memory, and while a profiler intercepts the device's operations. */
bool bolt_engine_can_submit(const struct bolt_engine *engine);

/* Starts the pass, which must meet the conditions of bolt_ops.submit(), behind at most one other in flight. */
void bolt_engine_submit(struct bolt_engine *engine);

/*
 * Completes the oldest pass in flight, with the effects of bolt_engine_run().  If a sequence continues in the next
 * pass, that pass commits its accepted drafts: they are added to its tokens here, in place of bolt_sequence_keep().
 */
int bolt_engine_wait(struct bolt_engine *engine, struct bolt_error *e);

/* Removes a sequence from the passes in flight.  Its rows there must be drafts, so its state ignores them. */
void bolt_engine_discard_rows(struct bolt_engine *engine, struct bolt_sequence *s);

int bolt_engine_read_logits(const struct bolt_engine *engine, float *to, uint32_t row, struct bolt_error *e);
