//! Slow, plain references, with a bound on the error that a correct kernel can have.
//!
//! They read the stored fields of weights and matrices, and call nothing that a packer, quantiser, kernel or the CPU
//! back end computes with, so that no fault can cancel out. `tests/independence.rs` holds them to that.
//!
//! ```
//! use lowbit_formats::op::{Matrix, Operation};
//! use lowbit_formats::{Codes, DType, Groups, IntWeights, Weights, bf16, reference};
//! let codes = Codes::from_signed(4, [1, 2], &[3, -1])?;
//! let weights = Weights::from(IntWeights::new(codes, Groups::PerChannel, vec![0.5])?);
//! let x = [bf16::ONE; 2];
//! let expected = reference::run(&Operation::new(&weights, Matrix::new(&x, [1, 2])?), DType::Bf16)?;
//! assert!(expected.check(&[bf16::ONE]).is_ok());
//! assert!(expected.check(&[bf16::from_f32(1.25)]).is_err());
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

mod compare;
mod definitions;
mod estimate;
mod gemm;
mod hidden;
mod independent;
mod int8_grid;
mod moe;
mod normed;
mod numbers;
mod ranking;
mod router;
mod scaled;
mod sums;
mod tokens;

pub use compare::{Comparison, Expected, Mismatch};
pub use gemm::{Accumulator, Gemm};
pub use moe::MoeReference;
use rayon::prelude::*;
pub use router::{ExpectedChoices, routing};

use self::definitions::{Product, definition};
use self::estimate::Estimate;
use self::tokens::{Outcome, Token};
use crate::op::{Operation, RmsNorm};
use crate::{DType, Result, Weights, threads};

/// The expected output of an operation, in the type `output`, with bounds for random real data.
pub fn run(operation: &Operation, output: DType) -> Result<Expected> {
    Reference::new(operation, output).run()
}

/// [`run`], with options.
#[derive(Debug, Clone, Copy)]
pub struct Reference<'a> {
    operation: &'a Operation<'a>,
    output: DType,
    norm: Option<&'a RmsNorm>,
    exact: bool,
    most: [usize; 2],
}

impl<'a> Reference<'a> {
    /// For an output of the type `output`.
    pub fn new(operation: &'a Operation<'a>, output: DType) -> Self {
        Self { operation, output, norm: None, exact: false, most: [usize::MAX; 2] }
    }

    /// Normalises x first. No data are exact under a root, so this overrides [`Self::exact`].
    ///
    /// Before weight-only weights, each normalised value may be rounded once to bf16's precision. Before the others, a
    /// code may differ only where its value is within f32's errors of a boundary.
    pub fn rms_norm(self, norm: &'a RmsNorm) -> Self {
        Self { norm: Some(norm), exact: false, ..self }
    }

    /// States that the data are small integers with power-of-two scales. No error is then allowed, except in
    /// a non-linear activation or a gate's product.
    pub fn exact(self, exact: bool) -> Self {
        Self { exact: exact && self.norm.is_none(), ..self }
    }

    /// Checks at most this many tokens of each expert, and channels, which makes a large problem affordable.
    /// They are spread unevenly over each axis, and include its ends.
    pub fn sample(self, tokens: usize, channels: usize) -> Self {
        Self { most: [tokens, channels], ..self }
    }

    /// Computes the expected output.
    pub fn run(self) -> Result<Expected> {
        let operation = self.operation;
        operation.validate(self.output)?;
        self.norm.map_or(Ok(()), |norm| norm.validate(operation.x))?;
        let shape = [operation.x.shape()[0], operation.weights[0].n()];
        let channels = sampled(0..shape[1], self.most[1]);
        let mut expected = Expected::new(shape, self.output, channels.clone());
        let shared_scale = tokens::shared_scale(operation, self.norm);
        for expert in 0..operation.weights.len() {
            let rows = sampled(tokens::rows_of_expert(operation, expert), self.most[0]);
            if rows.is_empty() {
                continue;
            }
            let (tokens, columns): (Vec<_>, Vec<_>) = threads::run(|| {
                let tokens: Vec<_> =
                    rows.par_iter().map(|&row| Token::new(operation, self.norm, row, shared_scale)).collect();
                let columns = channels
                    .par_iter()
                    .map(|&channel| self.output_column(expert, channel, &tokens))
                    .collect();
                (tokens, columns)
            });
            for (at, token) in tokens.iter().enumerate() {
                match token.outcome {
                    Outcome::Computed => {
                        expected.push_row(token.row, columns.iter().map(|column| column.1[at]));
                        expected.note_inputs(token.x.largest(), 0.0);
                    }
                    Outcome::AllNan => {
                        expected.push_row(token.row, columns.iter().map(|_| Estimate::exactly(f64::NAN)));
                    }
                    Outcome::Undefined => {}
                }
            }
            columns.iter().for_each(|column| expected.note_inputs(0.0, column.0));
        }
        Ok(expected)
    }

