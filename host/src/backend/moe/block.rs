//! All of a block that is on a card, and what follows from it and a call's sizes alone.

use lowbit_formats::moe::{self, MoeWeights};
use lowbit_kernels::params::{Gating, Number, SLICE_CHANNELS, Visits};

use super::division::{ProductPlan, ProductTask, no_kernel_fits};
use super::experts::{DeviceExperts, Group};
use super::path::{Offers, QueuedLimits, TiledLimits, Traffic, load};
use super::queue_plan::{
    MOST_DOWN_SLICES, MOST_SLICED_ROWS, QueuePlan, most_tokens_alike, row_sets, wanted_slices,
};
use super::router::DeviceRouter;
use super::stack::Stack;
use super::tiled_plan;
use super::whole_plan::WholePlan;
use super::workspace::Workspace;
use crate::backend::choice::Choice;
use crate::backend::interface::Tiled;
use crate::backend::machine::Machine;
use crate::backend::moe_call::{ExpertPath, MoeOptions};
use crate::backend::packed_layer::activation;
use crate::backend::planners::Planners;
use crate::error::{Error, Result};
use crate::gpu::Gpu;

/// A call with more visits than this runs in several passes, which bounds its workspace.
const MOST_VISITS: u32 = 1 << 16;

pub struct DeviceBlock {
    pub gpu: Gpu,
    pub machine: Machine,
    pub experts: DeviceExperts,
    pub router: DeviceRouter,
    pub hidden: u32,
    pub gating: Gating,
    /// Those of one token that chooses no expert.
    visits: Visits,
}

impl DeviceBlock {
    pub fn new<B: Tiled<Choice: Into<Choice>>>(planners: &Planners<B>, block: &MoeWeights) -> Result<Self> {
        let gating = match block.gating() {
            moe::Gating::Activated(function) => {
                Gating { activation: activation(function)?, ..Gating::default() }
            }
            moe::Gating::Clamped { limit, alpha } => Gating { limit, alpha, ..Gating::default() },
            other => return Err(Error::Unsupported(format!("no GPU kernel applies {other:?}"))),
        };
        let experts = DeviceExperts::new(planners, block)?;
        let visits = Visits {
            slots: experts.slots.address(),
            m: 1,
            shared: block.shared_expert().is_some().into(),
            experts: block.expert_count() as u32,
            first_held: block.held_experts().start as u32,
            held: block.held_experts().len() as u32,
            ..Visits::default()
        };
        Ok(Self {
            gpu: planners.gpu().clone(),
            machine: planners.machine()?,
            experts,
            router: DeviceRouter::new(planners.gpu(), block)?,
            hidden: block.hidden_size() as u32,
            gating,
            visits,
        })
    }

    /// The most tokens of one pass.
    pub fn most_tokens(&self, top_k: usize) -> usize {
        (MOST_VISITS / self.visits(1, top_k).count()) as usize
    }

    /// Those of one pass, with no ids and no rows yet.
    pub fn visits(&self, m: usize, top_k: usize) -> Visits {
        Visits { m: m as u32, top_k: top_k as u32, shared: self.visits.shared * m as u32, ..self.visits }
    }

    pub fn workspace(&self, start: u64, visits: &Visits) -> Workspace {
        Workspace::at(start, (&self.machine, &self.experts), &self.router, self.hidden, visits)
    }

    /// For a call whose x has this type, on a stream with these SMs.
    pub fn traffic(&self, visits: &Visits, x: Number, sm_count: u32, options: &MoeOptions) -> Traffic {
        let (machine, groups) = (self.machine.share(sm_count), &self.experts.groups);
        // A sort makes one list of tiles, so one path has to take every product.
        let widest = self.experts.stacks().map(|stack| QueuePlan::widest(machine, stack.weights.shape, x));
        let jobs =
            |group: &Group| f64::from(group.slots.count) * f64::from(row_sets(group.first().weights.shape));
        let queued = widest.min().flatten().filter(|_| groups.iter().all(Group::is_fused));
        let queued = queued.map(|tokens| QueuedLimits { tokens, jobs: groups.iter().map(jobs).sum() });
        let sizes = [visits.m, visits.top_k, visits.experts];
        let tiled = tiled_plan::tile_tokens((machine, x), &self.experts, (visits.m, load(sizes)), options);
        let tiled = tiled.map(|tokens| TiledLimits { tokens, bytes: tiled_plan::code_bytes(&self.experts) });
        if options.batch_invariant {
            let alike = self.experts.stacks().map(|stack| most_tokens_alike(stack.weights.shape)).min();
            let queued = queued.zip(alike);
            let queued =
                queued.map(|(limits, most)| QueuedLimits { tokens: limits.tokens.min(most), ..limits });
            let offers = Offers { queued, whole: false, tiled };
            // The one path that takes every M, with down's K undivided.
            return Traffic::new((machine, x), sizes, offers, Some(ExpertPath::Queued));
        }
        let offers = Offers { queued, whole: self.whole_plan(machine, visits, x).is_some(), tiled };
        let mut traffic = Traffic::new((machine, x), sizes, offers, options.way.map(|way| way.path));
        if traffic.path == ExpertPath::Queued {
            let tiles = traffic.likely_tiles(visits.held, visits.shared != 0).0;
            let wanted =
                groups.iter().map(|group| wanted_slices(group.down().weights.shape, tiles, sm_count));
            let room = (MOST_SLICED_ROWS / visits.count()).clamp(1, MOST_DOWN_SLICES);
            traffic.slices = wanted.fold(room, u32::min);
        } else if traffic.path == ExpertPath::Whole {
            traffic.slices = groups[0].width().div_ceil(SLICE_CHANNELS);
        }
        traffic
    }

    /// Only for experts of one form, since every visit's output must have as many slices.
    pub fn whole_plan(&self, machine: Machine, visits: &Visits, x: Number) -> Option<WholePlan> {
        let [group] = &self.experts.groups[..] else { return None };
        WholePlan::new(machine, group, x, visits)
    }

    /// Those of gate and up, and of down, on the queued path.
    pub fn queue_plans<'a>(
        &self,
        group: &'a Group,
        traffic: &Traffic,
    ) -> Result<[(&'a Stack, QueuePlan); 2]> {
        let plan = |stack: &'a Stack| {
            let plan =
                QueuePlan::new(traffic.machine, stack.weights.shape, traffic.halves, traffic.tile_tokens);
            plan.map(|plan| (stack, plan)).ok_or_else(|| no_kernel_fits(stack.weights.shape))
        };
        Ok([plan(group.first())?, plan(group.down())?])
    }

    /// The plan of a product on `mma`, which is given x in this type.
    pub fn plan(
        &self,
        (group, stack): (&Group, &Stack),
        visits: &Visits,
        traffic: &Traffic,
        x: Number,
        options: &MoeOptions,
    ) -> Result<ProductPlan> {
        let has_shared = visits.shared != 0 && group.slots.first == 0;
        let rows = group.most_rows(visits.m, visits.count());
        let task = ProductTask {
            machine: traffic.machine,
            shape: stack.weights.shape,
            x,
            tile_tokens: traffic.tile_tokens,
            most_tiles: rows.min(rows / traffic.tile_tokens + group.slots.count),
            likely: traffic.likely_tiles(group.slots.count - u32::from(has_shared), has_shared),
        };
        if options.batch_invariant {
            return task.plan_in_fixed_turns();
        }
        task.plan(options.way.and_then(|way| way.division))
    }
}
