//! The operands of a call, and those that are refused.

use anyhow::ensure;
use lowbit::launch::{ChoicesAt, MoeLaunch, Operand};
use lowbit::{DType, Moe, MoeInput, MoeWeights, bf16};
use lowbit_formats::cases::{MoeFamily, MoeSpec, Op};
use lowbit_formats::moe::Expert;

use super::trial::{PATHS, Trial, routed};
use crate::support::{ALIGNED, MISALIGNED, Rig, base_seed, pairs, values_of};

tests!(everywhere together: [
    every_type_of_y_and_c,
    c_may_be_y_itself,
    the_same_call_gives_the_same_bits,
    no_tokens_give_an_empty_y,
    a_workspace_serves_every_smaller_call,
    bad_calls_are_refused_by_name,
]);

fn every_type_of_y_and_c(rig: &Rig) {
    rig.each(
        &pairs(&[DType::F16, DType::Bf16, DType::F32], &[ALIGNED, MISALIGNED]),
        |device, &(y, placement)| {
            // A row has two stretches, and ends within a vector.
            let mut spec = routed(Op::Int8, [2, 1045, 8], [2, 2]);
            (spec.y, spec.c) = (y, true);
            let trial = Trial::of(device, &spec)?;
            trial.check(&trial.block, placement)
        },
    );
}

fn c_may_be_y_itself(rig: &Rig) {
    rig.each(&[()], |device, ()| {
        let mut spec = MoeSpec::new(Op::Int4, [3, 76, 24], [4, 2], base_seed());
        (spec.y, spec.c, spec.norm) = (DType::F32, true, true);
        let Trial { case, block, expected, .. } = Trial::of(device, &spec)?;
        let x = device.upload::<bf16>(&bytemuck::pod_collect_to_vec(case.x.as_bytes()), [3, 76])?;
        let y =
            device.upload(&Vec::from_iter(case.c.iter().flat_map(|c| values_of(c.as_matrix()))), [3, 76])?;
        expected.check(&block.forward_as::<f32>(MoeInput::new(&x).c(&y))?.to_vec()?)?;
        let workspace = device.zeros::<u8>([block.workspace_bytes(3, 2)?])?;
        let launch = MoeLaunch::new(3, x.operand(), y.operand(), device.stream().raw()).c(y.operand());
        // SAFETY: the tensors have these shapes, and outlive the work, which `to_vec` waits for.
        unsafe { block.launch(&launch.workspace(workspace.address(), workspace.shape()[0])) }?;
        expected.check(&y.to_vec()?)?;
        Ok(())
    });
}

/// A sort puts an expert's rows in another order each time.
fn the_same_call_gives_the_same_bits(rig: &Rig) {
    let (shape, repeats) = rig.effort(([40, 72, 24], 1), ([700, 520, 136], 20));
    rig.each(&pairs(Op::ALL, &PATHS[1..]), |device, &(op, path)| {
        let mut spec = MoeSpec::new(op, shape, [3, 2], base_seed());
        spec.family = MoeFamily::DeepSeekV3;
        let trial = Trial::of(device, &spec)?;
        let block = trial.forced(path, None);
        let first = trial.run(&block)?;
        for _ in 0..repeats {
            ensure!(trial.run(&block)? == first);
        }
        Ok(())
    });
}

fn no_tokens_give_an_empty_y(rig: &Rig) {
    let device = rig.target().open();
    let block = Trial::of(&device, &routed(Op::Int4, [1, 16, 8], [2, 1])).unwrap().block;
    let x = device.zeros::<bf16>([2, 0, 16]).unwrap();
    let (ids, weights) = (device.zeros::<i64>([0, 3]).unwrap(), device.zeros([0, 3]).unwrap());
    assert_eq!(block.forward(&x).unwrap().shape(), [2, 0, 16]);
    assert_eq!(block.forward_routed(&x, &ids, &weights).unwrap().shape(), [2, 0, 16]);
}

fn a_workspace_serves_every_smaller_call(rig: &Rig) {
    let device = rig.target().open();
    let mut spec = routed(Op::Ternary, [1, 136, 72], [4, 2]);
    (spec.family, spec.shared_width) = (MoeFamily::Qwen2, 600);
    let block = Trial::of(&device, &spec).unwrap().block;
    let sizes = (0..300).chain([21_845, 21_846, 1 << 24]).map(|m| block.workspace_bytes(m, 2).unwrap());
    assert!(sizes.is_sorted());
}

fn bad_calls_are_refused_by_name(rig: &Rig) {
    let device = rig.target().open();
    let Trial { case, block, .. } = Trial::of(&device, &routed(Op::Int4, [1, 16, 8], [2, 1])).unwrap();
    let refuses = |result: lowbit::Result<()>, cause: &str| {
        let message = result.expect_err(cause).to_string();
        assert!(message.contains(cause), "`{message}` does not say `{cause}`");
    };
    let zeros = |shape: [usize; 2]| device.zeros::<bf16>(shape).unwrap();
    let (x, y) = (zeros([2, 16]), zeros([2, 16]));
    let routed = |ids: [usize; 2], weights: [usize; 2]| {
        block.forward_routed(&x, &device.zeros::<i32>(ids)?, &device.zeros(weights)?).map(drop)
    };
    refuses(block.forward(&zeros([2, 15])).map(drop), "hidden size, 16");
    refuses(routed([3, 1], [3, 1]), "expert ids has the shape [3, 1]");
    refuses(routed([2, 1], [2, 2]), "expert weights has the shape [2, 2]");
    refuses(routed([2, 0], [2, 0]), "top_k");
    refuses(block.clone().beta(1.0).forward(&x).map(drop), "needs c");
    refuses(block.clone().beta(f32::NAN).forward(&x).map(drop), "must be finite");
    refuses(block.forward_as::<lowbit::E4m3>(&x).map(drop), "y is e4m3");
    refuses(block.clone().rms_norm(&[1.0; 15], 1e-6).map(drop), "the norm's weight");
    let routerless = MoeWeights::new(vec![Expert::clone(&case.block.expert(0).unwrap())]).unwrap();
    refuses(Moe::new(&device, &routerless).unwrap().forward(&x).map(drop), "no router");

    let workspace = device.zeros::<u8>([block.workspace_bytes(2, 1).unwrap()]).unwrap();
    let bare = MoeLaunch::new(2, x.operand(), y.operand(), device.stream().raw());
    let sound = bare.workspace(workspace.address(), workspace.shape()[0]);
    // SAFETY: each launch is refused before anything is read or written.
    let launch = |launch: MoeLaunch| unsafe { block.launch(&launch) };
    let choices = |ids, dtype| sound.choices(ChoicesAt::new(ids, dtype, x.address(), 1));
    refuses(launch(choices(x.address(), DType::F32)), "must be i32, u32 or i64");
    refuses(launch(choices(x.address() + 4, DType::I64)), "a multiple of 8");
    refuses(launch(choices(y.address(), DType::I32)), "y overlaps the expert ids");
    let mut in_place = sound;
    in_place.y = Operand { address: x.address(), ..y.operand() };
    refuses(launch(in_place), "y overlaps x");
    if device.gpu().is_some() {
        refuses(launch(bare), "the workspace has 0 bytes");
    }
}
