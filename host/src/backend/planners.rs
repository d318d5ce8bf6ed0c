//! What the layers of one GPU device share: its facts, its tuning file, and a planner for each shape.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::interface::Tiled;
use super::machine::Machine;
use super::planner::Planner;
use super::task::Shape;
use super::winners::WinnersCache;
use crate::error::Result;
use crate::gpu::Gpu;

pub struct Planners<B: Tiled> {
    gpu: Gpu,
    known: Mutex<Known<B>>,
}

struct Known<B: Tiled> {
    /// Asked for when the first layer is built.
    machine: Option<Machine>,
    winners: WinnersCache,
    /// Those that were made since the tuning file last changed, while a layer uses them.
    planners: HashMap<Shape, Weak<Planner<B>>>,
}

impl<B: Tiled> Planners<B> {
    pub fn new(gpu: Gpu) -> Self {
        let known = Known { machine: None, winners: WinnersCache::default(), planners: HashMap::new() };
        Self { gpu, known: Mutex::new(known) }
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The whole card.
    pub fn machine(&self) -> Result<Machine> {
        let known = &mut *self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let machine = known.machine.map_or_else(|| Machine::of(&self.gpu, B::SKELETON), Ok)?;
        known.machine = Some(machine);
        Ok(machine)
    }

    /// The planner for a new layer.
    pub fn get(&self, shape: Shape) -> Result<Arc<Planner<B>>> {
        let machine = self.machine()?;
        let known = &mut *self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.winners.refresh(&self.gpu) {
            known.planners.clear();
        }
        if let Some(planner) = known.planners.get(&shape).and_then(Weak::upgrade) {
            return Ok(planner);
        }
        let planner = Arc::new(Planner::new(machine, shape, known.winners.of(&shape)));
        known.planners.retain(|_, planner| planner.strong_count() > 0);
        known.planners.insert(shape, Arc::downgrade(&planner));
        Ok(planner)
    }
}
