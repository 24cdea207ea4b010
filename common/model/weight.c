#include "model/weight.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

const struct bolt_tensor *bolt_find_tensor(struct bolt_finder *f, uint32_t expert, const char *suffix)
{
	f->spell(f, f->name, expert, suffix);
	return bolt_store_find(f->store, f->name);
}

static int check_readable(const struct bolt_finder *f, const struct bolt_tensor *t, struct bolt_error *e)
{
	if (!t)
		return bolt_fail(e, "the tensor %s is missing", f->name);
	if (!t->readable)
		return bolt_fail(e, "the type of %s, %s, is not supported", t->name, t->type_name);
	return 0;
}

float *bolt_read_values(const struct bolt_finder *f, const struct bolt_tensor *t, size_t count, struct bolt_error *e)
{
	if (check_readable(f, t, e) < 0)
		return NULL;
	if (t->count != count) {
		bolt_error_set(e, "%s has %" PRIu64 " values, expected %zu", t->name, t->count, count);
		return NULL;
	}
	float *values = bolt_alloc(count, sizeof *values, e);
	if (!values)
		return NULL;
	bolt_type_decode(t->type, values, t->data, count);
	for (size_t i = 0; i < count; i++) {
		if (!isfinite(values[i])) {
			bolt_error_set(e, "damaged: %s holds a value that is not finite", t->name);
			free(values);
			return NULL;
		}
	}
	return values;
}

/* Points `count` matrices at one tensor that holds them all. */
static int bind_tensor(struct bolt_finder *f, const uint64_t *size, struct bolt_matrix *matrices, uint32_t expert,
                       size_t count, struct bolt_error *e)
{
	const struct bolt_tensor *t = bolt_find_tensor(f, expert, NULL);

	if (check_readable(f, t, e) < 0)
		return -1;
	if (t->size[0] != size[0] || t->size[1] != size[1] || t->size[2] != count || t->size[3] != 1)
		return bolt_fail(
		        e, "%s is %" PRIu64 " x %" PRIu64 " x %" PRIu64 ", expected %" PRIu64 " x %" PRIu64 " x %zu",
		        t->name, t->size[0], t->size[1], t->size[2] * t->size[3], size[0], size[1], count);
	for (size_t i = 0; i < count; i++)
		matrices[i] = (struct bolt_matrix){
			.data = t->data + i * bolt_type_bytes(t->type, size[0] * size[1]),
			.type = t->type,
			.ins = (uint32_t)size[0],
			.outs = (uint32_t)size[1],
			.scale = 1,
		};
	if (!(t = bolt_find_tensor(f, expert, "scale")))
		return 0;
	size_t given = t->count == 1 ? 1 : count;
	float *scales = bolt_read_values(f, t, given, e);
	if (!scales)
		return -1;
	for (size_t i = 0; i < count; i++)
		matrices[i].scale = scales[i % given];
	free(scales);
	return 0;
}

static int bind_matrices(struct bolt_finder *f, struct bolt_weight *w, enum bolt_form form, const uint64_t *size,
                         struct bolt_error *e)
{
	size_t together = f->store->config ? 1 : size[2];

	w->matrix_count = size[2];
	if (!(w->matrices = bolt_alloc(w->matrix_count, sizeof *w->matrices, e)))
		return -1;
	for (uint32_t i = 0; i < w->matrix_count; i += (uint32_t)together) {
		const int packed = f->store->config ? bolt_bind_packed(f, size, w->matrices + i, i, e) : 0;
		if (packed < 0 || (!packed && bind_tensor(f, size, w->matrices + i, i, together, e) < 0))
			return -1;
	}
	const struct bolt_tensor *bias = bolt_find_tensor(f, 0, "bias");
	if (!bias)
		return 0;
	if (form == BOLT_STACK)
		return bolt_fail(e, "not supported: experts with a bias");
	w->value_count = size[1];
	return (w->values = bolt_read_values(f, bias, w->value_count, e)) ? 0 : -1;
}

int bolt_weight_bind(struct bolt_weight *w, struct bolt_finder *f, enum bolt_form form, const uint64_t size[3],
                     struct bolt_error *e)
{
	if (form != BOLT_VECTOR)
		return bind_matrices(f, w, form, size, e);
	w->value_count = size[0] * size[1] * size[2];
	return (w->values = bolt_read_values(f, bolt_find_tensor(f, 0, NULL), w->value_count, e)) ? 0 : -1;
}

int bolt_weight_transpose(struct bolt_weight *w, size_t width, struct bolt_error *e)
{
	float *turned = bolt_alloc(w->value_count, sizeof *turned, e);

	if (!turned)
		return -1;
	for (size_t i = 0; i < w->value_count; i++)
		turned[i % width * (w->value_count / width) + i / width] = w->values[i];
	free(w->values);
	w->values = turned;
	return 0;
}

int bolt_weight_place_vector(struct bolt_weight *w, struct bolt_device *device, struct bolt_error *e)
{
	const size_t bytes = w->value_count * sizeof *w->values;

	if (!w->values)
		return 0;
	if (!(w->vector = device->ops->alloc(device, bytes, e)))
		return -1;
	device->ops->write(device, w->vector, 0, w->values, bytes);
	free(w->values);
	w->values = NULL;
	return 0;
}

void bolt_weight_free(struct bolt_weight *w)
{
	free(w->matrices);
	free(w->blocks);
	free(w->values);
}
