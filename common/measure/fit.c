#include "measure/fit.h"

#include <errno.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/config.h"
#include "base/machine.h"
#include "engine/scheduler.h"
#include "format/hub.h"
#include "model/standin.h"
#include "text/utf8.h"

enum { WORKING_CONTEXT = 65536 }; /* that a coding agent needs */

struct probe {
	bool found;
	struct bolt_card card;
	double bandwidth;
	struct bolt_error error;
};

/* In a process of its own, since asking takes memory on the card until the end. */
static struct probe probe_card(bool measure)
{
	struct probe *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
	             result = { .error = { "cannot ask for a card" } };
	const pid_t pid = shared == MAP_FAILED ? -1 : fork();

	if (pid == 0) {
		const struct bolt_ops *ops = bolt_cuda_find(&shared->card, &shared->error);
		shared->found = ops;
		shared->bandwidth = ops && measure ? ops->bandwidth((size_t)512 << 20, 0) : 0;
		_exit(0);
	}
	if (pid > 0 && waitpid(pid, NULL, 0) == pid)
		result = *shared;
	if (shared != MAP_FAILED)
		munmap(shared, sizeof *shared);
	return result;
}

/* A size of memory by itself means a card of that size, whatever is in this machine. */
static int choose_device(struct bolt_fit *f, struct bolt_error *e)
{
	struct bolt_engine_options *o = &f->setup;

	if (o->device == BOLT_DEVICE_CPU || (o->device == BOLT_DEVICE_AUTO && o->kernels)) {
		o->device = BOLT_DEVICE_CPU;
	} else if (o->plan.memory && !f->sweep && bolt_cuda_find(NULL, e)) {
		f->card = (struct bolt_card){ "a card", o->plan.memory };
		o->device = BOLT_DEVICE_CUDA;
	} else {
		const struct probe p = probe_card(!f->sweep && f->bandwidth == 0);
		if (!p.found && o->device == BOLT_DEVICE_CUDA)
			return bolt_fail(e, "--device cuda: %s", p.error.text);
		f->card = p.card;
		f->bandwidth = fmax(f->bandwidth, p.bandwidth);
		o->device = p.found ? BOLT_DEVICE_CUDA : BOLT_DEVICE_CPU;
	}
	o->card = &f->card;
	if (o->device == BOLT_DEVICE_CPU && !f->sweep && f->bandwidth == 0)
		f->bandwidth = bolt_cpu_ops.bandwidth((size_t)192 << 20,
		                                      o->plan.threads ? o->plan.threads
		                                                      : MIN(bolt_machine_threads(), BOLT_MAX_THREADS));
	return 0;
}

/* The stand-ins have the published files' tensors, so their headers serve for those. */
static int assume_published(struct bolt_fit *f, struct bolt_error *e)
{
	const int files[] = { memfd_create("model", MFD_CLOEXEC), memfd_create("drafter", MFD_CLOEXEC),
		              memfd_create("vision", MFD_CLOEXEC) };
	struct bolt_standin s = { .hollow = true };

	if (files[0] < 0 || files[1] < 0 || files[2] < 0)
		return bolt_fail(e, "%s", strerror(errno));
	snprintf(f->model, sizeof f->model, "/proc/self/fd/%d", files[0]);
	snprintf(f->drafter, sizeof f->drafter, "/proc/self/fd/%d", files[1]);
	snprintf(f->vision, sizeof f->vision, "/proc/self/fd/%d", files[2]);
	f->setup.vision = f->setup.vision ? f->setup.vision : f->vision;
	f->assumed = true;
	return bolt_standin_preset(&s, "full", e) < 0 || bolt_standin_write(&s, f->model, NULL, e) < 0 ||
	                       bolt_standin_write_vision(&s, f->vision, NULL, e) < 0
	               ? -1
	               : bolt_standin_write_drafter(&s, f->drafter, NULL, e);
}

/* Every plan shares the store, since a pack's headers take most of a second to read. */
static int find_companions(struct bolt_fit *f, struct bolt_error *e)
{
	struct bolt_shape shape;

	if (!(f->setup.store = bolt_store_open(f->model, e)) || bolt_shape_read(&shape, f->setup.store, e) < 0)
		return -1;
	f->most_context = shape.context;
	if (!bolt_find_drafter(f->drafter, f->setup.store->path, &shape))
		*f->drafter = '\0';
	return 0;
}

