//! 4-bit floats, 8-bit activations and GGUF, through the program and on each device.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lowbit_formats::checkpoint::{TensorFile, write_tensor};
use serde_json::Value;

use crate::{assert_line, finish, lowbit, relative_error, testdata};

const FOLDERS: [&str; 9] = [
    "ct-mxfp4",
    "ct-nvfp4-a16",
    "ct-nvfp4-w4a4",
    "modelopt-nvfp4",
    "ct-fp8-w8a16",
    "ct-w4afp8",
    "ct-w4afp8-packed",
    "ct-w8a8-dynamic",
    "ct-w8a8-static-asym",
];

fn folder(collection: &str, name: &str) -> PathBuf {
    testdata().with_file_name(collection).join(name)
}

fn case_in(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap()
}

fn values(file: &Path, name: &str) -> Vec<f32> {
    TensorFile::open(file).unwrap().tensor(name).unwrap().to_f32().unwrap()
}

/// Runs a case of `folder` into `y.safetensors` in `scratch`, and holds the result against the reference.
fn run(folder: &Path, case: &Value, device: &str, scratch: &Path) -> Command {
    let inputs = TensorFile::open(folder.join("x.safetensors")).unwrap();
    let (x, input) =
        (inputs.tensor(case["x"].as_str().unwrap_or("x")).unwrap(), scratch.join("x.safetensors"));
    write_tensor(&input, "x", x.dtype(), x.shape(), x.bytes()).unwrap();
    let mut run = lowbit("run");
    run.arg(folder.join(case_in(folder)["file"].as_str().unwrap_or(".")));
    run.args(["--layer", case["layer"].as_str().unwrap(), "--device", device, "--check"]);
    run.arg("--input").arg(input).arg("--output").arg(scratch.join("y.safetensors"));
    run
}

fn check(folder: &Path, case: &Value, device: &str) {
    let scratch = tempfile::tempdir().unwrap();
    finish(&mut run(folder, case, device, scratch.path()), 0);
    let theirs = values(&folder.join("y.safetensors"), case["y"].as_str().unwrap_or("y"));
    let error = relative_error(&values(&scratch.path().join("y.safetensors"), "y"), &theirs);
    assert!(error <= case["tolerance"].as_f64().unwrap(), "{case} on {device} is off by {error}");
}

fn check_all(device: &str) {
    for folder in FOLDERS.map(|name| folder("low-precision", name)) {
        check(&folder, &case_in(&folder), device);
    }
    for folder in ["types", "llama-split"].map(|name| folder("gguf", name)) {
        case_in(&folder)["cases"].as_array().unwrap().iter().for_each(|case| check(&folder, case, device));
    }
}

#[test]
fn every_folder_on_the_cpu() {
    check_all("cpu");
}

#[test]
fn every_folder_on_the_emulator() {
    check_all("emulator");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn every_folder_on_the_gpu() {
    check_all("cuda");
}

#[test]
fn inspect_says_how_each_runs() {
    for (collection, name, phrases) in [
        ("low-precision", "ct-nvfp4-w4a4", ["nvfp4, W4A4, run with 16-bit x", "sm_80"]),
        (
            "low-precision",
            "ct-w8a8-static-asym",
            ["w8a8, per channel, static x with a zero point", "w8a8 (sm_80"],
        ),
        ("low-precision", "ct-w4afp8", ["w4a8, groups of 128, x per token", "w4a8 (sm_80 and later)"]),
        ("low-precision", "ct-fp8-w8a16", ["fp8-a16, per channel", "fp8 weight-only (sm_80"]),
        ("moe", "gpt-oss-mxfp4", ["mxfp4, bias", "sm_80"]),
        ("gguf", "types", ["Q4_0 as int4, groups of 32", "sm_80"]),
        ("moe", "qwen3-gguf", ["blk.0.experts", "q4_k"]),
    ] {
        assert_line(&finish(lowbit("inspect").arg(folder(collection, name)), 0), &phrases);
    }
    assert!(!finish(lowbit("inspect").arg(folder("low-precision", "ct-nvfp4-a16")), 0).contains("W4A4"));
}
