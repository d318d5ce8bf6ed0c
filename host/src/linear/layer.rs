//! How a layer is built, set up and launched.

use std::fmt;
use std::slice::from_ref;
use std::sync::Arc;

use lowbit_formats::limits::check_tokens;
use lowbit_formats::op::{Accumulation, Activation, Epilogue, RmsNorm};
use lowbit_formats::{ActivationScaling, Experts, Weights};

use super::contract::Contract;
use super::engines::Engines;
use crate::backend::{Choice, Options, Task};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::gpu::Gpu;
use crate::launch::Launch;

/// A linear layer, a gated pair of them, or a stack of either as experts, with its weights on a device.
///
/// With `v = alpha * x · Wᵀ + beta * c + bias`, a plain layer gives `out_scale * activation(v)` and a gated one
/// `out_scale * v_up * activation(v_gate)`. One packed copy of the weights serves every M.
///
/// Threads and streams may share a layer. A clone shares the weights and has its own settings.
///
/// ```
/// use lowbit::{Device, Input, Linear, PlainWeights, Scheme, bf16};
///
/// let weights = lowbit::quantize(&PlainWeights::new([2, 64], vec![0.5; 128])?, Scheme::Int8, None)?;
/// let device = Device::best()?;
/// let layer = Linear::new(&device, &weights)?.beta(1.0);
/// let (x, residual) = (device.upload(&[bf16::ONE; 64], [1, 64])?, device.upload(&[bf16::ONE; 2], [1, 2])?);
/// let y = layer.forward_as::<bf16>(Input::new(&x).c(&residual))?.to_vec()?;
/// assert!((y[0].to_f32() - 33.0).abs() <= 0.25);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone)]
pub struct Linear {
    pub(super) shared: Arc<Shared>,
    options: Options,
}

#[derive(Clone)]
pub(super) struct Shared {
    pub gpu: Option<Gpu>,
    pub contract: Contract,
    pub engines: Engines,
    /// The word in which experts report a bad routing table.
    status: Option<Arc<Buffer>>,
}

/// The two halves of a gated layer, by name, since libraries disagree about their order.
#[derive(Clone, Copy, Debug)]
pub struct Gated<T> {
    /// The half that is multiplied as it is.
    pub up: T,
    /// The half that goes through the activation.
    pub gate: T,
}

/// Which half of a stacked `[2N, K]` matrix comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackOrder {
    /// `[up; gate]`, as in TensorRT-LLM.
    UpGate,
    /// `[gate; up]`, as in BitNet and vLLM.
    GateUp,
}

impl Linear {
    /// Packs the weights and copies them to the device.
    ///
    /// # Errors
    /// [A few forms](Weights::has_gpu_kernel), such as f32, need the CPU.
    pub fn new(device: &Device, weights: &Weights) -> Result<Self> {
        Self::from_parts(device, from_ref(weights), None, false)
    }

    /// `up * silu(gate)` in one kernel. Set [`Activation::ReluSquared`] for BitNet's MLP.
    pub fn gated(device: &Device, weights: Gated<&Weights>) -> Result<Self> {
        Self::from_parts(device, from_ref(weights.up), Some(from_ref(weights.gate)), false)
    }

    /// As [`Self::gated`], from one `[2N, K]` matrix.
    pub fn gated_stacked(device: &Device, weights: &Weights, order: StackOrder) -> Result<Self> {
        let rows = weights.n();
        ensure!(
            rows.is_multiple_of(2),
            "a stack of up and gate needs an even number of rows, but has {rows}"
        );
        let (first, second) = (&weights.slice_n(0..rows / 2)?, &weights.slice_n(rows / 2..rows)?);
        match order {
            StackOrder::UpGate => Self::gated(device, Gated { up: first, gate: second }),
            StackOrder::GateUp => Self::gated(device, Gated { up: second, gate: first }),
        }
    }

    /// FP8 or sparse experts that run in one launch. Each call says where their tokens are; see [`Input`](crate::Input).
    pub fn experts(device: &Device, experts: &Experts) -> Result<Self> {
        Self::from_parts(device, experts.as_slice(), None, true)
    }

