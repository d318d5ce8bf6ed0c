//! A whole mixture of experts.

use candle_core::{DType, Device, Error, Module, Result, Tensor, bail};
use lowbit::launch::{ChoicesAt, MoeLaunch};
use lowbit::{Checkpoint, MoeWeights};

use crate::call::Call;
use crate::device::Home;
use crate::rows::{Rows, check_real, check_residual, count_tokens, in_16_bits, shape_with_columns};
use crate::{ids, weights};

/// An expert block as one module: the router, each token's experts, their weighted sum and any shared expert.
///
/// x is `[..., H]` in f16, bf16 or f32, with any strides, and y has its shape and type. f32 x is rounded to bf16, but y
/// and a residual are not. Threads and streams may share a block. A clone shares the weights and has its own settings.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use lowbit_candle::lowbit::MoeWeights;
/// use lowbit_candle::lowbit::formats::moe::Expert;
/// use lowbit_candle::{Moe, weights};
///
/// let device = Device::cuda_if_available(0)?;
/// let layer = |value: f32| weights::from_tensor(&Tensor::full(value, (4, 4), &device)?.to_dtype(DType::BF16)?);
/// let first = Expert::new(layer(8.0)?, layer(0.25)?, layer(1.0)?)?;
/// let second = Expert::new(layer(8.0)?, layer(0.25)?, layer(2.0)?)?;
/// let block = Moe::new(&device, &MoeWeights::new(vec![first, second])?)?;
///
/// let x = Tensor::ones((1, 4), DType::F32, &device)?;
/// let y = block.forward_routed(&x, &Tensor::new(&[[1u32]], &device)?, &Tensor::new(&[[0.5f32]], &device)?)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[128.0; 4]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Moe {
    block: lowbit::Moe,
    home: Home,
    checks_ids: bool,
}

/// The caller's own routing, as dense `[M, top_k]` tensors.
struct Choices {
    ids: Rows,
    weights: Rows,
    top_k: usize,
}

impl Moe {
    /// Packs the experts and copies them to the device.
    ///
    /// # Errors
    /// Each expert needs a format that the device runs, which on a GPU f32 is not.
    pub fn new(device: &Device, weights: &MoeWeights) -> Result<Self> {
        Self::build(Home::new(device), weights)
    }

    /// A checkpoint's block, such as `model.layers.3.mlp`, with the routing that its model has.
    pub fn load(device: &Device, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Self::new(device, &checkpoint.moe(name).map_err(Error::wrap)?)
    }

    pub(crate) fn build(home: Home, weights: &MoeWeights) -> Result<Self> {
        let block = lowbit::Moe::new(&home.open()?, weights).map_err(Error::wrap)?;
        Ok(Self { block, home, checks_ids: true })
    }

    /// Applies RMSNorm to x, with this `[H]` weight, before the router and every expert.
    pub fn rms_norm(self, weight: &Tensor, epsilon: f32) -> Result<Self> {
        let block = self.block.rms_norm(&weights::vector("the norm's weight", weight)?, epsilon);
        Ok(Self { block: block.map_err(Error::wrap)?, ..self })
    }

    /// As [`Self::rms_norm`], with a factor of `1 + weight`, as Gemma and Qwen3-Next have.
    pub fn rms_norm_one_plus(self, weight: &Tensor, epsilon: f32) -> Result<Self> {
        let block = self.block.rms_norm_one_plus(&weights::vector("the norm's weight", weight)?, epsilon);
        Ok(Self { block: block.map_err(Error::wrap)?, ..self })
    }

    /// Sets whether [`Self::forward_routed`] refuses an id that is no expert's, for which it waits for a GPU's stream.
    /// It starts on. Without it, such an id adds nothing, and [`Self::take_routing_fault`] tells of it.
    #[must_use]
    pub fn check_ids(self, checks_ids: bool) -> Self {
        Self { checks_ids, ..self }
    }

    /// Whether a call that has finished had an id out of range, which this clears. Synchronise x's device first.
    pub fn take_routing_fault(&self) -> Result<bool> {
        self.block.take_routing_fault().map_err(Error::wrap)
    }

    /// H, the last axis of x and y.
    pub fn hidden_size(&self) -> usize {
        self.block.hidden_size()
    }

    /// E, the experts that ids number.
    pub fn expert_count(&self) -> usize {
        self.block.expert_count()
    }

