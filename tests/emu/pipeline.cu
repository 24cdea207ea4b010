/*
 * usage: pipeline [DEFECT [TASK_COUNT]]
 * A small persistent kernel that tests the emulator, with optional defects that the emulator must report.  In each task
 * a block streams its neighbor's vector from the previous task through a ring in shared memory, and adds 1 to it.
 * Prints "ok", "timeout" or the launch error for each of two launches.
 */
#include <cstdio>
#include <string>

#include "kernels/cuda/ptx.cuh"

struct cuda_kernel {
	const void *entry;
	size_t argument_bytes;
};

namespace
{

constexpr uint32_t CONSUMER_COUNT = 256, PRODUCER_WARP = 8, SIGNAL_WARP = 9, THREAD_COUNT = 352;
constexpr uint32_t SLOT_COUNT = 2, CHUNK_COUNT = 4;
constexpr uint32_t VECTOR_SIZE = CHUNK_COUNT * CONSUMER_COUNT, BUFFER_COUNT = 2, MAX_SPIN_COUNT = 1 << 22;

#define DEFECTS(each)                                                                                                 \
	each(none) each(missing_increment) each(missing_barrier_warp) each(missing_arrival) each(missing_acquire)     \
	        each(missing_fence) each(early_fence) each(low_threshold) each(producer_reads_ahead)                  \
	                each(early_slot_release) each(missing_slot_wait) each(extra_arrival) each(copy_in_flight)     \
	                        each(misaligned_copy) each(unsupported_copy) each(in_place_output) each(float_atomic) \
	                                each(struct_copy) each(memcpy_call) each(oversized_grid)
#define DEFECT_ENUMERATOR(name) name,
#define DEFECT_NAME(name) #name,

enum class Defect : uint8_t { DEFECTS(DEFECT_ENUMERATOR) };

struct Args {
	float *vectors;     /* [BUFFER_COUNT][block][VECTOR_SIZE] */
	uint32_t *counters; /* [task]: the number of blocks that have finished it */
	uint32_t *abort_flag;
	uint8_t *bytes; /* [block]: adjacent bytes written by different blocks are no race */
	uint32_t task_count;
	Defect defect;
};

struct Ring {
	float slots[SLOT_COUNT][CONSUMER_COUNT];
	uint64_t full[SLOT_COUNT], empty[SLOT_COUNT];
};

DEVICE Ring &get_ring()
{
	return *reinterpret_cast<Ring *>(shared_memory());
}

DEVICE float *get_vector(const Args &a, uint32_t task, uint32_t block)
{
	return a.vectors + (size_t)(task % BUFFER_COUNT * gridDim.x + block % gridDim.x) * VECTOR_SIZE;
}

DEVICE void wait_for_task(const Args &a, uint32_t task)
{
	const uint32_t threshold = gridDim.x - (a.defect == Defect::low_threshold);
	const auto load = a.defect == Defect::missing_acquire ? load_relaxed : load_acquire;

	for (uint32_t spin_count = 1; load(&a.counters[task]) < threshold; spin_count++) {
		if (spin_count == MAX_SPIN_COUNT)
			store_relaxed(a.abort_flag, 1);
		if (spin_count % 256 == 0 && load_relaxed(a.abort_flag))
			return;
		pause_thread();
	}
}

DEVICE void wait_for_mbarrier(uint64_t *mbarrier, uint32_t parity)
{
	while (!test_mbarrier(mbarrier, parity)) {
	}
}

DEVICE void fill_slot(const Args &a, uint32_t slot, const float *source)
{
	Ring &ring = get_ring();
	const uint32_t lane = threadIdx.x % 32;

	source += a.defect == Defect::misaligned_copy;
	if (has_bulk_copy() || a.defect == Defect::unsupported_copy) {
		__syncwarp();
		if (lane == 0) {
			arrive_expecting_bytes(&ring.full[slot], sizeof ring.slots[slot]);
			copy_bulk(ring.slots[slot], source, sizeof ring.slots[slot], &ring.full[slot]);
		}
		__syncwarp();
	} else {
		for (uint32_t i = lane * 4; i < CONSUMER_COUNT; i += 32 * 4)
			copy_async<16>(&ring.slots[slot][i], &source[i]);
		arrive_after_copies(&ring.full[slot]);
	}
}

/* After a timeout the data is incomplete, so the producer streams the abort flag's allocation, which is constant. */
DEVICE void run_producer(const Args &a)
{
	const float *constants = reinterpret_cast<const float *>(a.abort_flag) + 64;
	uint32_t step = 0;

	for (uint32_t task = 0; task < a.task_count; task++) {
		if (task && threadIdx.x % 32 == 0 && a.defect != Defect::producer_reads_ahead)
			wait_for_task(a, task - 1);
		const bool is_aborted = __any_sync(0xffffffff, threadIdx.x % 32 == 0 && load_relaxed(a.abort_flag));
		const float *source = is_aborted ? constants : get_vector(a, task, blockIdx.x + 1);
		for (size_t chunk = 0; chunk < CHUNK_COUNT; chunk++, step++) {
			if (a.defect != Defect::missing_slot_wait)
				wait_for_mbarrier(&get_ring().empty[step % SLOT_COUNT], (step / SLOT_COUNT + 1) % 2);
			fill_slot(a, step % SLOT_COUNT, source + chunk * CONSUMER_COUNT);
		}
	}
	if (a.defect == Defect::copy_in_flight) {
		wait_for_mbarrier(&get_ring().empty[step % SLOT_COUNT], (step / SLOT_COUNT + 1) % 2);
		fill_slot(a, step % SLOT_COUNT, constants);
	}
}

DEVICE void release_slot(const Args &a, uint32_t slot)
{
	__syncwarp();
	if (threadIdx.x % 32 == 0 ? threadIdx.x || a.defect != Defect::missing_arrival
	                          : a.defect == Defect::extra_arrival)
		arrive_mbarrier(&get_ring().empty[slot]);
	__syncwarp();
}

/* Each defect here makes all blocks write the same bytes. */
DEVICE void write_bytes(const Args &a)
{
	struct Triple {
		uint32_t words[3];
	};

	if (a.defect == Defect::float_atomic)
		atomicAdd(reinterpret_cast<float *>(a.bytes), 1.0f);
	else if (a.defect == Defect::struct_copy)
		*reinterpret_cast<Triple *>(a.bytes) = *reinterpret_cast<const Triple *>(a.bytes + 256);
	else if (a.defect == Defect::memcpy_call)
		memcpy(a.bytes, a.bytes + 256, 24);
	else
		a.bytes[blockIdx.x] = 1;
}

DEVICE float read_slot(const Args &a, uint32_t step)
{
	const uint32_t slot = step % SLOT_COUNT;

	wait_for_mbarrier(&get_ring().full[slot], step / SLOT_COUNT % 2);
	if (a.defect == Defect::early_slot_release)
		release_slot(a, slot);
	const float value = get_ring().slots[slot][threadIdx.x];
	if (a.defect != Defect::early_slot_release)
		release_slot(a, slot);
	return value;
}

DEVICE void run_consumer(const Args &a)
{
	if (threadIdx.x == 0)
		write_bytes(a);
	for (uint32_t task = 0; task < a.task_count; task++) {
		float *output = get_vector(a, task + (a.defect != Defect::in_place_output), blockIdx.x);
		if (task && threadIdx.x == 0)
			wait_for_task(a, task - 1);
		const bool is_aborted = sync_threads_or(1, CONSUMER_COUNT, load_relaxed(a.abort_flag));
		for (uint32_t chunk = 0; chunk < CHUNK_COUNT; chunk++) {
			const float value = read_slot(a, task * CHUNK_COUNT + chunk);
			if (!is_aborted)
				output[chunk * CONSUMER_COUNT + threadIdx.x] = value + 1;
		}
		sync_threads(2, CONSUMER_COUNT + 32);
	}
}

DEVICE void run_signal_warp(const Args &a)
{
	const bool is_leader = threadIdx.x % 32 == 0;

	for (uint32_t task = 0; task < a.task_count && a.defect != Defect::missing_barrier_warp; task++) {
		if (is_leader && a.defect == Defect::early_fence)
			fence_release();
		sync_threads(2, CONSUMER_COUNT + 32);
		if (is_leader && a.defect != Defect::missing_fence && a.defect != Defect::early_fence)
			fence_release();
		if (is_leader && !(a.defect == Defect::missing_increment && blockIdx.x == 1 && task == 1))
			increment_relaxed(&a.counters[task]);
	}
}

DEVICE void run_pipeline(const Args &a)
{
	if (threadIdx.x < SLOT_COUNT) {
		init_mbarrier(&get_ring().full[threadIdx.x], has_bulk_copy() ? 1 : 32);
		init_mbarrier(&get_ring().empty[threadIdx.x], CONSUMER_COUNT / 32);
	}
	__syncthreads();
	if (threadIdx.x < CONSUMER_COUNT)
		run_consumer(a);
	else if (threadIdx.x / 32 == PRODUCER_WARP)
		run_producer(a);
	else if (threadIdx.x / 32 == SIGNAL_WARP) /* the last warp exits at once */
		run_signal_warp(a);
}

} // namespace

