//! Layers, under every choice that the mode leaves the planner and the tuner.

use anyhow::{Result, ensure};
use lowbit::harness::{Placement, Staged, layer_for};
use lowbit::{Activation, ActivationScaling, DType, Device, Linear};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec, Tensor};
use lowbit_formats::op::Matrix;
use lowbit_formats::quantize::Granularity;
use proptest::prelude::*;

use super::{differing_bytes, for_all, picks, rows, tensor_rows};
use crate::support::strategies::{placement, size};
use crate::support::{ALIGNED, Rig, Trial, base_seed, cover, values_of};

tests!(everywhere together: [any_tokens_keep_their_bits, every_width_gives_the_same_bits]);

mod on_gpus {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [without_the_mode_bits_differ]);
}

mod with_fp8 {
    use super::*;
    tests!(everywhere together: [a_scale_for_all_of_x_is_refused]);
}

/// A case, and its y in one batch.
struct Batch<'a> {
    device: &'a Device,
    case: Case,
    layer: Linear,
    y: Vec<u8>,
}

impl<'a> Batch<'a> {
    fn new(device: &'a Device, spec: &Spec, invariant: bool) -> Result<Self> {
        let mut trial = Trial::of(device, spec)?;
        trial.layer = trial.layer.batch_invariant(invariant);
        let y = trial.check(ALIGNED, None)?.output()?;
        let Trial { case, layer, .. } = trial;
        Ok(Self { device, case, layer, y })
    }

    /// Rounding to 16 bits hides most changes of order. With y taken away, what is left is the sums' low bits.
    fn showing_low_bits(mut self) -> Result<Self> {
        let shape = self.case.output_shape();
        let y = values_of(Matrix::from_bytes(self.case.spec.y, &self.y, shape, shape[1])?);
        self.case.c = Some(Tensor::new(self.case.spec.y, shape, &y)?);
        self.layer = self.layer.beta(-1.0);
        self.y = self.run(&self.layer, &self.stage(&self.case, ALIGNED)?)?;
        Ok(self)
    }

    fn stage<'c>(&self, case: &'c Case, placement: Placement) -> Result<Staged<'c>> {
        Ok(Staged::new(self.device, case, placement, self.layer.workspace_bytes(case.output_shape()[0])?)?)
    }

    fn run(&self, layer: &Linear, staged: &Staged) -> Result<Vec<u8>> {
        // SAFETY: `staged` holds this layer's operands, and reading them back waits for the work.
        unsafe { layer.launch(&staged.launch(self.device.stream().raw())) }?;
        Ok(staged.output()?)
    }

    /// The case of only these tokens, which must be in order if there are experts.
    fn part(&self, picks: &[usize]) -> Result<Case> {
        let (mut case, [m, _]) = (self.case.clone(), self.case.output_shape());
        case.x = tensor_rows(&case.x, picks)?;
        case.c = case.c.map(|c| tensor_rows(&c, picks)).transpose()?;
        if case.x_scales.len() >= m {
            case.x_scales = rows(&case.x_scales, m, picks);
        }
        for sum in &mut case.routing {
            *sum = picks.partition_point(|&token| token < *sum as usize) as i32;
        }
        Ok(case)
    }

    /// The ways, of at most this many besides the planner's, in which these tokens get other bits than in the batch.
    fn differing_ways(&self, picks: &[usize], placement: Placement, most: usize) -> Result<Vec<String>> {
        let (case, expected) = (self.part(picks)?, rows(&self.y, self.case.output_shape()[0], picks));
        let choices =
            self.layer.choices(&self.stage(&case, placement)?.launch(self.device.stream().raw()))?;
        let forced =
            cover(&choices).into_iter().skip(1).take(most).map(|choice| self.layer.clone().force(choice));
        let mut ways = Vec::new();
        for layer in forced.chain([self.layer.clone()]) {
            let count = differing_bytes(&self.run(&layer, &self.stage(&case, placement)?)?, &expected);
            ways.extend((count > 0).then(|| format!("{count} bytes with {:?}", layer.describe(picks.len()))));
        }
        Ok(ways)
    }

    fn check(&self, picks: &[usize], placement: Placement, most: usize) -> Result<()> {
        let ways = self.differing_ways(picks, placement, most)?;
        ensure!(ways.is_empty(), "[{}] {} tokens differ: {ways:#?}", self.case.spec, picks.len());
        Ok(())
    }
}

