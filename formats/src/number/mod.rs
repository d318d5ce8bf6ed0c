//! The element types of tensors.

mod e2m1;
mod e4m3;
mod rounding;

use std::fmt;

pub(crate) use e2m1::{E2M1, E2M1_MAX, e2m1_to_f32, e8m0_to_f32, nearest_e2m1};
pub use e4m3::E4m3;
use half::{bf16, f16};
pub(crate) use rounding::{absmax, nearest, storable_scale};

/// An element type, as a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// [`E4m3`].
    E4m3,
    /// Quantised activations of a ternary layer.
    I8,
    /// Raw bytes.
    U8,
    /// Token counts and ids of experts.
    I32,
    /// Ids of experts.
    U32,
    /// Ids of experts.
    I64,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::E4m3 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }

    /// The nearest value of this type, ties to even. Integers and e4m3 saturate.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F32 => value,
            Self::E4m3 => E4m3::from_f32(value).to_f32(),
            Self::I8 => f32::from(value.round_ties_even() as i8),
            Self::U8 => f32::from(value.round_ties_even() as u8),
            Self::I32 => value.round_ties_even() as i32 as f32,
            Self::U32 => value.round_ties_even() as u32 as f32,
            Self::I64 => value.round_ties_even() as i64 as f32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::E4m3 => "e4m3",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that a tensor can hold. Sealed.
pub trait Element: sealed::Sealed + bytemuck::Pod + Default + PartialEq + fmt::Debug + Send + Sync {
    /// This type, as a value.
    const DTYPE: DType;
}

/// A floating-point element: `f16`, `bf16`, `f32` or [`E4m3`].
pub trait Float: Element {
    /// Rounds to nearest, ties to even.
    fn from_f32(value: f32) -> Self;
    /// Exact.
    fn to_f32(self) -> f32;
}

/// A 16-bit floating-point element: `f16` or `bf16`.
pub trait Half: Float {}

/// The type of an expert's id: `i32`, `u32` or `i64`.
pub trait ExpertId: Element {}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => Bf16, f32 => F32, E4m3 => E4m3, i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64);

macro_rules! narrow_floats {
    ($($type:ty),*) => {$(
        impl Float for $type {
            #[inline]
            fn from_f32(value: f32) -> Self {
                <$type>::from_f32(value)
            }
            #[inline]
            fn to_f32(self) -> f32 {
                <$type>::to_f32(self)
            }
        }
    )*};
}
narrow_floats!(f16, bf16, E4m3);

impl Float for f32 {
    #[inline]
    fn from_f32(value: f32) -> Self {
        value
    }
    #[inline]
    fn to_f32(self) -> f32 {
        self
    }
}

impl Half for f16 {}
impl Half for bf16 {}

impl ExpertId for i32 {}
impl ExpertId for u32 {}
impl ExpertId for i64 {}
