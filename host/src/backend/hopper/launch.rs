//! Fills a Hopper product's parameters and launches it.

use lowbit_kernels::layout::{STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{CHUNK_TOKENS, GemmParams, HopperParams, Matrix, Split};

use super::plan::Plan;
use crate::backend::interface::PackedOperands;
use crate::backend::operand::{COPY_ALIGNMENT, has_whole_vectors, is_aligned};
use crate::error::Result;
use crate::gpu::{Gpu, L2Promotion, Swizzle, TensorMapSpec};

/// # Safety
/// The plan was made for this problem, whose memory is valid until the work ends.
pub unsafe fn launch(
    plan: &Plan,
    PackedOperands { queue, problem, routing, .. }: PackedOperands,
) -> Result<()> {
    let (product, m) = (plan.choice.product, problem.m);
    let split = Split { stages: plan.paced_stages, ..plan.split };
    let gemm = GemmParams { problem, routing, split, shared: plan.shared };
    let mut params = HopperParams { x_maps: [[0; 16]; 2], y_map: [0; 16], gemm };

    let x_map = |rows| tensor_map(queue.gpu, &problem.x, m, STEP_X_BYTES, rows);
    if !plan.choice.quantizes && (m >= product.tokens || split.tail_rows == 0) {
        params.x_maps[0] = x_map(product.tokens >> split.share_shift)?;
    }
    if !plan.choice.quantizes && split.tail_rows != 0 {
        params.x_maps[1] = x_map(split.tail_rows)?;
    }
    let y = &problem.output.y;
    let is_staged = plan.shared.staging_buffers != 0 && problem.output.y_is_f32 == 0;
    if is_staged && is_aligned(y, m) && has_whole_vectors(y) {
        let row_bytes = (TILE_ROWS >> problem.output.gated) << y.number.size_shift();
        params.y_map = tensor_map(queue.gpu, y, m, row_bytes, CHUNK_TOKENS)?;
        params.gemm.shared.has_y_map = 1;
    }
    // SAFETY: the caller's promise.
    unsafe { queue.launch(product.name, plan.grid, &params) }
}

fn tensor_map(gpu: &Gpu, matrix: &Matrix, m: u32, box_bytes: u32, box_rows: u32) -> Result<[u64; 16]> {
    let map = gpu.encode_tensor_map(&TensorMapSpec {
        address: matrix.address,
        element_bytes: 1 << matrix.number.size_shift(),
        columns: matrix.columns.into(),
        rows: m.into(),
        // One row may have any pitch.
        row_pitch: matrix.pitch.next_multiple_of(COPY_ALIGNMENT),
        box_columns: box_bytes >> matrix.number.size_shift(),
        box_rows,
        swizzle: match box_bytes {
            32 => Swizzle::Bytes32,
            64 => Swizzle::Bytes64,
            _ => Swizzle::Bytes128,
        },
        l2_promotion: L2Promotion::Bytes256,
    })?;
    Ok(bytemuck::cast(map))
}
