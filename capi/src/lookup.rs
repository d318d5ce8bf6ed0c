//! Rows of a layer's weights as real numbers, on the device.

use std::ffi::c_void;

use lowbit::RawStream;
use lowbit::launch::Lookup;

use crate::layer::LowbitLayer;
use crate::operand::{LowbitMatrix, id_type};
use crate::pointer::{borrow, sized};
use crate::status::{LowbitStatus, guard};

/// The operands of `lowbit_layer_lookup`.
#[repr(C)]
pub struct LowbitLookup {
    /// `sizeof(LowbitLookup)`.
    pub size: usize,
    /// Rows of y.
    pub m: usize,
    /// `[M]`, on the device.
    pub ids: *const c_void,
    /// `LOWBIT_DTYPE_I32`, `_U32` or `_I64`; or 0, with null ids, for the first M rows in order.
    pub id_dtype: u32,
    /// `[M, K]`, in f16, bf16 or f32.
    pub y: LowbitMatrix,
    /// A `cudaStream_t`.
    pub stream: *mut c_void,
}

/// Queues the writing of rows of the layer's weights, so that one layer serves as embeddings and as a tied head. No bias,
/// norm or option applies. An id that is no row gives NaN. After `lowbit_layer_prepare`, a graph can capture it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_lookup(
    layer: *const LowbitLayer,
    operands: *const LowbitLookup,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too.
    guard(|| unsafe {
        let call = sized("operands", operands)?;
        let mut lookup = Lookup::new(call.m, call.y.operand()?, RawStream::from_ptr(call.stream));
        if call.id_dtype != 0 || !call.ids.is_null() {
            lookup = lookup.ids(call.ids as u64, id_type(call.id_dtype)?);
        }
        borrow("layer", layer)?.0.launch_lookup(&lookup)
    })
}
