//! An expert block on a GPU.

use lowbit_formats::moe::MoeWeights;

use super::cpu::CpuMoe;
use super::interface::Tiled;
use super::planners::Planners;
use crate::error::{Error, Result};

pub(super) struct GpuMoe;

impl GpuMoe {
    #[allow(clippy::new_ret_no_self)]
    pub fn new<B: Tiled>(_: &Planners<B>, _: &MoeWeights) -> Result<CpuMoe> {
        Err(Error::Unsupported("no GPU kernel runs a whole expert block; use the CPU device".into()))
    }
}
