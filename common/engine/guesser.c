#include "engine/guesser.h"

void bolt_guesser_start(struct bolt_guesser *g, const struct bolt_ids *history, bool copies,
                        const struct bolt_ids *prediction)
{
	*g = (struct bolt_guesser){ .right = BOLT_SLOTS };
	if (copies)
		bolt_matcher_start(&g->matchers[BOLT_FROM_COPY], history, history);
	if (prediction && prediction->count)
		bolt_matcher_start(&g->matchers[BOLT_FROM_PREDICTION], prediction, history);
}

void bolt_guesser_free(struct bolt_guesser *g)
{
	for (size_t i = 0; i < LEN(g->matchers); i++)
		bolt_matcher_free(&g->matchers[i]);
}

void bolt_guesser_bid(const struct bolt_guesser *g, struct bolt_bid *bid, uint32_t room)
{
	*bid = (struct bolt_bid){ .room = room };
	for (const struct bolt_matcher *m = g->matchers; m < g->matchers + LEN(g->matchers); m++) {
		struct bolt_offer offer = { 0 };
		if (m->text)
			bolt_matcher_offer(m, &offer, room);
		if (offer.count && bolt_offer_worth(&offer) >= bolt_offer_worth(&bid->offer))
			bid->offer = offer;
	}
}

void bolt_guesser_expect(struct bolt_guesser *g, const int32_t proposed[BOLT_SLOTS])
{
	memcpy(g->proposed, proposed, sizeof g->proposed);
	g->right = 0;
}

void bolt_guesser_advance(struct bolt_guesser *g, struct bolt_policy *policy, int32_t token, bool ends_thinking)
{
	struct bolt_matcher *prediction = &g->matchers[BOLT_FROM_PREDICTION];

	for (size_t i = 0; i < LEN(g->matchers); i++)
		if (g->matchers[i].text)
			bolt_matcher_advance(&g->matchers[i]);
	if (ends_thinking && prediction->text)
		bolt_matcher_restart(prediction);
	if (g->right < BOLT_SLOTS) {
		bolt_rate_note(&policy->depths[g->right], token == g->proposed[g->right]);
		g->right = token == g->proposed[g->right] ? g->right + 1 : BOLT_SLOTS;
	}
}
