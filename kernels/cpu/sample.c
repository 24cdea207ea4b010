/* Draws tokens.  Nothing is sorted: top-k and top-p are selections, and only the survivors get noise. */
#include <math.h>

#include "kernels/cpu/cpu.h"

struct draws {
	struct cpu *cpu;
	struct bolt_rows logits;
	struct bolt_draw *draws;
};

/* A candidate is one integer, larger for the heavier token and, of two equals, for the lower id. */
static uint64_t candidate(float weight, uint32_t token)
{
	return (uint64_t)bolt_float_bits(weight) << 32 | ~token;
}

static float weight_of(uint64_t c)
{
	return bolt_bits_float((uint32_t)(c >> 32));
}

static uint32_t token_of(uint64_t c)
{
	return ~(uint32_t)c;
}

static size_t gather(uint64_t *candidates, const float *weights, uint32_t vocab, float least)
{
	size_t n = 0;

	for (uint32_t token = 0; token < vocab; token++) {
		candidates[n] = candidate(weights[token], token);
		n += weights[token] >= least;
	}
	return n;
}

/*
 * Moves to the front the fewest of the largest candidates that number `count` or weigh `*mass`.  Returns how many, and
 * leaves their weight in *mass.
 */
static size_t select_largest(uint64_t *c, size_t n, size_t count, double *mass)
{
	double kept = 0;
	uint64_t seed = 0;
	size_t low = 0;

	while (low < n && low < count && (low == 0 || kept < *mass)) {
		size_t pick = low + bolt_random(&seed) % (n - low), above = low;
		uint64_t pivot = c[pick];
		double weight = 0;
		c[pick] = c[n - 1];
		for (size_t i = low; i < n - 1; i++) {
			uint64_t x = c[i];
			c[i] = c[above];
			c[above] = x;
			weight += weight_of(x & -(uint64_t)(x > pivot));
			above += x > pivot;
		}
		c[n - 1] = c[above];
		c[above] = pivot;
		if (above > low && (above >= count || kept + weight >= *mass)) {
			n = above;
		} else {
			kept += weight + weight_of(pivot);
			low = above + 1;
		}
	}
	*mass = kept;
	return low;
}

/* The Gumbel arg-max is the token with the largest weight / -log(u).  As -log(u) >= 1 - u, few need the logarithm. */
static int32_t race(const uint64_t *c, size_t n, const struct bolt_draw *d)
{
	uint64_t key = bolt_draw_key(d->sampling.seed, d->position);
	double best = 0;
	int32_t winner = -1;

	for (size_t i = 0; i < n; i++) {
		double weight = weight_of(c[i]), u = bolt_unit(bolt_draw_bits(key, token_of(c[i])));
		if (weight < d->sampling.min_p || weight <= best * (1 - u))
			continue;
		double score = weight / -log(u);
		if (score > best) {
			best = score;
			winner = (int32_t)token_of(c[i]);
		}
	}
	return winner;
}

static const float *adjust(float *changed, const float *logits, uint32_t vocab, const struct bolt_draw *d)
{
	if (!d->adjustment_count && !d->allowed)
		return logits;
	memcpy(changed, logits, vocab * sizeof *logits);
	for (const struct bolt_adjustment *a = d->adjustments; a < d->adjustments + d->adjustment_count; a++) {
		float logit = changed[a->token];
		changed[a->token] = (logit > 0 ? logit / a->penalty : logit * a->penalty) + a->bias;
	}
	for (size_t token = 0; d->allowed && token < vocab; token++)
		if (!(d->allowed[token / 8] >> token % 8 & 1))
			changed[token] = -INFINITY;
	return changed;
}

static int32_t draw_token(const struct cpu *cpu, const struct cpu_thread *t, const float *raw,
                          const struct bolt_draw *d)
{
	const struct bolt_sampling *s = &d->sampling;
	uint32_t vocab = cpu->limits.vocab;
	const float *logits = adjust(t->weights, raw, vocab, d);
	float top = cpu->kernels.largest(logits, vocab);
	bool greedy = s->temperature < BOLT_LEAST_TEMPERATURE;
	int32_t best = 0;

	while (greedy && best + 1u < vocab && logits[best] != top)
		best++;
	double mass = cpu->kernels.exponentiate(t->weights, logits, vocab, top, greedy ? 1 : 1 / s->temperature);
	if (!isfinite(mass))
		return -1;
	if (greedy)
		return best;

	/* The tokens lighter than this cannot together fill the share that top-p cuts off. */
	float least = s->top_k ? 0 : (float)((1 - s->top_p) * mass / vocab);
	size_t n = gather(t->candidates, t->weights, vocab, MAX(MIN(least, 1), 0x1p-100f));
	if (s->top_k) {
		mass = INFINITY;
		n = select_largest(t->candidates, n, s->top_k, &mass);
	}
	if (s->top_p < 1) {
		mass *= s->top_p;
		n = select_largest(t->candidates, n, n, &mass);
	}
	return race(t->candidates, n, d);
}

static void report_logprobs(const struct cpu *cpu, const struct cpu_thread *t, const float *logits, struct bolt_draw *d)
{
	uint32_t vocab = cpu->limits.vocab;
	float top = cpu->kernels.largest(logits, vocab);
	float shift = top + logf(cpu->kernels.exponentiate(t->weights, logits, vocab, top, 1));
	size_t n = gather(t->candidates, t->weights, vocab, 0);

	d->drawn.logprob = logits[d->drawn.token] - shift;
	n = select_largest(t->candidates, n, d->alternative_count, &(double){ INFINITY });
	for (size_t i = 0; i < n; i++) {
		select_largest(t->candidates + i, n - i, 1, &(double){ INFINITY });
		uint32_t token = token_of(t->candidates[i]);
		d->alternatives[i] = (struct bolt_choice){ (int32_t)token, logits[token] - shift };
	}
}

static void draw_task(void *context, size_t index, uint32_t thread)
{
	const struct draws *all = context;
	struct bolt_draw *d = &all->draws[index];
	const float *logits = cpu_row(all->logits, d->row);

	d->drawn.token = draw_token(all->cpu, &all->cpu->threads[thread], logits, d);
	if (d->logprobs && d->drawn.token >= 0)
		report_logprobs(all->cpu, &all->cpu->threads[thread], logits, d);
}

int bolt_cpu_sample(struct bolt_device *device, struct bolt_rows logits, struct bolt_draw *draws, size_t count,
                    struct bolt_error *e)
{
	struct draws all = { cpu_of(device), logits, draws };

	(void)e;
	bolt_threads_for(all.cpu->team, count, draw_task, &all);
	return 0;
}
