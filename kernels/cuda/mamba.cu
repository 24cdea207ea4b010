/* The Mamba-2 kernels of the graph executor. */
#include "kernels/cuda/mamba.cuh"

static DEVICE void scan_head(const mamba_args &a, const GridPosition &grid)
{
	const HeadPart part(a, grid.x);
	const uint32_t width = a.shape.state_width;

	let_next_kernel_start();
	if (warp() * 8 < part.channel_count)
		prefetch(MambaState(a, a.spans[grid.y]).ssm + (size_t)(part.first_channel + warp() * 8) * width,
		         8 * width * 4);
	wait_for_previous_kernel();

	Scan scan(a, grid);
	scan.load_state(scan.get_ssm_state(), 0);
	scan.scan_accepted_rows();
	scan.scan_new_rows([] {});
}

static DEVICE void save_scan_inputs(const mamba_args &a, const GridPosition &grid)
{
	let_next_kernel_start();
	wait_for_previous_kernel();
	ScanInputSaver(a, grid).store_inputs();
}

SHARED_KERNEL(scan, mamba_args, 2, scan_head);
SHARED_KERNEL(save_scan_inputs, mamba_args, 1, save_scan_inputs);
