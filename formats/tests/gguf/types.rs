//! Every type loads with exactly its weights.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, TensorFile};
use lowbit_formats::op::{Matrix, MatrixMut, Operation};
use lowbit_formats::{DType, Weights, cpu, pack, reference};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::definition::{TYPES, Type};
use crate::file::File;
use crate::model::{assert_error, check_slices, rows};
use crate::testdata;

/// Any bytes, but for finite scales. Many of those are zero, subnormal, the greatest or negative.
pub fn random_blocks(kind: Type, count: usize, rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..count * kind.bytes).map(|_| rng.random::<u8>()));
    for block in bytes.chunks_mut(kind.bytes) {
        for &at in kind.halves {
            let size = *[0, 1, 0x03ff, 0x7bff, rng.random_range(0..0x7c00)].choose(rng).unwrap();
            block[at..at + 2].copy_from_slice(&(size | rng.random::<u16>() & 0x8000).to_le_bytes());
        }
        if kind.halves.is_empty() {
            block[0] = *[0, 1, 252, rng.random_range(0..253)].choose(rng).unwrap();
        }
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(400) })]

    #[test]
    fn no_weight_changes(kind in prop::sample::select(TYPES), n in 1..8usize, blocks in 1..6usize, seed: u64) {
        let (bytes, k) = (random_blocks(kind, n * blocks, &mut StdRng::seed_from_u64(seed)), blocks * kind.weights);
        let expected = bytes.chunks(kind.bytes).flat_map(|block| (0..kind.weights).map(move |i| kind.weight(block, i)));
        let model = File::default().tensor("a.weight", &[n as u64, k as u64], kind.id, bytes.clone()).open().unwrap();
        let weights = model.linear("a").unwrap();
        prop_assert_eq!(weights.shape(), [n, k]);
        prop_assert_eq!(rows(&weights).concat(), Vec::from_iter(expected));
        prop_assert!(weights.has_gpu_kernel());
        prop_assert_eq!(&Weights::from_gguf_blocks(kind.name, [n, k], &bytes).unwrap(), &weights);
        prop_assert_eq!((model.gguf_type("a"), model.stored_bytes("a").unwrap()), (Some(kind.name), bytes.len()));
        let stored = model.tensor("a.weight").unwrap();
        prop_assert_eq!((stored.shape(), stored.bytes()), (&[n, blocks * kind.bytes][..], &bytes[..]));
    }
}

#[test]
fn every_type_gives_the_wholes_slices() {
    for kind in TYPES {
        let bytes = random_blocks(*kind, 9 * 512 / kind.weights, &mut StdRng::seed_from_u64(1));
        let file =
            File::default().tensor("a.weight", &[9, 512], kind.id, bytes).counting("a.bias", &[9], 1.0);
        check_slices(&file.open().unwrap(), "a", kind.name);
    }
}

#[test]
fn blocks_in_memory_are_checked() {
    let refusal =
        |name, shape, bytes: &[u8]| Weights::from_gguf_blocks(name, shape, bytes).unwrap_err().to_string();
    assert!(refusal("Q8_K", [1, 256], &[0; 292]).contains("Q8_K is unsupported"));
    assert!(refusal("Q8_0", [0, 32], &[]).contains("N (output channels) is 0"));
    assert!(refusal("Q8_0", [1, 48], &[0; 51]).contains("whole blocks of 32"));
    assert!(refusal("Q8_0", [2, 32], &[0; 34]).contains("has 34 elements, but this shape needs 68"));
    assert!(refusal("Q8_0", [1, 32], &[0xff; 34]).contains("block 0 of row 0 has a scale that is NaN"));
}

#[test]
fn the_manual_gives_each_types_size_on_a_card() {
    const SHAPE: [usize; 2] = [128, 1024];
    let manual = fs::read_to_string(testdata("../../docs/gguf.md")).unwrap();
    for &kind in TYPES {
        let weights = SHAPE[0] * SHAPE[1];
        let bytes = random_blocks(kind, weights / kind.weights, &mut StdRng::seed_from_u64(1));
        let model = File::default()
            .tensor("a.weight", &SHAPE.map(|size| size as u64), kind.id, bytes)
            .open()
            .unwrap();
        let layer = model.linear("a").unwrap();
        let packed = pack::pack(std::slice::from_ref(&layer), None).unwrap();
        let bits = (8 * (packed.codes.len() + packed.records.len())) as f64 / weights as f64;
        let (start, end) = (format!("| {} | {} |", kind.name, layer.format_name()), format!("| {bits} |"));
        assert!(
            manual.lines().any(|line| line.starts_with(&start) && line.ends_with(&end)),
            "{start} ... {end}"
        );
    }
}

