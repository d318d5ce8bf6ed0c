//! What a test case is made of.

use std::fmt;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::op::{Family, Gates, Op, Recipe};
use crate::op::{Accumulation, Activation};
use crate::quantize::Granularity;
use crate::{ActivationScaling, DType};

/// The numbers in a case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Data {
    /// Small integers, with power-of-two scales that differ from their neighbours. Every sum is exact.
    Exact,
    /// Bell-shaped random values, with every scale different.
    Real,
}

/// How a case's tokens are shared among experts. Some experts get none, and some most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Grouping {
    /// This many experts share M rows, by prefix sums.
    PrefixSums(usize),
    /// This many experts have M rows each, of which counts say how many are used.
    Counts(usize),
}

/// The recipe of a case. Start from [`Spec::new`] or [`Spec::varied`], and set fields. A field that does not
/// concern the operation is ignored. W4A8 has the groups, zero points and act-order of weight-only operations.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Spec {
    /// The operation.
    pub op: Op,
    /// `[M, N, K]`.
    pub shape: [usize; 3],
    /// Exact or real.
    pub data: Data,
    /// Decides every value.
    pub seed: u64,
    /// f16 or bf16; or int8 for ternary, or e4m3 for FP8, which come with scales.
    pub x: DType,
    /// The output's type.
    pub y: DType,
    /// Whether there is a bias.
    pub bias: bool,
    /// Whether alpha differs from 1.
    pub alpha: bool,
    /// Whether `beta * c` is added.
    pub c: bool,
    /// Whether `out_scale` differs from 1.
    pub out_scale: bool,
    /// Whether there is a gate.
    pub gated: bool,
    /// The activation, or the gate's.
    pub activation: Activation,
    /// Weight-only: the group size, or `None` for per channel.
    pub group_size: Option<usize>,
    /// Weight-only: integer zero points.
    pub zero_points: bool,
    /// Weight-only: floating-point addends.
    pub zeros: bool,
    /// Weight-only: factors for x.
    pub act_scale: bool,
    /// Weight-only: whether columns are dealt to groups at random.
    pub act_order: bool,
    /// Weight-only, on real data: the type in which scales and zeros are exact.
    pub scale_type: DType,
    /// FP8 and ternary: how many weights share a scale. For ternary, `Block` means three unequal parts.
    pub weight_scales: Granularity,
    /// FP8, W4A8 and W8A8: how x is scaled, by the layer or beforehand. An exact case needs a static scale of a power of two.
    pub x_scaling: ActivationScaling,
    /// W8A8 with a static scale: the code of zero.
    pub x_zero_point: i8,
    /// Plain: f16 or bf16.
    pub weight_type: DType,
    /// FP8: the accumulation mode.
    pub accumulation: Accumulation,
    /// FP8: experts.
    pub grouping: Option<Grouping>,
    /// Whether x is normalised first. It then has to be f16 or bf16, and no case is exact. See [`Spec::normed`].
    pub norm: bool,
}

impl Spec {
    /// The ordinary form of an operation, as its quantiser makes it: bf16 in and out, and no options.
    pub fn new(op: Op, shape: [usize; 3], data: Data, seed: u64) -> Self {
        let Recipe { family, gates } = op.recipe();
        let gated = gates == Gates::Always;
        let (group_size, zero_points) = match family {
            Family::WeightOnly { group_size, zero_points } => (group_size, zero_points),
            Family::W4a8 => (Some(128), false),
            Family::OwnBlocks
            | Family::Fp8A16
            | Family::W8a8
            | Family::Plain
            | Family::Ternary
            | Family::Fp8 { .. } => (None, false),
        };
        Self {
            op,
            shape,
            data,
            seed,
            x: DType::Bf16,
            y: DType::Bf16,
            bias: false,
            alpha: false,
            c: false,
            out_scale: false,
            gated,
            activation: if gated { Activation::Silu } else { Activation::Identity },
            group_size,
            zero_points,
            zeros: false,
            act_scale: false,
            act_order: false,
            scale_type: DType::Bf16,
            weight_scales: Granularity::Channel,
            x_scaling: ActivationScaling::Token,
            x_zero_point: 0,
            weight_type: DType::Bf16,
            accumulation: Accumulation::Promoted,
            grouping: None,
            norm: false,
        }
    }

