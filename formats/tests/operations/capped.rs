//! A cap on each token's scale.

use lowbit_formats::op::{Matrix, MatrixMut, Operation};
use lowbit_formats::quantize::{self, Granularity, activations};
use lowbit_formats::{ActivationScaling, DType, PlainWeights, Weights, bf16, cpu};

use crate::assert_refused;

#[test]
fn a_cap_saturates_outliers_and_leaves_other_tokens_alone() {
    let x = [4096.0, 3.5, -7.0, 0.875].map(bf16::from_f32);
    let ones =
        quantize::fp8(&PlainWeights::new([1, 2], vec![448.0; 2]).unwrap(), Granularity::Tensor).unwrap();
    let capped = |cap| ones.clone().with_activations(ActivationScaling::CappedToken(cap)).map(Weights::from);
    let weights = capped(14.0).unwrap();
    let (operation, mut y) = (Operation::new(&weights, Matrix::new(&x, [2, 2]).unwrap()), [0f32; 2]);
    cpu::run(&operation, MatrixMut::new(&mut y, [2, 1]).unwrap()).unwrap();
    assert_eq!(y, [448.0 * (14.0 + 3.5), 448.0 * (0.875 - 7.0)]);
    lowbit_formats::reference::run(&operation, DType::F32).unwrap().check(&y).unwrap();
    assert_refused(Weights::fuse(&[weights, capped(7.0).unwrap()]), "scale x in different ways");
    assert_refused(capped(0.0), "the cap on x is 0");
}

#[test]
fn the_quantiser_by_itself_applies_the_cap() {
    let x = [4096.0, 3.5, -7.0, 0.875].map(bf16::from_f32);
    let x = Matrix::new(&x, [2, 2]).unwrap();
    let (values, scales) = activations::to_fp8(x, ActivationScaling::CappedToken(14.0)).unwrap();
    assert_eq!(scales, [14.0 / 448.0, 7.0 / 448.0]);
    assert_eq!(Vec::from_iter(values.iter().map(|value| value.to_f32())), [448.0, 112.0, -448.0, 56.0]);
}
