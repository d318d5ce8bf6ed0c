//! What the epilogue does with the sums.

use super::{Matrix, Scales};

/// The function applied after the bias. In a gated layer it applies to the gate alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Activation {
    /// None.
    #[default]
    Identity,
    /// `max(v, 0)`.
    Relu,
    /// GELU in its tanh form.
    Gelu,
    /// `v * sigmoid(v)`.
    Silu,
    /// `max(v, 0)^2`.
    ReluSquared,
}

/// `y = out_scale * activation(alpha * channel scale * token scale * sum + bias + beta * c)`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Output {
    /// The result.
    pub y: Matrix,
    /// The addend, if any. It may be y itself.
    pub c: Matrix,
    /// A factor for each token, if any. The format says whether it divides instead.
    pub token_scales: Scales,
    /// The factor of the sum.
    pub alpha: f32,
    /// The factor of c.
    pub beta: f32,
    /// The factor of the whole.
    pub out_scale: f32,
    /// The activation.
    pub activation: Activation,
    /// 1 where rows alternate between up and gate, else 0.
    pub gated: u32,
    /// 1 where y is f32, whatever type it names. Only some formats look at it.
    pub y_is_f32: u32,
}
