#include <math.h>
#include <openssl/sha.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "base/blocks.h"
#include "base/machine.h"
#include "base/threads.h"
#include "media/picture.h"
#include "tests/support.h"

static void assert_decodes(enum bolt_type type, const uint8_t *block, const float *want, size_t count)
{
	float got[256];

	bolt_type_decode(type, got, block, bolt_type_info(type).weights);
	for (size_t i = 0; i < count; i++)
		assert_that(got[i] == want[i], "%s weight %zu is %g, expected %g", bolt_type_info(type).name, i, got[i],
		            want[i]);
}

/* The values are those of ggml's decoder. */
static void test_known_blocks(void **state)
{
	static const uint8_t iq2[66] = { 0x00, 0x3c, 0x00, 0x01, 0x02, 0x03, 0x81, 0x01, 0xe0, 0x3f };
	static const uint8_t nvfp4[36] = { 0x38, 0x40, 0x00, 0x00, 0x91, 0xa2, 0xb3, 0xc4, 0xd5, 0xe6, 0xf7, 0x00 };
	static const uint8_t q8[34] = { 0x00, 0xb8, 0x02, 0x80, 0x7f };

	(void)state;
	assert_decodes(BOLT_IQ2_XXS, iq2,
	               (float[]){ -7,      7,       7, 7, 7, 7, 7, -7, -37.625f, -7,       7,  7,  7,  7,  7,  7,
	                          21.875f, 21.875f, 7, 7, 7, 7, 7, 7,  -7,       -37.625f, -7, -7, -7, -7, -7, -7 },
	               32);
	assert_decodes(BOLT_NVFP4, nvfp4,
	               (float[]){ 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6, 0 }, 16);
	assert_decodes(BOLT_Q8_0, q8, (float[]){ -1, 64, -63.5f, 0 }, 4);
}

static void test_every_half_rounds_to_nearest_even(void **state)
{
	(void)state;
	for (uint16_t half = 0; half < 0x7bff; half++) {
		float value = bolt_half_float(half), middle = (value + bolt_half_float(half + 1)) / 2;
		assert_true(value == (half < 0x400 ? ldexpf(half, -24)
		                                   : ldexpf((float)(0x400 | half % 0x400), half / 0x400 - 25)));
		assert_int_equal(bolt_float_half(-value), half | 0x8000);
		assert_int_equal(bolt_float_half(nextafterf(middle, 0)), half);
		assert_int_equal(bolt_float_half(middle), half + half % 2);
		assert_int_equal(bolt_float_half(nextafterf(middle, INFINITY)), half + 1);
	}
	assert_int_equal(bolt_float_half(1e9f), 0x7bff);
	assert_true(isnan(bolt_half_float(bolt_float_half(NAN))));
}

static void put(const char *name, const char *text)
{
	write_file(test_path(name), text, strlen(text));
}

