/*
 * The product for few rows, whose limit is the reading of the weights.  A block has some tiles and 8 or 16 rows, and
 * goes through the inputs in bands of eight chunks.  Each warp takes a chunk: it gates, norms and rounds that into its
 * registers, then streams the tiles' weights past it.  The block adds the chunks' products in shared memory.
 */
#include "kernels/cuda/foreign.cuh"

/* A warp's work in one band.  Where the last band is short, several warps share a chunk and take tiles in turn. */
struct Share {
	uint32_t chunks, ways, chunk, first_tile;

	DEVICE Share(uint32_t band, uint32_t all_chunks, uint32_t tiles)
	{
		chunks = min(all_chunks - band, (uint32_t)WARPS);
		ways = WARPS / chunks;
		chunk = band + warp() % chunks;
		first_tile = warp() < chunks * ways ? warp() / chunks : tiles;
	}
};

/* A warp's blocks of weights, in the order that it needs them, with RING_DEPTH always on their way. */
class Ring
{
	const uint8_t *const weights;
	const uint32_t type, chunks, tiles, slots;
	uint32_t band = 0, tile, ways, offset, blocks_left, slot = 0;

	DEVICE void seek()
	{
		tile = tiles;
		if (band >= chunks)
			return;
		const Share share(band, chunks, tiles);
		tile = share.first_tile;
		ways = share.ways;
		blocks_left = cuda_blocks(type);
		offset = (tile * chunks + share.chunk) * blocks_left * cuda_block_bytes(type);
	}

	DEVICE void fetch(uint32_t blocks, uint32_t bytes)
	{
		uint8_t *to = shared_at<uint8_t>(slots + slot * LARGEST_BLOCK + lane() * 16);

		slot = (slot + 1) % RING_DEPTH;
		if (tile < tiles) {
			const uint8_t *from = weights + offset + lane() * 16;
			copy_async<16>(to, from);
			copy_async<16>(to + BLOCK_CODES / 2, from + BLOCK_CODES / 2);
			if (lane() * 16 < bytes - BLOCK_CODES)
				copy_async<16>(to + BLOCK_CODES, from + BLOCK_CODES);
			offset += bytes;
			if (--blocks_left == 0) {
				blocks_left = blocks;
				offset += (ways * chunks - 1) * blocks * bytes;
				tile += ways;
			}
		}
		commit_copies();
	}

public:
	DEVICE Ring(const uint8_t *weights, uint32_t type, uint32_t chunks, uint32_t tiles, uint32_t slots)
	    : weights(weights), type(type), chunks(chunks), tiles(tiles), slots(slots)
	{
		seek();
		UNROLL_BY(1)
		for (uint32_t i = 0; i < RING_DEPTH; i++) {
			fetch(cuda_blocks(type), cuda_block_bytes(type));
			turn();
		}
	}

	/* Moves on to the next band if this one has been asked for in full.  Due whenever a chunk has been. */
	DEVICE void turn()
	{
		if (tile >= tiles && band < chunks) {
			band += WARPS;
			seek();
		}
	}

	template <class T> DEVICE Block take()
	{
		const uint8_t *from = shared_at<uint8_t>(slots + slot * LARGEST_BLOCK);

		wait_for_copies<RING_DEPTH - 1>();
		__syncwarp();
		const Block b = { { at<uint4>(from + lane() * 16), at<uint4>(from + BLOCK_CODES / 2 + lane() * 16) },
			          T::load_scales(from + BLOCK_CODES) };
		__syncwarp();
		fetch(8 / T::SLICES, cuda_block_bytes(T::TYPE));
		return b;
	}
};

