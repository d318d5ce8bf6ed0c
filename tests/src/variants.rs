//! Every kernel that ships, under each kind of split that it has.

use anyhow::{Context, Result, bail, ensure};
use lowbit::gemm::Choice;
use lowbit::gpu::Gpu;
use lowbit::{Accumulation, ActivationScaling, DType, Device, E4m3, Weights};
use lowbit_emulator::Profile;
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::quantize::Granularity;
use lowbit_formats::{FP8_BLOCK, Fp8A16Weights, Fp8Scales, Fp8Weights};
use lowbit_kernels::catalog::{Job, Method, OTHERS, Other, PRODUCTS, Product, Skeleton, formats};
use lowbit_kernels::layout::{Quantizer, STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{
    MMA_ROW_TILES, Number, TileClass, can_balance, can_share_x, resident_quantizer,
};

use crate::support::{
    ALIGNED, IntParts, MISALIGNED, Rig, Trial, base_seed, cover, edit_ints, maker_of, own_shard, pairs,
    sized_for_racecheck,
};

mod products {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [on_16_bit_x, on_8_bit_x, prologues]);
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
    /// A norm inside a decode product.
    Normalizes,
    /// x gathered inside one.
    Gathers,
    /// Equal stints of K.
    Balanced,
    /// Stints that each lie within one tile.
    Sliced,
    /// No split of K, and so many tiles that each block takes several, and its ring wraps.
    Persistent,
}

impl Split {
    const ALL: [Self; 9] = [
        Self::Turns,
        Self::Slices,
        Self::Sharing,
        Self::Quantizes,
        Self::Normalizes,
        Self::Gathers,
        Self::Balanced,
        Self::Sliced,
        Self::Persistent,
    ];

    fn describes(self, choice: &Choice) -> bool {
        match self {
            Self::Turns => setting(choice, "turns") > 1,
            Self::Slices => setting(choice, "slices") > 1,
            Self::Sharing => setting(choice, "sharing") > 1,
            Self::Quantizes => choice.to_string().contains(" quantizes"),
            Self::Normalizes => choice.to_string().contains(" normalizes"),
            Self::Gathers => choice.to_string().contains(" gathers"),
            Self::Balanced => choice.to_string().contains(" balanced"),
            Self::Sliced => choice.to_string().contains(" sliced"),
            Self::Persistent => [Self::Turns, Self::Slices, Self::Balanced, Self::Sliced]
                .iter()
                .all(|split| !split.describes(choice)),
        }
    }

    fn is_due(self, &Product { skeleton, format, x, method, tokens, .. }: &Product) -> bool {
        match (skeleton, self) {
            (_, Self::Persistent)
            | (Skeleton::Mma, Self::Turns | Self::Balanced | Self::Sliced)
            | (Skeleton::Hopper, Self::Slices) => true,
            (Skeleton::Hopper | Skeleton::Decode(_), Self::Sliced) => false,
            (Skeleton::Decode(_), Self::Turns) => true,
            (Skeleton::Decode(_), Self::Gathers) => [formats::INT4, formats::INT8].contains(&format),
            (Skeleton::Decode(target), Self::Slices) => target.clusters,
            (Skeleton::Decode(_), Self::Normalizes) => x == Number::Bf16,
            (Skeleton::Decode(_), Self::Sharing | Self::Quantizes | Self::Balanced) => false,
            (Skeleton::Mma | Skeleton::Hopper, Self::Normalizes | Self::Gathers) => false,
            (Skeleton::Mma, Self::Slices | Self::Sharing | Self::Quantizes) => false,
            (Skeleton::Hopper, Self::Turns) => {
                method == Method::SingleSwapped
                    || !TileClass::of(tokens).is_wide() && method != Method::Swapped
            }
            (Skeleton::Hopper, Self::Balanced) => can_balance(method, tokens),
            (Skeleton::Hopper, Self::Sharing) => can_share_x(tokens),
            (Skeleton::Hopper, Self::Quantizes) => resident_quantizer(format, method, tokens).is_some(),
        }
    }
}

/// The number after `key=` in a choice's description, or 1 if it has no such setting.
pub fn setting(choice: &Choice, key: &str) -> u32 {
    let value = |word: &str| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok();
    choice.to_string().split(' ').find_map(value).unwrap_or(1)
}

/// The row tiles of a block, or 1 in a decode product.
pub fn block_row_tiles(choice: &Choice) -> u32 {
    match choice {
        Choice::Mma(choice) => MMA_ROW_TILES >> choice.k_shift,
        _ => setting(choice, "tiles"),
    }
}

