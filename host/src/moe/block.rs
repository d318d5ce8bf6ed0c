//! How an expert block is built, set up and launched.

use std::fmt;
use std::sync::Arc;

use lowbit_formats::limits::{check_tokens, check_top_k};
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::op::{Accumulation, RmsNorm};

use super::contract::Contract;
use crate::backend::{ExpertWay, MoeEngine, MoeOptions};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::gpu::Gpu;
use crate::launch::MoeLaunch;

/// A mixture of experts, or one rank's part of it, with its weights on a device.
///
/// It gives `y = sum_i w_i E_i(x) + shared(x) + beta * c`, over the experts that its router or the caller chooses. The
/// same call gives the same bits. Threads and streams may share a block. A clone shares the weights and has its own
/// settings.
///
/// ```
/// use lowbit::formats::moe::{Expert, Router, Selection};
/// use lowbit::{Device, Moe, MoeWeights, PlainWeights, Scheme, bf16};
///
/// let layer = |value: f32| lowbit::quantize(&PlainWeights::new([4, 4], vec![value; 16])?, Scheme::Int8, None);
/// let expert = |down| Expert::new(layer(8.0)?, layer(0.25)?, layer(down)?);
/// let router = PlainWeights::new([2, 4], [[-1f32; 4], [1.0; 4]].concat())?;
/// let weights = MoeWeights::new(vec![expert(1.0)?, expert(2.0)?])?
///     .with_router(Router::new(router, Selection::softmax(1, true))?)?;
///
/// let device = Device::best()?;
/// let block = Moe::new(&device, &weights)?;
/// let x = device.upload(&[bf16::ONE; 4], [1, 4])?;
/// assert!((block.forward(&x)?.to_vec()?[0].to_f32() - 256.0).abs() < 8.0);
/// let (ids, shares) = (device.upload(&[0, -1], [1, 2])?, device.upload(&[0.5, 0.0], [1, 2])?);
/// assert!((block.forward_routed(&x, &ids, &shares)?.to_vec()?[0].to_f32() - 64.0).abs() < 2.0);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone)]
pub struct Moe {
    pub(super) gpu: Option<Gpu>,
    pub(super) contract: Contract,
    engine: Arc<dyn MoeEngine>,
    /// The word in which a launch reports an id that is out of range.
    status: Arc<Buffer>,
    options: MoeOptions,
}

impl Moe {
    /// Packs the experts and copies them to the device. For a GPU it reads one at a time, and keeps none on the host.
    ///
    /// # Errors
    /// Experts in [a few forms](lowbit_formats::Weights::has_gpu_kernel), such as f32, need the CPU.
    pub fn new(device: &Device, weights: &MoeWeights) -> Result<Self> {
        Ok(Self {
            gpu: device.gpu().cloned(),
            contract: Contract::of(weights),
            engine: device.processor.moe_engine(weights)?.into(),
            status: Arc::new(Buffer::zeroed(device.gpu(), size_of::<u32>())?),
            options: MoeOptions {
                beta: 0.0,
                accumulation: Accumulation::default(),
                dependent: true,
                batch_invariant: false,
                way: None,
            },
        })
    }

    /// Applies RMSNorm to x, before the router and every expert, as [`Linear::rms_norm`](crate::Linear::rms_norm) does.
    ///
    /// # Errors
    /// The weight must have H finite elements, and epsilon must be finite and not negative.
    pub fn rms_norm(self, weight: &[f32], epsilon: f32) -> Result<Self> {
        self.with_norm(&RmsNorm::new(weight, epsilon)?)
    }

    /// As [`Self::rms_norm`], with a factor of `1 + weight[k]`, as Gemma and Qwen3-Next have.
    pub fn rms_norm_one_plus(self, weight: &[f32], epsilon: f32) -> Result<Self> {
        self.with_norm(&RmsNorm::one_plus(weight, epsilon)?)
    }

    pub(crate) fn with_norm(self, norm: &RmsNorm) -> Result<Self> {
        norm.check_width(self.hidden_size())?;
        Ok(Self { engine: self.engine.with_norm(norm)?.into(), ..self })
    }

    /// Sets the factor of c, which each call must then give. It starts as 0.
    #[must_use]
    pub fn beta(mut self, beta: f32) -> Self {
        self.options.beta = beta;
        self
    }

