//! An expert block on a GPU, as its layer sees it.

use std::collections::BTreeSet;
use std::sync::Arc;

use lowbit_formats::DType;
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::op::RmsNorm;
use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{Ending, NARROW_EXPERT_TOKENS, Number, RouterTile, WIDE_EXPERT_TOKENS};

use super::block::DeviceBlock;
use super::context::Context;
use super::division;
use super::norm::BlockNorm;
use super::pass;
use super::queue_plan;
use super::tiled_plan;
use super::whole_plan;
use crate::backend::choice::Choice;
use crate::backend::interface::Tiled;
use crate::backend::moe_call::{ChoicesAt, ExpertPath, MoeCall, MoeEngine, MoeOptions};
use crate::backend::operand::Operand;
use crate::backend::planners::Planners;
use crate::backend::prologue::{self, kernel_for};
use crate::error::Result;
use crate::gpu::Queue;

const JOBS: [Job; 5] =
    [Job::Logits(RouterTile::NARROW), Job::Logits(RouterTile::WIDE), Job::Choose, Job::Sort, Job::Combine];

pub struct GpuMoe {
    block: Arc<DeviceBlock>,
    norm: Option<BlockNorm>,
}

impl GpuMoe {
    pub fn new<B: Tiled<Choice: Into<Choice>>>(planners: &Planners<B>, block: &MoeWeights) -> Result<Self> {
        Ok(Self { block: Arc::new(DeviceBlock::new(planners, block)?), norm: None })
    }

    /// The tokens of each pass but the last. Passes are about equal, so that the last does not read every weight for a few.
    fn pass_tokens(&self, m: usize, top_k: usize) -> usize {
        m.div_ceil(m.div_ceil(self.block.most_tokens(top_k)))
    }
}

impl MoeEngine for GpuMoe {
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn MoeEngine>> {
        Ok(Box::new(Self {
            block: Arc::clone(&self.block),
            norm: Some(BlockNorm::new(&self.block.gpu, norm)?),
        }))
    }

    fn device_bytes(&self) -> usize {
        self.block.experts.bytes()
            + self.block.router.bytes()
            + self.norm.as_ref().map_or(0, BlockNorm::bytes)
    }

    fn workspace_bytes(&self, max_m: usize, top_k: usize) -> usize {
        let block = &self.block;
        block.workspace(0, &block.visits(max_m.min(block.most_tokens(top_k)), top_k)).end as usize
    }

    fn prepare(&self, _max_m: usize, _top_k: usize, _options: &MoeOptions) -> Result<()> {
        let (block, gpu) = (&self.block, &self.block.gpu);
        let mut names = JOBS.iter().map(|&job| kernel_for(gpu, job)).collect::<Result<BTreeSet<_>>>()?;
        for stack in block.experts.stacks() {
            let shape = stack.weights.shape;
            names.insert(kernel_for(gpu, stack.ready_job())?);
            names.extend(prologue::kernels(gpu, shape.format.x.quantizer(), self.norm.is_some())?);
            for x in [Number::F16, Number::Bf16] {
                let on_mma = [NARROW_EXPERT_TOKENS, WIDE_EXPERT_TOKENS]
                    .map(|tokens| division::kernel(gpu.target().base(), shape, x, tokens));
                let queued = queue_plan::kernel(gpu.target(), shape, x);
                names.extend(on_mma.into_iter().chain([queued]).flatten().map(|kernel| kernel.name));
                names.extend(tiled_plan::kernels(block.machine, stack, x).map(|kernel| kernel.name));
            }
        }
        names.extend(Job::CombineSlices.kernel(gpu.target()));
        for (group, x) in
            block.experts.groups.iter().flat_map(|group| [(group, Number::F16), (group, Number::Bf16)])
        {
            names.extend(whole_plan::kernel(gpu.target(), group, x).map(|kernel| kernel.name));
        }
        gpu.load(&Vec::from_iter(names))
    }

    fn describe(&self, m: usize, top_k: usize, options: &MoeOptions) -> Result<String> {
        let block = &self.block;
        let visits = block.visits(self.pass_tokens(m, top_k), top_k);
        let traffic = block.traffic(&visits, Number::Bf16, block.gpu.facts().sm_count, options);
        let mut parts = vec![format!("{:?}", traffic.path).to_lowercase()];
        if traffic.path == ExpertPath::Whole {
            parts.extend(
                block.whole_plan(traffic.machine, &visits, Number::Bf16).map(|plan| plan.to_string()),
            );
            return Ok(parts.join("; "));
        }
        for group in &block.experts.groups {
            if traffic.path == ExpertPath::Queued {
                let [(_, first), (_, second)] = block.queue_plans(group, &traffic)?;
                let is_shared = group.shares_a_launch(first.kernel == second.kernel);
                parts.extend((!is_shared).then(|| first.to_string()));
                let slices =
                    (traffic.slices > 1).then(|| format!(", with down in {} slices", traffic.slices));
                parts.push(format!("{second}{}", slices.unwrap_or_default()));
                continue;
            }
            for (stack, ending) in group.products() {
                if traffic.path == ExpertPath::Tiled {
                    parts.push(tiled_plan::plan((group, stack), &visits, &traffic, options)?.to_string());
                    continue;
                }
                let is_in_place =
                    traffic.takes_halves(stack) && (ending == Ending::Plain || self.norm.is_none());
                let quantizer = stack.weights.shape.format.x.quantizer().filter(|_| !is_in_place);
                let x = quantizer.map_or(Number::Bf16, Number::quantized_by);
                parts.push(block.plan((group, stack), &visits, &traffic, x, options)?.to_string());
            }
        }
        Ok(parts.join("; "))
    }

    unsafe fn launch(&self, call: &MoeCall) -> Result<()> {
        let tokens = self.pass_tokens(call.m, call.top_k);
        let work = |queue: &Queue| {
            (0..call.m).step_by(tokens).try_for_each(|first| {
                let part = tokens_from(call, first, tokens);
                // SAFETY: the caller's promise. Each pass has finished with the workspace before the next one writes it.
                unsafe { pass::run(&Context::new(&self.block, self.norm.as_ref(), &part, queue)?) }
            })
        };
        // SAFETY: the caller's promise.
        unsafe { self.block.gpu.queue(call.stream, call.options.dependent, work) }
    }
}

/// The call for at most `count` of its tokens.
fn tokens_from(call: &MoeCall, first: usize, count: usize) -> MoeCall {
    let skip = |address: u64, stride: usize, dtype: DType| address + (first * stride * dtype.size()) as u64;
    let rows = |operand: Operand| Operand {
        address: skip(operand.address, operand.stride, operand.dtype),
        ..operand
    };
    let choices = call.choices.map(|at| ChoicesAt {
        ids: skip(at.ids, at.top_k, at.id_type),
        weights: skip(at.weights, at.top_k, DType::F32),
        ..at
    });
    MoeCall {
        m: count.min(call.m - first),
        x: rows(call.x),
        y: rows(call.y),
        c: call.c.map(rows),
        choices,
        ..*call
    }
}
