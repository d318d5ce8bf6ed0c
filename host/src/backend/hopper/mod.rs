//! The back end for Hopper: wgmma, fed by TMA.

mod backend;
mod balance;
mod choice;
mod cost;
mod fitted;
mod launch;
mod plan;
mod shared;

pub use choice::Choice;
pub use cost::{Costs, Hopper};
pub use plan::Plan;
