//! One layer, with several threads, streams and devices.

use std::thread;

use candle_core::{DType, Device, Module, Result};

use super::linear::layer_and_peer;
use super::{ONE_PRODUCT, assert_close, assert_refused, by_rows, noise};
use crate::device::Home;

on_each_device!(threads_share_a_layer);

/// On a GPU, two threads have the default stream, whose handle is the same in both, and two have streams of their own.
fn threads_share_a_layer(home: &Home) -> Result<()> {
    let (layer, peer) = layer_and_peer(home)?;
    // Other threads' streams would not wait for this one's copy of the peer's weights.
    let peer = candle_nn::Linear::new(peer.weight().to_device(&Device::Cpu)?, None);
    let work = |thread: usize| -> Result<()> {
        let is_own = home.device.is_cuda() && thread >= 2;
        let device = if is_own { Device::new_cuda_with_stream(0)? } else { home.device.clone() };
        let tokens = noise(thread as u64, (1 + 3 * thread, layer.k() + 1), &device)?.to_dtype(DType::BF16)?;
        // A GPU first copies misaligned rows to the workspace, so one that was shared would mix the threads' tokens.
        let x = tokens.narrow(1, 1, layer.k())?;
        let calls = if device.is_cuda() { 500 } else { 4 };
        let results = (0..calls).map(|_| layer.forward(&x)).collect::<Result<Vec<_>>>()?;
        let expected = by_rows(&x.to_device(&Device::Cpu)?, |x| peer.forward(x))?;
        results.iter().for_each(|y| assert_close(y, &expected, ONE_PRODUCT));
        Ok(())
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || work(thread)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
#[ignore = "needs a GPU, and the feature `cuda`"]
fn another_device_or_stream_is_refused() -> Result<()> {
    let gpu = Device::new_cuda(0)?;
    let (on_gpu, _) = layer_and_peer(&Home::new(&gpu))?;
    let (on_cpu, _) = layer_and_peer(&Home::new(&Device::Cpu))?;
    let random = |columns, device| noise(0, (2, columns), device)?.to_dtype(DType::BF16);
    let (x, other_stream) = (random(on_gpu.k(), &gpu)?, Device::new_cuda_with_stream(0)?);

    assert_refused(on_cpu.forward(&x), "x is on Cuda");
    assert_refused(on_gpu.forward(&x.to_device(&Device::Cpu)?), "x is on Cpu");
    assert_refused(on_gpu.forward_residual(&x, &random(on_gpu.n(), &Device::Cpu)?), "the residual is on Cpu");
    assert_refused(on_gpu.forward_residual(&x, &random(on_gpu.n(), &other_stream)?), "different streams");
    Ok(())
}
