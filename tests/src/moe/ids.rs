//! The caller's own choices, sound and not.

use anyhow::{Result, ensure};
use lowbit::launch::{ChoicesAt, MoeLaunch};
use lowbit::{Device, ExpertId, Moe, Tensor, bf16};
use lowbit_formats::cases::{MoeCase, MoeFamily, Op, Traffic};

use super::trial::{PATHS, Trial, routed};
use crate::support::{Rig, pairs};

tests!(everywhere together: [
    every_traffic_on_every_path,
    every_type_of_id_gives_the_same_bits,
    an_id_out_of_range_counts_as_none_and_is_reported,
    the_safe_api_names_an_id_that_is_out_of_range,
]);

mod graphs {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [one_graph_serves_any_routing]);
}

const M: usize = 5;
const HIDDEN: usize = 72;
const EXPERTS: usize = 6;
const TOP_K: usize = 3;

fn trial(device: &Device, traffic: Traffic) -> Result<Trial<'_>> {
    let mut spec = routed(Op::Int4, [M, HIDDEN, 24], [EXPERTS, TOP_K]);
    (spec.traffic, spec.family) = (traffic, MoeFamily::Qwen2);
    Trial::of(device, &spec)
}

/// A call's tensors, for the launch API.
struct Operands<I> {
    x: Tensor<bf16>,
    ids: Tensor<I>,
    weights: Tensor<f32>,
    y: Tensor<bf16>,
    workspace: Tensor<u8>,
}

impl<I: ExpertId> Operands<I> {
    fn new(device: &Device, block: &Moe, case: &MoeCase, ids: &[I]) -> Result<Self> {
        Ok(Self {
            x: device.upload(&bytemuck::pod_collect_to_vec(case.x.as_bytes()), [M, HIDDEN])?,
            ids: device.upload(ids, [M, TOP_K])?,
            weights: device.upload(&case.weights, [M, TOP_K])?,
            y: device.zeros([M, HIDDEN])?,
            workspace: device.zeros([block.workspace_bytes(M, TOP_K)?])?,
        })
    }

    fn launch(&self) -> MoeLaunch {
        MoeLaunch::new(M, self.x.operand(), self.y.operand(), self.x.stream().raw())
            .choices(ChoicesAt::new(self.ids.address(), I::DTYPE, self.weights.address(), TOP_K))
            .workspace(self.workspace.address(), self.workspace.shape()[0])
    }

    fn run(&self, block: &Moe) -> Result<Vec<bf16>> {
        // SAFETY: the tensors have these shapes, and outlive the work, which `to_vec` waits for.
        unsafe { block.launch(&self.launch()) }?;
        Ok(self.y.to_vec()?)
    }
}

fn every_traffic_on_every_path(rig: &Rig) {
    rig.each(Traffic::ALL, |device, &traffic| trial(device, traffic)?.check_paths());
    rig.each(&[()], |device, ()| {
        let mut case = trial(device, Traffic::Even)?.case;
        case.ids.fill(-1);
        Trial::new(device, case)?.check_paths()
    });
}

fn every_type_of_id_gives_the_same_bits(rig: &Rig) {
    fn output<I: ExpertId>(
        device: &Device,
        trial: &Trial,
        block: &Moe,
        id: fn(i32) -> I,
    ) -> Result<Vec<bf16>> {
        let operands = Operands::new(
            device,
            block,
            &trial.case,
            &Vec::from_iter(trial.case.ids.iter().map(|&own| id(own))),
        )?;
        Ok(block.forward_routed(&operands.x, &operands.ids, &operands.weights)?.to_vec()?)
    }
    rig.each(&PATHS, |device, &path| {
        let trial = trial(device, Traffic::Awkward)?;
        let block = trial.forced(path, None);
        let y = output(device, &trial, &block, |id| id)?;
        trial.expected.check(&y)?;
        ensure!(
            output(device, &trial, &block, i32::cast_unsigned)? == y
                && output(device, &trial, &block, i64::from)? == y
        );
        Ok(())
    });
}

fn an_id_out_of_range_counts_as_none_and_is_reported(rig: &Rig) {
    fn check<I: ExpertId + From<i32>>(device: &Device, trial: &Trial, block: &Moe, bad: I) -> Result<()> {
        let mut ids = Vec::from_iter(trial.case.ids.iter().map(|&id| I::from(id)));
        trial.expected.check(&Operands::new(device, block, &trial.case, &ids)?.run(block)?)?;
        ensure!(!block.take_routing_fault()?, "-1 was reported");
        ids[7] = bad;
        trial.expected.check(&Operands::new(device, block, &trial.case, &ids)?.run(block)?)?;
        ensure!(block.take_routing_fault()? && !block.take_routing_fault()?, "it was not reported once");
        Ok(())
    }
    let bad =
        [EXPERTS as i64, -2, i32::MIN.into(), i32::MAX.into(), u32::MAX.into(), 1 << 32, -1 << 32, i64::MIN];
    rig.each(&pairs(&bad, &PATHS), |device, &(bad, path)| {
        let mut case = trial(device, Traffic::Even)?.case;
        case.ids[7] = -1;
        let trial = Trial::new(device, case)?;
        let block = trial.forced(path, None);
        i32::try_from(bad).map_or(Ok(()), |bad| check(device, &trial, &block, bad))?;
        check(device, &trial, &block, bad)
    });
}

fn the_safe_api_names_an_id_that_is_out_of_range(rig: &Rig) {
    let device = rig.target().open();
    let Trial { mut case, block, .. } = trial(&device, Traffic::Even).unwrap();
    case.ids[7] = 6;
    let Operands { x, ids, weights, .. } = Operands::new(&device, &block, &case, &case.ids).unwrap();
    let message = block.forward_routed(&x, &ids, &weights).unwrap_err().to_string();
    assert!(
        ["expert id", "row 2", "column 1", "is 6"].iter().all(|part| message.contains(part)),
        "{message}"
    );
}

fn one_graph_serves_any_routing(rig: &Rig) {
    rig.each(&PATHS, |device, &path| {
        let first = trial(device, Traffic::Even)?;
        let block = first.forced(path, None);
        block.prepare(M, TOP_K)?;
        let mut operands = Operands::new(device, &block, &first.case, &first.case.ids)?;
        // SAFETY: the block and the tensors outlive the graph.
        let mut graph = device.stream().capture(|_| unsafe { block.launch(&operands.launch()) })?;
        for ids in [first.case.ids.clone(), vec![4; M * TOP_K], [-1, 0, 5].repeat(M)] {
            operands.ids.write(&ids)?;
            // SAFETY: as above, and `to_vec` waits for the work.
            unsafe { graph.replay() }?;
            let mut case = first.case.clone();
            case.ids = ids;
            case.expected()?.check(&operands.y.to_vec()?)?;
        }
        Ok(())
    });
}
