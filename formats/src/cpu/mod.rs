//! The CPU back end: every operation, threaded, straight from logical weights.
//!
//! Tokens are prepared a block at a time. Each task then decodes a few weight rows into its L1 cache and
//! multiplies them with the whole block. An element's sum has one fixed order, so its bits depend neither on
//! M nor on the number of threads.

mod dot;
mod embed;
mod moe;
mod norm;
mod router;
mod tokens;

use std::ops::Range;

use rayon::prelude::*;

use self::dot::{Panel, ROWS};
pub use self::embed::embed;
pub use self::moe::run_moe;
pub use self::norm::normalize;
pub use self::router::{Routed, route};
use self::tokens::Tokens;
use crate::op::{Activation, Matrix, MatrixMut, Operation, RmsNorm, check_matrix};
use crate::{Result, Weights, buffer, threads};

/// The f32 values of x that stay in a core's L2 cache while weights stream past.
const BLOCK_VALUES: usize = 96 * 1024;
/// Fewer products than this are not worth waking a thread for.
const PRODUCTS_PER_TASK: usize = 1 << 17;

/// Runs an operation into `y`, `[M, N]`. Nothing is written if the operands are refused.
///
/// ```
/// use lowbit_formats::op::{Matrix, MatrixMut, Operation};
/// use lowbit_formats::{Codes, Groups, IntWeights, Weights, bf16, cpu};
/// let codes = Codes::from_signed(4, [1, 2], &[3, -1])?;
/// let weights = Weights::from(IntWeights::new(codes, Groups::PerChannel, vec![0.5])?);
/// let (x, mut y) = ([bf16::ONE; 2], [bf16::ZERO]);
/// cpu::run(&Operation::new(&weights, Matrix::new(&x, [1, 2])?), MatrixMut::new(&mut y, [1, 1])?)?;
/// assert_eq!(y, [bf16::ONE]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
pub fn run(operation: &Operation, y: MatrixMut) -> Result<()> {
    let experts = operation.validate(y.as_matrix().dtype())?;
    multiply(operation, experts, y)
}

/// As [`run`], with a norm of x first. The normalised values stay in f32 until they are quantised or multiplied.
pub fn run_normed(operation: &Operation, norm: &RmsNorm, y: MatrixMut) -> Result<()> {
    let experts = operation.validate(y.as_matrix().dtype())?;
    let x = normalize(operation.x, norm)?;
    multiply(&Operation { x: Matrix::new(&x, operation.x.shape())?, ..*operation }, experts, y)
}

/// `x · WT + bias`, unrounded, for an x that suits the weights or is f32.
fn product_in_f32(weights: &Weights, x: Matrix) -> Result<Vec<f32>> {
    let shape @ [m, n] = [x.shape()[0], weights.n()];
    let mut y = buffer::try_zeroed::<f32>(m * n)?;
    multiply(&Operation::new(weights, x), std::iter::once(0..m).collect(), MatrixMut::new(&mut y, shape)?)?;
    Ok(y)
}

/// `experts` are each one's rows. x may be f32 for any weights.
fn multiply(operation: &Operation, experts: Vec<Range<usize>>, mut y: MatrixMut) -> Result<()> {
    let [n, k] = operation.weights[0].shape();
    check_matrix("y", y.as_matrix(), [operation.x.shape()[0], n])?;
    let block = (BLOCK_VALUES / k).clamp(24, 192).next_multiple_of(dot::TOKENS);
    let preparation = tokens::Preparation::of(operation);
    for (expert, rows) in experts.into_iter().enumerate() {
        for start in rows.clone().step_by(block) {
            let rows = start..rows.end.min(start + block);
            let tokens = preparation.tokens(operation.x, rows.clone())?;
            let c = operation.c.filter(|_| operation.epilogue.beta != 0.0);
            let c = c.map_or(Ok(Vec::new()), |c| read_rows(c, rows.clone()))?;
            let results = Block { operation, expert, tokens: &tokens, c: &c }.compute()?;
            y.fill_rows(rows, |token, channel| results[channel * tokens.count() + token]);
        }
    }
    Ok(())
}

fn read_rows(matrix: Matrix, rows: Range<usize>) -> Result<Vec<f32>> {
    let columns = matrix.shape()[1];
    let mut values = buffer::try_zeroed(rows.len() * columns)?;
    rows.zip(values.chunks_mut(columns)).for_each(|(row, out)| matrix.read_row(row, out));
    Ok(values)
}

/// Some tokens of one expert.
struct Block<'a> {
    operation: &'a Operation<'a>,
    expert: usize,
    tokens: &'a Tokens,
    /// `[tokens, N]`, or empty.
    c: &'a [f32],
}

impl Block<'_> {
    /// The results before rounding, as `[N, tokens]`, so that each task owns a contiguous part.
    fn compute(&self) -> Result<Vec<f32>> {
        let up = &self.operation.weights[self.expert];
        let gate = self.operation.gate.map(|gates| &gates[self.expert]);
        let ([n, k], count, epilogue) = (up.shape(), self.tokens.count(), self.operation.epilogue);
        let activate = |value| activate(epilogue.activation, value) * epilogue.out_scale;
        let mut results = buffer::try_zeroed(n * count)?;
        let panels = results.par_chunks_mut(ROWS * count).enumerate();
        let panels = panels.with_min_len(PRODUCTS_PER_TASK.div_ceil(ROWS * k * count));
        threads::run(|| {
            panels.for_each_init(
                || (Panel::new(k), vec![0.0; ROWS * count]),
                |(panel, gates), (index, results)| {
                    self.linear(up, index * ROWS, panel, results);
                    if let Some(gate) = gate {
                        self.linear(gate, index * ROWS, panel, &mut gates[..results.len()]);
                        results.iter_mut().zip(gates).for_each(|(result, gate)| *result *= activate(*gate));
                    } else {
                        results.iter_mut().for_each(|result| *result = activate(*result));
                    }
                },
            )
        });
        Ok(results)
    }

    /// `alpha * sum + beta * c + bias` for the channels from `first`.
    fn linear(&self, weights: &Weights, first: usize, panel: &mut Panel, out: &mut [f32]) {
        panel.multiply(weights, first, self.tokens, out);
        let epilogue = self.operation.epilogue;
        for (channel, out) in (first..).zip(out.chunks_mut(self.tokens.count())) {
            let scale = weights.inner().scale_after_sum(channel);
            let bias = weights.bias().map_or(0.0, |bias| bias[channel]);
            for (token, out) in out.iter_mut().enumerate() {
                let c = if self.c.is_empty() { 0.0 } else { self.c[token * weights.n() + channel] };
                *out = self.tokens.rescale(token, *out) * scale * epilogue.alpha + epilogue.beta * c + bias;
            }
        }
    }
}

#[inline]
fn activate(activation: Activation, v: f32) -> f32 {
    let relu = if v < 0.0 { 0.0 } else { v };
    match activation {
        Activation::Identity => v,
        Activation::Relu => relu,
        Activation::Gelu => 0.5 * v * (1.0 + (0.797_884_6 * (v + 0.044_715 * v * v * v)).tanh()),
        Activation::Silu => v / (1.0 + (-v).exp()),
        Activation::ReluSquared => relu * relu,
    }
}
