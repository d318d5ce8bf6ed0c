//! `verify`, `run`, `bench` and `tune`, as a user meets them.

mod bench;
#[cfg(target_os = "linux")]
mod driver;
mod run;
mod tune;
mod verify;
mod verify_blocks;

use std::process::{Command, Stdio};

/// The program with these space-separated arguments, on a machine whose GPUs are hidden. It fetches nothing.
fn lowbit(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
    command
        .args(arguments.split_whitespace())
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("HF_HUB_OFFLINE", "1")
        .env_remove("LOWBIT_FORCE_SM80");
    command
}

/// Gives what it printed, on either stream.
#[track_caller]
fn exits(command: &mut Command, status: i32, words: &str) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{text}");
    assert!(text.contains(words), "{command:?} did not say {words:?}:\n{text}");
    text
}

#[test]
fn bad_usage_is_status_2() {
    exits(&mut lowbit(""), 2, "Usage");
    exits(&mut lowbit("verify --op int3"), 2, "int4, int8, ternary, fp8, swiglu, sparse");
    exits(&mut lowbit("verify --m 4"), 2, "--n");
    exits(&mut lowbit("verify --device tpu"), 2, "auto, cuda, emulator, cpu");
    exits(&mut lowbit("bench --m 0"), 2, "--m");
    exits(&mut lowbit("run model --layer a --input x --output y --group-size 64"), 2, "--quantize");
}

#[test]
fn cuda_never_falls_back() {
    exits(&mut lowbit("verify --device cuda"), 1, "no CUDA device");
    exits(&mut lowbit("bench --device cuda"), 1, "no CUDA device");
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = lowbit("verify --device cpu").stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(1), Vec::new()));
}