    /// Experts that are each a gated pair.
    pub fn gated_experts(device: &Device, experts: Gated<&Experts>) -> Result<Self> {
        Self::from_parts(device, experts.up.as_slice(), Some(experts.gate.as_slice()), true)
    }

    /// `up` is not empty, and its matrices match one another.
    pub(crate) fn from_parts(
        device: &Device,
        up: &[Weights],
        gate: Option<&[Weights]>,
        routed: bool,
    ) -> Result<Self> {
        if let Some(gate) = gate {
            ensure!(up.len() == gate.len(), "up has {} experts, but gate has {}", up.len(), gate.len());
            up.iter().zip(gate).try_for_each(|(up, gate)| up.check_gate(gate))?;
        }
        let (first, gpu) = (&up[0], device.gpu());
        let activation = if gate.is_some() { Activation::Silu } else { Activation::Identity };
        let options = Options {
            epilogue: Epilogue { activation, ..Epilogue::default() },
            accumulation: Accumulation::default(),
            activations: first.activations(),
            dependent: true,
            batch_invariant: false,
            block_scaled_output: false,
            choice: None,
        };
        let shared = Shared {
            gpu: gpu.cloned(),
            contract: Contract::of(up, gate, routed),
            engines: Engines::new(device.processor.engine(up, gate, routed)?),
            status: routed.then(|| Buffer::zeroed(gpu, size_of::<u32>()).map(Arc::new)).transpose()?,
        };
        Ok(Self { shared: Arc::new(shared), options })
    }

    /// Applies RMSNorm to x inside the layer, in place of any earlier norm. Before anything else touches x, `x[m, k]`
    /// becomes `x[m, k] * rsqrt(mean(x[m, :]^2) + epsilon) * weight[k]`, in f32. c is not normalised.
    ///
    /// The layer then takes only f16 or bf16 x. Clones that were made earlier share its weights, but not this norm.
    ///
    /// ```
    /// # use lowbit::{Device, Linear, PlainWeights, bf16};
    /// # let device = Device::cpu();
    /// # let weights = PlainWeights::new([1, 4], vec![1f32; 4])?.into();
    /// let layer = Linear::new(&device, &weights)?.rms_norm(&[1.0, 2.0, 3.0, 4.0], 1e-6)?;
    /// let x = device.upload(&[bf16::from_f32(300.0); 4], [1, 4])?;
    /// assert_eq!(layer.forward(&x)?.to_vec()?, [bf16::from_f32(10.0)]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// The weight must have K finite elements, and epsilon must be finite and not negative.
    pub fn rms_norm(self, weight: &[f32], epsilon: f32) -> Result<Self> {
        self.with_norm(&RmsNorm::new(weight, epsilon)?)
    }

    /// As [`Self::rms_norm`], in Gemma's form: the factor is `1 + weight[k]`, added in f32.
    pub fn rms_norm_one_plus(self, weight: &[f32], epsilon: f32) -> Result<Self> {
        self.with_norm(&RmsNorm::one_plus(weight, epsilon)?)
    }

    pub(crate) fn with_norm(self, norm: &RmsNorm) -> Result<Self> {
        let shared = Shared {
            contract: self.shared.contract.with_norm(norm)?,
            engines: self.shared.engines.with_norm(norm)?,
            ..Shared::clone(&self.shared)
        };
        Ok(Self { shared: Arc::new(shared), ..self })
    }

    /// Makes an int4 or MXFP4 layer round x to e4m3, with a scale for each token, in calls of at least `tokens`. Hopper's tensor
    /// cores multiply that at twice the rate, and it adds an error of about 3% of y's norm. A GPU keeps one copy of the weights.
    ///
    /// # Errors
    /// It needs Hopper or the CPU. int4 needs channel scales or groups of a multiple of 128, no floating-point zeros and no
    /// `act_scale`. K, rounded up to a multiple of 128, must be a multiple of 256.
    pub fn fp8_prompts(self, tokens: usize) -> Result<Self> {
        self.shared.contract.check_fp8_x()?;
        let shared =
            Shared { engines: self.shared.engines.with_fp8_from(tokens)?, ..Shared::clone(&self.shared) };
        Ok(Self { shared: Arc::new(shared), ..self })
    }

