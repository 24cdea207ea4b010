#include <stdlib.h>

#include "tests/kernels/rig.h"

enum { BOLT_VOCAB = 131072, MAX_TEST_VOCAB = BOLT_VOCAB + 4099 };

static uint32_t vocab;

struct ranked {
	double logit;
	int32_t token;
};

static int likeliest_first(const void *a, const void *b)
{
	const struct ranked *x = a, *y = b;

	return x->logit != y->logit ? (x->logit < y->logit) - (x->logit > y->logit) : x->token - y->token;
}

static void rank(struct ranked *r, const float *logits, const struct bolt_draw *d)
{
	for (int32_t t = 0; t < (int32_t)vocab; t++)
		r[t] = (struct ranked){ d->allowed && !(d->allowed[t / 8] >> t % 8 & 1) ? -INFINITY : logits[t], t };
	for (const struct bolt_adjustment *a = d->adjustments; a && a < d->adjustments + d->adjustment_count; a++)
		r[a->token].logit = r[a->token].logit * (logits[a->token] > 0 ? 1 / a->penalty : a->penalty) + a->bias;
	qsort(r, vocab, sizeof *r, likeliest_first);
}

/* The definition: sort, cut, add noise to every survivor. */
static int32_t reference_draw(const float *logits, const struct bolt_draw *d)
{
	const struct bolt_sampling *s = &d->sampling;
	size_t count = s->top_k ? MIN(s->top_k, vocab) : vocab;
	double total = 0, before = 0, best = -INFINITY;
	static struct ranked r[MAX_TEST_VOCAB];

	rank(r, logits, d);
	int32_t winner = r[0].token;
	for (size_t i = 0; s->temperature > 0 && i < count; i++)
		total += exp((r[i].logit - r[0].logit) / s->temperature);
	for (size_t i = 0; i < count && before < s->top_p * total; i++) {
		double weight = exp((r[i].logit - r[0].logit) / s->temperature);
		double score =
		        log(weight) -
		        log(-log(bolt_unit(bolt_draw_bits(bolt_draw_key(s->seed, d->position), (uint32_t)r[i].token))));
		if (weight >= s->min_p && score > best) {
			best = score;
			winner = r[i].token;
		}
		before += weight;
	}
	return winner;
}

static void sample(struct rig *rig, struct mirror logits, struct bolt_draw *draws, size_t count)
{
	struct bolt_error e;

	assert_ok(rig->ops->sample(rig->device, logits.device, draws, count, &e) == 0, e);
}

static void check_against_definition(struct rig *rig, struct mirror logits, uint32_t trials)
{
	static const float temperatures[] = { 0, 0.3f, 1, 4 }, top_ps[] = { 0, 0.5f, 0.95f, 1 };
	static const uint32_t top_ks[] = { 0, 0, 1, 40, 5000 };
	uint8_t allowed[BOLT_VOCAB / 8];

	for (uint32_t trial = 0; trial < trials; trial++) {
		const struct bolt_adjustment adjustments[] = { { (int32_t)random_below(500), 1.5f, 9 },
			                                       { 500 + (int32_t)random_below(500), 0.5f, 2.25f } };
		struct bolt_draw d = {
			random_below(logits.rows),
			trial,
			{ temperatures[random_below(4)], top_ks[random_below(5)], top_ps[random_below(4)],
			  random_below(3) ? 0 : 0.05f, bolt_random(&test_seed) },
			adjustments,
			random_below(3),
			random_below(3) ? NULL : allowed,
		};
		for (size_t i = 0; i < howmany(vocab, 8); i++)
			allowed[i] = (uint8_t)random_below(256);
		sample(rig, logits, &d, 1);
		int32_t want = reference_draw(row_of(logits, d.row), &d);
		assert_that(d.drawn.token == want, "trial %u drew %d, expected %d", trial, d.drawn.token, want);
	}
}

