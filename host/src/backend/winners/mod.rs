//! What the tuner has found, as planners read it.

mod entry;
mod file;
mod stored;

pub use entry::{Entry, fingerprint};
pub use file::{FOLDER_VARIABLE, TuningFile};
pub use stored::{Winners, WinnersCache};
