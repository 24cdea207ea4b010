/* The card's memory and pinned memory.  Both start as all ones, which is NaN in every type. */
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/emu/emu.h"

namespace
{

constexpr size_t PATTERN_BYTES = 16 << 20, CONTEXT_BYTES = 300 << 20;

struct Allocation {
	uintptr_t start;
	size_t bytes;
	emu::Memory kind;
};

std::map<uintptr_t, Allocation> allocations;
Allocation last_found;
size_t on_card = CONTEXT_BYTES;

/* Copies of one file of ones, so that only the pages that get written cost anything. */
void *map_poisoned(size_t bytes)
{
	static const int pattern = [] {
		const int fd = memfd_create("poison", MFD_CLOEXEC);
		const std::vector<uint8_t> ones(PATTERN_BYTES, 0xff);
		if (write(fd, ones.data(), ones.size()) != (ssize_t)ones.size())
			emu::fail("cannot make the poison");
		return fd;
	}();
	auto *start = static_cast<char *>(
	        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

	for (size_t at = 0; at < bytes; at += PATTERN_BYTES)
		if (start == MAP_FAILED || mmap(start + at, std::min(bytes - at, PATTERN_BYTES), PROT_READ | PROT_WRITE,
		                                MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, pattern, 0) == MAP_FAILED)
			return nullptr;
	return start;
}

/* The smaller ones come from the heap, where AddressSanitizer guards them. */
bool is_mapped(size_t bytes)
{
	return bytes > 4 * PATTERN_BYTES;
}

cudaError_t allocate(void **memory, size_t bytes, emu::Memory kind)
{
	*memory = nullptr;
	if (kind == emu::Memory::CARD && on_card + bytes > emu::card()->totalGlobalMem)
		return cudaErrorMemoryAllocation;
	if (is_mapped(bytes))
		*memory = map_poisoned(bytes);
	else if (posix_memalign(memory, 256, bytes) == 0)
		memset(*memory, 0xff, bytes);
	if (!*memory)
		return cudaErrorMemoryAllocation;
	allocations[(uintptr_t)*memory] = { (uintptr_t)*memory, bytes, kind };
	on_card += kind == emu::Memory::CARD ? bytes : 0;
	emu::trace("holding", "card", on_card - CONTEXT_BYTES);
	return cudaSuccess;
}

cudaError_t release(void *memory, emu::Memory kind)
{
	const auto found = allocations.find((uintptr_t)memory);

	if (found == allocations.end() || found->second.kind != kind)
		emu::fail("memory is freed that was not allocated so");
	cudaDeviceSynchronize();
	on_card -= kind == emu::Memory::CARD ? found->second.bytes : 0;
	if (is_mapped(found->second.bytes))
		munmap(memory, found->second.bytes);
	else
		free(memory);
	allocations.erase(found);
	last_found = {};
	return cudaSuccess;
}

} // namespace

emu::Memory emu::memory_of(const void *address, size_t bytes)
{
	const auto start = (uintptr_t)address;
	const auto holds = [&](const Allocation &a) { return start >= a.start && start + bytes <= a.start + a.bytes; };

	if (!holds(last_found)) {
		auto after = allocations.upper_bound(start);
		if (after == allocations.begin() || !holds(std::prev(after)->second))
			return Memory::PAGEABLE;
		last_found = std::prev(after)->second;
	}
	return last_found.kind;
}

bool emu::holds_large_allocation()
{
	return std::any_of(allocations.begin(), allocations.end(),
	                   [](auto &each) { return is_mapped(each.second.bytes); });
}

bool emu::overlaps_allocation(uintptr_t start, size_t bytes)
{
	auto entry = allocations.lower_bound(start + bytes);

	if (entry == allocations.begin())
		return false;
	--entry;
	return entry->first + entry->second.bytes > start;
}

size_t emu::get_allocation_offset(const void *address)
{
	return memory_of(address, 1) == Memory::PAGEABLE ? 0 : (uintptr_t)address - last_found.start;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total)
{
	*total = emu::card()->totalGlobalMem;
	*available = *total - on_card;
	return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
	return allocate(memory, bytes, emu::Memory::CARD);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned)
{
	return allocate(memory, bytes, emu::Memory::PINNED);
}

cudaError_t cudaFree(void *memory)
{
	return release(memory, emu::Memory::CARD);
}

cudaError_t cudaFreeHost(void *memory)
{
	return release(memory, emu::Memory::PINNED);
}
