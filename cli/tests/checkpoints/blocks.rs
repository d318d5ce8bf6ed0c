//! Whole expert blocks through `lowbit run --block`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lowbit::{Checkpoint, bf16};
use lowbit_formats::checkpoint::{Dtype, TensorFile, write_tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use tempfile::TempDir;

use crate::devices::check_written_model;
use crate::model::{Model, Tensor};
use crate::{assert_line, finish, lowbit, relative_error, testdata};

/// Each with the format of its experts.
const FAMILIES: [(&str, &str); 7] = [
    ("mixtral-awq", "int4"),
    ("qwen2-ct-w4a16", "int4"),
    ("qwen3-ct-w4a16", "int4"),
    ("qwen3-fp8-block", "fp8"),
    ("deepseek-v3-fp8-block", "fp8"),
    ("gpt-oss-mxfp4", "mxfp4"),
    ("qwen3-next-ct-nvfp4", "nvfp4"),
];
const BLOCK: &str = "model.layers.0.mlp";

fn written(name: &str) -> PathBuf {
    testdata().with_file_name("moe").join(name)
}

fn check_families(device: &str) {
    for (name, format) in FAMILIES {
        let text = check_written_model(&written(name), device, &["--check"]);
        assert_line(&text, &["check:", "all match"]);
        assert_line(&text, &["block:", format, "experts of"]);
    }
}

#[test]
fn written_blocks_on_the_cpu() {
    check_families("cpu");
}

#[test]
fn written_blocks_on_the_emulator() {
    check_families("emulator");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn written_blocks_on_the_gpu() {
    check_families("cuda");
}

/// Runs with x and y in `folder`.
fn run(model: &Path, folder: &TempDir, arguments: &str) -> Command {
    let mut command = lowbit("run");
    command.arg(model).args(arguments.split(' '));
    command.arg("--input").arg(folder.path().join("x")).arg("--output").arg(folder.path().join("y"));
    command
}

fn with_x(shape: &[usize]) -> TempDir {
    let (folder, mut random) = (TempDir::new().unwrap(), SmallRng::seed_from_u64(1));
    let x =
        Vec::from_iter((0..shape.iter().product()).map(|_| bf16::from_f32(random.random_range(-1.0..1.0))));
    write_tensor(folder.path().join("x"), "x", Dtype::BF16, shape, bytemuck::cast_slice(&x)).unwrap();
    folder
}

fn read_y(folder: &TempDir) -> (Vec<usize>, Vec<f32>) {
    let file = TensorFile::open(folder.path().join("y")).unwrap();
    let y = file.tensor("y").unwrap();
    (y.shape().to_vec(), y.to_f32().unwrap())
}

/// A Qwen2-MoE block that is not quantised: 2 of 4 experts of 32 x 64, and a shared one with a gate.
fn plain_model() -> TempDir {
    let config =
        json!({"model_type": "qwen2_moe", "num_experts": 4, "num_experts_per_tok": 2, "hidden_act": "silu"});
    let (mut model, mut random) = (Model { config, ..Model::default() }, SmallRng::seed_from_u64(2));
    let mut add = |name: &str, shape: [usize; 2]| {
        let values = Vec::from_iter((0..shape[0] * shape[1]).map(|_| random.random_range(-0.25..0.25)));
        model.tensors.insert(format!("{BLOCK}.{name}.weight"), Tensor::floats(Dtype::F32, &shape, &values));
    };
    add("gate", [4, 64]);
    add("shared_expert_gate", [1, 64]);
    for expert in ["experts.0", "experts.1", "experts.2", "experts.3", "shared_expert"] {
        for (layer, shape) in [("gate_proj", [32, 64]), ("up_proj", [32, 64]), ("down_proj", [64, 32])] {
            add(&format!("{expert}.{layer}"), shape);
        }
    }
    model.save()
}

#[test]
fn a_plain_block_runs_on_the_cpu_or_is_quantised() {
    let (model, folder) = (plain_model(), with_x(&[2, 3, 64]));
    let run = |options: &str, status| {
        finish(&mut run(model.path(), &folder, &format!("--block {BLOCK} {options}")), status)
    };
    assert_line(&run("--device cpu --check", 0), &["plain, 2 of 4 experts of 32 x 64, and a shared one"]);
    let (shape, plain) = read_y(&folder);
    assert_eq!(shape, [2, 3, 64]);
    assert_line(&run("--device emulator", 1), &["not quantised; add --quantize"]);
    for device in ["cpu", "emulator"] {
        assert_line(
            &run(&format!("--device {device} --quantize int8 --check"), 0),
            &["block:", "int8, 2 of 4"],
        );
        let error = relative_error(&read_y(&folder).1, &plain);
        assert!(0.0 < error && error < 0.02, "{device}: {error}");
    }
}

#[test]
fn no_tokens_give_an_empty_y() {
    let (model, folder) = (plain_model(), with_x(&[0, 64]));
    finish(&mut run(model.path(), &folder, &format!("--block {BLOCK} --device cpu")), 0);
    assert_eq!(read_y(&folder), (vec![0, 64], Vec::new()));
}

#[test]
fn a_mistake_is_named_and_leaves_an_older_result() {
    let model = written("qwen3-ct-w4a16");
    let hidden = Checkpoint::open(&model).unwrap().moe(BLOCK).unwrap().hidden_size();
    let folder = with_x(&[2, hidden + 1]);
    fs::write(folder.path().join("y"), "older").unwrap();
    for (arguments, status, words) in [
        ("--block model.layers.0.mpl", 1, format!("`{BLOCK}`")),
        ("--block model.layers.0.mlp", 1, format!("{BLOCK} needs [..., {hidden}]")),
        ("--block model.layers.0.mlp --quantize int8", 1, "is int4 already".into()),
        ("--block model.layers.0.mlp --layer lm_head", 2, "cannot be used with".into()),
        ("--check", 2, "--block".into()),
    ] {
        assert_line(
            &finish(&mut run(&model, &folder, &format!("{arguments} --device cpu")), status),
            &[&words],
        );
        assert_eq!(fs::read(folder.path().join("y")).unwrap(), b"older", "{arguments}");
    }
}
