/* Sends draws to the card in waves, each with its masks and adjustments in one copy. */
#include "kernels/cuda/host.h"

struct cuda_draw bolt_cuda_convert_draw(const struct cuda *c, struct cuda_rows logits, const struct bolt_draw *draw)
{
	return (struct cuda_draw){
		/* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): logits always has a buffer */
		.logits = logits.data + draw->row * logits.stride,
		.key = bolt_draw_key(draw->sampling.seed, draw->position),
		.adjustment_count = (uint32_t)draw->adjustment_count,
		.logprobs = draw->logprobs,
		.alternative_count = MIN(draw->alternative_count, c->limits.vocab),
		.top_k = draw->sampling.top_k ? draw->sampling.top_k : UINT32_MAX,
		.temperature = draw->sampling.temperature,
		.top_p = draw->sampling.top_p,
		.min_p = draw->sampling.min_p,
	};
}

/* Adds bytes to the wave, and returns where they will be on the card. */
static const void *attach(struct cuda *c, struct carver *wave, const void *bytes, size_t size)
{
	const size_t offset = wave->used;

	if (!bytes || !size)
		return NULL;
	memcpy(carve(wave, size, 1), bytes, size);
	return c->device_tables.draws + offset;
}

/* Returns how many it took. */
static size_t send_wave(struct cuda *c, struct cuda_rows logits, const struct bolt_draw *draws, size_t count)
{
	const size_t mask_bytes = howmany(c->limits.vocab, 8);
	struct carver wave = { .base = cuda_get_pinned_tables(c)->draws };
	struct cuda_draw *sent = carve(&wave, count, sizeof *sent);
	size_t n = 0;

	for (const struct bolt_draw *d = draws; n < count; n++, d++) {
		const size_t adjustment_bytes = d->adjustment_count * sizeof *d->adjustments;
		if (n && wave.used + roundup(adjustment_bytes, 64) + roundup(mask_bytes, 64) >
		                 bolt_cuda_draw_bytes(&c->limits))
			break;
		sent[n] = bolt_cuda_convert_draw(c, logits, d);
		sent[n].adjustments = attach(c, &wave, d->adjustments, adjustment_bytes);
		sent[n].allowed = attach(c, &wave, d->allowed, mask_bytes);
	}
	/* The copy may overtake recorded launches, so that the sampling kernels join their list. */
	if (!c->replayable)
		bolt_cuda_flush(c);
	CUDA_TRY(c, cudaMemcpyAsync, c->device_tables.draws, wave.base, wave.used, cudaMemcpyHostToDevice, c->stream);
	return n;
}

int bolt_cuda_sample(struct bolt_device *device, struct bolt_rows logits, struct bolt_draw *draws, size_t count,
                     struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);
	struct cuda_drawn *drawn = c->pinned.drawn;

	for (size_t n; count; draws += n, count -= n) {
		n = send_wave(c, cuda_rows(logits), draws, MIN(count, DRAW_WAVE));
		bolt_cuda_launch_sampling(c, (struct cuda_draw *)c->device_tables.draws, drawn, (uint32_t)n);
		c->replayable = false;
		if (bolt_cuda_finish(c, e) < 0)
			return -1;
		for (size_t i = 0; i < n; i++) {
			draws[i].drawn = (struct bolt_choice){ drawn[i].choice.token };
			if (!draws[i].logprobs || draws[i].drawn.token < 0)
				continue;
			draws[i].drawn.logprob = drawn[i].choice.logprob;
			for (size_t j = 0; j < MIN(draws[i].alternative_count, c->limits.vocab); j++)
				draws[i].alternatives[j] = drawn[i].alternatives[j];
		}
	}
	return 0;
}