    /// Sets the function of the output, or of the gate. It starts as the identity, or SiLU in a gated layer.
    #[must_use]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.options.epilogue.activation = activation;
        self
    }

    /// Sets the factor of the product. It starts as 1.
    #[must_use]
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.options.epilogue.alpha = alpha;
        self
    }

    /// Sets the factor of c, which each call must then give. It starts as 0. Gated layers take no c.
    #[must_use]
    pub fn beta(mut self, beta: f32) -> Self {
        self.options.epilogue.beta = beta;
        self
    }

    /// Sets the factor of the result, which brings an e4m3 output into range. It starts as 1.
    #[must_use]
    pub fn out_scale(mut self, out_scale: f32) -> Self {
        self.options.epilogue.out_scale = out_scale;
        self
    }

    /// Sets how FP8 products are added. It starts as [`Accumulation::Promoted`]. Other formats always use f32 or i32.
    #[must_use]
    pub fn accumulation(mut self, accumulation: Accumulation) -> Self {
        self.options.accumulation = accumulation;
        self
    }

    /// Sets how an FP8 or sparse layer quantises 16-bit x. It starts as the weights say.
    #[must_use]
    pub fn activation_scaling(mut self, scaling: ActivationScaling) -> Self {
        self.options.activations = Some(scaling);
        self
    }

    /// Sets whether, on Hopper, the layer starts to load its weights while the kernel before it ends. It starts on.
    #[must_use]
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.options.dependent = dependent;
        self
    }

    /// Sets whether a token's bits depend only on that token and the weights: not on M, its place in the batch, the tuner or
    /// the stream's share of the card. It starts off, which is faster. It refuses x that the layer scales by tensor.
    ///
    /// ```
    /// # use lowbit::{Device, Linear, PlainWeights, Scheme, bf16};
    /// # let device = Device::best()?;
    /// # let values = |count| (0..count).map(|at| (at as f32).sin());
    /// # let weights = lowbit::quantize(&PlainWeights::new([64, 256], Vec::from_iter(values(64 * 256)))?, Scheme::Int4, None)?;
    /// # let tokens = Vec::from_iter(values(100 * 256).map(bf16::from_f32));
    /// let layer = Linear::new(&device, &weights)?.batch_invariant(true);
    /// let together = layer.forward(&device.upload(&tokens, [100, 256])?)?.to_vec()?;
    /// let alone = layer.forward(&device.upload(&tokens[99 * 256..], [1, 256])?)?.to_vec()?;
    /// assert_eq!(alone, together[99 * 64..]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    #[must_use]
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.options.batch_invariant = invariant;
        self
    }

    /// Sets whether a gated FP8 or sparse layer writes y as e4m3, with a scale for each 128 channels of a token, which is the x
    /// that a block-scaled down projection takes. It starts off. The result is that of quantising a bf16 y by blocks, to the
    /// bit. Each launch must then give [`Launch::y_scales`]. [`Self::forward_quantized`] needs no setting.
    #[must_use]
    pub fn block_scaled_output(mut self, block_scaled: bool) -> Self {
        self.options.block_scaled_output = block_scaled;
        self
    }

    /// Makes every launch run this way. A launch is refused unless this is one of its [`Self::choices`].
    #[doc(hidden)]
    #[must_use]
    pub fn force(mut self, choice: Choice) -> Self {
        self.options.choice = Some(choice);
        self
    }

    /// Every way that a GPU can run a launch, the most promising first.
    #[doc(hidden)]
    pub fn choices(&self, launch: &Launch) -> Result<Vec<Choice>> {
        Ok(self.task_and_choices(launch)?.map(|(_, choices)| choices).unwrap_or_default())
    }

    /// Those, and the launch as the planner sees it. `None` on the CPU, and with no tokens.
    #[doc(hidden)]
    pub fn task_and_choices(&self, launch: &Launch) -> Result<Option<(Task, Vec<Choice>)>> {
        self.check_settings(launch.m)?;
        let call = self.shared.contract.reduce(launch, self.options, 0, 0)?;
        call.map_or(Ok(None), |call| self.shared.engines.of(call.m).choices(&call))
    }

    /// Output channels.
    pub fn n(&self) -> usize {
        self.shared.contract.n
    }

    /// Input channels.
    pub fn k(&self) -> usize {
        self.shared.contract.k
    }

    /// The GPU memory that the weights, scales, bias and norm take; 0 on the CPU.
    pub fn device_bytes(&self) -> usize {
        self.shared.engines.device_bytes()
    }

    /// Which kernel runs `m` aligned bf16 tokens, and how, for people to read.
    pub fn describe(&self, m: usize) -> Result<String> {
        self.check_settings(m)?;
        self.shared.engines.of(m).describe(m.max(1), &self.options)
    }

    /// Loads every kernel that up to `max_m` tokens need, so that no launch has to. Change settings before this.
    pub fn prepare(&self, max_m: usize) -> Result<()> {
        self.check_settings(max_m)?;
        self.shared.engines.up_to(max_m.max(1)).try_for_each(|(engine, m)| engine.prepare(m, &self.options))
    }

    /// The workspace that is enough for any launch of up to `max_m` tokens. Change settings before this.
    pub fn workspace_bytes(&self, max_m: usize) -> Result<usize> {
        self.check_settings(max_m)?;
        let each =
            self.shared.engines.up_to(max_m).map(|(engine, m)| engine.workspace_bytes(m, &self.options));
        Ok(each.max().unwrap_or(0))
    }

    fn check_settings(&self, m: usize) -> Result<()> {
        check_tokens(m)?;
        ensure!(
            !self.options.batch_invariant || self.shared.engines.is_one(),
            "FP8 x for only the longer prompts depends on M, so this layer cannot be batch-invariant"
        );
        self.shared.contract.check_options(&self.options)
    }

    /// Queues the layer on the caller's stream and memory. See the [`launch`](crate::launch) module.
    ///
    /// After [`Self::prepare`], on a GPU, it never allocates, copies or waits. Types, strides, alignment, overlaps
    /// and the workspace's size are checked, and nothing is written if they are refused.
    ///
    /// # Safety
    /// - The stream is live, and it and every address belong to this layer's device.
    /// - Each address has the memory that its shape and stride imply, which stays valid until the work ends.
    /// - On the CPU, x's scales do not lie between y's rows, and no other thread uses the gaps in x or y.
    /// - No other stream or thread writes the inputs, or uses y or the workspace, until the work ends.
    /// - The layer, or a clone of it with the same norm and FP8 prompts, outlives any graph that captures the launch.
    pub unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let workspace_bytes = self.workspace_bytes(launch.m)?;
        let status = self.routing_status().unwrap_or(0);
        match self.shared.contract.reduce(launch, self.options, workspace_bytes, status)? {
            // SAFETY: the caller's promise.
            Some(call) => unsafe { self.shared.engines.of(call.m).launch(&call) },
            None => Ok(()),
        }
    }

    /// For experts, the device address of a u32 that a launch sets to 1 if its routing table decreased or passed the
    /// buffers. Such a launch stays within bounds, but its output means nothing.
    pub fn routing_status(&self) -> Option<u64> {
        self.shared.status.as_deref().map(Buffer::address)
    }

    /// Whether a call that has finished set [`Self::routing_status`], which this clears. Wait for the stream first.
    pub fn take_routing_fault(&self) -> Result<bool> {
        self.shared.status.as_deref().map_or(Ok(false), Buffer::take_flag)
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut layer = f.debug_struct("Linear");
        layer.field("weights", &self.shared.contract).field("options", &self.options).finish_non_exhaustive()
    }
}
