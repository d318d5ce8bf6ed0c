//! A whole expert block.
//!
//! Experts run one after another, so a lazy block has one in memory at a time, and reads none that no token chose.
//! A token's sum goes in the order of their ids, and then the shared expert, whatever the other tokens are.

use super::router::{route_normalized, sigmoid};
use super::{activate, normalize, product_in_f32};
use crate::moe::{Expert, Gating, MoeWeights, SharedExpert};
use crate::op::{Choices, Chooser, Matrix, MatrixMut, MoeOperation, check_matrix};
use crate::{DType, Result, buffer};

/// The tokens that go through an expert together, which bounds the memory between its layers.
const TOKENS_AT_ONCE: usize = 192;

/// Runs an expert block into `y`, `[M, H]`. Nothing is written if the operands are refused, or an expert cannot be read.
///
/// Each of an expert's layers computes as it would alone. The input of down is rounded to x's type, and all else
/// between x and y is f32.
///
/// ```
/// use lowbit_formats::moe::{Expert, MoeWeights, Router, Selection};
/// use lowbit_formats::op::{Matrix, MatrixMut, MoeOperation};
/// use lowbit_formats::{PlainWeights, bf16, cpu};
/// let layer = |weight: f32| PlainWeights::new([1, 1], vec![weight]);
/// let expert = |down| Expert::new(layer(32.0)?.into(), layer(1.0)?.into(), layer(down)?.into());
/// let router = Router::new(PlainWeights::new([2, 1], vec![-1f32, 1.0])?, Selection::softmax(1, true))?;
/// let block = MoeWeights::new(vec![expert(2.0)?, expert(3.0)?])?.with_router(router)?;
/// let (x, mut y) = ([bf16::ONE], [0f32]);
/// cpu::run_moe(&MoeOperation::new(&block, Matrix::new(&x, [1, 1])?), MatrixMut::new(&mut y, [1, 1])?)?;
/// assert_eq!(y, [96.0]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
pub fn run_moe(operation: &MoeOperation, mut y: MatrixMut) -> Result<()> {
    let chooser = operation.validate(y.as_matrix().dtype())?;
    let [m, hidden] = operation.x.shape();
    check_matrix("y", y.as_matrix(), [m, hidden])?;
    let normalized = operation.norm.map(|norm| normalize(operation.x, norm)).transpose()?;
    let x = normalized.as_ref().map_or(Ok(operation.x), |values| Matrix::new(values, [m, hidden]))?;

    let block = operation.block;
    let sums = buffer::try_zeroed(m * hidden)?;
    let mut mixture = Mixture { x, inner_type: operation.x.dtype(), gating: block.gating, sums };
    match chooser {
        Chooser::Caller(choices) => mixture.add_routed(block, choices)?,
        Chooser::Router(router) => mixture.add_routed(block, route_normalized(router, x)?.as_choices())?,
    }
    if let Some(shared) = block.shared_expert() {
        mixture.add_shared(shared)?;
    }
    if let Some(c) = operation.c.filter(|_| operation.beta != 0.0) {
        (0..m).for_each(|token| mixture.add_row(Visit { token, weight: operation.beta }, &c.row(token)));
    }
    y.fill_rows(0..m, |token, column| mixture.sums[token * hidden + column]);
    Ok(())
}

/// A token's choice of some expert.
#[derive(Clone, Copy)]
struct Visit {
    token: usize,
    weight: f32,
}

/// A call's sums so far.
struct Mixture<'a> {
    /// After any norm.
    x: Matrix<'a>,
    /// What the input of down is rounded to.
    inner_type: DType,
    gating: Gating,
    /// `[M, H]`.
    sums: Vec<f32>,
}

impl Mixture<'_> {
    fn add_routed(&mut self, block: &MoeWeights, choices: Choices) -> Result<()> {
        let held = |place: usize| {
            let id = usize::try_from(choices.id_at(place)).ok()?;
            block.held.contains(&id).then_some((id, place))
        };
        let places = choices.weights.len();
        let mut by_expert = buffer::try_collect(places, (0..places).filter_map(held))?;
        by_expert.sort_unstable();
        for run in by_expert.chunk_by(|a, b| a.0 == b.0) {
            let visit = |&(_, place): &(usize, usize)| Visit {
                token: place / choices.top_k,
                weight: choices.weights[place],
            };
            let visits = buffer::try_collect(run.len(), run.iter().map(visit))?;
            self.add_expert(&*block.expert(run[0].0)?, &visits)?;
        }
        Ok(())
    }

    fn add_shared(&mut self, shared: &SharedExpert) -> Result<()> {
        let m = self.x.shape()[0];
        let logits = shared.gate().map(|gate| product_in_f32(gate, self.x)).transpose()?;
        let visit =
            |token| Visit { token, weight: logits.as_ref().map_or(1.0, |logits| sigmoid(logits[token])) };
        self.add_expert(shared.expert(), &buffer::try_collect(m, (0..m).map(visit))?)
    }

    fn add_expert(&mut self, expert: &Expert, visits: &[Visit]) -> Result<()> {
        let hidden = expert.hidden_size();
        for visits in visits.chunks(TOKENS_AT_ONCE) {
            let rows = buffer::try_concat(visits.iter().map(|visit| self.x.bytes_of_row(visit.token)))?;
            let x = Matrix::from_bytes(self.x.dtype(), &rows, [visits.len(), hidden], hidden)?;
            let outputs = self.outputs_of(expert, x)?;
            visits.iter().zip(outputs.chunks(hidden)).for_each(|(&visit, row)| self.add_row(visit, row));
        }
        Ok(())
    }

    fn outputs_of(&self, expert: &Expert, x: Matrix) -> Result<Vec<f32>> {
        let shape @ [tokens, width] = [x.shape()[0], expert.width()];
        let gate = product_in_f32(expert.gate(), x)?;
        let up = product_in_f32(expert.up(), x)?;
        let mut bytes = buffer::try_zeroed::<u8>(tokens * width * self.inner_type.size())?;
        let mut inner = MatrixMut::from_bytes(self.inner_type, &mut bytes, shape, width)?;
        inner.fill_rows(0..tokens, |token, column| {
            let at = token * width + column;
            apply_gating(self.gating, gate[at], up[at])
        });
        product_in_f32(expert.down(), inner.as_matrix())
    }

    fn add_row(&mut self, Visit { token, weight }: Visit, row: &[f32]) {
        let sums = &mut self.sums[token * row.len()..][..row.len()];
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
    }
}

#[inline]
fn apply_gating(gating: Gating, gate: f32, up: f32) -> f32 {
    match gating {
        Gating::Activated(activation) => up * activate(activation, gate),
        Gating::Clamped { limit, alpha } => {
            // Unlike `min`, `clamp` keeps a NaN.
            let gate = gate.clamp(f32::NEG_INFINITY, limit);
            (up.clamp(-limit, limit) + 1.0) * gate * sigmoid(alpha * gate)
        }
    }
}
