/* Shared by the C tests. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/base.h"

/* Fails the test, with the message in `e`, unless `condition` holds. */
#define assert_ok(condition, e) ((condition) ? (void)0 : fail_now(__FILE__, __LINE__, "%s", (e).text))
#define assert_that(condition, ...) ((condition) ? (void)0 : fail_now(__FILE__, __LINE__, __VA_ARGS__))
[[noreturn]] void fail_now(const char *file, int line, const char *format, ...) PRINTF_LIKE(3);

/* Every test starts from the same seed, which is $BOLT_TEST_SEED or 1.  Use seeded_test() to list it. */
extern uint64_t test_seed;
int start_test(void **state);
int end_test(void **state);
#define seeded_test(name) cmocka_unit_test_setup_teardown(name, start_test, end_test)

uint32_t random_below(size_t limit);
double random_between(double low, double high);

/* Zeroed memory, and the path of a file in an empty folder.  Both go when the test ends. */
void *test_memory(size_t count, size_t size);
const char *test_path(const char *name);

void write_file(const char *path, const void *bytes, size_t size);