/* Pearson's statistic over the eight likeliest tokens and the rest; 8 degrees of freedom pass 40 once in 300,000. */
static void check_distribution(struct rig *rig, struct mirror logits)
{
	enum { BINS = 9 };
	const uint32_t count = on_card(rig) ? 2000 : 20000;
	struct bolt_draw *draws = test_memory(count, sizeof *draws);
	struct bolt_choice likeliest[BINS - 1];
	double counts[BINS] = { 0 }, total = 0, rest = 1, statistic = 0;
	static struct ranked r[BOLT_VOCAB];

	for (uint32_t i = 0; i < count; i++)
		draws[i] = (struct bolt_draw){ .position = i % 100, .sampling = { 1, 0, 1, 0, test_seed + i / 100 } };
	draws[0].logprobs = true;
	draws[0].alternative_count = LEN(likeliest);
	draws[0].alternatives = likeliest;
	sample(rig, logits, draws, count);
	rank(r, logits.host, draws);
	for (size_t i = 0; i < vocab; i++)
		total += exp(r[i].logit);
	assert_near(draws[0].drawn.logprob, logits.host[draws[0].drawn.token] - log(total), 1e-5, "%s",
	            "log-probability");
	for (size_t i = 0; i < count; i++) {
		size_t bin = 0;
		while (bin < BINS - 1 && r[bin].token != draws[i].drawn.token)
			bin++;
		counts[bin]++;
	}
	for (size_t bin = 0; bin < BINS; bin++) {
		double p = bin < BINS - 1 ? exp(r[bin].logit) / total : rest;
		statistic += pow(counts[bin] - p * count, 2) / (p * count);
		rest -= p;
	}
	assert_that(statistic < 40, "the draws do not follow the distribution: chi-square %.1f", statistic);
	for (size_t i = 0; i < LEN(likeliest); i++) {
		assert_int_equal(likeliest[i].token, r[i].token);
		assert_near(likeliest[i].logprob, r[i].logit - log(total), 1e-5, "alternative %zu", i);
	}
}

static struct mirror make_logits(struct rig *rig, uint32_t count)
{
	rig_open(rig, (struct bolt_limits){ .vocab = vocab = count });
	struct mirror logits = rig_rows(rig, 3, vocab, -12, 12);
	for (size_t t = 0; t < vocab; t++) {
		row_of(logits, 1)[t] = roundf(row_of(logits, 1)[t]); /* many ties */
		row_of(logits, 2)[t] *= 30;
	}
	rig_upload(rig, logits);
	return logits;
}

/* Checks draws of logits row `row`, in one call, at positions 0 to draw_count - 1. */
static void check_draw_batch(struct rig *rig, struct mirror logits, uint32_t row, struct bolt_sampling params,
                             uint32_t draw_count)
{
	struct bolt_draw *draws = test_memory(draw_count, sizeof *draws);

	params.seed = bolt_random(&test_seed);
	for (uint32_t i = 0; i < draw_count; i++)
		draws[i] = (struct bolt_draw){ row, i, params };
	sample(rig, logits, draws, draw_count);
	for (uint32_t i = 0; i < draw_count; i++) {
		const int32_t expected = reference_draw(row_of(logits, row), &draws[i]);
		assert_that(draws[i].drawn.token == expected,
		            "vocab %u, row %u, top_k %u, top_p %g, position %u: sampled %d, expected %d", vocab, row,
		            params.top_k, params.top_p, i, draws[i].drawn.token, expected);
	}
}

/* The mask and the adjustment change the sampled token, but no log-probability. */
static void check_top_logprobs(struct rig *rig, struct mirror logits, uint32_t row)
{
	const struct bolt_adjustment bias = { (int32_t)vocab - 1, 1, 1000 };
	const float *values = row_of(logits, row);
	struct ranked *sorted = test_memory(vocab, sizeof *sorted);
	struct bolt_choice top[BOLT_MAX_ALTERNATIVES];
	struct bolt_draw draw = { row, .logprobs = true, .alternative_count = LEN(top), .alternatives = top };
	double total = 0;

	rank(sorted, values, &draw);
	for (size_t i = 0; i < vocab; i++)
		total += exp(sorted[i].logit);
	draw.adjustments = &bias;
	draw.adjustment_count = 1;
	draw.allowed = memset(test_memory(vocab, 1), 1 << bias.token % 8, vocab);
	sample(rig, logits, &draw, 1);
	assert_int_equal(draw.drawn.token, bias.token);
	assert_near(draw.drawn.logprob, values[bias.token] - log(total), 1e-5, "row %u", row);
	for (size_t i = 0; i < MIN(LEN(top), vocab); i++) {
		assert_int_equal(top[i].token, sorted[i].token);
		assert_near(top[i].logprob, sorted[i].logit - log(total), 1e-5, "row %u, alternative %zu", row, i);
	}
}

enum { FLAT_ROW, CONSTANT_ROW, TIED_ROW, CLUSTERED_ROW, BOUNDARY_ROW, PATTERN_COUNT };

