#include "engine/engine.h"

#include <err.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/executor_selection.h"
#include "engine/self_check.h"
#include "format/hub.h"

static int open_files(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_engine_options *o = &engine->options;

	if (!(engine->store = o->store ? o->store : bolt_open_named(o->model, e)) ||
	    !(engine->model = bolt_model_open(engine->store, o->eight_bit_cache, e)) ||
	    !(engine->vocab = bolt_vocab_read(engine->store, e)))
		return -1;
	if (engine->vocab->size > engine->model->shape.vocab)
		return bolt_fail(e, "%s: the tokenizer has %u tokens, and the model only %u", engine->store->path,
		                 engine->vocab->size, engine->model->shape.vocab);
	if (bolt_viewing_open(&engine->viewing, engine->store, engine->model->shape.hidden, o->vision,
	                      (struct bolt_gallery_options){ .prune = o->prune, .remote = o->remote }, e) < 0)
		return -1;
	engine->model->vision = engine->viewing.vision;
	return 0;
}

struct bolt_engine *bolt_engine_open(const struct bolt_engine_options *options, struct bolt_error *e)
{
	struct bolt_engine *engine = bolt_alloc(1, sizeof *engine, e);
	double start = bolt_now();

	if (!engine)
		return NULL;
	engine->options = *options;
	if (open_files(engine, e) < 0 || bolt_engine_choose(engine, e) < 0) {
		bolt_engine_close(engine);
		return NULL;
	}
	engine->viewing.gallery.options.context = engine->plan.context;
	engine->load_seconds = bolt_now() - start;
	return engine;
}

void bolt_engine_close(struct bolt_engine *engine)
{
	if (!engine)
		return;
	free(engine->spans);
	free(engine->sequences);
	free(engine->ids);
	free(engine->tokens);
	free(engine->embeddings);
	free(engine->picks);
	free(engine->draws);
	for (size_t i = 0; i < LEN(engine->in_flight); i++) {
		free(engine->in_flight[i].spans);
		free((void *)engine->in_flight[i].sequences);
		free(engine->in_flight[i].ids);
	}
	free(engine->links);
	free(engine->sampled);
	bolt_drafting_close(engine->drafting);
	bolt_pool_close(&engine->pool);
	if (engine->device)
		engine->ops->close(engine->device);
	bolt_viewing_close(&engine->viewing);
	bolt_vocab_free(engine->vocab);
	bolt_engine_drop_drafter(engine);
	bolt_model_close(engine->model);
	if (!engine->options.store)
		bolt_store_close(engine->store);
	free(engine);
}

static int allocate_pipeline(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_limits *limits = &engine->plan.limits;

	for (struct bolt_pass_record *p = engine->in_flight; p < engine->in_flight + LEN(engine->in_flight); p++)
		if (!(p->spans = bolt_alloc(limits->spans, sizeof *p->spans, e)) ||
		    !(p->sequences = (struct bolt_sequence **)bolt_alloc(limits->spans, sizeof *p->sequences, e)) ||
		    !(p->ids = bolt_alloc(limits->rows, sizeof *p->ids, e)))
			return -1;
	engine->links = bolt_alloc(limits->spans, sizeof *engine->links, e);
	engine->sampled = bolt_alloc(engine->plan.picks, sizeof *engine->sampled, e);
	return engine->links && engine->sampled ? 0 : -1;
}

static int allocate(struct bolt_engine *engine, struct bolt_error *e)
{
	const struct bolt_plan *plan = &engine->plan;
	struct bolt_device *device = engine->device;
	struct bolt_forward *f = &engine->forward;

	*f = (struct bolt_forward){ engine->model, device, &plan->limits, .logits.stride = plan->limits.vocab };
	if (!(f->work = device->ops->alloc(device, plan->work_bytes, e)) ||
	    !(f->logits.buffer = device->ops->alloc(device, plan->logit_bytes, e)) ||
	    bolt_pool_open(&engine->pool, plan, device, e) < 0 ||
	    !(engine->spans = bolt_alloc(plan->limits.spans, sizeof *engine->spans, e)) ||
	    !(engine->sequences = bolt_alloc(plan->limits.spans, sizeof(struct bolt_sequence *), e)) ||
	    !(engine->ids = bolt_alloc(plan->limits.rows, sizeof *engine->ids, e)) ||
	    (engine->model->vision &&
	     !(engine->embeddings = bolt_alloc(plan->limits.rows, plan->limits.hidden * sizeof(float), e))) ||
	    !(engine->tokens = bolt_alloc(plan->limits.rows, sizeof *engine->tokens, e)) ||
	    !(engine->picks = bolt_alloc(plan->picks, sizeof *engine->picks, e)) ||
	    !(engine->draws = bolt_alloc(plan->picks, sizeof *engine->draws, e)) || allocate_pipeline(engine, e) < 0 ||
	    (plan->drafters && !(engine->drafting = bolt_drafting_open(plan, f, engine->pool.buffer, e))))
		return -1;
	engine->batch = (struct bolt_batch){
		.spans = engine->spans,
		.tokens = engine->tokens,
		.embeddings = engine->embeddings,
		.picks = engine->picks,
		.pool = engine->pool.buffer,
		.page_bytes = plan->unit_bytes,
		.ids = engine->drafting ? engine->drafting->pass.proposals : NULL,
	};
	return 0;
}