static void test_cgroup_limits(void **state)
{
	(void)state;
	put("v2", "0::/jobs/ours\n");
	put("root/jobs/cpu.max", "250000 100000\n");
	put("root/jobs/memory.max", "max\n");
	put("root/jobs/ours/cpu.max", "max 100000\n");
	put("root/jobs/ours/memory.max", "5000\n");
	put("root/jobs/ours/memory.stat", "file 3000\nanon 1000\n");
	struct bolt_cgroup_limits two = bolt_cgroup_limits(test_path("v2"), test_path("root"));
	assert_true(two.processors == 2.5 && two.memory == 4000);

	/* In a container the path is the host's, and the limits are at the root. */
	put("v1", "4:cpu,cpuacct:/docker/x\n3:memory:/\n");
	put("root/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
	put("root/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
	put("root/memory/memory.limit_in_bytes", "7000\n");
	struct bolt_cgroup_limits one = bolt_cgroup_limits(test_path("v1"), test_path("root"));
	assert_true(one.processors == 3 && one.memory == 7000);

	put("root/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
	assert_true(isinf(bolt_cgroup_limits(test_path("v1"), test_path("root")).processors));
}

enum { THREADS = 5, TASKS = 40 };

struct tally {
	atomic_int runs[TASKS];
	size_t tasks, promised[THREADS];
	atomic_bool misled;
};

static void count(void *context, size_t index, uint32_t thread)
{
	(void)thread;
	((struct tally *)context)->runs[index]++;
}

static void count_ahead(void *context, size_t index, size_t next, uint32_t thread)
{
	struct tally *t = context;

	t->runs[index]++;
	if (t->promised[thread] && t->promised[thread] != index)
		t->misled = true;
	t->promised[thread] = next < t->tasks ? next : 0;
}

static void test_threads_run_each_task_once(void **state)
{
	struct bolt_error e;
	struct bolt_threads *team = bolt_threads_start(THREADS, &e);

	(void)state;
	assert_ok(team, e);
	for (int job = 0; job < 2000; job++) {
		size_t tasks = random_below(TASKS + 1);
		struct tally t = { .tasks = tasks };
		if (job % 500 == 0)
			usleep(30000); /* long enough for the team to fall asleep */
		if (job % 2)
			bolt_threads_for(team, tasks, count, &t);
		else
			bolt_threads_for_ahead(team, tasks, count_ahead, &t);
		for (size_t i = 0; i < TASKS; i++)
			assert_int_equal(t.runs[i], i < tasks);
		for (size_t i = 0; i < THREADS; i++)
			assert_int_equal(t.promised[i], 0);
		assert_false(t.misled);
	}
	bolt_threads_stop(team);
}

static uint32_t draw_below(uint64_t *state, uint32_t limit)
{
	*state = *state * 6364136223846793005 + 1442695040888963407;
	return (uint32_t)((*state >> 33) % limit);
}

static void assert_grids(uint64_t seed, size_t cases, uint32_t longer, uint32_t shorter, const char *want)
{
	struct bolt_text lines = { 0 };
	uint8_t digest[SHA256_DIGEST_LENGTH];
	char hex[2 * sizeof digest + 1];

	for (size_t i = 0; i < cases; i++) {
		uint32_t sides[2];
		sides[0] = 1 + draw_below(&seed, longer);
		sides[1] = 1 + draw_below(&seed, shorter);
		const uint32_t swap = draw_below(&seed, 2), width = sides[swap], height = sides[!swap];
		const struct bolt_grid g = bolt_image_grid(width, height, 1024, 13312);
		bolt_text_printf(&lines, "%s%u %u ", i ? "\n" : "", width, height);
		if (g.rows)
			bolt_text_printf(&lines, "%u %u %zu", 16 * g.columns, 16 * g.rows, bolt_grid_patches(g) / 4);
		else
			bolt_text_put(&lines, "error");
	}
	SHA256((const uint8_t *)lines.data, lines.size, digest);
	bolt_text_free(&lines);
	for (size_t i = 0; i < sizeof digest; i++)
		snprintf(hex + 2 * i, 3, "%02x", digest[i]);
	assert_string_equal(hex, want);
}

/* The sizes and the digests of NVIDIA's processor's answers are from ai-dynamo/frontend-crates (Apache-2.0). */
static void test_image_grids(void **state)
{
	(void)state;
	assert_grids(1, 20000, 4096, 4096, "a4d0a92bcc117b2800f50a22e684c75bee019f881438bcd7adbcb913bb1cfce7");
	assert_grids(2, 4000, 300000, 48, "d811233dd16504f8ffe012db4447d89c7355b388654d367c5688f7343077ba87");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		seeded_test(test_known_blocks),
		seeded_test(test_every_half_rounds_to_nearest_even),
		seeded_test(test_image_grids),
		seeded_test(test_cgroup_limits),
		seeded_test(test_threads_run_each_task_once),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
