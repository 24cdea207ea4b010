#include "model/vision_pass.h"

#include <stdlib.h>

#include "model/forward.h"

enum { ALIGNMENT = 256, LEAST_CHUNK = 256, SLICE = 32 };

/* The work buffer holds the staged weights, then the cache if this is a block, then the rows. */
struct step {
	const struct bolt_vision_pass *p;
	const struct bolt_vision_shape *shape;
	const struct bolt_ops *ops;
	const struct bolt_weight *weights;
	struct bolt_matrix matrices[VIT_PART_COUNT];
	size_t staging, used; /* bytes, and floats */
	uint32_t chunk;
	struct bolt_span span;
	struct bolt_batch batch;
};

static bool is_multiplied(const struct bolt_weight *w, size_t part)
{
	return w->matrices && part != VIT_POSITIONS && part != VIT_PREFIX;
}

void bolt_vision_limits(const struct bolt_vision *v, struct bolt_limits *limits)
{
	limits->attention_heads = MAX(limits->attention_heads, v->shape.heads);
	limits->attention_width = MAX(limits->attention_width, v->shape.width / v->shape.heads);
	for (size_t part = 0; part < VIT_PART_COUNT; part++)
		if (is_multiplied(&v->blocks[0][part], part))
			limits->ins = MAX(limits->ins, v->blocks[0][part].matrices->ins);
}

static size_t parts_bytes(const struct bolt_weight *weights, const struct bolt_ops *ops, size_t first)
{
	size_t bytes = 0;

	for (size_t part = first; part < VIT_PART_COUNT; part++)
		bytes += is_multiplied(&weights[part], part)
		                 ? roundup(ops->matrix_bytes(weights[part].matrices), ALIGNMENT)
		                 : 0;
	return bytes;
}

size_t bolt_vision_bytes(const struct bolt_vision *v, const struct bolt_ops *ops)
{
	size_t bytes = 0;

	for (size_t block = 0; block < v->shape.blocks; block++)
		bytes += parts_bytes(v->blocks[block], ops, 0);
	return bytes;
}

/* For any block, and for a slice of any other matrix. */
static size_t staging_bytes(const struct bolt_vision *v, const struct bolt_ops *ops)
{
	struct bolt_limits limits = { 0 };

	bolt_vision_limits(v, &limits);
	size_t bytes = sizeof(float) * SLICE * roundup(limits.ins, 256);
	for (size_t block = 0; block < v->shape.blocks; block++)
		bytes = MAX(bytes, parts_bytes(v->blocks[block], ops, VIT_ATTENTION_GAIN));
	return ops->stage ? bytes : 0;
}

static size_t cache_bytes(const struct bolt_vision_shape *s, size_t rows)
{
	return howmany(rows, BOLT_PAGE_TOKENS) * bolt_attention_page_bytes(s->heads, s->width / s->heads, false);
}

static size_t block_row_floats(const struct bolt_vision_shape *s)
{
	return s->width + 3 * bolt_stride_for(s->width) + bolt_stride_for(s->mlp);
}

static size_t token_floats(const struct bolt_vision_shape *s)
{
	return 4 * (size_t)s->width + bolt_stride_for(s->projector) + s->out;
}

size_t bolt_vision_work_bytes(const struct bolt_vision *v, const struct bolt_ops *ops, uint32_t most_rows)
{
	const struct bolt_vision_shape *s = &v->shape;

	return staging_bytes(v, ops) + cache_bytes(s, bolt_most_patches(&s->sight) + s->prefix) +
	       sizeof(float) * MAX(MIN(most_rows, LEAST_CHUNK) * block_row_floats(s),
	                           token_floats(s) + 2 * (size_t)BOLT_PATCH_VALUES);
}

