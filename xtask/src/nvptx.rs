//! Compiles a family with rustc's own NVPTX target, as a second opinion on NVVM. This PTX never ships.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::kernels::{Checkout, Family, Kernels};
use crate::toolchain::{Toolchain, conda};
use crate::{files, process};

const MANIFEST: &str = r#"[package]
name = "lowbit-kernels"
version = "0.0.0"
edition = "2021"

[lib]
path = "kernels-gpu/src/lib.rs"

# An rlib of one codegen unit is a whole module, so no linker is needed.
[profile.release]
codegen-units = 1

[workspace]
"#;

/// rustc does not mark inline assembly as convergent, so the later flags turn off the passes that
/// could copy a barrier into the two arms of a branch on which a warp divides.
const RUSTFLAGS: &str = "-Zunstable-options -Cpanic=immediate-abort -Zmir-enable-passes=-JumpThreading \
                         -Cllvm-args=-jump-threading-threshold=0 -Cllvm-args=-unswitch-threshold=0 \
                         -Cllvm-args=-simplifycfg-max-small-block-size=0 -Cllvm-args=-disable-early-taildup";

/// LLVM does not look inside inline assembly, so it asks for too old a version. This one is NVVM's.
const VERSION: &str = ".version 8.4";

/// The start of the comment in which an entry states its parameter's alignment and its launch bounds.
const MARKER: &str = "// lowbit-entry ";

/// Gives the compiler this source.
pub fn write_crate(toolchain: &Toolchain, kernels: &Kernels) -> Result<()> {
    kernels.write_crate(&toolchain.path("nvptx"), MANIFEST)
}

pub fn compile(toolchain: &Toolchain, family: Family, lane: usize) -> Result<String> {
    let folder = toolchain.path("nvptx");
    let ptx = folder.join(format!("{}.ptx", family.name));
    let mut cargo = cargo(toolchain, "rustc", &[family])?;
    cargo
        .current_dir(&folder)
        .arg("--release")
        .arg("--target-dir")
        .arg(folder.join(format!("{}-{lane}", family.target)));
    process::run(cargo.arg("--").arg(format!("--emit=asm={}", ptx.display())))?;
    complete(&files::read_text(&ptx)?)
}

/// Runs clippy on the kernels as the GPU sees them, which a host build leaves out.
pub fn lint(toolchain: &Toolchain, checkout: &Checkout, families: &[Family]) -> Result<()> {
    let mut cargo = cargo(toolchain, "clippy", families)?;
    cargo.current_dir(&checkout.root).args(["--package", "lowbit-kernels"]);
    cargo.arg("--target-dir").arg(checkout.target.join("lint-kernels").join(families[0].target));
    process::run(cargo.args(["--", "-D", "warnings"]))
}

/// The workspace's own Cargo, set to build `core` from source for these families, which have one target.
fn cargo(toolchain: &Toolchain, task: &str, families: &[Family]) -> Result<Command> {
    let version = process::output(process::cargo().arg("--version"))?;
    ensure!(
        version.contains(conda::RUST_SOURCE_VERSION),
        "the pinned source of core is for Rust {}, but this is {}; use rust-toolchain.toml's version",
        conda::RUST_SOURCE_VERSION,
        version.trim()
    );
    let mut cargo = toolchain.command(process::cargo().get_program())?;
    cargo.envs(env::var_os("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", format!("-Ctarget-cpu={} {RUSTFLAGS}", families[0].target));
    // This is Cargo's only way to take `core` from outside rustup's folder.
    cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", toolchain.path("rust-src/lib/rustlib/src/rust/library"));
    cargo.args([task, "--target", "nvptx64-nvidia-cuda", "-Zbuild-std=core", "--features"]);
    cargo.arg(Vec::from_iter(families.iter().map(|family| family.name).chain(["nvptx"])).join(","));
    Ok(cargo)
}

/// rustc has no syntax for launch bounds, and crashes on a parameter aligned past 16 bytes. So each
/// entry has a comment `lowbit-entry ALIGNMENT BOUNDS...` in its body, which this moves to its heading.
fn complete(module: &str) -> Result<String> {
    const ENTRY: &str = ".visible .entry ";
    let mut pieces = module.split(ENTRY);
    let mut result = String::new();
    for line in pieces.next().unwrap_or_default().lines() {
        result += if line.starts_with(".version ") { VERSION } else { line };
        result.push('\n');
    }
    for entry in pieces {
        let parts = || {
            let (heading, body) = entry.split_once('{')?;
            let (alignment, bounds) = body.split_once(MARKER)?.1.lines().next()?.split_once(' ')?;
            let (name, parameter) = heading.split_once(".align ")?;
            let (_, parameter) = parameter.split_once(' ')?;
            Some(format!("{ENTRY}{name}.align {alignment} {parameter}{bounds}\n{{{body}"))
        };
        let name = entry.split('(').next().unwrap_or_default();
        result +=
            &parts().with_context(|| format!("{name} was not declared with the kernels' entry macro"))?;
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "{\n// lowbit-entry 64 .maxntid 384 .minnctapersm 1\nret;\n}\n";

    #[test]
    fn an_entrys_comment_moves_to_its_heading() {
        let module =
            format!(".version 8.0\n.visible .entry a(\n.param .align 1 .b8 a_param_0[576]\n)\n{BODY}");
        let heading =
            ".visible .entry a(\n.param .align 64 .b8 a_param_0[576]\n)\n.maxntid 384 .minnctapersm 1";
        assert_eq!(complete(&module).unwrap(), format!("{VERSION}\n{heading}\n{BODY}"));
    }

    #[test]
    fn an_entry_never_takes_its_neighbours_comment() {
        let entry = |name| format!(".visible .entry {name}(.param .align 1 .b8 p[8])\n");
        let error = complete(&format!("{}{{ ret; }}\n{}{BODY}", entry("bare"), entry("marked"))).unwrap_err();
        assert!(error.to_string().starts_with("bare "), "{error}");
    }
}
