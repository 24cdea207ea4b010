/*
 * Detects data races between the warps of a cooperative launch, in global and shared memory.  Each 64-byte line has a
 * list of the reads and a list of the writes that no later write has superseded, with a mask of their bytes.  An access
 * must happen after each record that it conflicts with.  The lanes of a warp count as one agent.
 *
 * The kernel is compiled with -fsanitize=thread, and the functions at the end of this file replace that runtime.
 */
#include <dlfcn.h>

#include <cstring>
#include <unordered_map>

#include "tests/emu/block.h"

namespace emu
{
namespace
{

constexpr size_t LINE_BYTES = 64, PAGE_BYTES = 4096, LINES_PER_PAGE = PAGE_BYTES / LINE_BYTES, PAGE_CACHE_SIZE = 1024;

#define ALWAYS_INLINE __attribute__((always_inline)) inline

struct Record {
	uint64_t byte_mask;
	uint32_t epoch, next;
	int32_t code_offset; /* from record_access() */
	uint16_t warp_index; /* in the grid */
	Access kind;
};

struct CachedPage {
	uintptr_t index;
	ShadowLine *lines; /* null if the page has no global memory */
};

bool is_checking_global, is_checking_shared;
size_t shared_bytes;
std::vector<Record> records;
uint32_t first_free_record;
std::unordered_map<uintptr_t, std::vector<ShadowLine>> pages;
CachedPage page_cache[PAGE_CACHE_SIZE];

__attribute__((noinline)) void load_page(CachedPage &cached, uintptr_t index)
{
	cached = { index, nullptr };
	if (overlaps_allocation(index * PAGE_BYTES, PAGE_BYTES))
		cached.lines = pages.try_emplace(index, LINES_PER_PAGE).first->second.data();
}

/* Returns null if `address` is not checked. */
ALWAYS_INLINE ShadowLine *find_line(uintptr_t address)
{
	CachedPage &cached = page_cache[address / PAGE_BYTES % PAGE_CACHE_SIZE];

	if (const size_t offset = address - (uintptr_t)shared; offset < shared_bytes)
		return is_checking_shared ? &current_block->shadow[offset / LINE_BYTES] : nullptr;
	if (cached.index != address / PAGE_BYTES) [[unlikely]]
		load_page(cached, address / PAGE_BYTES);
	return cached.lines ? &cached.lines[address / LINE_BYTES % LINES_PER_PAGE] : nullptr;
}

bool happens_before(const Record &record, const Warp &warp)
{
	const unsigned index_in_block = record.warp_index - (warp.grid_index - warp.index);

	if (index_in_block < warp.block->warp_count && record.epoch <= warp.clock.block[index_in_block])
		return true;
	return warp.clock.grid && record.epoch <= warp.clock.grid->epochs[record.warp_index];
}

/* The address of the call in the executable, for addr2line. */
size_t get_code_address(const Record &record)
{
	Dl_info info = {};

	dladdr(reinterpret_cast<void *>(record_access), &info);
	return (uintptr_t)record_access + record.code_offset - 1 - (uintptr_t)info.dli_fbase;
}

[[noreturn]] void report_race(const Record &earlier, const Record &later, uintptr_t line_address)
{
	static const char *const names[] = { "read", "write", "atomic" };
	const uintptr_t address = line_address + __builtin_ctzll(earlier.byte_mask & later.byte_mask);
	const void *pointer = reinterpret_cast<void *>(address); /* NOLINT(performance-no-int-to-ptr) */
	const bool is_shared = address - (uintptr_t)shared < shared_bytes;
	const unsigned warp_count = current_block->warp_count;
	const char *later_name = names[(int)later.kind], *earlier_name = names[(int)earlier.kind];

	fail("%s: data race (%s after %s) in %s memory at %p, offset %zu of its allocation: no dependency orders the %s "
	     "by block %u warp %u (code %#zx) after the %s by block %u warp %u (code %#zx)",
	     current_block->launch->kernel->name, later_name, earlier_name, is_shared ? "shared" : "global", pointer,
	     is_shared ? address - (uintptr_t)shared : get_allocation_offset(pointer), later_name,
	     later.warp_index / warp_count, later.warp_index % warp_count, get_code_address(later), earlier_name,
	     earlier.warp_index / warp_count, earlier.warp_index % warp_count, get_code_address(earlier));
}

/* Checks `access` against the list at `link`.  A write removes its bytes from the records. */
inline void check_records(uint32_t *link, const Record &access, uintptr_t line_address)
{
	while (*link) {
		const uint32_t index = *link;
		Record &record = records[index];

		if (record.byte_mask & access.byte_mask) {
			if (record.warp_index != access.warp_index &&
			    !(record.kind == Access::ATOMIC && access.kind == Access::ATOMIC) &&
			    !happens_before(record, *current_thread->warp))
				report_race(record, access, line_address);
			if (access.kind == Access::WRITE && !(record.byte_mask &= ~access.byte_mask)) {
				*link = record.next;
				record.next = first_free_record;
				first_free_record = index;
				continue;
			}
		}
		link = &record.next;
	}
}

inline void add_record(uint32_t &head, const Record &access)
{
	Record &newest = records[head];
	uint32_t index = first_free_record;

	if (newest.warp_index == access.warp_index && newest.epoch == access.epoch && newest.kind == access.kind) {
		newest.byte_mask |= access.byte_mask;
		return;
	}
	if (index) {
		first_free_record = records[index].next;
	} else {
		index = (uint32_t)records.size();
		records.emplace_back();
	}
	records[index] = access;
	records[index].next = head;
	head = index;
}

__attribute__((noinline)) void record_in_line(ShadowLine &line, uintptr_t line_address, uint64_t byte_mask, Access kind,
                                              const void *code)
{
	const Warp &warp = *current_thread->warp;
	const auto code_offset = (int32_t)((uintptr_t)code - (uintptr_t)record_access);
	const Record access = {
		byte_mask, warp.clock.block[warp.index], 0, code_offset, (uint16_t)warp.grid_index, kind
	};

	check_records(&line.writes, access, line_address);
	if (kind != Access::READ)
		check_records(&line.reads, access, line_address);
	add_record(kind == Access::READ ? line.reads : line.writes, access);
}

/* The access lies within one line. */
ALWAYS_INLINE void record_part(uintptr_t address, size_t bytes, Access kind, const void *code)
{
	const uint64_t byte_mask = UINT64_MAX >> (LINE_BYTES - bytes) << address % LINE_BYTES;
	const Warp &warp = *current_thread->warp;
	ShadowLine *line = find_line(address);

	if (!line)
		return;
	/* Any write since the same warp's read in this epoch has been checked against that read. */
	if (const Record &read = records[line->reads]; kind == Access::READ && read.warp_index == warp.grid_index &&
	                                               read.epoch == warp.clock.block[warp.index] &&
	                                               !(byte_mask & ~read.byte_mask))
		return;
	record_in_line(*line, address - address % LINE_BYTES, byte_mask, kind, code);
}

__attribute__((noinline)) void record_range(uintptr_t address, size_t bytes, Access kind, const void *code)
{
	for (const uintptr_t end = address + bytes; address < end; address += bytes) {
		bytes = std::min(end - address, LINE_BYTES - address % LINE_BYTES);
		record_part(address, bytes, kind, code);
	}
}

ALWAYS_INLINE void filter_access(const void *pointer, size_t bytes, Access kind, const void *code)
{
	const auto address = (uintptr_t)pointer;

	if (!is_checking_global || address - current_thread->fiber.stack_start < STACK_BYTES)
		return;
	if (bytes && address % LINE_BYTES + bytes <= LINE_BYTES)
		record_part(address, bytes, kind, code);
	else
		record_range(address, bytes, kind, code);
}

} // namespace

void record_access(const void *address, size_t bytes, Access kind, const void *code)
{
	filter_access(address, bytes, kind, code);
}

void start_race_detection(const Launch &launch)
{
	const char *setting = getenv("BOLT_EMU_RACES");

	is_checking_shared = !setting || strcmp(setting, "all") == 0;
	is_checking_global = is_checking_shared || strcmp(setting, "global") == 0;
	if (!is_checking_global && strcmp(setting, "none") != 0)
		fail("BOLT_EMU_RACES is \"%s\", expected all, global or none", setting);
	shared_bytes = launch.shared_bytes;
	records.assign(1, {}); /* record 0 has epoch 0, so it matches no access */
	first_free_record = 0;
}

void init_shadow(Block &block)
{
	block.shadow.assign(block.launch->shared_bytes / LINE_BYTES + 1, {});
}

void stop_race_detection()
{
	is_checking_global = false;
	pages.clear();
	std::fill(page_cache, page_cache + PAGE_CACHE_SIZE, CachedPage{});
}

} // namespace emu

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are the compiler's */

#define DEFINE_HOOKS(suffix, bytes, ...)                                                             \
	extern "C" void __tsan_read##suffix(void *address, ##__VA_ARGS__)                            \
	{                                                                                            \
		emu::filter_access(address, bytes, emu::Access::READ, __builtin_return_address(0));  \
	}                                                                                            \
	extern "C" void __tsan_write##suffix(void *address, ##__VA_ARGS__)                           \
	{                                                                                            \
		emu::filter_access(address, bytes, emu::Access::WRITE, __builtin_return_address(0)); \
	}

DEFINE_HOOKS(1, 1)
DEFINE_HOOKS(2, 2)
DEFINE_HOOKS(4, 4)
DEFINE_HOOKS(8, 8)
DEFINE_HOOKS(16, 16)
DEFINE_HOOKS(_range, bytes, long bytes)

extern "C" void __tsan_init()
{
}

/* NOLINTEND(bugprone-reserved-identifier) */
