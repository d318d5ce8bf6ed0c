//! Where a layer's weights come from.

use std::fs;

use candle_core::quantized::GgmlDType::{
    BF16, F16, F32, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0, Q8K,
};
use candle_core::quantized::{QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};

use super::{ONE_PRODUCT, assert_close, assert_refused, noise, testdata};
use crate::{Checkpoint, Linear, Moe, Scheme};

const CPU: &Device = &Device::Cpu;

#[test]
fn no_weight_of_a_qtensor_changes() -> Result<()> {
    let (matrix, x) = (noise(0, (16, 512), CPU)?, noise(1, (2, 3, 512), CPU)?);
    for dtype in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let quantized = QTensor::quantize(&matrix, dtype)?;
        let layer = Linear::from_qtensor(&quantized)?;
        // Only the order of f32's operations may differ.
        assert_close(&layer.dequantize(DType::F32)?, &quantized.dequantize(CPU)?, 1e-7);
        // QMatMul rounds x to int8, which adds as much again as all of lowbit's roundings.
        assert_close(&layer.forward(&x)?, &QMatMul::from_qtensor(quantized)?.forward(&x)?, 2.0 * ONE_PRODUCT);
    }
    assert_refused(Linear::from_qtensor(&QTensor::quantize(&matrix, Q8K)?), "Q8_K is unsupported");
    let stack = QTensor::quantize(&matrix.reshape((2, 8, 512))?, Q8_0)?;
    assert_refused(Linear::from_qtensor(&stack), "[2, 8, 512], but must be [N, K]");
    Ok(())
}

#[test]
fn candles_layer_keeps_its_bias() -> Result<()> {
    let dense = candle_nn::Linear::new(noise(0, (24, 100), CPU)?, Some((noise(1, 24, CPU)? * 3.0)?));
    let x = noise(2, (5, 100), CPU)?;
    assert_close(&Linear::from_linear(&dense)?.forward(&x)?, &dense.forward(&x)?, ONE_PRODUCT);
    assert_close(
        &Linear::quantize(&dense, Scheme::Int8)?.forward(&x)?,
        &dense.forward(&x)?,
        2.0 * ONE_PRODUCT,
    );

    let integers = candle_nn::Linear::new(Tensor::zeros((2, 2), DType::U8, CPU)?, None);
    assert_refused(Linear::from_linear(&integers), "weights is u8");
    Ok(())
}

/// Holds a module to the result of the tool that wrote each checkpoint of a folder, within that case's tolerance.
fn check_cases<M: Module>(
    folder: &str,
    key: &str,
    load: fn(&Device, &Checkpoint, &str) -> Result<M>,
) -> Result<()> {
    let cases = fs::read_dir(testdata(folder))?.collect::<std::io::Result<Vec<_>>>()?;
    assert!(cases.len() >= 8);
    for path in cases.iter().map(fs::DirEntry::path) {
        let case: serde_json::Value = serde_json::from_slice(&fs::read(path.join("case.json"))?).unwrap();
        let checkpoint = Checkpoint::open(path.join(case["file"].as_str().unwrap_or(""))).unwrap();
        let read = |name: &str| candle_core::safetensors::load(path.join(format!("{name}.safetensors")), CPU);
        let y = load(CPU, &checkpoint, case[key].as_str().unwrap())?.forward(&read("x")?["x"])?;
        assert_close(&y, &read("y")?["y"], case["tolerance"].as_f64().unwrap() as f32);
        assert_refused(load(CPU, &checkpoint, "absent").map(drop), "`absent`");
    }
    Ok(())
}

#[test]
fn layers_load_by_name() -> Result<()> {
    check_cases("checkpoints", "layer", Linear::load)
}

#[test]
fn blocks_load_by_name() -> Result<()> {
    check_cases("moe", "block", Moe::load)
}