fn is_decode(product: &Product) -> bool {
    matches!(product.skeleton, Skeleton::Decode(_))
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
    let (op, weight_type) = maker_of(product.format)?;
    let op = if op == Op::Fp8 && seed.is_multiple_of(3) { Op::Swiglu } else { op };
    let mut spec = Spec::varied(op, shape, data, seed);
    (spec.grouping, spec.accumulation, spec.weight_type) = (None, Accumulation::Promoted, weight_type);
    if product.format.x.quantizer().is_none() {
        spec.x = if product.x == Number::F16 { DType::F16 } else { DType::Bf16 };
        (spec.y, spec.scale_type) = (if spec.y == DType::F32 { spec.y } else { spec.x }, spec.x);
    } else if half_x {
        (spec.x, spec.x_scaling) =
            (if spec.x == DType::F16 { spec.x } else { DType::Bf16 }, ActivationScaling::Token);
    }
    if !matches!(op, Op::Ternary | Op::Fp8A16) && spec.weight_scales == Granularity::Block {
        (spec.weight_scales, spec.x_scaling) = (Granularity::Channel, ActivationScaling::Token);
    }
    match product.method {
        Method::Native if op == Op::Fp8A16 && data == Data::Real => spec.weight_scales = Granularity::Channel,
        Method::Precise if op == Op::Fp8A16 => spec.weight_scales = Granularity::Block,
        // The decode product with the longest run that the groups allow is the only one on offer.
        Method::Summed if product.run != 0 && product.run < 128 => {
            (spec.group_size, spec.zeros, spec.act_order) = (Some(product.run as usize), false, false)
        }
        Method::Precise if is_decode(product) => spec.group_size = Some(product.run as usize),
        // The packer may give act-order smaller groups, which need less padding.
        Method::Summed => {
            (spec.group_size, spec.zeros, spec.act_order) = (spec.group_size.map(|_| 128), false, false)
        }
        Method::Precise => spec.group_size = spec.group_size.or(Some(128)),
        Method::Split => {
            (spec.group_size, spec.zeros, spec.scale_type) =
                (spec.group_size.or(Some(128)), false, DType::F16)
        }
        Method::Fast => spec.accumulation = Accumulation::Fast,
        Method::BlockScaled
        | Method::SingleSwapped
        | Method::Swapped
        | Method::ThreeHalvesSwapped
        | Method::FiveHalvesSwapped
        | Method::TripleSwapped
        | Method::DoubleSwapped => {
            (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block)
        }
        // Real addends may be too small to be exact in x's type beside their row's scales.
        Method::Native => spec.zeros &= data == Data::Exact,
        Method::Promoted => {}
    }

    let mut case = Case::generate(&spec)?;
    match product.method {
        Method::Precise => add_an_awkward_scale(&mut case, |scale| scale * 1.0001)?,
        // The last bit of an f16 is past a bf16's.
        Method::Split => add_an_awkward_scale(&mut case, |scale| f32::from_bits(scale.to_bits() | 1 << 13))?,
        _ => {}
    }
    Ok(case)
}

