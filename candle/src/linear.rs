//! A linear layer, or a gated pair of them.

use std::borrow::Cow;

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Error, Module, Result, Tensor};
use lowbit::formats::PlainValues;
use lowbit::launch::{Launch, Lookup};
use lowbit::{Activation, Checkpoint, DeviceKind, Gated, PlainWeights, Scheme, Weights, bf16};

use crate::call::Call;
use crate::device::Home;
use crate::rows::{Rows, check_real, check_residual, count_tokens, in_16_bits, shape_with_columns};
use crate::{ids, weights};

/// A layer in any of lowbit's formats, which takes the place of `candle_nn::Linear` or `QMatMul`.
///
/// x is `[..., K]` in f16, bf16 or f32, with any strides, and y is `[..., N]` of the same type. The kernels work in 16
/// bits, so f32 x is rounded to bf16, and so is its y unless the weights are unquantised.
///
/// Threads and streams may share a layer. A clone shares the weights and has its own settings.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use lowbit_candle::{Linear, Scheme};
///
/// let device = Device::cuda_if_available(0)?;
/// let dense = candle_nn::Linear::new(Tensor::full(0.25f32, (8, 128), &device)?, None);
/// let layer = Linear::quantize(&dense, Scheme::Int8)?;
///
/// let y = layer.forward(&Tensor::ones(128, DType::F32, &device)?)?;
/// assert!(y.to_vec1::<f32>()?.iter().all(|y| (y - 32.0).abs() < 0.3));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    layer: lowbit::Linear,
    home: Home,
    gives_f32: bool,
    gated: bool,
    activation: Activation,
    checks_ids: bool,
}

impl Linear {
    /// Packs the weights and copies them to the device. A GPU takes f32 weights rounded to bf16.
    ///
    /// # Errors
    /// A few forms need the CPU, as [`lowbit::Linear::new`] says.
    pub fn new(device: &Device, weights: &Weights) -> Result<Self> {
        Self::build(Home::new(device), weights, None)
    }

    /// `up * silu(gate)` in one kernel. The two need the same format and shape.
    pub fn gated(device: &Device, weights: Gated<&Weights>) -> Result<Self> {
        Self::build(Home::new(device), weights.up, Some(weights.gate))
    }

    /// A checkpoint's layer, such as `model.layers.0.mlp.down_proj`, as it was quantised and with its bias.
    pub fn load(device: &Device, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Self::new(device, &checkpoint.linear(name).map_err(Error::wrap)?)
    }

    /// The same weights as `QMatMul::from_qtensor` has, on the tensor's device. They are not quantised again.
    pub fn from_qtensor(matrix: &QTensor) -> Result<Self> {
        Self::new(&matrix.device(), &weights::from_qtensor(matrix)?)
    }

    /// candle's layer, unquantised, on its device.
    pub fn from_linear(layer: &candle_nn::Linear) -> Result<Self> {
        Self::new(layer.weight().device(), &weights::from_linear(layer)?)
    }

    /// candle's layer, quantised with no calibration, on its device.
    pub fn quantize(layer: &candle_nn::Linear, scheme: Scheme) -> Result<Self> {
        let quantized =
            lowbit::quantize(&weights::plain_with_bias(layer)?, scheme, None).map_err(Error::wrap)?;
        Self::new(layer.weight().device(), &quantized)
    }

    pub(crate) fn build(home: Home, up: &Weights, gate: Option<&Weights>) -> Result<Self> {
        let device = home.open()?;
        let up = runnable_on(&device, up)?;
        let layer = match gate {
            Some(gate) => {
                lowbit::Linear::gated(&device, Gated { up: &*up, gate: &*runnable_on(&device, gate)? })
            }
            None => lowbit::Linear::new(&device, &up),
        };
        Ok(Self {
            layer: layer.map_err(Error::wrap)?,
            home,
            gives_f32: matches!(*up, Weights::Plain(_)),
            gated: gate.is_some(),
            activation: if gate.is_some() { Activation::Silu } else { Activation::Identity },
            checks_ids: true,
        })
    }

    /// Applies RMSNorm to x inside the layer, with this `[K]` weight, in place of any earlier norm.
    pub fn rms_norm(self, weight: &Tensor, epsilon: f32) -> Result<Self> {
        let layer = self.layer.rms_norm(&weights::vector("the norm's weight", weight)?, epsilon);
        Ok(Self { layer: layer.map_err(Error::wrap)?, ..self })
    }

    /// As [`Self::rms_norm`], with Gemma's factor of `1 + weight`.
    pub fn rms_norm_one_plus(self, weight: &Tensor, epsilon: f32) -> Result<Self> {
        let layer = self.layer.rms_norm_one_plus(&weights::vector("the norm's weight", weight)?, epsilon);
        Ok(Self { layer: layer.map_err(Error::wrap)?, ..self })
    }

