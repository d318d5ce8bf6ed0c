//! Picks the back end for a device.

use std::fmt;
use std::sync::Arc;

use lowbit_formats::Weights;
use lowbit_formats::moe::MoeWeights;
use lowbit_kernels::layout::Format;

use super::call::QuantizeCall;
use super::cpu::{self, CpuLayer, CpuMoe};
use super::engine::Engine;
use super::hopper::Hopper;
use super::interface::Tiled;
use super::mma::Mma;
use super::moe::GpuMoe;
use super::moe_call::MoeEngine;
use super::packed_layer::PackedLayer;
use super::planners::Planners;
use super::prologue;
use super::with_decode::WithDecode;
use crate::error::Result;
use crate::gpu::Gpu;

/// A device's back end, with what all of its layers share. Clones share that too.
#[derive(Clone)]
pub enum Processor {
    Cpu,
    Hopper(Arc<Planners<WithDecode<Hopper>>>),
    Mma(Arc<Planners<WithDecode<Mma>>>),
}

impl Processor {
    pub fn of(gpu: Gpu) -> Self {
        if gpu.target() == Hopper::SKELETON.target() {
            Self::Hopper(Arc::new(Planners::new(gpu)))
        } else {
            Self::Mma(Arc::new(Planners::new(gpu)))
        }
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Cpu => None,
            Self::Hopper(planners) => Some(planners.gpu()),
            Self::Mma(planners) => Some(planners.gpu()),
        }
    }

    /// Whether it multiplies weights of this format.
    pub fn runs(&self, format: Format) -> bool {
        match self {
            Self::Cpu => true,
            Self::Hopper(_) => Hopper::takes(format),
            Self::Mma(_) => Mma::takes(format),
        }
    }

    /// `up` is not empty, and all the matrices match one another.
    pub fn engine(&self, up: &[Weights], gate: Option<&[Weights]>, routed: bool) -> Result<Box<dyn Engine>> {
        Ok(match self {
            Self::Cpu => Box::new(CpuLayer::new(up, gate)?),
            Self::Hopper(planners) => Box::new(PackedLayer::new(planners, up, gate, routed)?),
            Self::Mma(planners) => Box::new(PackedLayer::new(planners, up, gate, routed)?),
        })
    }

    /// That of an expert block.
    pub fn moe_engine(&self, block: &MoeWeights) -> Result<Box<dyn MoeEngine>> {
        Ok(match self {
            Self::Cpu => Box::new(CpuMoe::new(block)?),
            Self::Hopper(planners) => Box::new(GpuMoe::new(planners, block)?),
            Self::Mma(planners) => Box::new(GpuMoe::new(planners, block)?),
        })
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gpu().fmt(f)
    }
}

/// Runs an activation quantiser by itself.
///
/// # Safety
/// As for `launch::quantize`.
pub unsafe fn quantize(gpu: Option<&Gpu>, call: &QuantizeCall) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match gpu {
            Some(gpu) => prologue::quantize(gpu, call),
            None => cpu::quantize(call),
        }
    }
}
