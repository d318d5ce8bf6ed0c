//! Times the ways to run a layer, with weights that come from memory and not from a cache.

use crate::backend::Choice;
use crate::device::{Device, DeviceKind};
use crate::error::{Error, Result};
use crate::gpu::{Gpu, Timer};
use crate::launch::Launch;
use crate::linear::Linear;

/// How many copies of weights of this size timed launches should rotate through, so that none come from a cache.
pub fn rotated_copies(device: &Device, weight_bytes: usize) -> usize {
    /// Eight times an H100's L2. Loads that ask to be evicted first still find some hits at three times.
    const ROTATED_BYTES: usize = 400_000_000;
    /// Only layers under 400 kB reach this.
    const MOST_COPIES: usize = 1024;
    if device.kind() == DeviceKind::Emulator {
        1
    } else {
        ROTATED_BYTES.div_ceil(weight_bytes).min(MOST_COPIES)
    }
}

/// The copies of one layer through which timed launches rotate.
#[derive(Debug)]
pub struct Track {
    gpu: Gpu,
    copies: Vec<Linear>,
}

impl Track {
    /// Calls `build` for each copy.
    pub fn new(device: &Device, build: impl Fn() -> Result<Linear>) -> Result<Self> {
        let gpu = device.gpu().ok_or_else(|| Error::Unsupported("only a GPU has choices to time".into()))?;
        let mut copies = vec![build()?];
        for _ in 1..rotated_copies(device, copies[0].device_bytes()) {
            copies.push(build()?);
        }
        Ok(Self { gpu: gpu.clone(), copies })
    }

    /// Any one of the copies.
    pub fn layer(&self) -> &Linear {
        &self.copies[0]
    }

    /// How many launches it takes to use each copy once.
    pub fn lap(&self) -> usize {
        self.copies.len()
    }

    /// Microseconds a launch. The launch's own stream is not used.
    ///
    /// # Safety
    /// The operands suit the layer, as [`Linear::launch`] requires, and no other work uses them.
    pub unsafe fn time(&self, launch: &Launch, choice: Choice, timer: Timer) -> Result<f64> {
        let layers: Vec<Linear> = self.copies.iter().map(|layer| layer.clone().force(choice)).collect();
        // SAFETY: the caller's promise, and the timer uses one stream and waits for it.
        let timing = unsafe {
            timer.time(&self.gpu, |index, stream| {
                layers[index % layers.len()].launch(&Launch { stream, ..*launch })
            })
        };
        Ok(timing?.median_us)
    }
}
