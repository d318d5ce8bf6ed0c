//! The layers that are timed, with random weights.

use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{Device, Result};
use clap::ValueEnum;
use lowbit::f16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const HEAD: usize = 128;

pub struct Model {
    pub name: &'static str,
    hidden: usize,
    mlp: usize,
    query_heads: usize,
    key_heads: usize,
}

/// The dense models of `benches/comparison/models.py`.
pub const MODELS: [Model; 5] = [
    Model { name: "Llama-3.1-8B", hidden: 4096, mlp: 14336, query_heads: 32, key_heads: 8 },
    Model { name: "Qwen3-4B", hidden: 2560, mlp: 9728, query_heads: 32, key_heads: 8 },
    Model { name: "Qwen2.5-7B", hidden: 3584, mlp: 18944, query_heads: 28, key_heads: 4 },
    Model { name: "Gemma-3-27B", hidden: 5376, mlp: 21504, query_heads: 32, key_heads: 16 },
    Model { name: "Qwen3-32B", hidden: 5120, mlp: 25600, query_heads: 64, key_heads: 8 },
];

pub struct Layer {
    pub name: String,
    pub n: usize,
    pub k: usize,
}

impl Model {
    pub fn layers(&self) -> [Layer; 4] {
        let layer = |part: &str, n, k| Layer { name: format!("{} {part}", self.name), n, k };
        [
            layer("qkv", (self.query_heads + 2 * self.key_heads) * HEAD, self.hidden),
            layer("o", self.hidden, self.query_heads * HEAD),
            layer("gate and up", 2 * self.mlp, self.hidden),
            layer("down", self.hidden, self.mlp),
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum BlockType {
    #[value(name = "q4_k")]
    Q4K,
    #[value(name = "q6_k")]
    Q6K,
    #[value(name = "q8_0")]
    Q8_0,
}

/// A layer's bytes, from which any number of tensors can be made.
pub struct Blocks {
    pub bytes: Vec<u8>,
    dtype: GgmlDType,
    shape: (usize, usize),
}

impl Blocks {
    /// Quantising would take minutes. Any bytes are valid, but for a block's f16 scales.
    pub fn random(layer: &Layer, kind: BlockType) -> Self {
        // Each scale's offset and usual size. Q4_K's minimum is its step times the middle code, so the mean is zero.
        let (dtype, scales): (_, &[(usize, f32)]) = match kind {
            BlockType::Q4K => (GgmlDType::Q4K, &[(0, 1e-4), (2, 7.5e-4)]),
            BlockType::Q6K => (GgmlDType::Q6K, &[(208, 2e-5)]),
            BlockType::Q8_0 => (GgmlDType::Q8_0, &[(0, 3e-4)]),
        };
        let mut rng = StdRng::seed_from_u64(0);
        let mut bytes = vec![0; layer.n * layer.k / dtype.block_size() * dtype.type_size()];
        rng.fill(&mut bytes[..]);
        for block in bytes.chunks_mut(dtype.type_size()) {
            let factor = rng.random_range(0.5..1.5);
            for &(at, size) in scales {
                block[at..at + 2].copy_from_slice(&f16::from_f32(size * factor).to_le_bytes());
            }
        }
        if kind == BlockType::Q8_0 {
            // No quantiser writes -128, so a kernel may assume that it can negate a code.
            let codes = bytes.chunks_mut(dtype.type_size()).flat_map(|block| &mut block[2..]);
            codes.for_each(|code| *code = code.cast_signed().max(-127).cast_unsigned());
        }
        Self { bytes, dtype, shape: (layer.n, layer.k) }
    }

    pub fn tensor(&self, device: &Device) -> Result<QTensor> {
        QTensor::new(QStorage::from_data(self.bytes.as_slice().into(), device, self.dtype)?, self.shape)
    }
}
