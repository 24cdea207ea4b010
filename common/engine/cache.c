#include "engine/cache.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/machine.h"

enum { HUGE_PAGE = 2 << 20 };

static size_t state_bytes(const struct bolt_cache *c)
{
	return c->engine->plan.snapshot_bytes;
}

static size_t page_bytes(const struct bolt_cache *c)
{
	return c->engine->model->page_bytes;
}

static size_t pages_of(size_t tokens)
{
	return howmany(tokens, BOLT_PAGE_TOKENS);
}

/* A quarter of what the model leaves, but on a full machine still one conversation's last state. */
static size_t usual_memory(const struct bolt_engine *engine)
{
	const struct bolt_plan *plan = &engine->plan;
	const size_t available = bolt_machine_memory(),
	             taken = plan->own_memory ? plan->absent_bytes
	                                      : plan->limits.bytes - plan->units * plan->unit_bytes;

	return MAX(MIN((available - MIN(taken, available)) / 4, (size_t)16 << 30),
	           2 * plan->snapshot_bytes + ((size_t)256 << 20));
}

int bolt_cache_open(struct bolt_cache *c, struct bolt_engine *engine, struct bolt_cache_options options,
                    struct bolt_error *e)
{
	*c = (struct bolt_cache){ engine, options };
	c->options.memory = options.memory ? options.memory : usual_memory(engine);
	c->options.folder_bytes = options.folder_bytes ? options.folder_bytes : (size_t)16 << 30;
	return options.folder ? bolt_folder_open(c, e) : 0;
}

static void drop(struct bolt_cache *c, struct bolt_snapshot *s)
{
	for (struct bolt_snapshot **at = &c->snapshots; *at; at = &(*at)->next) {
		if (*at != s)
			continue;
		*at = s->next;
		break;
	}
	for (size_t i = 0; i < pages_of(s->tokens.count); i++) {
		if (!s->pages[i] || --s->pages[i]->users)
			continue;
		c->bytes -= page_bytes(c);
		free(s->pages[i]);
	}
	c->bytes -= s->state ? state_bytes(c) : 0;
	free(c->spare);
	c->spare = s->state;
	bolt_ids_free(&s->tokens);
	free(s);
}

static bool precedes(const struct bolt_snapshot *a, const struct bolt_snapshot *b)
{
	const size_t count = a->tokens.count;

	return count < b->tokens.count && a->tokens.data[count - 1] == b->tokens.data[count - 1] &&
	       memcmp(a->tokens.data, b->tokens.data, count * sizeof *a->tokens.data) == 0;
}

static struct bolt_snapshot *parent_of(const struct bolt_cache *c, const struct bolt_snapshot *s)
{
	struct bolt_snapshot *parent = NULL;

	for (struct bolt_snapshot *other = c->snapshots; other; other = other->next)
		if ((!parent || other->tokens.count > parent->tokens.count) && precedes(other, s))
			parent = other;
	return parent;
}

static bool is_continued(const struct bolt_cache *c, const struct bolt_snapshot *s)
{
	const struct bolt_snapshot *other = c->snapshots;

	while (other && !precedes(s, other))
		other = other->next;
	return other;
}

/*
 * Greedy-Dual: the clock at its last use, plus the tokens that it saves.  The tip of a conversation counts them all.
 * So short requests push out each other before a long conversation, and an abandoned one still goes in the end.
 */
static double rank_of(const struct bolt_cache *c, const struct bolt_snapshot *s)
{
	const struct bolt_snapshot *parent = is_continued(c, s) ? parent_of(c, s) : NULL;

	return s->used + (double)(s->tokens.count - (parent ? parent->tokens.count : 0));
}

/* `s` is in the list, but has yet to take `bytes`.  False if it is itself the least. */
static bool make_room(struct bolt_cache *c, const struct bolt_snapshot *s, size_t bytes)
{
	while (c->bytes + bytes > c->options.memory) {
		struct bolt_snapshot *least = c->snapshots;
		double lowest = INFINITY;
		for (struct bolt_snapshot *other = c->snapshots; other; other = other->next) {
			const double rank = rank_of(c, other);
			least = rank <= lowest ? other : least;
			lowest = fmin(rank, lowest);
		}
		c->clock = fmax(c->clock, lowest);
		if (!least || least == s)
			return false;
		drop(c, least);
	}
	return true;
}

/* Returns the bytes that it still needs. */
static size_t share_pages(const struct bolt_cache *c, struct bolt_snapshot *s)
{
	size_t shared = 0;

	for (const struct bolt_snapshot *other = c->snapshots; other; other = other->next)
		for (size_t whole = bolt_ids_common(&other->tokens, &s->tokens) / BOLT_PAGE_TOKENS; shared < whole;
		     shared++)
			(s->pages[shared] = other->pages[shared])->users++;
	return state_bytes(c) + (pages_of(s->tokens.count) - shared) * page_bytes(c);
}

