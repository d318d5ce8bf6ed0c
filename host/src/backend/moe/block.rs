//! All of a block that is on a card, and what follows from it and a call's sizes alone.

use lowbit_formats::ActivationScaling;
use lowbit_formats::moe::{self, MoeWeights};
use lowbit_formats::op::{Activation, Epilogue};
use lowbit_kernels::params::{Ending, Gating, Number, ScaleSource, Visits};

use super::division::{ProductPlan, ProductTask};
use super::experts::{DeviceExperts, Group};
use super::path::Traffic;
use super::router::DeviceRouter;
use super::stack::Stack;
use super::workspace::Workspace;
use crate::backend::call::Options;
use crate::backend::choice::Choice;
use crate::backend::engine::Engine;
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
    machine: Machine,
    pub experts: DeviceExperts,
    pub router: DeviceRouter,
    pub hidden: u32,
    pub gating: Gating,
    /// The same, if it is one that the grouped product has.
    grouped_activation: Option<Activation>,
    /// Those of one token that chooses no expert.
    visits: Visits,
}

impl DeviceBlock {
    pub fn new<B: Tiled<Choice: Into<Choice>>>(planners: &Planners<B>, block: &MoeWeights) -> Result<Self> {
        let (gating, grouped_activation) = match block.gating() {
            moe::Gating::Activated(function) => {
                (Gating { activation: activation(function)?, ..Gating::default() }, Some(function))
            }
            moe::Gating::Clamped { limit, alpha } => (Gating { limit, alpha, ..Gating::default() }, None),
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
            grouped_activation,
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
        Workspace::at(start, &self.experts, &self.router, self.hidden, visits)
    }

    pub fn traffic(visits: &Visits, options: &MoeOptions) -> Traffic {
        Traffic::new(visits.m, visits.top_k, visits.experts, options.way.map(|way| way.path))
    }

    /// The layer that runs one of a group's products, and its settings, unless the experts' own product does.
    pub fn grouped<'a>(
        &self,
        (stack, ending): (&'a Stack, Ending),
        traffic: Traffic,
        options: &MoeOptions,
    ) -> Option<(&'a dyn Engine, Options)> {
        let activation = match ending {
            Ending::Plain => Activation::Identity,
            Ending::Gated => self.grouped_activation?,
            Ending::Gate | Ending::Up => return None,
        };
        let options = Options {
            epilogue: Epilogue { activation, ..Epilogue::default() },
            accumulation: options.accumulation,
            // x is quantised already, so only the layout of its scales matters.
            activations: stack.weights.shape.format.x.quantizer().map(|_| match stack.scaling {
                ScaleSource::Block => ActivationScaling::Block,
                ScaleSource::Token | ScaleSource::Stored | ScaleSource::Fixed => ActivationScaling::Token,
            }),
            dependent: options.dependent,
            choice: None,
        };
        stack.grouped.as_deref().filter(|_| traffic.path == ExpertPath::Grouped).map(|layer| (layer, options))
    }

    /// The plan of the experts' own product, for a call whose x has this type, on a stream with these SMs.
    pub fn plan(
        &self,
        (group, stack): (&Group, &Stack),
        visits: &Visits,
        (x, sm_count): (Number, u32),
        options: &MoeOptions,
    ) -> Result<ProductPlan> {
        let (traffic, shape) = (Self::traffic(visits, options), stack.weights.shape);
        let has_shared = visits.shared != 0 && group.slots.first == 0;
        let rows = group.most_rows(visits.m, visits.count());
        let task = ProductTask {
            machine: self.machine.share(sm_count),
            shape,
            x: shape.format.x.quantizer().map_or(x, Number::quantized_by),
            tile_tokens: traffic.tile_tokens(),
            most_tiles: rows.min(rows / traffic.tile_tokens() + group.slots.count),
            likely: traffic.likely_tiles(group.slots.count - u32::from(has_shared), has_shared),
        };
        task.plan(options.way.and_then(|way| way.division))
    }
}
