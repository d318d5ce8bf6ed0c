//! The program on the library's mock driver, whose card runs no kernel.

#[path = "../../../host/tests/driver/compiled.rs"]
mod compiled;

use std::process::Command;

use crate::{exits, lowbit};

fn with_driver(fault: &str, arguments: &str) -> Command {
    let mut command = lowbit(arguments);
    command.env("LD_LIBRARY_PATH", &*compiled::FOLDER).env("MOCK_CUDA", fault);
    command
}

#[test]
fn a_card_that_computes_nothing_fails_each_check() {
    exits(&mut with_driver("none", "verify --op int4 --m 1 --n 64 --k 64"), 1, "6 of 6 cases failed on cuda");
    let text =
        exits(&mut with_driver("none", "bench --op int4 --m 1 --n 8 --k 32 --json"), 1, "elements are wrong");
    assert!(!text.contains("median_us"), "{text}");
}

#[test]
fn auto_does_not_fall_back_from_a_driver_or_card_that_is_unusable() {
    exits(&mut with_driver("old", "verify"), 1, "install NVIDIA driver R550");
    exits(&mut with_driver("turing", "verify"), 1, "needs 8.0");
}

#[test]
fn exhausted_memory_is_named() {
    // The mock has 64 MiB, and the benchmark wants 400 MB of weights.
    exits(&mut with_driver("none", "bench --op int8 --m 1 --n 2048 --k 2048"), 1, "out of device memory");
}
