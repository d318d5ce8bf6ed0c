//! The layers that `bench` and `tune` time: random ones of one shape, or a model's own.

mod blocks;
mod survey;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use lowbit::{Accumulation, Activation, DType, Device, Scheme, Weights};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};

use self::blocks::Block;
pub use self::survey::LeftOut;
use self::survey::{Source, Survey};
use crate::hub::Wanted;
use crate::model::{self, Model};
use crate::options::{op_parser, scheme_parser};

#[derive(clap::Args)]
pub struct Workload {
    #[arg(help = format!("{}. Its own layers are timed, one of each shape and format", model::HELP))]
    model: Option<PathBuf>,
    /// Only these operations
    #[arg(long, value_delimiter = ',', value_parser = op_parser())]
    op: Vec<Op>,
    /// Output channels; swiglu has this many rows in each of up and gate
    #[arg(long, default_value_t = 4096, conflicts_with = "model")]
    n: usize,
    /// Input channels
    #[arg(long, default_value_t = 4096, conflicts_with = "model")]
    k: usize,
    /// Quantises the layers of a MODEL that is not quantised yet
    #[arg(long, value_name = "SCHEME", value_parser = scheme_parser(), requires = "model")]
    quantize: Option<Scheme>,
    /// The type of x and y
    #[arg(long, value_enum, default_value_t = HalfType::Bf16)]
    dtype: HalfType,
    /// Gives ternary layers int8 x and FP8 layers e4m3 x, so that quantising x is not timed
    #[arg(long)]
    quantized_input: bool,
    /// Uses fast FP8 accumulation, and not promoted
    #[arg(long)]
    fast_accumulation: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum HalfType {
    F16,
    Bf16,
}

/// All that is to be timed, and what of a model is not.
pub struct Plan<'a> {
    options: &'a Workload,
    source: Option<Source>,
    pub subjects: Vec<Subject>,
    pub left_out: Vec<LeftOut>,
}

/// One layer to time.
pub struct Subject {
    pub op: Op,
    /// What it stands for in a model. Without that, its weights are random.
    pub origin: Option<Origin>,
}

pub struct Origin {
    /// The one that is timed.
    block: Block,
    /// The folded names of all that are like it, ready to print.
    pub layers: Vec<String>,
    /// Such as `gated; int4, groups of 128`.
    pub description: String,
}

impl Workload {
    pub fn plan(&self, device: &Device) -> Result<Plan<'_>> {
        let Some(given) = &self.model else {
            let ops = match &self.op[..] {
                [] => Op::ALL.to_vec(),
                chosen => chosen.to_vec(),
            };
            let subjects = ops.into_iter().map(|op| Subject { op, origin: None }).collect();
            return Ok(Plan { options: self, source: None, subjects, left_out: Vec::new() });
        };
        let checkpoint = Model::open(given, Wanted::Layers)?.checkpoint;
        match (checkpoint.method()?, self.quantize) {
            (None, None) if !self.op.contains(&Op::Plain) => {
                bail!("{} is not quantised; add --quantize SCHEME, or --op plain", given.display())
            }
            (Some(method), Some(_)) => bail!("{} is {method} already; leave out --quantize", given.display()),
            _ => {}
        }
        let source = Source { checkpoint, quantize: self.quantize };
        let Survey { subjects, left_out } = source.survey(device, &self.op)?;
        ensure!(
            !subjects.is_empty(),
            "{} has no layer to time{}",
            given.display(),
            left_out.last().map(|example| format!(" ({example})")).unwrap_or_default()
        );
        Ok(Plan { options: self, source: Some(source), subjects, left_out })
    }

    fn spec(&self, op: Op, shape: [usize; 3]) -> Spec {
        let mut spec = Spec::new(op, shape, Data::Real, 0);
        spec.y = match self.dtype {
            HalfType::F16 => DType::F16,
            HalfType::Bf16 => DType::Bf16,
        };
        spec.weight_type = spec.y;
        spec.x = match op {
            Op::Ternary if self.quantized_input => DType::I8,
            _ if op.needs_fp8() && self.quantized_input => DType::E4m3,
            _ => spec.y,
        };
        spec.accumulation = if self.fast_accumulation { Accumulation::Fast } else { Accumulation::Promoted };
        spec
    }
}

impl Plan<'_> {
    /// A call of the subject on `m` random tokens.
    pub fn case(&self, subject: &Subject, m: usize) -> Result<Case> {
        let (Some(source), Some(Origin { block, .. })) = (&self.source, &subject.origin) else {
            return Ok(Case::generate(&self.options.spec(subject.op, [m, self.options.n, self.options.k]))?);
        };
        let (up, gate) = source.load(block)?;
        let [n, k] = up[0].shape();
        // Only the tokens are wanted of the generated case, so it has one channel.
        let mut spec = self.options.spec(subject.op, [m, 1, k]);
        spec.x_scaling = up[0].activations().unwrap_or(spec.x_scaling);
        spec.gated = gate.is_some();
        if spec.gated {
            spec.activation =
                if subject.op == Op::Ternary { Activation::ReluSquared } else { Activation::Silu };
        }
        let mut case = Case::generate(&spec)?;
        case.spec.shape[1] = n;
        if block.routed {
            case.spec.grouping = Some(Grouping::PrefixSums(up.len()));
            case.routing = even_routing(m, up.len(), 0);
        }
        (case.weights, case.gate) = (up, gate);
        Ok(case)
    }
}

impl Subject {
    /// The line above its rows, if it is a model's.
    pub fn heading(&self) -> Option<String> {
        self.origin.as_ref().map(|origin| format!("{}: {}", self.title(), origin.description))
    }

    /// What an error calls it.
    pub fn title(&self) -> String {
        self.origin.as_ref().map_or_else(|| self.op.to_string(), |origin| origin.layers.join(", "))
    }
}

/// The prefix sums that spread `m` rows evenly over the experts, from expert `first` on.
/// With fewer rows than experts, each `first` below `experts / m` uses different experts.
pub fn even_routing(m: usize, experts: usize, first: usize) -> Vec<i32> {
    (0..=experts).map(|expert| (expert.saturating_sub(first) * m).div_ceil(experts).min(m) as i32).collect()
}

/// The matrices of a layer: one or a stack, and the gate of each.
type Matrices = (Vec<Weights>, Option<Vec<Weights>>);

#[cfg(test)]
mod tests {
    use super::even_routing;

    #[test]
    fn shifted_routings_hold_every_row_and_share_no_expert() {
        assert_eq!(even_routing(8, 4, 0), [0, 2, 4, 6, 8]);
        assert_eq!(even_routing(2, 7, 0), [0, 1, 1, 1, 2, 2, 2, 2]);
        assert_eq!(even_routing(2, 7, 2), [0, 0, 0, 1, 1, 1, 2, 2]);
    }
}
