//! Blocks that other tools wrote, against the ids, weights and outputs that `transformers` gave for them.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::{Checkpoint, CheckpointErrorKind, Dtype, TensorFile};
use lowbit_formats::op::{Choices, Ids, Matrix, MoeOperation};
use lowbit_formats::reference::{self, MoeReference};
use lowbit_formats::{DType, E4m3, cpu};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::model::{Model, Tensor, assert_error};
use crate::{relative_error, run, verify};

pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/moe").join(name)
}

fn json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A folder's model, to change.
pub fn in_memory(name: &str) -> Model {
    let bytes = fs::read(folder(name).join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        (name, Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    });
    Model { tensors: tensors.collect(), config: json(folder(name).join("config.json")), ..Model::default() }
}

/// Runs the case of the folder `name` on the model at `path`. `rounds_x` says that its layers quantise x, which
/// `transformers` did not.
pub fn check(name: &str, path: &Path, rounds_x: bool) {
    let case = json(folder(name).join("case.json"));
    let tolerance = case["tolerance"].as_f64().unwrap() as f32;
    let [input, output] =
        ["x", "y"].map(|file| TensorFile::open(folder(name).join(format!("{file}.safetensors"))).unwrap());
    let x = input.tensor("x").unwrap();
    let (shape, dtype) =
        ([x.shape()[0], x.shape()[1]], if x.dtype() == Dtype::F16 { DType::F16 } else { DType::Bf16 });
    let x = Matrix::from_bytes(dtype, x.bytes(), shape, shape[1]).unwrap();
    let [y, weights] = ["y", "weights"].map(|name| output.tensor(name).unwrap().to_f32().unwrap());
    let ids: Vec<i32> = bytemuck::pod_collect_to_vec(output.tensor("ids").unwrap().bytes());
    let top_k = ids.len() / shape[0];
    let theirs = Choices::new(Ids::I32(&ids), &weights, top_k);

    let model = Checkpoint::open(path).unwrap();
    assert_eq!(model.moe_names(), [case["block"].as_str().unwrap()]);
    let block = model.moe(model.moe_names()[0]).unwrap();
    let router = block.router().unwrap();
    reference::routing(router, x, None).unwrap().check(theirs).unwrap();
    let routed = cpu::route(router, x, None).unwrap();
    let mut ours = Vec::from_iter(routed.ids.into_iter().zip(routed.weights));
    ours.chunks_mut(top_k).for_each(|token| token.sort_by_key(|choice| choice.0));
    let (our_ids, our_weights): (Vec<_>, Vec<_>) = ours.into_iter().unzip();
    assert_eq!(our_ids, ids, "{name}");
    assert!(relative_error(&our_weights, &weights) < 1e-5, "{name}");

    for choices in [None, Some(theirs)] {
        let mut operation = MoeOperation::new(&block, x);
        operation.choices = choices;
        let error = relative_error(&run(&operation), &y);
        println!("{name}: {error:.1e} of {tolerance}");
        assert!(error < tolerance, "{name} is off by {error}");
        assert_eq!(verify(&operation).elements, y.len(), "{name}");
        let expected = MoeReference::new(&operation, DType::F32).run().unwrap();
        let values = (0..y.len()).map(|at| expected.value(at / shape[1], at % shape[1]).unwrap() as f32);
        let error = relative_error(&Vec::from_iter(values), &y);
        println!("{name}: the reference is off by {error:.1e}");
        let limit = if rounds_x { tolerance } else { 1e-6 };
        assert!(error < limit, "{name}: the reference is off by {error}");
    }
}

#[test]
fn every_family_gives_its_ids_weights_and_output() {
    for name in
        ["mixtral-awq", "qwen2-ct-w4a16", "qwen3-ct-w4a16", "qwen3-fp8-block", "deepseek-v3-fp8-block"]
    {
        check(name, &folder(name), name.contains("fp8"));
    }
}

/// e2m1 codes, two to a byte, times the scale of each `group` of them.
fn from_fp4(codes: &Tensor, group: usize, scale: impl Fn(usize) -> f32) -> Vec<f32> {
    let value = |(at, code): (usize, u8)| {
        let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)];
        scale(at / group) * if code < 8 { size } else { -size }
    };
    codes.bytes.iter().flat_map(|byte| [byte % 16, byte / 16]).enumerate().map(value).collect()
}

/// lowbit reads no 4-bit floats, so the model is refused, and then runs once `expand` has rewritten it in f32.
fn check_expanded(name: &str, refusal: &str, expand: impl Fn(&mut Model)) {
    let error = Checkpoint::open(folder(name)).unwrap().moe("model.layers.0.mlp").unwrap_err();
    assert_eq!(error.kind(), CheckpointErrorKind::Unsupported);
    assert_error(Err::<(), _>(error), &[refusal]);
    let mut model = in_memory(name).labelled(Value::Null);
    expand(&mut model);
    check(name, model.save().path(), false);
}

#[test]
fn qwen3_next_runs_once_its_weights_are_expanded() {
    check_expanded("qwen3-next-ct-nvfp4", "nvfp4", |model| {
        let layers =
            model.tensors.keys().filter_map(|name| name.strip_suffix(".weight_packed").map(str::to_owned));
        for layer in Vec::from_iter(layers) {
            let [codes, scales, global, _] =
                ["weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"]
                    .map(|part| model.tensors.remove(&format!("{layer}.{part}")).unwrap());
            let global: f32 = bytemuck::pod_read_unaligned(&global.bytes);
            let values = from_fp4(&codes, 16, |group| E4m3::from_bits(scales.bytes[group]).to_f32() / global);
            let shape = [codes.shape[0], 2 * codes.shape[1]];
            model.tensors.insert(format!("{layer}.weight"), Tensor::floats(Dtype::F32, &shape, &values));
        }
    });
}

#[test]
fn gpt_oss_runs_once_its_weights_are_expanded() {
    check_expanded("gpt-oss-mxfp4", "mxfp4", |model| {
        for stack in ["gate_up_proj", "down_proj"].map(|name| format!("model.layers.0.mlp.experts.{name}")) {
            let [codes, scales] =
                ["blocks", "scales"].map(|part| model.tensors.remove(&format!("{stack}_{part}")).unwrap());
            let values = from_fp4(&codes, 32, |group| 2f32.powi(i32::from(scales.bytes[group]) - 127));
            // Unquantised, it is `[E, K, N]`.
            let [experts, n, k] = [codes.shape[0], codes.shape[1], 32 * codes.shape[2]];
            let source = |at: usize| values[at / (n * k) * n * k + at % n * k + at / n % k];
            let transposed = Vec::from_iter((0..values.len()).map(source));
            model.tensors.insert(stack, Tensor::floats(Dtype::F32, &[experts, k, n], &transposed));
        }
    });
}
