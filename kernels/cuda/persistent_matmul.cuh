/*
 * The persistent kernel's matmul, for up to 16 rows.  A block has a range of tiles, which it takes in groups.  For each
 * band of eight chunks, a warp keeps one chunk of the input in registers and multiplies it by every tile of the group.
 * The chunks' products are then added in order, as in the other matmul kernels.
 */
#pragma once

#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/weights.cuh"

/* The encoded rows of a task.  The scales and the norm factors are always in the scratch memory. */
class TaskInput
{
	const cuda_task_input &input;
	const uint32_t unit_count;

public:
	const uint32_t chunk_count;
	float *const factors = shared_at<float>(0), *const scales = factors + BOLT_MAX_PERSISTENT_ROWS;
	uint8_t *const chunks; /* in VRAM if a prepare task has encoded them */

	DEVICE explicit TaskInput(const cuda_task_input &input)
	    : input(input), unit_count(input.row_count * input.prepare.to.count), chunk_count(input.prepare.to.count),
	      chunks(input.prepare.to.chunks ? offset_rows(input.prepare.to, input.first_row).chunks
	                                     : shared_at<uint8_t>(cuda_get_input_header_bytes(unit_count, true)))
	{
	}

	/* Makes the chunks readable.  The scales and factors need wait_for_copies<0>() and another block barrier. */
	DEVICE void load_rows(Consumer &consumer, uint32_t dependency) const
	{
		if (!input.prepare.to.chunks) {
			const cuda_prepared to = { chunks, scales, factors, chunk_count, input.prepare.to.form };
			InputEncoder(input.prepare.input, to, input.first_row, input.row_count, scales + unit_count)
			        .encode_rows([&] { consumer.wait_for_dependency(dependency); });
			return;
		}
		const cuda_prepared source = offset_rows(input.prepare.to, input.first_row);
		consumer.wait_for_dependency(dependency);
		UNROLL_BY(1)
		for (uint32_t unit = threadIdx.x; unit < unit_count; unit += THREADS)
			copy_async<4>(scales + unit, source.scales + unit);
		if (threadIdx.x < input.row_count)
			copy_async<4>(factors + threadIdx.x, source.factors + threadIdx.x);
		commit_copies();
	}
};

/* The byte offsets of a lane's first four pieces of a chunk.  The other four are half a chunk further. */
struct PieceOffsets {
	uint32_t offsets[4];

	DEVICE explicit PieceOffsets(uint32_t type)
	{
		UNROLL
		for (uint32_t slice = 0; slice < 4; slice++)
			offsets[slice] = piece_of(type, slice) * 16;
	}
};

/* One chunk of eight encoded rows, as the B operands of eight slices. */
struct InputFragments {
	uint4 slices[8];

	/* `chunk` is that of the row in MMA column quad(). */
	DEVICE void load_slices(const uint8_t *chunk, const PieceOffsets &pieces)
	{
		UNROLL
		for (uint32_t slice = 0; slice < 8; slice++)
			slices[slice] = at<uint4>(chunk + pieces.offsets[slice % 4] + slice / 4 * (CHUNK_BYTES / 2));
	}
};

template <class T> static DEVICE Block read_block(const uint8_t *block)
{
	return { { at<uint4>(block + lane() * 16), at<uint4>(block + BLOCK_CODES / 2 + lane() * 16) },
		 T::load_scales(block + BLOCK_CODES) };
}

/* The tiles of the block of rank `rank`. */
struct TileRange {
	uint32_t begin, end;

	DEVICE TileRange(const cuda_matmul_task &task, uint32_t rank)
	    : begin(task.block_tile_count * rank + min(rank, task.larger_block_count)),
	      end(begin + task.block_tile_count + (rank < task.larger_block_count))
	{
	}
};

static DEVICE void produce_matmul(Producer &producer, const cuda_task &task, uint32_t rank)
{
	const cuda_matrix matrix = task.matmul.job.matrix;
	const uint32_t chunk_count = task.matmul.input.prepare.to.count, group_size = task.matmul.group_tile_count;
	const uint32_t block_bytes = cuda_block_bytes(matrix.type),
	               chunk_bytes = cuda_blocks(matrix.type) * block_bytes;
	const uint32_t tile_bytes = chunk_count * chunk_bytes,
	               stage_tile_count = cuda_get_stage_tile_count(matrix.type);
	const TileRange tiles(task.matmul, rank);

	for (uint32_t group = tiles.begin; group < tiles.end; group += group_size) {
		const uint32_t group_end = min(group + group_size, tiles.end);
		for (uint32_t band = 0; band < chunk_count; band += WARPS) {
			const uint32_t band_size = min(chunk_count - band, (uint32_t)WARPS);
			for (uint32_t tile = group; tile < group_end; tile += stage_tile_count) {
				const uint8_t *source = matrix.data + (size_t)tile * tile_bytes + band * chunk_bytes;
				const bool is_contiguous = chunk_bytes <= 2 * block_bytes;
				for (uint32_t offset = 0; offset < chunk_bytes; offset += 2 * block_bytes)
					producer.load_stage(source + offset,
					                    is_contiguous ? band_size * chunk_bytes : 2 * block_bytes,
					                    is_contiguous ? min(stage_tile_count, group_end - tile)
					                                  : band_size,
					                    is_contiguous ? tile_bytes : chunk_bytes);
			}
		}
	}
}