    /// Sets how FP8 products may be added. It starts as [`Accumulation::Promoted`].
    #[must_use]
    pub fn accumulation(mut self, accumulation: Accumulation) -> Self {
        self.options.accumulation = accumulation;
        self
    }

    /// Sets whether, on Hopper, each kernel starts while the one before it ends. It starts on.
    #[must_use]
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.options.dependent = dependent;
        self
    }

    /// As [`Linear::batch_invariant`](crate::Linear::batch_invariant). Nor do a token's bits then depend on which experts the
    /// other tokens choose.
    #[must_use]
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.options.batch_invariant = invariant;
        self
    }

    /// Makes every launch on a GPU run this way.
    #[doc(hidden)]
    #[must_use]
    pub fn force(mut self, way: ExpertWay) -> Self {
        self.options.way = Some(way);
        self
    }

    /// H, the columns of x and y.
    pub fn hidden_size(&self) -> usize {
        self.contract.hidden
    }

    /// E, the experts that ids number. A part of a block holds fewer.
    pub fn expert_count(&self) -> usize {
        self.contract.experts
    }

    /// The experts that the router chooses for each token, if there is a router.
    pub fn top_k(&self) -> Option<usize> {
        self.contract.top_k
    }

    /// The GPU memory that the experts, the router and the norm take; 0 on the CPU.
    pub fn device_bytes(&self) -> usize {
        self.engine.device_bytes()
    }

    /// Which kernels run `m` bf16 tokens with `top_k` experts each, and how, for people to read.
    pub fn describe(&self, m: usize, top_k: usize) -> Result<String> {
        self.check_settings(m, top_k)?;
        self.engine.describe(m.max(1), top_k, &self.options)
    }

    /// Loads every kernel that up to `max_m` tokens with `top_k` experts each need, so that no launch has to. Change
    /// settings before this.
    pub fn prepare(&self, max_m: usize, top_k: usize) -> Result<()> {
        self.check_settings(max_m, top_k)?;
        self.engine.prepare(max_m.max(1), top_k, &self.options)
    }

    /// The workspace that is enough for any launch of up to `max_m` tokens with `top_k` experts each, whether the router
    /// or the caller chooses them.
    pub fn workspace_bytes(&self, max_m: usize, top_k: usize) -> Result<usize> {
        self.check_settings(max_m, top_k)?;
        Ok(if max_m == 0 { 0 } else { self.engine.workspace_bytes(max_m, top_k) })
    }

    fn check_settings(&self, m: usize, top_k: usize) -> Result<()> {
        check_tokens(m)?;
        check_top_k(top_k)?;
        ensure!(self.options.beta.is_finite(), "beta is {}, but must be finite", self.options.beta);
        ensure!(
            !self.options.batch_invariant || self.options.way.is_none(),
            "a batch-invariant block has only one way to run, so it cannot be forced"
        );
        Ok(())
    }

    /// Queues the block on the caller's stream and memory. See the [`launch`](crate::launch) module.
    ///
    /// After [`Self::prepare`], on a GPU, it never allocates, copies or waits, and one captured graph serves any routing.
    /// An id that is out of range counts as -1, and sets [`Self::routing_status`].
    ///
    /// # Safety
    /// As for [`Linear::launch`](crate::Linear::launch). The ids and their weights are among the inputs.
    pub unsafe fn launch(&self, launch: &MoeLaunch) -> Result<()> {
        let workspace_bytes = self.workspace_bytes(launch.m, self.contract.top_k_of(launch)?)?;
        match self.contract.reduce(launch, self.options, workspace_bytes, self.routing_status())? {
            // SAFETY: the caller's promise.
            Some(call) => unsafe { self.engine.launch(&call) },
            None => Ok(()),
        }
    }

    /// The device address of a u32 that a launch sets to 1 if one of its ids is neither -1 nor an expert's.
    pub fn routing_status(&self) -> u64 {
        self.status.address()
    }

    /// Whether a launch that has finished set [`Self::routing_status`], which this clears. Wait for the stream first.
    pub fn take_routing_fault(&self) -> Result<bool> {
        self.status.take_flag()
    }
}

impl fmt::Debug for Moe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Moe")
            .field("weights", &self.contract)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
