//! A gated layer's output as e4m3 with block scales.

use crate::layer::{LowbitLaunch, LowbitLayer};
use crate::pointer::{borrow, create};
use crate::status::{LowbitStatus, guard};

/// Makes a layer that shares the packed weights, any norm and the settings of `layer`, which is gated, and FP8 or sparse. Its y is
/// e4m3, with a scale for each 128 channels of a token: the bits of a bf16 y that is quantised by blocks.
/// Prepare it and size its workspace as any other, and run it with `lowbit_layer_launch_scaled`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_block_scaled_output(
    layer: *const LowbitLayer,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || LowbitLayer::checked(borrow("layer", layer)?.0.clone().block_scaled_output(true)))
    }
}

/// As `lowbit_layer_launch`, for such a layer. `y_scales` receives `[M, ceil(N / 128)]`, which the next layer takes as
/// `LOWBIT_SCALING_BLOCK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_launch_scaled(
    layer: *const LowbitLayer,
    operands: *const LowbitLaunch,
    y_scales: *mut f32,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too.
    guard(|| unsafe {
        let mut launch = borrow("operands", operands)?.launch()?;
        launch.y_scales = Some(y_scales as u64);
        borrow("layer", layer)?.0.launch(&launch)
    })
}
