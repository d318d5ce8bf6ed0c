//! Causal attention over one sequence, from candle's operations.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::rotary_emb::{rope, rope_i};
use candle_nn::{RmsNorm, ops};

use crate::source::Source;

/// The tokens by which a cache grows.
const CACHE_STEP: usize = 512;

/// What every block needs to know of a step's tokens.
pub struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// Hides later tokens, of which a single one has none.
    mask: Option<Tensor>,
}

impl Positions {
    pub fn new(range: Range<usize>, frequencies: &[f64], dtype: DType, device: &Device) -> Result<Self> {
        let table = |columns: usize, value: &dyn Fn(usize, usize) -> f64| {
            let rows = range.clone().flat_map(|at| (0..columns).map(move |column| value(at, column) as f32));
            Tensor::from_vec(rows.collect(), (range.len(), columns), &Device::Cpu)?
                .to_dtype(dtype)?
                .to_device(device)
        };
        let hide_later = |at, other| if other > at { f64::NEG_INFINITY } else { 0.0 };
        Ok(Self {
            cos: table(frequencies.len(), &|at, pair| (at as f64 * frequencies[pair]).cos())?,
            sin: table(frequencies.len(), &|at, pair| (at as f64 * frequencies[pair]).sin())?,
            mask: (range.len() > 1).then(|| table(range.end, &hide_later)).transpose()?,
        })
    }
}

pub struct Attention {
    query_heads: usize,
    key_heads: usize,
    head_size: usize,
    query_norm: Option<RmsNorm>,
    key_norm: Option<RmsNorm>,
    rotate: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    /// `[key heads, tokens, head size]`.
    cache: KvCache,
}

impl Attention {
    pub fn new(source: &Source, block: usize, pairs_neighbours: bool) -> anyhow::Result<Self> {
        let config = &source.config;
        let norm = |of: &str| {
            let weight = source.norm(block, &format!("self_attn.{of}_norm"), &format!("attn_{of}_norm"))?;
            anyhow::Ok(RmsNorm::new(weight.to_dtype(source.dtype)?, config.epsilon.into()))
        };
        Ok(Self {
            query_heads: config.query_heads,
            key_heads: config.key_heads,
            head_size: config.head_size,
            query_norm: config.normalizes_heads.then(|| norm("q")).transpose()?,
            key_norm: config.normalizes_heads.then(|| norm("k")).transpose()?,
            rotate: if pairs_neighbours { rope_i } else { rope },
            cache: KvCache::new(1, CACHE_STEP),
        })
    }

    pub fn forget(&mut self) {
        self.cache.reset();
    }

    /// Each of q, k, v and the result has a row for each token.
    pub fn forward(&mut self, [q, k, v]: [Tensor; 3], positions: &Positions) -> Result<Tensor> {
        let (tokens, size) = (q.dim(0)?, self.head_size);
        let by_head = |x: Tensor, heads: usize, norm: &Option<RmsNorm>| {
            x.reshape((tokens, heads, size))?.apply(&norm.as_ref())?.transpose(0, 1)?.contiguous()
        };
        let rotated = |x: Tensor| (self.rotate)(&x.unsqueeze(0)?, &positions.cos, &positions.sin)?.squeeze(0);
        let q = (rotated(by_head(q, self.query_heads, &self.query_norm)?)? / (size as f64).sqrt())?;
        let k = rotated(by_head(k, self.key_heads, &self.key_norm)?)?;
        let (keys, values) = self.cache.append(&k, &by_head(v, self.key_heads, &None)?)?;

        // The query heads that share a key head become the rows of one product, so the cache is never repeated.
        let (rows, known) = (self.query_heads / self.key_heads * tokens, keys.dim(1)?);
        let mut scores = q.reshape((self.key_heads, rows, size))?.matmul(&keys.t()?)?;
        if let Some(mask) = &positions.mask {
            scores = scores.reshape((self.query_heads, tokens, known))?.broadcast_add(mask)?;
        }
        let shares = ops::softmax_last_dim(&scores)?.reshape((self.key_heads, rows, known))?;
        shares.matmul(&values)?.reshape((self.query_heads, tokens, size))?.transpose(0, 1)?.flatten_from(1)
    }
}
