//! The decode products: every way to deal out strips and spans, and the work that they do in place of a prologue.

use anyhow::{Result, ensure};
use lowbit::gemm::Choice;
use lowbit::{DType, Device};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_kernels::catalog::Skeleton;
use lowbit_kernels::layout::TILE_ROWS;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{ALIGNED, Memory, Rig, Trial, base_seed, cover, is_hopper, pairs, set_x};

tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [
    every_count_of_strips,
    every_count_of_spans,
    every_count_of_tokens_is_weighed_and_gathered,
    one_token_needs_no_prologue,
    a_norm_leaves_the_weights_of_f16_x_their_precision,
]);

const OPS: [Op; 2] = [Op::Int4, Op::Int8];

fn is_decode(choice: &Choice) -> bool {
    matches!(choice.product().skeleton, Skeleton::Decode(_))
}

fn sm_count(device: &Device) -> usize {
    device.gpu().expect("these tests have a card").facts().sm_count as usize
}

/// Random options. Hopper has no decode product for weights that must be scaled one by one.
fn varied(device: &Device, op: Op, shape: [usize; 3], data: Data, seed: u64) -> Spec {
    let mut spec = Spec::varied(op, shape, data, seed);
    if is_hopper(device) {
        (spec.zeros, spec.scale_type) = (false, DType::F16);
    }
    spec
}

/// Runs the decode choices whose descriptions have these words: on a GPU all, and elsewhere each setting once.
fn check_choices(runs_all: bool, trial: &Trial, words: &str) -> Result<()> {
    let mut choices = trial.choices(ALIGNED)?;
    choices.retain(|choice| is_decode(choice) && choice.to_string().ends_with(words));
    ensure!(!choices.is_empty(), "[{}] has no decode choice that ends with {words:?}", trial.case.spec);
    let picked = if runs_all { choices } else { cover(&choices) };
    picked.into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
}

/// From idle blocks, through each place at which a block can cut a row tile, to more blocks than SMs.
fn every_count_of_strips(rig: &Rig) {
    let runs_all = rig.effort(false, true);
    rig.each(&[0, 1, 2, 3, 5, 7, 10, 13, 19, 27, 35], |device, &strips_of_a_block| {
        let seed = base_seed() + strips_of_a_block as u64;
        let rng = &mut SmallRng::seed_from_u64(seed);
        let n = 16 * strips_of_a_block * sm_count(device) + rng.random_range(1..=TILE_ROWS as usize);
        let shape = [rng.random_range(1..=8), n, rng.random_range(300..=700)];
        let trial =
            Trial::of(device, &varied(device, OPS[rng.random_range(0..2)], shape, Data::Exact, seed))?;
        check_choices(runs_all, &trial, "")
    });
}

/// From warps with no span, through halves that differ, to a ring that wraps.
fn every_count_of_spans(rig: &Rig) {
    let runs_all = rig.effort(false, true);
    let ks = [8, 72, 136, 392, 1032, 2184, rig.effort(4232, 20616)];
    rig.each(&pairs(&OPS, &ks), |device, &(op, k)| {
        let mut spec = varied(device, op, [2, 72, k], Data::Exact, base_seed() + k as u64);
        spec.act_order = false;
        check_choices(runs_all, &Trial::of(device, &spec)?, "")
    });
}

/// A loading thread has from no tokens to four, by M and the turns.
fn every_count_of_tokens_is_weighed_and_gathered(rig: &Rig) {
    let runs_all = rig.effort(false, true);
    let tokens = if rig.target().is_hopper() { &[1, 2, 3, 5, 8][..] } else { &[1, 3, 8, 9, 16] };
    let ways = [(true, false, " normalizes"), (false, true, " gathers"), (true, true, " normalizes gathers")];
    rig.each(&pairs(tokens, &ways), |device, &(m, (norm, act_order, words))| {
        let seed = base_seed() + m as u64;
        let data = if norm { Data::Real } else { Data::Exact };
        let mut spec = varied(device, OPS[m % 2], [m, 72, 1160], data, seed);
        // Only a norm's factors can carry an `act_scale` into the product.
        (spec.norm, spec.act_order, spec.act_scale) = (norm, act_order, norm);
        spec.group_size = Some(32 << (seed % 3));
        if spec.x == DType::F16 {
            (spec.zeros, spec.scale_type) = (false, DType::F16);
        }
        check_choices(runs_all, &Trial::of(device, &spec)?, words)
    });
}

/// A prologue would write its copy of x to the workspace.
fn one_token_needs_no_prologue(rig: &Rig) {
    let ways = [(true, false), (false, true), (true, true)];
    rig.each(
        &pairs(&OPS, &pairs(&[DType::F16, DType::Bf16], &ways)),
        |device, &(op, (x, (norm, act_order)))| {
            let mut spec = Spec::new(op, [1, 32 * sm_count(device), 1024], Data::Real, base_seed());
            (spec.x, spec.y, spec.norm, spec.act_order, spec.group_size) = (x, x, norm, act_order, Some(128));
            let trial = Trial::of(device, &spec)?;
            let untouched = vec![0xa5; trial.layer.workspace_bytes(1)?];
            let (staged, workspace) = (trial.stage(ALIGNED)?, Memory::holding(device, &untouched)?);
            let launch = staged.launch(device.stream().raw()).workspace(workspace.address(), untouched.len());
            // SAFETY: `staged` holds this layer's operands, and the check waits for the stream.
            unsafe { trial.layer.launch(&launch) }?;
            staged.check(&trial.expected)?;
            ensure!(workspace.read(0, untouched.len())? == untouched, "a prologue ran");
            Ok(())
        },
    );
}

/// With one value in a token, each output is one product, whose errors nothing averages out.
fn a_norm_leaves_the_weights_of_f16_x_their_precision(rig: &Rig) {
    rig.each(&pairs(&OPS, &[false, true]), |device, &(op, act_order)| {
        let mut spec = Spec::new(op, [8, 328, 256], Data::Real, base_seed()).normed();
        (spec.x, spec.y, spec.zeros, spec.act_order) = (DType::F16, DType::F16, true, act_order);
        spec.group_size = Some(64);
        let mut case = Case::generate(&spec)?;
        set_x(&mut case, |token, column| if column == 31 * token { 1.37 + token as f32 } else { 0.0 })?;
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}
