//! Fills a product's parameters and launches it.

use lowbit_formats::op::Activation;
use lowbit_kernels::layout::{STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{
    self, AmpereParams, CHUNK_TOKENS, GemmParams, HopperParams, Matrix, Problem, Split,
};

use super::plan::Plan;
use super::prepare::Queue;
use crate::gpu::{Gpu, L2Promotion, LaunchConfig, Swizzle, TensorMapSpec};
use crate::{Error, Result};

/// What TMA and `cp.async` need of an address and a pitch.
pub const COPY_ALIGNMENT: u64 = 16;

/// Whether the wide copies can read or write a matrix of `m` rows in place.
pub fn is_aligned(matrix: &Matrix, m: u32) -> bool {
    matrix.address.is_multiple_of(COPY_ALIGNMENT) && (m == 1 || matrix.pitch.is_multiple_of(COPY_ALIGNMENT))
}

/// Whether its rows end at a boundary too. A TMA store would write up to the next one.
pub fn has_whole_vectors(matrix: &Matrix) -> bool {
    u64::from(matrix.columns << matrix.number.size_shift()).is_multiple_of(COPY_ALIGNMENT)
}

pub fn activation(activation: Activation) -> Result<params::Activation> {
    Ok(match activation {
        Activation::Identity => params::Activation::Identity,
        Activation::Relu => params::Activation::Relu,
        Activation::Gelu => params::Activation::Gelu,
        Activation::Silu => params::Activation::Silu,
        Activation::ReluSquared => params::Activation::ReluSquared,
        other => return Err(Error::Unsupported(format!("no GPU kernel applies {other:?}"))),
    })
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

/// # Safety
/// The plan was made for this problem, whose memory is valid until the work ends.
pub unsafe fn product(queue: Queue, plan: &Plan, problem: Problem) -> Result<()> {
    let (gpu, product, m) = (queue.gpu, plan.choice.product(), problem.routing.m);
    let kernel = gpu.kernel(product.name)?;
    let config = LaunchConfig {
        grid: [plan.blocks, 1, 1],
        block: plan.threads,
        cluster: plan.split.cluster(),
        shared_bytes: plan.shared_bytes,
        dependent: queue.dependent && product.hopper,
    };
    if !product.hopper {
        let params = AmpereParams {
            problem,
            k_shift: plan.split.k_shift,
            token_tiles: m.div_ceil(product.tokens),
            record_bytes: plan.shared.record_room,
        };
        // SAFETY: the caller's promise.
        return unsafe { gpu.launch(kernel, &config, &params, queue.stream) };
    }

    let split = Split { stages: plan.paced_stages, ..plan.split };
    let gemm = GemmParams { problem, split, shared: plan.shared };
    let mut params = HopperParams { x_maps: [[0; 16]; 2], y_map: [0; 16], gemm };
    let (whole_rows, tail_rows) = (product.tokens >> plan.split.share_shift, plan.split.tail_rows);
    let boxes = [(whole_rows, m >= product.tokens || tail_rows == 0), (tail_rows, tail_rows != 0)];
    for (map, (rows, used)) in params.x_maps.iter_mut().zip(boxes) {
        if used && !plan.choice.quantizes {
            *map = tensor_map(gpu, &problem.x, m, STEP_X_BYTES, rows)?;
        }
    }
    let y = &problem.output.y;
    if plan.shared.staging_buffers != 0 && is_aligned(y, m) && has_whole_vectors(y) {
        let row_bytes = (TILE_ROWS >> problem.output.gated) << y.number.size_shift();
        params.y_map = tensor_map(gpu, y, m, row_bytes, CHUNK_TOKENS)?;
        params.gemm.shared.has_y_map = 1;
    }
    // SAFETY: the caller's promise.
    unsafe { gpu.launch(kernel, &config, &params, queue.stream) }
}
