//! Dot products, with the error that each kind of hardware sum can add.

use super::estimate::{Estimate, F32_ERROR};
use super::numbers::{half_step, stored_as};
use super::scaled::Scaled;
use crate::DType;
use crate::op::Accumulation;

/// Hopper aligns FP8 products and their sum to the largest of them, and truncates to 13 further bits.
const FP8_LAST_PLACE: f64 = 1.0 / 8192.0;
/// An e4m3 subnormal is aligned as if it were this large.
const E4M3_MIN_NORMAL: f64 = 1.0 / 64.0;
/// Products in one FP8 instruction, after which the sum itself is truncated.
const FP8_INSTRUCTION_K: f64 = 32.0;

fn inner_product(x: &[f64], w: &[f64]) -> f64 {
    x.iter().zip(w).map(|(x, w)| x * w).sum()
}

/// The scales apply once, after the whole integer sum, so that a sum of zero stays exactly zero.
pub(super) fn integer_sum(x: &Scaled, w: &Scaled) -> Estimate {
    Estimate::exactly(inner_product(&x.values, &w.values) * x.scales[0] * w.scales[0])
}

/// For data on which f64 makes no error.
pub(super) fn exact_sum(x: &Scaled, w: &Scaled) -> f64 {
    let blocks = x.by_block().zip(w.by_block());
    blocks.map(|((x, x_scale), (w, w_scale))| inner_product(x, w) * x_scale * w_scale).sum()
}

/// What rounding each weight to x's type adds to it, and the most that it could.
pub(super) fn roundings(w: &Scaled, addend: impl Fn(usize) -> f64, x: DType) -> Vec<[f64; 2]> {
    let rounding = |(column, &value): (usize, &f64)| {
        let rounded = stored_as(x, value as f32);
        // The weight is formed in f32 first, where the addend may cancel most of the product.
        let forming = F32_ERROR * ((value - addend(column)).abs() + value.abs());
        [if rounded.is_finite() { rounded - value } else { 0.0 }, half_step(value, x) + forming]
    };
    w.values.iter().enumerate().map(rounding).collect()
}

/// Each weight may have its rounding, and the products are added in f32. Both rows have scales of 1.
pub(super) fn f32_sum(x: &Scaled, w: &Scaled, roundings: impl Iterator<Item = [f64; 2]>) -> Estimate {
    let [mut sum, mut sizes, mut squares, mut drift, mut worst, mut variance] = [0.0; 6];
    for ((x, w), [moved, most]) in x.values.iter().zip(&w.values).zip(roundings) {
        let (product, error) = (x * w, x * most);
        sum += product;
        sizes += product.abs();
        squares += product * product;
        drift += x * moved;
        worst += error.abs();
        variance += error * error;
    }
    Estimate::exactly(sum).summed_in_f32(w.values.len(), sizes, squares).with_error(
        worst,
        drift.abs(),
        variance.sqrt(),
    )
}

/// Each product loses less than a last place, towards zero. So the losses of positive and negative products
/// cancel, except for the excess of one sign.
pub(super) fn truncated_sum(x: &Scaled, w: &Scaled, accumulation: Accumulation) -> Estimate {
    let (mut run, mut losses) = (Run::default(), Losses::default());
    let [mut sum, mut sizes, mut squares, mut unscaled] = [0.0; 4];
    let mut last_scale = 0.0;
    for ((x, x_scale), (w, w_scale)) in x.by_block().zip(w.by_block()) {
        let scale = x_scale * w_scale;
        if accumulation == Accumulation::Promoted || scale != last_scale {
            losses.add(std::mem::take(&mut run), last_scale);
        }
        last_scale = scale;
        let before = run.sum;
        x.iter().zip(w).for_each(|(&x, &w)| run.add(x, w));
        let part = (run.sum - before) * scale;
        sum += part;
        sizes += part.abs();
        squares += part * part;
        unscaled += (run.sum - before).abs();
    }
    losses.add(run, last_scale);
    Estimate::exactly(sum)
        .summed_in_f32(w.values.len(), sizes, squares)
        .with_error(losses.worst, losses.excess.abs() + losses.of_sums, losses.variance.sqrt())
        // The product of two tiny scales may vanish in f32.
        .widened(unscaled * f64::from(f32::MIN_POSITIVE))
}

/// Products that stay in the tensor core's accumulator together.
#[derive(Default)]
struct Run {
    sum: f64,
    lowest_sum: f64,
    highest_sum: f64,
    largest_product: f64,
    count: f64,
    /// Positive products less negative ones.
    excess: f64,
}

impl Run {
    fn add(&mut self, x: f64, w: f64) {
        let product = x * w;
        if product != 0.0 {
            self.sum += product;
            self.lowest_sum = self.lowest_sum.min(self.sum);
            self.highest_sum = self.highest_sum.max(self.sum);
            self.largest_product =
                self.largest_product.max(x.abs().max(E4M3_MIN_NORMAL) * w.abs().max(E4M3_MIN_NORMAL));
            self.count += 1.0;
            self.excess += product.signum();
        }
    }
}

#[derive(Default)]
struct Losses {
    worst: f64,
    excess: f64,
    of_sums: f64,
    variance: f64,
}

impl Losses {
    fn add(&mut self, run: Run, scale: f64) {
        // Wherever K is split, no partial sum is larger than the span of the running sum.
        let last_place = FP8_LAST_PLACE * (run.highest_sum - run.lowest_sum).max(run.largest_product) * scale;
        let instructions = (run.count / FP8_INSTRUCTION_K).ceil();
        self.worst += (run.count + 2.0 * instructions) * last_place.abs();
        self.excess += run.excess * last_place;
        // The sum loses bits only when its exponent grows, which a random walk does about this often.
        self.of_sums += instructions.sqrt() * last_place.abs();
        self.variance += run.count * (last_place / 2.0).powi(2);
    }
}
