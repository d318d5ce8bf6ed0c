//! The parameters and constants of an expert block's kernels.
//!
//! A *visit* is one token's choice of one expert. A *slot* is an expert's place on the card: experts of one form have
//! neighbouring slots, and any shared expert has the first. Each visit of an expert that is held has a *row* in the
//! matrices between the kernels.

mod product;
mod queued;
mod router;
mod rows;
mod visits;
mod whole;

pub use product::*;
pub use queued::*;
pub use router::*;
pub use rows::*;
pub use visits::*;
pub use whole::*;
