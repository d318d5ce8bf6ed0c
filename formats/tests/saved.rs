//! Weights come back from their bytes as they were, and damaged bytes are an error.

use std::collections::BTreeSet;
use std::path::Path;

use lowbit_formats::Weights;
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::checkpoint::Checkpoint;
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::quantize::{Scheme, quantize};

fn checkpoints(kinds: &[&str]) -> Vec<Checkpoint> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata");
    let folders = kinds.iter().flat_map(|kind| root.join(kind).read_dir().unwrap());
    folders.map(|folder| Checkpoint::open(folder.unwrap().path()).unwrap().with_16_bit_x()).collect()
}

fn assert_same(a: &MoeWeights, b: &MoeWeights) {
    assert_eq!(format!("{a:?}"), format!("{b:?}"));
    assert_eq!((a.router(), a.shared_expert()), (b.router(), b.shared_expert()));
    a.held_experts().for_each(|id| assert_eq!(a.expert(id), b.expert(id)));
}

#[test]
fn every_stored_layer_comes_back_equal() {
    let mut formats = BTreeSet::new();
    for model in checkpoints(&["checkpoints", "awkward", "low-precision", "moe"]) {
        for weights in model.layer_names().into_iter().filter_map(|name| model.linear(name).ok()) {
            assert_eq!(Weights::from_bytes(&weights.to_bytes().unwrap()).unwrap(), weights);
            formats.insert(weights.format_name());
        }
    }
    let expected = "fp8 fp8-a16 int4 int8 mxfp4 nvfp4 plain sparse-fp8 ternary w4a8 w8a8";
    assert!(formats.is_superset(&expected.split(' ').collect()), "{formats:?}");
}

#[test]
fn every_operations_weights_come_back_equal() {
    for (&op, seed) in Op::ALL.iter().flat_map(|op| (0..4).map(move |seed| (op, seed))) {
        let weights = &Case::generate(&Spec::varied(op, [1, 5, 150], Data::Real, seed)).unwrap().weights[0];
        assert_eq!(&Weights::from_bytes(&weights.to_bytes().unwrap()).unwrap(), weights);
    }
}

#[test]
fn every_stored_block_and_its_parts_come_back_equal() {
    for model in checkpoints(&["moe"]) {
        let whole = model.moe(model.moe_names()[0]).unwrap();
        for block in [whole.slice_experts(1..3).unwrap(), whole] {
            assert_same(&MoeWeights::from_bytes(&block.to_bytes().unwrap()).unwrap(), &block);
        }
    }
}

#[test]
fn damaged_bytes_never_panic_and_truncated_ones_are_refused() {
    let values = Vec::from_iter((0..64).map(|at| (at as f32).sin()));
    let plain = lowbit_formats::PlainWeights::new([2, 32], values).unwrap();
    let layer = |scheme| quantize(&plain, scheme, None).unwrap();
    let down = lowbit_formats::PlainWeights::new([32, 2], vec![0.5; 64]).unwrap();
    let expert = lowbit_formats::moe::Expert::new(layer(Scheme::Int4), layer(Scheme::Fp8), down.into());
    let block = MoeWeights::new(vec![expert.unwrap()]).unwrap().to_bytes().unwrap();
    let reads = |bytes: &[u8]| Weights::from_bytes(bytes).is_ok() || MoeWeights::from_bytes(bytes).is_ok();
    for bytes in Scheme::ALL.iter().map(|&scheme| layer(scheme).to_bytes().unwrap()).chain([block]) {
        assert!(reads(&bytes) && !reads(&[&bytes[..], &[0]].concat()));
        for at in 0..bytes.len() {
            assert!(!reads(&bytes[..at]));
            for byte in [0, b'0', b'9', 0xff] {
                reads(&[&bytes[..at], &[byte], &bytes[at + 1..]].concat());
            }
        }
    }
}
