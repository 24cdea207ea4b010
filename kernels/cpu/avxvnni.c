/* AVX2 with AVX-VNNI: Alder Lake and later. */
#include "kernels/cpu/avx2.h"

enum { Q8_OFFSET = 128, SHORT_SUMS = false };

INLINE vint dot_bytes(const int32_t *start, const vword *w, const int8_t *x, size_t n, enum reach reach)
{
	__m256i sum[2] = { _mm256_set1_epi32(*start) };

	(void)reach;
	UNROLL
	for (size_t i = 0; i < n; i++)
		sum[i / 4] =
		        _mm256_dpbusd_avx_epi32(sum[i / 4], (__m256i)w[i], _mm256_set1_epi32(load_word(x + 4 * i)));
	return (vint)sum[0] + (vint)sum[1];
}

INLINE vint dot_pairs(vint sum, vword pairs, int32_t pair)
{
	return (vint)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)pairs, _mm256_set1_epi32(pair));
}

#include "kernels/cpu/vector_kernels.h"
#include "kernels/cpu/vector_repacked.h"

void bolt_cpu_use_avxvnni(struct cpu_kernels *k)
{
	use_vector_kernels(k);
	use_repacked_kernels(k);
}
