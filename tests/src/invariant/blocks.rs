//! Expert blocks, whose tiles depend on what the other tokens choose.

use anyhow::{Result, ensure};
use lowbit::harness::{Placement, check_moe, moe_for, run_moe};
use lowbit::{DType, Device, Moe};
use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op, Traffic};
use proptest::prelude::*;

use super::{differing_bytes, for_all, picks, rows, tensor_rows};
use crate::support::strategies::{placement, size};
use crate::support::{ALIGNED, Rig, base_seed};

tests!(everywhere together: [any_tokens_keep_their_bits, every_width_gives_the_same_bits]);

mod on_gpus {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [without_the_mode_bits_differ]);
}

/// The tokens that the reference checks.
const CHECKED_TOKENS: usize = 8;

/// A case, and its y in one batch.
struct Batch<'a> {
    device: &'a Device,
    case: MoeCase,
    block: Moe,
    y: Vec<u8>,
}

impl<'a> Batch<'a> {
    fn new(device: &'a Device, spec: &MoeSpec, invariant: bool) -> Result<Self> {
        let case = MoeCase::generate(spec)?;
        let block = moe_for(device, &case)?.batch_invariant(invariant);
        check_moe(device, &block, &case, ALIGNED, &case.expected_sample(CHECKED_TOKENS, usize::MAX)?)?;
        let y = run_moe(device, &block, &case, ALIGNED)?;
        Ok(Self { device, case, block, y })
    }

    /// How many of these tokens' bytes are not those that they got in the batch.
    fn differences(&self, picks: &[usize], placement: Placement) -> Result<usize> {
        let (mut case, [m, _]) = (self.case.clone(), self.case.output_shape());
        case.x = tensor_rows(&case.x, picks)?;
        case.c = case.c.map(|c| tensor_rows(&c, picks)).transpose()?;
        (case.ids, case.weights) = (rows(&case.ids, m, picks), rows(&case.weights, m, picks));
        Ok(differing_bytes(&run_moe(self.device, &self.block, &case, placement)?, &rows(&self.y, m, picks)))
    }

    fn check(&self, picks: &[usize], placement: Placement) -> Result<()> {
        let count = self.differences(picks, placement)?;
        ensure!(count == 0, "[{}] {count} bytes of {} tokens differ", self.case.spec, picks.len());
        Ok(())
    }
}

fn any_tokens_keep_their_bits(rig: &Rig) {
    let (cases, m) = rig.effort((2, 30), (20, 400));
    rig.each(Op::ALL, |device, &op| {
        let specs = (size(300), size(200), 2..=6usize, any::<u64>().no_shrink()).prop_map(
            |(hidden, width, experts, seed)| {
                MoeSpec::varied(op, [m, hidden.max(9), width], [experts, experts / 2], seed)
            },
        );
        for_all(cases, op as u64, (specs, [picks(m), picks(m)], placement()), |(spec, parts, placement)| {
            let batch = Batch::new(device, &spec, true)?;
            parts.iter().try_for_each(|picks| batch.check(picks, placement))
        })
    });
}

/// A shared expert takes every token, so M sets its tiles' width. f16 and an f32 y keep the most bits.
fn revealing(op: Op) -> MoeSpec {
    let mut spec = MoeSpec::new(op, [100, 512, 128], [3, 1], base_seed());
    (spec.family, spec.traffic, spec.x, spec.y) = (MoeFamily::Qwen2, Traffic::Router, DType::F16, DType::F32);
    spec.layers.iter_mut().for_each(|layer| layer.weight_type = DType::F16);
    spec
}

fn every_width_gives_the_same_bits(rig: &Rig) {
    rig.each(Op::ALL, |device, &op| {
        let batch = Batch::new(device, &revealing(op), true)?;
        [1, 13, 50].into_iter().try_for_each(|m| batch.check(&Vec::from_iter((40..40 + m).rev()), ALIGNED))
    });
}

/// Otherwise the tests above could not fail.
fn without_the_mode_bits_differ(rig: &Rig) {
    rig.each(&[Op::Int4], |device, &op| {
        let batch = Batch::new(device, &revealing(op), false)?;
        let counts = (40..48).map(|token| batch.differences(&[token], ALIGNED));
        ensure!(counts.sum::<Result<usize>>()? > 0, "no byte differs");
        Ok(())
    });
}
