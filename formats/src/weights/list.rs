//! The list of formats, and the only code outside the references that tells them apart.

use crate::Result;
use crate::error::finite_vector;
use crate::format::{Decode, Joining, Reshape, WeightFormat, Window};

/// Each type implements [`WeightFormat`], and has a `shape` method and a `bias` field.
macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident($type:ty),)*) => {
        /// The `[N, K]` weights of a linear layer, with its scales and optional bias.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum Weights {
            $($(#[$doc])* $variant($type),)*
        }

        impl Weights {
            /// `[N, K]`.
            pub fn shape(&self) -> [usize; 2] {
                match self { $(Self::$variant(weights) => weights.shape(),)* }
            }

            /// The bias, `[N]`.
            pub fn bias(&self) -> Option<&[f32]> {
                match self { $(Self::$variant(weights) => weights.bias(),)* }
            }

            /// Sets the bias, `[N]`.
            pub fn with_bias(self, bias: Vec<f32>) -> Result<Self> {
                match self { $(Self::$variant(weights) => weights.with_bias(bias).map(Self::$variant),)* }
            }

            #[inline]
            pub(crate) fn inner(&self) -> &dyn WeightFormat {
                match self { $(Self::$variant(weights) => weights,)* }
            }

            pub(crate) fn inner_mut(&mut self) -> &mut dyn WeightFormat {
                match self { $(Self::$variant(weights) => weights,)* }
            }

            /// [`Decode::decode_row`], inlined, which a call through `inner` would not be.
            #[inline(always)]
            pub(crate) fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
                match self { $(Self::$variant(weights) => weights.decode_row(row, scratch, out),)* }
            }

            /// [`Reshape::slice`].
            pub(crate) fn slice_inner(&self, window: &Window) -> Result<Self> {
                match self { $(Self::$variant(weights) => weights.slice(window).map(Self::$variant),)* }
            }

            /// [`Reshape::difference`], for weights whose names are the same.
            pub(crate) fn inner_difference(&self, other: &Self, joining: Joining) -> Option<String> {
                match self { $(Self::$variant(weights) => weights.difference(<$type>::within(other), joining),)* }
            }

            /// [`Reshape::fuse`], for at least one part, all of one name.
            pub(crate) fn fuse_inner(shape: [usize; 2], parts: &[Self]) -> Result<Self> {
                match parts[0] {
                    $(Self::$variant(_) => {
                        let parts: Vec<&$type> = parts.iter().map(<$type>::within).collect();
                        <$type>::fuse(shape, &parts).map(Self::$variant)
                    })*
                }
            }
        }

        $(
            impl From<$type> for Weights {
                fn from(weights: $type) -> Self {
                    Self::$variant(weights)
                }
            }

            impl $type {
                /// The bias, `[N]`.
                pub fn bias(&self) -> Option<&[f32]> {
                    self.bias.as_deref()
                }

                /// Sets the bias, `[N]`. It is added after every scale.
                pub fn with_bias(mut self, bias: Vec<f32>) -> Result<Self> {
                    self.bias = Some(finite_vector("the bias", bias, self.shape()[0])?);
                    Ok(self)
                }

                fn within(weights: &Weights) -> &Self {
                    let Weights::$variant(inner) = weights else { unreachable!("two formats share a name") };
                    inner
                }
            }
        )*
    };
}

formats! {
    /// Not quantised.
    Plain(crate::plain::PlainWeights),
    /// Weight-only int4 or int8.
    Int(crate::int::IntWeights),
    /// BitNet b1.58.
    Ternary(crate::ternary::TernaryWeights),
    /// e4m3.
    Fp8(crate::fp8::Fp8Weights),
    /// e4m3 with 2:4 sparsity.
    Sparse(crate::sparse::SparseWeights),
    /// MXFP4 or NVFP4, with 16-bit x.
    Fp4(crate::fp4::Fp4Weights),
    /// W8A8 or W4A8: integers with 8-bit x.
    A8(crate::a8::A8Weights),
    /// e4m3 with 16-bit x.
    Fp8A16(crate::fp8_a16::Fp8A16Weights),
    /// GGUF's Q4_K, Q5_K or Q6_K, with 16-bit x.
    KQuant(crate::k_quant::KQuantWeights),
}
