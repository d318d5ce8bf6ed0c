//! Layers, and their launches.

use std::ffi::{c_char, c_void};

use lowbit::launch::{Launch, Routing};
use lowbit::{Accumulation, Activation, Error, Experts, Gated, Linear, RawStream, Result};

use crate::device::LowbitDevice;
use crate::operand::{LOWBIT_SCALING_NONE, LowbitMatrix, activation_scaling, scales_at};
use crate::pointer::{answer, array, borrow, borrow_mut, create, describe, destroy};
use crate::status::{LowbitStatus, guard, unknown};
use crate::weights::LowbitWeights;

/// The layer's own: the identity, or SiLU in a gated layer.
pub const LOWBIT_ACTIVATION_DEFAULT: u32 = 0;
/// `v`
pub const LOWBIT_ACTIVATION_IDENTITY: u32 = 1;
/// `max(v, 0)`
pub const LOWBIT_ACTIVATION_RELU: u32 = 2;
/// GELU, in its tanh form.
pub const LOWBIT_ACTIVATION_GELU: u32 = 3;
/// `v / (1 + exp(-v))`
pub const LOWBIT_ACTIVATION_SILU: u32 = 4;
/// `max(v, 0)^2`
pub const LOWBIT_ACTIVATION_RELU_SQUARED: u32 = 5;

/// `None` for the default.
pub fn activation(constant: u32) -> Result<Option<Activation>> {
    Ok(match constant {
        LOWBIT_ACTIVATION_DEFAULT => None,
        LOWBIT_ACTIVATION_IDENTITY => Some(Activation::Identity),
        LOWBIT_ACTIVATION_RELU => Some(Activation::Relu),
        LOWBIT_ACTIVATION_GELU => Some(Activation::Gelu),
        LOWBIT_ACTIVATION_SILU => Some(Activation::Silu),
        LOWBIT_ACTIVATION_RELU_SQUARED => Some(Activation::ReluSquared),
        other => return Err(unknown("LOWBIT_ACTIVATION", other)),
    })
}

pub fn accumulation(fast: bool) -> Accumulation {
    if fast { Accumulation::Fast } else { Accumulation::Promoted }
}

/// Packed weights on a device, with settings. With `v = alpha * x W^T + beta * c + bias`, a plain layer gives
/// `out_scale * activation(v)`, and a gated one `out_scale * v_up * activation(v_gate)`.
pub struct LowbitLayer(pub Linear);

/// A layer's settings. Start from `lowbit_options_default`.
#[repr(C)]
pub struct LowbitOptions {
    /// The factor of the product.
    pub alpha: f32,
    /// The factor of c.
    pub beta: f32,
    /// The factor of the result.
    pub out_scale: f32,
    /// `LOWBIT_ACTIVATION_*`.
    pub activation: u32,
    /// `LOWBIT_SCALING_*`: how an FP8 or sparse layer quantises 16-bit x.
    pub x_scaling: u32,
    /// For `LOWBIT_SCALING_STATIC`.
    pub static_scale: f32,
    /// Leaves FP8 sums in the tensor cores' accumulator, which keeps fewer bits than f32.
    pub fast_accumulation: bool,
    /// On Hopper, starts to load the weights while the stream's previous kernel ends.
    pub dependent_launch: bool,
}

/// The operands of one call. Set to zero what the layer does not use. Pointers are the device's.
#[repr(C)]
pub struct LowbitLaunch {
    /// Rows of x, y and c.
    pub m: usize,
    /// `[M, K]`.
    pub x: LowbitMatrix,
    /// `[M, N]`, which is written. It overlaps nothing, except that c may be exactly y.
    pub y: LowbitMatrix,
    /// `[M, N]`, which beta multiplies.
    pub c: LowbitMatrix,
    /// The scales of an e4m3 x, which multiply, or of an int8 x, which divide.
    pub x_scales: *const f32,
    /// `LOWBIT_SCALING_*`: `x_scales` is null, `[1]`, `[M]` or `[M, ceil(K / 128)]`.
    pub x_scaling: u32,
    /// For experts: E + 1 prefix sums over packed rows.
    pub prefix_sums: *const i32,
    /// For experts, instead: E counts over a padded `[E, P, K]`. M is E x P.
    pub counts: *const i32,
    /// Scratch memory at a multiple of 256 bytes, which no other stream uses meanwhile.
    pub workspace: *mut c_void,
    /// At least what `lowbit_layer_workspace_bytes` gives.
    pub workspace_bytes: usize,
    /// A `cudaStream_t`.
    pub stream: *mut c_void,
}

