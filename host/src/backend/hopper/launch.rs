//! Fills a Hopper product's parameters and launches it.

use lowbit_kernels::layout::{STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{
    GemmParams, HopperParams, Matrix, SCALE_BLOCK, SCALE_STEPS, Scales, Split, SwappedOutput, box_tokens,
};

use super::plan::Plan;
use crate::backend::balance;
use crate::backend::interface::PackedOperands;
use crate::backend::operand::{COPY_ALIGNMENT, takes_vectors};
use crate::error::Result;
use crate::gpu::{Gpu, L2Promotion, Swizzle, TensorMapSpec};

/// # Safety
/// The plan was made for this problem, whose memory is valid until the work ends.
pub unsafe fn launch(
    plan: &Plan,
    PackedOperands { queue, problem, routing, workspace, y_scales, has_unit_channels, .. }: PackedOperands,
) -> Result<()> {
    let (product, m) = (plan.choice.product, problem.m);
    let split = Split { stages: plan.paced_stages, ..plan.split };
    let (y, c) = (&problem.output.y, &problem.output.c);
    let swapped = SwappedOutput {
        y_scales,
        has_unit_channels: has_unit_channels.into(),
        y_is_aligned: takes_vectors(y, m).into(),
        c_is_aligned: takes_vectors(c, m).into(),
    };
    let handover = balance::handover(workspace, if plan.choice.balanced { plan.grid.blocks } else { 0 });
    let gemm = GemmParams {
        problem,
        routing,
        split,
        shortcuts: plan.shortcuts,
        shared: plan.shared,
        handover,
        swapped,
    };
    let mut params = HopperParams { x_maps: [[0; 16]; 2], y_map: [0; 16], scale_map: [0; 16], gemm };

    let x_map = |rows| tensor_map(queue.gpu, &problem.x, m, STEP_X_BYTES, rows);
    if !plan.choice.quantizes && (m >= product.tokens || split.tail_rows == 0) {
        params.x_maps[0] = x_map(product.tokens >> split.share_shift)?;
    }
    if !plan.choice.quantizes && split.tail_rows != 0 {
        params.x_maps[1] = x_map(split.tail_rows)?;
    }
    let is_staged = plan.shared.staging_buffers != 0 && problem.output.y_is_f32 == 0;
    if is_staged && takes_vectors(y, m) {
        let row_bytes = (TILE_ROWS >> problem.output.gated) << y.number.size_shift();
        params.y_map = tensor_map(queue.gpu, y, m, row_bytes, box_tokens(product.method, product.tokens))?;
        params.gemm.shared.has_y_map = 1;
    }
    let Scales { address, token_pitch, block_pitch } = problem.block_scales;
    if plan.choice.is_swapped() && block_pitch == 4 && (address | token_pitch).is_multiple_of(COPY_ALIGNMENT)
    {
        params.scale_map = bytemuck::cast(queue.gpu.encode_tensor_map(&TensorMapSpec {
            address,
            element_bytes: 4,
            columns: problem.x.columns.div_ceil(SCALE_BLOCK).into(),
            rows: m.into(),
            row_pitch: token_pitch,
            box_columns: SCALE_STEPS,
            box_rows: product.tokens,
            swizzle: Swizzle::None,
            l2_promotion: L2Promotion::Bytes128,
        })?);
        params.gemm.shared.has_scale_map = 1;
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
