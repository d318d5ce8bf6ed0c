//! The MXFP4, NVFP4 and W8A8 quantisers.

use lowbit_formats::PlainWeights;
use lowbit_formats::quantize::{Scheme, quantize, relative_error};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::model::{assert_error, rows};
use crate::random::{self, Kind};

#[test]
fn errors_are_what_each_format_allows_at_any_size() {
    let rng = &mut StdRng::seed_from_u64(1);
    let bell = Vec::from_iter((0..60 * 300).map(|_| (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0));
    for deviation in [1e-30, 0.02, 1e30] {
        let values = Vec::from_iter(bell.iter().map(|value| value * deviation));
        let plain = PlainWeights::new([60, 300], values).unwrap().with_bias(vec![1.5; 60]).unwrap();
        for (scheme, limit) in [(Scheme::Mxfp4, 0.115), (Scheme::Nvfp4, 0.092), (Scheme::W8a8, 0.009)] {
            let weights = quantize(&plain, scheme, None).unwrap();
            assert_eq!((weights.format_name(), weights.bias()), (scheme.name(), plain.bias()));
            let error = relative_error(&plain, &weights);
            assert!(error <= limit, "{scheme} at {deviation}: {error}");
        }
    }
}

#[test]
fn weights_that_mxfp4_holds_come_back_exactly() {
    let original = random::weights(Kind::Mxfp4, [20, 100], 3, &mut StdRng::seed_from_u64(2));
    let values = Vec::from_iter(rows(&original).concat().into_iter().map(|value| value as f32));
    let again = quantize(&PlainWeights::new([20, 100], values).unwrap(), Scheme::Mxfp4, None).unwrap();
    assert_eq!(rows(&again), rows(&original));
}

#[test]
fn zeros_and_the_ends_of_f32_stay_finite() {
    for scheme in [Scheme::Mxfp4, Scheme::Nvfp4] {
        for (value, limit) in [(0.0, 0.0), (f32::from_bits(1), 1.0), (f32::MAX, 0.26), (f32::MIN, 0.26)] {
            let plain = PlainWeights::new([1, 2], vec![value, 0.0]).unwrap();
            let error = relative_error(&plain, &quantize(&plain, scheme, None).unwrap());
            assert!(error <= limit, "{scheme} of {value:e}: {error}");
        }
    }
}

#[test]
fn a_gpu_runs_every_scheme() {
    let plain = PlainWeights::new([4, 32], vec![1f32; 4 * 32]).unwrap();
    for scheme in Scheme::ALL.iter().copied() {
        assert_eq!(scheme.name().parse::<Scheme>().unwrap(), scheme);
        assert!(quantize(&plain, scheme, None).unwrap().has_gpu_kernel(), "{scheme}");
    }
}

#[test]
fn other_group_sizes_are_refused() {
    let plain = PlainWeights::new([1, 1], vec![1f32]).unwrap();
    assert_error(quantize(&plain, Scheme::Mxfp4, Some(16)), &["mxfp4", "16"]);
    assert_error(quantize(&plain, Scheme::Nvfp4, Some(32)), &["nvfp4", "32"]);
    assert_error(quantize(&plain, Scheme::W8a8, Some(32)), &["w8a8 has no groups"]);
}
