//! The transformer, whichever library its layers come from.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};

use crate::attention::{Attention, Positions};
use crate::source::Source;

/// A longer prompt runs in pieces, which bounds the memory of attention's scores.
pub const MOST_TOKENS_A_STEP: usize = 512;

/// All that has weights. x is `[tokens, hidden]`.
pub struct Layers {
    /// From ids to x.
    pub embeddings: Box<dyn Module>,
    pub blocks: Vec<BlockLayers>,
    /// From x, through the last norm, to logits.
    pub head: Box<dyn Module>,
    /// Whether the columns that RoPE pairs are neighbours, and not half a head apart.
    pub pairs_neighbours: bool,
}

pub struct BlockLayers {
    /// From x, through its norm.
    pub qkv: Qkv,
    /// From attention's result and x, to the next x.
    pub output: Residual,
    /// `x + mlp(norm(x))`.
    pub mlp: Box<dyn Module>,
}

pub type Qkv = Box<dyn Fn(&Tensor) -> candle_core::Result<[Tensor; 3]>>;
pub type Residual = Box<dyn Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>>;

pub struct Model {
    layers: Layers,
    attentions: Vec<Attention>,
    /// The tokens whose keys and values are cached.
    seen: Vec<u32>,
    frequencies: Vec<f64>,
    context: usize,
    device: Device,
    dtype: DType,
}

impl Model {
    pub fn new(source: &Source, layers: Layers) -> Result<Self> {
        let attention = |block| Attention::new(source, block, layers.pairs_neighbours);
        Ok(Self {
            attentions: (0..layers.blocks.len()).map(attention).collect::<Result<_>>()?,
            layers,
            seen: Vec::new(),
            frequencies: source.config.frequencies.clone(),
            context: source.config.context,
            device: source.device.clone(),
            dtype: source.dtype,
        })
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// Runs a prompt and a single token, so that loading their kernels counts towards no answer's speed.
    pub fn warm_up(&mut self) -> Result<()> {
        const PROMPT: usize = 16;
        if !self.device.is_cpu() {
            self.next_logits(&[0; PROMPT])?;
            self.next_logits(&[0; PROMPT + 1])?;
            self.device.synchronize()?;
            self.forget();
        }
        Ok(())
    }

    /// How many of these tokens [`Self::next_logits`] would not have to run.
    pub fn cached(&self, tokens: &[u32]) -> usize {
        if tokens.len() > self.seen.len() && tokens.starts_with(&self.seen) { self.seen.len() } else { 0 }
    }

    /// The f32 logits of the token after these.
    pub fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (count, context) = (tokens.len(), self.context);
        ensure!(
            (1..=context).contains(&count),
            "the text has {count} tokens, but the model takes 1 to {context}"
        );
        if self.cached(tokens) == 0 {
            self.forget();
        }
        loop {
            let piece = &tokens[self.seen.len()..count.min(self.seen.len() + MOST_TOKENS_A_STEP)];
            let x = self.step(piece)?;
            if self.seen.len() == count {
                let logits = self.layers.head.forward(&x.narrow(0, piece.len() - 1, 1)?)?;
                return Ok(logits.squeeze(0)?.to_dtype(DType::F32)?);
            }
        }
    }

    fn forget(&mut self) {
        self.seen.clear();
        self.attentions.iter_mut().for_each(Attention::forget);
    }

    fn step(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let range = self.seen.len()..self.seen.len() + tokens.len();
        let positions = Positions::new(range, &self.frequencies, self.dtype, &self.device)?;
        let mut x = self.layers.embeddings.forward(&Tensor::new(tokens, &self.device)?)?;
        for (block, attention) in self.layers.blocks.iter().zip(&mut self.attentions) {
            let attended = attention.forward((block.qkv)(&x)?, &positions)?;
            x = block.mlp.forward(&(block.output)(&attended, &x)?)?;
        }
        self.seen.extend(tokens);
        Ok(x)
    }
}
