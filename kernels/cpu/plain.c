/* Every kernel in plain C.  These define the results: the products here round nothing but float32 sums. */
#include <math.h>

#include "kernels/cpu/kernels.h"

enum { WAYS = 16 }; /* independent sums, which a compiler can keep in whatever vectors the machine has */

static float dot(const float *a, const float *b, size_t n)
{
	float part[WAYS] = { 0 }, sum = 0;
	size_t i = 0;

	for (; i + WAYS <= n; i += WAYS)
		for (size_t j = 0; j < WAYS; j++)
			part[j] += a[i + j] * b[i + j];
	for (; i < n; i++)
		sum += a[i] * b[i];
	for (size_t j = 0; j < WAYS; j++)
		sum += part[j];
	return sum;
}

static void prepare(enum bolt_type type, void *to, const float *x, size_t ins, size_t row, size_t rows)
{
	(void)type, (void)rows;
	memcpy((float *)to + row * ins, x, ins * sizeof *x);
}

static void decode(const struct strip *s, float *w, size_t out, size_t first, size_t n)
{
	if (!bolt_is_exl3(s->type)) {
		bolt_type_decode(s->type, w, s->weights + out * s->row_bytes + bolt_type_bytes(s->type, first), n);
		return;
	}
	const uint8_t *tiles = s->weights + out / 16 * bolt_type_bytes(s->type, 256);
	for (size_t i = first; i < first + n; i++)
		*w++ = bolt_exl3_weight(s->type, tiles + i / 16 * s->row_bytes, i % 16, out % 16);
}

static void multiply(const struct strip *s)
{
	float w[512];

	memset(s->y, 0, s->rows * STRIP * sizeof *s->y);
	for (size_t out = 0; out < s->outs; out++) {
		for (size_t i = 0; i < s->ins; i += LEN(w)) {
			size_t n = MIN(LEN(w), s->ins - i);
			decode(s, w, out, i, n);
			for (size_t row = 0; row < s->rows; row++)
				s->y[row * STRIP + out] += dot(w, (const float *)s->x + row * s->ins + i, n);
		}
	}
}

static float logistic(float x)
{
	return 1 / (1 + expf(-x));
}

static void gate(float *y, const float *x, const float *g, size_t n)
{
	for (size_t i = 0; i < n; i++)
		y[i] = x[i] * g[i] * logistic(g[i]);
}

static void norm(float *y, const float *x, const float *gain, size_t n, float epsilon)
{
	float scale = 1 / sqrtf(dot(x, x, n) / (float)n + epsilon);

	for (size_t i = 0; i < n; i++)
		y[i] = x[i] * scale * gain[i];
}

static void gelu(float *y, const float *x, size_t n)
{
	for (size_t i = 0; i < n; i++)
		y[i] = x[i] * erfcf(-x[i] * (float)M_SQRT1_2) / 2;
}

static void sigmoid(float *y, const float *x, size_t n)
{
	for (size_t i = 0; i < n; i++)
		y[i] = logistic(x[i]);
}

static float exponentiate(float *y, const float *x, size_t n, float top, float scale)
{
	double sum = 0;

	for (size_t i = 0; i < n; i++) {
		y[i] = expf((x[i] - top) * scale);
		sum += y[i];
	}
	return (float)sum;
}

static float largest(const float *x, size_t n)
{
	float top = -INFINITY;

	for (size_t i = 0; i < n; i++)
		top = MAX(x[i], top);
	return top;
}

static void convolve(float *y, const float *const *x, const float *weights, size_t stride, size_t taps,
                     const float *bias, size_t n)
{
	for (size_t i = 0; i < n; i++) {
		float sum = bias[i];
		for (size_t t = 0; t < taps; t++)
			sum += weights[t * stride + i] * x[t][i];
		y[i] = sum * logistic(sum);
	}
}

static void scan(const struct scan *s)
{
	for (size_t row = 0; row < s->rows; row++) {
		size_t at = row * s->stride;
		for (size_t i = 0; i < s->width; i += BOLT_WIDTH_UNIT) {
			float *state = s->state + i * s->state_width, y[BOLT_WIDTH_UNIT], x[BOLT_WIDTH_UNIT];
			for (size_t j = 0; j < BOLT_WIDTH_UNIT; j++) {
				y[j] = s->d * s->x[at + i + j];
				x[j] = s->step[at] * s->x[at + i + j];
			}
			for (size_t n = 0; n < s->state_width; n++, state += BOLT_WIDTH_UNIT) {
				float decay = s->decay[at], b = s->b[at + n], c = s->c[at + n];
				for (size_t j = 0; j < BOLT_WIDTH_UNIT; j++) {
					state[j] = decay * state[j] + x[j] * b;
					y[j] += state[j] * c;
				}
			}
			if (s->y)
				memcpy(s->y + row * s->y_stride + i, y, sizeof y);
		}
	}
}

static void keep_query(float *q, size_t width)
{
	(void)q;
	(void)width;
}

static void attend(const struct attend *a)
{
	size_t n = a->to - a->from;

	for (size_t h = 0; h < a->queries; h++) {
		float weight[BOLT_PAGE_TOKENS] = { 0 }, *sum = a->out.sum + h * a->width;
		for (size_t i = 0; i < a->width; i++)
			for (size_t t = 0; t < n; t++)
				weight[t] += a->q[h * a->width + i] *
				             bolt_half_float(a->keys[i * BOLT_PAGE_TOKENS + a->from + t]);
		float top = fmaxf(a->out.top[h], largest(weight, n)), shrink = expf(a->out.top[h] - top);
		a->out.top[h] = top;
		a->out.total[h] = a->out.total[h] * shrink + exponentiate(weight, weight, n, top, 1);
		for (size_t i = 0; i < a->width; i++)
			sum[i] *= shrink;
		for (size_t t = 0; t < n; t++)
			for (size_t i = 0; i < a->width; i++)
				sum[i] += weight[t] * bolt_half_float(a->values[(a->from + t) * a->width + i]);
	}
}

const struct cpu_kernels bolt_cpu_plain = {
	.name = "plain",
	.product = { prepare, multiply },
	.gate = gate,
	.norm = norm,
	.sigmoid = sigmoid,
	.gelu = gelu,
	.exponentiate = exponentiate,
	.largest = largest,
	.convolve = convolve,
	.scan = scan,
	.round_query = keep_query,
	.attend = attend,
};
