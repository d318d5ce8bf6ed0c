//! Every kernel that ships, under each kind of split that it has.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use lowbit::gemm::Choice;
use lowbit::{Accumulation, ActivationScaling, DType, Device};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::quantize::Granularity;
use lowbit_kernels::catalog::{Method, OTHERS, PRODUCTS, Product};
use lowbit_kernels::layout::{Codes, STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::Number;

use crate::support::{ALIGNED, IntParts, MISALIGNED, Rig, Trial, base_seed, cover, edit_ints};

/// `I/N` runs only the I-th of N shares of the kernels, counting from 0.
const SHARD_VARIABLE: &str = "LOWBIT_TEST_SHARD";

mod products {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [int4, int8, ternary, preparers]);
}

mod fp8_products {
    use super::*;
    tests!([emulator, cuda] together: [fp8, sparse]);
}

mod sanitize {
    use super::*;
    tests!([cuda, cuda_sm80] together: [every_kernel_briefly]);
}

/// A way to divide the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Split {
    /// K across a block's warpgroups, or warps.
    Turns,
    /// K across a cluster.
    Slices,
    /// Blocks that share their loads of x.
    Sharing,
    /// x quantised inside the product.
    Quantizes,
    /// No split of K, and so many tiles that each block takes several, and its ring wraps.
    Persistent,
}

impl Split {
    const ALL: [Self; 5] = [Self::Turns, Self::Slices, Self::Sharing, Self::Quantizes, Self::Persistent];

    fn describes(self, choice: &Choice) -> bool {
        match self {
            Self::Turns => setting(choice, "turns") > 1,
            Self::Slices => setting(choice, "slices") > 1,
            Self::Sharing => setting(choice, "sharing") > 1,
            Self::Quantizes => choice.to_string().contains(" quantizes"),
            Self::Persistent => !Self::Turns.describes(choice) && !Self::Slices.describes(choice),
        }
    }

    fn is_due(self, product: &Product) -> bool {
        match self {
            Self::Turns | Self::Persistent => true,
            Self::Slices | Self::Sharing => product.hopper,
            Self::Quantizes => product.hopper && product.x == Number::Byte,
        }
    }
}

/// The number after `key=` in a choice's description, or 1 if it has no such setting.
pub fn setting(choice: &Choice, key: &str) -> u32 {
    let value = |word: &str| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok();
    choice.to_string().split(' ').find_map(value).unwrap_or(1)
}

/// How much to run of each kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    /// One choice of each split.
    Brief,
    /// Each value of each setting, on real data too.
    Full,
}

/// An exact case that this kernel can run. Its seed picks the other options.
pub fn case_for(product: &Product, shape: [usize; 3], data: Data, seed: u64, half_x: bool) -> Result<Case> {
    let op = match product.codes {
        Codes::Int4 => Op::Int4,
        Codes::Int8 => Op::Int8,
        Codes::Ternary => Op::Ternary,
        Codes::Fp8 if seed.is_multiple_of(3) => Op::Swiglu,
        Codes::Fp8 => Op::Fp8,
        Codes::SparseFp8 => Op::Sparse,
    };
    let mut spec = Spec::varied(op, shape, data, seed);
    (spec.grouping, spec.accumulation) = (None, Accumulation::Promoted);
    if product.x != Number::Byte {
        spec.x = if product.x == Number::F16 { DType::F16 } else { DType::Bf16 };
        (spec.y, spec.scale_type) = (spec.x, spec.x);
    } else if half_x {
        (spec.x, spec.x_scaling) =
            (if spec.x == DType::F16 { spec.x } else { DType::Bf16 }, ActivationScaling::Token);
    }
    if op != Op::Ternary && spec.weight_scales == Granularity::Block {
        (spec.weight_scales, spec.x_scaling) = (Granularity::Channel, ActivationScaling::Token);
    }
    match product.method {
        // The packer may give act-order smaller groups, which need less padding.
        Method::Summed => {
            (spec.group_size, spec.zeros, spec.act_order) = (spec.group_size.map(|_| 128), false, false)
        }
        Method::Wide => spec.group_size = spec.group_size.or(Some(128)),
        Method::Fast => spec.accumulation = Accumulation::Fast,
        Method::BlockScaled | Method::Swapped => {
            (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block)
        }
        // Real addends may be too small to be exact in x's type beside their row's scales.
        Method::Native => spec.zeros &= data == Data::Exact,
        Method::Promoted => {}
    }

    let mut case = Case::generate(&spec)?;
    if product.method == Method::Wide {
        // One scale that no 16-bit type holds calls for this kernel. Its weights are zero, so sums stay exact.
        edit_ints(&mut case, |row, IntParts { codes, scales, zero_points, top }| {
            if row == 37 {
                codes.fill(top / 2 + 1);
                zero_points.fill(top / 2 + 1);
                scales[0] *= 1.0001;
            }
        })?;
    }
    Ok(case)
}

