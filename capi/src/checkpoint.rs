//! An open checkpoint, from which many layers are read.

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

use lowbit::formats::checkpoint::Dtype;
use lowbit::{Checkpoint, Error, Result};

use crate::moe_weights::LowbitMoeWeights;
use crate::operand::{
    LOWBIT_DTYPE_BF16, LOWBIT_DTYPE_E4M3, LOWBIT_DTYPE_F16, LOWBIT_DTYPE_F32, LOWBIT_DTYPE_I8,
    LOWBIT_DTYPE_I32, LOWBIT_DTYPE_I64, LOWBIT_DTYPE_U32,
};
use crate::pointer::{answer, answer_sized, borrow, create, destroy, text};
use crate::status::{LowbitStatus, unknown};
use crate::weights::LowbitWeights;

/// Every matrix, embeddings and experts included.
pub const LOWBIT_LIST_LAYERS: u32 = 0;
/// Every module that has experts.
pub const LOWBIT_LIST_BLOCKS: u32 = 1;
/// The paths of the files that hold the tensors, and of any index of them.
pub const LOWBIT_LIST_FILES: u32 = 2;

/// A model on disk. Its files are memory-mapped, and must not change while it, or a block's weights from it, live.
/// FP8 layers that were made for 16-bit x keep it so, where `lowbit_weights_load` has them quantise x.
pub struct LowbitCheckpoint {
    pub(crate) model: Arc<Checkpoint>,
    layers: Vec<CString>,
    blocks: Vec<CString>,
    files: Vec<CString>,
}

/// A tensor as its file stores it. The pointers are valid until the checkpoint is freed.
#[repr(C)]
pub struct LowbitStoredTensor {
    /// `sizeof(LowbitStoredTensor)`, which the caller sets.
    pub size: usize,
    /// Row-major, little-endian and read-only. It need not be aligned.
    pub data: *const c_void,
    /// The length of `data`.
    pub bytes: usize,
    /// `rank` dimensions, outermost first.
    pub shape: *const usize,
    /// 0 for a single number.
    pub rank: usize,
    /// `LOWBIT_DTYPE_*`, or 0 for any other type.
    pub dtype: u32,
}

impl LowbitCheckpoint {
    fn open(path: &str) -> Result<Self> {
        let model = Checkpoint::open(path)?.with_16_bit_x();
        Ok(Self {
            layers: c_names([model.layer_names(), model.saved_layer_names()].concat())?,
            blocks: c_names([model.moe_names(), model.saved_moe_names()].concat())?,
            files: c_names(model.mapped_files().iter().map(|file| file.as_os_str().as_encoded_bytes()))?,
            model: Arc::new(model),
        })
    }

    fn list(&self, list: u32) -> Result<&[CString]> {
        match list {
            LOWBIT_LIST_LAYERS => Ok(&self.layers),
            LOWBIT_LIST_BLOCKS => Ok(&self.blocks),
            LOWBIT_LIST_FILES => Ok(&self.files),
            other => Err(unknown("LOWBIT_LIST", other)),
        }
    }
}

fn c_names(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Vec<CString>> {
    let one = |name: &[u8]| {
        let refuse = |_| Error::Invalid(format!("the name `{}` holds a NUL character", name.escape_ascii()));
        CString::new(name).map_err(refuse)
    };
    names.into_iter().map(|name| one(name.as_ref())).collect()
}

/// Opens a Hugging Face model folder, a `.safetensors` file or a GGUF file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_open(
    path: *const c_char,
    out: *mut *mut LowbitCheckpoint,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || LowbitCheckpoint::open(text("path", path)?)) }
}

/// Gives the number of names in a `LOWBIT_LIST_*`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_count(
    checkpoint: *const LowbitCheckpoint,
    list: u32,
    out: *mut usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || Ok(borrow("checkpoint", checkpoint)?.list(list)?.len())) }
}

/// Gives one name of a `LOWBIT_LIST_*`, which is valid until the checkpoint is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_name(
    checkpoint: *const LowbitCheckpoint,
    list: u32,
    index: usize,
    out: *mut *const c_char,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer(out, || {
            let names = borrow("checkpoint", checkpoint)?.list(list)?;
            let refuse =
                || Error::Invalid(format!("`index` is {index}, but there are {} names", names.len()));
            Ok(names.get(index).ok_or_else(refuse)?.as_ptr())
        })
    }
}

/// Gives whether a layer's weights are quantised, mostly without reading them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_is_quantized(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    out: *mut bool,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || Ok(borrow("checkpoint", checkpoint)?.model.is_quantized(text("name", name)?)?)) }
}

/// Reads a layer, with its scales and bias.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_linear(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || linear(&borrow("checkpoint", checkpoint)?.model, text("name", name)?)) }
}

/// A layer in any layout, that of a saved PyTorch model included.
pub fn linear(model: &Checkpoint, name: &str) -> Result<LowbitWeights> {
    Ok(LowbitWeights(model.saved_linear(name).unwrap_or_else(|| model.linear(name))?))
}

/// Opens an expert block, as `lowbit_moe_weights_load` does. It stays usable after the checkpoint is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_moe(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            LowbitMoeWeights::open(&borrow("checkpoint", checkpoint)?.model, text("name", name)?, None)
        })
    }
}

/// Finds any tensor, such as a norm's weight, by its full name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_tensor(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    out: *mut LowbitStoredTensor,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let tensor = borrow("checkpoint", checkpoint)?.model.tensor(text("name", name)?)?;
            let dtype = match tensor.dtype() {
                Dtype::F16 => LOWBIT_DTYPE_F16,
                Dtype::BF16 => LOWBIT_DTYPE_BF16,
                Dtype::F32 => LOWBIT_DTYPE_F32,
                Dtype::F8_E4M3 => LOWBIT_DTYPE_E4M3,
                Dtype::I8 => LOWBIT_DTYPE_I8,
                Dtype::I32 => LOWBIT_DTYPE_I32,
                Dtype::U32 => LOWBIT_DTYPE_U32,
                Dtype::I64 => LOWBIT_DTYPE_I64,
                _ => 0,
            };
            let (bytes, shape) = (tensor.bytes(), tensor.shape());
            Ok(LowbitStoredTensor {
                size,
                data: bytes.as_ptr().cast(),
                bytes: bytes.len(),
                shape: shape.as_ptr(),
                rank: shape.len(),
                dtype,
            })
        })
    }
}

/// Frees the checkpoint. Weights that were read from it stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_free(checkpoint: *mut LowbitCheckpoint) {
    // SAFETY: the crate's rule.
    unsafe { destroy(checkpoint) }
}
