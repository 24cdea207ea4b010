/*
 * IQ2_XXS.  At scale s, entry g costs eight weights x the sum s^2 |g|^2 - 2 s x.g, so of the entries of one length
 * only that with the largest x.g can win, at any scale.  There are few lengths: with those winners in hand, the best
 * entries and group scales for a block scale are found exactly.
 */
#include "convert/quantise.h"

enum { EIGHTS = 32, LENGTHS = 9 * 9 }; /* a length is known by its counts of 25s and of 43s */

static const float levels[] = { 8, 25, 43 };

struct winners {
	size_t count;
	float square[LENGTHS];
	float dot[LENGTHS][EIGHTS]; /* with the entry in its lowest eight bits */
};

struct choice {
	float scale, error;
	uint8_t step[8], entry[EIGHTS];
	float dots, squares; /* of the whole block, in units of its scale */
};

/* An odd number of negative weights cannot be stored, so the sign that costs least is then wrong. */
static void find_winners(struct winners *w, const float *x)
{
	float terms[8][3][EIGHTS], odd[EIGHTS] = { 0 };
	uint8_t slots[LENGTHS] = { 0 };

	for (size_t i = 0; i < 256; i++) {
		for (size_t level = 0; level < 3; level++)
			terms[i % 8][level][i / 8] = fabsf(x[i]) * levels[level];
		odd[i / 8] = x[i] < 0 ? 2 - odd[i / 8] : odd[i / 8];
	}
	w->count = 0;
	for (uint32_t entry = 0; entry < 256; entry++) {
		const float *term[8];
		size_t length = 0;
		float square = 0;
		for (size_t j = 0; j < 8; j++) {
			const size_t level = bolt_iq2_xxs_codebook[entry] >> 2 * j & 3;
			term[j] = terms[j][level];
			length += level == 2 ? 9 : level;
			square += levels[level] * levels[level];
		}
		if (!slots[length]) {
			memset(w->dot[w->count], 0, sizeof w->dot[0]);
			w->square[w->count] = square;
			slots[length] = (uint8_t)++w->count;
		}
		float *restrict best = w->dot[slots[length] - 1];
		for (size_t v = 0; v < EIGHTS; v++) {
			float dot = term[0][v], least = dot;
			for (size_t j = 1; j < 8; j++) {
				dot += term[j][v];
				least = MIN(least, term[j][v]);
			}
			dot = bolt_bits_float((bolt_float_bits(dot - odd[v] * least) & ~255u) | entry);
			best[v] = MAX(best[v], dot);
		}
	}
}

static float step_scale(size_t step)
{
	return (float)(2 * step + 1) / 8;
}

static void choose_steps(const struct winners *w, struct choice *c)
{
	float best[8];

	for (size_t step = 0; step < 16; step++) {
		const float s = c->scale * step_scale(step);
		float cost[EIGHTS];
		for (size_t v = 0; v < EIGHTS; v++)
			cost[v] = INFINITY;
		for (size_t i = 0; i < w->count; i++) {
			for (size_t v = 0; v < EIGHTS; v++) {
				const float own = s / 2 * w->square[i] - w->dot[i][v];
				cost[v] = MIN(cost[v], own);
			}
		}
		for (size_t g = 0; g < 8; g++) {
			const float sum = s * (cost[4 * g] + cost[4 * g + 1] + cost[4 * g + 2] + cost[4 * g + 3]);
			if (step == 0 || sum < best[g]) {
				best[g] = sum;
				c->step[g] = (uint8_t)step;
			}
		}
	}
}

/* Its error lacks the weights' own squares, which no choice changes. */
static struct choice choose(const struct winners *w, float scale)
{
	struct choice c = { scale };

	choose_steps(w, &c);
	for (size_t v = 0; v < EIGHTS; v++) {
		const float step = step_scale(c.step[v / 4]), half = scale * step / 2;
		size_t best = 0;
		for (size_t i = 1; i < w->count; i++)
			if (half * w->square[i] - w->dot[i][v] < half * w->square[best] - w->dot[best][v])
				best = i;
		c.entry[v] = (uint8_t)bolt_float_bits(w->dot[best][v]);
		c.dots += step * w->dot[best][v];
		c.squares += step * step * w->square[best];
	}
	c.error = -c.dots * c.dots / c.squares;
	return c;
}

static uint32_t signs_of(const float *x, uint32_t entry)
{
	uint32_t signs = 0, cheapest = 0;
	float least = INFINITY;

	for (uint32_t j = 0; j < 8; j++) {
		const float cost = fabsf(x[j]) * levels[bolt_iq2_xxs_codebook[entry] >> 2 * j & 3];
		signs |= (uint32_t)(x[j] < 0) << j;
		cheapest = cost < least ? j : cheapest;
		least = MIN(least, cost);
	}
	return (signs ^ (uint32_t)__builtin_parity(signs) << cheapest) & 0x7f;
}

void bolt_quantise_iq2_xxs(struct bolt_iq2_xxs *block, const float *x)
{
	struct winners w;
	float most = 0;

	for (size_t g = 0; g < 8; g++) {
		float sum = 0;
		for (size_t i = 0; i < 32; i++)
			sum += x[32 * g + i] * x[32 * g + i];
		most = MAX(most, sum);
	}
	find_winners(&w, x);

	const float guess = sqrtf(most / 32) / 20 / step_scale(15); /* 20 is about an entry's RMS */
	const struct choice low = choose(&w, guess * 0.92f), high = choose(&w, guess * 1.08f);
	const struct choice *better = low.error < high.error ? &low : &high;
	const struct choice c = choose(&w, better->dots / better->squares);
	block->scale = bolt_float_half(c.dots / c.squares);
	for (size_t g = 0; g < 8; g++) {
		block->group[g].signs = (uint32_t)c.step[g] << 28;
		for (size_t k = 0; k < 4; k++) {
			block->group[g].entry[k] = c.entry[4 * g + k];
			block->group[g].signs |= signs_of(x + 32 * g + 8 * k, c.entry[4 * g + k]) << 7 * k;
		}
	}
}
