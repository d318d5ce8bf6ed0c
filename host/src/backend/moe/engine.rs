//! An expert block on a GPU, as its layer sees it.

use std::collections::BTreeSet;
use std::sync::Arc;

use lowbit_formats::DType;
use lowbit_formats::moe::MoeWeights;
use lowbit_formats::op::RmsNorm;
use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{Number, RouterTile};

use super::block::DeviceBlock;
use super::division::kernels;
use super::norm::BlockNorm;
use super::pass::Pass;
use crate::backend::choice::Choice;
use crate::backend::interface::Tiled;
use crate::backend::moe_call::{ChoicesAt, MoeCall, MoeEngine, MoeOptions};
use crate::backend::operand::Operand;
use crate::backend::planners::Planners;
use crate::backend::prologue::kernel_for;
use crate::error::Result;
use crate::gpu::Queue;

const JOBS: [Job; 6] = [
    Job::Logits(RouterTile::NARROW),
    Job::Logits(RouterTile::WIDE),
    Job::Choose,
    Job::Sort,
    Job::Ready,
    Job::Combine,
];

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

    fn prepare(&self, max_m: usize, top_k: usize, options: &MoeOptions) -> Result<()> {
        let (block, gpu) = (&self.block, &self.block.gpu);
        let mut names = JOBS.iter().map(|&job| kernel_for(gpu, job)).collect::<Result<BTreeSet<_>>>()?;
        names.extend(
            block
                .experts
                .stacks()
                .flat_map(|stack| kernels(gpu.target(), stack.weights.shape))
                .map(|kernel| kernel.name),
        );
        gpu.load(&Vec::from_iter(names))?;

        // No smaller call takes the grouped product unless the largest does.
        let visits = block.visits(max_m.min(block.most_tokens(top_k)), top_k);
        let traffic = DeviceBlock::traffic(&visits, options);
        for group in &block.experts.groups {
            for (layer, options) in
                group.products().filter_map(|product| block.grouped(product, traffic, options))
            {
                layer.prepare(group.most_rows(visits.m, visits.count()) as usize, &options)?;
            }
        }
        Ok(())
    }

    fn describe(&self, m: usize, top_k: usize, options: &MoeOptions) -> Result<String> {
        let block = &self.block;
        let visits = block.visits(self.pass_tokens(m, top_k), top_k);
        let traffic = DeviceBlock::traffic(&visits, options);
        let mut parts = vec![format!("{:?}", traffic.path).to_lowercase()];
        for group in &block.experts.groups {
            for product @ (stack, _) in group.products() {
                parts.push(match block.grouped(product, traffic, options) {
                    Some((layer, options)) => {
                        layer.describe(group.most_rows(visits.m, visits.count()) as usize, &options)?
                    }
                    None => block
                        .plan((group, stack), &visits, (Number::Bf16, block.gpu.facts().sm_count), options)?
                        .to_string(),
                });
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
                unsafe { Pass::new(&self.block, self.norm.as_ref(), &part, queue)?.run() }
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
