/* Choosing a picture's grid, and resampling it to that. */
#include <stdlib.h>

#include "media/picture.h"

static double even(double side, double other, double most)
{
	return fmod(side, 2) == 0 ? side : (side + 1) * other <= most ? side + 1 : fmax(2, side - 1);
}

struct bolt_grid bolt_image_grid(uint32_t width, uint32_t height, uint32_t least, uint32_t most)
{
	double rows = rint(height / 16.0 + 0.5), columns = rint(width / 16.0 + 0.5);
	const double shrink = fmin(sqrt(most / (rows * columns)), 1);

	rows = floor(shrink * rows);
	columns = floor(shrink * columns);
	if (rows == 0 || columns == 0)
		return (struct bolt_grid){ 0 };
	if (most > least && rows * columns < least) {
		const double grow = sqrt(least / (rows * columns));
		rows = ceil(grow * rows);
		columns = ceil(grow * columns);
	}
	rows = even(rows, columns, most);
	return (struct bolt_grid){ (uint32_t)even(columns, rows, most), (uint32_t)rows };
}

struct bolt_grid bolt_frame_grid(uint32_t width, uint32_t height)
{
	const double target = 1024, aspect = (double)width / height;
	const uint32_t rows = (uint32_t)fmax(1, rint(sqrt(target / aspect))),
	               columns = (uint32_t)fmax(1, rint(sqrt(target * aspect)));
	const struct bolt_grid up = { roundup(columns, 2), roundup(rows, 2) };

	return (double)bolt_grid_patches(up) <= target
	               ? up
	               : (struct bolt_grid){ MAX(columns & ~1u, 2u), MAX(rows & ~1u, 2u) };
}

/* One axis of an antialiased bicubic filter: output i is the sum of `taps` inputs from first[i] on. */
struct filter {
	size_t taps;
	uint32_t *first;
	float *weights;
};

static double keys(double t)
{
	return t < 1 ? (1.5 * t - 2.5) * t * t + 1 : t < 2 ? ((-0.5 * t + 2.5) * t - 4) * t + 2 : 0;
}

static int make_filter(struct filter *f, size_t ins, size_t outs, struct bolt_error *e)
{
	const double step = (double)ins / (double)outs, reach = fmax(step, 1);

	f->taps = MIN((size_t)ceil(4 * reach) + 1, ins);
	if (!(f->first = bolt_alloc(outs, sizeof *f->first, e)) ||
	    !(f->weights = bolt_alloc(outs * f->taps, sizeof *f->weights, e)))
		return -1;
	for (size_t i = 0; i < outs; i++) {
		const double centre = step * ((double)i + 0.5);
		float *w = f->weights + i * f->taps;
		double sum = 0;
		f->first[i] = (uint32_t)fmin(fmax(centre - 2 * reach + 0.5, 0), (double)(ins - f->taps));
		for (size_t j = 0; j < f->taps; j++)
			sum += w[j] = (float)keys(fabs((double)(f->first[i] + j) + 0.5 - centre) / reach);
		for (size_t j = 0; j < f->taps; j++)
			w[j] /= (float)sum;
	}
	return 0;
}

static void filter_down(float *restrict line, const struct bolt_pixels *p, const struct filter *f, size_t y)
{
	const size_t count = 3 * (size_t)p->width;

	memset(line, 0, count * sizeof *line);
	for (size_t j = 0; j < f->taps; j++) {
		const uint8_t *from = p->rgb + (f->first[y] + j) * count;
		const float weight = f->weights[y * f->taps + j];
		for (size_t i = 0; i < count && weight != 0; i++)
			line[i] += weight * (float)from[i];
	}
}

/* It is resampled as it is stored, and turned as it is written. */
int bolt_make_patches(float *patches, size_t stride, const struct bolt_pixels *p, struct bolt_grid grid,
                      const struct bolt_sight *sight, struct bolt_error *e)
{
	const uint32_t o = p->orientation;
	const bool swapped = o >= 5, mirrored = o == 2 || o == 3 || o == 7 || o == 8,
	           inverted = o == 3 || o == 4 || o == 6 || o == 7;
	const size_t width = (size_t)BOLT_PATCH * (swapped ? grid.rows : grid.columns),
	             height = (size_t)BOLT_PATCH * (swapped ? grid.columns : grid.rows);
	struct filter across = { 0 }, down = { 0 };
	float *line = bolt_alloc(3 * (size_t)p->width + 1, sizeof *line, e), factors[3], shifts[3];
	const bool ready =
	        line && make_filter(&across, p->width, width, e) == 0 && make_filter(&down, p->height, height, e) == 0;

	for (size_t channel = 0; channel < 3; channel++) {
		factors[channel] = 1 / (255 * sight->deviation[channel]);
		shifts[channel] = sight->mean[channel] / sight->deviation[channel];
	}
	for (size_t y = 0; ready && y < height; y++) {
		filter_down(line, p, &down, y);
		for (size_t x = 0; x < width; x++) {
			const size_t a = mirrored ? width - 1 - x : x, b = inverted ? height - 1 - y : y,
			             column = swapped ? b : a, row = swapped ? a : b;
			float *to = patches + bolt_patch_index(grid, column / BOLT_PATCH, row / BOLT_PATCH) * stride +
			            row % BOLT_PATCH * BOLT_PATCH + column % BOLT_PATCH;
			float sum __attribute__((vector_size(16))) = { 0 }, pixel __attribute__((vector_size(16)));
			for (size_t j = 0; j < across.taps; j++) {
				memcpy(&pixel, line + 3 * (across.first[x] + j), sizeof pixel);
				sum += across.weights[x * across.taps + j] * pixel;
			}
			for (size_t channel = 0; channel < 3; channel++)
				to[channel * BOLT_PATCH * BOLT_PATCH] =
				        sum[channel] * factors[channel] - shifts[channel];
		}
	}
	free(line);
	free(across.first);
	free(across.weights);
	free(down.first);
	free(down.weights);
	return ready ? 0 : -1;
}
