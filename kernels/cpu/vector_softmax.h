/* The parts of a softmax, on vectors.  See vector.h. */
#pragma once

#include <math.h>

#include "kernels/cpu/vector.h"

/* 2^n e^r, with e^r from its series.  Good to two units in the last place; 0 below -87, and it stops growing at 88. */
INLINE vfloat exponential(vfloat x)
{
	static const float series[] = { 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1 };
	const float whole = 0x1.8p23f; /* adding this leaves the nearest integer in the low bits */
	vfloat bounded = smaller(splat(88), larger(splat(-87), x));
	vfloat shifted = fused(bounded, splat((float)M_LOG2E), splat(whole)), n = shifted - whole;
	vfloat r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), bounded));
	vfloat sum = splat(1 / 5040.0f);

	UNROLL
	for (size_t i = 0; i < LEN(series); i++)
		sum = fused(sum, r, splat(series[i]));
	return sum * (vfloat)(((vword)shifted + 127) << 23 & ~(vword)(x < -87));
}

static inline float exponentiate(float *y, const float *x, size_t n, float top, float scale)
{
	enum { RUN = 1024 }; /* summed apart, or a vocabulary's many small terms would vanish beside its large ones */
	double total = 0;

	for (size_t start = 0; start < n; start += RUN) {
		vfloat sum = { 0 };
		for (size_t i = start; i < MIN(n, start + RUN); i += LANES) {
			vfloat v = exponential((load_some(x + i, n - i, -INFINITY) - top) * scale);
			store_some(y + i, n - i, v);
			sum += v;
		}
		total += lane_sum(sum);
	}
	return (float)total;
}

static inline float largest(const float *x, size_t n)
{
	vfloat top = splat(-INFINITY);

	for (size_t i = 0; i < n; i += LANES)
		top = larger(load_some(x + i, n - i, -INFINITY), top);
	return lane_largest(top);
}