int bolt_fit_open(struct bolt_fit *f, struct bolt_error *e)
{
	static struct bolt_text usual;
	const struct bolt_engine_options *o = &f->setup;

	if (!o->model && bolt_default_model(&usual, e) < 0)
		return -1;
	f->name = o->model ? o->model : usual.data;
	if (bolt_locate_model(f->model, f->name, e) == 0
	            ? find_companions(f, e) < 0
	            : f->sweep || strcasecmp(f->name, "bolt") != 0 || assume_published(f, e) < 0)
		return -1;
	if (!bolt_draft_is(o, "auto"))
		snprintf(f->drafter, sizeof f->drafter, "%s",
		         bolt_draft_is(o, "copy") || bolt_draft_is(o, "off") ? "" : o->draft);
	return choose_device(f, e);
}

struct bolt_engine *bolt_fit_plan(const struct bolt_fit *f, struct bolt_engine_options options, bool drafter,
                                  struct bolt_error *e)
{
	options.model = f->model;
	options.plan.draft_rows = bolt_draft_is(&options, "off") ? 0 : bolt_draft_rows(options.plan.sequences);
	options.draft = drafter && *f->drafter ? f->drafter : "copy";
	return bolt_engine_open(&options, e);
}

/* A card's memory is all taken at the start.  The CPU's is taken as it is touched, and a short answer drafts little. */
size_t bolt_fit_peak(const struct bolt_engine *engine, size_t tokens)
{
	const struct bolt_plan *p = &engine->plan;
	const size_t used = p->snapshot_bytes + howmany(tokens, BOLT_PAGE_TOKENS) * p->unit_bytes,
	             untouched = p->units * p->unit_bytes + p->logit_bytes - used;

	return engine->ops->overhead + p->scratch_bytes + p->limits.bytes -
	       (bolt_engine_on_card(engine) ? 0 : untouched);
}

static json_int_t each_at_once(const struct bolt_plan *p)
{
	const size_t units = p->units / p->limits.spans;

	return (json_int_t)MIN(p->context, (units - MIN(units, p->state_units)) * BOLT_PAGE_TOKENS);
}

static json_t *choice_for(const struct bolt_engine *engine, uint32_t slots)
{
	struct bolt_plan_request r = engine->options.plan;
	struct bolt_plan p;
	struct bolt_error e;

	r.sequences = slots;
	r.draft_rows = r.draft_rows ? bolt_draft_rows(slots) : 0;
	if (bolt_plan_make(&p, engine->model, engine->ops, &r, &e) < 0)
		return NULL;
	json_t *choice = json_pack("{si sb si si sI sI sI}", "cache", engine->model->eight_bit_cache ? 8 : 16,
	                           "drafter", engine->model->drafter != NULL, "slots", (int)slots, "context",
	                           (int)p.context, "context_of_each", each_at_once(&p), "expert_bytes",
	                           (json_int_t)p.weights.experts, "absent_expert_bytes", (json_int_t)p.absent_bytes);
	if (engine->model->vision)
		json_object_set_new(choice, "vision", json_string(p.vision_bytes ? "resident" : "streamed"));
	return choice;
}

static json_t *parts_of(const struct bolt_engine *engine)
{
	const struct bolt_plan *p = &engine->plan;
	struct bolt_model *m = engine->model;
	struct bolt_drafter *drafter = m->drafter;

	bolt_model_attach(m, NULL);
	const size_t dense = bolt_model_bytes(m, engine->ops).dense;
	bolt_model_attach(m, drafter);
	const struct {
		const char *name;
		size_t bytes;
	} parts[] = {
		{ "dense_weights", dense },
		{ "routed_experts", p->weights.experts },
		{ "drafter", p->weights.dense - dense },
		{ "buffers", p->work_bytes + p->tap_bytes + p->logit_bytes + p->scratch_bytes },
		{ "states", p->state_units * p->unit_bytes * p->limits.spans },
		{ "attention_cache", (p->units - MIN(p->units, p->state_units * p->limits.spans)) * p->unit_bytes },
		{ "snapshot", p->own_memory ? 0 : p->snapshot_bytes },
		{ "overhead", engine->ops->overhead },
	};
	json_t *all = json_object();
	for (size_t i = 0; i < LEN(parts); i++)
		json_object_set_new(all, parts[i].name, json_integer((json_int_t)parts[i].bytes));
	return all;
}