static void announce(const struct bolt_engine *engine)
{
	const struct bolt_plan *plan = &engine->plan;
	const char *reason = engine->passed_over.text;

	if (!bolt_engine_on_card(engine) && engine->options.device == BOLT_DEVICE_AUTO)
		warnx("running on the CPU (%s kernels, %u thread%s)%s%s", engine->device->variant, plan->limits.threads,
		      plan->limits.threads == 1 ? "" : "s", *reason ? ": " : "", reason);
	if (plan->absent_bytes && plan->own_memory)
		warnx("%s: %.2f GiB of experts do not fit, and stay in system memory, which is slower",
		      engine->card.name, GIB(plan->absent_bytes));
	if (engine->drafter_left_out)
		warnx("the drafter beside the model is not used, for want of memory");
	size_t room = plan->own_memory ? bolt_machine_memory() : 0;
	if (plan->absent_bytes > room)
		warnx("memory is %.2f GiB short, so some experts will be read from disk, which is slow",
		      GIB(plan->absent_bytes - room));
}

int bolt_engine_load(struct bolt_engine *engine, struct bolt_error *e)
{
	const enum bolt_pages pages = !bolt_engine_on_card(engine) ? BOLT_KEEP_PAGES
	                              : engine->card.unified       ? BOLT_EVICT_PAGES
	                                                           : BOLT_UNMAP_PAGES;
	double start = bolt_now();

	if (engine->device)
		return 0;
	if (bolt_engine_on_card(engine) && bolt_self_check(engine->ops, &engine->plan.limits, engine->model, e) < 0)
		return bolt_fail_in(e, "%s", engine->card.name);
	if (!(engine->device = engine->ops->open(&engine->plan.limits, engine->options.kernels, e)) ||
	    allocate(engine, e) < 0)
		return -1;
	announce(engine);
	int status = bolt_model_place(engine->model, engine->device, engine->plan.weights, pages, e);
	if (status == 0)
		status = bolt_engine_select_executors(engine, e);
	engine->load_seconds += bolt_now() - start;
	return status;
}

struct bolt_timing bolt_engine_timing(const struct bolt_engine *engine)
{
	return (struct bolt_timing){ engine->store->path, engine->ops->name, engine->device->variant,
		                     engine->plan.limits.threads, engine->load_seconds };
}

uint32_t bolt_engine_add(struct bolt_engine *engine, struct bolt_sequence *s, const int32_t *ids, uint32_t rows,
                         enum bolt_role role, uint32_t picks)
{
	struct bolt_batch *b = &engine->batch;

	engine->sequences[b->span_count] = s;
	engine->spans[b->span_count++] = (struct bolt_span){
		.first = b->rows,
		.rows = rows,
		.position = bolt_sequence_get_next_position(s),
		.kept = s->in_flight.link ? s->in_flight.draft_row_count : s->unfolded,
		.role = role,
		.state = s->state,
		.pages = (const uint32_t *)s->pages.data,
		.link = s->in_flight.link,
	};
	if (engine->drafting)
		bolt_drafting_follow(engine->drafting, &engine->spans[b->span_count - 1], s->horizon);
	for (uint32_t i = 0; i < rows; i++, b->rows++)
		engine->tokens[b->rows] = engine->ids[b->rows] = ids[i];
	for (uint32_t row = b->rows - picks; row < b->rows; row++)
		engine->picks[b->pick_count++] = row;
	return b->pick_count - picks;
}

void bolt_engine_show(struct bolt_engine *engine, struct bolt_media *media)
{
	const struct bolt_span *span = &engine->spans[engine->batch.span_count - 1];

	engine->embedding_count +=
	        bolt_media_unstamp(media, engine->tokens + span->first, span->position, span->rows,
	                           engine->embeddings + engine->embedding_count * engine->plan.limits.hidden);
}

double bolt_engine_look(struct bolt_engine *engine, struct bolt_medium *m, struct bolt_error *e)
{
	const struct bolt_vision_pass pass = { engine->model->vision, engine->device, engine->forward.work,
		                               engine->plan.work_bytes, engine->plan.limits.rows };

	return bolt_viewing_step(&engine->viewing, &pass, engine->plan.vision_bytes, m, e);
}

int bolt_engine_read_logits(const struct bolt_engine *engine, float *to, uint32_t row, struct bolt_error *e)
{
	size_t bytes = engine->plan.limits.vocab * sizeof *to;

	return engine->ops->read(engine->device, to, engine->forward.logits.buffer, row * bytes, bytes, e);
}
