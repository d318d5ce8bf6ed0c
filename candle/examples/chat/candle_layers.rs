//! A GGUF model's layers on candle's own `QMatMul`, to compare with.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail};
use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::{QMatMul, QStorage, QTensor};
use candle_core::{DType, Module, Tensor};
use candle_nn::{RmsNorm, ops};

use crate::config::architecture;
use crate::model::{BlockLayers, Layers};
use crate::source::{Files, Source};

struct Loader<'a> {
    source: &'a Source,
    parts: Vec<(Content, File)>,
}

/// Gate, up and down.
struct Mlp([QMatMul; 3]);

/// Runs one expert at a time, and routes on the host.
struct Mixture {
    router: QMatMul,
    experts: Vec<Mlp>,
    top_k: usize,
}

pub fn load(source: &Source) -> Result<Layers> {
    let Files::Gguf { parts, keys } = &source.files else { bail!("QMatMul runs only GGUF files") };
    let open = |path| {
        let file = File::open(path)?;
        anyhow::Ok((Content::read(&mut BufReader::new(&file)).context("candle cannot read the file")?, file))
    };
    let loader = Loader { source, parts: parts.iter().map(open).collect::<Result<_>>()? };
    if let Some(bias) = loader.names().find(|name| name.ends_with(".bias")) {
        bail!("QMatMul has no bias, so it cannot apply `{bias}`");
    }
    let mixtures = source.mixtures();
    let blocks = (0..source.config.blocks).map(|block| loader.block(block, mixtures.contains(&block)));

    let table = loader.matrix("token_embd")?;
    let is_tied = !loader.names().any(|name| name == "output.weight");
    let head = if is_tied { table.clone() } else { loader.matrix("output")? };
    let (norm, dtype) = (loader.norm(source.final_norm()?)?, source.dtype);
    Ok(Layers {
        embeddings: Box::new(move |ids: &Tensor| table.embedding(ids)?.to_dtype(dtype)),
        blocks: blocks.collect::<Result<_>>()?,
        head: Box::new(move |x: &Tensor| x.apply(&norm)?.apply(&head)),
        pairs_neighbours: architecture(keys)? == "llama",
    })
}

impl Loader<'_> {
    fn block(&self, block: usize, is_mixture: bool) -> Result<BlockLayers> {
        let matrix = |name: &str| self.matrix(&format!("blk.{block}.{name}"));
        let (q, k, v, output) =
            (matrix("attn_q")?, matrix("attn_k")?, matrix("attn_v")?, matrix("attn_output")?);
        let mlp: Box<dyn Module> = if is_mixture {
            Box::new(self.mixture(block)?)
        } else {
            Box::new(Mlp([matrix("ffn_gate")?, matrix("ffn_up")?, matrix("ffn_down")?]))
        };
        let attention_norm = self.norm(self.source.attention_norm(block)?)?;
        let mlp_norm = self.norm(self.source.mlp_norm(block)?)?;
        Ok(BlockLayers {
            qkv: Box::new(move |x| {
                let x = x.apply(&attention_norm)?;
                Ok([x.apply(&q)?, x.apply(&k)?, x.apply(&v)?])
            }),
            output: Box::new(move |attended, x| attended.apply(&output)? + x),
            mlp: Box::new(move |x: &Tensor| mlp.forward(&x.apply(&mlp_norm)?)? + x),
        })
    }

    fn mixture(&self, block: usize) -> Result<Mixture> {
        let stack = |name: &str| self.unstack(self.tensor(&format!("blk.{block}.ffn_{name}_exps"))?);
        let experts = stack("gate")?.into_iter().zip(stack("up")?).zip(stack("down")?);
        let weights = self.source.checkpoint.moe(&format!("blk.{block}"))?;
        Ok(Mixture {
            router: QMatMul::from_qtensor(self.tensor(&format!("blk.{block}.ffn_gate_inp"))?)?,
            experts: experts.map(|((gate, up), down)| Mlp([gate, up, down])).collect(),
            top_k: weights.router().context("the block has no router")?.selection().top_k,
        })
    }

    fn unstack(&self, stack: QTensor) -> Result<Vec<QMatMul>> {
        let ((count, n, k), bytes) = (stack.shape().dims3()?, stack.data()?);
        let expert = |bytes: &[u8]| {
            let storage = QStorage::from_data(bytes.into(), &self.source.device, stack.dtype())?;
            self.product(QTensor::new(storage, (n, k))?)
        };
        bytes.chunks(bytes.len() / count).map(expert).collect()
    }

    fn matrix(&self, module: &str) -> Result<QMatMul> {
        self.product(self.tensor(module)?)
    }

    /// Unquantised weights must have x's type.
    fn product(&self, weights: QTensor) -> Result<QMatMul> {
        Ok(match QMatMul::from_qtensor(weights)? {
            QMatMul::Tensor(plain) => QMatMul::Tensor(plain.to_dtype(self.source.dtype)?),
            quantized => quantized,
        })
    }

    fn norm(&self, weight: Tensor) -> Result<RmsNorm> {
        Ok(RmsNorm::new(weight.to_dtype(self.source.dtype)?, self.source.config.epsilon.into()))
    }

    fn tensor(&self, module: &str) -> Result<QTensor> {
        let name = format!("{module}.weight");
        let home = self.parts.iter().find(|(content, _)| content.tensor_infos.contains_key(&name));
        let (content, file) = home.with_context(|| format!("the model has no tensor `{name}`"))?;
        Ok(content.tensor(&mut &*file, &name, &self.source.device)?)
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.parts.iter().flat_map(|(content, _)| content.tensor_infos.keys())
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let [gate, up, down] = &self.0;
        (x.apply(gate)?.silu()? * x.apply(up)?)?.apply(down)
    }
}

impl Module for Mixture {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let (logits, ids) = x.to_dtype(DType::F32)?.apply(&self.router)?.sort_last_dim(false)?;
        let best = |sorted: Tensor| sorted.narrow(1, 0, self.top_k)?.contiguous();
        let shares = ops::softmax_last_dim(&best(logits)?)?.flatten_all()?.to_vec1::<f32>()?;
        let mut chosen = vec![(Vec::new(), Vec::new()); self.experts.len()];
        for (place, id) in best(ids)?.flatten_all()?.to_vec1::<u32>()?.into_iter().enumerate() {
            chosen[id as usize].0.push((place / self.top_k) as u32);
            chosen[id as usize].1.push(shares[place]);
        }
        let mut y = x.zeros_like()?;
        for (expert, (tokens, shares)) in self.experts.iter().zip(chosen).filter(|(_, its)| !its.0.is_empty())
        {
            let tokens = Tensor::new(tokens, x.device())?;
            let shares = Tensor::new(shares, x.device())?.to_dtype(x.dtype())?.unsqueeze(1)?;
            y =
                y.index_add(&tokens, &x.index_select(&tokens, 0)?.apply(expert)?.broadcast_mul(&shares)?, 0)?;
        }
        Ok(y)
    }
}
