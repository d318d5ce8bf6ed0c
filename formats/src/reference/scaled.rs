//! A row of x or of the weights, apart from its scales.

/// The columns that share a block scale.
pub(super) const BLOCK: usize = 128;

/// Values as the tensor cores take them, and the factor of each block.
pub(super) struct Scaled {
    pub values: Vec<f64>,
    pub scales: Vec<f64>,
}

impl Scaled {
    pub fn new(values: impl Iterator<Item = f64>, scale_of_block: impl Fn(usize) -> f64) -> Self {
        let values: Vec<f64> = values.collect();
        Self { scales: (0..values.len().div_ceil(BLOCK)).map(scale_of_block).collect(), values }
    }

    pub fn by_block(&self) -> impl Iterator<Item = (&[f64], f64)> {
        self.values.chunks(BLOCK).zip(self.scales.iter().copied())
    }

    /// The values, times their scales.
    pub fn into_real(mut self) -> Vec<f64> {
        for (values, scale) in self.values.chunks_mut(BLOCK).zip(self.scales) {
            values.iter_mut().for_each(|value| *value *= scale);
        }
        self.values
    }

    pub fn largest(&self) -> f64 {
        self.by_block()
            .flat_map(|(values, scale)| values.iter().map(move |value| (value * scale).abs()))
            .fold(0.0, f64::max)
    }
}
