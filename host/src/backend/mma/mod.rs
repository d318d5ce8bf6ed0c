//! The back end for cards without wgmma: `mma`, fed by `cp.async`.

mod backend;
mod choice;
mod cost;
mod experts;
mod fitted;
mod launch;
mod plan;

pub use choice::{Choice, Dealing};
pub use cost::Mma;
pub(super) use experts::SortedTiles;
pub use plan::Plan;
pub(super) use plan::workspace_bytes;
