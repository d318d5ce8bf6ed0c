//! What an expert block computes, against experts made of candle's layers.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use lowbit::formats::moe::{Expert, Router, Selection};
use lowbit::{MoeWeights, PlainWeights};

use super::{REALS, SEVERAL_STEPS, assert_close, assert_refused, by_rows, layouts, noise, values};
use crate::device::Home;
use crate::{Moe, weights};

const EXPERTS: usize = 3;
const HIDDEN: usize = 64;
const WIDTH: usize = 32;

on_each_device!(any_layout_and_type, norm_and_residual, the_callers_choices, no_tokens, bad_calls);

/// The same block in f32. Its router takes every expert, so that no rounding can change a choice.
struct Peer {
    router: candle_nn::Linear,
    /// Gate, up and down.
    experts: Vec<[candle_nn::Linear; 3]>,
}

impl Peer {
    /// `shares` is `[M, E]`.
    fn mix(&self, x: &Tensor, shares: &Tensor) -> Result<Tensor> {
        self.experts.iter().enumerate().try_fold(x.zeros_like()?, |sum, (id, [gate, up, down])| {
            let y = down.forward(&(gate.forward(x)?.silu()? * up.forward(x)?)?)?;
            sum + y.broadcast_mul(&shares.narrow(1, id, 1)?)?
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.mix(x, &softmax_last_dim(&self.router.forward(x)?)?)
    }
}

fn block_and_peer(home: &Home, has_router: bool) -> Result<(Moe, Peer)> {
    let matrix = |seed: usize, shape| -> Result<_> {
        let quantized =
            QTensor::quantize(&(noise(seed as u64, shape, &home.device)? / 4.0)?, GgmlDType::Q8_0)?;
        Ok((
            weights::from_qtensor(&quantized)?,
            candle_nn::Linear::new(quantized.dequantize(&home.device)?, None),
        ))
    };
    let (mut experts, mut peers) = (Vec::new(), Vec::new());
    for id in 0..EXPERTS {
        let gate = matrix(3 * id, (WIDTH, HIDDEN))?;
        let up = matrix(3 * id + 1, (WIDTH, HIDDEN))?;
        let down = matrix(3 * id + 2, (HIDDEN, WIDTH))?;
        experts.push(Expert::new(gate.0, up.0, down.0).unwrap());
        peers.push([gate.1, up.1, down.1]);
    }
    let router = (noise(100, (EXPERTS, HIDDEN), &home.device)? / 4.0)?;
    let mut weights = MoeWeights::new(experts).unwrap();
    if has_router {
        let plain = PlainWeights::new([EXPERTS, HIDDEN], values(&router)).unwrap();
        weights =
            weights.with_router(Router::new(plain, Selection::softmax(EXPERTS, true)).unwrap()).unwrap();
    }
    let peer = Peer { router: candle_nn::Linear::new(router, None), experts: peers };
    Ok((Moe::build(home.clone(), &weights)?, peer))
}

fn any_layout_and_type(home: &Home) -> Result<()> {
    let (block, peer) = block_and_peer(home, true)?;
    block.prepare(12, EXPERTS)?;
    for dtype in REALS {
        for x in layouts(HIDDEN, dtype, &home.device)? {
            let y = block.forward(&x)?;
            assert_eq!(y.dtype(), dtype);
            assert_close(&y, &by_rows(&x, |x| peer.forward(x))?, SEVERAL_STEPS);
        }
    }
    Ok(())
}

fn norm_and_residual(home: &Home) -> Result<()> {
    let (block, peer) = block_and_peer(home, true)?;
    let weight = noise(1, HIDDEN, &home.device)?;
    let (usual, gemma) = (block.clone().rms_norm(&weight, 1e-5)?, block.rms_norm_one_plus(&weight, 1e-5)?);
    for (block, factor) in [(usual, weight.clone()), (gemma, (weight + 1.0)?)] {
        for dtype in REALS {
            let x = noise(2, (4, HIDDEN + 5), &home.device)?.to_dtype(dtype)?.narrow(1, 1, HIDDEN)?;
            let expected = by_rows(&x, |x| peer.forward(&rms_norm(x, &factor, 1e-5)?)? + x)?;
            assert_close(&block.forward_residual(&x, &x)?, &expected, SEVERAL_STEPS);
        }
    }
    Ok(())
}

fn the_callers_choices(home: &Home) -> Result<()> {
    let (block, peer) = block_and_peer(home, false)?;
    let device = &home.device;
    // The first row only gives the others an offset.
    let ids = [[9i32, 9], [2, 0], [1, -1], [1, 1]];
    let weights = Tensor::new(&[[0.75f32, 0.5, 0.25], [0.25, f32::NAN, 0.5]], device)?.t()?;
    let shares = Tensor::new(&[[0.25f32, 0.0, 0.75], [0.0, 0.5, 0.0], [0.0, 0.75, 0.0]], device)?;
    let all_ids = [
        Tensor::new(&ids, device)?,
        Tensor::new(&ids.map(|row| row.map(i32::cast_unsigned)), device)?,
        Tensor::new(&ids.map(|row| row.map(i64::from)), device)?,
    ];
    for (ids, dtype) in all_ids.iter().zip(REALS) {
        let x = noise(1, (1, 3, HIDDEN), device)?.to_dtype(dtype)?;
        let y = block.forward_routed(&x, &ids.narrow(0, 1, 3)?, &weights.to_dtype(dtype)?)?;
        assert_close(&y, &by_rows(&x, |x| peer.mix(x, &shares))?, SEVERAL_STEPS);
    }

    let x = noise(1, (1, HIDDEN), device)?;
    let (ids, weights) = (Tensor::new(&[[1u32, 3]], device)?, Tensor::new(&[[0.5f32, 0.5]], device)?);
    assert_refused(block.forward_routed(&x, &ids, &weights), "the expert id at row 0, column 1 is 3");
    assert!(!block.take_routing_fault()?);
    let y = block.clone().check_ids(false).forward_routed(&x, &ids, &weights)?;
    assert_close(&y, &peer.mix(&x, &shares.narrow(0, 1, 1)?)?, SEVERAL_STEPS);
    assert!(block.take_routing_fault()?);
    Ok(())
}

fn no_tokens(home: &Home) -> Result<()> {
    let (block, _) = block_and_peer(home, true)?;
    let zeros = |columns, dtype| Tensor::zeros((0, columns), dtype, &home.device);
    let x = zeros(HIDDEN, DType::F32)?;
    let routed = block.forward_routed(&x, &zeros(2, DType::U32)?, &zeros(2, DType::BF16)?)?;
    for y in [block.forward(&x)?, block.forward_residual(&x, &x)?, routed] {
        assert_eq!((y.dims(), y.dtype()), (x.dims(), DType::F32));
    }
    Ok(())
}

fn bad_calls(home: &Home) -> Result<()> {
    let (block, _) = block_and_peer(home, false)?;
    let zeros = |shape: [usize; 2], dtype| Tensor::zeros(&shape, dtype, &home.device).unwrap();
    let (x, ids, weights) =
        (zeros([4, HIDDEN], DType::F16), zeros([4, 2], DType::U32), zeros([4, 2], DType::F32));
    assert_refused(block.forward(&x), "no router");
    assert_refused(block.forward(&zeros([4, 63], DType::F16)), "its last axis must be 64");
    assert_refused(block.forward_residual(&x, &zeros([3, HIDDEN], DType::F16)), "the residual is [3, 64]");
    assert_refused(block.forward_routed(&x, &weights, &weights), "the ids are f32");
    assert_refused(block.forward_routed(&x, &ids, &ids), "expert weights is u32");
    assert_refused(
        block.forward_routed(&x, &zeros([3, 2], DType::U32), &weights),
        "ids have the shape [3, 2]",
    );
    assert_refused(
        block.forward_routed(&x, &ids, &zeros([4, 1], DType::F32)),
        "weights have the shape [4, 1]",
    );
    assert_refused(block.forward_routed(&x, &zeros([4, 0], DType::U32), &weights), "top_k");
    Ok(())
}
