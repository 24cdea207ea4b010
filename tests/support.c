#include "tests/support.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/file.h"

uint64_t test_seed;

static uint64_t first_seed;
static char folder[BOLT_PATH_MAX];
static struct block {
	struct block *next;
	alignas(64) char bytes[];
} *blocks;

void fail_now(const char *file, int line, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vprint_error(format, arguments);
	va_end(arguments);
	print_error(" (seed %llu)\n", (unsigned long long)first_seed);
	_fail(file, line);
	abort();
}

int start_test(void **state)
{
	const char *given = getenv("BOLT_TEST_SEED");

	(void)state;
	test_seed = first_seed = given ? strtoull(given, NULL, 10) : 1;
	return 0;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *where)
{
	(void)about, (void)kind, (void)where;
	return remove(path);
}

int end_test(void **state)
{
	(void)state;
	for (struct block *next; blocks; blocks = next) {
		next = blocks->next;
		free(blocks);
	}
	int status = *folder ? nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) : 0;
	*folder = '\0';
	return status;
}

uint32_t random_below(size_t limit)
{
	return (uint32_t)(bolt_random(&test_seed) % limit);
}

double random_between(double low, double high)
{
	return low + (high - low) * bolt_unit(bolt_random(&test_seed));
}

void *test_memory(size_t count, size_t size)
{
	void *memory = NULL;

	assert_that(posix_memalign(&memory, 64, sizeof *blocks + count * size) == 0, "out of memory");
	struct block *b = memory;
	b->next = blocks;
	blocks = b;
	return memset(b->bytes, 0, count * size);
}

const char *test_path(const char *name)
{
	const char *temporary = getenv("TMPDIR");

	if (!*folder) {
		bolt_path_join(folder, temporary ? temporary : "/tmp", "bolt-test-XXXXXX");
		assert_non_null(mkdtemp(folder));
	}
	return bolt_path_join(test_memory(BOLT_PATH_MAX, 1), folder, name);
}

void write_file(const char *path, const void *bytes, size_t size)
{
	struct bolt_error e;

	assert_ok(bolt_make_parents(path, 0700, &e) == 0, e);
	FILE *f = fopen(path, "we");
	assert_that(f && fwrite(bytes, 1, size, f) == size && fclose(f) == 0, "cannot write %s", path);
}
