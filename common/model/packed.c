/* The quantised forms of a checkpoint: NVIDIA's pack and EXL3.  Types and shapes tell them apart. */
#include <inttypes.h>
#include <stdlib.h>

#include "model/weight.h"

static int mismatch(const struct bolt_tensor *t, const struct bolt_matrix *m, const char *form, struct bolt_error *e)
{
	return bolt_fail(e, "%s is not %u x %u of %s", t->name, m->ins, m->outs, form);
}

static const void *halves(struct bolt_finder *f, uint32_t expert, const char *suffix, size_t count)
{
	const struct bolt_tensor *t = bolt_find_tensor(f, expert, suffix);

	return bolt_tensor_is(t, "F16") && t->count == count ? t->data : NULL;
}

static int bind_exl3(struct bolt_finder *f, const struct bolt_tensor *t, struct bolt_matrix *m, uint32_t expert,
                     struct bolt_error *e)
{
	const uint64_t words = t->size[0], groups = m->ins / 256;

	m->data = t->data;
	if (t->size[2] == 1 && groups && m->ins % 256 == 0 && t->size[1] == m->outs && words % groups == 0) {
		const uint64_t bits = words / groups / 16;
		m->type = BOLT_EXL3_ROWS + bits % 16;
		if (bits < 1 || bits > 8 || t->bytes != bolt_matrix_bytes(m) ||
		    !(m->in_scales = halves(f, expert, "signs", m->ins)))
			return mismatch(t, m, "an EXL3 table with its signs", e);
		return 1;
	}
	const uint32_t codebook = bolt_find_tensor(f, expert, "mul1")  ? BOLT_EXL3_MUL1
	                          : bolt_find_tensor(f, expert, "mcg") ? BOLT_EXL3_MCG
	                                                               : BOLT_EXL3_3INST;
	if (m->ins % BOLT_EXL3_RUN || m->outs % BOLT_EXL3_RUN)
		return bolt_fail(e, "not supported: %s, whose widths are not multiples of %d", t->name, BOLT_EXL3_RUN);
	m->type = BOLT_EXL3 + 32 * codebook + words / 8 % 32;
	m->in_scales = halves(f, expert, "suh", m->ins);
	m->out_scales = halves(f, expert, "svh", m->outs);
	if (words < 16 || words > 128 || t->size[1] != m->outs / 16 || t->bytes != bolt_matrix_bytes(m) ||
	    !m->in_scales || !m->out_scales)
		return mismatch(t, m, "EXL3 with its suh and svh", e);
	return 1;
}

static int bind_nvfp4(struct bolt_finder *f, const struct bolt_tensor *t, struct bolt_matrix *m, uint32_t expert,
                      struct bolt_error *e)
{
	const struct bolt_tensor *scales = bolt_find_tensor(f, expert, "weight_scale");
	const size_t count = (size_t)m->ins * m->outs;

	if (m->ins % 64 || t->size[0] != m->ins / 2 || t->bytes != count / 2 || !bolt_tensor_is(scales, "F8_E4M3") ||
	    scales->bytes != count / 16)
		return mismatch(t, m, "NVFP4 with its scales", e);
	float *scale = bolt_read_values(f, bolt_find_tensor(f, expert, "weight_scale_2"), 1, e);
	if (!scale)
		return -1;
	m->type = BOLT_NVFP4;
	m->in_scales = scales->data;
	m->scale = *scale;
	free(scale);
	return 1;
}

int bolt_bind_packed(struct bolt_finder *f, const uint64_t *size, struct bolt_matrix *m, uint32_t expert,
                     struct bolt_error *e)
{
	const struct bolt_tensor *t = bolt_find_tensor(f, expert, NULL),
	                         *trellis = t ? NULL : bolt_find_tensor(f, expert, "trellis");

	*m = (struct bolt_matrix){ t ? t->data : NULL, .outs = (uint32_t)size[1], .ins = (uint32_t)size[0],
		                   .scale = 1 };
	if (trellis)
		return bind_exl3(f, trellis, m, expert, e);
	if (!bolt_tensor_is(t, "U8"))
		return 0;
	if (t->size[2] == 1)
		return bind_nvfp4(f, t, m, expert, e);
	m->type = t->size[0] == sizeof(struct bolt_q8_0) ? BOLT_Q8_0 : BOLT_IQ2_XXS;
	if (t->size[1] * bolt_type_info(m->type).weights != m->ins || t->size[2] != m->outs ||
	    t->bytes != bolt_matrix_bytes(m))
		return mismatch(t, m, "Q8_0 or IQ2_XXS", e);
	return 1;
}

static uint64_t nibbles_to_bytes(uint64_t x)
{
	x = (x | x << 16) & 0x0000ffff0000ffff;
	x = (x | x << 8) & 0x00ff00ff00ff00ff;
	return (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
}

/* There, neighbours share a byte. */
void bolt_gather_nvfp4(struct bolt_nvfp4 *to, const struct bolt_matrix *m, size_t row, size_t rows)
{
	for (size_t block = row * (m->ins / 64); block < (row + rows) * (m->ins / 64); block++, to++) {
		uint64_t runs[4];
		memcpy(runs, (const char *)m->data + sizeof runs * block, sizeof runs);
		for (size_t i = 0; i < LEN(runs); i++)
			runs[i] = nibbles_to_bytes(runs[i] & UINT32_MAX) | nibbles_to_bytes(runs[i] >> 32) << 4;
		memcpy(to->scale, (const char *)m->in_scales + sizeof to->scale * block, sizeof to->scale);
		memcpy(to->code, runs, sizeof runs);
	}
}

void bolt_release_rows(const struct bolt_matrix *m, size_t row, size_t rows, bool evict)
{
	const size_t bytes = bolt_matrix_is_apart(m) ? m->ins / 2 : bolt_type_bytes(m->type, m->ins),
	             scales = m->ins / 16;

	bolt_file_release((struct bolt_mapped){ (const uint8_t *)m->data + row * bytes, rows * bytes }, evict);
	if (bolt_matrix_is_apart(m))
		bolt_file_release((struct bolt_mapped){ (const uint8_t *)m->in_scales + row * scales, rows * scales },
		                  evict);
}

int bolt_weight_gather(struct bolt_weight *w, struct bolt_error *e)
{
	size_t blocks = 0;

	for (size_t i = 0; i < w->matrix_count; i++)
		blocks += bolt_matrix_is_apart(&w->matrices[i]) ? (size_t)w->matrices->ins / 64 * w->matrices->outs : 0;
	if (blocks == 0)
		return 0;
	struct bolt_nvfp4 *to = w->blocks = bolt_alloc(blocks, sizeof *to, e);
	for (struct bolt_matrix *m = w->matrices; to && m < w->matrices + w->matrix_count; m++) {
		if (!bolt_matrix_is_apart(m))
			continue;
		bolt_gather_nvfp4(to, m, 0, m->outs);
		bolt_release_rows(m, 0, m->outs, false);
		m->data = to;
		m->in_scales = NULL;
		to += (size_t)m->ins / 64 * m->outs;
	}
	return w->blocks ? 0 : -1;
}
