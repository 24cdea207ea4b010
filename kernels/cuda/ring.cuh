/* The persistent kernel's synchronization: waits with a timeout, and the two ends of the shared-memory ring. */
#pragma once

#include "kernels/cuda/tasks.h"
#include "kernels/cuda/warp.cuh"

static DEVICE cuda_control &get_control()
{
	return *reinterpret_cast<cuda_control *>(shared_memory());
}

static DEVICE const cuda_task &get_task(uint32_t task_index)
{
	return get_control().tasks[task_index % TASK_SLOTS];
}

/* The state that every thread of the persistent kernel has. */
class PipelineThread
{
	/*
	 * Timeouts count iterations, not time, so they do not advance while another process has the GPU.  Each is
	 * several seconds.
	 */
	static constexpr uint32_t COUNTER_SPIN_LIMIT = 1 << 22, MBARRIER_SPIN_LIMIT = 1 << 29, SPINS_PER_POLL = 256;

	/* Polls the abort flag, and sets it once `spin_count` reaches `limit`.  All lanes get the same result. */
	DEVICE bool should_abort(uint32_t spin_count, uint32_t limit)
	{
		if (is_aborted || spin_count % SPINS_PER_POLL)
			return is_aborted;
		if (spin_count >= limit) {
			store_relaxed(get_control().args.abort_flag, 1);
			store_relaxed(get_control().args.host_abort_flag, 1);
		}
		return is_aborted = __any_sync(ALL_LANES, load_relaxed(get_control().args.abort_flag) != 0);
	}

protected:
	uint32_t completed_count = 0; /* this thread has acquired the results of so many tasks */

	/* Called by one warp of the role. */
	DEVICE void poll_counter(uint32_t dependency)
	{
		const uint32_t *counter = get_control().args.counters + (dependency - 1) * COUNTER_STRIDE;

		for (uint32_t spin_count = 1; __any_sync(ALL_LANES, load_acquire(counter) < gridDim.x); spin_count++) {
			if (should_abort(spin_count, COUNTER_SPIN_LIMIT))
				return;
			pause_thread();
		}
	}

public:
	bool is_aborted = false; /* all waits then return at once */

	DEVICE void wait_for_mbarrier(uint64_t *mbarrier, uint32_t parity)
	{
		for (uint32_t spin_count = 1; !test_mbarrier(mbarrier, parity); spin_count++)
			if (should_abort(spin_count, MBARRIER_SPIN_LIMIT))
				return;
	}

	/* For an mbarrier that depends only on copies already issued, which complete even after an abort. */
	static DEVICE void wait_for_copy(uint64_t *mbarrier, uint32_t parity)
	{
		while (!test_mbarrier(mbarrier, parity))
			continue;
	}

	static DEVICE const cuda_task &wait_for_task(uint32_t task_index)
	{
		wait_for_copy(&get_control().task_loaded[task_index % TASK_SLOTS], task_index / TASK_SLOTS % 2);
		return get_task(task_index);
	}
};

/* This block's index among those of `task`.  It has work if that is below task.block_count. */
static DEVICE uint32_t get_block_rank(const cuda_task &task)
{
	return blockIdx.x - task.first_block + (blockIdx.x < task.first_block ? gridDim.x : 0);
}

struct RingCursor {
	uint32_t slot = 0, parity = 0;

	DEVICE void advance_slot(uint32_t stage_count)
	{
		if (++slot == stage_count) {
			slot = 0;
			parity ^= 1;
		}
	}
};

/* The producer warp.  All its lanes make each call together. */
class Producer : public PipelineThread
{
	RingCursor head, tail; /* the next stage to fill, and the oldest that may still be in flight */
	uint32_t in_flight_count = 0;
	const uint32_t ring_offset = get_control().args.ring_offset, stage_count = get_control().args.stage_count;
	const uint32_t max_in_flight_count = get_control().args.max_stages_in_flight;

