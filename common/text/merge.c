/*
 * The parts of a piece form a linked list, and a tournament tree over their positions knows the next pair to join: the
 * lowest rank, and of equals the leftmost.  A megabyte of one letter thus costs little more for each byte than a word.
 */
#include "text/merge.h"

#include <stdlib.h>

#define NO_MERGE UINT64_MAX

struct bolt_merge_part {
	int32_t id;
	uint32_t before, after;
};

void bolt_merger_free(struct bolt_merger *m)
{
	free(m->parts);
	free(m->tree);
	*m = (struct bolt_merger){ 0 };
}

static int reserve(struct bolt_merger *m, size_t size, struct bolt_error *e)
{
	if (size <= m->room)
		return 0;
	bolt_merger_free(m);
	size += 256;
	if (!(m->parts = bolt_alloc(size, sizeof *m->parts, e)) ||
	    !(m->tree = bolt_alloc(2 * size, sizeof *m->tree, e)))
		return -1;
	m->room = size;
	return 0;
}

/* The rank, then the position, of joining a part to the next. */
static uint64_t pair_at(const struct bolt_merger *m, const struct bolt_vocab *v, size_t size, uint32_t at)
{
	uint32_t after = m->parts[at].after;
	int32_t rank = after < size ? bolt_vocab_rank(v, m->parts[at].id, m->parts[after].id) : -1;

	return rank < 0 ? NO_MERGE : (uint64_t)rank << 32 | at;
}

static void enter(uint64_t *tree, size_t leaf, uint64_t pair)
{
	for (; leaf && tree[leaf] != pair; leaf /= 2) {
		tree[leaf] = pair;
		pair = MIN(pair, tree[leaf ^ 1]);
	}
}

static void join_all(struct bolt_merger *m, const struct bolt_vocab *v, size_t size)
{
	struct bolt_merge_part *parts = m->parts;
	uint64_t *tree = m->tree;

	for (uint32_t at = 0; at < size; at++)
		tree[size + at] = pair_at(m, v, size, at);
	for (size_t node = size - 1; node; node--)
		tree[node] = MIN(tree[2 * node], tree[2 * node + 1]);
	while (tree[1] != NO_MERGE) {
		uint32_t at = (uint32_t)tree[1], gone = parts[at].after;
		parts[at].id = v->merged[tree[1] >> 32];
		parts[at].after = parts[gone].after;
		parts[parts[at].after].before = at;
		uint64_t right = pair_at(m, v, size, at), left = at ? pair_at(m, v, size, parts[at].before) : NO_MERGE;
		enter(tree, size + gone, NO_MERGE);
		if (at)
			enter(tree, size + parts[at].before, left);
		enter(tree, size + at, right);
	}
}

int bolt_merge(struct bolt_merger *m, const struct bolt_vocab *v, struct bolt_ids *ids, struct bolt_str piece,
               struct bolt_error *e)
{
	int32_t whole = piece.size == 1   ? v->of_byte[(uint8_t)*piece.data]
	                : v->whole_pieces ? bolt_vocab_find(v, piece, false)
	                                  : -1;

	if (whole >= 0) {
		bolt_ids_push(ids, whole);
		return 0;
	}
	if (reserve(m, piece.size + 1, e) < 0)
		return -1;
	for (uint32_t at = 0; at < piece.size; at++) {
		m->parts[at] = (struct bolt_merge_part){ v->of_byte[(uint8_t)piece.data[at]], at - 1, at + 1 };
		if (m->parts[at].id < 0)
			return bolt_fail(e, "this model's vocabulary has no token for byte 0x%02x",
			                 (uint8_t)piece.data[at]);
	}
	join_all(m, v, piece.size);
	for (size_t at = 0; at < piece.size; at = m->parts[at].after)
		bolt_ids_push(ids, m->parts[at].id);
	return 0;
}
