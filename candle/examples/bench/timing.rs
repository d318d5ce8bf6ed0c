//! Checks and times calls of `forward` as a program makes them: with no graph, and with the host's time and y's allocation.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor};

const SAMPLES: usize = 7;
/// Long enough to hide the wait at a sample's end.
const SAMPLE_TIME: Duration = Duration::from_millis(5);
/// A GPU's rest after a sample, over the sample's length. Without one, large products slow as the card heats.
const REST: u32 = 3;

/// One library's copies of a layer, which calls take in turn.
pub struct Contender {
    pub name: &'static str,
    pub copies: Vec<Box<dyn Module>>,
    /// The relative error that it may have.
    pub tolerance: f32,
}

impl Contender {
    /// Runs every copy, which also warms them up. The worst element counts too, as a norm would hide one bad tile.
    pub fn check(&self, x: &Tensor, expected: &Tensor) -> Result<()> {
        let sizes = |values: &Tensor| {
            let norm = values.sqr()?.sum(1)?.sum(0)?.sqrt()?.to_scalar::<f32>()?;
            anyhow::Ok((norm, values.abs()?.max(1)?.max(0)?.to_scalar::<f32>()?))
        };
        let (norm, largest) = sizes(expected)?;
        for copy in &self.copies {
            let (error, worst) = sizes(&(copy.forward(x)?.to_dtype(DType::F32)? - expected)?)?;
            let (error, worst) = (error / norm, worst / largest);
            ensure!(
                error <= self.tolerance && worst <= 2.0 * self.tolerance,
                "{} is wrong: its error is {error:.1e}, and {worst:.1e} at worst",
                self.name
            );
        }
        Ok(())
    }

    /// The time of one call, over so many turns through the copies.
    fn sample(&self, x: &Tensor, turns: u32) -> Result<Duration> {
        x.device().synchronize()?;
        let started = Instant::now();
        for _ in 0..turns {
            self.copies.iter().try_for_each(|copy| copy.forward(x).map(drop))?;
        }
        x.device().synchronize()?;
        let time = started.elapsed();
        if !x.device().is_cpu() {
            thread::sleep(time * REST);
        }
        Ok(time / (turns * self.copies.len() as u32))
    }

    fn turns_for_a_sample(&self, x: &Tensor) -> Result<u32> {
        let turn = self.sample(x, 1)? * self.copies.len() as u32;
        Ok(SAMPLE_TIME.div_duration_f64(turn).ceil() as u32)
    }
}

/// Each one's median time for a call. They take turns, so that a drift in the clock's speed reaches both.
pub fn race(contenders: &[Contender; 2], x: &Tensor) -> Result<[Duration; 2]> {
    let turns = [contenders[0].turns_for_a_sample(x)?, contenders[1].turns_for_a_sample(x)?];
    let mut samples = [[Duration::ZERO; SAMPLES]; 2];
    for sample in 0..SAMPLES {
        for (times, (contender, turns)) in samples.iter_mut().zip(contenders.iter().zip(turns)) {
            times[sample] = contender.sample(x, turns)?;
        }
    }
    Ok(samples.map(|mut times| *times.select_nth_unstable(SAMPLES / 2).1))
}
