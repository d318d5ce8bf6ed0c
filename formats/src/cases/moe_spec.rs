//! What a test case of an expert block is made of.

use std::fmt;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::spec::pick;
use super::{Data, Op, Spec};
use crate::DType;
use crate::op::Accumulation;

/// The models whose blocks a case imitates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MoeFamily {
    /// Normalised softmax, as Qwen3-MoE usually has too.
    Mixtral,
    /// Softmax that is not normalised, and a shared expert with a gate.
    Qwen2,
    /// Normalised softmax, and a shared expert with a gate.
    Qwen3Next,
    /// Sigmoids with a correction, groups where the experts allow them, a scale, and a shared expert.
    DeepSeekV3,
    /// Normalised softmax of logits with a bias, and the clamped activation.
    GptOss,
}

impl MoeFamily {
    /// Every family.
    pub const ALL: &[Self] = &[Self::Mixtral, Self::Qwen2, Self::Qwen3Next, Self::DeepSeekV3, Self::GptOss];
}

/// Who chooses a case's experts, and how.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Traffic {
    /// The block's router. Tokens are drawn until rounding cannot change its choices.
    Router,
    /// The caller, with every expert as likely as any other.
    Even,
    /// The caller, with each expert's chance in inverse proportion to its place in a random order.
    Skewed,
    /// The caller, with the same experts for every token.
    Same,
    /// The caller, with repeated ids, negative weights, and ids of -1 whose weights are NaN.
    Awkward,
}

impl Traffic {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Router, Self::Even, Self::Skewed, Self::Same, Self::Awkward];
}

/// The recipe of an expert block's case. Start from [`MoeSpec::new`] or [`MoeSpec::varied`], and set fields.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct MoeSpec {
    /// `[M, H, I]`: tokens, hidden size and inner width.
    pub shape: [usize; 3],
    /// E.
    pub experts: usize,
    /// The experts of each token.
    pub top_k: usize,
    /// Decides every value.
    pub seed: u64,
    /// The forms of gate, up and down. Only the operation and what concerns weights count. Each expert draws its own
    /// act-order and `act_scale`, which gate and up share if their forms are equal.
    pub layers: [Spec; 3],
    /// The routing scheme, the shared expert and the activation.
    pub family: MoeFamily,
    /// The shared expert's inner width, where the family has one.
    pub shared_width: usize,
    /// Who chooses the experts.
    pub traffic: Traffic,
    /// f16 or bf16.
    pub x: DType,
    /// The type of y and c.
    pub y: DType,
    /// Whether x is normalised first.
    pub norm: bool,
    /// Whether `beta * c` is added.
    pub c: bool,
    /// FP8: the accumulation mode.
    pub accumulation: Accumulation,
}

impl MoeSpec {
    /// A Mixtral block with its router, in the ordinary form of `op`'s weights: bf16 in and out, and no options.
    pub fn new(op: Op, shape: [usize; 3], [experts, top_k]: [usize; 2], seed: u64) -> Self {
        Self {
            shape,
            experts,
            top_k,
            seed,
            layers: [Spec::new(op, shape, Data::Real, seed); 3],
            family: MoeFamily::Mixtral,
            shared_width: shape[2],
            traffic: Traffic::Router,
            x: DType::Bf16,
            y: DType::Bf16,
            norm: false,
            c: false,
            accumulation: Accumulation::Promoted,
        }
    }

    /// A block in which the seed chooses every option. Gate has `op`'s weights, and up and down at times other ones.
    pub fn varied(op: Op, shape: [usize; 3], experts_and_top_k: [usize; 2], seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let gate = Spec::varied(op, shape, Data::Real, rng.random());
        let mut like_gate = |numerator: u32| match rng.random_ratio(numerator, 4) {
            true => gate,
            false => Spec::varied(pick(rng, Op::ALL), shape, Data::Real, rng.random()),
        };
        let layers = [gate, like_gate(3), like_gate(2)];
        let half = pick(rng, &[DType::F16, DType::Bf16]);
        let width = shape[2];
        Self {
            layers,
            family: pick(rng, MoeFamily::ALL),
            shared_width: pick(rng, &[width, width.saturating_mul(2), width.div_ceil(3)]),
            traffic: if rng.random() { Traffic::Router } else { pick(rng, Traffic::ALL) },
            x: half,
            y: half,
            norm: rng.random_ratio(1, 3),
            c: rng.random_ratio(1, 3),
            accumulation: pick(rng, &[Accumulation::Promoted, Accumulation::Fast]),
            ..Self::new(op, shape, experts_and_top_k, seed)
        }
    }
}

/// One line with the sizes, the formats and the block's own options.
impl fmt::Display for MoeSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape: [m, hidden, width], experts, top_k, family, traffic, x, y, seed, .. } = *self;
        let [gate, up, down] = self.layers.map(|layer| layer.op);
        let norm = if self.norm { " norm" } else { "" };
        let c = if self.c { " c" } else { "" };
        let line = format!(
            "moe {gate},{up},{down} {m}x{hidden}x{width} {x}->{y} {top_k}-of-{experts} {family:?} \
             {traffic:?}{norm}{c} seed={seed}"
        );
        f.pad(&line.to_lowercase())
    }
}