class MatmulConsumer
{
	Consumer &consumer;
	const cuda_matmul_task &task;
	const TaskInput input;
	const uint32_t type, chunk_count, row_count, pair_shift;
	const PieceOffsets pieces{ type };
	const Codebook codebook{ get_control().args.codebook, get_control().args.codebook_offset };

	/* With more than 8 rows x[1] has the upper ones.  Otherwise it receives the next band early. */
	InputFragments x[2];

	DEVICE void load_input(uint32_t index, uint32_t first_row, uint32_t band)
	{
		const uint32_t row = min(first_row + quad(), row_count - 1),
		               chunk = min(band + consumer.warp_index, chunk_count - 1);

		x[index].load_slices(input.chunks + (row * chunk_count + chunk) * CHUNK_BYTES, pieces);
	}

	/*
	 * An entry of the buffer has a unit for each warp, and a unit is the accumulators as float4 [row pairs][8]. The
	 * quads are permuted within a pair, which avoids bank conflicts.
	 */
	static DEVICE uint32_t permute_quad(uint32_t quad_index, uint32_t pair)
	{
		return quad_index ^ pair % 4 * 2;
	}

	template <class T, uint32_t N>
	DEVICE void multiply_block(float (&sum)[N][4], const Block &block, uint32_t block_index) const
	{
		UNROLL
		for (uint32_t slice = 0; slice < T::SLICES; slice++) {
			const auto weights = T::unpack(block, slice, codebook);
			UNROLL
			for (uint32_t n = 0; n < N; n++)
				weights.multiply(sum[n], x[n].slices[block_index * T::SLICES + slice]);
		}
	}

	/* Multiplies `tile_count` tiles by the warp's chunk of a band of `band_size`, into the entries from `entry` on.
	 */
	template <class T, uint32_t N>
	DEVICE void multiply_tiles(uint32_t entry, uint32_t tile_count, uint32_t band_size)
	{
		constexpr uint32_t BLOCKS = 8 / T::SLICES;
		const uint32_t block_bytes = cuda_block_bytes(T::TYPE), entry_size = PARTIAL_BYTES / 16 << pair_shift;
		const uint32_t first_offset = consumer.warp_index * min(BLOCKS, 2u) * block_bytes;
		const uint32_t second_offset = first_offset + (BLOCKS == 1 ? band_size : 1) * block_bytes;
		const bool is_active = consumer.warp_index < band_size;
		float4 *partial = shared_at<float4>(task.partials_offset) +
		                  ((entry * WARPS + consumer.warp_index) * 8 << pair_shift) + member() * 8 +
		                  permute_quad(quad(), member());
		Block blocks[2] = {}; /* uninitialized, they would be live in the enclosing loops, and spilled */

		UNROLL_BY(1)
		for (uint32_t tile = 0; tile < tile_count; tile++, partial += entry_size) {
			float sum[N][4] = {};
			UNROLL
			for (uint32_t i = 0; i < BLOCKS; i++) {
				if (BLOCKS == 1 && tile % 2) {
					blocks[0] = blocks[1];
				} else if (i % 2 == 0) {
					const uint8_t *stage = consumer.wait_for_stage();
					blocks[0] = read_block<T>(stage + first_offset);
					blocks[1] = read_block<T>(stage + second_offset);
					consumer.release_stage();
				}
				if (is_active)
					multiply_block<T>(sum, blocks[i % 2], i);
			}
			UNROLL
			for (uint32_t n = 0; n < N; n++) {
				T::finish(sum[n], blocks[0]);
				if (member() >> pair_shift == 0)
					partial[n * 32] = { sum[n][0], sum[n][1], sum[n][2], sum[n][3] };
			}
		}
	}

