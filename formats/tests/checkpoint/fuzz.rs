//! Mutates sound models. The readers must refuse each one, or return finite weights that can be used.
//!
//! `LOWBIT_FUZZ_CASES` sets the length of the run. Case i always has seed i.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use lowbit_formats::Weights;
use lowbit_formats::checkpoint::Dtype::{BF16, F8_E4M3, F16, F32, I8, I32, I64, U8};
use lowbit_formats::checkpoint::{Checkpoint, Export};
use lowbit_formats::quantize::Scheme;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::model::{LAYER, Model};
use crate::samples::every_variant;

/// Replaces one value somewhere in a document.
fn mutate_json(value: &mut Value, rng: &mut StdRng) {
    let child = match value {
        Value::Object(entries) => entries.values_mut().choose(rng),
        Value::Array(items) => items.iter_mut().choose(rng),
        _ => None,
    };
    match child {
        Some(child) if rng.random_ratio(15, 16) => mutate_json(child, rng),
        _ => {
            let edges = json!([
                null,
                true,
                false,
                0,
                -1,
                1,
                4,
                8,
                127,
                128,
                i32::MAX,
                u64::MAX,
                0.5,
                "",
                "group",
                "block",
                "tensor",
                "channel",
                "int",
                "float",
                "gptq",
                "awq",
                "fp8",
                "bitnet",
                "online",
                "re:(",
                "..",
                "0x0",
                [],
                {},
                [1, u64::MAX],
                [u64::MAX, 128],
                [0, 0]
            ]);
            *value = edges.as_array().unwrap().choose(rng).unwrap().clone();
        }
    }
}

/// Changes a tensor but keeps the file valid, so that the format's own reader sees it.
fn mutate_tensor(model: &mut Model, rng: &mut StdRng) {
    let Some(name) = model.tensors.keys().choose(rng).cloned() else { return };
    let tensor = model.tensors.get_mut(&name).unwrap();
    let sizes = [0, 1, 2, 3, 7, 8, 9, 37, 296];
    match rng.random_range(0..8) {
        0 => tensor.dtype = *[U8, I8, F8_E4M3, F16, BF16, I32, F32, I64].choose(rng).unwrap(),
        1 => tensor.shape.reverse(),
        2 => tensor.shape = (0..rng.random_range(0..3)).map(|_| *sizes.choose(rng).unwrap()).collect(),
        3 => tensor
            .shape
            .iter_mut()
            .choose(rng)
            .into_iter()
            .for_each(|size| *size = *sizes.choose(rng).unwrap()),
        4 => return drop(model.tensors.remove(&name)),
        5 => {
            let parts = [
                "qweight",
                "weight",
                "weight_packed",
                "compressed",
                "weight_zero_point",
                "weight_g_idx",
                "bias",
            ];
            let copy = tensor.clone();
            return drop(model.tensors.insert(format!("{LAYER}.{}", parts.choose(rng).unwrap()), copy));
        }
        _ => mutate_bytes(&mut tensor.bytes, rng),
    }
    tensor.bytes.resize(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8, 0x3c);
}

fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    // Headers come first, so favour the start.
    let reach = if rng.random() { bytes.len().min(400) } else { bytes.len() };
    let Some(at) = (reach > 0).then(|| rng.random_range(0..reach)) else { return };
    match rng.random_range(0..8) {
        0 => bytes.truncate(at),
        1..4 => bytes[at] = *b"0123456789\xff\x7f\0".choose(rng).unwrap(),
        _ => bytes[at] = rng.random(),
    }
}

/// Whether the layer loaded.
fn exercise(folder: &Path, scheme: Scheme) -> bool {
    let Ok(checkpoint) = Checkpoint::open(folder) else { return false };
    if let Ok(export) = Export::plan(&checkpoint, scheme, None) {
        let _ = export.write(&folder.join("quantised"), |_| ());
    }
    let _ = checkpoint.experts("model.layers", "mlp.down_proj");
    for name in checkpoint.layer_names() {
        checkpoint.stored_bytes(name).unwrap();
    }
    let Ok(weights) = checkpoint.linear(LAYER) else { return false };
    let last_row = weights.dequantize_row(weights.n() - 1);
    assert!(matches!(weights, Weights::Plain(_)) || last_row.iter().all(|value| value.is_finite()));
    let _ = weights.slice_k(weights.k() / 2..weights.k());
    Weights::fuse(&[weights.slice_n(0..1).unwrap(), weights]).unwrap();
    true
}

#[test]
fn mutated_models_never_panic() {
    let cases = std::env::var("LOWBIT_FUZZ_CASES").map_or(2000, |cases| cases.parse().unwrap());
    let (seeds, mut loaded) = (every_variant(8), 0);
    for case in 0..cases {
        let rng = &mut StdRng::seed_from_u64(case);
        let (variant, _, seed) = seeds.choose(rng).unwrap();
        let mut model =
            Model { tensors: seed.tensors.clone(), config: seed.config.clone(), ..Model::default() };
        for _ in 0..rng.random_range(0..3) {
            if rng.random() { mutate_json(&mut model.config, rng) } else { mutate_tensor(&mut model, rng) }
        }
        let folder = if rng.random_ratio(1, 8) { model.save_sharded() } else { model.save() };
        if rng.random_ratio(1, 3) {
            let mut files: Vec<_> =
                fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
            files.sort();
            let file = files.choose(rng).unwrap();
            let mut bytes = fs::read(file).unwrap();
            mutate_bytes(&mut bytes, rng);
            fs::write(file, bytes).unwrap();
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            exercise(folder.path(), Scheme::ALL.iter().copied().choose(rng).unwrap())
        }));
        loaded += u64::from(outcome.unwrap_or_else(|_| panic!("case {case}, from `{variant}`, panicked")));
    }
    assert!(
        loaded > cases / 10 && loaded < cases * 9 / 10,
        "{loaded} of {cases} loaded: the mutations are one-sided"
    );
}
