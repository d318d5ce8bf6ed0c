//! Chooses how a call's tokens and experts are brought together. It cannot see the ids, so it expects even routing.

use lowbit_kernels::params::{NARROW_EXPERT_TOKENS, WIDE_EXPERT_TOKENS};

use crate::backend::moe_call::ExpertPath;

/// With this mean of tokens for an expert, few have more than a narrow tile holds.
const MOST_NARROW_LOAD: f64 = NARROW_EXPERT_TOKENS as f64 / 2.0;

/// A call's sizes, and its path.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub m: u32,
    /// The mean tokens of a routed expert.
    load: f64,
    pub path: ExpertPath,
}

impl Traffic {
    pub fn new(m: u32, top_k: u32, experts: u32, forced: Option<ExpertPath>) -> Self {
        let load = f64::from(m) * f64::from(top_k) / f64::from(experts);
        let path = if m == 1 {
            // One token's experts all differ, so a sort would join nothing.
            ExpertPath::Direct
        } else if load <= MOST_NARROW_LOAD && m <= 2 * NARROW_EXPERT_TOKENS {
            // Even an expert that every token takes has only two tiles.
            ExpertPath::Narrow
        } else if load <= WIDE_EXPERT_TOKENS.into() {
            ExpertPath::Wide
        } else {
            // `mma` would now take longer than the weights do to arrive.
            ExpertPath::Grouped
        };
        Self { m, load, path: forced.unwrap_or(path) }
    }

    /// The most tokens of a tile of the experts' own product.
    pub fn tile_tokens(&self) -> u32 {
        match self.path {
            ExpertPath::Direct => 1,
            ExpertPath::Narrow => NARROW_EXPERT_TOKENS,
            ExpertPath::Wide | ExpertPath::Grouped => WIDE_EXPERT_TOKENS,
        }
    }

    /// The tiles that some routed experts, and perhaps the shared one, are likely to have, and then their visits.
    pub fn likely_tiles(&self, routed: u32, has_shared: bool) -> (f64, f64) {
        let tile = f64::from(self.tile_tokens());
        let shared = if has_shared { f64::from(self.m) } else { 0.0 };
        // An expert has a tile unless no token chooses it, and its last one is half full on average.
        let each = match self.path {
            ExpertPath::Direct => self.load,
            _ if self.load <= tile / 2.0 => 1.0 - (-self.load).exp(),
            _ => self.load / tile + 0.5,
        };
        (f64::from(routed) * each + (shared / tile).ceil(), f64::from(routed) * self.load + shared)
    }
}
