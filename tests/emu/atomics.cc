/* Atomic words of global memory: their happens-before edges, and the threads that poll them. */
#include <map>

#include "tests/emu/block.h"

namespace emu
{
namespace
{

struct Word {
	GridClock clock; /* all that its updates have released */
	std::vector<Thread *> sleeping_threads;
	size_t index; /* within its allocation */
	bool is_acquired, is_skipped;
};

std::map<const uint32_t *, Word> words;
std::pair<const uint32_t *, Word *> last_lookup;

bool is_cooperative()
{
	return current_block->launch->is_cooperative;
}

void check_word(const uint32_t *address)
{
	if ((uintptr_t)address % 4 || memory_of(address, 4) == Memory::PAGEABLE)
		fail_in_thread("the atomic word at %p is not aligned, or not in global memory", (const void *)address);
}

Word &find_word(const uint32_t *address)
{
	if (last_lookup.second && last_lookup.first == address)
		return *last_lookup.second;
	const auto [entry, is_new] = words.try_emplace(address);
	Word &word = entry->second;
	if (is_new) {
		const char *skipped_index = getenv("BOLT_EMU_SKIP_WAIT");
		check_word(address);
		word.index = get_allocation_offset(address) / 4;
		word.is_skipped = skipped_index && *skipped_index && strtoull(skipped_index, nullptr, 10) == word.index;
	}
	last_lookup = { address, &word };
	return word;
}

void wake_sleeping_threads(Word &word)
{
	for (Thread *thread : word.sleeping_threads)
		if (thread->state == State::AT_WORD)
			wake_thread(*thread);
	word.sleeping_threads.clear();
	progress_count++;
}

void release_to_word(Word &word)
{
	if (current_thread->fence_clock)
		publish_clock(word.clock, *current_thread->fence_clock, current_block->index,
		              get_block_count(*current_block->launch), current_block->warp_count);
	wake_sleeping_threads(word);
}

uint32_t exchange_word(uint32_t *address, uint32_t value)
{
	const uint32_t old_value = *address;

	*address = value;
	if (is_cooperative() && (uintptr_t)address - (uintptr_t)shared >= current_block->launch->shared_bytes) {
		Word &word = find_word(address);
		join_clocks(current_thread->observed_clock, word.clock);
		release_to_word(word);
	}
	return old_value;
}

bool has_changed(const Poll &poll)
{
	return poll.address && *static_cast<const uint32_t *>(poll.address) != poll.value;
}

} // namespace

uint32_t load_acquire(const uint32_t *address)
{
	if (!is_cooperative())
		return load_relaxed(address);
	Word &word = find_word(address);
	word.is_acquired = true;
	if (word.is_skipped)
		return UINT32_MAX;
	join_clocks(current_thread->warp->clock.grid, word.clock);
	current_thread->poll = { address, *address };
	return *address;
}

uint32_t load_relaxed(const uint32_t *address)
{
	check_word(address);
	current_thread->relaxed_poll = { address, *address };
	return *address;
}

void store_relaxed(uint32_t *address, uint32_t value)
{
	check_word(address);
	*address = value;
	if (!is_cooperative())
		return;
	Word &word = find_word(address);
	word.clock.reset(); /* a store ends the release sequence */
	wake_sleeping_threads(word);
	resume_stalled_block();
}

void increment_relaxed(uint32_t *address)
{
	check_word(address);
	++*address;
	if (!is_cooperative())
		return;
	release_to_word(find_word(address));
	offer_preemption();
}

void fence_release()
{
	Thread &thread = *current_thread;

	if (!is_cooperative())
		return;
	if (!thread.fence_clock)
		thread.fence_clock = std::make_unique<Clock>();
	release_warp_clock(*thread.warp, *thread.fence_clock);
}

void fence_acquire_release()
{
	join_clocks(current_thread->warp->clock.grid, current_thread->observed_clock);
	fence_release();
}

uint32_t add_atomically(uint32_t *address, uint32_t value)
{
	record_access(address, sizeof *address, Access::ATOMIC, __builtin_return_address(0));
	return exchange_word(address, *address + value);
}

uint32_t increment_modulo(uint32_t *address, uint32_t max_value)
{
	return exchange_word(address, *address >= max_value ? 0 : *address + 1);
}

void or_atomically(uint32_t *address, uint32_t value)
{
	record_access(address, sizeof *address, Access::ATOMIC, __builtin_return_address(0));
	*address |= value;
}

void max_atomically(unsigned long long *address, unsigned long long value)
{
	record_access(address, sizeof *address, Access::ATOMIC, __builtin_return_address(0));
	*address = std::max(*address, value);
}

void pause_thread()
{
	Thread &thread = *current_thread;

	if (!is_cooperative())
		fail_in_thread("a spin loop needs a cooperative launch");
	if (!is_spin_forced() && !has_changed(thread.poll) && !has_changed(thread.relaxed_poll)) {
		for (const void *address : { thread.poll.address, thread.relaxed_poll.address })
			if (address)
				find_word(static_cast<const uint32_t *>(address)).sleeping_threads.push_back(&thread);
		suspend_thread(State::AT_WORD);
	}
	thread.poll = thread.relaxed_poll = {};
}

void finish_atomics(const Launch &launch)
{
	for (const auto &[address, word] : words)
		if (word.is_acquired)
			trace("wait", launch.kernel->name, word.index);
	words.clear();
	last_lookup = {};
}

} // namespace emu
