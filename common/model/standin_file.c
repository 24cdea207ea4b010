/* Writes a GGUF of random tensors. */
#include <errno.h>
#include <unistd.h>

#include "model/standin.h"

static void end_tensor(struct bolt_standin_file *f)
{
	bolt_gguf_align(f->file.stream);
	bolt_progress_update(&f->progress, (double)ftello(f->file.stream), (double)f->total);
}

void bolt_standin_vector(struct bolt_standin_file *f, const char *name, const uint64_t *size, uint32_t rank,
                         double (*element)(const void *context, size_t index, double u), const void *context)
{
	if (!f->total) {
		bolt_gguf_put_tensor(&f->header, name, BOLT_F32, size, rank);
		return;
	}
	for (size_t i = 0; i < size[0] * size[1] * size[2] && f->status == 0; i++)
		fwrite(&(float){ (float)element(context, i, bolt_unit(bolt_random(&f->seed))) }, sizeof(float), 1,
		       f->file.stream);
	end_tensor(f);
}

void bolt_standin_matrix(struct bolt_standin_file *f, const char *name, const char *scale_name, enum bolt_type type,
                         const uint64_t *size, uint32_t rank, float rms)
{
	enum { PIECE = 1 << 16 }; /* weights */
	float piece[PIECE];
	size_t left = 1;

	if (!f->total) {
		bolt_gguf_put_tensor(&f->header, name, type, size, rank);
		if (type == BOLT_NVFP4)
			bolt_gguf_put_tensor(&f->header, scale_name, BOLT_F32, &(uint64_t){ 1 }, 1);
		return;
	}
	for (size_t i = 0; i < rank; i++)
		left *= size[i];
	for (size_t n; left && f->status == 0; left -= n) {
		n = MIN(left, (size_t)PIECE);
		bolt_random_blocks(type, piece, n, rms, &f->seed);
		if (type == BOLT_F32 && f->truncates_to_bf16)
			bolt_truncate_to_bf16(piece, n);
		if (!fwrite(piece, bolt_type_bytes(type, n), 1, f->file.stream))
			f->status = bolt_flush(f->file.stream, f->file.path, f->e);
		else if (*f->stop)
			f->status = bolt_fail(f->e, "interrupted");
	}
	if (type == BOLT_NVFP4) {
		bolt_gguf_align(f->file.stream);
		fwrite(&(float){ bolt_random_scale(type, rms) }, sizeof(float), 1, f->file.stream);
	}
	end_tensor(f);
}

static int write_hollow(struct bolt_standin_file *f, const char *path)
{
	FILE *stream = fopen(path, "r+e");
	int status = stream ? bolt_gguf_write_header(&f->header, stream, f->e) : bolt_fail(f->e, "%s", strerror(errno));

	if (status == 0 && ftruncate(fileno(stream), ftello(stream) + (off_t)f->header.data_bytes) < 0)
		status = bolt_fail(f->e, "%s", strerror(errno));
	if (stream)
		fclose(stream);
	return status;
}

int bolt_standin_file_write(struct bolt_standin_file *f, const char *path,
                            void (*put_tensors)(struct bolt_standin_file *, void *), void *context)
{
	if (!f->hollow && bolt_new_file_open(&f->file, path, f->e) < 0) {
		bolt_text_free(&f->header.keys);
		return -1;
	}
	put_tensors(f, context);
	if (f->hollow)
		return write_hollow(f, path);
	f->total = f->header.data_bytes;
	f->progress = (struct bolt_progress){ "writing", .bytes = true };
	f->status = bolt_gguf_write_header(&f->header, f->file.stream, f->e);
	if (f->status == 0 && bolt_check_space(fileno(f->file.stream), f->total, f->e) < 0)
		f->status = bolt_fail_in(f->e, "%s", f->file.path);
	if (f->status == 0)
		put_tensors(f, context);
	bolt_progress_end(&f->progress);
	return bolt_new_file_close(&f->file, f->status, f->e);
}