KERNEL(pipeline, Args, THREAD_COUNT, 1, run_pipeline);

namespace
{

std::vector<void *> allocations;

template <class T> T *upload_vector(const std::vector<T> &values, cudaStream_t stream)
{
	void *memory = nullptr;

	if (cudaMalloc(&memory, values.size() * sizeof(T)))
		emu::fail("cannot allocate %zu elements", values.size());
	cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream);
	allocations.push_back(memory);
	return static_cast<T *>(memory);
}

const char *launch_pipeline(Defect defect, uint32_t task_count, cudaStream_t stream)
{
	const uint32_t block_count = emu::card()->multiProcessorCount + (defect == Defect::oversized_grid);
	const size_t size = (size_t)block_count * VECTOR_SIZE;
	std::vector<float> values(BUFFER_COUNT * size);
	cudaLaunchAttribute attribute = { cudaLaunchAttributeCooperative, { 1 } };
	const cudaLaunchConfig_t config = {
		{ block_count, 1, 1 }, { THREAD_COUNT, 1, 1 }, sizeof(Ring), stream, &attribute, 1
	};
	uint32_t is_aborted = 0;

	for (size_t i = 0; i < size; i++)
		values[i] = (float)i;
	Args a = { upload_vector(values, stream),
		   upload_vector(std::vector<uint32_t>(task_count), stream),
		   upload_vector(std::vector<uint32_t>(64 + VECTOR_SIZE), stream),
		   upload_vector(std::vector<uint8_t>(512), stream),
		   task_count,
		   defect };
	unsigned long long *end_time = nullptr;
	void *arguments[] = { &a, static_cast<void *>(&end_time) };
	if (const cudaError_t error = cudaLaunchKernelExC(&config, bolt_cuda_pipeline.entry, arguments)) {
		const bool is_last_error = cudaGetLastError() == error;
		return is_last_error && !cudaGetLastError() ? cudaGetErrorString(error) : "wrong last error";
	}
	cudaMemcpyAsync(&is_aborted, a.abort_flag, sizeof is_aborted, cudaMemcpyDeviceToHost, stream);
	cudaMemcpyAsync(values.data(), a.vectors + task_count % BUFFER_COUNT * size, size * sizeof(float),
	                cudaMemcpyDeviceToHost, stream);
	if (is_aborted)
		return "timeout";
	for (size_t i = 0; i < size; i++)
		if (values[i] != (float)((i + (size_t)task_count * VECTOR_SIZE) % size + task_count))
			return "wrong result";
	return "ok";
}

} // namespace

int main(int argc, char **argv)
{
	static const char *const names[] = { DEFECTS(DEFECT_NAME) };
	const char *const *name = std::find(names, std::end(names), std::string_view(argc > 1 ? argv[1] : "none"));
	const auto task_count = (uint32_t)(argc > 2 ? strtoul(argv[2], nullptr, 10) : 4);
	cudaStream_t stream;

	if (name == std::end(names) || !task_count) {
		fputs("usage: pipeline [DEFECT [TASK_COUNT]]\n", stderr);
		return 2;
	}
	cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
	for (int i = 0; i < 2; i++)
		puts(launch_pipeline((Defect)(name - names), task_count, stream));
	for (void *memory : allocations)
		cudaFree(memory);
	cudaStreamDestroy(stream);
	return 0;
}
