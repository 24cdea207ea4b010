/* Pages come from the bottom of the pool and states from the top, so that single pages do not break up the long runs.
 */
#include "engine/sequence.h"

#include <stdlib.h>

int bolt_pool_open(struct bolt_pool *pool, const struct bolt_plan *plan, struct bolt_device *device,
                   struct bolt_error *e)
{
	*pool = (struct bolt_pool){ plan, device, .free_units = plan->units };
	if (!(pool->taken = bolt_alloc(plan->units, sizeof *pool->taken, e)))
		return -1;
	return (pool->buffer = device->ops->alloc(device, plan->units * plan->unit_bytes, e)) ? 0 : -1;
}

void bolt_pool_close(struct bolt_pool *pool)
{
	free(pool->taken);
}

static void mark(struct bolt_pool *pool, size_t first, size_t count, bool taken)
{
	memset(pool->taken + first, taken, count);
	pool->free_units += taken ? -count : count;
	pool->lowest_free = MIN(pool->lowest_free, first);
}

static bool take_state(struct bolt_pool *pool, struct bolt_sequence *s)
{
	size_t wanted = pool->plan->state_units, first = pool->plan->units;

	for (size_t run = 0; run < wanted; run = pool->taken[--first] ? 0 : run + 1)
		if (first == 0)
			return false;
	mark(pool, first, wanted, true);
	s->has_state = true;
	s->state = first * pool->plan->unit_bytes;
	pool->device->ops->zero(pool->device, pool->buffer, s->state, pool->plan->snapshot_bytes);
	return true;
}

static size_t filled_pages(const struct bolt_sequence *s)
{
	return howmany(s->tokens.count, BOLT_PAGE_TOKENS);
}

static void unpark(struct bolt_pool *pool, struct bolt_sequence *s)
{
	const struct bolt_ops *ops = pool->device->ops;
	const size_t unit = pool->plan->unit_bytes, state = pool->plan->state_units * unit;

	ops->write(pool->device, pool->buffer, s->state, s->parked, state);
	for (size_t i = 0; i < filled_pages(s); i++)
		ops->write(pool->device, pool->buffer, s->pages.data[i] * unit, s->parked + state + i * unit, unit);
	free(s->parked);
	s->parked = NULL;
}

bool bolt_sequence_reserve(struct bolt_pool *pool, struct bolt_sequence *s, size_t tokens)
{
	size_t more = MAX(howmany(MAX(tokens, s->tokens.count), BOLT_PAGE_TOKENS), s->pages.count) - s->pages.count;

	if (more + (s->has_state ? 0 : pool->plan->state_units) > pool->free_units ||
	    !bolt_ids_reserve(&s->pages, more) ||
	    !bolt_ids_reserve(&s->tokens, MAX(tokens, s->tokens.count) - s->tokens.count) ||
	    !bolt_ids_reserve(&s->drafts, pool->plan->limits.draft_rows) || (!s->has_state && !take_state(pool, s)))
		return false;
	for (; more; more--) {
		while (pool->taken[pool->lowest_free])
			pool->lowest_free++;
		mark(pool, pool->lowest_free, 1, true);
		bolt_ids_push(&s->pages, (int32_t)pool->lowest_free);
	}
	if (s->parked)
		unpark(pool, s);
	return true;
}

void bolt_sequence_keep(struct bolt_sequence *s, uint32_t n)
{
	bolt_ids_add(&s->tokens, s->drafts.data, n);
	s->unfolded = n;
	s->drafts.count = 0;
}

int bolt_sequence_snapshot(struct bolt_pool *pool, struct bolt_sequence *s, struct bolt_error *e)
{
	if (!s->snapshot && !(s->snapshot = bolt_alloc(pool->plan->snapshot_bytes, 1, e)))
		return -1;
	int status = pool->device->ops->read(pool->device, s->snapshot, pool->buffer, s->state,
	                                     pool->plan->snapshot_bytes, e);
	s->snapshot_at = status == 0 ? s->tokens.count : 0;
	return status;
}

static void keep_pages(struct bolt_pool *pool, struct bolt_sequence *s, size_t tokens)
{
	while (s->pages.count > howmany(tokens, BOLT_PAGE_TOKENS))
		mark(pool, (size_t)s->pages.data[--s->pages.count], 1, false);
}

void bolt_sequence_rewind(struct bolt_pool *pool, struct bolt_sequence *s, size_t tokens)
{
	const struct bolt_ops *ops = pool->device->ops;

	s->drafts.count = 0;
	if (tokens >= s->tokens.count)
		return;
	if (s->snapshot_at > tokens)
		s->snapshot_at = 0;
	/* A model with attention alone can go back to any token. */
	s->tokens.count = pool->plan->snapshot_bytes ? s->snapshot_at : tokens;
	s->unfolded = 0;
	keep_pages(pool, s, s->tokens.count);
	if (s->parked && s->snapshot_at)
		memcpy(s->parked, s->snapshot, pool->plan->snapshot_bytes);
	else if (s->parked)
		memset(s->parked, 0, pool->plan->snapshot_bytes);
	else if (s->snapshot_at)
		ops->write(pool->device, pool->buffer, s->state, s->snapshot, pool->plan->snapshot_bytes);
	else
		ops->zero(pool->device, pool->buffer, s->state, pool->plan->snapshot_bytes);
}

static void leave_pool(struct bolt_pool *pool, struct bolt_sequence *s)
{
	keep_pages(pool, s, 0);
	if (s->has_state)
		mark(pool, s->state / pool->plan->unit_bytes, pool->plan->state_units, false);
	s->has_state = false;
}

int bolt_sequence_park(struct bolt_pool *pool, struct bolt_sequence *s, struct bolt_error *e)
{
	const struct bolt_ops *ops = pool->device->ops;
	const size_t unit = pool->plan->unit_bytes, state = pool->plan->state_units * unit;

	if (ops == &bolt_cpu_ops) {
		bolt_sequence_release(pool, s);
		return 0;
	}
	char *copy = bolt_alloc(state + filled_pages(s) * unit, 1, e);
	int status = copy ? ops->read(pool->device, copy, pool->buffer, s->state, state, e) : -1;
	for (size_t i = 0; status == 0 && i < filled_pages(s); i++)
		status = ops->read(pool->device, copy + state + i * unit, pool->buffer, s->pages.data[i] * unit, unit,
		                   e);
	if (status < 0) {
		free(copy);
		return -1;
	}
	s->parked = copy;
	leave_pool(pool, s);
	return 0;
}

void bolt_sequence_release(struct bolt_pool *pool, struct bolt_sequence *s)
{
	leave_pool(pool, s);
	free(s->parked);
	bolt_ids_free(&s->tokens);
	bolt_ids_free(&s->drafts);
	bolt_ids_free(&s->pages);
	free(s->snapshot);
	*s = (struct bolt_sequence){ 0 };
}
