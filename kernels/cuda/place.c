/* Takes weights from the file to the card: through pinned memory, then through the kernel that repacks them. */
#include "kernels/cuda/host.h"

enum { MOST_PIECES = 256, PIECE_BYTES = 256 << 10 };

/* Some tiles of a matrix, for one thread to copy.  The rows that its last tile lacks are zeros. */
struct piece {
	const uint8_t *from;
	size_t offset, bytes, zeros;
};

/* A slot being filled, with tiles of one type and width. */
struct load {
	struct cuda *c;
	struct repack_args repack;
	struct piece pieces[MOST_PIECES];
	size_t count, bytes;
	uint8_t *pinned;
};

/* Infinities and NaNs are excluded: F32 splits them into NaN terms, so the two types' products would differ. */
static bool is_exact_in_bf16(const struct bolt_matrix *m)
{
	const uint8_t *end = (const uint8_t *)m->data + bolt_matrix_bytes(m);

	for (const uint8_t *value = m->data; value < end; value += sizeof(float)) {
		uint32_t bits;
		memcpy(&bits, value, sizeof bits);
		if ((bits & 0xffff) != 0 || (bits & 0x7f800000) == 0x7f800000)
			return false;
	}
	return true;
}

/* Reads the weights of a resident F32 matrix. */
static uint32_t choose_device_type(const struct bolt_matrix *m)
{
	return m->type == BOLT_F32 && m->place == BOLT_DEVICE && is_exact_in_bf16(m) ? CUDA_F32_AS_BF16 : m->type;
}

/* Until the matrix is resident this is the file's type, which is never smaller.  It reads no weights. */
static uint32_t get_device_type(const struct bolt_matrix *m)
{
	return m->type == BOLT_F32 && m->place == BOLT_DEVICE && m->placed ? m->placed->matrix.type : m->type;
}

static size_t compute_device_bytes(const struct bolt_matrix *m, uint32_t device_type)
{
	if (cuda_is_foreign(device_type))
		return (size_t)roundup(m->outs, TILE) * cuda_foreign_row_bytes(device_type, m->ins) +
		       (m->out_scales ? 2 * ((size_t)m->ins + m->outs) : 0);
	return (size_t)howmany(m->outs, TILE) * cuda_tile_bytes(device_type, m->ins);
}

size_t bolt_cuda_matrix_bytes(const struct bolt_matrix *m)
{
	return compute_device_bytes(m, get_device_type(m));
}

static void copy_piece(void *context, size_t index, uint32_t thread)
{
	const struct load *l = context;
	const struct piece *p = &l->pieces[index];

	(void)thread;
	memcpy(l->pinned + p->offset, p->from, p->bytes);
	memset(l->pinned + p->offset + p->bytes, 0, p->zeros);
}

static void send_load(struct load *l)
{
	struct cuda *c = l->c;

	if (l->count == 0)
		return;
	const struct cuda_slot *slot = &c->slots[c->slots_used++ % LEN(c->slots)];
	CUDA_TRY(c, cudaEventSynchronize, slot->copied);
	l->pinned = slot->pinned;
	bolt_threads_for(c->cpu->team, l->count, copy_piece, l);
	CUDA_TRY(c, cudaStreamWaitEvent, c->copier, slot->repacked, 0);
	CUDA_TRY(c, cudaMemcpyAsync, slot->raw, slot->pinned, l->bytes, cudaMemcpyHostToDevice, c->copier);
	CUDA_TRY(c, cudaEventRecord, slot->copied, c->copier);

	bolt_cuda_flush(c);
	CUDA_TRY(c, cudaStreamWaitEvent, c->stream, slot->copied, 0);
	l->repack.from = slot->raw;
	if (cuda_is_foreign(l->repack.type))
		CUDA_TRY(c, cudaMemcpyAsync, l->repack.to, slot->raw, l->bytes, cudaMemcpyDeviceToDevice, c->stream);
	else
		bolt_cuda_launch(c, &bolt_cuda_repack,
		                 (struct cuda_grid){ howmany(l->repack.blocks, WARPS), .threads = THREADS },
		                 &l->repack);
	bolt_cuda_flush(c);
	CUDA_TRY(c, cudaEventRecord, slot->repacked, c->stream);
	l->repack.to += cuda_is_foreign(l->repack.type) ? l->bytes
	                                                : (size_t)l->repack.blocks * cuda_block_bytes(l->repack.type);
	l->count = l->bytes = l->repack.blocks = 0;
}

static void add_piece(struct load *l, const void *from, size_t bytes, size_t zeros)
{
	if (l->count == MOST_PIECES || l->bytes + bytes + zeros > bolt_cuda_slot_bytes(&l->c->limits))
		send_load(l);
	l->pieces[l->count++] = (struct piece){ from, l->bytes, bytes, zeros };
	l->bytes += bytes + zeros;
}

static void add_matrix(struct load *l, const struct bolt_matrix *m)
{
	const size_t row_bytes = bolt_type_bytes(m->type, m->ins), tile_bytes = TILE * row_bytes;
	const size_t room = bolt_cuda_slot_bytes(&l->c->limits), most = howmany(MIN(room / 2, PIECE_BYTES), tile_bytes);
	const uint32_t type = get_device_type(m);

	if (type != l->repack.type || m->ins != l->repack.ins)
		send_load(l);
	l->repack = (struct repack_args){ NULL, l->repack.to, type, m->ins, (uint32_t)row_bytes, l->repack.blocks };
	for (size_t row = 0; row < m->outs; row += most * TILE) {
		const size_t rows = MIN(m->outs - row, most * TILE), tiles = howmany(rows, TILE);
		add_piece(l, (const uint8_t *)m->data + row * row_bytes, rows * row_bytes,
		          (tiles * TILE - rows) * row_bytes);
		l->repack.blocks += (uint32_t)(tiles * cuda_tile_bytes(type, m->ins) / cuda_block_bytes(type));
	}
	if (m->out_scales) {
		add_piece(l, m->in_scales, 2 * (size_t)m->ins, 0);
		add_piece(l, m->out_scales, 2 * (size_t)m->outs, 0);
	}
}

