//! What a layer computes, for every layout and type of x.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::ops::rms_norm;
use lowbit::{Activation, Weights};

use super::{
    ONE_PRODUCT, REALS, SEVERAL_STEPS, assert_close, assert_refused, by_rows, layouts, noise, values,
};
use crate::device::Home;
use crate::{Linear, weights};

const N: usize = 40;
const K: usize = 256;

on_each_device!(
    any_layout_and_type,
    a_long_prompt,
    f32_beyond_f16,
    no_tokens,
    residuals,
    an_f32_residual_keeps_its_bits,
    gate_and_norm,
    unquantised_weights,
    lookups,
    bad_calls,
);

/// Q4_K weights, and candle's layer of the same values in f32.
fn matrix(seed: u64, home: &Home) -> Result<(Weights, candle_nn::Linear)> {
    let quantized = QTensor::quantize(&(noise(seed, (N, K), &home.device)? / 8.0)?, GgmlDType::Q4K)?;
    Ok((
        weights::from_qtensor(&quantized)?,
        candle_nn::Linear::new(quantized.dequantize(&home.device)?, None),
    ))
}

pub fn layer_and_peer(home: &Home) -> Result<(Linear, candle_nn::Linear)> {
    let (weights, peer) = matrix(0, home)?;
    Ok((Linear::build(home.clone(), &weights, None)?, peer))
}

fn any_layout_and_type(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    for dtype in REALS {
        for x in layouts(K, dtype, &home.device)? {
            let y = layer.forward(&x)?;
            assert_eq!(y.dtype(), dtype);
            assert_close(&y, &by_rows(&x, |x| peer.forward(x))?, ONE_PRODUCT);
        }
    }
    Ok(())
}

fn a_long_prompt(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    layer.prepare(150)?;
    let x = noise(1, (151, K + 1), &home.device)?.to_dtype(DType::BF16)?.narrow(0, 1, 150)?;
    for x in [x.narrow(1, 1, K)?, x.narrow(1, 0, K)?.contiguous()?] {
        assert_close(&layer.forward(&x)?, &by_rows(&x, |x| peer.forward(x))?, ONE_PRODUCT);
    }
    Ok(())
}

fn f32_beyond_f16(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    for size in [1e20, 1e-20] {
        let x = (noise(1, (3, K), &home.device)? * size)?;
        assert_close(&layer.forward(&x)?, &peer.forward(&x)?, ONE_PRODUCT);
    }
    Ok(())
}

fn no_tokens(home: &Home) -> Result<()> {
    let (layer, _) = layer_and_peer(home)?;
    for dtype in REALS {
        let x = Tensor::zeros((2, 0, K), dtype, &home.device)?;
        let y = layer.forward(&x)?;
        assert_eq!((y.dims(), y.dtype()), (&[2, 0, N][..], dtype));
        assert_eq!(layer.forward_residual(&x, &y)?.dims(), [2, 0, N]);
        assert_eq!(layer.embed(&Tensor::zeros(0, DType::U32, &home.device)?, dtype)?.dims(), [0, K]);
    }
    Ok(())
}

fn residuals(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    let rectified = layer.clone().activation(Activation::Relu);
    for dtype in REALS {
        for (x, residual) in layouts(K, dtype, &home.device)?.iter().zip(layouts(N, dtype, &home.device)?) {
            let (product, before) = (by_rows(x, |x| peer.forward(x))?, residual.to_dtype(DType::F32)?);
            assert_close(&layer.forward_residual(x, &residual)?, &(&product + &before)?, ONE_PRODUCT);
            assert_close(
                &rectified.forward_residual(x, &residual)?,
                &(product.relu()? + &before)?,
                ONE_PRODUCT,
            );
            assert_eq!(values(&residual), values(&before));
        }
    }
    Ok(())
}

fn an_f32_residual_keeps_its_bits(home: &Home) -> Result<()> {
    let (layer, _) = layer_and_peer(home)?;
    let residual = noise(1, (2, N), &home.device)?;
    let y = layer.forward_residual(&Tensor::zeros((2, K), DType::F32, &home.device)?, &residual)?;
    assert_eq!(values(&y), values(&residual));
    Ok(())
}

fn gate_and_norm(home: &Home) -> Result<()> {
    let ((up, up_peer), (gate, gate_peer)) = (matrix(1, home)?, matrix(2, home)?);
    let gated = Linear::build(home.clone(), &up, Some(&gate))?;
    let weight = noise(3, K, &home.device)?;
    let (usual, gemma) = (gated.clone().rms_norm(&weight, 1e-5)?, gated.rms_norm_one_plus(&weight, 1e-5)?);
    for (layer, factor) in [(usual, weight.clone()), (gemma, (weight + 1.0)?)] {
        for dtype in REALS {
            let x = (noise(4, (3, K), &home.device)? * 30.0)?.to_dtype(dtype)?;
            let normed = rms_norm(&x.to_dtype(DType::F32)?, &factor, 1e-5)?;
            let expected = (up_peer.forward(&normed)? * gate_peer.forward(&normed)?.silu()?)?;
            assert_close(&layer.forward(&x)?, &expected, SEVERAL_STEPS);
            let residual = expected.to_dtype(dtype)?;
            assert_close(&layer.forward_residual(&x, &residual)?, &(expected * 2.0)?, SEVERAL_STEPS);
        }
    }
    Ok(())
}

