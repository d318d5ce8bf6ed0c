//! Results that do not depend on the batch.

use crate::layer::LowbitLayer;
use crate::moe::LowbitMoe;
use crate::pointer::{borrow, create};
use crate::status::LowbitStatus;

/// Makes a layer that shares the packed weights, any norm and the settings of `layer`. If `invariant`, a token's bits depend only
/// on that token and the weights: not on M, its place or the tuner. It refuses x that the layer scales by tensor.
/// `lowbit_layer_with_options` keeps this setting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_batch_invariant(
    layer: *const LowbitLayer,
    invariant: bool,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || LowbitLayer::checked(borrow("layer", layer)?.0.clone().batch_invariant(invariant)))
    }
}

/// The same for an expert block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_batch_invariant(
    block: *const LowbitMoe,
    invariant: bool,
    out: *mut *mut LowbitMoe,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitMoe(borrow("block", block)?.0.clone().batch_invariant(invariant)))) }
}
