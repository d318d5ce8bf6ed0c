//! The register-blocked dot products, compiled once for any CPU and once for AVX2 with FMA.

use std::ops::Range;

use lowbit_kernels::layout::Accumulator;

use super::tokens::Tokens;
use crate::Weights;

pub(super) const LANES: usize = 8;
/// Weight rows and tokens in a tile. Its 12 sums and 4 operands fill AVX2's 16 registers.
pub(super) const ROWS: usize = 4;
pub(super) const TOKENS: usize = 3;
/// A ternary product is at most 256 in size, so f32 adds 2^16 of them exactly.
const EXACT_VECTORS: usize = (1 << 16) / LANES;

/// One vector, aligned so that no load straddles a cache line.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(32))]
pub(super) struct Lanes([f32; LANES]);

/// A task's decoded weight rows.
pub(super) struct Panel {
    rows: [Vec<Lanes>; ROWS],
    codes: Vec<u8>,
}

impl Panel {
    pub(super) fn new(k: usize) -> Self {
        Self { rows: std::array::from_fn(|_| vec![Lanes::default(); k.div_ceil(LANES)]), codes: vec![0; k] }
    }

    /// Fills `sums`, `[at most ROWS, tokens]`, for the weight rows from `first`.
    pub(super) fn multiply(&mut self, weights: &Weights, first: usize, tokens: &Tokens, sums: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has both features that the function is compiled for.
            return unsafe { self.multiply_avx2(weights, first, tokens, sums) };
        }
        self.multiply_with::<{ cfg!(target_arch = "aarch64") }>(weights, first, tokens, sums);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn multiply_avx2(&mut self, weights: &Weights, first: usize, tokens: &Tokens, sums: &mut [f32]) {
        self.multiply_with::<true>(weights, first, tokens, sums);
    }

    #[inline(always)]
    fn multiply_with<const FMA: bool>(
        &mut self,
        weights: &Weights,
        first: usize,
        tokens: &Tokens,
        sums: &mut [f32],
    ) {
        let count = tokens.count();
        for (row, out) in self.rows.iter_mut().enumerate().take(sums.len() / count) {
            weights.decode_row(first + row, &mut self.codes, bytemuck::cast_slice_mut(out));
        }
        let integers = match weights.format().accumulator {
            Accumulator::I32 { .. } => true,
            Accumulator::F32 | Accumulator::Short => false,
        };
        let tiled = count - count % TOKENS;
        for token in (0..tiled).step_by(TOKENS) {
            self.tile::<FMA, TOKENS>(tokens, token, integers, sums);
        }
        for token in tiled..count {
            self.tile::<FMA, 1>(tokens, token, integers, sums);
        }
    }

    #[inline(always)]
    fn tile<const FMA: bool, const T: usize>(
        &self,
        tokens: &Tokens,
        first: usize,
        integers: bool,
        sums: &mut [f32],
    ) {
        let width = self.rows[0].len();
        let run = if integers { EXACT_VECTORS } else { width };
        // f64 holds both a single f32 run and the total of a ternary row's runs exactly.
        let mut totals = [[0.0; T]; ROWS];
        for start in (0..width).step_by(run) {
            let lanes = self.dot::<FMA, T>(tokens, first, start..width.min(start + run));
            for (total, lanes) in totals.as_flattened_mut().iter_mut().zip(lanes.as_flattened()) {
                let [a, b, c, d, e, f, g, h] = lanes.0;
                *total += f64::from(((a + e) + (c + g)) + ((b + f) + (d + h)));
            }
        }
        for (sums, totals) in sums.chunks_mut(tokens.count()).zip(totals) {
            sums[first..first + T].copy_from_slice(&totals.map(|total| total as f32));
        }
    }

    #[inline(always)]
    fn dot<const FMA: bool, const T: usize>(
        &self,
        tokens: &Tokens,
        first: usize,
        range: Range<usize>,
    ) -> [[Lanes; T]; ROWS] {
        let (start, length) = (range.start, range.len());
        let w: [&[Lanes]; ROWS] = std::array::from_fn(|row| &self.rows[row][start..][..length]);
        let x: [&[Lanes]; T] = std::array::from_fn(|token| &tokens.row(first + token)[start..][..length]);
        let mut sums = [[Lanes::default(); T]; ROWS];
        for at in 0..length {
            for row in 0..ROWS {
                for token in 0..T {
                    sums[row][token] = multiply_add::<FMA>(w[row][at], x[token][at], sums[row][token]);
                }
            }
        }
        // Hides the additions across lanes from the vectoriser, which would otherwise shape the loop for them.
        std::hint::black_box(sums)
    }
}

#[inline(always)]
fn multiply_add<const FMA: bool>(w: Lanes, x: Lanes, mut sum: Lanes) -> Lanes {
    for lane in 0..LANES {
        let (w, x) = (w.0[lane], x.0[lane]);
        sum.0[lane] = if FMA { w.mul_add(x, sum.0[lane]) } else { w * x + sum.0[lane] };
    }
    sum
}
