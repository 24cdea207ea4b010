/* Streams, events and graphs.  Work mostly waits in its stream until something needs it; now and then it runs at once.
 */
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "tests/emu/emu.h"

struct EmuGraph {
	std::vector<emu::Launch> launches;
};

struct EmuStream {
	struct Work {
		std::optional<emu::Launch> launch;
		std::function<void()> other;
	};
	std::deque<Work> waiting;
	size_t done = 0;
	EmuGraph *capture = nullptr;

	size_t end() const
	{
		return done + waiting.size();
	}

	/* As KERNEL() does on a GPU, at its second parameter, which is the last word of the arguments. */
	static void record_end_time(const emu::Launch &launch)
	{
		if (auto *end_time = std::bit_cast<unsigned long long *>(launch.arguments.back()))
			*end_time = emu::get_nanoseconds();
	}

	void run_until(size_t count)
	{
		const bool dry = getenv("BOLT_EMU_DRY") && emu::holds_large_allocation();

		for (; done < count; done++, waiting.pop_front()) {
			const auto &launch = waiting[0].launch, &next = done + 1 < count ? waiting[1].launch : launch;
			const bool overlapped = done + 1 < count && next && next->overlaps;
			if (!launch) {
				waiting[0].other();
			} else if (!dry) {
				emu::run(*launch, overlapped ? &*next : nullptr);
				record_end_time(*launch);
			}
		}
	}

	cudaError_t add(std::function<void()> work)
	{
		if (capture)
			emu::fail("only kernels can be captured");
		waiting.push_back({ std::nullopt, std::move(work) });
		if (emu::random_below(4) == 0)
			run_until(end());
		return cudaSuccess;
	}
};

struct EmuEvent {
	EmuStream *stream = nullptr;
	size_t position = 0;

	void wait() const
	{
		if (stream)
			stream->run_until(position);
	}
};

namespace
{

using emu::Memory;

std::set<EmuStream *> streams;
cudaError_t crashed, launch_error;

bool is_named(const emu::Kernel *kernel, const char *variable)
{
	const char *name = getenv(variable);

	return name && strcmp(name, kernel->name) == 0;
}

/* Any argument that is the address of the host's ordinary memory would fault on a card. */
void check_pointers(const emu::Launch &l)
{
	for (const uint64_t word : l.arguments) {
		unsigned char resident;
		void *address = reinterpret_cast<void *>(word); /* NOLINT(performance-no-int-to-ptr) */
		if (word >> 44 >= 5 && word >> 48 == 0 && emu::memory_of(address, 0) == Memory::PAGEABLE &&
		    mincore(static_cast<char *>(address) - word % 4096, 1, &resident) == 0)
			emu::fail("%s is given a pointer to pageable memory", l.kernel->name);
	}
}

void check_limits(const emu::Launch &l)
{
	if (!l.grid.x || !l.grid.y || !l.grid.z || l.grid.x > INT32_MAX || l.grid.y > 65535 || l.grid.z > 65535 ||
	    !l.block.x || l.block.x % 32 || l.block.x > l.kernel->most_threads || l.block.y != 1 || l.block.z != 1 ||
	    l.shared_bytes > l.kernel->most_shared_bytes || l.kernel->argument_bytes > 4096)
		emu::fail("%s cannot be launched on %u x %u x %u blocks of %u threads, with %zu bytes shared",
		          l.kernel->name, l.grid.x, l.grid.y, l.grid.z, l.block.x, l.shared_bytes);
	if (l.overlaps && emu::card()->major < 9)
		emu::fail("this card cannot overlap kernels");
}

bool has_attribute(const cudaLaunchConfig_t *config, int id)
{
	for (unsigned i = 0; i < config->numAttrs; i++)
		if (const cudaLaunchAttribute &attribute = config->attrs[i]; attribute.id == id)
			return id == cudaLaunchAttributeCooperative
			               ? attribute.val.cooperative
			               : attribute.val.programmaticStreamSerializationAllowed;
	return false;
}

/* A cooperative launch gets one block for each SM. */
bool is_refused(const emu::Launch &l)
{
	return is_named(l.kernel, "BOLT_EMU_REFUSE") ||
	       (l.is_cooperative && (size_t)l.grid.x * l.grid.y * l.grid.z > (size_t)emu::card()->multiProcessorCount);
}

} // namespace

