//! Times the ways to run a layer on a card, and keeps the fastest for the layers that are built afterwards.

mod outcome;
mod race;
mod tuner;

pub use outcome::{TuneError, Tuned};
pub use race::shortlist;
pub use tuner::Tuner;