/* A matrix for which a card has no room after all is staged like the rest. */
int bolt_vision_place(struct bolt_vision *v, struct bolt_device *device, bool resident, struct bolt_error *e)
{
	for (size_t i = 0; i < (size_t)v->shape.blocks * VIT_PART_COUNT; i++)
		if (bolt_weight_place_vector(&v->blocks[i / VIT_PART_COUNT][i % VIT_PART_COUNT], device, e) < 0)
			return -1;
	for (size_t i = 0; resident && i < (size_t)v->shape.blocks * VIT_PART_COUNT; i++) {
		struct bolt_weight *w = &v->blocks[i / VIT_PART_COUNT][i % VIT_PART_COUNT];
		if (!is_multiplied(w, i % VIT_PART_COUNT))
			continue;
		w->matrices->place = BOLT_DEVICE;
		if (!(resident = device->ops->place(device, w->matrices, 1, e) == 0))
			w->matrices->place = BOLT_HOST;
	}
	return 0;
}

/* Chunks of about one size, as large as fit after `taken` bytes. */
static void choose_chunk(struct step *s, size_t taken, size_t rows, size_t row_floats)
{
	const size_t most = MIN((s->p->work_bytes - s->staging - taken) / sizeof(float) / row_floats, s->p->most_rows);

	s->used = (s->staging + taken) / sizeof(float);
	s->chunk = (uint32_t)howmany(rows, howmany(rows, most));
}

static struct bolt_rows take(struct step *s, size_t width)
{
	return bolt_take_rows(s->p->work, &s->used, s->chunk, width);
}

/* Without gaps, as in host memory. */
static struct bolt_rows take_packed(struct step *s, size_t width)
{
	const struct bolt_rows rows = { s->p->work, s->used, width };

	s->used += s->chunk * width;
	return rows;
}

static void begin(struct step *s, size_t first, size_t end)
{
	s->span = (struct bolt_span){ .rows = (uint32_t)MIN(s->chunk, end - first),
		                      (uint32_t)first,
		                      .state = s->staging };
	s->batch = (struct bolt_batch){ s->span.rows, 1, .spans = &s->span, .pool = s->p->work };
	s->ops->begin(s->p->device, &s->batch);
}

static void send(const struct step *s, struct bolt_rows to, const float *all)
{
	s->ops->write(s->p->device, to.buffer, to.offset * sizeof *all, all + s->span.position * to.stride,
	              s->span.rows * to.stride * sizeof *all);
}

static int end_with(const struct step *s, float *all, struct bolt_rows from, struct bolt_error *e)
{
	return s->ops->end(s->p->device, e) < 0
	               ? -1
	               : s->ops->read(s->p->device, all + s->span.position * from.stride, from.buffer,
	                              from.offset * sizeof *all, s->span.rows * from.stride * sizeof *all, e);
}

static bool is_staged(const struct step *s, const struct bolt_matrix *m)
{
	return s->ops->stage && m->place == BOLT_HOST;
}

/* One of the trunk's, which if it is staged may have to go in slices. */
static void multiply_large(const struct step *s, const struct bolt_input *input, enum bolt_vision_part part,
                           struct bolt_output output)
{
	const struct bolt_matrix *whole = s->weights[part].matrices;
	struct bolt_matrix slice = *whole;

	slice.outs = SLICE;
	const size_t most = is_staged(s, whole) ? s->staging / s->ops->matrix_bytes(&slice) * SLICE : whole->outs;
	output.matrix = &slice;
	for (size_t first = 0; first < whole->outs; first += most, output.y.offset += most) {
		slice.data = (const char *)whole->data + first * bolt_type_bytes(whole->type, whole->ins);
		slice.outs = (uint32_t)MIN(most, whole->outs - first);
		if (is_staged(s, whole))
			s->ops->stage(s->p->device, &slice, s->p->work, 0);
		s->ops->product(s->p->device, input, &output, 1);
	}
}

