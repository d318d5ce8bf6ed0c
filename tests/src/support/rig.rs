//! Runs one body of tests on every device.

use std::any::Any;
use std::fmt::Debug;
use std::sync::{PoisonError, RwLock};

use anyhow::Result;
use lowbit::Device;
use lowbit::gpu::Gpu;
use lowbit_emulator::Profile;
use lowbit_kernels::target::Target as KernelTarget;
use rayon::prelude::*;

/// Tests that measure or exhaust memory run alone.
static TURNS: RwLock<()> = RwLock::new(());
const FAILURES_SHOWN: usize = 12;
const CARD_VARIABLE: &str = "LOWBIT_TEST_CARD";
const OLDER_CARDS: [(&str, Profile); 4] = [
    ("a100", Profile::A100),
    ("rtx3090", Profile::RTX_3090),
    ("rtx4090", Profile::RTX_4090),
    ("rtx5090", Profile::RTX_5090),
];

/// Makes a test of each function for each of these targets.
macro_rules! tests {
    ([$($target:ident),*] $how:ident: $tests:tt) => { $(tests!(@target $target $how $tests);)* };
    (everywhere $how:ident: $tests:tt) => { tests!([cpu, emulator, emulator_sm80, cuda, cuda_sm80] $how: $tests); };
    (@target cpu $($rest:tt)*) => { tests!(@module cpu (|_| $crate::support::Target::Cpu) [] $($rest)*); };
    (@target emulator $($rest:tt)*) => { tests!(@module emulator (|_| $crate::support::Target::Emulator) [] $($rest)*); };
    (@target emulator_sm80 $($rest:tt)*) => { tests!(@module emulator_sm80 ($crate::support::Target::emulated_for) [] $($rest)*); };
    (@target cuda $($rest:tt)*) => { tests!(@module cuda (|_| $crate::support::Target::Cuda) [ignore = "needs a Hopper GPU"] $($rest)*); };
    (@target cuda_sm80 $($rest:tt)*) => {
        tests!(@module cuda_sm80 (|_| $crate::support::Target::CudaSm80) [ignore = "needs an NVIDIA GPU"] $($rest)*);
    };
    (@module $module:ident $target:tt $attribute:tt $how:ident [$($test:ident),* $(,)?]) => {
        mod $module {
            $(tests!(@test $target $attribute $how $test);)*
        }
    };
    (@test ($target:expr) [$($attribute:meta)?] $how:ident $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            super::$test(&$crate::support::Rig::$how($target, concat!(module_path!(), "::", stringify!($test))));
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Emulator,
    /// An emulated card that has no wgmma.
    EmulatorSm80(Profile),
    Cuda,
    /// The same kernels on a GPU: Ada's if `LOWBIT_FORCE_SM89` is set.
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
    /// The older card that `LOWBIT_TEST_CARD` names. Without it, the tests are dealt out among them by name.
    pub fn emulated_for(test: &str) -> Self {
        let Ok(wanted) = std::env::var(CARD_VARIABLE) else {
            return Self::EmulatorSm80(
                OLDER_CARDS[test.bytes().map(usize::from).sum::<usize>() % OLDER_CARDS.len()].1,
            );
        };
        let card = OLDER_CARDS.iter().find(|(name, _)| *name == wanted);
        Self::EmulatorSm80(
            card.unwrap_or_else(|| panic!("{CARD_VARIABLE} is none of {:?}", OLDER_CARDS.map(|card| card.0)))
                .1,
        )
    }

    /// On a GPU, each call gives the same card with a stream of its own.
    pub fn open(self) -> Device {
        let device = match self {
            Self::Cpu => return Device::cpu(),
            Self::Emulator => Device::emulator().unwrap().force_sm80(false),
            Self::EmulatorSm80(profile) => Device::over(Gpu::emulator(profile)).unwrap(),
            Self::Cuda => Device::cuda(0).unwrap().force_sm80(false),
            Self::CudaSm80 => match Device::cuda(0).unwrap() {
                device if is_hopper(&device) => device.force_sm80(true),
                device => device,
            },
        };
        assert_eq!(is_hopper(&device), self.is_hopper(), "{device} is not what this test needs");
        device
    }

    fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaSm80)
    }

    /// The instruction set of most of its kernels, unless it is the CPU.
    pub fn kernels(self) -> KernelTarget {
        if self.is_hopper() { KernelTarget::SM_90A } else { KernelTarget::SM_80 }
    }

    pub fn is_hopper(self) -> bool {
        matches!(self, Self::Emulator | Self::Cuda)
    }
}

pub fn is_hopper(device: &Device) -> bool {
    device.gpu().is_some_and(Gpu::is_hopper)
}

impl Rig {
    pub fn together(target: fn(&str) -> Target, path: &'static str) -> Self {
        Self {
            target: target(path),
            path,
            _turn: Box::new(TURNS.read().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    pub fn alone(target: fn(&str) -> Target, path: &'static str) -> Self {
        Self {
            target: target(path),
            path,
            _turn: Box::new(TURNS.write().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    /// The name that selects this test.
    pub fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// How much work to do without a GPU, and with one. `LOWBIT_TEST_THOROUGH` gives every device the latter.
    pub fn effort<T>(&self, without_gpu: T, with_gpu: T) -> T {
        if self.target.is_gpu() || super::is_thorough() { with_gpu } else { without_gpu }
    }

    /// Checks every item, and then reports all that failed. A GPU takes them in parallel, but for racecheck, which would lose
    /// track of launches.
    pub fn each<T: Debug + Sync, R: Send>(
        &self,
        items: &[T],
        check: impl Fn(&Device, &T) -> Result<R> + Sync,
    ) -> Vec<R> {
        let target = self.target;
        if !target.is_gpu() || super::is_under_racecheck() {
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
