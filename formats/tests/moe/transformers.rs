//! Blocks that other tools wrote, against the ids, weights and outputs that `transformers` gave for them.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::{Checkpoint, Dtype, TensorFile};
use lowbit_formats::op::{Choices, Ids, Matrix, MoeOperation};
use lowbit_formats::reference::{self, MoeReference};
use lowbit_formats::{DType, cpu};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::model::{Model, Tensor};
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
    for name in [
        "mixtral-awq",
        "qwen2-ct-w4a16",
        "qwen3-ct-w4a16",
        "qwen3-fp8-block",
        "deepseek-v3-fp8-block",
        "qwen3-next-ct-nvfp4",
        "gpt-oss-mxfp4",
        "qwen3-gguf",
    ] {
        check(name, &folder(name), name.contains("fp8"));
    }
}