	/*
	 * Adds `entry_count` buffered entries to the running sums, and stores the outputs of the tiles that are
	 * complete. The first entry is tile `first_tile` of the group, in the band at chunk `first_band`.
	 */
	DEVICE void reduce_partials(uint32_t group, uint32_t group_size, uint32_t first_tile, uint32_t first_band,
	                            uint32_t entry_count) const
	{
		/* THREADS is a multiple of the unit's size, so a thread has the same element of every tile. */
		const uint32_t unit_shift = 5 + pair_shift, element = threadIdx.x & ((1u << unit_shift) - 1);
		const uint32_t pair = element / 32, row = 2 * pair + element % 2;
		const uint32_t tile_output = permute_quad(element / 4 % 8, pair) + element / 2 % 2 * 8;
		const float *scales = input.scales + row * chunk_count;

		UNROLL_BY(1)
		for (uint32_t first = 0, end = min(entry_count, group_size); first < end;
		     first += THREADS >> unit_shift) {
			const uint32_t i = first + (threadIdx.x >> unit_shift);
			if (i >= end || row >= row_count)
				continue;
			const bool wraps = first_tile + i >= group_size;
			const uint32_t tile = first_tile + i - (wraps ? group_size : 0),
			               output = (group + tile) * TILE + tile_output;
			uint32_t band = first_band + (wraps ? WARPS : 0);
			float *running_sum = shared_at<float>(task.sums_offset) + (tile << unit_shift) + element;
			float sum = band ? *running_sum : 0;
			UNROLL_BY(1)
			for (uint32_t entry = i; entry < entry_count; entry += group_size, band += WARPS) {
				const float *products = shared_at<float>(task.partials_offset) +
				                        (entry * WARPS << unit_shift) + element;
				UNROLL
				for (uint32_t j = 0; j < WARPS; j++) {
					const float next_sum = fmaf(products[j << unit_shift], scales[band + j], sum);
					sum = band + j < chunk_count ? next_sum : sum;
				}
			}
			if (band < chunk_count)
				*running_sum = sum;
			else if (output < task.job.matrix.outs)
				Output(task.job, output)
				        .store(task.input.first_row + row,
				               sum * (task.job.matrix.scale * input.factors[row]));
		}
	}

	DEVICE void load_band(uint32_t band)
	{
		if (band == 0 || row_count > 8) {
			load_input(0, 0, band);
		} else {
			x[0] = x[1];
		}
		if (row_count > 8 || band + WARPS < chunk_count)
			load_input(1, row_count > 8 ? 8 : 0, row_count > 8 ? band : band + WARPS);
	}

	DEVICE void multiply_group(uint32_t group, uint32_t group_size, bool is_last_group)
	{
		const uint32_t capacity = task.partial_capacity, step = cuda_get_stage_tile_count(type);
		uint32_t entry_count = 0, first_tile = 0, first_band = 0;

		for (uint32_t band = 0, tile = 0; band < chunk_count;) {
			const uint32_t tile_count = min(group_size - tile, (capacity - entry_count) & -step);
			const uint32_t band_size = min(chunk_count - band, (uint32_t)WARPS);
			if (tile == 0)
				load_band(band);
			with_type(type, [&](auto weight_type) {
				if (row_count > 8)
					multiply_tiles<decltype(weight_type), 2>(entry_count, tile_count, band_size);
				else
					multiply_tiles<decltype(weight_type), 1>(entry_count, tile_count, band_size);
			});
			entry_count += tile_count;
			tile += tile_count;
			if (tile == group_size) {
				tile = 0;
				band += WARPS;
			}
			if (band < chunk_count && capacity - entry_count >= step)
				continue;
			wait_for_copies<0>();
			sync_block();
			reduce_partials(group, group_size, first_tile, first_band, entry_count);
			if (band < chunk_count || !is_last_group)
				sync_block();
			entry_count = 0;
			first_tile = tile;
			first_band = band;
		}
	}

public:
	DEVICE MatmulConsumer(Consumer &consumer, const cuda_matmul_task &task)
	    : consumer(consumer), task(task), input(task.input), type(task.job.matrix.type),
	      chunk_count(task.input.prepare.to.count), row_count(task.input.row_count),
	      pair_shift(cuda_get_row_pair_shift(row_count)), x()
	{
	}

	DEVICE void multiply_range(TileRange tiles, uint32_t dependency)
	{
		input.load_rows(consumer, dependency);
		for (uint32_t group = tiles.begin; group < tiles.end; group += task.group_tile_count)
			multiply_group(group, min(task.group_tile_count, tiles.end - group),
			               group + task.group_tile_count >= tiles.end);
	}
};