	/* Each iteration of the outer loop copies up to five vectors for each lane from every run. */
	static DEVICE void copy_runs(uint8_t *stage, const uint8_t *source, uint32_t run_bytes, uint32_t run_count,
	                             uint32_t stride)
	{
		constexpr uint32_t WARP_BYTES = 32 * 16, BATCH = 5;

		UNROLL_BY(1)
		for (uint32_t first = 0; first < run_bytes; first += BATCH * WARP_BYTES) {
			const uint32_t offset = first + lane() * 16;
			const uint8_t *from = source + offset;
			uint8_t *to = stage + offset;
			UNROLL_BY(1)
			for (uint32_t run = 0; run < run_count; run++, to += run_bytes, from += stride) {
				UNROLL
				for (uint32_t i = 0; i < BATCH * WARP_BYTES; i += WARP_BYTES)
					if (offset + i < run_bytes)
						copy_async<16>(to + i, from + i);
			}
		}
	}

	DEVICE void retire_stage()
	{
		wait_for_copy(&get_control().stage_full[tail.slot], tail.parity);
		tail.advance_slot(stage_count);
		in_flight_count--;
	}

	DEVICE uint64_t *publish_stage()
	{
		uint64_t *full = &get_control().stage_full[head.slot];

		head.advance_slot(stage_count);
		in_flight_count++;
		return full;
	}

public:
	uint32_t routed_parity = 0;

	DEVICE void wait_for_dependency(uint32_t dependency)
	{
		if (dependency <= completed_count)
			return;
		poll_counter(dependency);
		completed_count = dependency;
	}

	/* Waits until the next stage is free.  Returns false after an abort. */
	DEVICE bool acquire_stage()
	{
		if (in_flight_count == max_in_flight_count)
			retire_stage();
		wait_for_mbarrier(&get_control().stage_empty[head.slot], head.parity ^ 1);
		return !is_aborted;
	}

	DEVICE uint8_t *get_stage() const
	{
		return shared_at<uint8_t>(ring_offset + head.slot * STAGE_BYTES);
	}

	/* Hands over the acquired stage, which is full once the lanes' copy_async() calls have completed. */
	DEVICE void commit_stage()
	{
		arrive_after_copies(publish_stage());
	}

	/* Fills a stage with `run_count` runs of `run_bytes` each, which are `stride` bytes apart at `source`. */
	DEVICE void load_stage(const uint8_t *source, uint32_t run_bytes, uint32_t run_count, uint32_t stride)
	{
		if (!acquire_stage())
			return;
		uint8_t *stage = get_stage();
		if (!has_bulk_copy()) {
			copy_runs(stage, source, run_bytes, run_count, stride);
			commit_stage();
			return;
		}
		uint64_t *const full = publish_stage();
		arrive_expecting_bytes(full, lane() < run_count ? run_bytes : 0);
		__syncwarp();
		UNROLL_BY(1)
		for (; run_count; run_count--, stage += run_bytes, source += stride)
			if (elect_lane())
				copy_bulk(stage, source, run_bytes, full);
	}

	/* A block must not exit while copies into its shared memory are in flight. */
	DEVICE void drain_copies()
	{
		while (in_flight_count)
			retire_stage();
	}
};

/* The THREADS consumer threads.  They all make each call. */
class Consumer : public PipelineThread
{
	RingCursor cursor;

public:
	uint32_t task_index = 0, warp_index = as_uniform(warp());

	/* Returns false, in all threads, if the wait ended in an abort: the inputs of the task are then not valid. */
	DEVICE bool wait_for_dependency(uint32_t dependency)
	{
		if (dependency <= completed_count)
			return true;
		if (warp_index == 0)
			poll_counter(dependency);
		is_aborted = sync_block_or(is_aborted);
		completed_count = is_aborted ? completed_count : dependency;
		return !is_aborted;
	}

	DEVICE const uint8_t *wait_for_stage()
	{
		const uint8_t *stage = shared_at<uint8_t>(get_control().args.ring_offset + cursor.slot * STAGE_BYTES);

		wait_for_mbarrier(&get_control().stage_full[cursor.slot], cursor.parity);
		return stage;
	}

	/* After an abort the stage may not have been filled, and stays with the consumers. */
	DEVICE void release_stage()
	{
		__syncwarp();
		if (lane() == 0 && !is_aborted)
			arrive_mbarrier(&get_control().stage_empty[cursor.slot]);
		cursor.advance_slot(get_control().args.stage_count);
	}
};
