/* AVX2: Haswell, Zen and later. */
#include "kernels/cpu/avx2.h"

enum { Q8_OFFSET = 0, SHORT_SUMS = true };

/*
 * The multiply gives 16-bit sums of two products, and the reach says how many of those fit in 16 bits.  An entry's may
 * wrap round on the way, since its start takes the offset out.  Whole bytes stay signed, and lend their signs to the
 * inputs.
 */
INLINE vint dot_bytes(const int32_t *start, const vword *w, const int8_t *x, size_t n, enum reach reach)
{
	const bool entries = reach == REACH_ENTRY;
	const size_t run = reach == REACH_32 || entries ? 4 : reach == REACH_64 ? 2 : 1;
	__m256i sum = _mm256_set1_epi32(reach >= REACH_BYTE ? 0 : *start);

	UNROLL
	for (size_t i = 0; i < n; i += run) {
		__m256i pairs = _mm256_set1_epi32(entries ? start[i / 4] : 0);
		UNROLL
		for (size_t k = 0; k < run; k++) {
			const size_t j = entries ? i / 2 + k / 2 * 4 + k % 2 : i + k;
			__m256i weights = (__m256i)w[j], inputs = _mm256_set1_epi32(load_word(x + 4 * j));
			if (reach == REACH_BYTE) {
				inputs = _mm256_sign_epi8(inputs, weights);
				weights = _mm256_abs_epi8(weights);
			}
			pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights, inputs));
		}
		sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
	}
	return (vint)sum;
}

INLINE vint dot_pairs(vint sum, vword pairs, int32_t pair)
{
	return sum + (vint)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(pair));
}

#include "kernels/cpu/vector_kernels.h"
#include "kernels/cpu/vector_repacked.h"

void bolt_cpu_use_avx2(struct cpu_kernels *k)
{
	use_vector_kernels(k);
	use_repacked_kernels(k);
}
