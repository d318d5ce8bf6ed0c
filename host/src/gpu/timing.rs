//! Times launches as an engine runs them: back to back in a graph.

use std::time::Duration;

use super::card::RawStream;
use super::handle::Gpu;
use crate::error::{Result, ensure};

/// How to time.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    /// Launches in the graph.
    pub launches: usize,
    /// Timed replays of it.
    pub samples: usize,
    /// The pause before each sample, since a card slows down under sustained load.
    pub rest: Duration,
}

/// Microseconds a launch, over the samples.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The figure to report.
    pub median_us: f64,
    /// The fastest sample.
    pub min_us: f64,
    /// The slowest sample.
    pub max_us: f64,
}

impl Timer {
    /// Captures `launch(i, stream)` for each `i` below `launches`, and times replays. The work has finished on return.
    ///
    /// `launch(0, _)` also runs once beforehand, outside the capture, which loads its kernels.
    ///
    /// # Safety
    /// What the launches use stays valid until this returns, and they may be repeated.
    pub unsafe fn time(
        &self,
        gpu: &Gpu,
        mut launch: impl FnMut(usize, RawStream) -> Result<()>,
    ) -> Result<Timing> {
        ensure!(self.launches > 0 && self.samples > 0, "timing needs at least one launch and one sample");
        let stream = gpu.stream()?;
        launch(0, stream.raw())?;
        stream.synchronize()?;
        let mut graph = stream.capture(|| (0..self.launches).try_for_each(|i| launch(i, stream.raw())))?;
        // SAFETY: the caller's promise; the last sample is waited for below.
        let mut replay = || unsafe { graph.replay(stream.raw()) };

        let mut samples = Vec::with_capacity(self.samples);
        for _ in 0..self.samples {
            std::thread::sleep(self.rest);
            // The card works on this replay while the host queues the timed one, so that the time has no gap in it.
            replay()?;
            let start = stream.record()?;
            replay()?;
            samples.push(stream.record()?.seconds_since(&start)? * 1e6 / self.launches as f64);
        }
        Ok(Timing::of(samples))
    }
}

impl Timing {
    /// Summarises one or more samples.
    pub fn of(mut samples_us: Vec<f64>) -> Self {
        samples_us.sort_by(f64::total_cmp);
        let last = samples_us.len() - 1;
        let median_us = samples_us[last / 2].midpoint(samples_us[last.div_ceil(2)]);
        Self { median_us, min_us: samples_us[0], max_us: samples_us[last] }
    }
}

#[cfg(test)]
mod tests {
    use super::Timing;

    #[test]
    fn the_median_ignores_outliers() {
        let odd = Timing::of(vec![900.0, 2.0, 3.0]);
        assert_eq!((odd.min_us, odd.median_us, odd.max_us), (2.0, 3.0, 900.0));
        assert_eq!(Timing::of(vec![4.0, 900.0, 1.0, 2.0]).median_us, 3.0);
    }
}
