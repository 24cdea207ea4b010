/*
 * The product of inputs that an earlier kernel has prepared.  A block has a panel of 256 outputs, two tiles for each
 * warp.  Chunks of the rows pass through shared memory, and each weight is unpacked once for all of them.
 */
#pragma once

#include "kernels/cuda/foreign.cuh"

/* A block's work, for up to N times eight rows. */
template <uint32_t N> struct Panel {
	static constexpr uint32_t ROWS = 8 * N, STAGE = ROWS * CHUNK_BYTES;
	using Sums = float[N][2][4];

	const tiles_args &a;
	const uint32_t stages;
	uint32_t rows = 0;

	DEVICE explicit Panel(const tiles_args &a) : a(a), stages((uint32_t)a.codebook.copies * CODEBOOK_BYTES)
	{
		let_next_kernel_start();
		if (a.codebook.copies)
			Codebook::fill(a.codebook);
		wait_for_previous_kernel();
	}

	DEVICE float *scales(uint32_t stage) const
	{
		return shared_at<float>(stages + 2 * STAGE) + stage * ROWS;
	}

	/* For each of the block's rows, which it is of the input, and which of the output. */
	DEVICE uint32_t *sources() const
	{
		return reinterpret_cast<uint32_t *>(scales(2));
	}

	DEVICE uint32_t *targets() const
	{
		return sources() + ROWS;
	}

	/* Takes `count` rows from `first` on, of the batch or of the routes in order. */
	DEVICE void choose_rows(uint32_t first, uint32_t count)
	{
		rows = count;
		__syncthreads();
		if (threadIdx.x < rows) {
			const uint32_t row =
			        a.mode == TILES_DENSE ? first + threadIdx.x : a.routing.order[first + threadIdx.x];
			sources()[threadIdx.x] = a.mode == TILES_UP ? row / a.routing.top : row;
			targets()[threadIdx.x] = row;
		}
		__syncthreads();
	}

	/* Where element i of a lane's sums belongs, among eight rows and in the panel. */
	static DEVICE uint32_t row_of_sum(uint32_t i)
	{
		return member() * 2 + i % 2;
	}

	static DEVICE uint32_t out_of_sum(uint32_t tile, uint32_t i)
	{
		return (warp() * 2 + tile) * TILE + i / 2 * 8 + quad();
	}

	/* One chunk of one of the warp's tiles.  Past the matrix's end it is the last tile again. */
	static DEVICE const uint8_t *chunk_at(const cuda_matrix &m, uint32_t panel, uint32_t which, uint32_t chunk)
	{
		const uint32_t tile = min((panel * WARPS + warp()) * 2 + which, (m.outs - 1) / TILE);

		return m.data + (size_t)tile * cuda_tile_bytes(m.type, m.ins) +
		       chunk * cuda_blocks(m.type) * cuda_block_bytes(m.type);
	}

	template <class T> static DEVICE Block load_block(const uint8_t *from)
	{
		return { { load_once(from + lane() * 16), load_once(from + BLOCK_CODES / 2 + lane() * 16) },
			 T::load_scales(from + BLOCK_CODES) };
	}

	template <class T> static DEVICE Block load_block(const Block &loaded)
	{
		return loaded;
	}

	/* One block of each of the warp's tiles, by the rows at `x` in shared memory. */
	template <class T, uint32_t ACTIVE>
	DEVICE void multiply_blocks(float (&sum)[ACTIVE][2][4], const Block (&b)[2], uint32_t block, uint32_t x) const
	{
		const Codebook codebook(a.codebook);

		UNROLL
		for (uint32_t slice = 0; slice < T::SLICES; slice++) {
			const auto first = T::unpack(b[0], slice, codebook), second = T::unpack(b[1], slice, codebook);
			const uint32_t piece = x + piece_offset(quad(), piece_of(T::TYPE, block * T::SLICES + slice));
			UNROLL
			for (uint32_t n = 0; n < ACTIVE; n++) {
				/* Without a branch the compiler starts all eight at once, and runs out of registers. */
				if (T::SCALES_SLICES && n && n % 2 == 0 && rows <= n * 8)
					break;
				const uint4 v = *shared_at<uint4>(piece + n * 8 * CHUNK_BYTES);
				first.multiply(sum[n][0], v);
				second.multiply(sum[n][1], v);
			}
		}
	}

	/*
	 * Multiplies `steps` chunks, whose blocks are at weights(index, tile), by the first 8 ACTIVE of the rows that
	 * inputs(step) makes ready, and calls done(step, products).  The next blocks are always on their way.
	 */
	template <class T, uint32_t ACTIVE, class Weights, class Rows, class Done>
	DEVICE void sweep(uint32_t steps, Weights weights, Rows inputs, Done done) const
	{
		constexpr uint32_t BLOCKS = 8 / T::SLICES;
		Block next[2] = { load_block<T>(weights(0, 0)), load_block<T>(weights(0, 1)) }, b[2] = {};

		for (uint32_t step = 0; step < steps; step++) {
			const uint32_t x = inputs(step);
			float sum[ACTIVE][2][4] = {};
			UNROLL_BY(T::SLICES >= 4 ? 2 : 1)
			for (uint32_t block = 0; block < BLOCKS; block++) {
				const uint32_t ahead = min(step * BLOCKS + block + 1, steps * BLOCKS - 1);
				UNROLL
				for (uint32_t t = 0; t < 2; t++) {
					b[t] = next[t];
					next[t] = load_block<T>(weights(ahead, t));
				}
				multiply_blocks<T>(sum, b, block, x);
			}
			UNROLL
			for (uint32_t n = 0; n < 2 * ACTIVE; n++)
				T::finish(sum[n / 2][n % 2], b[n % 2]);
			done(step, sum);
		}
	}

	/* Eight lanes to a row. */
	DEVICE void fetch_rows(uint32_t chunk) const
	{
		UNROLL
		for (uint32_t first = 0; first < ROWS; first += THREADS / 8) {
			const uint32_t row = first + threadIdx.x / 8, piece = threadIdx.x % 8;
			if (row >= rows || chunk == a.x.count)
				break;
			const uint32_t from = sources()[row] * a.x.count + chunk;
			UNROLL
			for (uint32_t at = 0; at < CHUNK_BYTES; at += 8 * 16)
				copy_async<16>(
				        shared_at<uint8_t>(stages + chunk % 2 * STAGE + piece_offset(row, piece)) + at,
				        a.x.chunks + (size_t)from * CHUNK_BYTES + piece * 16 + at);
			if (piece == 0)
				copy_async<4>(scales(chunk % 2) + row, a.x.scales + from);
		}
		commit_copies();
	}

	/* EXL3's transform of a chunk that has arrived. */
	DEVICE void turn_inputs(const cuda_matrix &m, uint32_t chunk) const
	{
		for (uint32_t row = warp(); row < rows; row += WARPS) {
			uint4 &piece = *shared_at<uint4>(stages + chunk % 2 * STAGE + piece_offset(row, lane()));
			const uint4 halves = piece;
			Inputs x;
			float scale;
			UNROLL
			for (uint32_t i = 0; i < 8; i++)
				x.v[i] = f16_float((uint16_t)(word(halves, i / 2) >> i % 2 * 16));
			scale_chunk(x, m, false, chunk);
			hadamard(x);
			piece = encode_inputs(x, FORM_F16, scale);
			if (lane() == 0)
				scales(chunk % 2)[row] *= scale;
		}
		__syncthreads();
	}

	/* And of the sums, once they have been gathered. */
	DEVICE void turn_outputs(const cuda_matrix &m, uint32_t panel) const
	{
		for (uint32_t row = warp(); row < rows; row += WARPS) {
			Inputs x = load_inputs(gathered(row), FORM_F16, 0, PANEL);
			hadamard(x);
			scale_chunk(x, m, true, panel);
			UNROLL
			for (uint32_t i = 0; i < 8; i++)
				gathered(row)[lane() * 8 + i] = x.v[i];
		}
		__syncthreads();
	}

	template <class T, uint32_t ACTIVE, bool FOREIGN = false>
	DEVICE void multiply_rows(Sums &total, const cuda_matrix &m, uint32_t panel) const
	{
		const uint8_t *const first = FOREIGN ? m.data : chunk_at(m, panel, 0, 0);
		const auto second = FOREIGN ? 0u : (uint32_t)(chunk_at(m, panel, 1, 0) - first);
		const auto weights = [&](uint32_t block, uint32_t t) {
			if constexpr (FOREIGN)
				return Foreign::load(m, a.codebook, (panel * WARPS + warp()) * 2 + t, block);
			else
				return first + (block * cuda_block_bytes(T::TYPE) + t * second);
		};
		const auto inputs = [&](uint32_t chunk) {
			wait_for_copies<0>();
			__syncthreads();
			fetch_rows(chunk + 1);
			if (FOREIGN && bolt_is_exl3(m.type))
				turn_inputs(m, chunk);
			return stages + chunk % 2 * STAGE;
		};
		const auto add = [&](uint32_t chunk, const float (&sum)[ACTIVE][2][4]) {
			UNROLL
			for (uint32_t n = 0; n < ACTIVE; n++) {
				const float2 scale = at<float2>(scales(chunk % 2) + n * 8 + member() * 2);
				UNROLL
				for (uint32_t i = 0; i < 8; i++)
					total[n][i / 4][i % 4] = fmaf(sum[n][i / 4][i % 4], i % 2 ? scale.y : scale.x,
					                              total[n][i / 4][i % 4]);
			}
		};

		sweep<T, ACTIVE>(a.x.count, weights, inputs, add);
	}

	/* An expert seldom fills the rows, so the type of Bolt's has a version for every 16. */
	DEVICE void multiply(Sums &total, const cuda_matrix &m, uint32_t panel) const
	{
		fetch_rows(0);
		with_type<(N > 1)>(m.type, [&](auto type) {
			using T = decltype(type);
			if constexpr (N == 8 && T::TYPE == BOLT_IQ2_XXS) {
				if (rows > 16 && rows <= 32)
					return multiply_rows<T, 4>(total, m, panel);
				if (rows > 32 && rows <= 48)
					return multiply_rows<T, 6>(total, m, panel);
			}
			if constexpr (N == 8) {
				if (rows <= 16)
					return multiply_rows<T, 2>(total, m, panel);
			}
			return multiply_rows<T, N>(total, m, panel);
		});
	}

	/* Puts the sums in place of the stages, as float32 [rows][PANEL], for a warp to take each row from there. */
	DEVICE void gather(const Sums &total) const
	{
		__syncthreads();
		UNROLL
		for (uint32_t i = 0; i < N * 8; i++)
			gathered(i / 8 * 8 + row_of_sum(i % 4))[out_of_sum(i / 4 % 2, i % 4)] =
			        total[i / 8][i / 4 % 2][i % 4];
		__syncthreads();
	}

	DEVICE float *gathered(uint32_t row) const
	{
		return shared_at<float>(stages) + row * PANEL;
	}

	/* One chunk of a gathered row of an up projection, after ReLU squared. */
	DEVICE Inputs hidden(const cuda_matrix &up, uint32_t panel, uint32_t row, uint32_t form, uint32_t chunk) const
	{
		const float factor = up.scale * a.x.factors[sources()[row]];
		Inputs x = load_inputs(gathered(row), form, chunk, min(up.outs - panel * PANEL, (uint32_t)PANEL));

		UNROLL
		for (float &v : x.v)
			v = relu2(v * factor);
		return x;
	}
};
