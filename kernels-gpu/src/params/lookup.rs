//! The parameters of the kernel that writes rows of a layer's weights as real numbers.

use super::{Packed, Reals};
use crate::catalog::formats;
use crate::layout::Format;

/// The threads of a block, each of which takes one packed column.
pub const LOOKUP_THREADS: u32 = 256;

macro_rules! stored {
    ($($variant:ident = $format:ident),*) => {
        /// A format, as a parameter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Stored {
            $(#[doc = stringify!($format)] $variant,)*
        }

        impl Stored {
            /// `None` for a format that no kernel takes.
            pub fn of(format: Format) -> Option<Self> {
                [$(Stored::$variant),*].into_iter().find(|stored| stored.format() == format)
            }

            /// Its description.
            #[inline(always)]
            pub const fn format(self) -> Format {
                match self {
                    $(Stored::$variant => formats::$format,)*
                }
            }

            /// Compiles `work` for each format, and calls it with this one.
            #[inline(always)]
            pub fn specialized<R>(self, work: impl Fn(Stored) -> R) -> R {
                match self {
                    $(Stored::$variant => work(Stored::$variant),)*
                }
            }
        }
    };
}

stored!(
    Int4 = INT4,
    Int8 = INT8,
    Mxfp4 = MXFP4,
    Nvfp4 = NVFP4,
    Q4K = Q4_K,
    Q5K = Q5_K,
    Q6K = Q6_K,
    Ternary = TERNARY,
    Fp8 = FP8,
    SparseFp8 = SPARSE_FP8,
    Fp8A16 = FP8_A16,
    W8A8 = W8A8,
    W4A8 = W4A8,
    F16 = PLAIN_F16,
    Bf16 = PLAIN_BF16
);

/// `y[m] = W[ids[m]]`, or NaN where that is no row. A row is cut into stretches, whose blocks take the tokens in turn.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LookupParams {
    /// One matrix, with no gate.
    pub packed: Packed,
    /// The result.
    pub y: Reals,
    /// The `[M]` ids, or 0 for the rows in order.
    pub ids: u64,
    /// The u32 column of y for each packed column, or 0 for the same column.
    pub columns: u64,
    /// The base-2 logarithm of an id's bytes: 2 or 3.
    pub id_shift: u32,
    /// The tokens. Every block has one.
    pub m: u32,
    /// The rows of the weights.
    pub n: u32,
    /// Their packed columns.
    pub packed_columns: u32,
    /// The stretches of a row.
    pub stretches: u32,
    /// Their format.
    pub stored: Stored,
}
