//! `lowbit run`: one layer of a model, from a file to a file.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use lowbit::{Checkpoint, DType, Device, DeviceKind, Half, Linear, Scheme, Tuner, Weights, bf16, f16};
use lowbit_formats::buffer::try_collect;
use lowbit_formats::checkpoint::{Dtype, TensorFile, printable, write_tensor};
use lowbit_formats::op::{Matrix, Operation};
use lowbit_formats::reference::Reference;

use crate::destination;
use crate::hub::Wanted;
use crate::model::{self, Model};
use crate::options::{DeviceChoice, reference_sample, scheme_parser};
use crate::text::{Log, shown};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = model::HELP)]
    model: PathBuf,
    /// The layer's name, such as model.layers.0.mlp.down_proj
    #[arg(long, value_name = "NAME")]
    layer: String,
    /// A file with the tensor `x`: f16, bf16 or f32, of shape [..., K]
    #[arg(long, value_name = "X.safetensors")]
    input: PathBuf,
    /// Receives the tensor `y`, of shape [..., N], in x's type
    #[arg(long, value_name = "Y.safetensors")]
    output: PathBuf,
    /// Quantises a layer that is not quantised yet
    #[arg(long, value_name = "SCHEME", value_parser = scheme_parser())]
    quantize: Option<Scheme>,
    /// Overrides the scheme's groups; 128 gives fp8 block scales
    #[arg(long, value_name = "G", requires = "quantize")]
    group_size: Option<usize>,
    /// Where to run; with no GPU, auto is the CPU
    #[arg(long, value_name = "D", value_enum, default_value_t)]
    device: DeviceChoice,
    /// Holds y against the reference, and writes it only if it matches
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open()?;
    let tuner = Tuner::new(&device).ok();
    let tuning = tuner.as_ref().map(|tuner| (tuner.path(), "this card's tuning file"));
    destination::check_file(&args.output, tuning.into_iter().chain([(&*args.input, "the input")]))?;
    let input = TensorFile::open(&args.input)?;
    let x = input.tensor("x")?;
    let values = x.to_f32()?;
    let model = Model::open(&args.model, Wanted::Layers)?.for_device(&device);
    destination::check_apart_from(&model, &args.output)?;
    let weights = load_weights(&args, &model.checkpoint, &device)?;

    let ([n, k], name) = (weights.shape(), printable(&args.layer));
    let Some(leading) = x.shape().strip_suffix(&[k]) else {
        bail!("{}: x has the shape {:?}, but {name} needs [..., {k}]", args.input.display(), x.shape());
    };
    let mut log = Log::default();
    log.line(format_args!("device: {device}"));
    log.line(format_args!("layer:  {name}, {}, {n} x {k}", weights.format_name()));

    let job = Job { device, weights, x: values, check: args.check };
    let shape = [leading, &[n]].concat();
    let write = |bytes: &[u8]| write_tensor(&args.output, "y", x.dtype(), &shape, bytes);
    match x.dtype() {
        Dtype::F16 => write(cast_slice(&job.compute::<f16>(&mut log)?)),
        Dtype::BF16 => write(cast_slice(&job.compute::<bf16>(&mut log)?)),
        _ => {
            let y = job.compute::<bf16>(&mut log)?;
            write(cast_slice(&try_collect(y.len(), y.into_iter().map(f32::from))?))
        }
    }?;
    log.line(format_args!("wrote:  y, {} {shape:?}, to {}", x.dtype(), shown(&args.output)));
    log.finish()
}

fn load_weights(args: &Args, checkpoint: &Checkpoint, device: &Device) -> Result<Weights> {
    match (checkpoint.linear(&args.layer)?, args.quantize) {
        (Weights::Plain(plain), Some(scheme)) => Ok(lowbit::quantize(&plain, scheme, args.group_size)?),
        (Weights::Plain(_), None) if device.kind() != DeviceKind::Cpu => {
            bail!(
                "{} is not quantised; add --quantize SCHEME, or --device cpu to run it as it is",
                args.layer
            )
        }
        (weights, Some(_)) => {
            bail!("{} is {} already; leave out --quantize", args.layer, weights.format_name())
        }
        (weights, None) => Ok(weights),
    }
}

struct Job {
    device: Device,
    weights: Weights,
    x: Vec<f32>,
    check: bool,
}

impl Job {
    fn compute<T: Half>(&self, log: &mut Log) -> Result<Vec<T>> {
        let x = try_collect(self.x.len(), self.x.iter().map(|&value| T::from_f32(value)))?;
        let [n, k] = self.weights.shape();
        let m = x.len() / k;
        let layer = Linear::new(&self.device, &self.weights)?;
        // f16 has kernels of its own, which `describe` does not name.
        if T::DTYPE == DType::Bf16 {
            log.line(format_args!("kernel: {}", layer.describe(m)?));
        }
        let y = layer.forward(&self.device.upload(&x, [m, k])?)?.to_vec()?;
        if self.check {
            let operation = Operation::new(&self.weights, Matrix::new(&x, [m, k])?);
            let [tokens, channels] = reference_sample([m, n, k]);
            let expected = Reference::new(&operation, T::DTYPE).sample(tokens, channels).run()?;
            let comparison = expected.check(&y).context("y does not match the reference")?;
            ensure!(comparison.elements > 0, "x has no finite token, so there is nothing to check");
            log.line(format_args!(
                "check:  {} of {} elements compared, and all match; {comparison}",
                comparison.elements,
                y.len()
            ));
        }
        Ok(y)
    }
}
