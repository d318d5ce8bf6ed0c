//! Sums of terms whose errors come from different weights, and so do not line up.

use super::estimate::{DEVIATIONS, Estimate, F32_ERROR};

/// A sum that is more than this many times as large as chance would make it has terms that are alike.
const CHANCE: f64 = 3.0;

/// A sum so far.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct IndependentSum {
    value: f64,
    terms: f64,
    sizes: f64,
    bounds: f64,
    typicals: f64,
    squared_bounds: f64,
    squared_typicals: f64,
}

impl IndependentSum {
    pub fn add(&mut self, term: Estimate) {
        self.value += term.value;
        self.terms += 1.0;
        self.sizes += term.value.abs();
        self.bounds += term.bound;
        self.typicals += term.typical;
        // A rounding's bound is one deviation, and a long sum's is already several.
        self.squared_bounds += term.bound.max(DEVIATIONS * term.typical).powi(2);
        self.squared_typicals += term.typical.powi(2);
    }

    pub fn estimate(self) -> Estimate {
        // Terms that are alike err alike, and then the whole sum moves by their share of error.
        let aligned = if self.sizes > 0.0 { self.typicals * self.value.abs() / self.sizes } else { 0.0 };
        let deviation = self.squared_typicals.sqrt();
        let typical = if aligned > CHANCE * deviation { aligned } else { deviation };
        let bound = self.bounds.min(self.squared_bounds.sqrt() + typical - deviation);
        Estimate { value: self.value, bound, typical }
    }

    /// With the errors of the additions themselves, in any order.
    pub fn added_in_f32(self) -> Estimate {
        self.estimate().widened(self.terms * F32_ERROR * (self.sizes + self.bounds))
    }
}
