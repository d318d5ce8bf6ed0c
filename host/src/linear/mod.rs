//! A layer: it validates each call, and hands it to its device's back end.

mod contract;
mod engines;
mod forward;
mod input;
mod layer;
mod lookup;

pub use input::Input;
pub use layer::{Gated, Linear, StackOrder};
