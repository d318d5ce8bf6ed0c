//! An expert block on a GPU: its weights there, and the launches of one call.

mod block;
mod context;
mod division;
mod engine;
mod experts;
mod inputs;
mod norm;
mod pass;
mod path;
mod queue;
mod queue_plan;
mod router;
mod stack;
mod tiled;
mod tiled_plan;
mod whole_plan;
mod workspace;

pub use engine::GpuMoe;
