//! A layer on the CPU, which works straight from logical weights.

use std::sync::Arc;

use lowbit_formats::op::RmsNorm;
use lowbit_formats::{A8Input, A8Weights, ActivationScaling, DType, Weights};

use super::product::{self, Cpu, Operands};
use crate::backend::call::{Call, LookupCall, Options};
use crate::backend::choice::Choice;
use crate::backend::engine::Engine;
use crate::backend::interface::Backend;
use crate::backend::operand::{Operand, ScalesAt};
use crate::backend::task::Task;
use crate::buffer::Buffer;
use crate::error::{Error, Result, ensure};

pub struct CpuLayer {
    up: Arc<[Weights]>,
    gate: Option<Arc<[Weights]>>,
    norm: Option<RmsNorm>,
}

impl CpuLayer {
    pub fn new(up: &[Weights], gate: Option<&[Weights]>) -> Result<Self> {
        let copy =
            |matrices: &[Weights]| matrices.iter().map(Weights::try_clone).collect::<Result<Arc<_>, _>>();
        Ok(Self { up: copy(up)?, gate: gate.map(copy).transpose()?, norm: None })
    }
}

impl Engine for CpuLayer {
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Self { up: Arc::clone(&self.up), gate: self.gate.clone(), norm: Some(norm.clone()) }))
    }

    fn with_fp8_x(&self) -> Result<Box<dyn Engine>> {
        let convert = |weights: &Weights| -> Result<Weights> {
            Ok(match weights.try_clone()? {
                Weights::Int(integers) => {
                    A8Weights::new(integers, A8Input::E4m3(ActivationScaling::Token))?.into()
                }
                Weights::Fp4(floats) => floats.to_fp8()?.into(),
                _ => return Err(Error::Invalid(format!("{} weights have no FP8 x", weights.format_name()))),
            })
        };
        let all = |matrices: &[Weights]| matrices.iter().map(convert).collect::<Result<Arc<_>>>();
        Ok(Box::new(Self {
            up: all(&self.up)?,
            gate: self.gate.as_deref().map(all).transpose()?,
            norm: None,
        }))
    }

    fn device_bytes(&self) -> usize {
        0
    }

    fn workspace_bytes(&self, _: usize, _: &Options) -> usize {
        0
    }

    fn prepare(&self, _: usize, _: &Options) -> Result<()> {
        Ok(())
    }

    fn describe(&self, _: usize, _: &Options) -> Result<String> {
        Ok(if self.norm.is_some() { "cpu, with the norm first" } else { "cpu" }.into())
    }

    fn choices(&self, _: &Call) -> Result<Option<(Task, Vec<Choice>)>> {
        Ok(None)
    }

    unsafe fn look_up(&self, call: &LookupCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { super::lookup::look_up(&self.up[0], call) }
    }

    unsafe fn launch(&self, call: &Call) -> Result<()> {
        ensure!(
            call.options.choice.is_none(),
            "the layer is forced to run a GPU's kernel, but is on the CPU"
        );
        let [n, k] = self.up[0].shape();
        if call.y_scales.is_some() {
            let halves = Buffer::new(None, 2 * call.m * n)?;
            let staged = Operand { address: halves.address(), dtype: DType::Bf16, stride: n };
            if let Some((call, quantize)) = call.staged(n, staged) {
                // SAFETY: the caller's promise, and `halves` has y's shape and outlives both.
                return unsafe { self.launch(&call).and_then(|()| super::quantize::quantize(&quantize)) };
            }
        }
        let task = product::Task {
            weights_scaling: self.up[0].activations(),
            wanted_scaling: call.options.activations.filter(|_| call.x_scales == ScalesAt::None),
            lies_among_y: call.x.region([call.m, k]).interleaves(&call.y.region([call.m, n])),
        };
        // SAFETY: the caller's promise.
        unsafe {
            Cpu.run(
                &task,
                Operands { up: &self.up, gate: self.gate.as_deref(), norm: self.norm.as_ref(), call },
            )
        }
    }
}
