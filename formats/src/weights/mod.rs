//! Logical weights: what a layer means, apart from how any file or kernel lays it out.

mod experts;
mod list;

pub use experts::Experts;
pub(crate) use experts::check_layer;
pub use list::Weights;
use lowbit_kernels::layout::Format;

use crate::format::{ActivationScaling, Description};

impl Weights {
    /// Output channels.
    pub fn n(&self) -> usize {
        self.shape()[0]
    }

    /// Input channels.
    pub fn k(&self) -> usize {
        self.shape()[1]
    }

    /// `plain`, `int4`, `int8`, `ternary`, `fp8`, `sparse-fp8`, `mxfp4`, `nvfp4`, `q4_k`, `q5_k`, `q6_k`, `fp8-a16`,
    /// `w8a8` (int8 x) or `w4a8` (e4m3 x). The other pairs of integer weights and 8-bit x are `w8a8-fp8` and `w4a8-int8`.
    pub fn format_name(&self) -> &'static str {
        self.describe().name
    }

    /// The format's entry in the kernels' catalogue.
    #[doc(hidden)]
    pub fn format(&self) -> Format {
        self.describe().format
    }

    /// How 16-bit x is quantised to e4m3; `None` unless these are FP8, sparse or W4A8 weights.
    pub fn activations(&self) -> Option<ActivationScaling> {
        self.describe().activations
    }

    /// Whether any GPU kernel takes these weights. None takes f32, or the rarer forms of W8A8 and W4A8. The CPU runs them all.
    pub fn has_gpu_kernel(&self) -> bool {
        self.inner().packer().is_ok()
    }

    pub(crate) fn describe(&self) -> Description<'_> {
        self.inner().describe()
    }
}
