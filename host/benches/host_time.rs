//! The host's time in a call of the safe API, beside the launch API's. It needs a GPU.

use std::time::Instant;

use lowbit::formats::cases::{Case, Data, Op, Spec};
use lowbit::harness::layer_for;
use lowbit::launch::Launch;
use lowbit::{Device, Result, bf16};

const N: usize = 4096;
const K: usize = 4096;
/// Too few to fill the driver's queue, which would make the host wait for the card.
const CALLS: u32 = 32;
const SAMPLES: usize = 201;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let device = Device::cuda(0)?;
    println!("{device}\nop          M  launch us  forward us");
    for op in [Op::Int4, Op::Fp8] {
        let layer = layer_for(&device, &Case::generate(&Spec::new(op, [1, N, K], Data::Real, 0))?)?;
        for m in [1, 16, 128] {
            let (x, y) = (device.zeros::<bf16>([m, K])?, device.zeros::<bf16>([m, N])?);
            let bytes = layer.workspace_bytes(m)?;
            let workspace = device.zeros::<u8>([bytes])?;
            let launch = Launch::new(m, x.operand(), y.operand(), device.stream().raw())
                .workspace(workspace.address(), bytes);
            // SAFETY: the tensors have these shapes, and only their own stream uses them.
            let launch_us = median_us(&device, || unsafe { layer.launch(&launch) })?;
            let forward_us = median_us(&device, || layer.forward(&x).map(drop))?;
            println!("{op:8} {m:4} {launch_us:10.2} {forward_us:11.2}");
        }
    }
    Ok(())
}

fn median_us(device: &Device, call: impl Fn() -> Result<()>) -> Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        let started = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        samples.push(started.elapsed() / CALLS);
        device.stream().synchronize()?;
    }
    samples.sort();
    Ok(1e6 * samples[SAMPLES / 2].as_secs_f64())
}
