//! An expert block on the CPU, which works straight from logical weights.

use std::sync::atomic::Ordering;

use lowbit_formats::buffer::try_collect;
use lowbit_formats::cpu;
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::op::{Choices, Ids, Matrix, MatrixMut, MoeOperation, RmsNorm};

use super::memory::{copy, span};
use crate::backend::moe_call::{ChoicesAt, MoeCall, MoeEngine, MoeOptions};
use crate::buffer::{host_slice, host_slice_mut, host_word};
use crate::error::{Result, ensure};

pub struct CpuMoe {
    block: MoeWeights<'static>,
    norm: Option<RmsNorm>,
}

impl CpuMoe {
    pub fn new(block: &MoeWeights) -> Result<Self> {
        Ok(Self { block: block.load()?, norm: None })
    }

    /// The call's ids and weights. An id that is out of range becomes -1, as on a GPU, and sets the status word.
    ///
    /// # Safety
    /// The choices are readable, and the status word is a block's.
    unsafe fn read_choices(&self, at: ChoicesAt, call: &MoeCall) -> Result<(Vec<i32>, Vec<f32>)> {
        let places = call.m * at.top_k;
        // SAFETY: the caller's promise.
        let (ids, weights) =
            unsafe { (host_slice(at.ids, places * at.id_type.size()), host_slice(at.weights, places)) };
        let given = Ids::from_bytes(at.id_type, ids)?;
        let in_range = |place: usize| {
            let id = given.at(place);
            if (-1..self.block.expert_count() as i64).contains(&id) {
                return id as i32;
            }
            // SAFETY: the caller's promise.
            unsafe { host_word(call.status) }.store(1, Ordering::Relaxed);
            -1
        };
        Ok((try_collect(places, (0..places).map(in_range))?, try_collect(places, weights.iter().copied())?))
    }
}

impl MoeEngine for CpuMoe {
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn MoeEngine>> {
        Ok(Box::new(Self { block: self.block.clone(), norm: Some(norm.clone()) }))
    }

    fn device_bytes(&self) -> usize {
        0
    }

    fn workspace_bytes(&self, _: usize, _: usize) -> usize {
        0
    }

    fn prepare(&self, _: usize, _: usize, _: &MoeOptions) -> Result<()> {
        Ok(())
    }

    fn describe(&self, _: usize, _: usize, _: &MoeOptions) -> Result<String> {
        Ok("cpu".into())
    }

    unsafe fn launch(&self, call: &MoeCall) -> Result<()> {
        ensure!(call.options.way.is_none(), "the block is forced to run a GPU's kernels, but is on the CPU");
        let shape @ [_, hidden] = [call.m, self.block.hidden_size()];
        // SAFETY: the caller vouches for each address and size. Any input may lie within y's span, so each is copied
        // before y is borrowed.
        let (x, c, choices, y) = unsafe {
            (
                copy(call.x, shape)?,
                call.c.map(|c| copy(c, shape).map(|bytes| (c.dtype, bytes))).transpose()?,
                call.choices.map(|at| self.read_choices(at, call)).transpose()?,
                host_slice_mut(call.y.address, span(call.y, shape)),
            )
        };
        let mut operation =
            MoeOperation::new(&self.block, Matrix::from_bytes(call.x.dtype, &x, shape, hidden)?);
        operation.choices =
            choices.as_ref().map(|(ids, weights)| Choices::new(Ids::I32(ids), weights, call.top_k));
        operation.norm = self.norm.as_ref();
        operation.c =
            c.as_ref().map(|(dtype, bytes)| Matrix::from_bytes(*dtype, bytes, shape, hidden)).transpose()?;
        operation.beta = call.options.beta;
        operation.accumulation = call.options.accumulation;
        Ok(cpu::run_moe(&operation, MatrixMut::from_bytes(call.y.dtype, y, shape, call.y.stride)?)?)
    }
}
