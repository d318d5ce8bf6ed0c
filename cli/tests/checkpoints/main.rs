//! Checkpoints through the program and on each device.
//!
//! This test binary may be carried to a machine without cargo. It looks for the program in `LOWBIT_PROGRAM`, then
//! where cargo put it, then beside itself; and for the models in `LOWBIT_TESTDATA`, then under the working folder.

mod blocks;
mod devices;
mod hub;
mod inspect;
mod llama;
mod low_precision;
mod quantize;
#[cfg(target_os = "linux")]
mod safety;
mod timing;

#[allow(dead_code, reason = "main.rs of the example uses the rest")]
#[path = "../../examples/llama/config.rs"]
mod config;
#[allow(dead_code, reason = "the readers' tests use the rest")]
#[path = "../../../formats/tests/checkpoint/model.rs"]
mod model;
#[allow(dead_code, reason = "the readers' tests use the rest")]
#[path = "../../../formats/tests/checkpoint/samples.rs"]
mod samples;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn locate(variable: &str, candidates: &[PathBuf]) -> PathBuf {
    let found = env::var_os(variable).map(PathBuf::from);
    let found = found.or_else(|| candidates.iter().find(|path| path.exists()).cloned());
    found.unwrap_or_else(|| panic!("none of {candidates:?} exists; set {variable}"))
}

fn program() -> PathBuf {
    let beside = |name| env::current_exe().unwrap().with_file_name(name);
    locate("LOWBIT_PROGRAM", &[env!("CARGO_BIN_EXE_lowbit").into(), beside("lowbit"), beside("../lowbit")])
}

/// It is offline, so that a mistyped path is never taken to Hugging Face.
fn lowbit(command: &str) -> Command {
    let mut program = Command::new(program());
    program.arg(command).env("HF_HUB_OFFLINE", "1");
    program
}

/// The program with these space-separated arguments, run in `folder`.
fn lowbit_in(folder: &(impl AsRef<Path> + ?Sized), arguments: &str) -> Command {
    let mut arguments = arguments.split(' ');
    let mut program = lowbit(arguments.next().unwrap());
    program.args(arguments).current_dir(folder);
    program
}

/// The folder of models that other tools wrote.
fn testdata() -> PathBuf {
    locate("LOWBIT_TESTDATA", &["../formats/testdata", "formats/testdata"].map(PathBuf::from))
        .join("checkpoints")
}

/// Runs a command that must end with `status`, and returns all that it printed.
#[track_caller]
fn finish(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{text}");
    text
}

#[track_caller]
fn assert_line(text: &str, phrases: &[&str]) {
    let has_all = |line: &str| phrases.iter().all(|phrase| line.contains(phrase));
    assert!(text.lines().any(has_all), "no line has {phrases:?}:\n{text}");
}

/// The Frobenius norm of the difference over that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = actual.iter().zip(expected).map(|(actual, expected)| square(actual - expected)).sum();
    (error / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}
