//! Joins up and gate.

use crate::arch;
use crate::params::{Activation, Gating};
use crate::tile::epilogue::activate;
use crate::tile::fragment::each_cell;

/// Each eight's first row is up and its second is gate. The result takes the first. NaN stays NaN.
#[inline(always)]
pub fn join<const R: usize>(gating: &Gating, values: &mut [f32; R]) {
    let Gating { mut activation, limit, alpha } = *gating;
    let mut factor = 1.0;
    if limit != 0.0 {
        let at_most = |value: f32| if value > limit { limit } else { value };
        // `g sigmoid(alpha g)` is `silu(alpha g) / alpha`.
        each_cell!(for cell in R, row 0 => {
            values[cell.index()] = 1.0 - at_most(-at_most(values[cell.index()]));
            values[cell.index() + 2] = at_most(values[cell.index() + 2]) * alpha;
        });
        activation = Activation::Silu;
        factor = arch::reciprocal_approx(alpha);
    }
    if activation != Activation::Identity {
        activate::<R, 1>(activation, factor, values);
    }
    each_cell!(for cell in R, row 0 => { values[cell.index()] *= values[cell.index() + 2] });
}
