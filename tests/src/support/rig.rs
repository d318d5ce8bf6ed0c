//! Runs one body of tests on every device.

use std::any::Any;
use std::fmt::Debug;
use std::sync::{PoisonError, RwLock};

use anyhow::Result;
use lowbit::Device;
use lowbit_formats::cases::Op;
use lowbit_kernels::target::Target as KernelTarget;
use rayon::prelude::*;

/// Tests that measure or exhaust memory run alone.
static TURNS: RwLock<()> = RwLock::new(());
const FAILURES_SHOWN: usize = 12;

/// Makes a test of each function for each of these targets.
macro_rules! tests {
    ([$($target:ident),*] $how:ident: $tests:tt) => { $(tests!(@target $target $how $tests);)* };
    (everywhere $how:ident: $tests:tt) => { tests!([cpu, emulator, emulator_sm80, cuda, cuda_sm80] $how: $tests); };
    (@target cpu $($rest:tt)*) => { tests!(@module cpu Cpu [] $($rest)*); };
    (@target emulator $($rest:tt)*) => { tests!(@module emulator Emulator [] $($rest)*); };
    (@target emulator_sm80 $($rest:tt)*) => { tests!(@module emulator_sm80 EmulatorSm80 [] $($rest)*); };
    (@target cuda $($rest:tt)*) => { tests!(@module cuda Cuda [ignore = "needs a Hopper GPU"] $($rest)*); };
    (@target cuda_sm80 $($rest:tt)*) => {
        tests!(@module cuda_sm80 CudaSm80 [ignore = "needs an NVIDIA GPU"] $($rest)*);
    };
    (@module $module:ident $target:ident $attribute:tt $how:ident [$($test:ident),* $(,)?]) => {
        mod $module {
            $(tests!(@test $target $attribute $how $test);)*
        }
    };
    (@test $target:ident [$($attribute:meta)?] $how:ident $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            super::$test(&$crate::support::Rig::$how($crate::support::Target::$target, concat!(module_path!(), "::", stringify!($test))));
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Emulator,
    EmulatorSm80,
    Cuda,
    CudaSm80,
}

/// One test's device.
pub struct Rig {
    target: Target,
    /// The test's path, with the crate's name.
    path: &'static str,
    _turn: Box<dyn Any>,
}

impl Target {
    /// On a GPU, each call gives the same card with a stream of its own.
    pub fn open(self) -> Device {
        let device = match self {
            Self::Cpu => Ok(Device::cpu()),
            Self::Emulator => Device::emulator(),
            Self::EmulatorSm80 => Device::emulated_ampere(),
            Self::Cuda | Self::CudaSm80 => Device::cuda(0),
        };
        let device = device.unwrap().force_sm80(self == Self::CudaSm80);
        assert_eq!(device.supports_fp8(), self.has_fp8(), "{device} is not what this test needs");
        device
    }

    fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaSm80)
    }

    /// The instruction set of its kernels, unless it is the CPU.
    pub fn kernels(self) -> KernelTarget {
        if self.has_fp8() { KernelTarget::SM_90A } else { KernelTarget::SM_80 }
    }

    pub fn has_fp8(self) -> bool {
        !matches!(self, Self::EmulatorSm80 | Self::CudaSm80)
    }
}

impl Rig {
    pub fn together(target: Target, path: &'static str) -> Self {
        Self { target, path, _turn: Box::new(TURNS.read().unwrap_or_else(PoisonError::into_inner)) }
    }

    pub fn alone(target: Target, path: &'static str) -> Self {
        Self { target, path, _turn: Box::new(TURNS.write().unwrap_or_else(PoisonError::into_inner)) }
    }

    /// The name that selects this test.
    pub fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// The operations that this device has.
    pub fn ops(&self) -> Vec<Op> {
        Op::ALL.iter().copied().filter(|&op| self.target.has_fp8() || !op.needs_fp8()).collect()
    }

    /// How much work to do without a GPU, and with one. `LOWBIT_TEST_THOROUGH` gives every device the latter.
    pub fn effort<T>(&self, without_gpu: T, with_gpu: T) -> T {
        if self.target.is_gpu() || super::is_thorough() { with_gpu } else { without_gpu }
    }

    /// Checks every item, and then reports all that failed. A GPU takes them in parallel.
    pub fn each<T: Debug + Sync, R: Send>(
        &self,
        items: &[T],
        check: impl Fn(&Device, &T) -> Result<R> + Sync,
    ) -> Vec<R> {
        let target = self.target;
        if !target.is_gpu() {
            return self.each_in_turn(items, check);
        }
        report(items, items.par_iter().map(|item| check(&target.open(), item)).collect())
    }

    /// As [`Self::each`], one item at a time. They share an emulator, whose schedule differs for each launch.
    pub fn each_in_turn<T: Debug, R>(&self, items: &[T], check: impl Fn(&Device, &T) -> Result<R>) -> Vec<R> {
        let device = self.target.open();
        report(items, items.iter().map(|item| check(&device, item)).collect())
    }
}

fn report<T: Debug, R>(items: &[T], results: Vec<Result<R>>) -> Vec<R> {
    assert!(!items.is_empty(), "there is nothing to check");
    let failures: Vec<String> = (items.iter().zip(&results))
        .filter_map(|(item, result)| result.as_ref().err().map(|error| format!("{item:?}: {error:#}")))
        .collect();
    let shown = failures[..failures.len().min(FAILURES_SHOWN)].join("\n");
    assert!(failures.is_empty(), "{} of {} failed:\n{shown}", failures.len(), items.len());
    results.into_iter().flatten().collect()
}