/// A layer's sizes.
#[repr(C)]
pub struct LowbitLayerSizes {
    /// Output channels.
    pub n: usize,
    /// Input channels.
    pub k: usize,
    /// The GPU memory of the weights, scales, bias and norm.
    pub device_bytes: usize,
}

/// The settings with which a layer starts.
#[unsafe(no_mangle)]
pub extern "C" fn lowbit_options_default() -> LowbitOptions {
    LowbitOptions {
        alpha: 1.0,
        beta: 0.0,
        out_scale: 1.0,
        activation: LOWBIT_ACTIVATION_DEFAULT,
        x_scaling: LOWBIT_SCALING_NONE,
        static_scale: 1.0,
        fast_accumulation: false,
        dependent_launch: true,
    }
}

/// Packs weights and copies them to the device. With a `gate` that is not null, `weights` is the up half of a gated pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_new(
    device: *const LowbitDevice,
    weights: *const LowbitWeights,
    gate: *const LowbitWeights,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let (device, up) = (&borrow("device", device)?.0, &borrow("weights", weights)?.0);
            Ok(LowbitLayer(match gate.as_ref() {
                Some(gate) => Linear::gated(device, Gated { up, gate: &gate.0 })?,
                None => Linear::new(device, up)?,
            }))
        })
    }
}

/// As `lowbit_layer_new`, for `count` FP8 or sparse experts that run in one launch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_experts(
    device: *const LowbitDevice,
    count: usize,
    weights: *const *const LowbitWeights,
    gates: *const *const LowbitWeights,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    let stack = |name, handles: *const *const LowbitWeights| -> Result<Experts> {
        // SAFETY: the crate's rule.
        let experts =
            unsafe { array(name, handles, count)?.iter().map(|&at| Ok(borrow(name, at)?.0.try_clone()?)) };
        Ok(Experts::new(experts.collect::<Result<_>>()?)?)
    };
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let (device, up) = (&borrow("device", device)?.0, &stack("weights", weights)?);
            Ok(LowbitLayer(if gates.is_null() {
                Linear::experts(device, up)?
            } else {
                Linear::gated_experts(device, Gated { up, gate: &stack("gates", gates)? })?
            }))
        })
    }
}

/// Makes a layer that shares the packed weights and any norm of `layer`, and has these settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_with_options(
    layer: *const LowbitLayer,
    options: *const LowbitOptions,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || borrow("options", options)?.apply(&borrow("layer", layer)?.0)) }
}

impl LowbitLayer {
    /// Refuses bad settings here, and not at the first launch.
    pub(crate) fn checked(layer: Linear) -> Result<Self> {
        layer.workspace_bytes(0)?;
        Ok(Self(layer))
    }
}

impl LowbitOptions {
    fn apply(&self, layer: &Linear) -> Result<LowbitLayer> {
        let layer = layer.clone().alpha(self.alpha).beta(self.beta).out_scale(self.out_scale);
        let layer =
            layer.accumulation(accumulation(self.fast_accumulation)).dependent_launch(self.dependent_launch);
        let layer = activation(self.activation)?.into_iter().fold(layer, Linear::activation);
        let layer = match self.x_scaling {
            LOWBIT_SCALING_NONE => layer,
            scaling => layer.activation_scaling(activation_scaling(scaling, self.static_scale)?),
        };
        LowbitLayer::checked(layer)
    }
}

