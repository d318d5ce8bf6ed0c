//! One launch of a probe, and what each word of its output should be.

use std::fmt::Write;

use lowbit::gpu::{Gpu, Kernel, LaunchConfig, TensorMapSpec};
use lowbit_kernels::conformance::ProbeParams;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Every byte of the output starts as this.
pub const UNTOUCHED: u8 = 0x11;
const SHOWN_DIFFERENCES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Want {
    /// The hardware defines every bit.
    Bits(u32),
    /// An f32 NaN, whose payload PTX leaves open.
    Nan,
    /// An f32 within `bound` of `exact`.
    Near { exact: f64, bound: f64 },
}

impl Want {
    pub fn float(value: f32) -> Self {
        if value.is_nan() { Self::Nan } else { Self::Bits(value.to_bits()) }
    }

    pub fn bytes(bytes: &[u8]) -> Vec<Self> {
        words(bytes).into_iter().map(Self::Bits).collect()
    }

    fn admits(self, word: u32) -> bool {
        match self {
            Self::Bits(bits) => word == bits,
            Self::Nan => f32::from_bits(word).is_nan(),
            Self::Near { exact, bound } => (f64::from(f32::from_bits(word)) - exact).abs() <= bound,
        }
    }
}

pub struct Case {
    pub name: String,
    pub entry: &'static str,
    pub config: LaunchConfig,
    pub params: ProbeParams,
    /// A map of the input, or with `true` of the output. The launch fills in its address.
    pub map: Option<(TensorMapSpec, bool)>,
    pub input: Vec<u8>,
    pub wants: Vec<Want>,
    /// Says what a word of the output is.
    pub describe: Box<dyn Fn(usize) -> String>,
}

impl Case {
    /// One block with no shared memory.
    pub fn new(
        name: impl Into<String>,
        entry: &'static str,
        threads: u32,
        input: Vec<u8>,
        wants: Vec<Want>,
    ) -> Self {
        let config =
            LaunchConfig { grid: [1; 3], block: threads, cluster: 1, shared_bytes: 0, dependent: false };
        // SAFETY: the struct holds only integers.
        let params = unsafe { std::mem::zeroed() };
        let describe = Box::new(|word| format!("byte {}", 4 * word));
        Self { name: name.into(), entry, config, params, map: None, input, wants, describe }
    }

    pub fn run(&self, gpu: &Gpu) -> lowbit::Result<Vec<u32>> {
        let (input, output) = (gpu.upload(&self.input)?, gpu.allocate(4 * self.wants.len())?);
        output.fill(UNTOUCHED)?;
        let mut params = ProbeParams { input: input.address(), output: output.address(), ..self.params };
        if let Some((spec, of_output)) = self.map {
            let address = if of_output { params.output } else { params.input };
            params.map = bytemuck::cast(gpu.encode_tensor_map(&TensorMapSpec { address, ..spec })?);
        }
        let stream = gpu.stream()?;
        // SAFETY: each probe takes `ProbeParams`, and its buffers outlive the wait.
        unsafe { gpu.launch(probe(gpu, self.entry)?, &self.config, &params, stream.raw())? };
        stream.synchronize()?;
        let mut result = vec![0; self.wants.len()];
        output.read(0, bytemuck::cast_slice_mut(&mut result))?;
        Ok(result)
    }

    /// The words of `got`, or of `emulated` beside it, that are not as wanted. Where both are, they are equal
    /// in every bit that the hardware defines.
    pub fn differences(&self, got: &[u32], emulated: Option<&[u32]>) -> Option<String> {
        let agrees =
            |i: usize| self.wants[i].admits(got[i]) && emulated.is_none_or(|e| self.wants[i].admits(e[i]));
        let wrong: Vec<usize> = (0..got.len()).filter(|&i| !agrees(i)).collect();
        if wrong.is_empty() {
            return None;
        }
        let show = |word: u32| format!("{word:#010x} ({:e})", f32::from_bits(word));
        let mut report = format!("  {} of {} words, such as", wrong.len(), got.len());
        for &i in wrong.iter().step_by(wrong.len().div_ceil(SHOWN_DIFFERENCES)) {
            let (what, want) = ((self.describe)(i), self.wants[i]);
            write!(report, "\n  {what}: got {}, want {want:x?}", show(got[i])).unwrap();
            if let Some(emulated) = emulated {
                write!(report, ", emulated {}", show(emulated[i])).unwrap();
            }
        }
        Some(report)
    }
}

/// The library embeds no probe, so this test does.
fn probe(gpu: &Gpu, entry: &'static str) -> lowbit::Result<Kernel> {
    static PROBES: &[(&str, &[u8], usize)] = include!(concat!(env!("OUT_DIR"), "/probes.rs"));
    let (_, archive, _) =
        PROBES.iter().find(|(name, ..)| *name == entry).expect("run `cargo xtask build-ptx`");
    gpu.kernel_from(entry, archive)
}

pub fn random() -> StdRng {
    StdRng::seed_from_u64(90)
}

pub fn random_bytes(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    random().fill(&mut bytes[..]);
    bytes
}

pub fn words(bytes: &[u8]) -> Vec<u32> {
    bytemuck::pod_collect_to_vec(bytes)
}

/// Where a swizzle puts byte `column` of `row`, in a tile whose rows are `width` bytes: the 16-byte chunk's
/// number is XORed with that of the 128-byte line, each counted modulo the chunks in a row.
pub fn swizzled(row: usize, column: usize, width: usize) -> usize {
    let line = row * width / 128;
    row * width + ((column / 16) ^ (line % (width / 16))) * 16 + column % 16
}

#[test]
fn a_difference_on_either_device_is_reported() {
    let wants = vec![Want::Bits(0), Want::Nan, Want::Near { exact: 1.0, bound: 0.25 }];
    let (case, right) = (Case::new("", "", 1, vec![], wants), [0, u32::MAX, 1.25f32.to_bits()]);
    assert_eq!(case.differences(&right, Some(&right)), None);
    let wrong = [(-0f32).to_bits(), f32::INFINITY.to_bits(), 1.26f32.to_bits()];
    assert!(case.differences(&wrong, Some(&right)).unwrap().contains("3 of 3 words"));
    assert!(case.differences(&right, Some(&wrong)).unwrap().contains("3 of 3 words"));
}