/* Every expert in place counts most, then a context that an agent can work in, the drafter, and more context. */
static double merit_of(const struct bolt_engine *engine)
{
	const struct bolt_plan *p = &engine->plan;
	const bool drafts = engine->model->drafter;

	if (p->absent_bytes)
		return -(double)p->absent_bytes - (engine->model->eight_bit_cache ? 0x1p26 : 0);
	return 4.0 * MIN(p->context, WORKING_CONTEXT) + 1e5 * drafts + p->context / 8.0 -
	       engine->model->eight_bit_cache;
}

static json_t *advice_for(const struct bolt_fit *f, const struct bolt_engine *best)
{
	const struct bolt_plan *p = &best->plan;
	struct bolt_text text = { 0 };

	bolt_text_printf(&text, "-c %u%s%s%s", p->context, best->model->eight_bit_cache ? " --cache 8" : "",
	                 *f->drafter && !best->model->drafter ? " --draft copy" : "",
	                 bolt_engine_on_card(best) ? "" : " --device cpu");
	json_t *advice = json_string(bolt_text_str(&text).data);
	bolt_text_free(&text);
	return advice;
}

static json_t *summary_of(const struct bolt_fit *f, const struct bolt_engine *best)
{
	const struct bolt_plan *p = &best->plan;
	const size_t total =
	        best->ops->overhead + p->scratch_bytes + p->limits.bytes + (p->own_memory ? 0 : p->snapshot_bytes);
	const size_t vision = best->model->vision ? bolt_vision_bytes(best->model->vision, best->ops) : 0;
	const double traffic = bolt_model_traffic(best->model, 1, 1, 0);
	json_t *record = json_pack(
	        "{so sb ss so sI si si so sI sI sI sI so}", "model", bolt_json_text(bolt_str(f->name)), "assumed",
	        f->assumed, "device", best->ops->name, "card", bolt_json_text(bolt_str(f->card.name)), "memory_bytes",
	        (json_int_t)best->options.plan.memory, "context", (int)p->context, "chunk",
	        (int)best->options.plan.chunk, "parts", parts_of(best), "total_bytes", (json_int_t)total,
	        "absent_expert_bytes", (json_int_t)p->absent_bytes, "vision_bytes", (json_int_t)vision, "token_bytes",
	        (json_int_t)traffic, "options", advice_for(f, best));

	bolt_record_set(record, "bandwidth_gb_s", f->bandwidth > 0 ? f->bandwidth / 1e9 : NAN);
	bolt_record_set(record, "ceiling_tok_s", f->bandwidth > 0 ? f->bandwidth / traffic : NAN);
	return record;
}

/* Once some experts are elsewhere, a few more cost little beside what a short context does. */
static struct bolt_engine *plan_choice(const struct bolt_fit *f, struct bolt_engine_options options, bool drafter,
                                       struct bolt_error *e)
{
	struct bolt_engine *engine = bolt_fit_plan(f, options, drafter, e);

	if (!engine || !engine->plan.absent_bytes || options.plan.context)
		return engine;
	options.plan.context = MIN(engine->model->shape.context, WORKING_CONTEXT);
	struct bolt_engine *longer = bolt_fit_plan(f, options, drafter, e);
	bolt_engine_close(longer ? engine : NULL);
	return longer ? longer : engine;
}

json_t *bolt_fit_describe(const struct bolt_fit *f, struct bolt_error *e)
{
	static const uint32_t usual_slots[] = { 1, 4, 16 };
	const bool card = f->setup.device == BOLT_DEVICE_CUDA, asked = f->setup.plan.sequences;
	json_t *choices = json_array(), *record = NULL;
	struct bolt_engine *best = NULL;

	for (int i = 0; i < 4; i++) {
		struct bolt_engine_options options = f->setup;
		const bool drafter = i % 2, named = *f->drafter && !bolt_draft_is(&options, "auto");
		options.eight_bit_cache = i / 2;
		if (options.eight_bit_cache ? !card && !f->setup.eight_bit_cache : f->setup.eight_bit_cache)
			continue;
		struct bolt_engine *engine =
		        (drafter ? !*f->drafter : named) ? NULL : plan_choice(f, options, drafter, e);
		for (size_t s = 0; engine && s < (asked ? 1 : LEN(usual_slots)); s++)
			json_array_append_new(choices,
			                      choice_for(engine, asked ? options.plan.sequences : usual_slots[s]));
		const bool better = engine && (!best || merit_of(engine) > merit_of(best));
		bolt_engine_close(better ? best : engine);
		best = better ? engine : best;
	}
	if (best)
		json_object_set(record = summary_of(f, best), "choices", choices);
	json_decref(choices);
	bolt_engine_close(best);
	return record;
}
