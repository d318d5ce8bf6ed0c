//! An expert block: it validates each call, and hands it to its device's back end.

mod block;
mod contract;
mod forward;

pub use block::Moe;
pub use forward::MoeInput;
