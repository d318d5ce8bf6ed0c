//! A layer's weights as real numbers: the rows of some tokens, or all of them.

use lowbit_formats::op::Ids;
use lowbit_formats::{DType, ExpertId, Float};

use super::layer::Linear;
use crate::error::Result;
use crate::launch::Lookup;
use crate::stream::Stream;
use crate::tensor::Tensor;

impl Linear {
    /// Looks `[...]` ids up in the layer's weights, on their stream, and gives `[..., K]` in f16, bf16 or f32. So one layer
    /// serves as a model's embeddings and as its tied head. No bias, norm or setting applies.
    ///
    /// ```
    /// # use lowbit::{Device, Linear, PlainWeights, bf16};
    /// # let device = Device::cpu();
    /// let table = PlainWeights::new([2, 2], [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32).to_vec())?;
    /// let head = Linear::new(&device, &table.into())?;
    /// assert_eq!(head.embed::<f32, _>(&device.upload(&[1u32, 0], [2])?)?.to_vec()?, [3.0, 4.0, 1.0, 2.0]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// An id that is no row is refused, with its place. To find that, this waits for the stream and reads the ids.
    /// [`Self::launch_lookup`] does neither. Gated layers, experts and weights with an `act_scale` are refused too.
    pub fn embed<Y: Float, I: ExpertId>(&self, ids: &Tensor<I>) -> Result<Tensor<Y>> {
        let ids = &ids.untyped;
        ids.stream.check_device("the tensor of ids", self.shared.gpu.as_ref())?;
        match ids.dtype {
            DType::I64 => Ids::I64(&ids.download()?).rows_among(self.n()),
            DType::U32 => Ids::U32(&ids.download()?).rows_among(self.n()),
            _ => Ids::I32(&ids.download()?).rows_among(self.n()),
        }?;
        self.look_up(&ids.stream, &ids.shape, Some((ids.address(), ids.dtype)))
    }

    /// Queues the writing of all `[N, K]` weights, in f16, bf16 or f32. It refuses the layers that [`Self::embed`] does.
    pub fn dequantize<Y: Float>(&self, stream: &Stream) -> Result<Tensor<Y>> {
        stream.check_device("the stream", self.shared.gpu.as_ref())?;
        self.look_up(stream, &[self.n()], None)
    }

    /// `ids` belong to the stream, and have this shape.
    fn look_up<Y: Float>(
        &self,
        stream: &Stream,
        shape: &[usize],
        ids: Option<(u64, DType)>,
    ) -> Result<Tensor<Y>> {
        let y = Tensor::allocate(stream, &[shape, &[self.k()]].concat(), Stream::result)?;
        let lookup = Lookup { ids, ..Lookup::new(shape.iter().product(), y.untyped.operand(), stream.raw()) };
        // SAFETY: y and the ids have these shapes and belong to the stream. None, nor the weights, is freed or used again before the work ends.
        stream.run(0, |_| unsafe { self.launch_lookup(&lookup) })?;
        Ok(y)
    }

    /// Queues a lookup. A row of y is NaN where its id is no row of the weights. The first call on a GPU loads a kernel,
    /// unless the layer has been [prepared](Self::prepare). Later ones never allocate, copy or wait.
    ///
    /// # Safety
    /// As for [`Self::launch`], with the ids as the input.
    pub unsafe fn launch_lookup(&self, lookup: &Lookup) -> Result<()> {
        match self.shared.contract.reduce_lookup(lookup)? {
            // SAFETY: the caller's promise.
            Some(call) => unsafe { self.shared.engines.own().look_up(&call) },
            None => Ok(()),
        }
    }
}
