/* copy_async().  The source is read and the destination poisoned at issue; the data arrives when a thread waits. */
#include <cstring>

#include "tests/emu/block.h"

namespace emu
{

void start_copy(void *to, const void *from, size_t bytes, bool has_source)
{
	Copy copy = { to, {}, (uint32_t)bytes, current_thread->copy_group };

	check_shared(to, bytes, bytes);
	if ((uintptr_t)from & (bytes - 1) || memory_of(from, has_source ? bytes : 1) != Memory::CARD)
		fail_in_thread("the source %p of a copy of %zu bytes is not aligned, or not in device memory", from,
		               bytes);
	if (has_source) {
		record_access(from, bytes, Access::READ, __builtin_return_address(0));
		memcpy(copy.data, from, bytes);
	}
	record_access(to, bytes, Access::WRITE, __builtin_return_address(0));
	memset(to, 0xff, bytes);
	current_thread->copies.push_back(copy);
}

void commit_copies()
{
	current_thread->copy_group++;
}

void finish_copies(size_t pending_group_count)
{
	Thread &thread = *current_thread;
	size_t copy_count = thread.completed_copy_count;

	for (const Copy &copy : thread.copies) {
		if (thread.copy_group - copy.group <= pending_group_count)
			break;
		/* Other warps need a barrier after this wait, not only after the issue. */
		record_access(copy.to, copy.bytes, Access::WRITE, __builtin_return_address(0));
		copy_count++;
	}
	complete_copies(thread, copy_count);
}

/* `copy_count` includes the copies of `thread` that have already completed. */
void complete_copies(Thread &thread, size_t copy_count)
{
	auto copy = thread.copies.begin();

	for (; thread.completed_copy_count < copy_count; thread.completed_copy_count++, ++copy)
		memcpy(copy->to, copy->data, copy->bytes);
	thread.copies.erase(thread.copies.begin(), copy);
}

void check_no_copies_in_flight(const Block &block)
{
	size_t copy_count = 0;

	for (const Mbarrier &mbarrier : block.mbarriers)
		copy_count += mbarrier.bulk_copies.size();
	for (unsigned warp = 0; warp < block.warp_count; warp++)
		for (const Thread &thread : block.warps[warp]->lanes)
			copy_count += thread.copies.size();
	if (copy_count)
		fail("%s: block %zu exits with %zu asynchronous copies in flight", block.launch->kernel->name,
		     block.index, copy_count);
}

} // namespace emu
