//! Activations that are quantised already, and the quantisers that make them.
//!
//! A layer quantises 16-bit x by itself. Doing it here pays when several layers share one input.

use lowbit_formats::{ActivationScaling, E4m3, Element, Half};

use crate::backend::XScaling;
use crate::error::{Result, ensure};
use crate::launch::{Quantize, ScalesAt, quantize_on};
use crate::stream::Stream;
use crate::tensor::{Tensor, Untyped};

/// int8 or e4m3 activations with their f32 scales, on a device.
///
/// The scales of e4m3 multiply. Those of int8 are BitNet's `s`, which divides.
///
/// ```
/// # use lowbit::{Device, bf16};
/// # let device = Device::best()?;
/// let x = device.upload(&[1.0, -0.25].map(bf16::from_f32), [1, 2])?.quantize_int8()?;
/// assert_eq!((x.values().to_vec()?, x.scales().to_vec()?), (vec![127, -32], vec![127.0]));
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Quantized<T> {
    values: Tensor<T>,
    scales: Tensor<f32>,
    scaling: XScaling,
}

impl<T: Element> Quantized<T> {
    fn new(values: Tensor<T>, scales: Tensor<f32>, scaling: ActivationScaling) -> Result<Self> {
        scales.stream().check_same("the tensor of scales", values.stream())?;
        let scaling = XScaling::layout_of(scaling)?;
        let shape = scaling.shape(values.untyped.matrix_shape());
        ensure!(
            scales.untyped.elements() == shape.iter().product::<usize>(),
            "x has the shape {:?}, so its scales must be {shape:?}, but are {:?}",
            values.shape(),
            scales.shape()
        );
        Ok(Self { values, scales, scaling })
    }

    /// `[..., K]`.
    pub fn values(&self) -> &Tensor<T> {
        &self.values
    }

    /// `[1]`, `[M]` or `[M, ceil(K / 128)]`.
    pub fn scales(&self) -> &Tensor<f32> {
        &self.scales
    }

    pub(crate) fn scales_at(&self) -> ScalesAt {
        self.scaling.at(self.scales.untyped.address())
    }
}

impl Quantized<i8> {
    /// For ternary layers: values, and the `s` of each token.
    pub fn int8(values: Tensor<i8>, scales: Tensor<f32>) -> Result<Self> {
        Self::new(values, scales, ActivationScaling::Token)
    }
}

impl Quantized<E4m3> {
    /// For FP8 and sparse layers: values, and scales in the layout that `scaling` gives.
    pub fn fp8(values: Tensor<E4m3>, scales: Tensor<f32>, scaling: ActivationScaling) -> Result<Self> {
        Self::new(values, scales, scaling)
    }
}

impl<T: Half> Tensor<T> {
    /// Quantises each token for a ternary layer, with `s = 127 / max(absmax, 1e-5)`.
    pub fn quantize_int8(&self) -> Result<Quantized<i8>> {
        self.quantize(ActivationScaling::Token)
    }

    /// Quantises for an FP8 or sparse layer. A dynamic scale is `max(absmax, 1e-4) / 448`.
    pub fn quantize_fp8(&self, scaling: ActivationScaling) -> Result<Quantized<E4m3>> {
        self.quantize(scaling)
    }

    fn quantize<Q: Element>(&self, scaling: ActivationScaling) -> Result<Quantized<Q>> {
        let (stream, [m, k]) = (self.stream(), self.untyped.matrix_shape());
        let values = Tensor::<Q>::allocate(stream, self.shape(), Stream::result)?;
        // With no values, nothing writes a scale.
        let allocator = if m * k == 0 { Stream::zeroed_result } else { Stream::result };
        let scales = Tensor::allocate(stream, &XScaling::of(Some(scaling))?.shape([m, k]), allocator)?;
        let [from, to] = [&self.untyped, &values.untyped].map(Untyped::operand);
        let launch = Quantize::new([m, k], from, to, scales.untyped.address(), scaling, stream.raw());
        // SAFETY: the outputs are new and of these shapes, and they and x belong to the stream.
        stream.run(0, |_| unsafe { quantize_on(stream.gpu(), &launch) })?;
        Quantized::new(values, scales, scaling)
    }
}
