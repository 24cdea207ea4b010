/*
 * The persistent kernel: one block on each SM executes a whole recorded pass, as the task list of tasks.h.
 *
 * The producer warp streams weights, SSM state and KV cache into the ring, across task boundaries, so memory stays busy
 * while the consumer warps wait for a dependency.  The signal warp increments the counters, which keeps the latency of
 * the release fence away from the consumers, and fetches the task descriptors.
 */
#define CONSTANT_SHARED_ADDRESS
#define RESERVED_SHARED_BYTES CONTROL_BYTES

#include "kernels/cuda/tasks.h"

#include "kernels/cuda/cache_write.cuh"
#include "kernels/cuda/drafting.cuh"
#include "kernels/cuda/persistent_experts.cuh"
#include "kernels/cuda/persistent_mixers.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/sample.cuh"

/* The consumers and the signal warp meet after each task.  Returns true, in all of them, if one has seen an abort. */
static DEVICE bool finish_task(const PipelineThread &thread)
{
	return sync_threads_or(2, THREADS + 32, thread.is_aborted);
}

/* The blocks of a task divide the prefetch of `count` floats among them. */
static DEVICE void prefetch_vector(const float *vector, uint32_t count, const cuda_task &task, uint32_t rank)
{
	UNROLL_BY(1)
	for (uint32_t first = rank * 32 * 8; vector && first < count; first += task.block_count * 32 * 8)
		prefetch_sector(vector + min(first + lane() * 8, count - 1));
}

static DEVICE void produce_task(Producer &producer, const cuda_task &task, uint32_t rank)
{
	const cuda_input &input = task.input.prepare.input;

	if (task.kind == TASK_PREPARE || task.kind == TASK_MATMUL)
		prefetch_vector(input.gain, input.width, task, rank);
	if (task.kind == TASK_MATMUL) {
		prefetch_vector(task.matmul.job.bias, task.matmul.job.matrix.outs, task, rank);
		produce_matmul(producer, task, rank);
	} else if (task.kind == TASK_EXPERTS) {
		prefetch_vector(task.experts.router.bias, task.experts.router.expert_count, task, rank);
		produce_experts(producer, task, rank);
	} else if (task.kind == TASK_SCAN) {
		produce_scan(producer, task, rank);
	} else if (task.kind == TASK_ATTENTION) {
		produce_attention(producer, task, rank);
	}
}

static NOT_INLINED void run_producer(uint32_t task_count)
{
	Producer producer;
	cuda_control &control = get_control();

	for (uint32_t index = 0; index < task_count; index++) {
		producer.wait_for_mbarrier(&control.task_loaded[index % TASK_SLOTS], index / TASK_SLOTS % 2);
		if (producer.is_aborted)
			break;
		const cuda_task &task = control.tasks[index % TASK_SLOTS];
		if (const uint32_t rank = get_block_rank(task); rank < task.block_count)
			produce_task(producer, task, rank);
		__syncwarp();
		if (elect_lane())
			arrive_mbarrier(&control.task_produced[index % TASK_SLOTS]);
	}
	producer.drain_copies();
}

/* Encodes rows into VRAM, a block for each. */
static DEVICE void prepare_rows(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	const prepare_args &a = task.input.prepare;

	for (uint32_t row = rank; row < task.input.row_count; row += task.block_count) {
		sync_block();
		InputEncoder(a.input, offset_rows(a.to, row), row, 1, shared_at<float>(0)).encode_rows([&] {
			consumer.wait_for_dependency(task.dependency);
		});
	}
}

static DEVICE void consume_experts(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	const ExpertsConsumer experts(consumer, task.experts);

	experts.route_rows(rank, task.dependency);
	experts.run_items(rank, task.block_count);
}

static DEVICE void consume_matmul(Consumer &consumer, const cuda_task &task, uint32_t rank)
{
	MatmulConsumer(consumer, task.matmul).multiply_range(TileRange(task.matmul, rank), task.dependency);
}

/* After an abort these are skipped, because they may use their inputs as indices. */
#define DEFINE_SHARED_TASK(name, Args, body)                                                           \
	static DEVICE void run_##name##_task(Consumer &consumer, const cuda_task &task, uint32_t rank) \
	{                                                                                              \
		if (!consumer.wait_for_dependency(task.dependency))                                    \
			return;                                                                        \
		visit_grid(task, rank, [&](const GridPosition &grid) {                                 \
			body(task.name, grid);                                                         \
			sync_block();                                                                  \
		});                                                                                    \
	}
CUDA_SHARED_KERNELS(DEFINE_SHARED_TASK)

/*
 * Inlined into the task loop, the per-thread addresses of every kind of task would be hoisted out of it and spilled.
 * The consumer goes in and out by value, which keeps it in registers.
 */
template <auto BODY> static NOT_INLINED Consumer call_outlined(Consumer consumer, uint32_t rank)
{
	BODY(consumer, get_task(consumer.task_index), rank);
	return consumer;
}

