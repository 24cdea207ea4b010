#include "engine/policy.h"

/* About 4.3 tokens a round, which is what NVIDIA reports. */
static const float usual_depths[BOLT_SLOTS] = { 0.84f, 0.82f, 0.8f, 0.79f, 0.78f, 0.77f, 0.76f };

/* In plain passes.  So a drafter that never pays costs one part in a hundred. */
static const double first_credit = 0.5, credit_per_round = 0.01, most_credit = 10;

enum { MOST_ROUNDS_UNCHECKED = 100 }; /* without a plain pass to compare them with */

void bolt_policy_start(struct bolt_policy *p, bool on_card, uint32_t most_drafts, uint32_t most_drafters)
{
	*p = (struct bolt_policy){
		most_drafts,
		most_drafters,
		.per_row = on_card ? 0.06 : 0.2,
		.first_drafter = on_card ? 0.3 : 0.2,
		.per_drafter = on_card ? 0.05 : 0.4,
		.credit = first_credit,
		.unchecked = MOST_ROUNDS_UNCHECKED,
	};
	for (size_t i = 0; i < BOLT_COST_CLASSES; i++)
		p->corrections[0][i] = p->corrections[1][i] = 1;
	for (size_t i = 0; i < BOLT_SLOTS; i++)
		p->depths[i] = (struct bolt_rate){ usual_depths[i], 8 };
}

/* Costs rise in steps, after a multiple of a kernel's tile.  Two classes to a doubling end at 2, 3, 4, 6, 8, 12... */
static size_t class_of(size_t rows)
{
	size_t class = 0;

	for (rows--; rows > 3; rows /= 2)
		class += 2;
	return MIN(class + rows, BOLT_COST_CLASSES - 1);
}

static double cost(const struct bolt_policy *p, size_t rows, size_t drafters)
{
	const double drafting = drafters ? p->first_drafter + p->per_drafter * (double)drafters : 0;

	return (1 + p->per_row * (double)(rows - 1) + drafting) * p->corrections[drafters > 0][class_of(rows)];
}

float bolt_offer_worth(const struct bolt_offer *offer)
{
	float worth = 0;

	for (size_t i = 0; i < offer->count && offer->chances[i] > 0.2f; i++)
		worth += offer->chances[i];
	return worth;
}

/* The chance of a bid's next draft; -1 if it has no more. */
static float next_chance(const struct bolt_bid *b, const struct bolt_offer *drafter)
{
	const struct bolt_offer *offer = b->from_drafter ? drafter : &b->offer;

	return b->count < MIN(offer->count, b->room) ? offer->chances[b->count] : -1;
}

struct outcome {
	double speed;
	size_t drafts, drafters;
};

/* Takes up to `most` drafts, the likeliest first, and returns the best point at which to have stopped. */
static struct outcome take_drafts(const struct bolt_policy *p, struct bolt_bid *bids, size_t count,
                                  const struct bolt_offer *drafter, size_t most)
{
	struct outcome now = { (double)count / cost(p, count, 0) }, best = now;
	const float worth = bolt_offer_worth(drafter);
	double tokens = (double)count;

	for (size_t i = 0, drafters = 0; i < count; i++) {
		bids[i].count = 0;
		bids[i].from_drafter = drafters < p->most_drafters && worth > bolt_offer_worth(&bids[i].offer);
		drafters += bids[i].from_drafter;
	}
	while (now.drafts < most) {
		struct bolt_bid *likeliest = bids;
		for (struct bolt_bid *b = bids; b < bids + count; b++)
			likeliest = next_chance(b, drafter) > next_chance(likeliest, drafter) ? b : likeliest;
		if (next_chance(likeliest, drafter) < 0)
			break;
		tokens += next_chance(likeliest, drafter);
		now.drafters += likeliest->from_drafter && likeliest->count == 0;
		likeliest->count++;
		now.speed = tokens / cost(p, count + ++now.drafts, now.drafters);
		best = now.speed > best.speed || p->reckless ? now : best;
	}
	return best;
}

static struct bolt_offer drafter_offer(const struct bolt_policy *p, bool hopeful)
{
	struct bolt_offer offer = { BOLT_SLOTS };
	float chance = 1;

	for (size_t i = 0; i < BOLT_SLOTS; i++)
		offer.chances[i] = chance *= hopeful ? fmaxf(p->depths[i].value, usual_depths[i]) : p->depths[i].value;
	return offer;
}

void bolt_policy_choose(const struct bolt_policy *p, struct bolt_bid *bids, size_t count)
{
	const struct bolt_offer offers[] = { { 0 }, drafter_offer(p, false), drafter_offer(p, true) };
	const size_t most = p->unchecked < MOST_ROUNDS_UNCHECKED || p->reckless ? p->most_drafts : 0;
	struct outcome best = { 0 };
	size_t chosen = 0;

	/* The drafter is scored only when it runs.  So while there is credit it gets a try, even against its record. */
	const bool may_draft = p->most_drafters && (p->credit > 0 || p->reckless);
	for (size_t i = 0; count && i < (may_draft ? LEN(offers) : 1) && best.drafters == 0; i++) {
		const struct outcome outcome = take_drafts(p, bids, count, &offers[i], most);
		if (outcome.speed > best.speed || p->reckless) {
			best = outcome;
			chosen = i;
		}
	}
	if (count)
		take_drafts(p, bids, count, &offers[chosen], best.drafts);
	for (size_t i = 0; i < count; i++)
		bids[i].from_drafter &= bids[i].count > 0;
}

/* A surprise goes partly to the pass's own class, and partly to the guesses that all classes share, which in time take
 * it all. */
static void learn_cost(struct bolt_policy *p, size_t rows, bool drafted, size_t drafters, double seconds)
{
	if (p->seconds == 0)
		p->seconds = seconds / cost(p, rows, drafters);

	/* One slow pass may be a neighbour's doing, and a class that it put out of favour would never be timed again.
	 */
	const double surprise = fmin(seconds / (p->seconds * cost(p, rows, drafters)), 1.5),
	             share = pow(surprise, 0.25);
	if (!drafted) {
		p->seconds *= share * share;
		return;
	}
	double *own = &p->corrections[drafters > 0][class_of(rows)];
	*own = pow(*own, 0.95) * share;
	p->per_row *= share;
	p->first_drafter *= drafters ? share : 1;
	p->per_drafter *= drafters ? share : 1;
}

void bolt_policy_learn(struct bolt_policy *p, const struct bolt_bid *bids, size_t count, size_t tokens, double seconds)
{
	size_t rows = count, drafters = 0;

	for (size_t i = 0; i < count; i++) {
		rows += bids[i].count;
		drafters += bids[i].from_drafter;
	}
	if (count == 0)
		return;
	p->credit += drafters ? (double)tokens / (double)count - cost(p, rows, drafters) / cost(p, count, 0) : 0;
	p->credit = fmin(p->credit + credit_per_round, most_credit);
	p->unchecked = rows == count ? 0 : p->unchecked + 1;
	if (seconds > 0)
		learn_cost(p, rows, rows > count, drafters, seconds);
}