/// The first of a few seeds' cases for which this kernel has choices that `wanted` accepts, and those choices.
fn offered<'a>(
    device: &'a Device,
    product: &Product,
    seed: u64,
    case: impl Fn(u64) -> Result<Case>,
    wanted: impl Fn(&Choice) -> bool,
) -> Result<Option<(Trial<'a>, Vec<Choice>)>> {
    for seed in seed..seed + 2 {
        let trial = Trial::new(device, case(seed)?)?;
        let mut choices = trial.choices(ALIGNED)?;
        choices.retain(|choice| choice.product() == product && wanted(choice));
        if !choices.is_empty() {
            return Ok(Some((trial, choices)));
        }
    }
    Ok(None)
}

/// Runs the splits of a small layer, with a tail on each axis, and gives the choices that ran.
fn check_small(device: &Device, product: &Product, seed: u64, depth: Depth) -> Result<Vec<Choice>> {
    let tokens = product.tokens as usize;
    let step_k = product.codes.step_k() as usize;
    let (shape, data) = match depth {
        Depth::Brief => ([tokens - 3, 200, 8 * step_k - 16], &[Data::Exact][..]),
        Depth::Full => ([tokens - 3, 328, 34 * step_k - 16], &[Data::Exact, Data::Real][..]),
    };
    let mut ran = Vec::new();
    for (&data, seed) in data.iter().zip(seed..) {
        // The narrowest tile can quantise x itself.
        let case = |seed| case_for(product, shape, data, seed, tokens == 8);
        let (trial, choices) =
            offered(device, product, seed, case, |_| true)?.context("this kernel is never offered")?;
        let mut picked = if depth == Depth::Full { cover(&choices) } else { Vec::new() };
        for split in Split::ALL.into_iter().filter(|&split| split != Split::Persistent) {
            let fitting: Vec<Choice> =
                choices.iter().copied().filter(|choice| split.describes(choice)).collect();
            if !fitting.is_empty() && !picked.iter().any(|choice| split.describes(choice)) {
                picked.push(fitting[seed as usize % fitting.len()]);
            }
        }
        for choice in picked {
            trial.check(ALIGNED, Some(choice))?;
            ran.push(choice);
        }
    }
    Ok(ran)
}

/// Runs more tiles than two for each SM, of which two have more bytes than any ring holds.
fn check_persistent(device: &Device, product: &Product, seed: u64, depth: Depth) -> Result<Vec<Choice>> {
    let facts = device.gpu().context("the CPU has no kernels")?.facts();
    let step_bytes = product.codes.step_bytes() + product.tokens * STEP_X_BYTES;
    // The sm_80 kernels have a few stages, and a block for each tile.
    let (tiles, steps) = match product.hopper {
        true => (2 * facts.sm_count + 1, facts.shared_bytes_per_block / step_bytes / 2 + 1),
        false => (8, 11),
    };
    let k = steps * product.codes.step_k() + 16;
    for (block_tiles, token_tiles) in [(1, 3), (2, 3), (1, 1), (2, 1)] {
        let row_tiles = (block_tiles * tiles.div_ceil(token_tiles)).next_multiple_of(2);
        let shape =
            [token_tiles * product.tokens - 3, row_tiles * TILE_ROWS - 8, k].map(|size| size as usize);
        let case = |seed| case_for(product, shape, Data::Exact, seed, false);
        let wanted =
            |choice: &Choice| Split::Persistent.describes(choice) && setting(choice, "tiles") == block_tiles;
        if let Some((trial, choices)) = offered(device, product, seed, case, wanted)? {
            let picked = if depth == Depth::Full {
                cover(&choices)
            } else {
                vec![choices[seed as usize % choices.len()]]
            };
            picked.iter().try_for_each(|&choice| trial.check(ALIGNED, Some(choice)).map(drop))?;
            return Ok(picked);
        }
    }
    bail!("this kernel is never offered with K whole")
}

