//! The back end for Hopper: wgmma, fed by TMA.

mod backend;
mod choice;
mod cost;
mod fitted;
mod launch;
mod plan;
mod shared;

pub use choice::Choice;
pub use cost::Hopper;
pub use plan::Plan;
