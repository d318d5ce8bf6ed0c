//! The first program of the released README.

use lowbit::{Activation, Checkpoint, Device, Linear, PlainWeights, Scheme, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let weights = match std::env::args().nth(1) {
        Some(model) => Checkpoint::open(model)?.linear("model.layers.0.mlp.down_proj")?,
        None => lowbit::quantize(&PlainWeights::new([64, 256], vec![0.25; 64 * 256])?, Scheme::Int4, None)?,
    };
    let device = Device::best()?; // the CPU where there is no GPU
    let layer = Linear::new(&device, &weights)?.activation(Activation::Gelu);
    let x = device.upload(&vec![bf16::ONE; 2 * layer.k()], [2, layer.k()])?;
    let y: Vec<bf16> = layer.forward(&x)?.to_vec()?;
    println!("{device}: y[0] = {}", y[0]);
    Ok(())
}
