//! Builds lowbit's PTX and the toolchain that compiles it. `docs/toolchain.md` explains both.

mod build;
mod cards;
mod example;
mod files;
mod fingerprint;
mod kernels;
mod lanes;
mod nvptx;
mod nvvm;
mod output;
mod process;
mod ptx;
mod ptxas;
mod toolchain;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use lexopt::prelude::*;

use build::{Backend, Options};

const USAGE: &str = "\
Usage: cargo xtask build-ptx [--check [--minutes N]] [--backend nvvm|nvptx] [FAMILY...]
       cargo xtask build-example [--check]
       cargo xtask show-ptx ENTRY
       cargo xtask lint-kernels [FAMILY...]
       cargo xtask check-cards [FAMILY...]
       cargo xtask fit [ARGUMENT...]

build-ptx compiles kernels-gpu into host/ptx, one archive for each family. Its first run sets up the toolchain.
build-example compiles the kernel of examples/cust.
show-ptx prints one kernel's PTX from host/ptx, as the driver gets it.
lint-kernels runs clippy on kernels-gpu as the GPU sees it.
check-cards assembles the committed kernels for each card other than Hopper, and looks for spills in their main loops.
fit refits the planner's cost model to timings, or takes those; `cargo xtask fit --help` says how.

  FAMILY           A feature of kernels-gpu such as sm90-fp8, or ternary for each architecture that has it.
                   The default is all of them, and only that refreshes host/ptx/source.sha256.
  --check          Rebuild and compare with what is committed, writing nothing in the checkout.
  --minutes N      Begin no more families after this long, set-up included, and name those that are left.
  --backend nvptx  Compile with rustc's own NVPTX target instead, into target/ptx-nvptx.

LOWBIT_TOOLCHAIN_DIR says where the toolchain lives. The default is lowbit/toolchain in your cache folder.";

#[derive(Debug, PartialEq)]
enum Task {
    Help,
    Build(Options),
    Example { check: bool },
    Show(String),
    Lint(Vec<String>),
    Cards(Vec<String>),
    Fit(Vec<OsString>),
}

fn parse(mut parser: lexopt::Parser) -> Result<Task, lexopt::Error> {
    let is_build = match parser.next()?.ok_or("no task was named")? {
        Short('h') | Long("help") => return Ok(Task::Help),
        Value(task) if task == "build-ptx" => true,
        Value(task) if task == "lint-kernels" => false,
        Value(task) if task == "build-example" => {
            let mut check = false;
            while let Some(argument) = parser.next()? {
                match argument {
                    Long("check") => check = true,
                    other => return Err(other.unexpected()),
                }
            }
            return Ok(Task::Example { check });
        }
        Value(task) if task == "show-ptx" => {
            let entry = parser.value()?.string()?;
            return parser.next()?.map_or(Ok(Task::Show(entry)), |extra| Err(extra.unexpected()));
        }
        Value(task) if task == "check-cards" => {
            let mut families = Vec::new();
            while let Some(argument) = parser.next()? {
                let Value(family) = argument else { return Err(argument.unexpected()) };
                families.push(family.string()?);
            }
            return Ok(Task::Cards(families));
        }
        Value(task) if task == "fit" => return Ok(Task::Fit(parser.raw_args()?.collect())),
        other => return Err(other.unexpected()),
    };
    let mut options = Options::default();
    while let Some(argument) = parser.next()? {
        match argument {
            Short('h') | Long("help") => return Ok(Task::Help),
            Value(family) => options.families.push(family.string()?),
            Long("check") if is_build => options.check = true,
            Long("minutes") if is_build => {
                options.limit = Some(Duration::from_mins(parser.value()?.parse::<u32>()?.into()))
            }
            Long("backend") if is_build => {
                options.backend = match parser.value()?.string()?.as_str() {
                    "nvvm" => Backend::Nvvm,
                    "nvptx" => Backend::Nvptx,
                    other => return Err(format!("there is no back end {other:?}").into()),
                }
            }
            other => return Err(other.unexpected()),
        }
    }
    if options.check && options.backend == Backend::Nvptx {
        return Err("--check compares the committed PTX, which is NVVM's; leave out --backend".into());
    }
    if options.limit.is_some() && !options.check {
        return Err("--minutes is only for --check, since a build has to finish".into());
    }
    Ok(if is_build { Task::Build(options) } else { Task::Lint(options.families) })
}

fn show(entry: &str) -> anyhow::Result<()> {
    let text = output::text_of(&kernels::load()?.0.root.join("host/ptx"), entry)?;
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` may stop early.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// The fitter is a program of its own, so that building kernels does not need the library, which embeds them.
fn fit(arguments: &[OsString]) -> anyhow::Result<()> {
    process::run(process::cargo().args(["run", "--release", "--package", "lowbit-fit", "--"]).args(arguments))
}

fn main() -> ExitCode {
    let result = match parse(lexopt::Parser::from_env()) {
        Ok(Task::Build(options)) => build::run(&options),
        Ok(Task::Example { check }) => example::build(check),
        Ok(Task::Show(entry)) => show(&entry),
        Ok(Task::Lint(families)) => build::lint(&families),
        Ok(Task::Cards(families)) => cards::check(&families),
        Ok(Task::Fit(arguments)) => fit(&arguments),
        Ok(Task::Help) => {
            println!("{USAGE}");
            Ok(())
        }
        Err(error) => {
            eprintln!("error: {error}\n\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = result {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(line: &str) -> Option<Task> {
        parse(lexopt::Parser::from_args(line.split_whitespace())).ok()
    }

    #[test]
    fn options_and_families_mix_in_any_order() {
        let options =
            Options { backend: Backend::Nvptx, families: vec!["a".into(), "b".into()], ..Options::default() };
        assert_eq!(task("build-ptx a --backend=nvptx b"), Some(Task::Build(options)));
    }

    #[test]
    fn bad_usage_is_refused() {
        for line in [
            "",
            "build",
            "build-ptx --backend x",
            "build-ptx --check --backend nvptx",
            "build-ptx --minutes 5",
            "build-ptx --check --minutes soon",
            "lint-kernels --check",
            "check-cards --check",
            "build-example a",
            "show-ptx",
            "show-ptx a b",
        ] {
            assert_eq!(task(line), None, "{line}");
        }
    }
}
