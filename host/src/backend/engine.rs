//! What a layer asks of its weights, wherever they are.

use lowbit_formats::op::RmsNorm;

use super::call::{Call, LookupCall, Options};
use super::choice::Choice;
use super::task::Task;
use crate::error::Result;

/// A layer's weights in the form that one back end wants. The options that it is given are valid.
pub trait Engine: Send + Sync {
    /// One that shares these weights, and has this norm in place of any other. The norm has K weights, and each of its
    /// calls has 16-bit x.
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn Engine>>;

    /// One that multiplies these int4 weights by x in e4m3, scaled by token, and has no norm. On a GPU it shares them.
    fn with_fp8_x(&self) -> Result<Box<dyn Engine>>;

    /// The GPU memory that it takes, less any weights of the engine whose x it has changed.
    fn device_bytes(&self) -> usize;

    /// The scratch memory that is enough for any call of up to `max_m` tokens.
    fn workspace_bytes(&self, max_m: usize, options: &Options) -> usize;

    /// Plans every call of up to `max_m` tokens, and loads their kernels.
    fn prepare(&self, max_m: usize, options: &Options) -> Result<()>;

    /// How it runs `m` aligned bf16 tokens.
    fn describe(&self, m: usize, options: &Options) -> Result<String>;

    /// A call as the planner sees it, and every way to run it, the most promising first. `None` where there is
    /// nothing to choose.
    fn choices(&self, call: &Call) -> Result<Option<(Task, Vec<Choice>)>>;

    /// # Safety
    /// As for `Linear::launch`.
    unsafe fn launch(&self, call: &Call) -> Result<()>;

    /// # Safety
    /// As for `Linear::launch_lookup`. The layer is one matrix, with no gate and no `act_scale`.
    unsafe fn look_up(&self, call: &LookupCall) -> Result<()>;
}
