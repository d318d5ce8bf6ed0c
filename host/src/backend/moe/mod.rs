//! An expert block on a GPU: its weights there, and the launches of one call.

mod block;
mod division;
mod engine;
mod experts;
mod norm;
mod pass;
mod path;
mod router;
mod stack;
mod workspace;

pub use engine::GpuMoe;