static bool copy_out(struct bolt_cache *c, struct bolt_snapshot *s, const struct bolt_sequence *from)
{
	const struct bolt_engine *engine = c->engine;
	struct bolt_error e;

	s->state = c->spare;
	c->spare = NULL;
	if (state_bytes(c) && !s->state &&
	    posix_memalign((void **)&s->state, state_bytes(c) < HUGE_PAGE ? 64 : HUGE_PAGE, state_bytes(c)) != 0)
		return false;
	c->bytes += state_bytes(c);
	if (state_bytes(c) >= HUGE_PAGE)
		madvise(s->state, state_bytes(c), MADV_HUGEPAGE);
	if (s->state &&
	    engine->ops->read(engine->device, s->state, engine->pool.buffer, from->state, state_bytes(c), &e) < 0)
		return false;
	for (size_t i = 0; i < pages_of(s->tokens.count); i++) {
		if (s->pages[i])
			continue;
		if (!(s->pages[i] = malloc(sizeof *s->pages[i] + page_bytes(c))))
			return false;
		s->pages[i]->users = 1;
		c->bytes += page_bytes(c);
		if (engine->ops->read(engine->device, s->pages[i]->bytes, engine->pool.buffer,
		                      from->pages.data[i] * engine->plan.unit_bytes, page_bytes(c), &e) < 0)
			return false;
	}
	return true;
}

/* The one just before it stays, since a client may send its last request again. */
static void drop_outdated(struct bolt_cache *c, const struct bolt_snapshot *s)
{
	const struct bolt_snapshot *parent = state_bytes(c) ? parent_of(c, s) : NULL;

	for (struct bolt_snapshot *other = c->snapshots, *next; other; other = next) {
		next = other->next;
		if (other != parent && (other->occasion == BOLT_PASSING || !state_bytes(c)) && precedes(other, s))
			drop(c, other);
	}
}

void bolt_cache_save(struct bolt_cache *c, const struct bolt_sequence *from, enum bolt_occasion occasion)
{
	const size_t count = from->tokens.count;
	struct bolt_snapshot *s = c->snapshots;

	while (s && !(s->tokens.count == count && bolt_ids_common(&s->tokens, &from->tokens) == count))
		s = s->next;
	if (s) {
		s->used = c->clock;
		s->occasion = MAX(s->occasion, occasion);
		return;
	}
	if (count == 0 || !(s = calloc(1, sizeof *s + pages_of(count) * sizeof(struct bolt_page *))))
		return;
	*s = (struct bolt_snapshot){ c->snapshots, .occasion = occasion, .used = c->clock };
	bolt_ids_add(&s->tokens, from->tokens.data, count);
	const size_t bytes = s->tokens.failed ? SIZE_MAX : share_pages(c, s);
	const bool filed = occasion == BOLT_SHARED && c->options.folder && !s->tokens.failed;
	bool kept = bytes <= c->options.memory && state_bytes(c) + pages_of(count) * page_bytes(c) <= c->options.memory;
	if (kept) {
		c->snapshots = s;
		drop_outdated(c, s);
		kept = make_room(c, s, bytes);
	}
	const bool copied = (kept || filed) && copy_out(c, s, from);
	if (copied && filed)
		bolt_folder_save(c, s);
	if (!copied || !kept)
		drop(c, s);
}

/* A model with attention alone can go back to any token. */
size_t bolt_cache_usable(const struct bolt_cache *c, const struct bolt_ids *saved, const struct bolt_ids *tokens)
{
	const size_t common = state_bytes(c) && saved->count > tokens->count ? 0 : bolt_ids_common(saved, tokens);

	return !state_bytes(c) || common == saved->count ? common : 0;
}

void bolt_cache_restore_state(struct bolt_cache *c, struct bolt_sequence *s, const void *state, struct bolt_ids tokens)
{
	if (state_bytes(c))
		c->engine->ops->write(c->engine->device, c->engine->pool.buffer, s->state, state, state_bytes(c));
	s->tokens.count = s->unfolded = 0;
	bolt_ids_add(&s->tokens, tokens.data, tokens.count);
}

void bolt_cache_restore_page(struct bolt_cache *c, struct bolt_sequence *s, size_t index, const void *bytes)
{
	const struct bolt_engine *engine = c->engine;

	engine->ops->write(engine->device, engine->pool.buffer, s->pages.data[index] * engine->plan.unit_bytes, bytes,
	                   page_bytes(c));
}

void bolt_cache_resume(struct bolt_cache *c, struct bolt_sequence *s, struct bolt_ids tokens)
{
	struct bolt_snapshot *best = NULL;
	size_t most = s->tokens.count;

	for (struct bolt_snapshot *each = c->snapshots; each; each = each->next) {
		const size_t usable = bolt_cache_usable(c, &each->tokens, &tokens);
		if (usable && usable == each->tokens.count) /* a new turn will go back to one of these */
			each->used = c->clock;
		best = usable > most ? each : best;
		most = MAX(usable, most);
	}
	if ((c->options.folder && bolt_folder_resume(c, s, tokens, most)) || !best)
		return;
	best->used = c->clock;
	bolt_cache_restore_state(c, s, best->state, (struct bolt_ids){ tokens.data, most });
	for (size_t i = 0; i < pages_of(most); i++)
		bolt_cache_restore_page(c, s, i, best->pages[i]->bytes);
}

size_t bolt_cache_overlap(const struct bolt_cache *c, struct bolt_ids tokens)
{
	size_t most = 0;

	for (const struct bolt_snapshot *s = c->snapshots; s; s = s->next) {
		const size_t common = bolt_ids_common(&s->tokens, &tokens);
		most = MAX(most, common);
	}
	return most;
}

/* The list has the newest first. */
void bolt_cache_close(struct bolt_cache *c)
{
	enum { MOST_FILED = 8 };
	const struct bolt_snapshot *s = c->snapshots;

	for (size_t i = 0; c->options.folder && s && i < MOST_FILED; i++, s = s->next)
		bolt_folder_save(c, s);
	while (c->snapshots)
		drop(c, c->snapshots);
	free(c->spare);
	bolt_folder_close(c);
}
