//! int4 and int8 weights, decoded for the CPU back end.

use super::IntWeights;
use crate::format::{Decode, Groups};

impl Decode for IntWeights {
    #[inline(always)]
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
        let codes = if self.bits() == 8 {
            self.codes().row(row)
        } else {
            self.codes().unpack_row(row, scratch);
            scratch
        };
        let first = row * self.group_count();
        let size = match self.groups() {
            Groups::PerChannel => codes.len(),
            Groups::Size(size) => *size,
            Groups::Indexed { count, index } => {
                let affines: Vec<Affine> = (first..first + count).map(|at| Affine::at(self, at)).collect();
                for ((out, &code), &group) in out.iter_mut().zip(codes).zip(index) {
                    *out = affines[group as usize].apply(code);
                }
                return;
            }
        };
        for (group, (out, codes)) in out.chunks_mut(size).zip(codes.chunks(size)).enumerate() {
            let affine = Affine::at(self, first + group);
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = affine.apply(code);
            }
        }
    }

    fn scale_after_sum(&self, _: usize) -> f32 {
        1.0
    }
}

/// A group's map from codes to values.
struct Affine {
    zero_point: f32,
    scale: f32,
    zero: f32,
}

impl Affine {
    #[inline(always)]
    fn at(weights: &IntWeights, at: usize) -> Self {
        Self {
            zero_point: weights.zero_point(at).into(),
            scale: weights.scales()[at],
            zero: weights.zero(at),
        }
    }

    #[inline(always)]
    fn apply(&self, code: u8) -> f32 {
        (f32::from(code) - self.zero_point) * self.scale + self.zero
    }
}
