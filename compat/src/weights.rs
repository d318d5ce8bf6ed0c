//! Numbers, weights, quantisers and limits.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::str::FromStr;

use lowbit::formats::op::Matrix;
use lowbit::formats::quantize::{self, Granularity, Scheme, activations};
use lowbit::formats::{
    ActivationScaling, Codes, DType, E4m3, Element, Error, Experts, FP8_BLOCK, Float, Fp8Scales, Fp8Weights,
    Groups, Half, IntWeights, PlainValues, PlainWeights, Result, SparseWeights, TernaryWeights, Weights,
    bf16, f16, limits,
};

fn functions<V: Into<PlainValues>, F: Float>() {
    let _: fn(u32, [usize; 2], Vec<u8>) -> Result<Codes> = Codes::from_bytes;
    let _: fn(u32, [usize; 2], &[u8]) -> Result<Codes> = Codes::from_unsigned;
    let _: fn(u32, [usize; 2], &[i8]) -> Result<Codes> = Codes::from_signed;
    let _: fn(&Codes) -> u32 = Codes::bits;
    let _: fn(&Codes) -> [usize; 2] = Codes::shape;
    let _: fn(&Codes) -> &[u8] = Codes::as_bytes;
    let _: fn(&Codes, usize) -> &[u8] = Codes::row;
    let _: fn(&Codes, usize, usize) -> u8 = Codes::get;
    let _: fn(&Codes, usize, &mut [u8]) = Codes::unpack_row;

    let _: fn(Vec<Weights>) -> Result<Experts> = Experts::new;
    let _: fn(&Experts) -> &[Weights] = Experts::as_slice;
    let _: fn(&Experts) -> [usize; 3] = Experts::shape;
    let _: fn(Vec<Weights>) -> Result<Experts> = Experts::stack;
    let _: fn(&Experts, Range<usize>) -> Result<Experts> = Experts::slice_n;
    let _: fn(&Experts, Range<usize>) -> Result<Experts> = Experts::slice_k;

    let _: fn(&Weights) -> Option<ActivationScaling> = Weights::activations;
    let _: fn(&Weights, &Weights) -> Result<()> = Weights::check_gate;
    let _: fn(&Weights) -> [usize; 2] = Weights::shape;
    let _: fn(&Weights) -> usize = Weights::n;
    let _: fn(&Weights) -> usize = Weights::k;
    let _: fn(&Weights) -> Option<&[f32]> = Weights::bias;
    let _: fn(Weights, Vec<f32>) -> Result<Weights> = Weights::with_bias;
    let _: fn(&Weights) -> &'static str = Weights::format_name;
    let _: fn(&Weights, usize) -> Vec<f64> = Weights::dequantize_row;
    let _: fn(&Weights) -> Option<&[f32]> = Weights::bias;
    let _: fn(&[Weights]) -> Result<Weights> = Weights::fuse;
    let _: fn(&Weights, Range<usize>) -> Result<Weights> = Weights::slice_n;
    let _: fn(&Weights, Range<usize>) -> Result<Weights> = Weights::slice_k;

    let _: fn([usize; 2], [usize; 2], &[f32]) -> Result<Fp8Scales> = Fp8Scales::from_blocks;

    let _: fn([usize; 2], Vec<E4m3>, Fp8Scales) -> Result<Fp8Weights> = Fp8Weights::new;
    let _: fn(Fp8Weights, ActivationScaling) -> Result<Fp8Weights> = Fp8Weights::with_activations;
    let _: fn(&Fp8Weights) -> [usize; 2] = Fp8Weights::shape;
    let _: fn(&Fp8Weights) -> &[E4m3] = Fp8Weights::values;
    let _: fn(&Fp8Weights) -> &Fp8Scales = Fp8Weights::scales;
    let _: fn(&Fp8Weights) -> ActivationScaling = Fp8Weights::activations;

    let _: fn(&Groups, usize) -> usize = Groups::count;

    let _: fn(Codes, Groups, Vec<f32>) -> Result<IntWeights> = IntWeights::new;
    let _: fn(IntWeights, Vec<u8>) -> Result<IntWeights> = IntWeights::with_zero_points;
    let _: fn(IntWeights, Vec<f32>) -> Result<IntWeights> = IntWeights::with_zeros;
    let _: fn(IntWeights, Vec<f32>) -> Result<IntWeights> = IntWeights::with_act_scale;
    let _: fn(&IntWeights) -> [usize; 2] = IntWeights::shape;
    let _: fn(&IntWeights) -> u32 = IntWeights::bits;
    let _: fn(&IntWeights) -> &Codes = IntWeights::codes;
    let _: fn(&IntWeights) -> &Groups = IntWeights::groups;
    let _: fn(&IntWeights) -> usize = IntWeights::group_count;
    let _: fn(&IntWeights) -> &[f32] = IntWeights::scales;
    let _: fn(&IntWeights) -> Option<&[u8]> = IntWeights::zero_points;
    let _: fn(&IntWeights) -> Option<&[f32]> = IntWeights::zeros;
    let _: fn(&IntWeights) -> Option<&[f32]> = IntWeights::act_scale;

    let _: fn(&PlainValues) -> DType = PlainValues::dtype;
    let _: fn(&PlainValues) -> &[u8] = PlainValues::as_bytes;

    let _: fn([usize; 2], V) -> Result<PlainWeights> = PlainWeights::new;
    let _: fn(&PlainWeights) -> [usize; 2] = PlainWeights::shape;
    let _: fn(&PlainWeights) -> &PlainValues = PlainWeights::values;
    let _: fn(&PlainWeights, usize, &mut [f32]) = PlainWeights::read_row;

    let _: fn(&Fp8Weights) -> Result<SparseWeights> = SparseWeights::from_dense;
    let _: fn([usize; 2], &[E4m3], &[u8], Fp8Scales) -> Result<SparseWeights> = SparseWeights::from_bitmask;
    let _: fn(SparseWeights, ActivationScaling) -> Result<SparseWeights> = SparseWeights::with_activations;
    let _: fn(&SparseWeights) -> Fp8Weights = SparseWeights::to_dense;
    let _: fn(&SparseWeights) -> [usize; 2] = SparseWeights::shape;
    let _: fn(&SparseWeights) -> &[f32] = SparseWeights::scales;
    let _: fn(&SparseWeights) -> ActivationScaling = SparseWeights::activations;

    let _: fn(Codes, f32) -> Result<TernaryWeights> = TernaryWeights::per_tensor;
    let _: fn(Codes, Vec<f32>) -> Result<TernaryWeights> = TernaryWeights::per_channel;
    let _: fn(Codes, &[(usize, f32)]) -> Result<TernaryWeights> = TernaryWeights::per_part;
    let _: fn(&TernaryWeights) -> [usize; 2] = TernaryWeights::shape;
    let _: fn(&TernaryWeights) -> &Codes = TernaryWeights::codes;
    let _: fn(&TernaryWeights) -> &[f32] = TernaryWeights::scales;

    let _: fn(u8) -> E4m3 = E4m3::from_bits;
    let _: fn(E4m3) -> u8 = E4m3::to_bits;
    let _: fn(E4m3) -> bool = E4m3::is_nan;
    let _: fn(E4m3) -> bool = E4m3::is_zero;
    let _: fn(f32) -> E4m3 = E4m3::from_f32;
    let _: fn(E4m3) -> f32 = E4m3::to_f32;

    let _: fn(DType) -> usize = DType::size;
    let _: fn(DType, f32) -> f32 = DType::round;

    let _: fn(Matrix) -> (Vec<i8>, Vec<f32>) = activations::to_int8;
    let _: fn(Matrix, ActivationScaling) -> Result<(Vec<E4m3>, Vec<f32>)> = activations::to_fp8;

    let _: fn(&PlainWeights, Granularity) -> Result<Fp8Weights> = quantize::fp8;
    let _: fn(&PlainWeights) -> Result<SparseWeights> = quantize::sparse_fp8;
    let _: fn(&PlainWeights, Groups) -> Result<IntWeights> = quantize::int4;
    let _: fn(&PlainWeights, Groups) -> Result<IntWeights> = quantize::int8;
    let _: fn(&PlainWeights) -> Result<TernaryWeights> = quantize::ternary;
    let _: fn(&PlainWeights, Scheme, Option<usize>) -> Result<Weights> = quantize::quantize;
    let _: fn(&PlainWeights, &Weights) -> f64 = quantize::relative_error;

    let _: fn(Scheme) -> &'static str = Scheme::name;

    let _: fn(usize, usize) -> Result<()> = limits::check_shape;
    let _: fn(usize) -> Result<()> = limits::check_tokens;

    let _: fn(f32) -> F = F::from_f32;
    let _: fn(F) -> f32 = F::to_f32;
}

