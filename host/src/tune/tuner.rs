//! The tuner's settings, and the calls that it times.

use std::path::Path;
use std::slice::from_ref;

use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use lowbit_formats::limits::check_tokens;
use lowbit_formats::op::{Accumulation, Activation, RmsNorm};
use lowbit_formats::{DType, Experts, Weights};

use super::outcome::{TuneError, Tuned};
use super::race::race;
use crate::backend::{FOLDER_VARIABLE, TuningFile};
use crate::device::Device;
use crate::error::Error;
use crate::harness::Track;
use crate::linear::{Gated, Linear};

/// Finds the fastest kernel for a layer at each power-of-two M, and stores it in the user's cache folder.
///
/// Every layer of the same format and shape that is built afterwards, in any process, uses what is stored. Layers
/// that exist already never change.
///
/// ```no_run
/// # use lowbit::{Checkpoint, Device, Linear, Tuner};
/// let device = Device::cuda(0)?;
/// let weights = Checkpoint::open("model/")?.linear("model.layers.0.mlp.down_proj")?;
/// for tuned in Tuner::new(&device)?.max_m(256).tune(&weights)? {
///     println!("M = {}: {:.1} us, from {:.1}", tuned.m, tuned.tuned_us, tuned.untuned_us);
/// }
/// let layer = Linear::new(&device, &weights)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tuner {
    device: Device,
    file: TuningFile,
    max_m: usize,
    types: [DType; 2],
    accumulation: Accumulation,
    normed: bool,
}

impl Tuner {
    /// A tuner for up to 4096 bf16 tokens, with promoted FP8 sums.
    ///
    /// # Errors
    /// The CPU has nothing to tune, and the environment must name a cache folder.
    pub fn new(device: &Device) -> Result<Self, TuneError> {
        let gpu = device.gpu().ok_or_else(|| {
            Error::Unsupported("the CPU device has no kernels to choose among; tune on an NVIDIA GPU".into())
        })?;
        let file = TuningFile::of(gpu).ok_or_else(|| {
            Error::Invalid(format!("there is no cache folder; set {} or HOME", FOLDER_VARIABLE))
        })?;
        let accumulation = Accumulation::default();
        Ok(Self {
            device: device.clone(),
            file,
            max_m: 4096,
            types: [DType::Bf16; 2],
            accumulation,
            normed: false,
        })
    }

    /// Sets the most tokens that the layer will get in a call.
    #[must_use]
    pub fn max_m(self, max_m: usize) -> Self {
        Self { max_m, ..self }
    }

    /// Sets the types of x and y that the layer will get.
    #[must_use]
    pub fn types(self, x: DType, y: DType) -> Self {
        Self { types: [x, y], ..self }
    }

    /// Sets the accumulation that an FP8 or sparse layer will use.
    #[must_use]
    pub fn accumulation(self, accumulation: Accumulation) -> Self {
        Self { accumulation, ..self }
    }

    /// Sets whether the layer will have a norm. Where a product can apply one itself, such layers have winners of
    /// their own. Elsewhere they share them with layers that have none.
    #[must_use]
    pub fn rms_norm(self, normed: bool) -> Self {
        Self { normed, ..self }
    }

    /// The file that holds this card's winners.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Tunes [`Linear::new`](crate::Linear::new) of these weights.
    pub fn tune(&self, weights: &Weights) -> Result<Vec<Tuned>, TuneError> {
        self.tune_parts(from_ref(weights), None, false)
    }

    /// Tunes [`Linear::gated`](crate::Linear::gated) of these weights.
    pub fn tune_gated(&self, weights: Gated<&Weights>) -> Result<Vec<Tuned>, TuneError> {
        self.tune_parts(from_ref(weights.up), Some(from_ref(weights.gate)), false)
    }

    /// Tunes [`Linear::experts`](crate::Linear::experts), with the tokens spread evenly.
    pub fn tune_experts(&self, experts: &Experts) -> Result<Vec<Tuned>, TuneError> {
        self.tune_parts(experts.as_slice(), None, true)
    }

    /// Tunes [`Linear::gated_experts`](crate::Linear::gated_experts), with the tokens spread evenly.
    pub fn tune_gated_experts(&self, experts: Gated<&Experts>) -> Result<Vec<Tuned>, TuneError> {
        self.tune_parts(experts.up.as_slice(), Some(experts.gate.as_slice()), true)
    }

    fn tune_parts(
        &self,
        up: &[Weights],
        gate: Option<&[Weights]>,
        routed: bool,
    ) -> Result<Vec<Tuned>, TuneError> {
        check_tokens(self.max_m).map_err(Error::from)?;
        if self.max_m == 0 {
            return Err(
                Error::Invalid("the most tokens to tune for is 0, but must be at least 1".into()).into()
            );
        }
        let unwritable = |cause| TuneError::File { path: self.path().into(), cause };
        self.file.check_writable().map_err(unwritable)?;
        // A norm's values change no time.
        let norm = self
            .normed
            .then(|| RmsNorm::new(&vec![1.0; up[0].k()], 1e-6))
            .transpose()
            .map_err(Error::from)?;
        let build = || {
            let layer = Linear::from_parts(&self.device, up, gate, routed)?.accumulation(self.accumulation);
            norm.iter().try_fold(layer, Linear::with_norm)
        };
        let track = Track::new(&self.device, build)?;
        let copy = |matrices: &[Weights]| {
            matrices.iter().map(Weights::try_clone).collect::<Result<Vec<_>, _>>().map_err(Error::from)
        };
        let mut weights = (copy(up)?, gate.map(copy).transpose()?);
        let (mut results, mut entries) = (Vec::new(), Vec::new());
        for m in (0..=self.max_m.next_power_of_two().ilog2()).map(|shift| 1 << shift) {
            let mut case = self.case(m, weights, routed).map_err(Error::from)?;
            case.norm.clone_from(&norm);
            let (result, entry) = race(&self.device, &track, &case)?;
            results.push(result);
            entries.push(entry);
            weights = (case.weights, case.gate);
        }
        self.file.merge(entries).map_err(unwritable)?;
        Ok(results)
    }

    /// A call of these weights on `m` seeded random tokens.
    fn case(
        &self,
        m: usize,
        (up, gate): (Vec<Weights>, Option<Vec<Weights>>),
        routed: bool,
    ) -> lowbit_formats::Result<Case> {
        let ([n, k], scaling) = (up[0].shape(), up[0].activations());
        let op = Op::taking(up[0].format());
        // Only the tokens are wanted of the generated case, so it has one channel.
        let mut spec = Spec::new(op, [m, 1, k], Data::Real, 0);
        ([spec.x, spec.y], spec.accumulation) = (self.types, self.accumulation);
        spec.x_scaling = scaling.unwrap_or(spec.x_scaling);
        let mut case = Case::generate(&spec)?;
        case.spec.shape[1] = n;
        if routed {
            case.spec.grouping = Some(Grouping::PrefixSums(up.len()));
            case.routing = (0..=up.len()).map(|expert| (expert * m / up.len()) as i32).collect();
        }
        if gate.is_some() {
            case.epilogue.activation = Activation::Silu;
        }
        (case.weights, case.gate) = (up, gate);
        Ok(case)
    }
}
