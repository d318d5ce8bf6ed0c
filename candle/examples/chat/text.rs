//! What fetching a model prints.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressFinish};
use lowbit_formats::checkpoint::printable;

pub fn warn(text: impl Display) {
    eprintln!("warning: {}", printable(&text.to_string()));
}

pub fn progress_bar(bytes: u64) -> ProgressBar {
    ProgressBar::new(bytes).with_finish(ProgressFinish::AndClear)
}
