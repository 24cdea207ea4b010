/* Checks every variant of the kernels that this machine has, or times them. */
#include <stdio.h>

#include "engine/self_check.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/rig.h"

static void check_as_at_start_up(struct rig *rig)
{
	struct bolt_error e;

	rig_open(rig, (struct bolt_limits){ 0 });
	assert_ok(bolt_self_check(rig->ops, &(struct bolt_limits){ 0 }, NULL, &e) == 0, e);
}

static const struct family {
	const char *name;
	void (*check)(struct rig *), (*time)(struct rig *);
	bool compares_executors;
} families[] = {
	{ "products", check_products, time_products },
	{ "mamba", check_mamba, time_mamba },
	{ "attention", check_attention, time_attention },
	{ "experts", check_experts, time_experts },
	{ "sampler", check_sampler, time_sampler },
	{ "drafter", check_drafter },
	{ "start_up", check_as_at_start_up },
	{ "types", check_types, time_types },
	{ "exl3", check_exl3 },
	{ "decode_matmuls", check_decode_matmuls, .compares_executors = true },
	{ "decode_mamba", check_decode_mamba, .compares_executors = true },
	{ "decode_attention", check_decode_attention, .compares_executors = true },
	{ "decode_experts", check_decode_experts, .compares_executors = true },
	{ "wide_products", check_wide_products },
	{ "wide_mamba", check_wide_mamba },
	{ "wide_attention", check_wide_attention },
	{ "wide_experts", check_wide_experts },
	{ "wide_sampler", check_wide_sampler },
	{ "wide_drafter", check_wide_drafter },
};

static const char *const variants[] = { "plain", "avx2", "avxvnni", "avx512", "neon", "cuda" };
enum { CUDA = LEN(variants) - 1 };

struct trial {
	char name[32];
	size_t variant;
	void (*body)(struct rig *);
	bool compares_executors;
};

/* NULL if this machine lacks it. */
static const struct bolt_ops *ops_of(size_t variant)
{
	if (variant == CUDA)
		return bolt_cuda_find(&(struct bolt_card){ "" }, &(struct bolt_error){ "" });
	return bolt_cpu_kernels(&(struct cpu_kernels){ 0 }, variants[variant], &(struct bolt_error){ "" }) == 0
	               ? &bolt_cpu_ops
	               : NULL;
}

static void run(const struct trial *t)
{
	const size_t on_cpu = t->variant == CUDA ? 0 : t->variant;
	struct rig rig = { ops_of(t->variant), variants[t->variant], variants[on_cpu], .rounds_inputs = on_cpu > 0 };

	if (t->compares_executors)
		rig_compare_executors(&rig, t->body);
	else
		t->body(&rig);
	rig.ops->close(rig.device);
}

static void test_family(void **state)
{
	const struct trial *t = *state;

	if (ops_of(t->variant))
		run(t);
	else
		skip();
}

static int time_all(const struct trial *trials, size_t count)
{
	printf("%-7s %-28s %5s %10s %9s %7s\n", "variant", "operation", "rows", "us", "G madd/s", "GB/s");
	if (trials[count - 1].variant == CUDA && ops_of(CUDA))
		printf("%-7s %-55s %7.1f\n", "cuda", "the card's copy rate", ops_of(CUDA)->bandwidth(1 << 30, 0) / 1e9);
	for (const struct trial *t = trials; t < trials + count; t++) {
		if (!t->body || !ops_of(t->variant))
			continue;
		start_test(NULL);
		run(t);
		end_test(NULL);
	}
	return 0;
}

/* Every family is "narrow", "wide" or "decode". */
static bool is_chosen(const char *family, const char *wanted)
{
	const char *kind = strncmp(family, "wide", 4) == 0     ? "wide"
	                   : strncmp(family, "decode", 6) == 0 ? "decode"
	                                                       : "narrow";

	return !wanted || strcmp(wanted, "all") == 0 || strcmp(wanted, kind) == 0 || strcmp(wanted, family) == 0;
}

int main(int argc, char **argv)
{
	static struct trial trials[LEN(families) * LEN(variants)];
	struct CMUnitTest tests[LEN(trials)];
	const bool timing = argc > 1 && strcmp(argv[1], "--time") == 0;
	const char *family = argv[1 + timing], *variant = family ? argv[2 + timing] : NULL;
	size_t count = 0;

	for (size_t i = 0; i < LEN(trials); i++) {
		const struct family *f = &families[i / LEN(variants)];
		struct trial *t = &trials[count];
		*t = (struct trial){ .variant = i % LEN(variants),
			             .body = timing ? f->time : f->check,
			             .compares_executors = f->compares_executors };
		const bool needs_gpu = f->check == check_as_at_start_up || f->compares_executors;
		if (!is_chosen(f->name, family) || (needs_gpu && t->variant != CUDA) ||
		    (variant && !strstr(variant, variants[t->variant])))
			continue;
		snprintf(t->name, sizeof t->name, "%s_%s", f->name, variants[t->variant]);
		tests[count++] = (struct CMUnitTest){ t->name, test_family, start_test, end_test, t };
	}
	if (count == 0) {
		fputs("usage: test_kernels [--time] [all|narrow|wide|decode|FAMILY [VARIANT,...]]\n", stderr);
		return 2;
	}
	return timing ? time_all(trials, count) : _cmocka_run_group_tests("kernels", tests, count, NULL, NULL);
}
