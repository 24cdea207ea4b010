/* Kernels that take a row a block. */
#include "kernels/cuda/rows.cuh"

/* A warp a row. */
static DEVICE void layer_norm(const layer_norm_args &a)
{
	const float *x = row_of(a.x, blockIdx.x);
	float sum = 0, squares = 0;

	let_next_kernel_start();
	wait_for_previous_kernel();
	for (uint32_t i = lane(); i < a.width; i += 32)
		sum += x[i];
	const float mean = __fdividef(warp_sum(sum), (float)a.width);
	for (uint32_t i = lane(); i < a.width; i += 32)
		squares = fmaf(x[i] - mean, x[i] - mean, squares);
	const float factor = inverse_rms(warp_sum(squares), a.width, a.epsilon);
	for (uint32_t i = lane(); i < a.width; i += 32)
		row_of(a.y, blockIdx.x)[i] = fmaf((x[i] - mean) * factor, a.gain[i], a.shift[i]);
}

static DEVICE void prepare(const prepare_args &a)
{
	let_next_kernel_start();
	InputEncoder(a.input, offset_rows(a.to, blockIdx.x), blockIdx.x, 1, shared_at<float>(0)).encode_rows([] {
		wait_for_previous_kernel();
	});
}

SHARED_KERNEL(embed, embed_args, 1, embed);
SHARED_KERNEL(rows, rows_args, 1, write_rows);
KERNEL(layer_norm, layer_norm_args, 32, 1, layer_norm);
KERNEL(prepare, prepare_args, THREADS, 1, prepare);
