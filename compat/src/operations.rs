//! `op`, `cpu`, `reference` and `cases`.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::num::Wrapping;
use std::ops::{Add, Mul, Range};
use std::str::FromStr;

use lowbit::formats::cases::{Case, Data, Grouping, Op, Spec, Tensor};
use lowbit::formats::op::{
    Accumulation, Activation, Epilogue, Matrix, MatrixMut, Operation, Routing, XScales,
};
use lowbit::formats::quantize::Granularity;
use lowbit::formats::reference::{self, Accumulator, Comparison, Expected, Gemm, Mismatch, Reference};
use lowbit::formats::{ActivationScaling, DType, Element, Error, Result, Weights, cpu};

fn functions<'a, T: Element, A: Accumulator, B: Accumulator>(_: &'a ()) {
    let _: fn(&'a [T], [usize; 2]) -> Result<Matrix<'a>> = Matrix::new;
    let _: fn(&'a [T], [usize; 2], usize) -> Result<Matrix<'a>> = Matrix::strided;
    let _: fn(DType, &'a [u8], [usize; 2], usize) -> Result<Matrix<'a>> = Matrix::from_bytes;
    let _: fn(&'a Matrix<'a>) -> DType = Matrix::dtype;
    let _: fn(&'a Matrix<'a>) -> [usize; 2] = Matrix::shape;
    let _: fn(&'a Matrix<'a>, usize, &mut [f32]) = Matrix::read_row;

    let _: fn(&'a mut [T], [usize; 2]) -> Result<MatrixMut<'a>> = MatrixMut::new;
    let _: fn(&'a mut [T], [usize; 2], usize) -> Result<MatrixMut<'a>> = MatrixMut::strided;
    let _: fn(DType, &'a mut [u8], [usize; 2], usize) -> Result<MatrixMut<'a>> = MatrixMut::from_bytes;
    let _: fn(&'a MatrixMut<'a>) -> Matrix<'a> = MatrixMut::as_matrix;

    let _: fn(&'a Weights, Matrix<'a>) -> Operation<'a> = Operation::new;

    let _: fn(&'a Routing<'a>, usize, usize) -> Result<Vec<Range<usize>>> = Routing::rows;

    let _: fn(&Operation, MatrixMut) -> Result<()> = cpu::run;

    let _: fn(&Operation, DType) -> Result<Expected> = reference::run;

    let _: fn(&'a Operation<'a>, DType) -> Reference<'a> = Reference::new;
    let _: fn(Reference<'a>, bool) -> Reference<'a> = Reference::exact;
    let _: fn(Reference<'a>, usize, usize) -> Reference<'a> = Reference::sample;
    let _: fn(Reference<'a>) -> Result<Expected> = Reference::run;

    let _: fn(Expected) -> Expected = Expected::allow_all_zero;
    let _: fn(&Expected) -> bool = Expected::is_all_zero;
    let _: fn(&Expected, usize, usize) -> Option<f64> = Expected::value;
    let _: fn(&Expected, &[T]) -> Result<Comparison, Mismatch> = Expected::check;
    let _: fn(&Expected, Matrix) -> Result<Comparison, Mismatch> = Expected::check_matrix;

    let _: fn(Matrix<'a>, Matrix<'a>) -> Gemm<'a> = Gemm::new;

    let _: fn(Gemm<'a, A>) -> Gemm<'a, B> = Gemm::<A>::accumulator;
    let _: fn(Gemm<'a, A>, f64) -> Gemm<'a, A> = Gemm::<A>::alpha;
    let _: fn(Gemm<'a, A>, f64, Matrix<'a>) -> Gemm<'a, A> = Gemm::<A>::plus;
    let _: fn(Gemm<'a, A>, bool) -> Gemm<'a, A> = Gemm::<A>::exact;
    let _: fn(Gemm<'a, A>, DType) -> Result<Expected> = Gemm::<A>::run;

    let _: fn(&Spec) -> Result<Case> = Case::generate;
    let _: fn(&'a Case) -> Operation<'a> = Case::operation;
    let _: fn(&Case) -> [usize; 2] = Case::output_shape;
    let _: fn(&Case) -> Result<Expected> = Case::expected;
    let _: fn(&Case, usize, usize) -> Result<Expected> = Case::expected_sample;

    let _: fn(Op) -> &'static str = Op::name;

    let _: fn(Op, [usize; 3], Data, u64) -> Spec = Spec::new;
    let _: fn(Op, [usize; 3], Data, u64) -> Spec = Spec::varied;

    let _: fn(DType, [usize; 2], &[f32]) -> Result<Tensor> = Tensor::new;
    let _: fn(&Tensor) -> &[u8] = Tensor::as_bytes;
    let _: fn(&'a Tensor) -> Matrix<'a> = Tensor::as_matrix;
}

const _: (&str, &[Op]) = (Op::Int4.name(), Op::ALL);

/// Users may build these structs and match these enums whole, so none may grow.
fn closed_types<'a>(
    weights: &'a [Weights],
    x: Matrix<'a>,
    routing: Routing<'a>,
    x_scales: XScales<'a>,
    data: Data,
    grouping: Grouping,
) {
    let epilogue = Epilogue { alpha: 1f32, beta: 0f32, out_scale: 1f32, activation: Activation::Identity };
    let accumulation = Accumulation::Promoted;
    let _ = Operation {
        weights,
        gate: Some(weights),
        x,
        x_scales,
        routing: Some(routing),
        c: Some(x),
        epilogue,
        accumulation,
    };
    let _: (&[i32], usize) = match routing {
        Routing::PrefixSums(sums) => (sums, 0),
        Routing::Counts { counts, capacity } => (counts, capacity),
    };
    let _: (f32, &[f32]) = match x_scales {
        XScales::None => (1.0, &[]),
        XScales::Tensor(scale) => (scale, &[]),
        XScales::Token(scales) | XScales::Block(scales) => (1.0, scales),
    };
    let (Data::Exact | Data::Real) = data;
    let (Grouping::PrefixSums(experts) | Grouping::Counts(experts)) = grouping;
    let _: usize = experts;
}

fn variants() {
    let _ =
        [Activation::Identity, Activation::Relu, Activation::Gelu, Activation::Silu, Activation::ReluSquared];
    let _ = [Accumulation::Promoted, Accumulation::Fast];
    let _ = [Op::Int4, Op::Int8, Op::Ternary, Op::Fp8, Op::Swiglu, Op::Sparse];
}

fields!(Case {
    spec: Spec, weights: Vec<Weights>, gate: Option<Vec<Weights>>, x: Tensor, x_scales: Vec<f32>, routing: Vec<i32>,
    c: Option<Tensor>, epilogue: Epilogue
});
fields!(Spec {
    op: Op, shape: [usize; 3], data: Data, seed: u64, x: DType, y: DType, bias: bool, alpha: bool, c: bool,
    out_scale: bool, gated: bool, activation: Activation, group_size: Option<usize>, zero_points: bool, zeros: bool,
    act_scale: bool, act_order: bool, scale_type: DType, weight_scales: Granularity, x_scaling: ActivationScaling,
    accumulation: Accumulation, grouping: Option<Grouping>
});
fields!(Comparison {
    elements: usize,
    x_norm: f64,
    weight_norm: f64,
    expected_norm: f64,
    actual_norm: f64,
    difference_norm: f64,
    worst: [usize; 2],
    relative_error: f64,
    relative_limit: f64
});
fields!(Mismatch { reason: String, comparison: Comparison });

implement!([Matrix, Operation, Reference, Gemm]: Debug + Copy);
implement!([MatrixMut]: Debug);
implement!([Expected]: Debug + Clone);
implement!([Case, Tensor, Mismatch]: Debug + Clone + PartialEq);
implement!([Epilogue, XScales, Routing, Spec, Comparison]: Debug + Copy + PartialEq);
implement!([Activation, Accumulation, Op, Data, Grouping]: Debug + Copy + Eq + Hash);
implement!([Routing]: Eq);
implement!([Activation, Accumulation, Epilogue, XScales, Comparison]: Default);
implement!([Op, Spec, Comparison]: Display);
implement!([Op]: FromStr<Err = Error>);
implement!([Mismatch]: std::error::Error);
implement!([f32, f64, Wrapping<i32>]: Accumulator);

/// Users may implement `Accumulator`, so it may ask for nothing more.
#[derive(Clone, Copy, Default)]
struct OwnSum(f64);

impl Add for OwnSum {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Mul for OwnSum {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }
}

impl Accumulator for OwnSum {
    fn from_element(value: f32) -> Self {
        Self(value.into())
    }
    fn to_f64(self) -> f64 {
        self.0
    }
}