/*
 * The CUDA sampler assigns runs of 32 tokens to its slices.  The likely tokens are in one run in CLUSTERED_ROW, and at
 * the boundaries of runs, blocks and the vocabulary in BOUNDARY_ROW.  Row starts have every alignment.
 */
static struct mirror make_pattern_logits(struct rig *rig, uint32_t vocab_size)
{
	rig_open(rig, (struct bolt_limits){ .vocab = vocab = vocab_size });
	struct mirror logits = rig_rows(rig, PATTERN_COUNT, vocab, -2, 2);

	logits.device.stride--;
	for (uint32_t token = 0; token < vocab; token++) {
		const uint32_t next = token + 1;
		const bool is_boundary = !token || next == vocab || !(token & (token - 1)) || !(next & token);
		for (size_t row = 0; row < PATTERN_COUNT; row++)
			row_of(logits, row)[token] = (float)random_between(-2, 2);
		row_of(logits, CONSTANT_ROW)[token] = -1;
		row_of(logits, TIED_ROW)[token] = roundf(row_of(logits, TIED_ROW)[token]);
		row_of(logits, CLUSTERED_ROW)[token] += token / 32 == 1 ? 14 : 0;
		row_of(logits, BOUNDARY_ROW)[token] += is_boundary ? 14 : 0;
	}
	rig_upload(rig, logits);
	return logits;
}

/* A small top_p rejects many candidates in succession.  top_k changes the CUDA algorithm above 128. */
static void check_logit_patterns(struct rig *rig, uint32_t vocab_size, uint32_t draw_count)
{
	static const struct bolt_sampling params[] = {
		{ 0, 0, 1 }, { 1, 0, 0.9507f },  { 1, 0, 0.5003f }, { 1, 0, 0.0203f },   { 1, 0, 1, 0.6f },
		{ 1, 2, 1 }, { 2, 20, 0.8103f }, { 9, 128, 1 },     { 9, 129, 0.9003f },
	};
	const struct mirror logits = make_pattern_logits(rig, vocab_size);

	for (uint32_t row = 0; row < PATTERN_COUNT; row++) {
		for (size_t i = 0; i < LEN(params); i++)
			check_draw_batch(rig, logits, row, params[i], params[i].temperature > 0 ? draw_count : 1);
		check_top_logprobs(rig, logits, row);
	}
}

void check_wide_sampler(struct rig *rig)
{
	check_against_definition(rig, make_logits(rig, BOLT_VOCAB), 40);
	check_logit_patterns(rig, BOLT_VOCAB, 2);
	check_logit_patterns(rig, MAX_TEST_VOCAB, 1);
}

void check_sampler(struct rig *rig)
{
	struct mirror logits = make_logits(rig, 1003);

	check_against_definition(rig, logits, 600);
	check_distribution(rig, logits);

	logits.host[vocab - 1] = NAN;
	row_of(logits, 1)[7] = INFINITY;
	rig_upload(rig, logits);
	struct bolt_draw bad[] = {
		{ 0 }, { 0, .sampling = { 1, 0, 1 } }, { 1 }, { 2, .allowed = test_memory(vocab, 1) }
	};
	sample(rig, logits, bad, LEN(bad));
	for (size_t i = 0; i < LEN(bad); i++)
		assert_int_equal(bad[i].drawn.token, -1);

	static const uint32_t vocab_sizes[] = { 1, 7, 33, 257, 4096, 4097, 8195 };
	for (size_t i = 0; i < LEN(vocab_sizes); i++)
		check_logit_patterns(rig, vocab_sizes[i], vocab_sizes[i] == 4097 ? 33 : 6);
}

static void run(struct rig *rig, void *context, size_t round)
{
	const struct mirror *logits = context;

	sample(rig, *logits, &(struct bolt_draw){ 0, (uint32_t)round, { 1, 0, 0.95f } }, 1);
}

/* Flat logits, so that top-p keeps a quarter of the vocabulary: far more than a trained model's would. */
void time_sampler(struct rig *rig)
{
	rig_open(rig, (struct bolt_limits){ .vocab = BOLT_VOCAB });
	struct mirror logits = rig_rows(rig, 1, BOLT_VOCAB, -6, 6);
	rig_time(rig, "top-p sampling", 1, 0, BOLT_VOCAB * 4.0, run, &logits);
}
