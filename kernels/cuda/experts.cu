/* What comes before and after the experts' products: routing and grouping, and the weighted sum. */
#include "kernels/cuda/routing.cuh"

/* By one warp.  Marks the routes that the CPU computes. */
static DEVICE void route_row(const route_args &a, uint32_t row)
{
	const auto store_route = [&](uint32_t rank, bolt_route route) {
		if (a.host_routes && !a.up[route.expert].data && a.spans[a.span_of_row[row]].role != BOLT_PROMPT)
			route.expert += ON_CPU;
		a.routing.routes[row * a.routing.top + rank] = route;
		if (a.host_routes)
			a.host_routes[row * a.routing.top + rank] = route;
	};

	select_experts(a.router, row, store_route);
}

/* A counting sort by one block.  The order that it leaves varies, and changes no result. */
static DEVICE void group_routes(const route_args &a)
{
	const cuda_routing &r = a.routing;
	const uint32_t routes = a.prepare.input.rows * r.top;
	uint32_t *next = shared_at<uint32_t>(0), *placed = next + a.router.expert_count, *items = placed + 1;

	for (uint32_t i = threadIdx.x; i < a.router.expert_count + 2; i += THREADS)
		next[i] = 0;
	__syncthreads();
	UNROLL_BY(4)
	for (uint32_t i = threadIdx.x; i < routes; i += THREADS)
		if (const uint32_t expert = __ldcg(&r.routes[i].expert); expert < ON_CPU)
			atomicAdd(&next[expert], 1u);
	__syncthreads();
	for (uint32_t expert = threadIdx.x; expert < a.router.expert_count; expert += THREADS) {
		const uint32_t count = next[expert];
		if (count == 0)
			continue;
		const cuda_matrix up = a.up[expert], down = a.down[expert];
		const uint32_t first = next[expert] = atomicAdd(placed, count);
		for (uint32_t i = 0; up.data && i < count; i += r.item_rows)
			r.items[atomicAdd(items, 1u)] = { { up, down }, first + i, min(count - i, r.item_rows) };
	}
	__syncthreads();
	UNROLL_BY(4)
	for (uint32_t i = threadIdx.x; i < routes; i += THREADS)
		if (const uint32_t expert = __ldcg(&r.routes[i].expert); expert < ON_CPU)
			r.order[atomicAdd(&next[expert], 1u)] = i;
	if (threadIdx.x == 0)
		*r.item_count = *items;
}

/* A block routes a row and prepares it for the up projections.  The last to finish groups them all. */
static DEVICE void route(const route_args &a)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	if (!a.routed) {
		InputEncoder(a.prepare.input, offset_rows(a.prepare.to, blockIdx.x), blockIdx.x, 1, shared_at<float>(0))
		        .encode_rows([] {});
		if (warp() == WARPS - 1)
			route_row(a, blockIdx.x);
	}
	if (arrives_last(a.arrivals, gridDim.x))
		group_routes(a);
}

KERNEL(route, route_args, THREADS, 1, route);
SHARED_KERNEL(combine, combine_args, 1, combine);