    /// A form of an operation in which the seed chooses every option. Many seeds cover its whole contract.
    pub fn varied(op: Op, shape: [usize; 3], data: Data, seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let half = pick(rng, &[DType::F16, DType::Bf16]);
        let mut spec = Self { x: half, y: half, bias: rng.random(), ..Self::new(op, shape, data, seed) };
        let Recipe { family, gates } = op.recipe();
        spec.gated |= gates != Gates::Never && rng.random_ratio(1, 4);
        match family {
            Family::WeightOnly { .. } => spec.vary_weight_only(rng),
            Family::OwnBlocks => spec.vary_epilogue(rng),
            Family::Fp8A16 => spec.vary_fp8_a16(rng),
            Family::W8a8 => spec.vary_w8a8(rng),
            Family::W4a8 => spec.vary_w4a8(rng),
            Family::Plain => spec.vary_plain(rng),
            Family::Ternary => spec.vary_ternary(rng),
            Family::Fp8 { dense, gemm } => spec.vary_fp8(rng, dense, gemm),
        }
        if spec.gated {
            spec.activation = if op == Op::Ternary { Activation::ReluSquared } else { Activation::Silu };
        }
        spec
    }

    /// The same with a norm, and with bf16 in place of an x that is quantised already. [`Spec::varied`] never
    /// draws one, because [`Case::operation`](super::Case::operation) cannot hold it.
    #[must_use]
    pub fn normed(self) -> Self {
        Self { norm: true, x: if self.x == DType::F16 { self.x } else { DType::Bf16 }, ..self }
    }

    /// How x is scaled, where it has scales, and the experts.
    pub(super) fn scaling_and_grouping(&self) -> (ActivationScaling, Option<Grouping>) {
        match self.op.recipe().family {
            Family::Fp8 { .. } => (self.x_scaling, self.grouping),
            Family::W8a8 | Family::W4a8 => (self.x_scaling, None),
            Family::WeightOnly { .. }
            | Family::OwnBlocks
            | Family::Fp8A16
            | Family::Plain
            | Family::Ternary => (ActivationScaling::Token, None),
        }
    }

    fn vary_weight_only(&mut self, rng: &mut SmallRng) {
        self.group_size = pick(rng, &[None, Some(32), Some(64), Some(128)]);
        (self.zero_points, self.alpha) = (rng.random(), rng.random());
        [self.zeros, self.act_scale, self.act_order] = [(); 3].map(|()| rng.random_ratio(1, 4));
        self.scale_type = pick(rng, &[DType::F16, DType::Bf16, DType::F32]);
        self.activation = pick(rng, &UNGATED_ACTIVATIONS);
    }

    fn vary_epilogue(&mut self, rng: &mut SmallRng) {
        (self.alpha, self.c) = (rng.random(), !self.gated && rng.random_ratio(1, 3));
        self.activation = pick(rng, &UNGATED_ACTIVATIONS);
    }

    fn vary_fp8_a16(&mut self, rng: &mut SmallRng) {
        self.vary_epilogue(rng);
        self.weight_scales = pick(rng, &[Granularity::Tensor, Granularity::Channel, Granularity::Block]);
    }

    fn vary_w8a8(&mut self, rng: &mut SmallRng) {
        self.vary_epilogue(rng);
        self.x_scaling = pick(rng, &[ActivationScaling::Token, ActivationScaling::Static(0.03125)]);
        self.x_zero_point = if rng.random() { rng.random() } else { pick(rng, &[0, 0, i8::MIN, i8::MAX]) };
    }

    fn vary_w4a8(&mut self, rng: &mut SmallRng) {
        use ActivationScaling::{Static, Tensor, Token};
        self.vary_epilogue(rng);
        self.x = pick(rng, &[self.x, self.x, DType::E4m3]);
        self.x_scaling = pick(rng, &[Token, Token, Tensor, Static(0.0625)]);
        self.group_size = pick(rng, &[None, Some(128), Some(128), Some(256)]);
        (self.zero_points, self.act_order) = (rng.random(), rng.random_ratio(1, 4));
        self.scale_type = pick(rng, &[DType::F16, DType::Bf16, DType::F32]);
    }