void bolt_cuda_upload(struct cuda *c, uint8_t *to, const struct bolt_matrix *matrices, size_t count)
{
	struct load l = { c, .repack.to = to };

	for (size_t i = 0; i < count && !c->error; i++)
		if (matrices[i].place == BOLT_DEVICE)
			add_matrix(&l, &matrices[i]);
	send_load(&l);
}

static struct cuda_matrix entry_of(const struct bolt_matrix *m, uint32_t device_type, const uint8_t *data)
{
	return (struct cuda_matrix){ data, device_type, m->outs, m->ins, m->scale * cuda_unpacking_scale(device_type) };
}

void bolt_cuda_stage(struct bolt_device *device, struct bolt_matrix *m, struct bolt_buffer *to, size_t offset)
{
	struct cuda *c = cuda_of(device);
	struct bolt_placed *placed = &c->staged[c->staged_count++ % LEN(c->staged)];

	m->place = BOLT_DEVICE;
	m->placed = placed;
	placed->matrix = entry_of(m, m->type, (uint8_t *)to + offset);
	bolt_cuda_upload(c, (uint8_t *)to + offset, m, 1);
}

int bolt_cuda_place(struct bolt_device *device, struct bolt_matrix *matrices, size_t count, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);
	struct bolt_placed *placed = bolt_cuda_hold(c, count, sizeof *placed, e);
	struct cuda_matrix *entries = bolt_cuda_hold(c, count, sizeof *entries, e), *table;
	size_t bytes = 0, absent = 0;
	bool is_uniform = true;
	uint8_t *data;

	if (!placed || !entries)
		return -1;
	for (size_t i = 0; i < count; i++) {
		const struct bolt_matrix *m = &matrices[i];
		if (cuda_form_of(m->type) != cuda_form_of(matrices->type) ||
		    cuda_is_foreign(m->type) != cuda_is_foreign(matrices->type))
			return bolt_fail(e, "not supported on a GPU: experts of both %s and %s in one layer",
			                 bolt_type_info(matrices->type).name, bolt_type_info(m->type).name);
		entries[i] = entry_of(m, choose_device_type(m), NULL);
		bytes += m->place == BOLT_DEVICE ? compute_device_bytes(m, entries[i].type) : 0;
		absent += m->place != BOLT_DEVICE;
		is_uniform &=
		        m->place == BOLT_DEVICE && entries[i].type == entries[0].type && m->scale == matrices->scale;
	}
	if (!(data = (uint8_t *)bolt_cuda_alloc(device, bytes, e)) ||
	    !(table = (struct cuda_matrix *)bolt_cuda_alloc(device, count * sizeof *table, e)))
		return -1;
	for (size_t i = 0, offset = 0; i < count; i++) {
		struct bolt_matrix *m = &matrices[i];
		entries[i].data = m->place == BOLT_DEVICE ? data + offset : NULL;
		placed[i] = (struct bolt_placed){ entries[i], table + i, absent, is_uniform };
		m->placed = &placed[i];
		offset += entries[i].data ? bolt_cuda_matrix_bytes(m) : 0;
	}
	bolt_cuda_upload(c, data, matrices, count);
	bolt_cuda_copy_in(c, table, entries, count * sizeof *table);
	return cuda_status(c, e);
}

struct expansion {
	const struct bolt_matrix *table;
	uint16_t *halves;
	struct cpu *cpu;
};

static void expand_row(void *context, size_t row, uint32_t thread)
{
	const struct expansion *x = context;
	float *values = x->cpu->threads[thread].row;

	bolt_matrix_row(values, x->table, row);
	for (size_t i = 0; i < x->table->ins; i++)
		x->halves[row * x->table->ins + i] = bolt_float_half(values[i]);
}

static int place_expanded(struct cuda *c, const struct bolt_matrix *table, struct bolt_error *e)
{
	struct expansion x = { table, bolt_cuda_pin(c, 2 * (size_t)table->outs * table->ins, e), c->cpu };

	if (!(c->pinned.embedding = (uint8_t *)x.halves))
		return -1;
	bolt_threads_for(c->cpu->team, table->outs, expand_row, &x);
	return 0;
}

/* A kernel looks tokens up, since the host does not know those that a drafter has just proposed. */
int bolt_cuda_place_table(struct bolt_device *device, const struct bolt_matrix *table, struct bolt_error *e)
{
	struct cuda *c = cuda_of(device);

	if (cuda_expands_table(table->type))
		return place_expanded(c, table, e);
	const size_t bytes = bolt_matrix_bytes(table), each = howmany(bytes, MOST_PIECES);
	struct load l = { c, .pinned = bolt_cuda_pin(c, roundup(bytes, 16), e) };

	if (!(c->pinned.embedding = l.pinned))
		return -1;
	for (size_t at = 0; at < bytes; at += each)
		l.pieces[l.count++] = (struct piece){ (const uint8_t *)table->data + at, at, MIN(each, bytes - at) };
	bolt_threads_for(c->cpu->team, l.count, copy_piece, &l);
	return 0;
}