    /// Sets the function of the output, or of the gate. It starts as the identity, or SiLU in a gated layer.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { layer: self.layer.activation(activation), activation, ..self }
    }

    /// Sets whether [`Self::embed`] refuses an id that is no row, for which it waits for a GPU's stream. It starts on.
    /// Without it, such an id gives a row of NaN.
    #[must_use]
    pub fn check_ids(self, checks_ids: bool) -> Self {
        Self { checks_ids, ..self }
    }

    /// Output channels.
    pub fn n(&self) -> usize {
        self.layer.n()
    }

    /// Input channels.
    pub fn k(&self) -> usize {
        self.layer.k()
    }

    /// The device that the layer was built for.
    pub fn device(&self) -> &Device {
        &self.home.device
    }

    /// Loads every kernel that up to `max_tokens` need, which otherwise the first call that uses each one does.
    pub fn prepare(&self, max_tokens: usize) -> Result<()> {
        self.layer.prepare(max_tokens).map_err(Error::wrap)
    }

    /// `self.forward(x) + residual`, where the residual has the result's shape and type.
    ///
    /// The product's own kernel adds it, unless the layer has a gate or an activation, which the kernel would apply
    /// to the sum, or x is f32, where the residual keeps all its bits.
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let m = self.check_x(x)?;
        self.home.check("the residual", residual)?;
        check_residual(residual, &shape_with_columns(x, self.n()), x.dtype())?;
        let fuses = !self.gated && self.activation == Activation::Identity && x.dtype() != DType::F32;
        // On a GPU, candle cannot add empty tensors.
        if fuses || m == 0 {
            self.multiply(m, x, Some(residual))
        } else {
            self.multiply(m, x, None)? + residual
        }
    }

    /// Looks `[...]` ids of u32, i32 or i64 up in the weights, and gives `[..., K]` in f16, bf16 or f32. So one layer
    /// serves as a model's embeddings and as its tied head. No bias, norm or activation applies.
    ///
    /// # Errors
    /// Gated layers and weights with an `act_scale` are refused, and so is [an id that is no row](Self::check_ids).
    pub fn embed(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        self.home.check("the tensor of ids", ids)?;
        ids::check_type(ids)?;
        check_real("the result's type", dtype)?;
        let shape = [ids.dims(), &[self.k()]].concat();
        if ids.elem_count() == 0 {
            return Tensor::zeros(shape, dtype, ids.device());
        }
        if self.checks_ids {
            ids::check_values(ids, |ids| ids.rows_among(self.n()).map(drop))?;
        }
        self.look_up(Some(&Rows::dense(ids)?), &shape, dtype)
    }

    /// All `[N, K]` weights in f16, bf16 or f32, on [the layer's device](Self::device). It refuses the layers that
    /// [`Self::embed`] does.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        check_real("the result's type", dtype)?;
        self.look_up(None, &[self.n(), self.k()], dtype)
    }

    /// Gives M.
    fn check_x(&self, x: &Tensor) -> Result<usize> {
        self.home.check("x", x)?;
        count_tokens(x, self.k())
    }

    fn multiply(&self, m: usize, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let shape = shape_with_columns(x, self.n());
        if m == 0 {
            return Tensor::zeros(shape, x.dtype(), x.device());
        }
        let layer = self.layer.clone().beta(if residual.is_some() { 1.0 } else { 0.0 });
        let workspace_bytes = layer.workspace_bytes(m).map_err(Error::wrap)?;
        let rows = in_16_bits(x)?;
        let residual = residual.map(Rows::strided).transpose()?;
        let dtype = if self.gives_f32 { x.dtype() } else { rows.tensor.dtype() };

        let call = Call { inputs: [Some(&rows), residual.as_ref()], shape: &shape, dtype, workspace_bytes };
        let y = self.home.run(&call, |at| {
            let [Some(x), residual] = at.inputs else { unreachable!("x was given") };
            let mut launch = Launch::new(m, x, at.y, at.stream).workspace(at.workspace, workspace_bytes);
            launch.c = residual;
            // SAFETY: `Operands` keeps the launch's rules, and the shapes were checked against this layer's.
            unsafe { layer.launch(&launch) }
        })?;
        y.to_dtype(x.dtype())
    }

    fn look_up(&self, ids: Option<&Rows>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let call = Call { inputs: [ids], shape, dtype, workspace_bytes: 0 };
        self.home.run(&call, |at| {
            let mut lookup = Lookup::new(call.elements() / self.k(), at.y, at.stream);
            lookup.ids = at.inputs[0].map(|ids| (ids.address, ids.dtype));
            // SAFETY: `Operands` keeps the launch's rules, and there is an id for each row of y.
            unsafe { self.layer.launch_lookup(&lookup) }
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.multiply(self.check_x(x)?, x, None)
    }
}

/// No kernel takes f32 weights. They become bf16, as f32 x does.
fn runnable_on<'a>(device: &lowbit::Device, weights: &'a Weights) -> Result<Cow<'a, Weights>> {
    if device.kind() != DeviceKind::Cpu
        && let Weights::Plain(plain) = weights
        && let PlainValues::F32(values) = plain.values()
    {
        let rounded =
            PlainWeights::new(plain.shape(), Vec::from_iter(values.iter().map(|&w| bf16::from_f32(w))));
        let biased = rounded.and_then(|rounded| match plain.bias() {
            Some(bias) => rounded.with_bias(bias.to_vec()),
            None => Ok(rounded),
        });
        return Ok(Cow::Owned(biased.map_err(Error::wrap)?.into()));
    }
    Ok(Cow::Borrowed(weights))
}
