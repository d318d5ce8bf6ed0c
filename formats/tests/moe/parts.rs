//! The parts of a block add up to the whole.

use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op};
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::quantize::Granularity;
use lowbit_formats::reference::MoeReference;
use lowbit_formats::{ActivationScaling, DType};
use proptest::prelude::*;

use crate::model::assert_error;
use crate::{generate, ordinary, relative_error, run, seeded, specs};

/// Each part is checked against its own reference on the way. Only the first takes the residual.
fn sum_of(case: &MoeCase, parts: &[MoeWeights]) -> Vec<f32> {
    let mut sum = vec![0.0; case.output_shape().iter().product()];
    for (rank, part) in parts.iter().enumerate() {
        let mut operation = case.operation();
        (operation.block, operation.beta) = (part, if rank == 0 { case.beta } else { 0.0 });
        let y = run(&operation);
        // No token may have chosen this part's experts.
        MoeReference::new(&operation, DType::F32).run().unwrap().allow_all_zero().check(&y).unwrap();
        sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += y);
    }
    sum
}

fn shared_widths(parts: &[MoeWeights]) -> Vec<Option<usize>> {
    parts.iter().map(|part| Some(part.shared_expert()?.expert().width())).collect()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn ranges_of_experts_add_up(mut spec in specs(), cut in any::<prop::sample::Index>()) {
        spec.experts += 1;
        spec.shape[1] += 8;
        spec.shape[2] += 8;
        let (case, cut) = (generate(&spec), 1 + cut.index(spec.experts - 1));
        let parts = [0..cut, cut..spec.experts].map(|ids| case.block.slice_experts(ids).unwrap().load().unwrap());
        prop_assert!(relative_error(&sum_of(&case, &parts), &run(&case.operation())) < 1e-6, "{}", spec);
    }

    /// Down's input is scaled by block, or not at all, so that cutting it changes no code.
    #[test]
    fn slices_of_the_width_and_of_the_experts_add_up(mut spec in specs(), cut in 1..300usize) {
        spec.experts += 1;
        spec.shape[1] += 8;
        spec.shape[2] += cut + 128;
        let down = &mut spec.layers[2];
        let unit = match down.op {
            Op::Int4 | Op::Int8 => 1,
            _ => {
                (down.op, down.weight_scales, down.x_scaling) = (Op::Fp8, Granularity::Block, ActivationScaling::Block);
                128
            }
        };
        let (case, cut) = (generate(&spec), cut.next_multiple_of(unit));
        let slices = [0..cut, cut..spec.shape[2]].map(|columns| case.block.slice_width(columns).unwrap());
        let ranges = |slice: &MoeWeights<'static>| [0..1, 1..spec.experts].map(|ids| slice.slice_experts(ids).unwrap());
        let parts = Vec::from_iter(slices.iter().flat_map(ranges));
        prop_assert!(relative_error(&sum_of(&case, &parts), &run(&case.operation())) < 1e-5, "{}", spec);
    }
}

#[test]
fn slices_that_scale_their_own_columns_stay_within_the_wholes_bound() {
    for op in [Op::Ternary, Op::Fp8, Op::Sparse] {
        let mut spec = ordinary(op);
        (spec.family, spec.y) = (MoeFamily::DeepSeekV3, DType::F32);
        let case = generate(&spec);
        let parts = [0..20, 20..64].map(|columns| case.block.slice_width(columns).unwrap());
        case.expected().unwrap().check(&sum_of(&case, &parts)).unwrap();
    }
}

fn block_fp8(shared_width: usize) -> MoeCase {
    let mut spec = MoeSpec::new(Op::Fp8, [2, 16, 512], [4, 2], 1);
    spec.layers[2].weight_scales = Granularity::Block;
    (spec.family, spec.shared_width) = (MoeFamily::Qwen2, shared_width);
    generate(&spec)
}

#[test]
fn the_shared_expert_is_dealt_out_once() {
    let quarters =
        |case: &MoeCase| [0, 128, 256, 384].map(|at| case.block.slice_width(at..at + 128).unwrap());
    assert_eq!(shared_widths(&quarters(&block_fp8(1024))), [Some(256); 4]);
    assert_eq!(shared_widths(&quarters(&block_fp8(300))), [None, Some(128), None, Some(172)]);

    let block = block_fp8(64).block;
    let [first, second] = [0..2, 2..4].map(|ids| block.slice_experts(ids).unwrap());
    let parts = [(&first, 0..1), (&first, 1..2), (&second, 2..3), (&second, 3..4)];
    let parts = parts.map(|(half, ids)| half.slice_experts(ids).unwrap());
    assert_eq!(shared_widths(&parts), [Some(64), None, None, None]);
    assert_eq!((second.expert_count(), second.held_experts()), (4, 2..4));
    assert_eq!(second.load().unwrap().expert(3), block.expert(3));
}

#[test]
fn a_cut_that_cannot_be_made_is_refused() {
    let block = block_fp8(512).block;
    assert_error(block.slice_width(0..64), &["multiples of 128"]);
    assert_error(block.slice_width(0..640), &["0..640", "inner width", "0..512"]);
    assert_error(block.slice_width(128..128), &["non-empty"]);
    assert_error(block.slice_experts(3..5), &["3..5", "experts", "0..4"]);
    let half = block.slice_experts(2..4).unwrap();
    assert_error(half.slice_experts(0..2), &["within 2..4"]);
    assert_error(half.expert(1), &["expert 1", "2..4"]);
}
