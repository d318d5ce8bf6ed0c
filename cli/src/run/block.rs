//! `lowbit run --block`.

use anyhow::{Context, Result};
use lowbit::{Checkpoint, Device, Half, Moe, MoeWeights, Scheme, Tensor, Weights};
use lowbit_formats::moe::{Expert, SharedExpert};
use lowbit_formats::op::{Matrix, MoeOperation};
use lowbit_formats::reference::{Expected, MoeReference};

use super::{Args, Part};
use crate::options::block_reference_tokens;

pub struct Block<'a> {
    weights: MoeWeights<'a>,
    top_k: usize,
    /// Those of the first expert and the shared one.
    formats: Vec<&'static str>,
}

pub fn load<'a>(model: &'a Checkpoint, name: &str, args: &Args, device: &Device) -> Result<Block<'a>> {
    let stored = model.moe(name)?;
    let top_k = stored.router().with_context(|| format!("{name} has no router"))?.selection().top_k;
    let scheme = args.scheme_for(name, &first_and_shared(&*stored.expert(0)?, &stored), device)?;
    let weights = match scheme {
        Some(scheme) => quantized(&stored, scheme, args.group_size)?,
        None => stored,
    };
    let mut formats = Vec::new();
    for layer in first_and_shared(&*weights.expert(0)?, &weights) {
        if !formats.contains(&layer.format_name()) {
            formats.push(layer.format_name());
        }
    }
    Ok(Block { weights, top_k, formats })
}

/// The layers that stand for the whole block, so that no other expert has to be read twice.
fn first_and_shared<'a>(first: &'a Expert, block: &'a MoeWeights) -> Vec<&'a Weights> {
    let experts = [first].into_iter().chain(block.shared_expert().map(SharedExpert::expert));
    experts.flat_map(|expert| [expert.gate(), expert.up(), expert.down()]).collect()
}

/// The block with each plain layer of an expert quantised as it is read. The router stays as it is.
fn quantized<'a>(
    block: &MoeWeights<'a>,
    scheme: Scheme,
    group_size: Option<usize>,
) -> Result<MoeWeights<'a>> {
    let layer = move |weights: &Weights| match weights {
        Weights::Plain(plain) => lowbit::quantize(plain, scheme, group_size),
        other => other.try_clone(),
    };
    let expert =
        move |stored: &Expert| Expert::new(layer(stored.gate())?, layer(stored.up())?, layer(stored.down())?);
    let source = block.clone();
    let sizes = [block.expert_count(), block.hidden_size(), block.width()];
    let mut result =
        MoeWeights::lazy(sizes, move |id| expert(&*source.expert(id)?))?.with_gating(block.gating())?;
    if let Some(router) = block.router() {
        result = result.with_router(router.clone())?;
    }
    if let Some(shared) = block.shared_expert() {
        let layers = expert(shared.expert())?;
        result = result.with_shared(match shared.gate() {
            Some(Weights::Plain(gate)) => SharedExpert::gated(layers, gate.clone())?,
            _ => SharedExpert::new(layers),
        })?;
    }
    Ok(result)
}

impl Part for Block<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.weights.hidden_size(); 2]
    }

    fn heading(&self, name: &str) -> String {
        let Self { weights, top_k, formats } = self;
        format!(
            "block:  {name}, {}, {top_k} of {} experts of {} x {}{}",
            formats.join(" and "),
            weights.expert_count(),
            weights.width(),
            weights.hidden_size(),
            if weights.shared_expert().is_some() { ", and a shared one" } else { "" }
        )
    }

    fn forward<T: Half>(&self, device: &Device, x: &Tensor<T>, m: usize) -> Result<(Tensor<T>, String)> {
        let block = Moe::new(device, &self.weights)?;
        Ok((block.forward(x)?, block.describe(m, self.top_k)?))
    }

    fn expected(&self, x: Matrix) -> Result<Expected> {
        let tokens = block_reference_tokens(&self.weights, self.top_k);
        Ok(MoeReference::new(&MoeOperation::new(&self.weights, x), x.dtype())
            .sample(tokens, usize::MAX)
            .run()?)
    }
}
