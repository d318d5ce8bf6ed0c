//! Blocks whose experts differ, parts of blocks, and what loading takes.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use lowbit::{ActivationScaling, DType, Device, Moe, MoeWeights, PlainWeights};
use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op, Traffic};
use lowbit_formats::moe::Expert;
use lowbit_formats::op::Matrix;
use lowbit_formats::pack::pack;

use super::trial::{Trial, routed};
use crate::support::{Rig, pairs, values_of};

tests!(everywhere together: [
    experts_may_differ_in_form,
    gate_and_up_may_differ_in_format,
    the_parts_add_up_to_the_whole,
    an_expert_that_cannot_be_read_fails_the_load,
]);

mod fp8 {
    use super::*;
    tests!(everywhere together: [experts_may_differ_in_static_scale]);
}

mod on_a_card {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [
        loading_takes_little_more_than_the_packed_weights,
        experts_with_no_kernel_are_refused,
    ]);
}

/// The case, with each expert from the block whose spec `edit` has changed for it.
fn mixed(spec: &MoeSpec, edit: impl Fn(usize, &mut MoeSpec)) -> Result<MoeCase> {
    let expert = |id: usize| -> Result<Expert> {
        let mut own = *spec;
        edit(id, &mut own);
        Ok(Expert::clone(&*MoeCase::generate(&own)?.block.expert(id)?))
    };
    let mut case = MoeCase::generate(spec)?;
    let block = MoeWeights::new((0..spec.experts).map(expert).collect::<Result<_>>()?)?;
    case.block = case
        .block
        .shared_expert()
        .into_iter()
        .try_fold(block, |block, shared| block.with_shared(shared.clone()))?;
    Ok(case)
}

fn experts_may_differ_in_form(rig: &Rig) {
    rig.each(&[MoeFamily::Mixtral, MoeFamily::DeepSeekV3], |device, &family| {
        let mut spec = routed(Op::Int4, [9, 136, 72], [7, 3]);
        (spec.family, spec.norm) = (family, true);
        let case = mixed(&spec, |id, own| match id {
            0 | 4 => own.layers[2].op = Op::Int8,
            2 => own.layers.iter_mut().for_each(|layer| layer.act_order = true),
            // Only the values of its scales differ, so it shares a stack with 1 and 6.
            3 => own.layers.iter_mut().for_each(|layer| layer.scale_type = DType::F16),
            5 => own.layers[0].op = Op::Ternary,
            _ => {}
        })?;
        Trial::new(device, case)?.check_paths()
    });
}

fn experts_may_differ_in_static_scale(rig: &Rig) {
    rig.each(&[Op::Fp8, Op::Sparse], |device, &op| {
        // The smaller scales saturate, so the wrong one would show.
        let scaling = |id: usize| ActivationScaling::Static([0.05, 0.002, 0.0007][id]);
        let case = mixed(&routed(op, [5, 136, 72], [3, 2]), |id, own| {
            own.layers.iter_mut().for_each(|layer| layer.x_scaling = scaling(id));
        })?;
        Trial::new(device, case)?.check_paths()
    });
}

fn gate_and_up_may_differ_in_format(rig: &Rig) {
    rig.each(&pairs(Op::ALL, &[MoeFamily::Mixtral, MoeFamily::GptOss]), |device, &(op, family)| {
        let mut spec = routed(op, [11, 136, 75], [2, 2]);
        spec.family = family;
        spec.layers[1].op = if op == Op::Int4 { Op::Int8 } else { Op::Int4 };
        spec.layers.iter_mut().for_each(|layer| layer.bias = true);
        Trial::of(device, &spec)?.check_paths()
    });
}

fn the_parts_add_up_to_the_whole(rig: &Rig) {
    rig.each(&pairs(&[false, true], &[Traffic::Router, Traffic::Awkward]), |device, &(by_width, traffic)| {
        let mut spec = routed(Op::Int4, [7, 72, 256], [6, 2]);
        (spec.family, spec.traffic, spec.y) = (MoeFamily::Qwen2, traffic, DType::F32);
        let whole = MoeCase::generate(&spec)?;
        let parts = match by_width {
            true => [0..128, 128..256].map(|columns| whole.block.slice_width(columns)),
            false => [0..2, 2..6].map(|ids| whole.block.slice_experts(ids)),
        };
        let mut sums = vec![0f32; 7 * 72];
        for part in parts {
            let mut case = whole.clone();
            case.block = part?;
            let trial = Trial::new(device, case)?;
            trial.check_paths()?;
            let y = values_of(Matrix::from_bytes(DType::F32, &trial.run(&trial.block)?, [7, 72], 72)?);
            sums.iter_mut().zip(y).for_each(|(sum, value)| *sum += value);
        }
        whole.expected()?.check(&sums)?;
        Ok(())
    });
}

/// The block, which reads each expert through `read` first.
fn lazy<'a>(
    block: &'a MoeWeights,
    read: impl Fn(usize) -> lowbit_formats::Result<()> + Send + Sync + 'a,
) -> Result<MoeWeights<'a>> {
    let sizes = [block.expert_count(), block.hidden_size(), block.width()];
    Ok(MoeWeights::lazy(sizes, move |id| read(id).and_then(|()| Ok(Expert::clone(&*block.expert(id)?))))?)
}

fn an_expert_that_cannot_be_read_fails_the_load(rig: &Rig) {
    let case = MoeCase::generate(&routed(Op::Int4, [1, 64, 32], [4, 1])).unwrap();
    let read =
        |id| if id == 2 { Err(lowbit_formats::Error::Invalid("expert 2 is damaged".into())) } else { Ok(()) };
    let error = Moe::new(&rig.target().open(), &lazy(&case.block, read).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "expert 2 is damaged");
}

fn loading_takes_little_more_than_the_packed_weights(rig: &Rig) {
    rig.each(Op::ALL, |device: &Device, &op| {
        let case = MoeCase::generate(&routed(op, [1, 512, 256], [8, 2]))?;
        let reads = AtomicUsize::new(0);
        let count = |_| {
            reads.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        let bytes = Moe::new(device, &lazy(&case.block, count)?)?.device_bytes();
        let expert = case.block.expert(0)?;
        let mut packed_bytes = 0;
        for weights in [expert.gate(), expert.up(), expert.down()] {
            let packed = pack(std::slice::from_ref(weights), None)?;
            packed_bytes += 8 * (packed.codes.len() + packed.records.len() + packed.channel_bytes().len());
        }
        ensure!(
            (packed_bytes..packed_bytes * 101 / 100).contains(&bytes),
            "{bytes} bytes, for {packed_bytes} packed"
        );
        // The first is read twice, to learn the form.
        ensure!(reads.into_inner() == 9);
        Ok(())
    });
}

fn experts_with_no_kernel_are_refused(rig: &Rig) {
    let device = rig.target().open();
    let plain = || PlainWeights::new([8, 8], vec![1f32; 64]).unwrap().into();
    let block = MoeWeights::new(vec![Expert::new(plain(), plain(), plain()).unwrap()]).unwrap();
    assert!(Moe::new(&device, &block).unwrap_err().to_string().contains("not quantised"));
}