static DEVICE Consumer consume_task(Consumer consumer, const cuda_task &task, uint32_t rank)
{
#define CALL_SHARED_TASK(name, Args, body) \
	case TASK_##name:                  \
		return call_outlined<run_##name##_task>(consumer, rank);

	switch (task.kind) {
		CUDA_SHARED_KERNELS(CALL_SHARED_TASK)
	case TASK_PREPARE:
		return call_outlined<prepare_rows>(consumer, rank);
	case TASK_MATMUL:
		return call_outlined<consume_matmul>(consumer, rank);
	case TASK_EXPERTS:
		return call_outlined<consume_experts>(consumer, rank);
	case TASK_SCAN:
		return call_outlined<consume_scan>(consumer, rank);
	case TASK_SAVE_SCAN_INPUTS:
		return call_outlined<save_scan_inputs>(consumer, rank);
	default:
		return task.attention.args.eight_bits ? call_outlined<consume_attention<true>>(consumer, rank)
		                                      : call_outlined<consume_attention<false>>(consumer, rank);
	}
}

static DEVICE void run_consumers(const persistent_args &args)
{
	Consumer consumer;

	for (; consumer.task_index < args.task_count; consumer.task_index++) {
		const cuda_task &task = consumer.wait_for_task(consumer.task_index);
		if (const uint32_t rank = get_block_rank(task); rank < task.block_count) {
			consumer = consume_task(consumer, task, rank);
		}
		if (finish_task(consumer))
			break;
	}
}

static DEVICE void fetch_task(uint32_t index)
{
	cuda_control &control = get_control();

	if (index >= get_control().args.task_count || lane() >= TASK_BYTES / 16)
		return;
	copy_async<16>(reinterpret_cast<uint4 *>(&control.tasks[index % TASK_SLOTS]) + lane(),
	               reinterpret_cast<const uint4 *>(get_control().args.tasks + index) + lane());
	arrive_after_copies(&control.task_loaded[index % TASK_SLOTS]);
}

/* A descriptor's slot is reused once the producer and the consumers have finished its task. */
static DEVICE void run_signal_warp(const persistent_args &args)
{
	PipelineThread thread;
	uint32_t fetched_count = 0;
	bool needs_fence = false;

	for (; fetched_count < TASK_SLOTS; fetched_count++)
		fetch_task(fetched_count);
	for (uint32_t index = 0; index < args.task_count; index++) {
		const cuda_task &task = thread.wait_for_task(index);
		const bool is_signaled = task.is_signaled, has_work = get_block_rank(task) < task.block_count;
		const uint32_t launch_index = task.launch_index;
		if (finish_task(thread))
			break;
		needs_fence |= has_work;
		if (lane() == 0 && is_signaled) {
			if (needs_fence)
				fence_release();
			increment_relaxed(args.counters + index * COUNTER_STRIDE);
		}
		needs_fence &= !is_signaled;
		if (lane() == 0 && has_work && args.end_times)
			atomicMax(args.end_times + launch_index, (unsigned long long)get_nanoseconds());
		thread.wait_for_mbarrier(&get_control().task_produced[index % TASK_SLOTS], index / TASK_SLOTS % 2);
		__syncwarp();
		if (!thread.is_aborted)
			fetch_task(fetched_count++);
	}
	for (uint32_t index = fetched_count - TASK_SLOTS; index < min(fetched_count, args.task_count); index++)
		thread.wait_for_task(index);
}

static DEVICE void run_program(const persistent_args &args)
{
	cuda_control &control = get_control();

	if (!is_shared_address_valid()) {
		store_relaxed(args.host_abort_flag, 1);
		return;
	}
	if (threadIdx.x < TASK_SLOTS) {
		init_mbarrier(&control.task_loaded[threadIdx.x], TASK_BYTES / 16);
		init_mbarrier(&control.task_produced[threadIdx.x], 1);
	}
	if (threadIdx.x < MAX_STAGES) {
		init_mbarrier(&control.stage_full[threadIdx.x], 32);
		init_mbarrier(&control.stage_empty[threadIdx.x], WARPS);
	}
	if (threadIdx.x == 0) {
		init_mbarrier(&control.routed, 1);
		control.args = args;
	}
	__syncthreads();
	const uint32_t warp_index = as_uniform(warp());
	if (warp_index == WARPS) {
		run_producer(args.task_count);
	} else if (warp_index > WARPS) {
		run_signal_warp(args);
	} else {
		for (uint32_t i = blockIdx.x * THREADS + threadIdx.x; i < MAX_TASKS; i += gridDim.x * THREADS)
			args.next_counters[i * COUNTER_STRIDE] = 0;
		Codebook::fill(args.codebook, args.codebook_offset);
		run_consumers(args);
	}
}

KERNEL(persistent, persistent_args, PERSISTENT_THREADS, 1, run_program);