fn unquantised_weights(home: &Home) -> Result<()> {
    let bias = noise(2, N, &home.device)?;
    for stored in REALS {
        let weight = noise(1, (K, N), &home.device)?.to_dtype(stored)?.t()?;
        let weights = weights::from_linear(&candle_nn::Linear::new(weight.clone(), Some(bias.clone())))?;
        let layer = Linear::build(home.clone(), &weights, None)?;
        let peer = candle_nn::Linear::new(weight.to_dtype(DType::F32)?, Some(bias.clone()));
        for dtype in REALS {
            let x = noise(3, (3, K), &home.device)?.to_dtype(dtype)?;
            let y = layer.forward(&x)?;
            assert_eq!(y.dtype(), dtype);
            assert_close(&y, &by_rows(&x, |x| peer.forward(x))?, ONE_PRODUCT);
            let is_rounded = values(&y) == values(&y.to_dtype(DType::BF16)?);
            assert_eq!(is_rounded, dtype == DType::BF16);
        }
    }
    Ok(())
}

fn lookups(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    let table = candle_nn::Embedding::new(peer.weight().clone(), K);
    let tokens = [[1u32, 39, 0], [7, 7, 20]];
    let expected = table.forward(&Tensor::new(&tokens, &home.device)?)?;
    let all_ids = [
        Tensor::new(&tokens, &home.device)?,
        Tensor::new(&tokens.map(|row| row.map(|id| id as i32)), &home.device)?,
        Tensor::new(&tokens.map(|row| row.map(i64::from)), &home.device)?,
    ];
    for (ids, (dtype, tolerance)) in all_ids.iter().zip(REALS.into_iter().zip([5e-4, 2e-3, 1e-6])) {
        let all = layer.dequantize(dtype)?;
        assert_eq!(all.dtype(), dtype);
        assert_close(&all, peer.weight(), tolerance);
        assert_close(&layer.embed(ids, dtype)?, &expected, tolerance);
        assert_close(&layer.embed(&ids.get(1)?, dtype)?, &expected.get(1)?, tolerance);
        assert_close(&layer.embed(&ids.get(1)?.get(2)?, dtype)?, &expected.get(1)?.get(2)?, tolerance);
    }
    assert_close(&layer.embed(&all_ids[0].t()?, DType::F32)?, &expected.transpose(0, 1)?, 1e-6);

    let beyond = Tensor::new(&[0, N as u32], &home.device)?;
    assert_refused(layer.embed(&beyond, DType::F32), "token 1 has the id 40, but the table has 40 rows");
    let rows = layer.check_ids(false).embed(&beyond, DType::F32)?;
    assert_close(&rows.get(0)?, &peer.weight().get(0)?, 1e-6);
    assert!(values(&rows.get(1)?).iter().all(|value| value.is_nan()));
    Ok(())
}

fn bad_calls(home: &Home) -> Result<()> {
    let (weights, _) = matrix(0, home)?;
    let layer = Linear::build(home.clone(), &weights, None)?;
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &home.device);
    let x = zeros(&[2, K], DType::BF16)?;
    for shape in [&[2, K + 1][..], &[K, 2], &[0, 1], &[]] {
        assert_refused(layer.forward(&zeros(shape, DType::BF16)?), "its last axis must be 256");
    }
    assert_refused(layer.forward(&zeros(&[K], DType::F64)?), "x is f64, but must be f16, bf16 or f32");
    assert_refused(layer.forward_residual(&x, &zeros(&[1, N], DType::BF16)?), "must be [2, 40] of bf16");
    assert_refused(
        layer.forward_residual(&x, &zeros(&[2, N], DType::F16)?),
        "the residual is [2, 40] of f16",
    );
    assert_refused(layer.embed(&x, DType::F32), "the ids are bf16");
    assert_refused(layer.dequantize(DType::U32), "the result's type is u32");
    assert_refused(layer.clone().rms_norm(&x, 1e-5), "must have one axis");
    assert_refused(layer.rms_norm(&zeros(&[3], DType::F32)?, 1e-5), "256");
    assert_refused(Linear::build(home.clone(), &weights, Some(&weights))?.dequantize(DType::F32), "gated");
    Ok(())
}