macro_rules! formats {
    ($($variant:ident($type:ty)),*) => {$(
        const _: fn($type) -> Weights = Weights::$variant;
        const _: fn($type) -> Weights = Weights::from;
        const _: fn(&$type) -> Option<&[f32]> = <$type>::bias;
        const _: fn($type, Vec<f32>) -> Result<$type> = <$type>::with_bias;
        implement!([$type]: Debug + Clone + PartialEq);
    )*};
}
formats!(
    Plain(PlainWeights),
    Int(IntWeights),
    Ternary(TernaryWeights),
    Fp8(Fp8Weights),
    Sparse(SparseWeights)
);

const _: (usize, &str, &[Scheme], DType) = (DType::F16.size(), Scheme::Int4.name(), Scheme::ALL, f16::DTYPE);
const _: (f32, u8) = (E4m3::from_f32(1.0).to_f32(), E4m3::from_bits(0).to_bits());
const _: () = assert!(E4m3::ZERO.is_zero() && E4m3::NAN.is_nan() && E4m3::MAX.to_f32() == 448.0);
const _: () = assert!(FP8_BLOCK == 128);
const _: () = assert!(limits::MAX_M >= 1usize << 24 && limits::MAX_N >= 1usize << 24);
const _: () = assert!(limits::MAX_K >= 1usize << 19 && limits::MAX_WEIGHTS >= 1u64 << 36);
const _: () = assert!(limits::MAX_EXPERTS >= 1024usize);

