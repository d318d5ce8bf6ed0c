//! `lowbit run`: one layer or expert block of a model, from a file to a file.

mod block;
mod layer;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use lowbit::{DType, Device, DeviceKind, Half, Scheme, Tensor, Tuner, Weights, bf16, f16};
use lowbit_formats::buffer::try_collect;
use lowbit_formats::checkpoint::{Dtype, TensorFile, printable, write_tensor};
use lowbit_formats::op::Matrix;
use lowbit_formats::reference::Expected;

use crate::destination;
use crate::hub::Wanted;
use crate::model::{self, Model};
use crate::options::{DeviceChoice, scheme_parser};
use crate::text::{Log, shown};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("part").required(true))]
pub struct Args {
    #[arg(help = model::HELP)]
    model: PathBuf,
    /// The layer's name, such as model.layers.0.mlp.down_proj
    #[arg(long, value_name = "NAME", group = "part")]
    layer: Option<String>,
    /// Instead, a whole expert block with its router, such as model.layers.3.mlp
    #[arg(long, value_name = "NAME", group = "part")]
    block: Option<String>,
    /// A file with the tensor `x`: f16, bf16 or f32, of shape [..., K]
    #[arg(long, value_name = "X.safetensors")]
    input: PathBuf,
    /// Receives the tensor `y`, of shape [..., N], in x's type
    #[arg(long, value_name = "Y.safetensors")]
    output: PathBuf,
    /// Quantises what is not quantised yet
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

/// What can be run: a layer, or an expert block.
trait Part {
    /// The columns of y and of x.
    fn shape(&self) -> [usize; 2];

    /// Its line of the report.
    fn heading(&self, name: &str) -> String;

    /// Gives y, and which kernels run as many bf16 tokens.
    fn forward<T: Half>(&self, device: &Device, x: &Tensor<T>, m: usize) -> Result<(Tensor<T>, String)>;

    /// As much of y as the reference can compute in about a second.
    fn expected(&self, x: Matrix) -> Result<Expected>;
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open()?;
    let tuner = Tuner::new(&device).ok();
    let tuning = tuner.as_ref().map(|tuner| (tuner.path(), "this card's tuning file"));
    destination::check_file(&args.output, tuning.into_iter().chain([(&*args.input, "the input")]))?;
    let input = TensorFile::open(&args.input)?;
    let x = input.tensor("x")?;
    let values = x.to_f32()?;
    let model = Model::open(&args.model, Wanted::Layers)?;
    destination::check_apart_from(&model, &args.output)?;

    let job = Job { args: &args, device, x: values, dtype: x.dtype(), shape: x.shape() };
    match (&args.layer, &args.block) {
        (Some(name), None) => job.run(name, &layer::load(&model.checkpoint, name, &args, &job.device)?),
        (None, Some(name)) => job.run(name, &block::load(&model.checkpoint, name, &args, &job.device)?),
        _ => bail!("give either --layer or --block"),
    }
}

impl Args {
    /// The scheme to apply to the part `name`, which has these layers.
    fn scheme_for(&self, name: &str, layers: &[&Weights], device: &Device) -> Result<Option<Scheme>> {
        let has_plain = layers.iter().any(|weights| matches!(weights, Weights::Plain(_)));
        let has_f32 =
            layers.iter().any(|weights| matches!(weights, Weights::Plain(_)) && !weights.has_gpu_kernel());
        match self.quantize {
            None if has_f32 && device.kind() != DeviceKind::Cpu => {
                bail!(
                    "{name} is f32 and not quantised; add --quantize SCHEME, or --device cpu to run it as it is"
                )
            }
            Some(_) if !has_plain => {
                bail!("{name} is {} already; leave out --quantize", layers[0].format_name())
            }
            scheme => Ok(scheme),
        }
    }
}

struct Job<'a> {
    args: &'a Args,
    device: Device,
    x: Vec<f32>,
    /// x's type and shape in its file.
    dtype: Dtype,
    shape: &'a [usize],
}

impl Job<'_> {
    fn run(&self, name: &str, part: &impl Part) -> Result<()> {
        let Self { args, dtype, shape, .. } = *self;
        let ([n, k], name) = (part.shape(), printable(name));
        let Some(leading) = shape.strip_suffix(&[k]) else {
            bail!("{}: x has the shape {shape:?}, but {name} needs [..., {k}]", args.input.display());
        };
        let mut log = Log::default();
        log.line(format_args!("device: {}", self.device));
        log.line(part.heading(&name));

        let shape = [leading, &[n]].concat();
        let write = |bytes: &[u8]| write_tensor(&args.output, "y", dtype, &shape, bytes);
        match dtype {
            Dtype::F16 => write(cast_slice(&self.compute::<f16>(part, &mut log)?)),
            Dtype::BF16 => write(cast_slice(&self.compute::<bf16>(part, &mut log)?)),
            _ => {
                let y = self.compute::<bf16>(part, &mut log)?;
                write(cast_slice(&try_collect(y.len(), y.into_iter().map(f32::from))?))
            }
        }?;
        log.line(format_args!("wrote:  y, {dtype} {shape:?}, to {}", shown(&args.output)));
        log.finish()
    }

    fn compute<T: Half>(&self, part: &impl Part, log: &mut Log) -> Result<Vec<T>> {
        let x = try_collect(self.x.len(), self.x.iter().map(|&value| T::from_f32(value)))?;
        let [_, k] = part.shape();
        let m = x.len() / k;
        let (y, kernels) = part.forward(&self.device, &self.device.upload(&x, [m, k])?, m)?;
        // f16 has kernels of its own, which `describe` does not name.
        if T::DTYPE == DType::Bf16 {
            log.line(format_args!("kernel: {kernels}"));
        }
        let y = y.to_vec()?;
        if self.args.check {
            let expected = part.expected(Matrix::new(&x, [m, k])?)?;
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
