//! Checkpoints: every format and variant, damaged files, fusing and slicing, and the writer.

mod errors;
mod export;
mod files;
mod fuzz;
mod model;
mod reshape;
mod samples;
mod stacks;
mod variants;