/// Makes the layer apply RMSNorm to x, in place of any earlier norm: `x * rsqrt(mean(x^2) + epsilon) * weight`, or with
/// `one_plus`, Gemma's `1 + weight`. `weight` has `length` elements on the host, which must be K, and is copied.
/// The layer then takes only f16 or bf16 x. If the call fails, the layer is as it was.
///
/// It changes the handle, so no other call may be using that. Prepare it again, and capture its graphs again.
/// Layers that were made from it earlier do not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_rms_norm(
    layer: *mut LowbitLayer,
    weight: *const f32,
    length: usize,
    epsilon: f32,
    one_plus: bool,
) -> LowbitStatus {
    guard(|| {
        // SAFETY: the crate's rule.
        let (layer, weight) = unsafe { (borrow_mut("layer", layer)?, array("weight", weight, length)?) };
        let with_norm = if one_plus { Linear::rms_norm_one_plus } else { Linear::rms_norm };
        layer.0 = with_norm(layer.0.clone(), weight, epsilon)?;
        Ok(())
    })
}

/// Makes a layer that shares the packed int4 or MXFP4 weights, any norm and the settings of `layer`, and rounds x to e4m3 in calls of at
/// least `tokens`. That needs Hopper or the CPU, and adds an error of about 3% of y's norm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_fp8_prompts(
    layer: *const LowbitLayer,
    tokens: usize,
    out: *mut *mut LowbitLayer,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || LowbitLayer::checked(borrow("layer", layer)?.0.clone().fp8_prompts(tokens)?)) }
}

/// Gives the layer's sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_sizes(
    layer: *const LowbitLayer,
    out: *mut LowbitLayerSizes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer(out, || {
            let layer = &borrow("layer", layer)?.0;
            Ok(LowbitLayerSizes { n: layer.n(), k: layer.k(), device_bytes: layer.device_bytes() })
        })
    }
}

/// Writes which kernel runs `m` tokens, cut to fit `capacity` bytes with its NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_describe(
    layer: *const LowbitLayer,
    m: usize,
    out: *mut c_char,
    capacity: usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { describe(out, capacity, || borrow("layer", layer)?.0.describe(m)) }
}

/// Loads every kernel that up to `max_m` tokens need, so that no launch has to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_prepare(layer: *const LowbitLayer, max_m: usize) -> LowbitStatus {
    // SAFETY: the crate's rule.
    guard(|| unsafe { borrow("layer", layer) }?.0.prepare(max_m))
}

/// Gives the workspace that is enough for any launch of up to `max_m` tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_workspace_bytes(
    layer: *const LowbitLayer,
    max_m: usize,
    out: *mut usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || borrow("layer", layer)?.0.workspace_bytes(max_m)) }
}

/// Queues the layer. After `lowbit_layer_prepare` it never allocates, copies or waits, so a graph can capture it.
/// The memory must stay valid until the work ends, and the layer for as long as a graph holds the launch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_launch(
    layer: *const LowbitLayer,
    operands: *const LowbitLaunch,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too.
    guard(|| unsafe { borrow("layer", layer)?.0.launch(&borrow("operands", operands)?.launch()?) })
}

impl LowbitLaunch {
    pub(crate) fn launch(&self) -> Result<Launch> {
        let mut launch =
            Launch::new(self.m, self.x.operand()?, self.y.operand()?, RawStream::from_ptr(self.stream))
                .workspace(self.workspace as u64, self.workspace_bytes);
        launch.x_scales = scales_at(self.x_scaling, self.x_scales)?;
        launch.c = self.c.optional()?;
        launch.routing = match (self.prefix_sums as u64, self.counts as u64) {
            (0, 0) => None,
            (prefix_sums, 0) => Some(Routing::PrefixSums(prefix_sums)),
            (0, counts) => Some(Routing::Counts(counts)),
            _ => return Err(Error::Invalid("give `prefix_sums` or `counts`, and not both".into())),
        };
        Ok(launch)
    }
}

/// Gives, and clears, whether a finished launch met a routing table that decreased or passed the buffers.
/// Such a launch stays within bounds, but its output means nothing. Wait for the stream first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_take_routing_fault(
    layer: *const LowbitLayer,
    out: *mut bool,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || borrow("layer", layer)?.0.take_routing_fault()) }
}

/// Frees the layer. The last one that shares some weights waits for work in flight, and frees those too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_layer_free(layer: *mut LowbitLayer) {
    // SAFETY: the crate's rule.
    unsafe { destroy(layer) }
}
