//! A block's case on a device, with what it must give.

use anyhow::{Context, Result, ensure};
use lowbit::backend::{Division, ExpertPath, ExpertWay};
use lowbit::harness::{Placement, check_moe, moe_for, run_moe};
use lowbit::{ActivationScaling, DType, Device, Moe};
use lowbit_formats::cases::{MoeCase, MoeSpec, Op, Traffic};
use lowbit_formats::quantize::Granularity;
use lowbit_formats::reference::Expected;
use lowbit_kernels::catalog::{ExpertProduct, Method};
use lowbit_kernels::params::Number;

use crate::support::{ALIGNED, base_seed, maker_of};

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
    let (op, weight_type) = maker_of(kernel.format)?;
    let mut spec = routed(op, shape, experts_and_top_k);
    spec.x = if kernel.x == Number::F16 { DType::F16 } else { DType::Bf16 };
    spec.y = spec.x;
    for layer in &mut spec.layers {
        (layer.bias, layer.zero_points, layer.zeros) = (true, true, kernel.method == Method::Precise);
        layer.group_size = Some(if op == Op::W4a8 { 128 } else { kernel.run as usize });
        layer.weight_type = weight_type;
        if matches!(op, Op::Fp8 | Op::Fp8A16) {
            (layer.weight_scales, layer.x_scaling) = (Granularity::Block, ActivationScaling::Block);
        }
    }
    Ok(spec)
}

/// A description is for bf16 x, so for a kernel that takes f16 it names the twin, if the list has one.
pub fn check_description(described: &str, kernel: &ExpertProduct, list: &[ExpertProduct]) -> Result<()> {
    let x = if kernel.x == Number::F16 { Number::Bf16 } else { kernel.x };
    let twin = list.iter().find(|other| **other == ExpertProduct { name: other.name, x, ..*kernel });
    ensure!(twin.is_none_or(|twin| described.contains(&format!("{} ", twin.name))), "it runs as {described}");
    Ok(())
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
