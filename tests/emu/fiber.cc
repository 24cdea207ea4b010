/* Fiber stacks and the context switch. */
#include <sys/mman.h>
#include <ucontext.h>

#include "tests/emu/emu.h"
#include "tests/emu/fiber.h"

namespace emu
{
namespace
{

/*
 * A cooperative launch has up to 60,000 fibers, and a guard page costs two of the 65,530 mappings that Linux allows a
 * process.  All blocks run the same code, so the guard pages of the first stacks detect an overflow.
 */
constexpr size_t GUARDED_STACK_COUNT = 4096, STACKS_PER_MAPPING = 256, PAGE_BYTES = 4096;

/* Returns the top of the stack.  Its offset varies, or the tops of all stacks would share a few cache sets. */
uint8_t *allocate_stack(Fiber &fiber)
{
	static uint8_t *mapping;
	static size_t stack_count;
	const size_t index = stack_count++;

	if (index % STACKS_PER_MAPPING == 0) {
		mapping = static_cast<uint8_t *>(mmap(nullptr, STACKS_PER_MAPPING * STACK_BYTES, PROT_READ | PROT_WRITE,
		                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
		if (mapping == MAP_FAILED)
			fail("cannot map the stack of fiber %zu", index);
		madvise(mapping, STACKS_PER_MAPPING * STACK_BYTES, MADV_NOHUGEPAGE);
	}
	uint8_t *start = mapping + index % STACKS_PER_MAPPING * STACK_BYTES;
	if (index < GUARDED_STACK_COUNT && mprotect(start, PAGE_BYTES, PROT_NONE) < 0)
		fail("cannot protect the guard page of fiber %zu", index);
	fiber.stack_start = (uintptr_t)start;
	return start + STACK_BYTES - index * 1031 % 1024 * 64;
}

} // namespace

/* The compiler must assume that a call to such a function can do anything. */
#ifdef __clang__
#define OPAQUE noinline, no_sanitize("address", "undefined")
#else
#define OPAQUE noipa, no_sanitize("address", "undefined")
#endif

#ifdef __x86_64__

/* The lanes of a warp have identical call stacks, so the processor predicts the returns after a switch between them. */
__attribute__((naked, OPAQUE)) void switch_fiber(Fiber &, Fiber &)
{
	asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
	    "mov %rsp, (%rdi); mov (%rsi), %rsp;"
	    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void init_fiber(Fiber &fiber, void (*entry)())
{
	/* Six registers, the return address of switch_fiber(), and a null return address for `entry`. */
	auto *frame = reinterpret_cast<uintptr_t *>(allocate_stack(fiber)) - 8;

	frame[6] = (uintptr_t)entry;
	fiber.context[0] = frame;
}

#else

namespace
{

Fiber parent_fiber, *new_fiber;
void (*new_entry)();

/* The builtins save three registers, whereas setcontext() makes a system call; so it only starts a fiber. */
__attribute__((OPAQUE)) void restore_context(Fiber &to, const ucontext_t *start)
{
	if (start)
		setcontext(start);
	__builtin_longjmp(to.context, 1);
}

__attribute__((OPAQUE)) void swap_context(Fiber &from, Fiber &to, const ucontext_t *start)
{
	if (!__builtin_setjmp(from.context))
		restore_context(to, start);
}

void enter_fiber()
{
	void (*const entry)() = new_entry;

	switch_fiber(*new_fiber, parent_fiber);
	entry();
}

} // namespace

void switch_fiber(Fiber &from, Fiber &to)
{
	swap_context(from, to, nullptr);
}

void init_fiber(Fiber &fiber, void (*entry)())
{
	uint8_t *top = allocate_stack(fiber);
	const size_t stack_bytes = (uintptr_t)top - fiber.stack_start;
	ucontext_t start;

	getcontext(&start);
	start.uc_stack = { top - stack_bytes, 0, stack_bytes };
	start.uc_link = nullptr;
	makecontext(&start, enter_fiber, 0);
	new_fiber = &fiber;
	new_entry = entry;
	swap_context(parent_fiber, fiber, &start);
}

#endif

} // namespace emu
