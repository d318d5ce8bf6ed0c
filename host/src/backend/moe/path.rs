//! Chooses how a call's tokens and experts are brought together. It cannot see the ids, so it expects even routing.

use lowbit_kernels::catalog::Skeleton;
use lowbit_kernels::params::{NARROW_EXPERT_TOKENS, Number, TOKEN_UNIT, WIDE_EXPERT_TOKENS};

use super::stack::Stack;
use crate::backend::machine::Machine;
use crate::backend::moe_call::ExpertPath;

/// With this mean of tokens for an expert, few have two, and L2 serves the second.
const MOST_UNSORTED_LOAD: f64 = 0.25;
/// With this mean, few have more than a narrow tile holds.
const MOST_NARROW_LOAD: f64 = NARROW_EXPERT_TOKENS as f64 / 2.0;
/// A job of the queued product takes all of K. With fewer of gate and up's for each SM, too many SMs wait for the others.
const LEAST_JOBS_PER_SM: f64 = 1.4;
/// The tiled path starts later than the paths for a few tokens, but needs no long ring to stream weights fast. It leads once the
/// weights would fill every SM's shared memory this many times.
const LEAST_TILED_FILLS: f64 = 4.3;

/// What the tiled path has for a block that it takes.
#[derive(Clone, Copy, Debug)]
pub struct TiledLimits {
    /// The tokens of a tile.
    pub tokens: u32,
    /// Those of all the experts' codes.
    pub bytes: f64,
}

/// What the queued product has for a block that it takes.
#[derive(Clone, Copy, Debug)]
pub struct QueuedLimits {
    /// The most tokens of a tile.
    pub tokens: u32,
    /// The jobs that one tile of every expert's gate and up would make.
    pub jobs: f64,
}

/// What the kernels that do not take every block can do for a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offers {
    pub queued: Option<QueuedLimits>,
    /// Whether clusters can take its visits through their whole experts.
    pub whole: bool,
    pub tiled: Option<TiledLimits>,
}

/// A call's sizes, and its path.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// That of the call's stream.
    pub machine: Machine,
    pub m: u32,
    /// x's 16-bit type.
    pub halves: Number,
    /// The mean tokens of a routed expert.
    load: f64,
    pub path: ExpertPath,
    /// The most tokens of a tile.
    pub tile_tokens: u32,
    /// The slices of down's K, whose outputs the last kernel adds up.
    pub slices: u32,
}

impl Traffic {
    pub fn new(
        (machine, halves): (Machine, Number),
        [m, top_k, experts]: [u32; 3],
        Offers { queued, whole, tiled }: Offers,
        forced: Option<ExpertPath>,
    ) -> Self {
        let load = load([m, top_k, experts]);
        let likely_jobs = queued.map_or(0.0, |queued| queued.jobs * chance_of_a_token(load));
        let fills_the_card = likely_jobs >= LEAST_JOBS_PER_SM * f64::from(machine.sm_count());
        let likely_bytes = tiled.map_or(0.0, |tiled| tiled.bytes * chance_of_a_token(load));
        let shared_bytes = f64::from(machine.sm_count()) * f64::from(machine.shared_bytes_for_each_of(1));
        let wanted = forced.unwrap_or(if likely_bytes >= LEAST_TILED_FILLS * shared_bytes {
            ExpertPath::Tiled
        } else if m == 1 || whole && load <= MOST_UNSORTED_LOAD {
            // One token's experts all differ, so a sort would join nothing.
            ExpertPath::Whole
        } else if load <= MOST_NARROW_LOAD && m <= 2 * NARROW_EXPERT_TOKENS && !fills_the_card {
            // Even an expert that every token takes has only two tiles.
            ExpertPath::Narrow
        } else {
            ExpertPath::Queued
        });
        let (path, tile_tokens) = match (wanted, queued) {
            (ExpertPath::Whole, _) if whole => (wanted, 1),
            (ExpertPath::Whole | ExpertPath::Direct, _) => (ExpertPath::Direct, 1),
            (ExpertPath::Narrow, _) => (wanted, NARROW_EXPERT_TOKENS.min(m)),
            (ExpertPath::Wide, _) => (wanted, WIDE_EXPERT_TOKENS),
            (ExpertPath::Tiled, _) | (ExpertPath::Queued, None) => tiled
                .map_or((ExpertPath::Wide, WIDE_EXPERT_TOKENS), |tiled| (ExpertPath::Tiled, tiled.tokens)),
            // Room for fewer tokens leaves more stages.
            (ExpertPath::Queued, Some(queued)) => (wanted, queued.tokens.min(m.next_multiple_of(TOKEN_UNIT))),
        };
        Self { machine, m, halves, load, path, tile_tokens, slices: 1 }
    }

    pub fn is_sorted(&self) -> bool {
        !matches!(self.path, ExpertPath::Whole | ExpertPath::Direct)
    }

    /// Whether down leaves its outputs as slices of f32.
    pub fn is_sliced(&self) -> bool {
        self.path == ExpertPath::Whole || self.slices > 1
    }

    /// Whether a stack's product on `mma` can read 16-bit rows as they lie.
    pub fn takes_halves(&self, stack: &Stack) -> bool {
        stack.takes_halves_as_they_are()
            || stack.quantizes_by_blocks()
                && self.tile_tokens <= NARROW_EXPERT_TOKENS
                && self.machine.skeleton == Skeleton::Hopper
    }

    /// The tiles that some routed experts, and perhaps the shared one, are likely to have, and then their visits.
    pub fn likely_tiles(&self, routed: u32, has_shared: bool) -> (f64, f64) {
        let tile = f64::from(self.tile_tokens);
        let shared = if has_shared { f64::from(self.m) } else { 0.0 };
        // An expert has a tile unless no token chooses it, and its last one is half full on average.
        let each = match self.path {
            ExpertPath::Whole | ExpertPath::Direct => self.load,
            _ if self.load <= tile / 2.0 || self.m <= self.tile_tokens => chance_of_a_token(self.load),
            _ => self.load / tile + 0.5,
        };
        (f64::from(routed) * each + (shared / tile).ceil(), f64::from(routed) * self.load + shared)
    }
}

/// The mean tokens of a routed expert.
pub fn load([m, top_k, experts]: [u32; 3]) -> f64 {
    f64::from(m) * f64::from(top_k) / f64::from(experts)
}

/// That an expert has any, at this mean.
fn chance_of_a_token(load: f64) -> f64 {
    1.0 - (-load).exp()
}
