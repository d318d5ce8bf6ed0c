//! Runs a generated case on any device through the launch API, among poison and guard bytes.

mod failure;
mod guarded;
mod moe;
mod staged;
mod track;

pub use failure::Failure;
pub use guarded::Placement;
pub use moe::{check_moe, moe_for, run_moe};
pub use staged::{Staged, check, layer_for};
pub use track::{Track, rotated_copies};
