/* EXL3 against vectors that we did not compute, in $BOLT_TEST_DATA. */
#include <stdio.h>
#include <stdlib.h>

#include "format/file.h"
#include "tests/kernels/rig.h"

static char *vectors(const char *name)
{
	const char *folder = getenv("BOLT_TEST_DATA");
	struct bolt_text text = { 0 };
	struct bolt_error e;

	if (!folder)
		skip();
	assert_ok(bolt_file_read(&text, BOLT_PATH(BOLT_PATH(folder, "data/exl3"), name), &e) == 0, e);
	char *copy = memcpy(test_memory(text.size + 1, 1), text.data, text.size);
	bolt_text_free(&text);
	return copy;
}

/* These two step over a line's name and its values. */
static uint16_t *words(char **at, size_t count)
{
	uint16_t *values = test_memory(count + BOLT_OVERREAD, sizeof *values);

	*at = strchr(*at, ' ');
	for (size_t i = 0; i < count; i++)
		values[i] = (uint16_t)strtoul(*at, at, 16);
	return values;
}

static float *numbers(char **at, size_t count)
{
	float *values = test_memory(count, sizeof *values);

	*at = strchr(*at, ' ');
	for (size_t i = 0; i < count; i++)
		values[i] = strtof(*at, at);
	return values;
}

static enum bolt_type heading(char **at)
{
	const char *name = strchr(*at, ' ') + 1;

	*at = strchr(name, ' ');
	return BOLT_EXL3 + 2 * strtoul(*at, at, 10) +
	       32 * (size_t)(*name == '3'     ? BOLT_EXL3_3INST
	                     : name[1] == 'c' ? BOLT_EXL3_MCG
	                                      : BOLT_EXL3_MUL1);
}

static size_t check_tiles(char *at)
{
	size_t count = 0;

	for (; strchr(at, ' '); count++) {
		const enum bolt_type type = heading(&at);
		const uint16_t *tile = words(&at, bolt_type_bytes(type, 256) / 2), *want = words(&at, 256);
		for (uint32_t i = 0; i < 256; i++)
			assert_true(bolt_exl3_weight(type, tile, i / 16, i % 16) == bolt_half_float(want[i]));
	}
	return count;
}

static size_t check_layers(struct rig *rig, char *at)
{
	size_t count = 0;

	for (; strchr(at, ' '); count++) {
		struct bolt_matrix *m = test_memory(1, sizeof *m);
		*m = (struct bolt_matrix){ .type = heading(&at), BOLT_DEVICE, .scale = 1 };
		m->ins = (uint32_t)strtoul(at, &at, 10);
		m->outs = (uint32_t)strtoul(at, &at, 10);
		m->data = words(&at, bolt_matrix_bytes(m) / 2);
		m->in_scales = words(&at, m->ins);
		m->out_scales = words(&at, m->outs);
		struct mirror x = rig_rows(rig, 1, m->ins, 0, 0), y = rig_rows(rig, 1, m->outs, 0, 0);
		bolt_type_decode(BOLT_F16, x.host, words(&at, m->ins), m->ins);
		rig_upload(rig, x);
		rig_place(rig, m, 1);
		rig_begin(rig, (struct bolt_span){ .rows = 1 }, NULL, 0);
		rig->ops->product(rig->device, &(struct bolt_input){ x.device },
		                  &(struct bolt_output){ m, .y = y.device }, 1);
		rig_end(rig);

		const float *got = rig_download(rig, y).host, *want = numbers(&at, m->outs);
		double error = 0, size = 0;
		for (size_t i = 0; i < m->outs; i++) {
			error = hypot(error, got[i] - want[i]);
			size = hypot(size, want[i]);
		}
		assert_near(error / size, 0, on_card(rig) ? 1e-3 : 1e-5, "relative error of layer %zu", count);
	}
	return count;
}

static size_t check_rows(char *at)
{
	size_t count = 0;

	for (; strchr(at, ' '); count++) {
		const enum bolt_type type = BOLT_EXL3_ROWS + strtoul(strchr(at, ' '), &at, 10);
		const size_t width = 256 * strtoul(at, &at, 10);
		const uint16_t *row = words(&at, bolt_type_bytes(type, width) / 2), *signs = words(&at, width);
		float *want = numbers(&at, width), *got = test_memory(width, sizeof *got);
		bolt_exl3_row(type, got, row, signs, width);
		for (size_t i = 0; i < width; i++)
			assert_near((double)got[i], want[i], 1e-6 + 1e-5 * fabsf(want[i]), "row %zu, value %zu", count,
			            i);
	}
	return count;
}

void check_exl3(struct rig *rig)
{
	rig_open(rig, (struct bolt_limits){ .rows = 1, .ins = 1024 });
	assert_true(check_tiles(vectors("tiles.txt")) >= 12);
	assert_true(check_layers(rig, vectors("linear.txt")) >= 2);
	assert_true(check_rows(vectors("embedding.txt")) >= 2);
}
