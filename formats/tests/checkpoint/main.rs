//! Checkpoints: every format and variant, damaged files, fusing and slicing, and the writer.

mod errors;
mod export;
mod files;
mod fuzz;
mod head;
mod labels;
mod model;
mod reshape;
mod samples;
mod slices;
mod stacks;
mod targets;
mod unapplied;
mod variants;
