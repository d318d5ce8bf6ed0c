//! Compiles a family with `cuda_builder` and `rustc_codegen_nvvm`. This is the PTX that ships.

use std::process::Stdio;

use anyhow::Result;

use crate::kernels::{Family, Kernels, SOURCE};
use crate::toolchain::{Step, Toolchain, backend};
use crate::{files, process};

const MANIFEST: &str = include_str!("../toolchain/kernels/manifest.toml");
const LOCK_FILE: &str = include_str!("../toolchain/kernels/Cargo.lock");

/// Cargo does not notice a changed back end, so this step starts the kernels' folder afresh.
pub static READY: Step = Step {
    name: "kernels",
    title: "Preparing the kernels' build folder",
    after: &[&backend::BACKEND],
    inputs: &[MANIFEST, LOCK_FILE, backend::RUSTC_SCRIPT],
    programs: &[],
    run: |toolchain| {
        backend::install_rustc_script(toolchain)?;
        files::empty_folder(&toolchain.path("kernels"))?;
        files::write(&toolchain.path("kernels/Cargo.lock"), LOCK_FILE)
    },
};

/// Gives the compiler this source.
pub fn write_crate(toolchain: &Toolchain, kernels: &Kernels) -> Result<()> {
    kernels.write_crate(&toolchain.path("kernels"), MANIFEST)
}

/// Compiles a family, unless this toolchain last compiled it from the same source and `afresh` is off.
pub fn compile(
    toolchain: &Toolchain,
    kernels: &Kernels,
    family: Family,
    lane: usize,
    afresh: bool,
) -> Result<String> {
    let kept = toolchain.path("modules").join(format!("{}.ptx", family.name));
    let key = files::digest([READY.fingerprint(), kernels.hash_for(family)]);
    let first_line = format!("// {key}\n");
    if !afresh
        && let Ok(module) = files::read_text(&kept)
        && module.starts_with(&first_line)
    {
        return Ok(module);
    }
    // Ada's own instructions are all inline PTX, which NVVM passes through. So it shares Ampere's build of `core`.
    let compiled_for = if family.target == "sm_89" { "sm_80" } else { family.target };
    let [from, to] = [compiled_for, family.target].map(|target| format!(".target {target}"));
    let module = first_line
        + &run_driver(toolchain, "kernels", compiled_for, lane, family.name)?.replacen(&from, &to, 1);
    files::write(&kept, &module)?;
    Ok(module)
}

/// Compiles one file as a crate, in place of the kernels' source and with their dependencies.
pub fn compile_alone(toolchain: &Toolchain, source: &str, target: &str) -> Result<String> {
    let folder = toolchain.path("alone");
    files::write(&folder.join("Cargo.toml"), MANIFEST)?;
    files::write(&folder.join("Cargo.lock"), LOCK_FILE)?;
    files::write(&folder.join(SOURCE).join("lib.rs"), source)?;
    run_driver(toolchain, "alone", target, 0, "")
}

fn run_driver(
    toolchain: &Toolchain,
    name: &str,
    target: &str,
    lane: usize,
    features: &str,
) -> Result<String> {
    let folder = toolchain.path(name);
    let ptx = folder.join(format!("lane-{lane}.ptx"));
    let mut driver = backend::command(toolchain, "backend/driver")?;
    driver.arg(&folder).arg(target).arg(&ptx).args(["--locked", "--features", features]);
    // The target is a compiler flag, so in one shared folder each change of it would rebuild `core`.
    driver.arg("--target-dir").arg(toolchain.path("kernels").join(format!("{target}-{lane}")));
    process::run(driver.stdout(Stdio::null()))?;
    files::read_text(&ptx)
}