/* A block's work, for N times eight rows. */
template <uint32_t N, bool FOREIGN> class Product
{
	const product_args &a;
	const cuda_job &job;
	const uint32_t form, chunks, first_row, rows, area;
	uint32_t first_tile, tiles;
	uint4 x[N][8];

	/* The warp's area of shared memory turns rows, a lane a piece, into fragments, a quad a row. */
	DEVICE void stage_rows(uint32_t chunk, const Inputs &gain, uint32_t first)
	{
		const cuda_input &in = a.input;
		Inputs loaded[STAGED_ROWS];

		UNROLL
		for (uint32_t i = 0; i < STAGED_ROWS; i++)
			if (first + i < rows)
				loaded[i] = load_inputs(row_of(in.x, source_row(in, first_row + first + i)), form,
				                        chunk, in.width);
		UNROLL
		for (uint32_t i = 0; i < STAGED_ROWS; i++) {
			if (first + i >= rows)
				break;
			float scale;
			apply_gate(loaded[i], in, source_row(in, first_row + first + i), form, chunk);
			const float squares = in.gain ? apply_gain(loaded[i], gain) : 0;
			*shared_at<uint4>(area + piece_offset(i, lane())) = encode_inputs(loaded[i], form, scale);
			if (lane() == 0 && warp() == chunk % WARPS) {
				shared_at<float>(a.scales)[(first + i) * WARPS + warp()] = scale;
				shared_at<float>(a.squares)[(first + i) * chunks + chunk] = squares;
			}
		}
	}

	DEVICE void stage(uint32_t chunk)
	{
		const Inputs gain = a.input.gain ? load_inputs(a.input.gain, form, chunk, a.input.width) : Inputs{};

		UNROLL_BY(1)
		for (uint32_t first = 0; first < rows; first += STAGED_ROWS) {
			stage_rows(chunk, gain, first);
			__syncwarp();
			UNROLL
			for (uint32_t n = 0; n < N; n++) {
				const uint32_t row = n * 8 + quad() - first;
				UNROLL
				for (uint32_t slice = 0; slice < 8; slice++)
					if (row < min((uint32_t)STAGED_ROWS, rows - first))
						x[n][slice] = *shared_at<uint4>(
						        area + piece_offset(row, piece_of(job.matrix.type, slice)));
			}
			__syncwarp();
		}
	}

	/* One group's factor multiplies the whole sum.  Those of several go into the scales of their chunks. */
	DEVICE void finish_norm(uint32_t band, uint32_t count)
	{
		const uint32_t row = threadIdx.x / WARPS, i = threadIdx.x % WARPS;
		const float *squares = shared_at<float>(a.squares) + row * chunks;

		__syncthreads();
		if (row < rows && a.input.groups > 1 && i < count)
			shared_at<float>(a.scales)[threadIdx.x] *= norm_factor(a.input, squares, chunks, band + i);
		if (row < rows && a.input.groups == 1 && i == 0)
			shared_at<float>(a.factors)[row] = norm_factor(a.input, squares, chunks, 0);
	}

	/* Leaves the product of the warp's chunk and its next tile at `to`, as [rows][TILE]. */
	template <class T> DEVICE void multiply(Ring &ring, uint32_t tile, uint32_t chunk, float *to) const
	{
		const Codebook codebook(a.codebook);
		float sum[N][4] = {};
		Block b = {};

		UNROLL
		for (uint32_t slice = 0; slice < 8; slice++) {
			if constexpr (FOREIGN) {
				b = Foreign::load(job.matrix, a.codebook, first_tile + tile, chunk * 8 + slice);
			} else if (slice % T::SLICES == 0) {
				b = ring.take<T>();
				if ((slice / T::SLICES + 1 + RING_DEPTH) % (8 / T::SLICES) == 0)
					ring.turn();
			}
			const auto w = T::unpack(b, slice % T::SLICES, codebook);
			UNROLL
			for (uint32_t n = 0; n < N; n++)
				w.multiply(sum[n], x[n][slice]);
		}
		UNROLL
		for (uint32_t n = 0; n < N; n++) {
			T::finish(sum[n], b);
			UNROLL
			for (uint32_t i = 0; i < 4; i++)
				if (const uint32_t row = n * 8 + member() * 2 + i % 2; row < rows)
					to[row * TILE + i / 2 * 8 + quad()] = sum[n][i];
		}
	}

	/* Adds a band's products for `count` tiles to their sums, which after the last band are the outputs. */
	DEVICE void add_up(const Share &share, uint32_t band, uint32_t first, uint32_t count) const
	{
		for (uint32_t i = threadIdx.x; i < count * rows * TILE; i += THREADS) {
			const uint32_t tile = first + i / TILE / rows, row = i / TILE % rows;
			const uint32_t out = (first_tile + tile) * TILE + i % TILE;
			const uint32_t products = a.areas + tile % share.ways * share.chunks * a.area_bytes + i * 4;
			const float *scales = shared_at<float>(a.scales) + row * WARPS;
			float *kept = shared_at<float>(a.sums) + first * rows * TILE + i, sum = band ? *kept : 0;
			for (uint32_t c = 0; c < share.chunks; c++)
				sum = fmaf(*shared_at<float>(products + c * a.area_bytes), scales[c], sum);
			if (band + WARPS < chunks) {
				*kept = sum;
			} else if (out < job.matrix.outs) {
				const float factor =
				        a.input.gain && a.input.groups == 1 ? shared_at<float>(a.factors)[row] : 1;
				Output(job, out).store(first_row + row, sum * (job.matrix.scale * factor));
			}
		}
	}

	DEVICE void run_band(Ring &ring, uint32_t band)
	{
		const Share share(band, chunks, tiles);
		const uint32_t room = a.area_bytes / (rows * TILE * 4);

		stage(share.chunk);
		if (a.input.gain && (a.input.groups > 1 || band + WARPS >= chunks))
			finish_norm(band, share.chunks);
		for (uint32_t first = 0, tile = share.first_tile; first < tiles; first += room) {
			const uint32_t end = min(first + room, tiles);
			const auto body = [&](auto type) {
				for (; tile < end; tile += share.ways)
					multiply<decltype(type)>(ring, tile, share.chunk,
					                         shared_at<float>(area) + (tile - first) * rows * TILE);
			};
			if constexpr (FOREIGN)
				body(Foreign());
			else
				with_type(job.matrix.type, body);
			__syncthreads();
			add_up(share, band, first, end - first);
			__syncthreads();
		}
	}

public:
	DEVICE explicit Product(const product_args &a)
	    : a(a), job(job_of_part(a, blockIdx.x / a.row_groups)), form(cuda_form_of(job.matrix.type)),
	      chunks(cuda_chunks(form, job.matrix.ins)), first_row(blockIdx.x % a.row_groups * 8 * N),
	      rows(min(a.input.rows - first_row, 8 * N)), area(a.areas + warp() * a.area_bytes), x()
	{
		const uint32_t part = blockIdx.x / a.row_groups - job.first_part, all = howmany(job.matrix.outs, TILE);

		first_tile = all / job.parts * part + min(part, all % job.parts);
		tiles = all / job.parts + (part < all % job.parts);
	}

	DEVICE void run()
	{
		const uint32_t type = job.matrix.type,
		               tile_bytes = FOREIGN ? TILE * cuda_foreign_row_bytes(type, job.matrix.ins)
		                                    : cuda_tile_bytes(type, job.matrix.ins);
		const uint8_t *weights = job.matrix.data + (size_t)first_tile * tile_bytes;
		const uint32_t early =
		        min(FOREIGN ? UINT32_MAX : a.prefetch_bytes, tiles * tile_bytes) / (WARPS * 16) * 16;

		let_next_kernel_start();
		Ring ring(weights, type, chunks, FOREIGN ? 0 : tiles, a.rings + warp() * RING_DEPTH * LARGEST_BLOCK);
		prefetch(weights + warp() * early, early);
		if (type == BOLT_IQ2_XXS) {
			Codebook::fill(a.codebook);
			__syncthreads();
		}
		wait_for_previous_kernel();
		for (uint32_t band = 0; band < chunks; band += WARPS)
			run_band(ring, band);
	}
};

template <uint32_t N, bool FOREIGN = false> static DEVICE void product(const product_args &a)
{
	Product<N, FOREIGN>(a).run();
}

KERNEL(product_8, product_args, THREADS, OVERLAPPING_KERNELS, product<1>);
KERNEL(product_16, product_args, THREADS, 1, product<2>);
KERNEL(foreign_product, product_args, THREADS, 1, (product<1, true>));
