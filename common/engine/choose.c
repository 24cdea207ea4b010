/* Chooses the device, the drafter and the plan, from the options and the machine. */
#include "base/machine.h"
#include "engine/engine.h"
#include "format/hub.h"

/* Fills in what the request left open, if the plan succeeds. */
static int plan_with(struct bolt_engine *engine, uint32_t chunk, struct bolt_error *e)
{
	struct bolt_plan_request r = engine->options.plan;

	r.sequences = MAX(r.sequences, 1u);
	r.chunk = r.chunk ? r.chunk : chunk;
	r.threads = r.threads ? r.threads : MIN(bolt_machine_threads(), BOLT_MAX_THREADS);
	r.own_memory = bolt_engine_on_card(engine) && !engine->card.unified;
	if (r.own_memory)
		r.memory = r.memory ? MIN(r.memory, engine->card.memory) : engine->card.memory;
	else if (!r.memory)
		r.memory = bolt_machine_memory();
	if (bolt_plan_make(&engine->plan, engine->model, engine->ops, &r, e) < 0)
		return -1;
	engine->options.plan = r;
	return 0;
}

/* Experts in system memory cross to the card once for each chunk of a prompt, so then the chunk is made longer. */
static int plan_for_card(struct bolt_engine *engine, struct bolt_error *e)
{
	const uint32_t asked = engine->options.plan.chunk;

	if (engine->options.card)
		engine->card = *engine->options.card;
	if (!(engine->ops = bolt_cuda_find(engine->options.card ? NULL : &engine->card, e)))
		return -1;
	if (plan_with(engine, 1024, e) < 0)
		return bolt_fail_in(e, "%s", engine->card.name);
	if (GIB(engine->plan.absent_bytes) < 1 || asked)
		return 0;
	engine->options.plan.chunk = 0;
	return plan_with(engine, 2048, e) == 0 ? 0 : plan_with(engine, 1024, e);
}

static int choose_device(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_engine_options *o = &engine->options;

	*engine->passed_over.text = '\0';
	if (o->device == BOLT_DEVICE_CUDA || (o->device == BOLT_DEVICE_AUTO && o->eight_bit_cache))
		return plan_for_card(engine, e) == 0
		               ? 0
		               : bolt_fail_in(e, o->device ? "--device cuda" : "--cache 8 needs a GPU");
	if (o->device == BOLT_DEVICE_AUTO && !o->kernels && plan_for_card(engine, &engine->passed_over) == 0)
		return 0;
	engine->ops = &bolt_cpu_ops;
	if (bolt_cpu_repacks(o->kernels))
		bolt_model_repack(engine->model);
	return plan_with(engine, 512, e);
}

static int open_drafter(struct bolt_engine *engine, const char *path, struct bolt_error *e)
{
	struct bolt_drafter *d;

	if (!(engine->drafter_store = bolt_store_open(path, e)) ||
	    !(d = bolt_drafter_open(engine->drafter_store, &engine->model->shape, e)))
		return -1;
	bolt_model_attach(engine->model, d);
	return 0;
}

/* A drafter that nobody asked for must not cost the card, or push out experts that would otherwise all have fitted. */
static int try_drafter(struct bolt_engine *engine, struct bolt_plan_request asked, struct bolt_error *e)
{
	const struct bolt_engine without = *engine;
	char path[BOLT_PATH_MAX];

	if (!bolt_find_drafter(path, engine->store->path, &engine->model->shape))
		return 0;
	if (open_drafter(engine, path, e) < 0)
		return bolt_fail_in(e, "the drafter beside the model (--draft copy does without it)");
	engine->options.plan = asked;
	if (choose_device(engine, e) == 0 && engine->ops == without.ops &&
	    (!engine->plan.absent_bytes || (without.plan.absent_bytes && without.plan.own_memory)))
		return 0;
	bolt_engine_drop_drafter(engine);
	*engine = without;
	engine->drafter_left_out = true;
	return 0;
}

int bolt_engine_choose(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_engine_options *o = &engine->options;
	const struct bolt_plan_request asked = o->plan;
	char path[BOLT_PATH_MAX];

	if (!bolt_draft_is(o, "auto") && !bolt_draft_is(o, "copy") && !bolt_draft_is(o, "off") &&
	    (bolt_locate_model(path, o->draft, e) < 0 || open_drafter(engine, path, e) < 0))
		return -1;
	if (choose_device(engine, e) < 0)
		return -1;
	return bolt_draft_is(o, "auto") ? try_drafter(engine, asked, e) : 0;
}

void bolt_engine_drop_drafter(struct bolt_engine *engine)
{
	struct bolt_drafter *d = engine->model ? engine->model->drafter : NULL;

	if (d)
		bolt_model_attach(engine->model, NULL);
	bolt_drafter_close(d);
	bolt_store_close(engine->drafter_store);
	engine->drafter_store = NULL;
}
