//! The random numbers of a case.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::Data;
use crate::{Result, buffer};

pub(super) struct Draw {
    pub rng: SmallRng,
    pub data: Data,
}

impl Draw {
    pub fn new(data: Data, seed: u64) -> Self {
        Self { rng: SmallRng::seed_from_u64(seed), data }
    }

    /// A stream for each row, so that rows can be filled in parallel and in any order.
    pub fn rows(&mut self) -> impl Fn(usize) -> Self + Sync + use<> {
        let (data, base) = (self.data, self.rng.random::<u64>());
        move |row| Self::new(data, base.wrapping_add(row as u64))
    }

    /// An integer from -2 to 2, or a bell-shaped value of deviation 1.
    #[inline]
    pub fn value(&mut self) -> f32 {
        match self.data {
            Data::Exact => f32::from(self.rng.random_range(-2..=2i8)),
            Data::Real => {
                let parts: [i16; 4] = bytemuck::cast(self.rng.random::<u64>());
                parts.iter().map(|&part| f32::from(part)).sum::<f32>() / 37837.0
            }
        }
    }

    /// `[rows, columns]` scales around `centre`, a power of two. Exact ones take four powers of two, and
    /// differ from those beside and above them.
    pub fn scales(&mut self, [rows, columns]: [usize; 2], centre: f32) -> Result<Vec<f32>> {
        let mut scales = buffer::try_with_capacity(rows * columns)?;
        while scales.len() < rows * columns {
            let scale = match self.data {
                Data::Exact => centre * f32::from(1u8 << self.rng.random_range(0..4)) / 4.0,
                Data::Real => centre * self.rng.random_range(0.5..2.0),
            };
            let above = scales.len().checked_sub(columns).map(|at| &scales[at]);
            if scales.last() != Some(&scale) && above != Some(&scale) {
                scales.push(scale);
            }
        }
        Ok(scales)
    }

    /// Exact biases are multiples of 1/64 that all differ within any 251 channels.
    pub fn biases(&mut self, n: usize) -> Result<Vec<f32>> {
        let start = self.rng.random_range(0..251);
        let bias = |channel: usize| match self.data {
            Data::Exact => (((start + channel * 97) % 251) as f32 - 125.0) / 64.0,
            Data::Real => self.value(),
        };
        buffer::try_collect(n, (0..n).map(bias))
    }

    /// A factor other than 1: a power of two, or any real.
    pub fn factor(&mut self) -> f32 {
        match self.data {
            Data::Exact => [0.25, 0.5, 2.0, -0.5][self.rng.random_range(0..4)],
            Data::Real => self.rng.random_range(0.3..0.9),
        }
    }
}
