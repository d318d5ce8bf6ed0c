//! Times lowbit against candle's `QMatMul`, on the same GGUF tensors.

mod cases;
mod timing;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::QMatMul;
use candle_core::{DType, Device, Module, Tensor};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use lowbit_candle::{Linear, weights};

use crate::cases::{BlockType, Blocks, Layer, MODELS};
use crate::timing::{Contender, race};

/// Calls rotate through this many bytes of weights, eight times an H100's L2, so that none come from there.
const ROTATION_BYTES: usize = 400_000_000;
/// lowbit rounds x, a weight and y to bf16 at most.
const LOWBIT_TOLERANCE: f32 = 5e-3;
/// `QMatMul` rounds x to int8.
const QMATMUL_TOLERANCE: f32 = 2e-2;

/// Times lowbit against candle's QMatMul: on the GPU with the feature `cuda`, and otherwise on the CPU.
#[derive(Parser)]
struct Options {
    /// The models whose layers are timed [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(MODELS.map(|model| model.name)))]
    models: Vec<String>,
    /// One layer, in place of the models'
    #[arg(long, value_name = "NxK", value_parser = parse_shape, conflicts_with = "models")]
    shape: Option<[usize; 2]>,
    #[arg(long, value_delimiter = ',', default_value = "q4_k,q6_k,q8_0")]
    types: Vec<BlockType>,
    #[arg(long, value_delimiter = ',', default_value = "1,8,64,1024")]
    tokens: Vec<NonZeroUsize>,
    /// x's type
    #[arg(long, default_value = "bf16", value_parser = PossibleValuesParser::new(["bf16", "f16", "f32"]))]
    dtype: String,
}

/// `QMatMul`'s time over lowbit's, in one case.
struct Ratio {
    kind: BlockType,
    m: usize,
    value: f64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (device, dtype) = (Device::cuda_if_available(0)?, options.dtype.parse::<DType>()?);
    let ours = if device.is_cpu() { lowbit::Device::cpu() } else { lowbit::Device::cuda(0)? };
    println!(
        "{ours}, with {} x{}\n",
        options.dtype,
        if cfg!(debug_assertions) { ", in a debug build, whose times mean nothing" } else { "" }
    );
    println!(
        "| Layer | N x K | Type | M | lowbit, µs | QMatMul, µs | Ratio |\n|---|---|---|---|---|---|---|"
    );

    let (mut ratios, mut wrong) = (Vec::new(), 0);
    for layer in options.layers() {
        for &kind in &options.types {
            let blocks = Blocks::random(&layer, kind);
            let contenders = contenders(&blocks, &device)?;
            let exact = blocks.tensor(&device)?.dequantize(&device)?;
            for m in options.tokens.iter().map(|m| m.get()) {
                let case = format!("| {} | {} x {} | {kind:?} | {m} |", layer.name, layer.n, layer.k);
                let x = Tensor::randn(0f32, 1.0, (m, layer.k), &device)?.to_dtype(dtype)?;
                let expected = x.to_dtype(DType::F32)?.matmul(&exact.t()?)?;
                if let Err(error) = contenders.iter().try_for_each(|contender| contender.check(&x, &expected))
                {
                    println!("{case} | | {error:#} |");
                    wrong += 1;
                    continue;
                }
                let [ours, theirs] = race(&contenders, &x)?.map(|time| time.as_secs_f64() * 1e6);
                println!("{case} {ours:.1} | {theirs:.1} | {:.2} |", theirs / ours);
                ratios.push(Ratio { kind, m, value: theirs / ours });
            }
        }
    }
    options.summarize(&ratios);
    ensure!(wrong == 0, "{wrong} cases failed their check, and were not timed");
    Ok(())
}

impl Options {
    fn layers(&self) -> Vec<Layer> {
        if let Some([n, k]) = self.shape {
            return vec![Layer { name: "Given".into(), n, k }];
        }
        let is_chosen =
            |name: &str| self.models.is_empty() || self.models.iter().any(|chosen| chosen == name);
        MODELS.iter().filter(|model| is_chosen(model.name)).flat_map(cases::Model::layers).collect()
    }

    fn summarize(&self, ratios: &[Ratio]) {
        println!("\n| Cases | Count | Geometric mean | Least |\n|---|---|---|---|");
        let row = |name: String, includes: &dyn Fn(&Ratio) -> bool| {
            let values =
                Vec::from_iter(ratios.iter().filter(|ratio| includes(ratio)).map(|ratio| ratio.value));
            if let Some(least) = values.iter().copied().reduce(f64::min) {
                let mean = (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp();
                println!("| {name} | {} | {mean:.2} | {least:.2} |", values.len());
            }
        };
        self.types.iter().for_each(|&kind| row(format!("{kind:?}"), &|ratio| ratio.kind == kind));
        self.tokens.iter().for_each(|m| row(format!("M = {m}"), &|ratio| ratio.m == m.get()));
        row("All".into(), &|_| true);
    }
}

fn contenders(blocks: &Blocks, device: &Device) -> Result<[Contender; 2]> {
    let count = if device.is_cpu() { 1 } else { ROTATION_BYTES.div_ceil(blocks.bytes.len()) };
    let copies =
        |build: &dyn Fn() -> Result<Box<dyn Module>>| (0..count).map(|_| build()).collect::<Result<_>>();
    let weights = weights::from_qtensor(&blocks.tensor(&Device::Cpu)?)?;
    let ours = copies(&|| Ok(Box::new(Linear::new(device, &weights)?)))?;
    let theirs = copies(&|| Ok(Box::new(QMatMul::from_qtensor(blocks.tensor(device)?)?)))?;
    Ok([
        Contender { name: "lowbit", copies: ours, tolerance: LOWBIT_TOLERANCE },
        Contender { name: "QMatMul", copies: theirs, tolerance: QMATMUL_TOLERANCE },
    ])
}

fn parse_shape(text: &str) -> Result<[usize; 2]> {
    let (n, k) = text.split_once('x').context("a shape is written as in 4096x14336")?;
    let (n, k): (usize, usize) = (n.parse()?, k.parse()?);
    lowbit::formats::limits::check_shape(n, k)?;
    if !k.is_multiple_of(256) {
        bail!("K must be a multiple of 256, as a K-quant's blocks are");
    }
    Ok([n, k])
}
