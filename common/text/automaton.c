#include "text/automaton.h"

enum {
	MOST_PATHS = 512,
	MOST_DEPTH = 200,   /* of calls, of which JSON takes two for each level */
	MOST_VISITS = 8192, /* of nodes, for one symbol: a schema can lead round in a circle */
	KEY_BYTES = 128,    /* what jansson spends on a member, beside its name */
};

/* Stacks share their tails.  Frame 0 is the empty one. */
struct frame {
	uint32_t node, below, depth;
};

struct path {
	uint32_t node, frame; /* the node is a range */
};

struct paths {
	size_t count;
	struct path all[MOST_PATHS];
};

static struct frame frame_at(const struct bolt_automaton *a, uint32_t number)
{
	return ((const struct frame *)a->frames.data)[number];
}

static const struct path *paths_of(const struct bolt_automaton *a, const struct bolt_state *s)
{
	return (const struct path *)a->paths.data + s->first_path;
}

/* The number that a key has; or else `fresh`, which it then gets. */
static uint32_t number_of(json_t *numbers, const void *key, size_t size, size_t fresh)
{
	const json_t *known = json_object_getn(numbers, key, size);

	if (known)
		return (uint32_t)json_integer_value(known);
	json_object_setn_new_nocheck(numbers, key, size, json_integer((json_int_t)fresh));
	return (uint32_t)fresh;
}

static uint32_t add_frame(struct bolt_automaton *a, struct frame frame)
{
	const size_t fresh = a->frames.size / sizeof frame;
	const uint32_t number = number_of(a->frame_numbers, &frame, sizeof frame, fresh);

	if (number == fresh)
		bolt_text_add(&a->frames, &frame, sizeof frame);
	return a->frames.failed ? 0 : number;
}

static uint32_t add_state(struct bolt_automaton *a, const struct paths *p)
{
	const size_t fresh = a->states.size / sizeof(struct bolt_state), size = p->count * sizeof *p->all;
	const uint32_t number = number_of(a->state_numbers, p->all, size, fresh);

	if (number == fresh) {
		struct bolt_state s = { (uint32_t)(a->paths.size / sizeof *p->all), (uint32_t)p->count };
		memset(s.after, 0xff, sizeof s.after);
		bolt_text_add(&a->paths, p->all, size);
		bolt_text_add(&a->states, &s, sizeof s);
	}
	return a->states.failed || a->paths.failed ? BOLT_NO_WAY : number;
}

static void add_path(struct paths *to, struct path path)
{
	for (size_t i = 0; i < to->count; i++)
		if (to->all[i].node == path.node && to->all[i].frame == path.frame)
			return;
	if (to->count < MOST_PATHS)
		to->all[to->count++] = path;
}

static void expand(struct bolt_automaton *a, struct paths *to, struct path at, size_t choices)
{
	while (a->visits++ < MOST_VISITS) {
		const struct bolt_node *node = &a->nodes[at.node];
		const struct frame top = frame_at(a, at.frame);
		if (node->kind == BOLT_NODE_RANGE)
			add_path(to, at);
		if (node->kind == BOLT_NODE_EITHER && choices < MOST_DEPTH) {
			expand(a, to, (struct path){ node->other, at.frame }, choices + 1);
			at.node = node->next;
		} else if (node->kind == BOLT_NODE_CALL && top.depth < MOST_DEPTH) {
			at = (struct path){ node->other,
				            add_frame(a, (struct frame){ node->next, at.frame, top.depth + 1 }) };
		} else if (node->kind == BOLT_NODE_RETURN) {
			at = (struct path){ top.node, top.below };
		} else {
			return;
		}
	}
}

/* The answer also holds for the symbols round about that the same paths take. */
uint32_t bolt_automaton_try(struct bolt_automaton *a, uint32_t state, uint32_t symbol)
{
	const struct bolt_state *from = bolt_automaton_state(a, state);
	const struct path *paths = paths_of(a, from);
	uint32_t low = 0, high = BOLT_SYMBOL_COUNT - 1;
	struct paths to;

	to.count = a->visits = 0;
	for (const struct path *path = paths; path < paths + from->path_count; path++) {
		const struct bolt_node *node = &a->nodes[path->node];
		if (symbol < node->low) {
			high = MIN(high, node->low - 1u);
		} else if (symbol > node->high) {
			low = MAX(low, node->high + 1u);
		} else {
			low = MAX(low, node->low);
			high = MIN(high, node->high);
			expand(a, &to, (struct path){ node->next, path->frame }, 0);
		}
	}
	const uint32_t after = add_state(a, &to);
	while (low <= high)
		bolt_automaton_state(a, state)->after[low++] = after;
	return after;
}

/* With only the empty stack and the empty state. */
static bool start_empty(struct bolt_automaton *a, const struct bolt_node *nodes)
{
	*a = (struct bolt_automaton){ nodes, .state_numbers = json_object(), .frame_numbers = json_object() };
	add_frame(a, (struct frame){ 0 });
	add_state(a, &(struct paths){ 0 });
	return !a->frames.failed && !a->states.failed && !a->paths.failed;
}

int bolt_automaton_start(struct bolt_automaton *a, const struct bolt_grammar *g, uint32_t *state, struct bolt_error *e)
{
	struct paths first = { 0 };

	if (!start_empty(a, (const struct bolt_node *)g->nodes.data))
		return bolt_fail_memory(e);
	expand(a, &first, (struct path){ g->start }, 0);
	*state = add_state(a, &first);
	return *state != BOLT_NO_WAY ? 0 : first.count ? bolt_fail_memory(e) : bolt_fail(e, "no value fits the schema");
}

void bolt_automaton_free(struct bolt_automaton *a)
{
	bolt_text_free(&a->states);
	bolt_text_free(&a->paths);
	bolt_text_free(&a->frames);
	json_decref(a->state_numbers);
	json_decref(a->frame_numbers);
}

size_t bolt_automaton_bytes(const struct bolt_automaton *a)
{
	return a->states.size + 2 * a->paths.size + a->frames.size / sizeof(struct frame) * KEY_BYTES;
}

static uint32_t copy_stack(struct bolt_automaton *to, const struct bolt_automaton *from, uint32_t top)
{
	struct frame frame = frame_at(from, top);

	frame.below = frame.below ? copy_stack(to, from, frame.below) : 0;
	return add_frame(to, frame);
}

void bolt_automaton_keep(struct bolt_automaton *a, uint32_t *states, size_t count)
{
	struct bolt_automaton old = *a;

	if (!start_empty(a, old.nodes)) {
		bolt_automaton_free(a);
		*a = old;
		return;
	}
	for (size_t i = 0; i < count; i++) {
		const struct bolt_state *s = bolt_automaton_state(&old, states[i]);
		struct paths copy = { 0 };
		for (const struct path *path = paths_of(&old, s); copy.count < s->path_count; path++)
			copy.all[copy.count++] = (struct path){ path->node, copy_stack(a, &old, path->frame) };
		states[i] = add_state(a, &copy);
	}
	bolt_automaton_free(&old);
}