/// Gives the splits that ran.
fn check_kernel(device: &Device, name: &str, depth: Depth) -> Result<Vec<Split>> {
    let index = PRODUCTS.iter().position(|product| product.name == name).context("no such kernel")?;
    let (product, seed) = (&PRODUCTS[index], base_seed() + 4 * index as u64);
    let mut ran = check_small(device, product, seed, depth)?;
    ran.extend(check_persistent(device, product, seed + 2, depth)?);
    Ok(Split::ALL.into_iter().filter(|split| ran.iter().any(|choice| split.describes(choice))).collect())
}

fn products(rig: &Rig) -> impl Iterator<Item = &'static Product> + use<> {
    let hopper = rig.target().has_fp8();
    PRODUCTS.iter().filter(move |product| product.hopper == hopper)
}

fn check_family(rig: &Rig, codes: Codes) {
    let family: Vec<&Product> = products(rig).filter(|product| product.codes == codes).collect();
    let (names, depth) =
        (Vec::from_iter(family.iter().map(|product| product.name)), rig.effort(Depth::Brief, Depth::Full));
    let ran: BTreeSet<Split> =
        rig.each(&names, |device, name| check_kernel(device, name, depth)).concat().into_iter().collect();
    let due: BTreeSet<Split> = Split::ALL.into_iter().filter(|split| split.is_due(family[0])).collect();
    assert_eq!(ran, due, "the splits that ran, and those that should have");
}

// One for each kind of codes. A new kind stops `case_for` from compiling, and needs a test here too.
fn int4(rig: &Rig) {
    check_family(rig, Codes::Int4);
}

fn int8(rig: &Rig) {
    check_family(rig, Codes::Int8);
}

fn ternary(rig: &Rig) {
    check_family(rig, Codes::Ternary);
}

fn fp8(rig: &Rig) {
    check_family(rig, Codes::Fp8);
}

fn sparse(rig: &Rig) {
    check_family(rig, Codes::SparseFp8);
}

/// The kernels that get x ready, which are all but those that no layer runs. Those have tests beside their callers.
fn preparer_names(rig: &Rig) -> Vec<&'static str> {
    let elsewhere =
        |name: &str| ["probe_", "bitnet", "read_limit"].iter().any(|start| name.starts_with(start));
    let wanted = |name: &&str| !elsewhere(name) && name.ends_with("_sm80") != rig.target().has_fp8();
    OTHERS.iter().copied().filter(wanted).collect()
}

/// Runs cases that cannot be right unless this kernel is.
fn check_preparer(device: &Device, name: &str) -> Result<()> {
    use ActivationScaling::{Block, Static, Tensor, Token};
    let (op, scalings): (Op, &[ActivationScaling]) = match name.trim_end_matches("_sm80") {
        "gather_x" => (Op::Int4, &[Token]),
        "quantize_int8" => (Op::Ternary, &[Token]),
        "quantize_e4m3" => (Op::Fp8, &[Token, Block, Static(0.0625)]),
        "tensor_scale" => (Op::Fp8, &[Tensor]),
        _ => bail!("no case reaches this kernel; add one"),
    };
    for &scaling in scalings {
        // Too many tokens for a product to quantise them itself.
        let mut spec = Spec::new(op, [37, 24, 600], Data::Exact, base_seed());
        (spec.x_scaling, spec.act_order, spec.act_scale) = (scaling, true, true);
        let trial = Trial::of(device, &spec)?;
        trial.check(ALIGNED, None)?;
        trial.check(MISALIGNED, None)?;
    }
    Ok(())
}

fn preparers(rig: &Rig) {
    rig.each(&preparer_names(rig), |device, name| check_preparer(device, name));
}

/// Few and small launches, one at a time, for compute-sanitizer.
fn every_kernel_briefly(rig: &Rig) {
    let shard = std::env::var(SHARD_VARIABLE).unwrap_or_else(|_| "0/1".into());
    let parse =
        || shard.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    let (index, count): (usize, usize) =
        parse().filter(|(index, count)| index < count).expect("LOWBIT_TEST_SHARD is I/N, with I below N");
    let preparers = preparer_names(rig);
    let names = products(rig).map(|product| product.name).chain(preparers.iter().copied());
    let check = |device: &Device, name: &&str| match preparers.contains(name) {
        true => check_preparer(device, name),
        false => check_kernel(device, name, Depth::Brief).map(drop),
    };
    rig.each_in_turn(&Vec::from_iter(names.skip(index).step_by(count)), check);
}
