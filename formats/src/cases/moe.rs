//! Seeded test cases of expert blocks.

use super::draw::Draw;
use super::weights::Maker;
use super::{Data, MAX_DRAWS, MAX_ELEMENTS, MoeFamily, MoeSpec, Spec, Tensor, Traffic, inputs, traffic};
use crate::limits::{MAX_EXPERTS, check_range, check_shape, check_tokens};
use crate::moe::{Expert, Gating, MoeWeights, Router, Selection, SharedExpert};
use crate::op::{Choices, Ids, MoeOperation, RmsNorm};
use crate::reference::{Expected, MoeReference};
use crate::{DType, Error, PlainValues, PlainWeights, Result, bf16, buffer, f16};

/// Gate and up are near 1 in a case, so gpt-oss's own limit of 7 would seldom clamp them.
const CLAMPED: Gating = Gating::Clamped { limit: 1.5, alpha: 1.702 };
/// DeepSeek-V3's scale, and the most groups that it has.
const ROUTED_SCALE: f32 = 2.5;
const MOST_GROUPS: usize = 8;
/// Large enough beside a sigmoid to change the choice.
const CORRECTION_DEVIATION: f32 = 0.1;

/// The operands of one call of an expert block.
///
/// ```
/// use lowbit_formats::cases::{MoeCase, MoeSpec, Op};
/// use lowbit_formats::op::MatrixMut;
/// let case = MoeCase::generate(&MoeSpec::new(Op::Int4, [3, 128, 64], [8, 2], 1))?;
/// let mut y = vec![lowbit_formats::bf16::NAN; 3 * 128];
/// lowbit_formats::cpu::run_moe(&case.operation(), MatrixMut::new(&mut y, case.output_shape())?)?;
/// assert_eq!(case.expected()?.check(&y)?.elements, y.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MoeCase {
    /// What it was made from.
    pub spec: MoeSpec,
    /// In memory. It has a router even where the caller chooses.
    pub block: MoeWeights<'static>,
    /// `[M, H]`.
    pub x: Tensor,
    /// `[M, top_k]`; empty where the router chooses.
    pub ids: Vec<i32>,
    /// The weight of each.
    pub weights: Vec<f32>,
    /// The norm of x.
    pub norm: Option<RmsNorm>,
    /// In the output's shape and type.
    pub c: Option<Tensor>,
    /// Zero without `c`.
    pub beta: f32,
}

impl MoeCase {
    /// Makes the case. The same spec gives the same case.
    pub fn generate(spec: &MoeSpec) -> Result<Self> {
        check_sizes(spec)?;
        let [m, hidden, width] = spec.shape;
        let draw = &mut Draw::new(Data::Real, !spec.seed);
        let experts = (0..spec.experts).map(|_| expert(spec, width, draw)).collect::<Result<_>>()?;
        let block = MoeWeights::new(experts)?;
        let block = match spec.family {
            MoeFamily::Mixtral => block,
            MoeFamily::Qwen2 | MoeFamily::Qwen3Next => {
                let shared = expert(spec, spec.shared_width, draw)?;
                block.with_shared(SharedExpert::gated(shared, logit_weights(spec, 1, draw)?)?)?
            }
            MoeFamily::DeepSeekV3 => {
                block.with_shared(SharedExpert::new(expert(spec, spec.shared_width, draw)?))?
            }
            MoeFamily::GptOss => block.with_gating(CLAMPED)?,
        };
        let norm = spec.norm.then(|| inputs::norm(hidden, draw)).transpose()?;
        let (router, x) = router_and_tokens(spec, norm.as_ref(), draw)?;
        let (ids, weights) = traffic::choices(spec, draw)?;
        let c =
            spec.c.then(|| Tensor::new(spec.y, [m, hidden], &traffic::tokens(spec, m, draw)?)).transpose()?;
        let beta = if spec.c { draw.factor() } else { 0.0 };
        let x = Tensor::new(spec.x, [m, hidden], &x)?;
        let case = Self { spec: *spec, block: block.with_router(router)?, x, ids, weights, norm, c, beta };
        case.operation().validate(spec.y)?;
        Ok(case)
    }

