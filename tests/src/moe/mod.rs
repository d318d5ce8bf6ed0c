//! Whole expert blocks.

mod calls;
mod ids;
mod kernels;
mod loading;
mod queued;
mod random;
mod routing;
mod tiled;
mod trial;
mod whole;
