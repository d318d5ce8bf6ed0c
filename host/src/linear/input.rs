//! The tensors that go into one call.

use lowbit_formats::{Element, Half};

use crate::launch::{Routing, ScalesAt};
use crate::quantized::Quantized;
use crate::tensor::{Tensor, Untyped};

/// x, with whatever else a call needs. A plain `&Tensor` or `&Quantized` converts to one.
///
/// ```
/// # use lowbit::{Device, Experts, Input, Linear, PlainWeights, Scheme, bf16};
/// # let device = Device::cpu();
/// # let expert = |value: f32| lowbit::quantize(&PlainWeights::new([1, 4], vec![value; 4])?, Scheme::Fp8, None);
/// let layer = Linear::experts(&device, &Experts::new(vec![expert(7.0)?, expert(14.0)?])?)?;
/// let x = device.upload(&[bf16::ONE; 12], [3, 4])?;
/// let sums = device.upload(&[0, 1, 3], [3])?;
/// let y = layer.forward_as::<bf16>(Input::new(&x).prefix_sums(&sums))?;
/// assert_eq!(y.to_vec()?, [28.0, 56.0, 56.0].map(bf16::from_f32));
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(super) x: &'a Untyped,
    pub(super) x_scales: ScalesAt,
    pub(super) c: Option<&'a Untyped>,
    pub(super) routing: Option<(&'a Untyped, Routing)>,
}

impl<'a> Input<'a> {
    /// From an f16 or bf16 [`Tensor`], or from [`Quantized`] activations.
    pub fn new(x: impl Into<Self>) -> Self {
        x.into()
    }

    /// Adds c, `[..., N]`, which the layer's beta multiplies.
    #[must_use]
    pub fn c<T: Half>(self, c: &'a Tensor<T>) -> Self {
        Self { c: Some(&c.untyped), ..self }
    }

    /// Routes packed rows: expert `e` takes those from `sums[e]` up to `sums[e + 1]`.
    #[must_use]
    pub fn prefix_sums(self, sums: &'a Tensor<i32>) -> Self {
        Self { routing: Some((&sums.untyped, Routing::PrefixSums(sums.untyped.address()))), ..self }
    }

    /// Routes a padded `[E, P, K]`: expert `e` takes its first `counts[e]` rows.
    #[must_use]
    pub fn counts(self, counts: &'a Tensor<i32>) -> Self {
        Self { routing: Some((&counts.untyped, Routing::Counts(counts.untyped.address()))), ..self }
    }
}

impl<'a, T: Half> From<&'a Tensor<T>> for Input<'a> {
    fn from(x: &'a Tensor<T>) -> Self {
        Self { x: &x.untyped, x_scales: ScalesAt::None, c: None, routing: None }
    }
}

impl<'a, T: Element> From<&'a Quantized<T>> for Input<'a> {
    fn from(x: &'a Quantized<T>) -> Self {
        Self { x: &x.values().untyped, x_scales: x.scales_at(), c: None, routing: None }
    }
}