    /// The experts that the router chooses for each token, if there is a router.
    pub fn top_k(&self) -> Option<usize> {
        self.block.top_k()
    }

    /// The device that the block was built for.
    pub fn device(&self) -> &Device {
        &self.home.device
    }

    /// Loads every kernel that up to `max_tokens` need with `top_k` experts each, which otherwise the first call that
    /// uses each one does.
    pub fn prepare(&self, max_tokens: usize, top_k: usize) -> Result<()> {
        self.block.prepare(max_tokens, top_k).map_err(Error::wrap)
    }

    /// `self.forward(x) + residual`, with no further kernel. The residual has x's shape and type, and is not normalised.
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let m = self.check_x(x)?;
        self.home.check("the residual", residual)?;
        check_residual(residual, x.dims(), x.dtype())?;
        self.run(m, x, Some(residual), None)
    }

    /// Takes the caller's own unsorted `[..., top_k]` ids and weights in place of the router's. The ids are u32, i32 or
    /// i64, where -1 and `u32::MAX` mean no expert.
    ///
    /// # Errors
    /// Any other id outside the block's experts is [refused](Self::check_ids), with its place.
    pub fn forward_routed(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let m = self.check_x(x)?;
        let top_k = self.check_choices(x, ids, weights)?;
        if m == 0 {
            return x.zeros_like();
        }
        if self.checks_ids {
            ids::check_values(ids, |ids| ids.validate(m, top_k, self.expert_count()))?;
        }
        let choices =
            Choices { ids: Rows::dense(ids)?, weights: Rows::dense(&weights.to_dtype(DType::F32)?)?, top_k };
        self.run(m, x, None, Some(&choices))
    }

    /// Gives M.
    fn check_x(&self, x: &Tensor) -> Result<usize> {
        self.home.check("x", x)?;
        count_tokens(x, self.hidden_size())
    }

    /// Gives top_k. Engines flatten the leading axes of their choices, so those may also be one.
    fn check_choices(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<usize> {
        self.home.check("the tensor of expert ids", ids)?;
        self.home.check("the tensor of expert weights", weights)?;
        ids::check_type(ids)?;
        check_real("the tensor of expert weights", weights.dtype())?;
        let top_k = ids.dims().last().copied().unwrap_or(1);
        lowbit::formats::limits::check_top_k(top_k).map_err(Error::wrap)?;
        let shape = shape_with_columns(x, top_k);
        let flat = [x.elem_count() / self.hidden_size(), top_k];
        for (name, tensor) in [("ids", ids), ("weights", weights)] {
            if tensor.dims() != shape && tensor.dims() != flat {
                bail!("the expert {name} have the shape {:?}, but this x needs {shape:?}", tensor.dims())
            }
        }
        Ok(top_k)
    }

    fn run(
        &self,
        m: usize,
        x: &Tensor,
        residual: Option<&Tensor>,
        choices: Option<&Choices>,
    ) -> Result<Tensor> {
        let Some(top_k) = choices.map(|choices| choices.top_k).or(self.top_k()) else {
            bail!("this block has no router, so give each token's experts to `forward_routed`")
        };
        if m == 0 {
            return x.zeros_like();
        }
        let block = self.block.clone().beta(if residual.is_some() { 1.0 } else { 0.0 });
        let workspace_bytes = block.workspace_bytes(m, top_k).map_err(Error::wrap)?;
        let rows = in_16_bits(x)?;
        let residual = residual.map(Rows::strided).transpose()?;
        let (ids, weights) = choices.map(|choices| (&choices.ids, &choices.weights)).unzip();

        let inputs = [Some(&rows), residual.as_ref(), ids, weights];
        self.home.run(&Call { inputs, shape: x.dims(), dtype: x.dtype(), workspace_bytes }, |at| {
            let [Some(x), residual, ids, weights] = at.inputs else { unreachable!("x was given") };
            let mut launch = MoeLaunch::new(m, x, at.y, at.stream).workspace(at.workspace, workspace_bytes);
            launch.c = residual;
            launch.choices = ids
                .zip(weights)
                .map(|(ids, weights)| ChoicesAt::new(ids.address, ids.dtype, weights.address, top_k));
            // SAFETY: `Operands` keeps the launch's rules, and the shapes were checked against this block's.
            unsafe { block.launch(&launch) }
        })
    }
}

impl Module for Moe {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(self.check_x(x)?, x, None, None)
    }
}
