//! One launch on candle's tensors. Each device finds the memory, and all the rest is shared.

use candle_core::op::BackpropOp;
use candle_core::{DType, Error, Result, Storage, Tensor};
use lowbit::RawStream;
use lowbit::launch::Operand;

use crate::rows::{Rows, element_type};

/// What a launch reads, and what it needs allocated.
pub struct Call<'a, const INPUTS: usize> {
    /// The first that is given decides the stream.
    pub inputs: [Option<&'a Rows>; INPUTS],
    /// y's, which has at least one axis and is not empty.
    pub shape: &'a [usize],
    /// y's: f16, bf16 or f32.
    pub dtype: DType,
    pub workspace_bytes: usize,
}

/// Where the allocations of a call begin.
pub struct Addresses<const INPUTS: usize> {
    pub inputs: [u64; INPUTS],
    pub y: u64,
    pub workspace: u64,
    pub stream: RawStream,
}

/// What a call lends to its launch, which must write all of y.
///
/// This keeps the launch API's rules. All of it is on the layer's device, and stays valid until the work on `stream`
/// ends. Nothing writes the inputs meanwhile, and y and the workspace are new.
pub struct Operands<const INPUTS: usize> {
    pub inputs: [Option<Operand>; INPUTS],
    pub y: Operand,
    pub workspace: u64,
    pub stream: RawStream,
}

impl<const INPUTS: usize> Call<'_, INPUTS> {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn launch_at(
        &self,
        Addresses { inputs, y, workspace, stream }: Addresses<INPUTS>,
        launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
    ) -> Result<()> {
        let inputs = std::array::from_fn(|at| self.inputs[at].map(|rows| rows.within(inputs[at])));
        let y = Operand {
            address: y,
            dtype: element_type(self.dtype)?,
            stride: self.shape[self.shape.len() - 1],
        };
        launch(Operands { inputs, y, workspace, stream }).map_err(Error::wrap)
    }

    pub fn output(&self, storage: Storage) -> Tensor {
        Tensor::from_storage(storage, self.shape, BackpropOp::none(), false)
    }
}
