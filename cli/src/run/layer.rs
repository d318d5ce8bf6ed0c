//! `lowbit run --layer`.

use anyhow::Result;
use lowbit::{Checkpoint, Device, Half, Linear, Tensor, Weights};
use lowbit_formats::op::{Matrix, Operation};
use lowbit_formats::reference::{Expected, Reference};

use super::{Args, Part};
use crate::options::reference_sample;

pub fn load(model: &Checkpoint, name: &str, args: &Args, device: &Device) -> Result<Weights> {
    let weights = model.linear(name)?;
    match (args.scheme_for(name, &[&weights], device)?, weights) {
        (Some(scheme), Weights::Plain(plain)) => Ok(lowbit::quantize(&plain, scheme, args.group_size)?),
        (_, weights) => Ok(weights),
    }
}

impl Part for Weights {
    fn shape(&self) -> [usize; 2] {
        [self.n(), self.k()]
    }

    fn heading(&self, name: &str) -> String {
        format!("layer:  {name}, {}, {} x {}", self.format_name(), self.n(), self.k())
    }

    fn forward<T: Half>(&self, device: &Device, x: &Tensor<T>, m: usize) -> Result<(Tensor<T>, String)> {
        let layer = Linear::new(device, self)?;
        Ok((layer.forward(x)?, layer.describe(m)?))
    }

    fn expected(&self, x: Matrix) -> Result<Expected> {
        let [tokens, channels] = reference_sample([x.shape()[0], self.n(), self.k()]);
        Ok(Reference::new(&Operation::new(self, x), x.dtype()).sample(tokens, channels).run()?)
    }
}
