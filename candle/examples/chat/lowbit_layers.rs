//! A model's layers on lowbit, with each norm, gate and residual fused into one.

use anyhow::{Context, Result};
use candle_core::{Module, Tensor};
use lowbit::{Scheme, Weights};
use lowbit_candle::{Gated, Linear, Moe};

use crate::model::{BlockLayers, Layers, MOST_TOKENS_A_STEP, Qkv};
use crate::source::Source;

struct Loader<'a> {
    source: &'a Source,
    scheme: Option<Scheme>,
}

/// The scheme applies to the blocks' unquantised layers.
pub fn load(source: &Source, scheme: Option<Scheme>) -> Result<Layers> {
    let (loader, mixtures) = (Loader { source, scheme }, source.mixtures());
    let block =
        |block| loader.block(block, mixtures.contains(&block)).with_context(|| format!("in block {block}"));
    let blocks = (0..source.config.blocks).map(block).collect::<Result<_>>()?;

    let (table, head) =
        (source.checkpoint.linear("model.embed_tokens")?, source.checkpoint.linear("lm_head")?);
    let embeddings = Linear::new(&source.device, &table)?;
    // A tied head shares the embeddings' memory.
    let head = if head == table { embeddings.clone() } else { Linear::new(&source.device, &head)? };
    let dtype = source.dtype;
    Ok(Layers {
        embeddings: Box::new(move |ids: &Tensor| embeddings.embed(ids, dtype)),
        blocks,
        head: Box::new(head.rms_norm(&source.final_norm()?, source.config.epsilon)?),
        // Under Hugging Face's names, a GGUF file's rows have Hugging Face's order too.
        pairs_neighbours: false,
    })
}

impl Loader<'_> {
    fn block(&self, block: usize, is_mixture: bool) -> Result<BlockLayers> {
        let output = self.layer(&self.weights(block, "self_attn.o_proj")?)?;
        Ok(BlockLayers {
            qkv: self.qkv(block)?,
            output: Box::new(move |attended, x| output.forward_residual(attended, x)),
            mlp: if is_mixture { self.mixture(block)? } else { self.mlp(block)? },
        })
    }

    fn qkv(&self, block: usize) -> Result<Qkv> {
        let part = |name| self.weights(block, &format!("self_attn.{name}_proj"));
        let (parts, norm) = ([part("q")?, part("k")?, part("v")?], self.source.attention_norm(block)?);
        // Each part's layer, and its columns of that layer's result.
        let (mut layers, mut places) = (Vec::new(), Vec::new());
        // Only parts of one format fuse, and GGUF files often give v more bits.
        for run in parts.chunk_by(can_fuse) {
            let mut start = 0;
            for part in run {
                places.push((layers.len(), start, part.n()));
                start += part.n();
            }
            layers.push(self.normed(Linear::new(&self.source.device, &Weights::fuse(run)?)?, &norm)?);
        }
        Ok(Box::new(move |x| {
            let results = layers.iter().map(|layer| layer.forward(x)).collect::<Result<Vec<_>, _>>()?;
            let part = |(layer, start, columns): (usize, _, _)| results[layer].narrow(1, start, columns);
            Ok([part(places[0])?, part(places[1])?, part(places[2])?])
        }))
    }

    fn mlp(&self, block: usize) -> Result<Box<dyn Module>> {
        let (device, norm) = (&self.source.device, self.source.mlp_norm(block)?);
        let (up, gate) = (self.weights(block, "mlp.up_proj")?, self.weights(block, "mlp.gate_proj")?);
        let down = self.layer(&self.weights(block, "mlp.down_proj")?)?;
        if up.check_gate(&gate).is_ok() {
            let gated = self.normed(Linear::gated(device, Gated { up: &up, gate: &gate })?, &norm)?;
            return Ok(Box::new(move |x: &Tensor| down.forward_residual(&gated.forward(x)?, x)));
        }
        // Halves of different formats cannot share a kernel.
        let up = self.normed(Linear::new(device, &up)?, &norm)?;
        let gate = self.normed(Linear::new(device, &gate)?.activation(lowbit::Activation::Silu), &norm)?;
        Ok(Box::new(move |x: &Tensor| down.forward_residual(&(up.forward(x)? * gate.forward(x)?)?, x)))
    }

    fn mixture(&self, block: usize) -> Result<Box<dyn Module>> {
        let Source { checkpoint, device, config, .. } = self.source;
        let mut weights = checkpoint.moe(&format!("model.layers.{block}.mlp"))?;
        if let Some(scheme) = self.scheme {
            weights = weights.quantized(scheme, None)?;
        }
        let mixture = Moe::new(device, &weights)?.rms_norm(&self.source.mlp_norm(block)?, config.epsilon)?;
        mixture.prepare(MOST_TOKENS_A_STEP, mixture.top_k().context("the block has no router")?)?;
        Ok(Box::new(move |x: &Tensor| mixture.forward_residual(x, x)))
    }

    fn weights(&self, block: usize, name: &str) -> Result<Weights> {
        match (self.source.checkpoint.linear(&format!("model.layers.{block}.{name}"))?, self.scheme) {
            (Weights::Plain(plain), Some(scheme)) => Ok(lowbit::quantize(&plain, scheme, None)?),
            (weights, _) => Ok(weights),
        }
    }

    fn layer(&self, weights: &Weights) -> Result<Linear> {
        prepared(Linear::new(&self.source.device, weights)?)
    }

    fn normed(&self, layer: Linear, norm: &Tensor) -> Result<Linear> {
        prepared(layer.rms_norm(norm, self.source.config.epsilon)?)
    }
}

fn can_fuse(a: &Weights, b: &Weights) -> bool {
    let first_rows = || Weights::fuse(&[a.slice_n(0..1)?, b.slice_n(0..1)?]);
    first_rows().is_ok()
}

fn prepared(layer: Linear) -> Result<Linear> {
    layer.prepare(MOST_TOKENS_A_STEP)?;
    Ok(layer)
}
