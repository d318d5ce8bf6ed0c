//! Whole expert blocks.

mod calls;
mod ids;
mod kernels;
mod loading;
mod random;
mod routing;
mod trial;