    /// The call.
    pub fn operation(&self) -> MoeOperation<'_> {
        let choices = Choices::new(Ids::I32(&self.ids), &self.weights, self.spec.top_k);
        MoeOperation {
            block: &self.block,
            x: self.x.as_matrix(),
            choices: (self.spec.traffic != Traffic::Router).then_some(choices),
            norm: self.norm.as_ref(),
            c: self.c.as_ref().map(Tensor::as_matrix),
            beta: self.beta,
            accumulation: self.spec.accumulation,
        }
    }

    /// The rows and columns of y.
    pub fn output_shape(&self) -> [usize; 2] {
        self.x.as_matrix().shape()
    }

    /// The whole expected output.
    pub fn expected(&self) -> Result<Expected> {
        self.expected_sample(usize::MAX, usize::MAX)
    }

    /// As [`MoeCase::expected`], for at most this many tokens and channels.
    pub fn expected_sample(&self, tokens: usize, channels: usize) -> Result<Expected> {
        MoeReference::new(&self.operation(), self.spec.y).sample(tokens, channels).run()
    }
}

fn check_sizes(spec: &MoeSpec) -> Result<()> {
    let MoeSpec { shape: [m, hidden, width], experts, top_k, shared_width, .. } = *spec;
    check_range("the number of experts", experts as u64, 1, MAX_EXPERTS as u64)?;
    check_range("top_k (the experts of each token)", top_k as u64, 1, experts as u64)?;
    check_tokens(m)?;
    for width in [width, shared_width] {
        check_shape(width, hidden)?;
        check_shape(hidden, width)?;
    }
    let largest = (m * hidden.max(experts)).max((experts * width).max(shared_width) * hidden);
    check_range("the number of elements in a test case's largest tensor", largest as u64, 0, MAX_ELEMENTS)
}

fn expert(spec: &MoeSpec, width: usize, draw: &mut Draw) -> Result<Expert> {
    let [m, hidden, _] = spec.shape;
    let sized = |layer: usize, n, k| Spec {
        shape: [m, n, k],
        data: Data::Real,
        x_zero_point: 0,
        ..spec.layers[layer]
    };
    let [gate, up, down] = [sized(0, width, hidden), sized(1, width, hidden), sized(2, hidden, width)];
    let first = Maker::new(&gate, draw)?;
    let up = if up == gate { first.matrix(draw)? } else { Maker::new(&up, draw)?.matrix(draw)? };
    Expert::new(first.matrix(draw)?, up, Maker::new(&down, draw)?.matrix(draw)?)
}

/// `[rows, H]` in x's type, which give logits near 1.
fn logit_weights(spec: &MoeSpec, rows: usize, draw: &mut Draw) -> Result<PlainWeights> {
    let hidden = spec.shape[1];
    let values = (0..rows * hidden).map(|_| draw.value() / (hidden as f32).sqrt());
    let values: PlainValues = match spec.x == DType::F16 {
        true => buffer::try_collect(rows * hidden, values.map(f16::from_f32))?.into(),
        false => buffer::try_collect(rows * hidden, values.map(bf16::from_f32))?.into(),
    };
    PlainWeights::new([rows, hidden], values)
}

fn router(spec: &MoeSpec, draw: &mut Draw) -> Result<Router> {
    let MoeSpec { experts, top_k, .. } = *spec;
    let weights = logit_weights(spec, experts, draw)?;
    match spec.family {
        MoeFamily::Mixtral | MoeFamily::Qwen3Next => Router::new(weights, Selection::softmax(top_k, true)),
        MoeFamily::Qwen2 => Router::new(weights, Selection::softmax(top_k, false)),
        MoeFamily::GptOss => {
            Router::new(weights.with_bias(draw.biases(experts)?)?, Selection::softmax(top_k, true))
        }
        MoeFamily::DeepSeekV3 => {
            let most = MOST_GROUPS.min(experts / 2);
            let groups = (1..=most).rfind(|&groups| experts.is_multiple_of(groups)).unwrap_or(1);
            let selection = Selection {
                scale: ROUTED_SCALE,
                correction: Some((0..experts).map(|_| CORRECTION_DEVIATION * draw.value()).collect()),
                groups,
                kept_groups: (groups / 2).max(top_k.div_ceil(experts / groups)),
                ..Selection::sigmoid(top_k, true)
            };
            Router::new(weights, selection)
        }
    }
}

/// A router over a few columns may have rows that no token tells apart. It is then drawn again.
fn router_and_tokens(spec: &MoeSpec, norm: Option<&RmsNorm>, draw: &mut Draw) -> Result<(Router, Vec<f32>)> {
    if spec.traffic != Traffic::Router {
        return Ok((router(spec, draw)?, traffic::tokens(spec, spec.shape[0], draw)?));
    }
    for _ in 0..MAX_DRAWS {
        let router = router(spec, draw)?;
        if let Some(x) = traffic::decided_tokens(spec, &router, norm, draw)? {
            return Ok((router, x));
        }
    }
    Err(Error::Invalid(format!(
        "{spec}: the experts' ranks stay closer than rounding; use fewer experts, no norm, or the caller's choices"
    )))
}