    /// One channel's largest weight, and its output for each token.
    fn output_column(&self, expert: usize, channel: usize, tokens: &[Token]) -> (f64, Vec<Estimate>) {
        let epilogue = self.operation.epilogue;
        let (largest, up) = self.before_activation(&self.operation.weights[expert], channel, tokens);
        let gate = self.operation.gate.map(|gates| self.before_activation(&gates[expert], channel, tokens));
        let output = |(at, up): (usize, Estimate)| {
            let value = match &gate {
                Some((_, gate)) => up.times(gate[at].activated(epilogue.activation)),
                None => up.activated(epilogue.activation),
            };
            value.scaled(epilogue.out_scale.into()).rounded_unless(self.exact)
        };
        let outputs = up.into_iter().enumerate().map(output).collect();
        (gate.map_or(largest, |gate| gate.0.max(largest)), outputs)
    }

    /// The largest weight in these channels of a lone matrix, and each token's outputs there, before any activation.
    fn linear_outputs(&self, channels: &[usize], tokens: &[Token]) -> (f64, Vec<Vec<Estimate>>) {
        let column = |&channel: &usize| self.before_activation(&self.operation.weights[0], channel, tokens);
        let columns: Vec<_> = threads::run(|| channels.par_iter().map(column).collect());
        let outputs = (0..tokens.len()).map(|at| columns.iter().map(|column| column.1[at]).collect());
        (columns.iter().fold(0.0, |largest, column| column.0.max(largest)), outputs.collect())
    }

    /// `alpha * sum + beta * c + bias`.
    fn before_activation(&self, weights: &Weights, channel: usize, tokens: &[Token]) -> (f64, Vec<Estimate>) {
        let Operation { epilogue, accumulation, x, .. } = *self.operation;
        let definition = definition(weights);
        let (product, w) = (definition.product(x.dtype()), definition.channel_weights(channel));
        let roundings = match product {
            Product::WeightOnly { .. } if !self.exact => {
                sums::roundings(&w, |column| definition.addend(channel, column), x.dtype())
            }
            Product::WeightOnly { .. }
            | Product::Unrounded
            | Product::ExactWeights
            | Product::Int8
            | Product::ScaledInt8(_)
            | Product::E4m3(_) => Vec::new(),
        };
        let bias = weights.bias().map_or(0.0, |bias| bias[channel].into());
        let output = |token: &Token| {
            let sum = match product {
                _ if self.exact => Estimate::exactly(sums::exact_sum(&token.x, &w)),
                Product::Unrounded | Product::ExactWeights | Product::ScaledInt8(_) => {
                    sums::f32_sum(&token.x, &w, std::iter::repeat([0.0; 2]))
                }
                Product::WeightOnly { .. } => sums::f32_sum(&token.x, &w, roundings.iter().copied()),
                Product::Int8 => sums::integer_sum(&token.x, &w),
                Product::E4m3(_) => sums::truncated_sum(&token.x, &w, accumulation),
            };
            let sum = token.leeway.as_ref().map_or(sum, |leeway| leeway.widen_sum(sum, &token.x, &w));
            let c = token.c.as_ref().map_or(0.0, |c| f64::from(epilogue.beta) * f64::from(c[channel]));
            sum.scaled(epilogue.alpha.into()).plus([c, bias], self.exact)
        };
        (w.largest(), tokens.iter().map(output).collect())
    }
}

/// All of a range, or `most` of it: its ends, and one index from each equal part, at no fixed place in a tile.
fn sampled(range: std::ops::Range<usize>, most: usize) -> Vec<usize> {
    let (length, most) = (range.len(), most.max(2));
    if length <= most {
        return range.collect();
    }
    let pick = |part: usize| {
        let (start, end) = (part * length / most, (part + 1) * length / most);
        if part == most - 1 { end - 1 } else { start + part * (part + 1) / 2 % (end - start) }
    };
    (0..most).map(|part| range.start + pick(part)).collect()
}