cudaError_t cudaGetLastError()
{
	const cudaError_t error = std::exchange(launch_error, cudaSuccess);

	return crashed ? crashed : error;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
	streams.insert(*stream = new EmuStream);
	return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
	if (stream->capture)
		emu::fail("a stream is waited for while it is being captured");
	emu::trace("synchronize", "stream", stream->end());
	stream->run_until(stream->end());
	return crashed;
}

cudaError_t cudaDeviceSynchronize()
{
	for (EmuStream *stream : streams)
		cudaStreamSynchronize(stream);
	return crashed;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
	cudaStreamSynchronize(stream);
	streams.erase(stream);
	delete stream;
	return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
	*event = new EmuEvent;
	return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
	delete event;
	return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
	*event = { stream, stream->end() };
	return stream->add([] {});
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
	emu::trace("synchronize", "event", event->position);
	event->wait();
	return crashed;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned)
{
	return stream->add([recorded = *event] { recorded.wait(); });
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream)
{
	if (emu::memory_of(to, bytes) != Memory::CARD)
		emu::fail("a memset leaves the card's memory");
	return stream->add([=] { memset(to, byte, bytes); });
}

/* Pageable memory is done with when the call returns; pinned memory is read or written when the copy's turn comes. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream)
{
	const Memory target = emu::memory_of(to, bytes), source = emu::memory_of(from, bytes);

	if (bytes == 0)
		return cudaSuccess;
	if ((target == Memory::CARD) != (kind != cudaMemcpyDeviceToHost) ||
	    (source == Memory::CARD) != (kind != cudaMemcpyHostToDevice))
		emu::fail("a copy of %zu bytes is not between the kinds of memory that it names", bytes);
	emu::trace("copy", kind == cudaMemcpyDeviceToHost ? "out" : "in", bytes);
	if (source == Memory::PAGEABLE) {
		const std::vector<char> staged(static_cast<const char *>(from),
		                               static_cast<const char *>(from) + bytes);
		return stream->add([=] { memcpy(to, staged.data(), bytes); });
	}
	stream->add([=] { memcpy(to, from, bytes); });
	return target == Memory::PAGEABLE ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *entry, void **arguments)
{
	const auto *kernel = static_cast<const emu::Kernel *>(entry);
	EmuStream *stream = config->stream;
	emu::Launch l = { kernel,
		          config->gridDim,
		          config->blockDim,
		          config->dynamicSmemBytes,
		          has_attribute(config, cudaLaunchAttributeProgrammaticStreamSerialization),
		          has_attribute(config, cudaLaunchAttributeCooperative),
		          emu::card()->major >= 9,
		          std::vector<uint64_t>((kernel->argument_bytes + 7) / 8) };

	memcpy(l.arguments.data(), *arguments, kernel->argument_bytes);
	l.arguments.push_back(*static_cast<const uint64_t *>(arguments[1]));
	check_limits(l);
	check_pointers(l);
	if (is_refused(l))
		return launch_error = cudaErrorCooperativeLaunchTooLarge;
	if (is_named(kernel, "BOLT_EMU_BROKEN"))
		return cudaSuccess;
	if (stream->capture) {
		stream->capture->launches.push_back(l);
	} else {
		emu::trace("launch", kernel->name, (size_t)l.grid.x * l.grid.y * l.grid.z);
		stream->waiting.push_back({ l, nullptr });
	}
	return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode)
{
	stream->capture = new EmuGraph;
	return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
	*graph = stream->capture;
	stream->capture = nullptr;
	return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long)
{
	*made = new EmuGraph(*graph);
	return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream)
{
	emu::trace("replay", "kernels", graph->launches.size());
	stream->add([] {});
	for (const emu::Launch &l : graph->launches) {
		crashed = is_named(l.kernel, "BOLT_EMU_CRASH") ? cudaErrorLaunchFailure : crashed;
		stream->waiting.push_back({ l, nullptr });
	}
	return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
	delete graph;
	return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph)
{
	return cudaGraphDestroy(graph);
}
