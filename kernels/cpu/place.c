/* The kernels read weights where the file is mapped, unless a matrix is worth a copy in another form. */
#include <unistd.h>

#include "kernels/cpu/cpu.h"

static bool can_repack(const struct bolt_matrix *m)
{
	return m->repack && repacked_bytes(m->type) && m->outs % STRIP == 0;
}

size_t bolt_cpu_row_bytes(const struct bolt_matrix *m)
{
	return can_repack(m) ? m->ins / bolt_type_info(m->type).weights * repacked_bytes(m->type)
	                     : bolt_type_bytes(m->type, m->ins);
}

size_t bolt_cpu_matrix_bytes(const struct bolt_matrix *m)
{
	return can_repack(m) ? m->outs * bolt_cpu_row_bytes(m) : bolt_matrix_bytes(m);
}

/* A prefetch cannot fault, so the pages are mapped in beforehand. */
static void page_in(void *context, size_t index, uint32_t thread)
{
	const struct bolt_matrix *m = (const struct bolt_matrix *)context + index;
	const volatile char *bytes = m->data;
	size_t size = bolt_matrix_bytes(m), page = (size_t)getpagesize();

	(void)thread;
	for (size_t i = 0; m->place == BOLT_DEVICE && i < size; i += page)
		(void)bytes[i];
}

struct repacking {
	const struct cpu_kernels *kernels;
	const struct bolt_matrix *matrix;
	char *to;
};

static void repack_strip(void *context, size_t strip, uint32_t thread)
{
	const struct repacking *r = context;
	const struct bolt_matrix *m = r->matrix;

	(void)thread;
	r->kernels->repack(m->type, r->to + strip * STRIP * bolt_cpu_row_bytes(m),
	                   (const uint8_t *)m->data + strip * STRIP * bolt_type_bytes(m->type, m->ins), m->ins);
}

int bolt_cpu_place(struct bolt_device *device, struct bolt_matrix *matrices, size_t count, struct bolt_error *e)
{
	struct cpu *cpu = cpu_of(device);

	bolt_threads_for(cpu->team, count, page_in, matrices);
	for (struct bolt_matrix *m = matrices; m < matrices + count; m++) {
		struct repacking r = { &cpu->kernels, m };
		if (!(m->repack = cpu->kernels.repack && can_repack(m)))
			continue;
		if (!(r.to = (char *)device->ops->alloc(device, bolt_cpu_matrix_bytes(m), e)))
			return -1;
		bolt_threads_for(cpu->team, m->outs / STRIP, repack_strip, &r);
		m->placed = (const struct bolt_placed *)r.to;
	}
	return 0;
}