/* The table is stretched over a square, whose corner the grid then takes. */
static void put_position(float *to, float *row, const struct step *s, struct bolt_grid grid, const size_t at[2])
{
	const size_t side = s->shape->side;
	size_t low[2];
	float share[2];

	for (size_t axis = 0; axis < 2; axis++) {
		const double u = fmax(((double)at[axis] + 0.5) * (double)side / MAX(grid.columns, grid.rows) - 0.5, 0);
		low[axis] = (size_t)u;
		share[axis] = (float)(u - (double)low[axis]);
	}
	memset(to, 0, s->shape->width * sizeof *to);
	for (size_t corner = 0; corner < 4; corner++) {
		const float weight = (corner % 2 ? share[0] : 1 - share[0]) * (corner / 2 ? share[1] : 1 - share[1]);
		bolt_matrix_row(row, s->weights[VIT_POSITIONS].matrices,
		                MIN(low[1] + corner / 2, side - 1) * side + MIN(low[0] + corner % 2, side - 1));
		for (size_t i = 0; i < s->shape->width; i++)
			to[i] += weight * row[i];
	}
}

static int embed(struct step *s, const struct bolt_pictures *p, float *residual, size_t index, struct bolt_error *e)
{
	const size_t patches = bolt_grid_patches(p->grid), width = s->shape->width,
	             values = (size_t)BOLT_PATCH_VALUES * (p->pairs ? 2 : 1);
	float *row = bolt_alloc(width, sizeof *row, e);

	if (!row)
		return -1;
	for (size_t i = 0; i < patches; i++) {
		const size_t at[] = { i % p->grid.columns, i / p->grid.columns };
		put_position(residual + bolt_patch_index(p->grid, at[0], at[1]) * width, row, s, p->grid, at);
	}
	free(row);
	for (size_t i = 0; i < s->shape->prefix; i++)
		bolt_matrix_row(residual + (patches + i) * width, s->weights[VIT_PREFIX].matrices, i);

	choose_chunk(s, 0, patches, width + values);
	const struct bolt_rows h = take_packed(s, width), x = take_packed(s, values);
	for (size_t first = 0; first < patches; first += s->chunk) {
		begin(s, first, patches);
		send(s, h, residual);
		send(s, x, p->patches + index * patches * values);
		multiply_large(s, &(struct bolt_input){ x }, p->pairs ? VIT_PAIR_PATCH : VIT_PATCH,
		               (struct bolt_output){ .add = true, .y = h });
		if (end_with(s, residual, h, e) < 0)
			return -1;
	}
	return 0;
}

static void stage_block(struct step *s)
{
	for (size_t part = VIT_ATTENTION_GAIN, offset = 0; part < VIT_PART_COUNT; part++) {
		struct bolt_matrix *m = &s->matrices[part];
		if (!s->weights[part].matrices)
			continue;
		*m = *s->weights[part].matrices;
		if (is_staged(s, m))
			s->ops->stage(s->p->device, m, s->p->work, offset);
		offset += roundup(s->ops->matrix_bytes(m), ALIGNMENT);
	}
}

static struct bolt_output output_of(const struct step *s, enum bolt_vision_part part, struct bolt_rows y)
{
	return (struct bolt_output){ &s->matrices[part], s->weights[part].vector,
		                     part == VIT_UP ? BOLT_GELU : BOLT_LINEAR, part == VIT_OUT || part == VIT_DOWN, y };
}

static void multiply(const struct step *s, struct bolt_rows y, enum bolt_vision_part part, struct bolt_rows x)
{
	const struct bolt_output output = output_of(s, part, y);

	s->ops->product(s->p->device, &(struct bolt_input){ x, .coarse = true }, &output, 1);
}

static void norm(const struct step *s, struct bolt_rows y, enum bolt_vision_part gain, struct bolt_rows x)
{
	s->ops->layer_norm(s->p->device,
	                   &(struct bolt_layer_norm){ x, y, s->weights[gain].vector, s->weights[gain + 1].vector,
	                                              s->shape->width, s->shape->epsilon });
}

