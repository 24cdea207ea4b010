/* Which card is emulated, and the emulator's own messages. */
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "tests/emu/emu.h"

namespace emu
{

void fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("emulator: ", stderr);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fputs("\n", stderr);
	fflush(nullptr); /* the trace */
	abort();
}

void trace(const char *what, const char *name, size_t number)
{
	static const char *const path = getenv("BOLT_EMU_TRACE");
	static FILE *const file = path ? fopen(path, "we") : nullptr;

	if (file)
		fprintf(file, "%s %s %zu\n", what, name, number);
}

size_t random_below(size_t limit)
{
	static const char *const seed = getenv("BOLT_TEST_SEED");
	static std::mt19937 bits(seed ? strtoul(seed, nullptr, 10) : 1);

	return bits() * limit >> 32;
}

uint64_t get_nanoseconds()
{
	static uint64_t time;

	return time += 1024; /* a reading is visible in a profile, whose resolution is 1 us */
}

const cudaDeviceProp *card()
{
	constexpr size_t GIB = 1 << 30;
	static const cudaDeviceProp cards[] = {
		{ "emulated 5090", 12, 0, 170, 99 << 10, 96 << 20, 32 * GIB, 0, 1 },
		{ "emulated 3090", 8, 6, 82, 99 << 10, 6 << 20, 24 * GIB, 0, 1 },
		{ "emulated 4090", 8, 9, 128, 99 << 10, 72 << 20, 24 * GIB, 0, 1 },
		{ "emulated H100", 9, 0, 132, 227 << 10, 50 << 20, 78 * GIB, 0, 1 },
		{ "emulated Spark", 12, 1, 48, 99 << 10, 24 << 20, 120 * GIB, 1, 1 },
		{ "emulated 2080", 7, 5, 46, 64 << 10, 4 << 20, 8 * GIB, 0, 1 },
		/* So few multiprocessors that small problems fill every loop. */
		{ "emulated toy", 9, 0, 3, 227 << 10, 1 << 20, 4 * GIB, 0, 1 },
		{ "emulated toy86", 8, 6, 5, 99 << 10, 1 << 20, 4 * GIB, 0, 1 },
	};
	const char *wanted = getenv("BOLT_EMU_CARD");

	for (const cudaDeviceProp &c : cards)
		if (!wanted || strcmp(strchr(c.name, ' ') + 1, wanted) == 0)
			return &c;
	return nullptr;
}

} // namespace emu

const char *cudaGetErrorString(cudaError_t error)
{
	if (error == cudaErrorCooperativeLaunchTooLarge)
		return "too many blocks in cooperative launch";
	return error == cudaErrorMemoryAllocation ? "out of memory" : "unspecified launch failure";
}

cudaError_t cudaDriverGetVersion(int *version)
{
	*version = emu::card() ? CUDART_VERSION : 0;
	return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *about, int)
{
	if (!emu::card())
		return cudaErrorInsufficientDriver;
	*about = *emu::card();
	return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *)
{
	attributes->ptxVersion = 10 * emu::card()->major + emu::card()->minor;
	return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value)
{
	if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
		return cudaSuccess;
	if ((size_t)value > emu::card()->sharedMemPerBlockOptin)
		emu::fail("a kernel asks for more shared memory than the card has");
	static_cast<emu::Kernel *>(const_cast<void *>(kernel))->most_shared_bytes = (size_t)value;
	return cudaSuccess;
}
