//! The back end for a few tokens and weights that expand to 16 bits. It serves beside each card's own.

mod backend;
mod choice;
mod cost;
mod fitted;
mod plan;

pub use choice::Choice;
pub use cost::Decode;
pub use plan::Plan;
