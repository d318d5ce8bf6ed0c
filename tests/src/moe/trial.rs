//! A block's case on a device, with what it must give.

use anyhow::{Context, Result};
use lowbit::backend::{Division, ExpertPath, ExpertWay};
use lowbit::harness::{Placement, check_moe, moe_for, run_moe};
use lowbit::{ActivationScaling, DType, Device, Moe};
use lowbit_formats::cases::{MoeCase, MoeSpec, Op, Traffic};
use lowbit_formats::quantize::Granularity;
use lowbit_formats::reference::Expected;
use lowbit_kernels::catalog::{ExpertProduct, Method, formats};
use lowbit_kernels::params::Number;

use crate::support::{ALIGNED, base_seed};

pub const PATHS: [ExpertPath; 5] =
    [ExpertPath::Whole, ExpertPath::Direct, ExpertPath::Narrow, ExpertPath::Wide, ExpertPath::Queued];

/// The tokens whose rows are checked, which bounds the reference's time.
const CHECKED_TOKENS: usize = 96;

pub fn divisions() -> Vec<Division> {
    (0..=3)
        .flat_map(|k_shift| (0..=3 - k_shift).map(move |row_shift| Division { row_shift, k_shift }))
        .collect()
}

/// An ordinary block, whose experts the caller chooses.
pub fn routed(op: Op, shape: [usize; 3], experts_and_top_k: [usize; 2]) -> MoeSpec {
    let mut spec = MoeSpec::new(op, shape, experts_and_top_k, base_seed());
    spec.traffic = Traffic::Even;
    spec
}

/// A block that runs this kernel, on a path that has its tiles.
pub fn block_for(
    kernel: &ExpertProduct,
    shape: [usize; 3],
    experts_and_top_k: [usize; 2],
) -> Result<MoeSpec> {
    let ops = [
        (formats::INT4, Op::Int4),
        (formats::INT8, Op::Int8),
        (formats::MXFP4, Op::Mxfp4),
        (formats::NVFP4, Op::Nvfp4),
        (formats::TERNARY, Op::Ternary),
        (formats::FP8, Op::Fp8),
        (formats::SPARSE_FP8, Op::Sparse),
    ];
    let (_, op) = ops
        .into_iter()
        .find(|(format, _)| *format == kernel.format)
        .context("no operation has this format")?;
    let mut spec = routed(op, shape, experts_and_top_k);
    spec.x = if kernel.x == Number::F16 { DType::F16 } else { DType::Bf16 };
    spec.y = spec.x;
    for layer in &mut spec.layers {
        (layer.bias, layer.zero_points, layer.zeros) = (true, true, kernel.method == Method::Precise);
        layer.group_size = Some(kernel.run as usize);
        if op == Op::Fp8 {
            (layer.weight_scales, layer.x_scaling) = (Granularity::Block, ActivationScaling::Block);
        }
    }
    Ok(spec)
}

pub struct Trial<'a> {
    device: &'a Device,
    pub case: MoeCase,
    pub block: Moe,
    pub expected: Expected,
}

impl<'a> Trial<'a> {
    pub fn of(device: &'a Device, spec: &MoeSpec) -> Result<Self> {
        Self::new(device, MoeCase::generate(spec)?)
    }

    pub fn new(device: &'a Device, case: MoeCase) -> Result<Self> {
        let expected = case.expected_sample(CHECKED_TOKENS, usize::MAX)?;
        Ok(Self { device, block: moe_for(device, &case)?, case, expected })
    }

    /// The CPU has only one way, and takes that.
    pub fn forced(&self, path: ExpertPath, division: Option<Division>) -> Moe {
        let block = self.block.clone();
        if self.device.gpu().is_some() { block.force(ExpertWay { path, division }) } else { block }
    }

    pub fn check(&self, block: &Moe, placement: Placement) -> Result<()> {
        let context = || {
            format!(
                "{}, as {:?}",
                self.case.spec,
                block.describe(self.case.spec.shape[0], self.case.spec.top_k)
            )
        };
        check_moe(self.device, block, &self.case, placement, &self.expected).with_context(context).map(drop)
    }

    pub fn check_paths(&self) -> Result<()> {
        PATHS.into_iter().try_for_each(|path| self.check(&self.forced(path, None), ALIGNED))
    }

    /// y's bytes, unchecked.
    pub fn run(&self, block: &Moe) -> Result<Vec<u8>> {
        Ok(run_moe(self.device, block, &self.case, ALIGNED)?)
    }
}
