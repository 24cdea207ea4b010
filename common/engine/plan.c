#include "engine/plan.h"

#include "model/drafter_pass.h"

enum { LEAST_CONTEXT = 8192 }; /* rather than offer less than this unasked, experts are left out */

enum { MOST_DRAFTS = 128 }; /* in a pass: past that, rows are no longer cheap */

enum { VISION_SLACK = 256 << 20 }; /* its matrices are allocated one by one, and each is rounded up */

static size_t pages_for(size_t tokens)
{
	return howmany(tokens, BOLT_PAGE_TOKENS);
}

static void size_pass(struct bolt_plan *plan, const struct bolt_model *m, const struct bolt_plan_request *r,
                      uint32_t context)
{
	plan->reply_rows = MIN(r->sequences * MAX(r->draft_rows, 1u), r->sequences + MOST_DRAFTS);
	plan->drafters = m->drafter ? MIN(r->sequences, BOLT_MOST_DRAFTERS) : 0;
	plan->limits = (struct bolt_limits){
		.rows = MAX(r->chunk + plan->reply_rows, plan->drafters * BOLT_NODES),
		.spans = r->sequences,
		.draft_rows = r->draft_rows,
		.threads = r->threads,
		.pages = (uint32_t)MIN(r->sequences * pages_for(context), r->memory / plan->unit_bytes),
	};
	bolt_model_limits(m, &plan->limits);
	plan->picks = r->all_logits ? plan->limits.rows : MAX(plan->reply_rows, plan->drafters * BOLT_SLOTS);
	plan->work_bytes = bolt_forward_bytes(m, &plan->limits);
	plan->logit_bytes = (size_t)plan->picks * m->shape.vocab * sizeof(float);
	if (!m->drafter)
		return;
	plan->work_bytes =
	        MAX(plan->work_bytes, bolt_drafter_work_bytes(m->drafter, plan->limits.rows, plan->drafters));
	plan->tap_bytes = sizeof(float) * plan->limits.rows *
	                  bolt_stride_for((size_t)m->drafter->shape.tap_count * m->shape.hidden);
}

/* All but the experts and the pool. */
static size_t fixed_bytes(struct bolt_plan *plan, const struct bolt_ops *ops)
{
	plan->scratch_bytes = ops->scratch_bytes(&plan->limits);
	return ops->overhead + plan->weights.dense + plan->work_bytes + plan->tap_bytes + plan->logit_bytes +
	       plan->scratch_bytes + (plan->own_memory ? 0 : plan->snapshot_bytes);
}

int bolt_plan_make(struct bolt_plan *plan, const struct bolt_model *m, const struct bolt_ops *ops,
                   const struct bolt_plan_request *request, struct bolt_error *e)
{
	uint32_t most = request->context ? request->context : m->shape.context;
	uint32_t least = request->context ? most : MIN(most, LEAST_CONTEXT);

	if (most > m->shape.context)
		return bolt_fail(e, "a context of %u tokens is more than this model's %u", most, m->shape.context);
	*plan = (struct bolt_plan){
		.weights = bolt_model_bytes(m, ops),
		.snapshot_bytes = m->state_bytes,
		.own_memory = request->own_memory,
		.unit_bytes = MAX(m->page_bytes, (size_t)4096),
	};
	size_pass(plan, m, request, most);
	if (ops->submit) /* the token of a queued pass is a draft row */
		plan->limits.draft_rows = MAX(request->draft_rows, 1u);
	if (m->vision)
		plan->work_bytes = MAX(plan->work_bytes, bolt_vision_work_bytes(m->vision, ops, plan->limits.rows));
	if (ops->check(&plan->limits, e) < 0)
		return -1;
	plan->state_units = howmany(m->state_bytes + plan->limits.draft_rows * m->draft_row_bytes, plan->unit_bytes);

	size_t one = plan->state_units + pages_for(least);
	plan->limits.host_experts =
	        plan->weights.experts &&
	        fixed_bytes(plan, ops) + one * plan->unit_bytes + plan->weights.experts > request->memory;
	size_t needed = fixed_bytes(plan, ops) + one * plan->unit_bytes;
	if (needed > request->memory)
		return bolt_fail(
		        e, "too little memory: this model needs %.2f GiB with a context of %u, and %.2f are available",
		        GIB(needed), least, GIB(request->memory));

	/* First the pool gets enough for one sequence, then the experts what they need, then the pool what is left. */
	size_t spare = request->memory - needed;
	plan->absent_bytes = plan->weights.experts - MIN(spare, plan->weights.experts);
	plan->weights.experts -= plan->absent_bytes;
	plan->units = MIN(one + (spare - plan->weights.experts) / plan->unit_bytes,
	                  request->sequences * (plan->state_units + pages_for(most)));
	plan->context = (uint32_t)MIN(most, (plan->units - plan->state_units) * BOLT_PAGE_TOKENS);
	spare -= plan->weights.experts + (plan->units - one) * plan->unit_bytes;
	if (m->vision && (!ops->stage || bolt_vision_bytes(m->vision, ops) + VISION_SLACK <= spare))
		plan->vision_bytes = bolt_vision_bytes(m->vision, ops);
	plan->limits.bytes = plan->weights.dense + plan->weights.experts + plan->work_bytes + plan->tap_bytes +
	                     plan->logit_bytes + plan->units * plan->unit_bytes;
	return 0;
}
