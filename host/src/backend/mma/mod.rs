//! The back end for cards without wgmma: `mma`, fed by `cp.async`.

mod backend;
mod cost;
mod fitted;
mod plan;

pub use cost::Mma;
pub use plan::{Choice, Plan};
