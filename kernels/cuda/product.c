/* Chooses a product's kernels, and shares its outputs among the multiprocessors. */
#include "kernels/cuda/host.h"

enum {
	FEW_ROWS = 128,
	FEW_FOREIGN_ROWS = 32, /* they are unpacked again for every eight */
	SUMS_BYTES = 16 << 10, /* of shared memory, which limits the tiles of a block of the few-row kernel */
};

struct cuda_input bolt_cuda_input(const struct cuda *c, const struct bolt_input *in, uint32_t width)
{
	return (struct cuda_input){
		.x = cuda_rows(in->x),
		.gate = cuda_rows(in->gate),
		.gain = cpu_floats(in->gain),
		.picks = in->picked ? c->tables.picks : NULL,
		.width = width,
		.groups = in->gain ? in->groups : 1,
		.epsilon = in->epsilon,
		.rows = in->picked ? c->batch->pick_count : c->batch->rows,
	};
}

void bolt_cuda_write_rows(struct cuda *c, struct cuda_rows y, struct cuda_input input)
{
	const struct cuda_grid grid = { input.rows, input.gain ? 1 : MIN(howmany(input.width, THREADS), 64u),
		                        .threads = THREADS };

	bolt_cuda_launch(c, &bolt_cuda_rows, grid, &(struct rows_args){ input, y });
}

/* A band of chunks must hold whole groups. */
static bool is_fusable(const struct cuda_input *in, uint32_t form)
{
	const uint32_t width = in->width / in->groups, chunk = cuda_chunk_inputs(form);

	return in->groups == 1 || (width % chunk == 0 && WARPS % (width / chunk) == 0);
}

struct cuda_codebook bolt_cuda_codebook(const struct cuda *c, bool needed)
{
	return (struct cuda_codebook){ c->codebook.entries, needed ? c->codebook.copies : 0 };
}

static bool needs_codebook(const struct cuda_job *jobs, size_t count)
{
	bool needed = false;

	for (size_t i = 0; i < count; i++)
		needed |= jobs[i].matrix.type == BOLT_IQ2_XXS;
	return needed;
}

/* A multiprocessor takes about as long over a chunk of any type, save the two whose chunks are 8 KiB. */
static size_t job_cost(const struct cuda_job *job)
{
	const struct cuda_matrix *m = &job->matrix;

	return (size_t)howmany(m->outs, TILE) * cuda_chunks(cuda_form_of(m->type), m->ins) *
	       howmany(cuda_blocks(m->type), 4);
}

/*
 * One block for each multiprocessor, which leaves room for the next kernel's to start fetching.  Each matrix gets its
 * share by cost.  Returns the most tiles that a block has.
 */
static uint32_t share_tiles(const struct cuda *c, struct product_args *a, uint32_t rows)
{
	const uint32_t blocks = MAX(c->card.processors / a->row_groups, 1u), most = SUMS_BYTES / (rows * TILE * 4);
	uint32_t parts = 0, largest = 0;
	size_t cost = 0;

	for (size_t i = 0; i < a->job_count; i++)
		cost += job_cost(&a->jobs[i]);
	for (struct cuda_job *job = a->jobs; job < a->jobs + a->job_count; job++) {
		const uint32_t tiles = howmany(job->matrix.outs, TILE),
		               share = (uint32_t)MAX(blocks * job_cost(job) / MAX(cost, 1), 1);
		job->first_part = parts;
		job->parts = MIN(roundup(howmany(tiles, most), share), tiles);
		parts += job->parts;
		largest = MAX(largest, howmany(tiles, job->parts));
	}
	return largest;
}

static uint32_t take(struct carver *shared, size_t bytes)
{
	const size_t offset = shared->used;

	carve(shared, bytes, 1);
	return (uint32_t)offset;
}

/* False if the inputs are too many for shared memory. */
static bool launch_few(struct cuda *c, struct product_args *a)
{
	const bool foreign = cuda_is_foreign(a->jobs->matrix.type);
	const uint32_t group = a->input.rows <= 8 || foreign ? 8 : 16, rows = MIN(a->input.rows, group);
	const struct cuda_job *last = &a->jobs[a->job_count - 1];

	a->row_groups = howmany(a->input.rows, group);
	a->codebook = bolt_cuda_codebook(c, needs_codebook(a->jobs, a->job_count));
	const uint32_t tiles = share_tiles(c, a, rows), blocks = (last->first_part + last->parts) * a->row_groups;
	a->prefetch_bytes = c->card.overlaps ? (uint32_t)(c->card.l2_bytes / 4 / blocks) : 0;

	struct carver shared = { .used = a->codebook.copies * CODEBOOK_BYTES };
	a->area_bytes = MIN(rows, STAGED_ROWS) * CHUNK_BYTES;
	a->rings = take(&shared, (size_t)WARPS * RING_DEPTH * LARGEST_BLOCK);
	a->areas = take(&shared, (size_t)WARPS * a->area_bytes);
	a->scales = take(&shared, sizeof(float) * rows * WARPS);
	a->squares = take(&shared, sizeof(float) * rows * cuda_chunks(FORM_F32, a->input.width));
	a->factors = take(&shared, sizeof(float) * rows);
	a->sums = take(&shared, sizeof(float) * tiles * rows * TILE);
	if (shared.used > c->card.shared_bytes)
		return false;
	bolt_cuda_launch(c,
	                 foreign      ? &bolt_cuda_foreign_product
	                 : group == 8 ? &bolt_cuda_product_8
	                              : &bolt_cuda_product_16,
	                 (struct cuda_grid){ blocks, .threads = THREADS, .shared_bytes = (uint32_t)shared.used }, a);
	return true;
}

