//! The lowbit program.

/// `println!` that returns its error, so that a closed pipe is no panic.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($text)*)
    }};
}

mod bench;
mod describe;
mod destination;
mod fold;
mod hub;
mod inspect;
mod model;
mod options;
mod quantize;
mod run;
mod text;
mod tune;
mod verify;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use lowbit_formats::checkpoint::printable;

/// Low-precision linear layers for LLM inference.
#[derive(Parser)]
#[command(
    name = "lowbit",
    version,
    after_help = "Exit status: 0 for success, 1 for a failed check or bad input, 2 for bad usage."
)]
enum Command {
    /// Checks each operation, alone and in expert blocks, against the reference
    Verify(verify::Args),
    /// Runs one layer or expert block of a model on a tensor from a file
    Run(run::Args),
    /// Times each operation, or a model's layers
    Bench(bench::Args),
    /// Finds and stores this GPU's fastest kernels for a layer's shape, or a model's layers
    Tune(tune::Args),
    /// Lists a model's layers, and the kernel that would run each
    Inspect(inspect::Args),
    /// Writes a quantised copy of a model
    Quantize(quantize::Args),
}

/// A usage error quotes the argument at fault, which may be a file's name.
fn parse_arguments() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        let escaped = std::env::args_os().map(|argument| printable(&argument.to_string_lossy()));
        Command::try_parse_from(escaped).err().unwrap_or(error).exit()
    })
}

fn main() -> ExitCode {
    let result = match parse_arguments() {
        Command::Verify(args) => verify::run(args),
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Quantize(args) => quantize::run(args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader that has left, such as `head`, needs no telling.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}")));
    }
    ExitCode::FAILURE
}
