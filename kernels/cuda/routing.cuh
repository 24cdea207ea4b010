/* Expert selection and the weighted sum of the experts' outputs, for both executors. */
#pragma once

#include "kernels/cuda/inputs.cuh"

static DEVICE float compute_expert_score(float logit)
{
	return __fdividef(1, 1 + power_of_two(-LOG2_E * logit));
}

/* A lane's rank_key() values for 512 consecutive experts, without the index part: keys[i] is expert 32 i + lane(). */
struct ExpertKeys {
	static constexpr uint32_t COUNT = 16, EXPERT_COUNT = 32 * COUNT;

	uint32_t keys[COUNT], first_expert;

	/* Sets `has_nan` if one of the lane's scores is NaN. */
	DEVICE void load_keys(const cuda_router &router, const float *logits, uint32_t first, bool &has_nan)
	{
		const uint32_t expert_count = router.expert_count;
		const float *bias = router.bias;

		first_expert = first + lane();
		UNROLL
		for (uint32_t i = 0; i < COUNT; i++) {
			const uint32_t expert = min(first_expert + 32 * i, expert_count - 1);
			const float biased_score = compute_expert_score(logits[expert]) + bias[expert];
			has_nan |= isnan(biased_score);
			keys[i] =
			        first_expert + 32 * i < expert_count ? (uint32_t)(rank_key(biased_score, 0) >> 32) : 0;
		}
	}

	/* Merges the lane's keys that are below `limit` into the pair `largest` >= `second`. */
	DEVICE void merge_two_largest(uint64_t limit, uint64_t &largest, uint64_t &second) const
	{
		UNROLL
		for (uint32_t i = 0; i < COUNT; i++) {
			const uint64_t key = (uint64_t)keys[i] << 32 | ~(first_expert + 32 * i);
			const bool is_largest = key < limit && key > largest, is_second = key < limit && key > second;
			second = is_largest ? largest : is_second ? key : second;
			largest = is_largest ? key : largest;
		}
	}
};

/*
 * By one warp: calls store_route(rank, route) for each expert that `row` selects.  The weighted sum follows the ranks,
 * so its order depends on the row alone.  A NaN score makes every weight NaN.
 */
template <class StoreRoute>
static DEVICE void select_experts(const cuda_router &router, uint32_t row, StoreRoute store_route)
{
	static_assert(BOLT_MAX_TOP == 2 * 32);
	const uint32_t rank_count = router.experts_per_token, expert_count = router.expert_count;
	const float *logits = row_of(router.logits, row);
	uint32_t selected[2] = {};
	uint64_t limit = ~(uint64_t)0, lane_largest = 0, lane_second = 0;
	bool has_nan = false;
	ExpertKeys keys = {};

	/* Each lane caches its two largest keys.  They are searched again only when some lane has used both. */
	for (uint32_t rank = 0; rank < rank_count; rank++) {
		if (__any_sync(ALL_LANES, lane_largest == 0)) {
			lane_largest = lane_second = 1;
			for (uint32_t first = 0; first < expert_count; first += ExpertKeys::EXPERT_COUNT) {
				if (rank == 0 || expert_count > ExpertKeys::EXPERT_COUNT)
					keys.load_keys(router, logits, first, has_nan);
				keys.merge_two_largest(limit, lane_largest, lane_second);
			}
		}
		limit = warp_largest_key(lane_largest);
		if (lane_largest == limit) {
			lane_largest = lane_second;
			lane_second = 0;
		}
		selected[0] = rank == lane() ? index_of(limit) : selected[0];
		selected[1] = rank == lane() + 32 ? index_of(limit) : selected[1];
	}

	float scores[2];
	UNROLL
	for (uint32_t i = 0; i < 2; i++) {
		selected[i] = min(selected[i], expert_count - 1);
		scores[i] = lane() + 32 * i < rank_count ? compute_expert_score(logits[selected[i]]) : 0;
	}
	const float total = warp_sum(scores[0] + scores[1]);
	const float scale = __any_sync(ALL_LANES, has_nan) ? NAN
	                    : router.normalizes            ? __fdividef(router.scale, total + 1e-20f)
	                                                   : router.scale;
	UNROLL
	for (uint32_t i = 0; i < 2; i++)
		if (lane() + 32 * i < rank_count)
			store_route(lane() + 32 * i, bolt_route{ selected[i], scores[i] * scale });
}

/* The weighted result of route `route_index`, for the four outputs from `output_index` on. */
static DEVICE float4 weigh_route(const combine_args &a, size_t route_index, uint32_t output_index)
{
	constexpr uint32_t BATCH = 10;
	const bolt_route route = a.routing.routes[route_index];
	const uint32_t part_count = a.parts;
	const float *results = row_of(a.results, route_index * part_count) + output_index;
	float4 sum = {};

	/* The results are requested before the route is known, so the two latencies overlap. */
	for (uint32_t first = 0; first < part_count; first += BATCH) {
		float4 parts[BATCH];
		UNROLL
		for (uint32_t i = 0; i < BATCH; i++)
			parts[i] = first + i < part_count ? at<float4>(results + (first + i) * a.results.stride)
			                                  : float4{};
		UNROLL
		for (const float4 &part : parts)
			sum = add_scaled(sum, 1, part);
	}
	if (route.expert >= ON_CPU)
		return {};
	const float weight = route.weight * (a.down ? a.down[route.expert].scale : a.down_scale);
	return { sum.x * weight, sum.y * weight, sum.z * weight, sum.w * weight };
}

/* A block has COMBINE_WIDTH outputs of row grid.x, and 16 threads for each route. */
static DEVICE void combine(const combine_args &a, const GridPosition &grid)
{
	constexpr uint32_t ROUTE_THREADS = COMBINE_WIDTH / 4;
	const uint32_t row = grid.x, first = grid.y * COMBINE_WIDTH, top = a.routing.top;
	const uint32_t column = threadIdx.x % ROUTE_THREADS;

	let_next_kernel_start();
	wait_for_previous_kernel();
	for (uint32_t rank = threadIdx.x / ROUTE_THREADS; rank < top && first + column * 4 < a.width;
	     rank += THREADS / ROUTE_THREADS)
		shared_at<float4>(0)[rank * ROUTE_THREADS + column] =
		        weigh_route(a, (size_t)row * top + rank, first + column * 4);
	sync_block();
	if (threadIdx.x >= COMBINE_WIDTH || first + threadIdx.x >= a.width)
		return;

	float sum = 0, *y = row_of(a.y, row) + first + threadIdx.x;
	bool has_cpu_route = false;
	UNROLL_BY(3)
	for (uint32_t rank = 0; rank < top; rank++)
		sum += shared_at<float>(0)[rank * COMBINE_WIDTH + threadIdx.x];
	for (uint32_t rank = 0; a.from_cpu.data && rank < top; rank++)
		has_cpu_route |= a.routing.routes[row * top + rank].expert >= ON_CPU;
	if (has_cpu_route)
		sum += row_of(a.from_cpu, row)[first + threadIdx.x];
	*y = a.add ? *y + sum : sum;
}
