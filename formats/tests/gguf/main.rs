//! GGUF files: each type, names, expert blocks, and damage.

mod damage;
mod definition;
mod experts;
mod file;
mod fuzz;
#[allow(dead_code, reason = "only some of the shared helpers are used here")]
#[path = "../checkpoint/model.rs"]
mod model;
mod names;
mod types;

use std::path::{Path, PathBuf};

fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)
}