void bolt_cuda_launch_tiles(struct cuda *c, const struct tiles_args *a, uint32_t type, uint32_t groups, uint32_t parts)
{
	const uint32_t shared = (uint32_t)a->codebook.copies * CODEBOOK_BYTES + cuda_tiles_shared_bytes(PANEL_ROWS);

	bolt_cuda_launch(c, cuda_is_foreign(type) ? &bolt_cuda_foreign_tiles : &bolt_cuda_tiles,
	                 (struct cuda_grid){ groups, parts, .threads = THREADS, .shared_bytes = shared }, a);
}

/* Those of the jobs that take their input in one form. */
static void launch_many(struct cuda *c, const struct product_args *all, uint32_t form)
{
	struct tiles_args a = { c->work.product.x, .mode = TILES_DENSE, .rows = all->input.rows };
	uint32_t parts = 0;

	for (const struct cuda_job *job = all->jobs; job < all->jobs + all->job_count; job++) {
		if (cuda_form_of(job->matrix.type) != form)
			continue;
		struct cuda_job *own = &a.jobs[a.job_count++];
		*own = *job;
		own->first_part = parts;
		parts += own->parts = howmany(job->matrix.outs, PANEL);
	}
	if (parts == 0)
		return;
	a.x.form = form;
	a.x.count = cuda_chunks(form, all->input.width);
	a.codebook = bolt_cuda_codebook(c, needs_codebook(a.jobs, a.job_count));
	bolt_cuda_launch(c, &bolt_cuda_prepare,
	                 (struct cuda_grid){ all->input.rows, .threads = THREADS, .shared_bytes = a.x.count * 8 },
	                 &(struct prepare_args){ all->input, a.x });
	bolt_cuda_launch_tiles(c, &a, a.jobs->matrix.type, howmany(all->input.rows, PANEL_ROWS), parts);
}

/*
 * A router is F32, slow to multiply and a panel or two high: in panels it would keep the rest waiting.  EXL3 needs
 * panels, which hold whole runs of its outputs.
 */
static void launch_family(struct cuda *c, struct cuda_input in, const struct bolt_output *outputs, size_t count,
                          bool foreign)
{
	const uint32_t most = foreign ? FEW_FOREIGN_ROWS : FEW_ROWS;
	struct product_args few = { in }, many = { in };

	for (const struct bolt_output *o = outputs; o < outputs + count; o++) {
		const enum bolt_type type = o->matrix->type;
		struct product_args *a = (in.rows <= most && !bolt_is_exl3(type)) || type == BOLT_F32 ? &few : &many;
		if (cuda_is_foreign(type) == foreign)
			a->jobs[a->job_count++] = (struct cuda_job){ o->matrix->placed->matrix, cuda_rows(o->y),
				                                     cpu_floats(o->bias), o->activation, o->add };
	}
	const bool launched = few.job_count && launch_few(c, &few);
	for (uint32_t form = 0; form < FORM_COUNT; form++) {
		launch_many(c, &many, form);
		if (!launched)
			launch_many(c, &few, form);
	}
}

void bolt_cuda_product(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
                       size_t count)
{
	struct cuda *c = cuda_of(device);
	struct cuda_input in = bolt_cuda_input(c, input, outputs->matrix->ins);

	if (in.rows == 0)
		return;
	for (size_t i = 0; i < count; i++) {
		if (is_fusable(&in, cuda_form_of(outputs[i].matrix->type)))
			continue;
		const struct cuda_rows normed = { c->work.product.normed, (size_t)roundup(in.width, 4) };
		bolt_cuda_write_rows(c, normed, in);
		in = (struct cuda_input){ normed, .width = in.width, .groups = 1, .rows = in.rows };
	}

	launch_family(c, in, outputs, count, false);
	launch_family(c, in, outputs, count, true);
}
