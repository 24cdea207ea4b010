/* What every file needs: the standard types, a few macros, and the way a failure is reported. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX, howmany, roundup */
#include <sys/types.h>

#define BOLT_VERSION "0.1"
#define LEN(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#ifdef __CUDACC__ /* a function that kernels call too */
#define BOLT_INLINE static inline __host__ __device__
#else
#define BOLT_INLINE static inline
#endif
#define GIB(bytes) ((double)(bytes) / (1 << 30))

/* One line for the user.  A function that takes one returns -1 or NULL after filling it in. */
struct bolt_error {
	char text[1024];
};

void bolt_error_set(struct bolt_error *e, const char *format, ...) PRINTF_LIKE(2);

/* Puts "WHERE: " before the message that e already holds. */
void bolt_error_locate(struct bolt_error *e, const char *format, ...) PRINTF_LIKE(2);

/* Macros, so that compilers and analysers see the -1. */
#define bolt_fail(e, ...) (bolt_error_set(e, __VA_ARGS__), -1)
#define bolt_fail_in(e, ...) (bolt_error_locate(e, __VA_ARGS__), -1)
#define bolt_fail_memory(e) bolt_fail(e, "out of memory")

/* Zeroed memory for free(3). */
void *bolt_alloc(size_t count, size_t size, struct bolt_error *e);

/* Seconds on a clock that never goes back. */
double bolt_now(void);

/* A one-to-one scramble of 64 bits (the SplitMix64 finaliser): our hash of integers and our source of noise. */
BOLT_INLINE uint64_t bolt_mix(uint64_t x)
{
	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

static inline uint64_t bolt_random(uint64_t *state)
{
	return bolt_mix(*state += 0x9e3779b97f4a7c15);
}

/* Uniform on (0, 1), ends excluded. */
static inline double bolt_unit(uint64_t bits)
{
	return ((double)(bits >> 12) + 0.5) * 0x1p-52;
}
