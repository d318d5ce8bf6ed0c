//! Layers with a norm.

mod forms;
mod setting;
mod values;
