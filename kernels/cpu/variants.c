/* Which sets of kernels this processor can run. */
#include <strings.h>
#include <sys/auxv.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels/cpu/kernels.h"

struct variant {
	const char *name;
	void (*use)(struct cpu_kernels *k);
	bool runs;
};

#define HAS __builtin_cpu_supports

#if defined(__x86_64__) && !defined(BOLT_SIMDE)
/* Not every compiler that can build it can ask for it by name. */
static bool has_avx_vnni(void)
{
	unsigned a, b, c, d;

	return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
}
#endif

int bolt_cpu_kernels(struct cpu_kernels *k, const char *name, struct bolt_error *e)
{
	/* Slowest first.  F16C came before AVX2 on every processor. */
	const struct variant variants[] = {
		{ "plain", NULL, true },
#if defined(BOLT_SIMDE)
		{ "neon", bolt_cpu_use_neon, true },
		{ "avxvnni", bolt_cpu_use_avxvnni, true },
		{ "avx512", bolt_cpu_use_avx512, true },
#elif defined(__x86_64__)
		{ "avx2", bolt_cpu_use_avx2, HAS("avx2") && HAS("fma") },
		{ "avxvnni", bolt_cpu_use_avxvnni, HAS("avx2") && HAS("fma") && has_avx_vnni() },
		{ "avx512", bolt_cpu_use_avx512,
		  HAS("avx512vnni") && HAS("avx512vbmi") && HAS("avx512dq") && HAS("avx512vl") && HAS("gfni") },
#elif defined(__aarch64__)
		{ "neon", bolt_cpu_use_neon, getauxval(AT_HWCAP) & HWCAP_ASIMDDP },
#endif
	};
	const struct variant *best = variants, *named = NULL;

	for (const struct variant *v = variants; v < variants + LEN(variants); v++) {
		best = v->runs ? v : best;
		named = v->runs && (!name || strcasecmp(name, v->name) == 0) ? v : named;
	}
	if (!named)
		return bolt_fail(e, "this processor has no '%s' kernels; its best are '%s'", name, best->name);
	*k = bolt_cpu_plain;
	k->name = named->name;
	if (named->use)
		named->use(k);
	return 0;
}

bool bolt_cpu_repacks(const char *variant)
{
	struct cpu_kernels k;

	return bolt_cpu_kernels(&k, variant, &(struct bolt_error){ "" }) == 0 && k.repack;
}
