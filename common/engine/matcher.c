#include "engine/matcher.h"

#include "engine/media.h"

enum {
	GRAM = 3,
	LONG_MATCH = 8,     /* not worth bettering, and trusted as a place to come back to */
	LONGEST_MATCH = 64, /* that a search measures */
	MOST_PLACES = 16,   /* that it takes from a chain */
	NEARBY = 256,       /* tokens after a broken match, among which even one equal token counts */
	MEMORY = 48,        /* of a rate, in trials */
};

void bolt_rate_note(struct bolt_rate *r, bool hit)
{
	r->weight = MIN(r->weight + 1, MEMORY);
	r->value += ((float)hit - r->value) / (float)r->weight;
}

static size_t class_of(size_t matched)
{
	static const size_t least[BOLT_MATCH_CLASSES] = { 1, 2, 3, 4, 6, 8, 12, 16, 32 };
	size_t class = BOLT_MATCH_CLASSES - 1;

	while (class && matched < least[class])
		class--;
	return class;
}

static size_t chain_of(const struct bolt_matcher *m, const int32_t *end)
{
	return bolt_mix((uint64_t)end[-3] << 42 ^ (uint64_t)end[-2] << 21 ^ (uint64_t)end[-1]) & (m->newest.count - 1);
}

/* Of every place that has a token after it. */
static void update_chains(struct bolt_matcher *m)
{
	if (m->text->count > m->newest.count) {
		size_t count = 1024;
		while (count < 2 * m->text->count)
			count *= 2;
		m->newest.count = m->older.count = 0;
		if (!bolt_ids_reserve(&m->newest, count) || !bolt_ids_reserve(&m->older, count))
			return;
		m->newest.count = count;
		memset(m->newest.data, 0, count * sizeof *m->newest.data);
	}
	for (size_t at = m->older.count; at < m->text->count; at++) {
		int32_t none = 0, *newest = at < GRAM ? &none : &m->newest.data[chain_of(m, m->text->data + at)];
		m->older.data[m->older.count++] = *newest;
		*newest = (int32_t)at;
	}
}

static void consider(struct bolt_matcher *m, size_t next)
{
	const int32_t *text = m->text->data + next, *history = m->history->data + m->history->count;
	const size_t most = MIN(MIN(next, m->history->count), LONGEST_MATCH);
	size_t matched = 0;

	while (matched < most && *--text == *--history)
		matched++;
	if (matched > m->matched) {
		m->next = next;
		m->matched = matched;
	}
}

/* Of equal matches, the first after the break wins, and then the latest. */
static void search(struct bolt_matcher *m)
{
	for (size_t next = m->resume; next < MIN(m->resume + NEARBY, m->text->count); next++)
		consider(m, next);
	update_chains(m);
	if (m->history->count < GRAM || m->newest.count == 0)
		return;
	size_t next = (size_t)m->newest.data[chain_of(m, m->history->data + m->history->count)];
	for (size_t i = 0; next && i < MOST_PLACES; i++, next = (size_t)m->older.data[next])
		consider(m, next);
}

void bolt_matcher_start(struct bolt_matcher *m, const struct bolt_ids *text, const struct bolt_ids *history)
{
	static const float copied[] = { 0.1f, 0.2f, 0.35f, 0.5f, 0.65f, 0.75f, 0.85f, 0.92f, 0.97f },
	                   predicted[] = { 0.2f, 0.4f, 0.6f, 0.75f, 0.85f, 0.93f, 0.96f, 0.98f, 0.99f };

	*m = (struct bolt_matcher){ text, history };
	for (size_t i = 0; i < LEN(m->rates); i++)
		m->rates[i] = (struct bolt_rate){ text == history ? copied[i] : predicted[i], 4 };
	if (text == history)
		search(m);
	else
		bolt_matcher_restart(m);
}

void bolt_matcher_free(struct bolt_matcher *m)
{
	bolt_ids_free(&m->newest);
	bolt_ids_free(&m->older);
}

void bolt_matcher_restart(struct bolt_matcher *m)
{
	m->next = m->resume = 0;
	m->matched = m->text->count ? LONG_MATCH : 0;
}

void bolt_matcher_advance(struct bolt_matcher *m)
{
	if (m->matched) {
		const bool hit = m->text->data[m->next] == m->history->data[m->history->count - 1];
		bolt_rate_note(&m->rates[class_of(m->matched)], hit);
		m->resume = m->matched >= LONG_MATCH ? m->next : m->resume;
		m->matched = hit && ++m->next < m->text->count ? m->matched + 1 : 0;
	}
	if (m->matched < LONG_MATCH)
		search(m);
}

/* A copy that reaches the end of the history goes on with itself. */
void bolt_matcher_offer(const struct bolt_matcher *m, struct bolt_offer *offer, uint32_t most)
{
	const size_t left = m->text->count - m->next;
	float chance = 1;

	offer->count = !m->matched ? 0 : m->text == m->history ? most : (uint32_t)MIN(most, left);
	for (size_t i = 0; i < offer->count; i++) {
		offer->ids[i] = i < left ? m->text->data[m->next + i] : offer->ids[i - left];
		if (offer->ids[i] >= BOLT_FIRST_STAMP)
			offer->count = (uint32_t)i;
		offer->chances[i] = chance *= m->rates[class_of(m->matched + i)].value;
	}
}
