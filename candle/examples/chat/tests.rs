//! Tiny random models against the logits of transformers.

use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::config::Config;
use crate::model::{Layers, MOST_TOKENS_A_STEP, Model};
use crate::source::{Source, read_json};
use crate::{candle_layers, lowbit_layers};

const MODELS: [&str; 3] = ["llama", "qwen3", "qwen3-moe"];
/// Of the logits' norm, after about ten layers in a row that each round to bf16.
const LOWBIT_TOLERANCE: f32 = 0.01;
/// `QMatMul` rounds x to int8, and on a GPU attention and the residuals are in bf16 too.
const COARSE_TOLERANCE: f32 = 0.02;

fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)
}

/// The last tokens come one at a time, after a prompt that takes two steps.
fn check(
    model: &str,
    file: &str,
    device: &Device,
    tolerance: f32,
    load: fn(&Source) -> Result<Layers>,
) -> Result<()> {
    let expected = candle_core::safetensors::load(testdata(model).join("logits.safetensors"), &Device::Cpu)?;
    let tokens = expected["tokens"].to_dtype(DType::U32)?.to_vec1::<u32>()?;
    let first = tokens.len() + 1 - expected["logits"].dim(0)?;
    assert!(first > MOST_TOKENS_A_STEP);

    let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
    let source = Source::open(&testdata(model).join(file), device.clone(), dtype)?;
    let mut ours = Model::new(&source, load(&source)?)?;
    // Another text's cache must not be used.
    ours.next_logits(&[tokens[0] ^ 1])?;
    let logits =
        (first..=tokens.len()).map(|count| ours.next_logits(&tokens[..count])).collect::<Result<Vec<_>>>()?;

    let difference = (Tensor::stack(&logits, 0)?.to_device(&Device::Cpu)? - &expected["logits"])?;
    let error = (difference.norm()? / expected["logits"].norm()?)?.to_scalar::<f32>()?;
    println!("{model}/{file}: {error:e}");
    assert!(error < tolerance, "{model}/{file} has an error of {error}");
    Ok(())
}

fn check_lowbit(device: &Device, tolerance: f32) -> Result<()> {
    for model in MODELS {
        for file in ["model.safetensors", "model.gguf"] {
            check(model, file, device, tolerance, |source| lowbit_layers::load(source, None))?;
        }
    }
    Ok(())
}

#[test]
fn lowbit_gives_the_logits_of_transformers() -> Result<()> {
    check_lowbit(&Device::Cpu, LOWBIT_TOLERANCE)
}

#[test]
fn qmatmul_gives_them_too() -> Result<()> {
    MODELS
        .iter()
        .try_for_each(|model| check(model, "model.gguf", &Device::Cpu, COARSE_TOLERANCE, candle_layers::load))
}

#[test]
#[ignore = "needs a GPU, and the feature `cuda`"]
fn lowbit_gives_them_on_a_gpu() -> Result<()> {
    check_lowbit(&Device::new_cuda(0)?, COARSE_TOLERANCE)
}

#[test]
fn what_the_model_would_not_apply_is_refused() -> Result<()> {
    let changes = [
        ("model_type", "gemma3".into(), "`gemma3`"),
        ("hidden_act", "gelu".into(), "`gelu`"),
        ("use_sliding_window", true.into(), "sliding window"),
        ("rope_scaling", serde_json::json!({"type": "yarn"}), "`yarn`"),
        ("num_key_value_heads", 0.into(), "cannot share 0 key heads"),
        ("head_dim", 7.into(), "7 columns"),
    ];
    for (key, value, cause) in changes {
        let mut config: serde_json::Value = read_json(&testdata("qwen3/config.json"))?;
        config[key] = value;
        let message = Config::from_json(config).map(drop).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
