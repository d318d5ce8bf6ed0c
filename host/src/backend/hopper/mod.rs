//! The back end for Hopper: wgmma, fed by TMA.

mod backend;
mod choice;
mod cost;
mod fitted;
mod launch;
mod plan;
mod shared;
mod stints;

pub use choice::Choice;
pub use cost::{Costs, Hopper};
pub use plan::Plan;