/// One scale that x's type does not hold calls for another kernel than the native one. Its weights are zero, so sums stay exact.
fn add_an_awkward_scale(case: &mut Case, awkward: fn(f32) -> f32) -> Result<()> {
    const ROW: usize = 37;
    match &case.weights[0] {
        Weights::KQuant(_) | Weights::Ternary(_) => Ok(()),
        Weights::Fp8A16(old) => {
            let ([n, k], mut values) = (old.shape(), old.values().to_vec());
            let Fp8Scales::Block(mut scales) = old.scales().clone() else { bail!("there are no blocks") };
            values[ROW * k..][..k].fill(E4m3::ZERO);
            let scale = &mut scales[ROW * k.div_ceil(FP8_BLOCK)];
            *scale = awkward(*scale);
            let new =
                Weights::from(Fp8A16Weights::new(Fp8Weights::new([n, k], values, Fp8Scales::Block(scales))?));
            case.weights[0] =
                old.bias().into_iter().try_fold(new, |new, bias| new.with_bias(bias.to_vec()))?;
            Ok(())
        }
        _ => edit_ints(case, |row, IntParts { codes, scales, zero_points, top }| {
            if row == ROW {
                codes.fill(top / 2 + 1);
                zero_points.fill(top / 2 + 1);
                scales[0] = awkward(scales[0]);
            }
        }),
    }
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
    let step_k = product.format.step_k() as usize;
    let is_swapped = product.method.swapped_row_tiles().is_some();
    let (shape, data) = match depth {
        Depth::Brief if is_decode(product) => ([tokens - 3, 200, 22 * step_k - 16], &[Data::Exact][..]),
        // Two blocks' rows, so that they can share x.
        Depth::Brief if is_swapped => ([tokens - 3, 456, 8 * step_k - 16], &[Data::Exact][..]),
        Depth::Full if is_swapped => ([tokens - 3, 744, 34 * step_k - 16], &[Data::Exact, Data::Real][..]),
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
    let step_bytes = product.format.step_bytes() + product.tokens * STEP_X_BYTES;
    let (tiles, steps) = match product.skeleton {
        Skeleton::Hopper => (2 * facts.sm_count + 1, facts.shared_bytes_per_block / step_bytes / 2 + 1),
        // Its ring is short, and an SM may have two blocks.
        Skeleton::Mma => (2 * facts.sm_count + 1, 7),
        // Each block has more strips than its warps can take with K divided. No ring holds these steps.
        Skeleton::Decode(_) => (13 * facts.sm_count / 2, 32),
    };
    let shapes = match product.method.swapped_row_tiles() {
        Some(row_tiles) => vec![(row_tiles, 3), (row_tiles, 1)],
        None if is_decode(product) => vec![(1, 1)],
        None if product.skeleton == Skeleton::Mma => vec![(MMA_ROW_TILES, 3), (MMA_ROW_TILES, 1)],
        None => vec![(1, 3), (2, 3), (1, 1), (2, 1)],
    };
    let k = steps * product.format.step_k() + 16;
    for (block_tiles, token_tiles) in shapes {
        let row_tiles = (block_tiles * tiles.div_ceil(token_tiles)).next_multiple_of(2);
        let shape =
            [token_tiles * product.tokens - 3, row_tiles * TILE_ROWS - 8, k].map(|size| size as usize);
        let case = |seed| case_for(product, shape, Data::Exact, seed, false);
        let wanted =
            |choice: &Choice| Split::Persistent.describes(choice) && block_row_tiles(choice) == block_tiles;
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

/// Runs a norm inside a product that quantises x itself.
fn check_norm_inside(device: &Device, product: &Product, seed: u64, depth: Depth) -> Result<()> {
    let shape = [5, 200, 17 * product.format.step_k() as usize - 16];
    let case = |seed| Ok(Case::generate(&case_for(product, shape, Data::Real, seed, true)?.spec.normed())?);
    let (trial, choices) = offered(device, product, seed, case, |choice| Split::Quantizes.describes(choice))?
        .context("this kernel is never offered with a norm inside")?;
    let most = if depth == Depth::Full { usize::MAX } else { 2 };
    cover(&choices).into_iter().take(most).try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
}

/// Runs a decode product that does a prologue's work, and gives the choices that ran.
fn check_readying(device: &Device, product: &Product, seed: u64, depth: Depth) -> Result<Vec<Choice>> {
    // With a ragged last group, the packer may give act-order smaller groups, and so another kernel.
    let shape = [product.tokens as usize - 1, 136, 1408];
    let mut ways = vec![(Split::Gathers, if product.x == Number::F16 { DType::F16 } else { DType::Bf16 })];
    if Split::Normalizes.is_due(product) {
        ways.push((Split::Normalizes, DType::Bf16));
        ways.extend((product.method != Method::Precise).then_some((Split::Normalizes, DType::F16)));
    }
    ways.retain(|(split, _)| split.is_due(product));
    let mut ran = Vec::new();
    for (split, x) in ways {
        let case = |seed| {
            let mut spec = case_for(product, shape, Data::Real, seed, true)?.spec;
            (spec.norm, spec.act_order) = (split == Split::Normalizes, split == Split::Gathers);
            (spec.x, spec.y, spec.zeros) = (x, x, product.method == Method::Precise);
            spec.act_scale &= spec.norm;
            spec.group_size = Some(product.run as usize);
            Ok(Case::generate(&spec)?)
        };
        let (trial, choices) = offered(device, product, seed, case, |choice| split.describes(choice))?
            .with_context(|| format!("this kernel is never offered where it {split:?}"))?;
        let picked = match depth {
            Depth::Full => cover(&choices),
            Depth::Brief => vec![choices[(seed as usize + ran.len()) % choices.len()]],
        };
        picked.iter().try_for_each(|&choice| trial.check(ALIGNED, Some(choice)).map(drop))?;
        ran.extend(picked);
    }
    Ok(ran)
}

/// The device as it is, or forced to a product's target. A card that lacks that gives way to an emulated one.
fn able_to_run(device: &Device, product: &Product) -> Result<Device> {
    let gpu = device.gpu().context("the CPU has no kernels")?;
    if product.target == gpu.target() || product.target == gpu.target().base() && product.x != Number::E4m3 {
        return Ok(device.clone());
    }
    let gpu = if product.target.e4m3 { gpu.clone().force_sm89() } else { gpu.clone().force_sm80(true) };
    if gpu.target() == product.target {
        return Ok(Device::over(gpu)?);
    }
    Ok(Device::over(Gpu::emulator(Profile::RTX_4090))?)
}

/// Fails unless the splits that ran are exactly those that this kernel has.
fn check_kernel(device: &Device, name: &str, depth: Depth) -> Result<()> {
    let index = PRODUCTS.iter().position(|product| product.name == name).context("no such kernel")?;
    let (product, seed) = (&PRODUCTS[index], base_seed() + 4 * index as u64);
    let device = &able_to_run(device, product)?;
    let mut choices = check_small(device, product, seed, depth)?;
    choices.extend(check_persistent(device, product, seed + 2, depth)?);
    if Split::Quantizes.is_due(product) {
        check_norm_inside(device, product, seed, depth)?;
    }
    if is_decode(product) {
        choices.extend(check_readying(device, product, seed, depth)?);
    }
    let splits = |choices: &[Choice]| {
        Vec::from_iter(
            Split::ALL.into_iter().filter(|split| choices.iter().any(|choice| split.describes(choice))),
        )
    };
    let due = Vec::from_iter(Split::ALL.into_iter().filter(|split| split.is_due(product)));
    // Some splits need more shared memory than the smallest cards have, so a roomier emulated one runs those.
    let roomy = able_to_run(&Device::emulator()?, product)?;
    let room = |device: &Device| device.gpu().map(|gpu| gpu.facts().shared_bytes_per_block);
    if splits(&choices) != due && room(device) < room(&roomy) {
        choices.extend(check_small(&roomy, product, seed, depth)?);
    }
    let ran = splits(&choices);
    ensure!(ran == due, "the splits that ran are {ran:?}, but it has {due:?}");
    Ok(())
}

fn products(rig: &Rig) -> impl Iterator<Item = &'static Product> + use<> {
    let target = rig.target().kernels();
    // No weights have that format, so `fp8_prompts` runs its kernels.
    PRODUCTS
        .iter()
        .filter(move |product| product.skeleton.target() == target && product.format != formats::MXFP4_A8)
}

/// The catalogue is cut in two only so that the halves can run side by side.
fn check_products(rig: &Rig, takes_bytes: bool) {
    let half = products(rig).filter(|product| product.format.x.quantizer().is_some() == takes_bytes);
    let depth = rig.effort(Depth::Brief, Depth::Full);
    rig.each(&Vec::from_iter(half.map(|product| product.name)), |device, name| {
        check_kernel(device, name, depth)
    });
}

fn on_16_bit_x(rig: &Rig) {
    check_products(rig, false);
}

fn on_8_bit_x(rig: &Rig) {
    check_products(rig, true);
}

/// The operation and scalings that cannot be right unless this kernel is. Those that no layer runs have tests beside
/// their callers.
fn cases_of(other: &Other) -> Option<(Op, &'static [ActivationScaling])> {
    use ActivationScaling::{Block, CappedToken, Static, Tensor, Token};
    match other.job {
        Job::Prologue(None) | Job::NormedPrologue(None) | Job::StagedGather => Some((Op::Int4, &[Token])),
        Job::Prologue(Some(Quantizer::Int8)) | Job::NormedPrologue(Some(Quantizer::Int8)) => {
            Some((Op::Ternary, &[Token]))
        }
        Job::Prologue(Some(Quantizer::E4m3)) | Job::NormedPrologue(Some(Quantizer::E4m3)) => {
            Some((Op::Fp8, &[Token, Block, Static(0.0625), CappedToken(1.75)]))
        }
        Job::Prologue(Some(Quantizer::AffineInt8)) | Job::NormedPrologue(Some(Quantizer::AffineInt8)) => {
            Some((Op::W8a8, &[Token, Static(0.03125)]))
        }
        Job::FewRows(Quantizer::AffineInt8) => Some((Op::W8a8, &[Token])),
        Job::FewRows(Quantizer::Int8) => Some((Op::Ternary, &[Token])),
        Job::FewRows(Quantizer::E4m3) => Some((Op::Fp8, &[Token, CappedToken(1.75)])),
        Job::TensorScale | Job::NormedTensorScale => Some((Op::Fp8, &[Tensor])),
        Job::Logits(_)
        | Job::Choose
        | Job::Sort
        | Job::Ready
        | Job::ReadyAffine
        | Job::Combine
        | Job::CombineSlices => None,
        Job::Bitnet | Job::Lookup | Job::ReadLimit | Job::Probe => None,
    }
}

fn prologue_names(rig: &Rig) -> Vec<&'static str> {
    let is_wanted = |other: &&Other| other.target == rig.target().kernels() && cases_of(other).is_some();
    OTHERS.iter().filter(is_wanted).map(|other| other.name).collect()
}

fn check_prologue(device: &Device, name: &str) -> Result<()> {
    let other = OTHERS.iter().find(|other| other.name == name).context("no such kernel")?;
    let (op, scalings) = cases_of(other).context("no layer runs this kernel")?;
    if matches!(other.job, Job::NormedPrologue(_) | Job::NormedTensorScale) {
        return check_normed_prologue(device, op, scalings);
    }
    if other.job == Job::StagedGather {
        // A row for each SM, of less than one sweep and of several, with a ragged group that the packer pads.
        let rows = (device.gpu().context("the CPU has no kernels")?.facts().sm_count as usize).max(17);
        return [136, 4200].into_iter().try_for_each(|k| {
            let mut spec = Spec::new(op, [rows, 24, k], Data::Exact, base_seed());
            spec.act_order = true;
            Trial::of(device, &spec)?.check(ALIGNED, None).map(drop)
        });
    }
    if matches!(other.job, Job::FewRows(_)) {
        // Too many elements for a product to quantise them itself, in the longest rows that this takes.
        let rows = (device.gpu().context("the CPU has no kernels")?.facts().sm_count as usize / 8).max(3);
        return scalings.iter().try_for_each(|&x_scaling| {
            let mut spec = Spec::new(op, [rows, 24, 32768], Data::Real, base_seed());
            spec.x_scaling = x_scaling;
            Trial::of(device, &spec)?.check(ALIGNED, None).map(drop)
        });
    }
    // Too many tokens for a product to quantise them itself, in one stretch. Then a few, in several stretches.
    for (scaling, shape) in pairs(scalings, &[[37, 24, 600], [2, 24, 4200]]) {
        let mut spec = Spec::new(op, shape, Data::Exact, base_seed());
        (spec.x_scaling, spec.act_order, spec.act_scale) = (scaling, true, true);
        spec.x_zero_point = -37;
        let trial = Trial::of(device, &spec)?;
        trial.check(ALIGNED, None)?;
        trial.check(MISALIGNED, None)?;
    }
    Ok(())
}

/// Each way to read a row: held in registers, in either type; too long for that; misaligned; and gathered.
fn check_normed_prologue(device: &Device, op: Op, scalings: &[ActivationScaling]) -> Result<()> {
    // Three times as many rows as there are blocks use each half of the shared memory again.
    let many = 9 * device.gpu().context("the CPU has no kernels")?.facts().sm_count as usize;
    let forms = [
        ([many, 24, 136], DType::Bf16, ALIGNED, false),
        ([9, 24, 6200], DType::F16, ALIGNED, false),
        ([9, 24, 8200], DType::Bf16, ALIGNED, false),
        ([2, 24, 2101], DType::F16, MISALIGNED, false),
        ([9, 24, 2200], DType::Bf16, ALIGNED, true),
    ];
    for (scaling, (shape, x, placement, act_order)) in pairs(scalings, &forms) {
        let mut spec = Spec::new(op, shape, Data::Real, base_seed()).normed();
        (spec.x, spec.y, spec.x_scaling) = (x, x, scaling);
        (spec.act_order, spec.act_scale) = (act_order, true);
        spec.x_zero_point = 11;
        Trial::of(device, &spec)?.check(placement, None)?;
    }
    Ok(())
}

fn prologues(rig: &Rig) {
    rig.each(&prologue_names(rig), |device, name| check_prologue(device, name));
}

/// Few and small launches, one at a time, for compute-sanitizer.
fn every_kernel_briefly(rig: &Rig) {
    let prologues = prologue_names(rig);
    let names = products(rig).map(|product| product.name).chain(prologues.iter().copied());
    let check = |device: &Device, name: &&str| match prologues.contains(name) {
        true => check_prologue(device, name),
        false => check_kernel(&sized_for_racecheck(device)?, name, Depth::Brief),
    };
    rig.each_in_turn(&own_shard(names), check);
}