#[test]
fn the_commonest_types_take_at_most_a_tenth_more_on_a_card() {
    let names = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"];
    let kinds = names.map(|name| *TYPES.iter().find(|kind| kind.name == name).unwrap());
    // Long row tiles have a gap after them, which is the greatest share of the shortest.
    for (kind, k) in kinds.into_iter().flat_map(|kind| (1..=6).map(move |count| (kind, 1024 * count))) {
        let shape = [128, k];
        let mut bytes =
            random_blocks(kind, shape[0] * shape[1] / kind.weights, &mut StdRng::seed_from_u64(1));
        // Every scale is under 2, as a model's are.
        for block in bytes.chunks_mut(kind.bytes) {
            kind.halves.iter().for_each(|&at| block[at + 1] &= 0xbf);
        }
        let in_file = bytes.len();
        let model = File::default().tensor("a.weight", &shape.map(|size| size as u64), kind.id, bytes).open();
        let packed = pack::pack(&[model.unwrap().linear("a").unwrap()], None).unwrap();
        let on_card = packed.codes.len() + packed.records.len() + packed.channel_bytes().len();
        assert!(
            10 * on_card <= 11 * in_file,
            "{} takes {on_card} bytes for {in_file}, with K = {k}",
            kind.name
        );
    }
}

#[test]
fn k_quants_widen_to_integers_without_loss() {
    for kind in TYPES.iter().filter(|kind| ["Q4_K", "Q5_K", "Q6_K"].contains(&kind.name)) {
        let bytes = random_blocks(*kind, 6, &mut StdRng::seed_from_u64(2));
        let model = File::default().tensor("a.weight", &[3, 512], kind.id, bytes).open().unwrap();
        let weights = model.linear("a").unwrap().with_bias(vec![0.5; 3]).unwrap();
        let lowbit_formats::Weights::KQuant(k_quant) = &weights else { panic!("{weights:?}") };
        let widened = lowbit_formats::Weights::from(k_quant.to_int().unwrap());
        assert_eq!((rows(&widened), widened.bias()), (rows(&weights), weights.bias()));
        let parts = [weights.slice_n(0..1).unwrap(), weights.slice_n(1..3).unwrap()];
        assert_eq!(lowbit_formats::Weights::fuse(&parts).unwrap(), weights);
        assert_eq!(weights.slice_k(64..320).unwrap().dequantize_row(2), weights.dequantize_row(2)[64..320]);
        assert_error(weights.slice_k(32..512), &["multiples of 64"]);
    }
}

#[test]
fn a_scale_that_is_not_finite_is_refused() {
    for &kind in TYPES {
        let damage = kind.halves.iter().flat_map(|&at| [(at + 1, 0x7e), (at + 1, 0xfc)]);
        for (at, byte) in damage.chain(kind.halves.is_empty().then_some((0, 255))) {
            let mut bytes = vec![0; 4 * kind.bytes];
            bytes[3 * kind.bytes + at] = byte;
            let model = File::default()
                .tensor("a.weight", &[2, 2 * kind.weights as u64], kind.id, bytes)
                .open()
                .unwrap();
            assert_error(model.linear("a"), &["a.weight", "block 1 of row 1", "NaN"]);
        }
    }
}

#[test]
fn files_from_llama_cpp_give_its_outputs() {
    for (name, count) in [("gguf/types", 16), ("gguf/llama-split", 8)] {
        let folder = testdata(name);
        let all: Value = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
        let model = Checkpoint::open(folder.join(all["file"].as_str().unwrap())).unwrap();
        let [inputs, outputs] =
            ["x", "y"].map(|file| TensorFile::open(folder.join(format!("{file}.safetensors"))).unwrap());
        assert_eq!(all["cases"].as_array().unwrap().len(), count);
        for case in all["cases"].as_array().unwrap() {
            let text = |key: &str| case[key].as_str();
            let x = inputs.tensor(text("x").unwrap()).unwrap();
            let x = Matrix::from_bytes(DType::Bf16, x.bytes(), [x.shape()[0], x.shape()[1]], x.shape()[1])
                .unwrap();
            for (layer, y) in
                [(text("layer"), text("y")), (text("hf_layer"), text("y_hf_order").or(text("y")))]
            {
                let Some(layer) = layer else { continue };
                let error = error_of(
                    &model.linear(layer).unwrap(),
                    x,
                    &outputs.tensor(y.unwrap()).unwrap().to_f32().unwrap(),
                );
                // Only f32's rounding is left.
                assert!(error < 1e-6, "{layer} is off by {error}");
            }
        }
    }
}

fn error_of(weights: &Weights, x: Matrix, expected: &[f32]) -> f32 {
    let (operation, mut y) = (Operation::new(weights, x), vec![f32::NAN; expected.len()]);
    cpu::run(&operation, MatrixMut::new(&mut y, [x.shape()[0], weights.n()]).unwrap()).unwrap();
    reference::run(&operation, DType::F32).unwrap().check(&y).unwrap();
    let error: f32 = y.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
