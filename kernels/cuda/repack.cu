/* From a file's rows to blocks in the order that the tensor cores take them: a warp for each block. */
#include "kernels/cuda/weights.cuh"

static DEVICE void repack(const repack_args &a)
{
	const uint32_t block = blockIdx.x * WARPS + warp(), bytes = cuda_block_bytes(a.type);
	const uint32_t blocks_in_tile = cuda_tile_bytes(a.type, a.ins) / bytes;

	wait_for_previous_kernel();
	if (block >= a.blocks)
		return;
	uint8_t *to = a.to + (size_t)block * bytes;
	with_type(a.type, [&](auto type) {
		for (uint32_t half = 0; half < 2; half++) {
			uint32_t words[4];
			UNROLL
			for (uint32_t k = 0; k < 4; k++) {
				const uint32_t lower = type.INTERLEAVED ? k % 2 : half,
				               i = type.INTERLEAVED ? half * 2 + k / 2 : k;
				const size_t out = block / blocks_in_tile * TILE + lower * 8 + quad();
				words[k] = type.pack({ a.from + out * a.row_bytes, a.row_bytes },
				                     block % blocks_in_tile, lower, to + BLOCK_CODES, i);
			}
			at<uint4>(to + (half * 32 + lane()) * 16) = { words[0], words[1], words[2], words[3] };
		}
	});
}

KERNEL(repack, repack_args, THREADS, 1, repack);
