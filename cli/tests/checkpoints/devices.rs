//! Every format gives the right y on every device.

use std::fs;
use std::path::Path;

use lowbit::{Device, Linear, Weights, bf16};
use lowbit_formats::checkpoint::TensorFile;
use serde_json::Value;

use crate::samples::every_variant;
use crate::{finish, lowbit, relative_error, testdata};

/// `lowbit run`, with `options`, gives what the tool that wrote a model gave for its case's layer or block.
pub fn check_written_model(folder: &Path, device: &str, options: &[&str]) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let output = scratch.path().join("y.safetensors");
    let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
    let part = if case["block"].is_null() { "layer" } else { "block" };
    let mut run = lowbit("run");
    run.arg(folder)
        .args([&format!("--{part}"), case[part].as_str().unwrap(), "--device", device])
        .args(options);
    let text = finish(run.arg("--input").arg(folder.join("x.safetensors")).arg("--output").arg(&output), 0);
    let [ours, theirs] = [&output, &folder.join("y.safetensors")]
        .map(|file| TensorFile::open(file).unwrap().tensor("y").unwrap().to_f32().unwrap());
    let (error, tolerance) = (relative_error(&ours, &theirs), case["tolerance"].as_f64().unwrap());
    println!("{} on {device}: {error:.4} of {tolerance}", folder.file_name().unwrap().display());
    assert!(error <= tolerance, "{}: {error} passes {tolerance}", folder.display());
    text
}

fn check_written_models(collection: &str, count: usize, device: &str) {
    let folders: Vec<_> = fs::read_dir(testdata().with_file_name(collection))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert_eq!(folders.len(), count);
    for folder in folders {
        check_written_model(&folder, device, &[]);
    }
}

/// Every variant gives the product of its definition: whole, and as ranks whose results join or add up.
fn check_variants(device: &Device) {
    const TOKENS: usize = 3;
    // Each way of quantising x keeps -1, 0 and 1 exactly, so only weights and results are rounded, to bf16.
    const TOLERANCE: f64 = 1.0 / 256.0;
    let x = |token: usize, column: usize| ((column * column / 7 + token) % 3) as f32 - 1.0;
    let run = |weights: &Weights, start: usize| {
        let k = weights.k();
        let values: Vec<_> = (0..TOKENS * k).map(|at| bf16::from_f32(x(at / k, start + at % k))).collect();
        let y = Linear::new(device, weights).unwrap().forward(&device.upload(&values, [TOKENS, k]).unwrap());
        y.unwrap().to_vec().unwrap().into_iter().map(bf16::to_f32).collect::<Vec<_>>()
    };
    for (case, format, model) in every_variant(40) {
        let whole = model.load().unwrap();
        if format == "plain" {
            continue;
        }
        let [n, k] = whole.shape();
        let product = |at: usize| {
            let terms = model.expected[at % n].iter().enumerate();
            let sum: f64 = terms.map(|(column, weight)| weight * f64::from(x(at / n, column))).sum();
            sum as f32 + model.expected_bias.as_ref().map_or(0.0, |bias| bias[at % n])
        };
        let expected: Vec<f32> = (0..TOKENS * n).map(product).collect();

        let [top, bottom] = [0..13, 13..n].map(|rows| run(&whole.slice_n(rows).unwrap(), 0));
        let joined =
            top.chunks(13).zip(bottom.chunks(n - 13)).flat_map(|(top, bottom)| [top, bottom].concat());
        let cut = if format == "fp8" { 128 } else { 100 };
        let [left, right] =
            [0..cut, cut..k].map(|columns| run(&whole.slice_k(columns.clone()).unwrap(), columns.start));
        let added = left.iter().zip(right).map(|(left, right)| left + right);
        for (way, y) in
            [("whole", run(&whole, 0)), ("along N", joined.collect()), ("along K", added.collect())]
        {
            let error = relative_error(&y, &expected);
            assert!(error <= TOLERANCE, "{case}, {way}: the error is {error}");
        }
    }
}

#[test]
fn written_models_on_the_cpu() {
    check_written_models("checkpoints", 10, "cpu");
}

#[test]
fn written_models_on_the_emulator() {
    check_written_models("checkpoints", 10, "emulator");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn written_models_on_the_gpu() {
    check_written_models("checkpoints", 10, "cuda");
}

#[test]
fn awkward_models_on_the_cpu() {
    check_written_models("awkward", 23, "cpu");
}

#[test]
fn awkward_models_on_the_emulator() {
    check_written_models("awkward", 23, "emulator");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn awkward_models_on_the_gpu() {
    check_written_models("awkward", 23, "cuda");
}

#[test]
fn variants_on_the_cpu() {
    check_variants(&Device::cpu());
}

#[test]
fn variants_on_the_emulator() {
    check_variants(&Device::emulator().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn variants_on_the_gpu() {
    check_variants(&Device::cuda(0).unwrap());
}