/* Every chunk's keys and values first, since each row sees them all. */
static int run_block(struct step *s, float *residual, size_t rows, struct bolt_error *e)
{
	const struct bolt_vision_shape *shape = s->shape;

	choose_chunk(s, cache_bytes(shape, rows), rows, block_row_floats(shape));
	const struct bolt_rows h = take_packed(s, shape->width), normed = take(s, shape->width),
	                       a = take(s, shape->width), b = take(s, shape->width), hidden = take(s, shape->mlp);
	const struct bolt_output both[] = { output_of(s, VIT_KEY, a), output_of(s, VIT_VALUE, b) };
	struct bolt_attention op = { 0,
		                     shape->heads,
		                     shape->width / shape->heads,
		                     a,
		                     a,
		                     b,
		                     b,
		                     .ring = (uint32_t)howmany(rows, BOLT_PAGE_TOKENS) };

	for (size_t first = 0; first < rows; first += s->chunk) {
		begin(s, first, rows);
		send(s, h, residual);
		norm(s, normed, VIT_ATTENTION_GAIN, h);
		s->ops->product(s->p->device, &(struct bolt_input){ normed, .coarse = true }, both, LEN(both));
		s->ops->attention(s->p->device, &op);
		if (s->ops->end(s->p->device, e) < 0)
			return -1;
	}
	op.heads = shape->heads;
	op.extent = (uint32_t)rows;
	for (size_t first = 0; first < rows; first += s->chunk) {
		begin(s, first, rows);
		if (rows > s->chunk) {
			send(s, h, residual);
			norm(s, normed, VIT_ATTENTION_GAIN, h);
		}
		multiply(s, op.q, VIT_QUERY, normed);
		s->ops->attention(s->p->device, &op);
		multiply(s, h, VIT_OUT, op.y);
		norm(s, normed, VIT_MLP_GAIN, h);
		multiply(s, hidden, VIT_UP, normed);
		multiply(s, h, VIT_DOWN, hidden);
		if (end_with(s, residual, h, e) < 0)
			return -1;
	}
	return 0;
}

static int project(struct step *s, float *rows, const float *residual, size_t tokens, struct bolt_error *e)
{
	const struct bolt_vision_shape *shape = s->shape;

	choose_chunk(s, 0, tokens, token_floats(shape));
	const struct bolt_rows x = take_packed(s, 4 * (size_t)shape->width), hidden = take(s, shape->projector),
	                       y = take_packed(s, shape->out);
	const struct bolt_input merged = { x, .gain = s->weights[VIT_MERGE_NORM].vector, 1, 1e-5f, .coarse = true };

	for (size_t first = 0; first < tokens; first += s->chunk) {
		begin(s, first, tokens);
		send(s, x, residual);
		multiply_large(s, &merged, VIT_PROJECTOR_UP,
		               (struct bolt_output){ .activation = BOLT_RELU2, .y = hidden });
		multiply_large(s, &(struct bolt_input){ hidden, .coarse = true }, VIT_PROJECTOR_DOWN,
		               (struct bolt_output){ .y = y });
		if (end_with(s, rows, y, e) < 0)
			return -1;
	}
	return 0;
}

int bolt_vision_step(const struct bolt_vision_pass *p, const struct bolt_pictures *pictures, uint32_t step,
                     struct bolt_error *e)
{
	const struct bolt_vision *v = p->vision;
	const size_t patches = bolt_grid_patches(pictures->grid), rows = patches + v->shape.prefix;
	const bool block = step > 0 && step <= v->shape.blocks;
	struct step s = { p, &v->shape, p->device->ops, v->blocks[block ? step - 1 : 0],
		          .staging = staging_bytes(v, p->device->ops) };
	int status = 0;

	if (block)
		stage_block(&s);
	for (size_t i = 0; i < pictures->count && status == 0; i++) {
		float *residual = pictures->residual + i * rows * v->shape.width;
		status = block       ? run_block(&s, residual, rows, e)
		         : step == 0 ? embed(&s, pictures, residual, i, e)
		                     : project(&s, pictures->rows + i * (patches / 4) * v->shape.out, residual,
		                               patches / 4, e);
	}
	return status;
}
