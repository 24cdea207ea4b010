/* How fast the threads can read memory. */
#include <sys/mman.h>

#include "kernels/cpu/cpu.h"

enum { PIECE = 2 << 20, STREAMS = 4, LINE = 64 };

/* Pages that were never written would all be the same one. */
static void touch(void *memory, size_t index, uint32_t thread)
{
	(void)thread;
	for (size_t at = 0; at < PIECE; at += 4096)
		((char *)memory)[index * PIECE + at] = 1;
}

static void read_piece(void *memory, size_t index, uint32_t thread)
{
	const volatile char *bytes = (char *)memory + index * PIECE;

	(void)thread;
	for (size_t at = 0; at < PIECE / STREAMS; at += LINE)
		for (size_t i = 0; i < STREAMS; i++)
			(void)bytes[i * (PIECE / STREAMS) + at];
}

double bolt_cpu_bandwidth(size_t bytes, uint32_t threads)
{
	const size_t pieces = howmany(bytes, PIECE);
	void *memory = mmap(NULL, pieces * PIECE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	double best = 0;

	if (memory == MAP_FAILED)
		return 0;
	struct bolt_threads *team = bolt_threads_start(threads, &(struct bolt_error){ "" });
	madvise(memory, pieces * PIECE, MADV_HUGEPAGE);
	if (team)
		bolt_threads_for(team, pieces, touch, memory);
	for (int trial = 0; team && trial < 8; trial++) {
		const double start = bolt_now();
		bolt_threads_for(team, pieces, read_piece, memory);
		const double rate = (double)(pieces * PIECE) / (bolt_now() - start);
		best = MAX(best, rate);
	}
	bolt_threads_stop(team);
	munmap(memory, pieces * PIECE);
	return best;
}