fn spec(op: Op, m: usize) -> impl Strategy<Value = Spec> {
    // The long rows have their K halved.
    let shapes = prop_oneof![3 => (size(150), size(700)), 1 => (size(64), 4000..4300usize)];
    (shapes, any::<u64>().no_shrink(), any::<bool>()).prop_map(move |((n, k), seed, normed)| {
        let mut spec = Spec::varied(op, [m, n, k], Data::Real, seed);
        if spec.x_scaling == ActivationScaling::Tensor {
            spec.x_scaling = ActivationScaling::Token;
        }
        if let Some(Grouping::Counts(experts)) = spec.grouping {
            spec.grouping = Some(Grouping::PrefixSums(experts));
        }
        if normed { spec.normed() } else { spec }
    })
}

fn any_tokens_keep_their_bits(rig: &Rig) {
    let (cases, m, ways) = rig.effort((3, 70, 1), (30, 700, usize::MAX));
    rig.each(Op::ALL, |device, &op| {
        for_all(
            cases,
            op as u64,
            (spec(op, m), [picks(m), picks(m)], placement()),
            |(spec, parts, placement)| {
                let batch = Batch::new(device, &spec, true)?;
                parts.into_iter().try_for_each(|mut picks| {
                    if spec.grouping.is_some() {
                        picks.sort_unstable();
                    }
                    batch.check(&picks, placement, ways)
                })
            },
        )
    });
}

/// One form for each inner loop that a format has, with no activation to hide its sums.
fn forms(op: Op, shape: [usize; 3]) -> Vec<Spec> {
    let mut plain = Spec::new(op, shape, Data::Real, base_seed());
    (plain.gated, plain.activation) = (false, Activation::Identity);
    let with = |change: fn(&mut Spec)| {
        let mut spec = plain;
        change(&mut spec);
        spec
    };
    let precise = with(|spec| spec.scale_type = DType::F32);
    let split = with(|spec| (spec.x, spec.y, spec.scale_type) = (DType::Bf16, DType::Bf16, DType::F16));
    let fast = with(|spec| spec.accumulation = lowbit::Accumulation::Fast);
    let blocks =
        with(|spec| (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block));
    match op {
        Op::Int4 => vec![plain, precise, split, plain.normed()],
        Op::Fp8 => vec![plain, fast, blocks, plain.normed()],
        Op::Fp8A16 => vec![plain, blocks],
        Op::Sparse => vec![plain, fast],
        Op::Ternary => vec![plain, plain.normed()],
        Op::Swiglu => Vec::new(),
        _ => vec![plain],
    }
}

fn every_width_gives_the_same_bits(rig: &Rig) {
    // K whole, and then halved. The choices for many tokens include every narrower kernel.
    let shapes = [[200, 128, 256], [rig.effort(40, 200), 8, 4096]];
    let all = shapes.iter().flat_map(|&shape| Op::ALL.iter().copied().flat_map(move |op| forms(op, shape)));
    rig.each(&Vec::from_iter(all), |device, spec| {
        let (batch, m) = (Batch::new(device, spec, true)?.showing_low_bits()?, spec.shape[0]);
        batch.check(&Vec::from_iter((3..m).rev()), ALIGNED, usize::MAX)?;
        batch.check(&[m - 1, 0, 7], ALIGNED, usize::MAX)
    });
}

/// Otherwise the tests above could not fail.
fn without_the_mode_bits_differ(rig: &Rig) {
    rig.each(&[Op::Int4, Op::Nvfp4, Op::Plain], |device, &op| {
        let batch = Batch::new(device, &forms(op, [70, 128, 512])[0], false)?.showing_low_bits()?;
        ensure!(!batch.differing_ways(&[69, 3, 40], ALIGNED, usize::MAX)?.is_empty(), "no way differs");
        Ok(())
    });
}

fn a_scale_for_all_of_x_is_refused(rig: &Rig) {
    let device = rig.target().open();
    let case = Case::generate(&Spec::new(Op::Fp8, [1, 8, 64], Data::Real, 0)).unwrap();
    let layer = layer_for(&device, &case).unwrap().batch_invariant(true);
    let x = device.zeros::<lowbit::bf16>([2, 64]).unwrap();
    let error = layer.clone().activation_scaling(ActivationScaling::Tensor).forward(&x).unwrap_err();
    assert!(error.to_string().contains("cannot be batch-invariant"), "{error}");
    layer.activation_scaling(ActivationScaling::Static(0.5)).forward(&x).unwrap();
}
