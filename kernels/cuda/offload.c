/*
 * Experts in system memory.  A reply row's are computed there, since the CPU reads them faster than the bus carries
 * them.  A prompt's rows share their experts, which therefore cross to the card, a wave at a time.
 */
#include "kernels/cuda/host.h"

/* Sends those of the wave's matrices that have been given a place on the card, and the table that finds them. */
static void send_wave(struct cuda *c, size_t count)
{
	uint8_t *at = c->work.experts.wave;

	bolt_cuda_upload(c, at, c->wave, count);
	for (size_t i = 0; i < count; i++) {
		c->wave_table[i] = c->wave[i].placed->matrix;
		c->wave_table[i].data = c->wave[i].place == BOLT_DEVICE ? at : NULL;
		at += c->wave_table[i].data ? bolt_cuda_matrix_bytes(&c->wave[i]) : 0;
	}
	bolt_cuda_copy_in(c, c->work.experts.wave_table, c->wave_table, count * sizeof *c->wave_table);
}

/* Runs the wanted experts from `first` on that fit one wave, and returns the next. */
static size_t run_wave(struct cuda *c, const struct bolt_experts *op, struct route_args a, const uint32_t *wanted,
                       size_t first)
{
	struct bolt_matrix *up = c->wave, *down = c->wave + op->count;
	size_t room = bolt_cuda_wave_bytes(&c->limits), next = first;
	uint32_t routes = 0;

	for (size_t i = 0; i < op->count; i++) {
		up[i] = op->up[i];
		down[i] = op->down[i];
		up[i].place = down[i].place = BOLT_HOST;
	}
	for (; next < op->count; next++) {
		const size_t bytes = bolt_cuda_matrix_bytes(&up[next]) + bolt_cuda_matrix_bytes(&down[next]);
		if (!wanted[next])
			continue;
		if (bytes > room)
			break;
		room -= bytes;
		routes += wanted[next];
		up[next].place = down[next].place = BOLT_DEVICE;
	}
	if (routes == 0)
		return op->count;
	send_wave(c, 2 * (size_t)op->count);
	a.up = c->work.experts.wave_table;
	a.down = a.up + op->count;
	a.routed = true;
	bolt_cuda_launch_route(c, &a);
	bolt_cuda_run_items(c, op, &a, routes);
	return next;
}

void bolt_cuda_offload(struct cuda *c, const struct bolt_experts *op, const struct route_args *routing)
{
	struct bolt_experts own = *op;
	uint32_t wanted[MOST_EXPERTS];
	bool any_on_cpu = false;

	bolt_cuda_flush(c);
	CUDA_TRY(c, cudaEventSynchronize, c->routed);
	if (c->error)
		return;
	memset(wanted, 0, op->count * sizeof *wanted);
	for (size_t i = 0; i < (size_t)c->batch->rows * op->top; i++) {
		struct bolt_route route = c->pinned.routes[i];
		any_on_cpu |= route.expert >= ON_CPU;
		if (route.expert < ON_CPU && op->up[route.expert].place == BOLT_HOST)
			wanted[route.expert]++;
		route.expert ^= ON_CPU; /* so that the CPU leaves out the others */
		c->cpu->experts.chosen[i] = route;
	}
	for (size_t first = 0; c->prompt_rows && first < op->count;)
		first = run_wave(c, op, *routing, wanted, first);
	own.input = (struct bolt_input){ cpu_rows(c->pinned.expert_inputs, op->up->ins) };
	own.y = cpu_rows(c->pinned.expert_sums, op->down->outs);
	own.add = false;
	if (any_on_cpu)
		bolt_cpu_follow_routes(c->cpu, &own);
}
