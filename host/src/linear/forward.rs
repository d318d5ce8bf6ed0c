//! The safe API: tensors prove what the launch API must be promised.

use lowbit_formats::{ActivationScaling, E4m3, FP8_BLOCK, Float, Half};

use super::input::Input;
use super::layer::Linear;
use crate::error::{Result, ensure};
use crate::launch::{Launch, Routing};
use crate::quantized::Quantized;
use crate::stream::Stream;
use crate::tensor::{Tensor, Untyped};

impl Linear {
    /// Queues the layer on x's stream. x is `[..., K]`, and the new y is `[..., N]` of the same type.
    pub fn forward<T: Half>(&self, x: &Tensor<T>) -> Result<Tensor<T>> {
        self.forward_as(x)
    }

    /// As [`Self::forward`], for any [`Input`] and output type. Rows that belong to no expert are zero.
    ///
    /// Most layers give x's type, and plain ones also f32. Ternary and W4A8 ones give f16 or bf16; FP8 and sparse ones those or e4m3.
    pub fn forward_as<'a, Y: Float>(&self, input: impl Into<Input<'a>>) -> Result<Tensor<Y>> {
        let input = input.into();
        self.check_x(input.x)?;
        let allocator = if input.routing.is_some() { Stream::zeroed_result } else { Stream::result };
        let mut y = Tensor::allocate(&input.x.stream, &input.x.shape_with_columns(self.n()), allocator)?;
        self.forward_into(input, &mut y)?;
        Ok(y)
    }

    /// As [`Self::forward_as`], into a tensor that exists.
    /// Rows that belong to no expert are left as they were.
    pub fn forward_into<'a, Y: Float>(&self, input: impl Into<Input<'a>>, y: &mut Tensor<Y>) -> Result<()> {
        self.run(input.into(), y, None)
    }

    /// Queues a gated FP8 or sparse layer with [`Self::block_scaled_output`]. A down projection takes the result as it is.
    ///
    /// ```
    /// # use lowbit::{Device, Gated, Linear, PlainWeights, Scheme, bf16};
    /// # let device = Device::cpu();
    /// # let fp8 = |n, k| lowbit::quantize(&PlainWeights::new([n, k], vec![0.0625; n * k])?, Scheme::Fp8, None);
    /// # let gated = Linear::gated(&device, Gated { up: &fp8(256, 128)?, gate: &fp8(256, 128)? })?;
    /// # let down = Linear::new(&device, &fp8(128, 256)?)?;
    /// # let x = device.upload(&[bf16::ONE; 3 * 128], [3, 128])?;
    /// let inner = gated.forward_quantized(&x)?;
    /// assert_eq!(inner.scales().shape(), [3, 2]);
    /// let y = down.forward_as::<bf16>(&inner)?;
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    pub fn forward_quantized<'a>(&self, input: impl Into<Input<'a>>) -> Result<Quantized<E4m3>> {
        let input = input.into();
        let (m, stream) = (self.check_x(input.x)?, &input.x.stream);
        let mut values = Tensor::allocate(stream, &input.x.shape_with_columns(self.n()), Stream::result)?;
        let mut scales = Tensor::allocate(stream, &[m, self.n().div_ceil(FP8_BLOCK)], Stream::result)?;
        self.clone().block_scaled_output(true).run(input, &mut values, Some(&mut scales))?;
        Quantized::fp8(values, scales, ActivationScaling::Block)
    }

    /// Any `y_scales` have their shape, and belong to x's stream.
    fn run<Y: Float>(
        &self,
        input: Input,
        y: &mut Tensor<Y>,
        y_scales: Option<&mut Tensor<f32>>,
    ) -> Result<()> {
        let Input { x, x_scales, c, routing } = input;
        let m = self.check_x(x)?;
        y.untyped.check_beside("y", x, self.n())?;
        c.map_or(Ok(()), |c| c.check_beside("c", x, self.n()))?;
        routing.map_or(Ok(()), |(table, routing)| self.check_table(table, routing, x))?;

        let launch = Launch {
            x_scales,
            y_scales: y_scales.map(|scales| scales.untyped.address()),
            c: c.map(Untyped::operand),
            routing: routing.map(|(_, routing)| routing),
            ..Launch::new(m, x.operand(), y.untyped.operand(), x.stream.raw())
        };
        let bytes = self.workspace_bytes(m)?;
        // SAFETY: every tensor has its shape and belongs to x's stream, as does the workspace, and y is borrowed
        // mutably. None of them, nor the weights, is freed or used again before the work ends.
        x.stream.run(bytes, |workspace| unsafe { self.launch(&launch.workspace(workspace, bytes)) })
    }

    /// Gives M.
    fn check_x(&self, x: &Untyped) -> Result<usize> {
        x.check_as_x(self.shared.gpu.as_ref(), "this layer's K", self.k())
    }

    fn check_table(&self, table: &Untyped, routing: Routing, x: &Untyped) -> Result<()> {
        table.stream.check_same("the routing table", &x.stream)?;
        // The launch refuses a table for a layer with no experts.
        let Some(experts) = self.shared.contract.experts else { return Ok(()) };
        let (name, needed) = match routing {
            Routing::PrefixSums(_) => ("prefix sums", experts + 1),
            Routing::Counts(_) => ("counts", experts),
        };
        ensure!(
            table.elements() == needed,
            "{experts} experts need {needed} {name}, but there are {}",
            table.elements()
        );
        Ok(())
    }
}