fn variants(what: &'static str, size: usize, floats: fn() -> Vec<f32>) {
    let _ = [DType::F16, DType::Bf16, DType::F32, DType::E4m3, DType::I8, DType::U8, DType::I32];
    let _ = [Scheme::Int4, Scheme::Int8, Scheme::Ternary, Scheme::Fp8, Scheme::SparseFp8];
    let _ = [Granularity::Tensor, Granularity::Channel, Granularity::Block];
    let _ = [
        ActivationScaling::Tensor,
        ActivationScaling::Token,
        ActivationScaling::Block,
        ActivationScaling::Static(1f32),
    ];
    let _ = [Fp8Scales::Tensor(1f32), Fp8Scales::Channel(floats()), Fp8Scales::Block(floats())];
    let _ = [Groups::PerChannel, Groups::Size(size), Groups::Indexed { count: size, index: vec![0u32] }];
    let _ =
        [PlainValues::F16(vec![f16::ONE]), PlainValues::Bf16(vec![bf16::ONE]), PlainValues::F32(floats())];
    let _ = [
        Error::Length { what, expected: size, actual: size },
        Error::Limit { what, actual: 0u64, min: 0u64, max: 0u64 },
        Error::NotFinite { what, index: size, value: 0f32 },
        Error::OutOfRange { what, row: size, column: size, value: 0i64, min: 0i64, max: 0i64 },
        Error::NotSparse { row: size, column: size, kept: size },
        Error::Invalid(String::new()),
    ];
}

implement!([Weights, Experts, Codes, Groups, Fp8Scales, PlainValues, Error]: Debug + Clone + PartialEq);
implement!([Codes, Groups]: Eq);
implement!([DType, Scheme, Granularity]: Debug + Copy + Eq + Hash);
implement!([ActivationScaling, E4m3]: Debug + Copy + PartialEq);
implement!([DType, Scheme, E4m3]: Display);
implement!([Scheme]: FromStr<Err = Error>);
implement!([Error]: std::error::Error);
implement!([PlainValues]: From<Vec<f16>> + From<Vec<bf16>> + From<Vec<f32>>);
implement!([i8, u8, i32]: Element);
implement!([f32, E4m3]: Float + Into<f32>);
implement!([f16, bf16]: Half);

fn supertraits<T: Half>() {
    fn element<T: bytemuck::Pod + Default + PartialEq + Debug + Send + Sync>() {}
    element::<T>();
}