    fn vary_plain(&mut self, rng: &mut SmallRng) {
        self.vary_epilogue(rng);
        self.weight_type = pick(rng, &[self.x, self.x, DType::F16, DType::Bf16]);
        self.y = pick(rng, &[self.y, self.y, DType::F32]);
    }

    fn vary_ternary(&mut self, rng: &mut SmallRng) {
        self.x = pick(rng, &[self.x, DType::I8]);
        self.weight_scales = pick(rng, &[Granularity::Tensor, Granularity::Channel, Granularity::Block]);
    }

    fn vary_fp8(&mut self, rng: &mut SmallRng, dense: bool, gemm: bool) {
        use ActivationScaling::{Block, Static, Tensor, Token};
        self.x = pick(rng, &[self.x, DType::E4m3]);
        self.y = if dense && rng.random_ratio(1, 4) { DType::E4m3 } else { self.y };
        (self.weight_scales, self.x_scaling) = if dense && rng.random_ratio(1, 3) {
            (Granularity::Block, Block)
        } else {
            (
                pick(rng, &[Granularity::Tensor, Granularity::Channel]),
                pick(rng, &[Token, Token, Tensor, Static(0.0625)]),
            )
        };
        self.accumulation = pick(rng, &[Accumulation::Promoted, Accumulation::Fast]);
        self.alpha = gemm && rng.random();
        self.c = gemm && rng.random_ratio(1, 3);
        self.out_scale = self.gated && rng.random();
        let experts = rng.random_range(1..=5);
        let grouping = pick(rng, &[Grouping::PrefixSums(experts), Grouping::Counts(experts)]);
        self.grouping = (!self.c && rng.random_ratio(1, 3)).then_some(grouping);
    }
}

const UNGATED_ACTIVATIONS: [Activation; 4] =
    [Activation::Identity, Activation::Identity, Activation::Relu, Activation::Gelu];

pub(super) fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there is a choice")
}

/// One line that names every option in use.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n, k] = self.shape;
        let mut words = vec![format!("{} {m}x{n}x{k} {}->{} {:?}", self.op, self.x, self.y, self.data)];
        let mut flags = Vec::new();
        let groups = self.group_size.map_or_else(|| "w=channel".into(), |size| format!("g={size}"));
        match self.op.recipe().family {
            Family::WeightOnly { .. } => {
                words.push(groups);
                flags.extend([
                    (self.zero_points, "zero-points"),
                    (self.zeros, "zeros"),
                    (self.act_scale, "act-scale"),
                    (self.act_order, "act-order"),
                ]);
            }
            Family::OwnBlocks => {}
            Family::Fp8A16 => words.push(format!("w={:?}", self.weight_scales)),
            Family::W8a8 if self.x_scaling == ActivationScaling::Token => words.push("x=token".into()),
            Family::W8a8 => words.push(format!("x={:?} zero-point={}", self.x_scaling, self.x_zero_point)),
            Family::W4a8 => {
                words.push(format!("{groups} x={:?}", self.x_scaling));
                flags.extend([(self.zero_points, "zero-points"), (self.act_order, "act-order")]);
            }
            Family::Plain => words.push(format!("w={}", self.weight_type)),
            Family::Ternary if self.weight_scales == Granularity::Block => words.push("w=parts".into()),
            Family::Ternary => words.push(format!("w={:?}", self.weight_scales)),
            Family::Fp8 { .. } => {
                words.push(format!(
                    "w={:?} x={:?} {:?}",
                    self.weight_scales, self.x_scaling, self.accumulation
                ));
                words.extend(self.grouping.map(|grouping| format!("{grouping:?}")));
            }
        }
        flags.extend([
            (self.norm, "norm"),
            (self.bias, "bias"),
            (self.alpha, "alpha"),
            (self.c, "c"),
            (self.out_scale, "out-scale"),
            (self.gated, "gated"),
        ]);
        words.extend(flags.iter().filter(|flag| flag.0).map(|flag| flag.1.into()));
        words.extend((self.activation != Activation::Identity).then(|| format!("{:?}", self.activation)));
        f.pad(&format!("{} seed={}", words.join(" ").to_lowercase(), self.seed))
    }
}
