/* Fibers: a stack and a saved context for each emulated thread. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace emu
{

constexpr size_t STACK_BYTES = 256 << 10;

struct Fiber {
	void *context[5];
	uintptr_t stack_start;
};

/* The first switch to `fiber` calls `entry`, which must not return.  The stack is never freed. */
void init_fiber(Fiber &fiber, void (*entry)());
void switch_fiber(Fiber &from, Fiber &to);

} // namespace emu
