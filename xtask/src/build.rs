//! `build-ptx`: compile each family, split it into entries, assemble them, then write or compare.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use crate::kernels;
use crate::output::Output;
use crate::toolchain::{Toolchain, conda};
use crate::{files, lanes, nvptx, nvvm, ptx, ptxas};

/// The families that a check rebuilds however late it is.
const LEAST_CHECKED: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Backend {
    #[default]
    Nvvm,
    Nvptx,
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub backend: Backend,
    pub check: bool,
    /// After this long, a check begins no more families.
    pub limit: Option<Duration>,
    pub families: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let (checkout, kernels) = kernels::load()?;
    let (began, mut families) = (Instant::now(), kernels.families(&options.families)?);
    if options.limit.is_some() {
        // So that one run reaches the families that another left.
        let first = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as usize % families.len();
        families.rotate_left(first);
    }
    let toolchain = Toolchain::open()?;
    let (compiler, folder, cubins) = match options.backend {
        Backend::Nvvm => (&nvvm::READY, checkout.root.join("host/ptx"), "ptx"),
        Backend::Nvptx => (&conda::RUST_SOURCE, checkout.target.join("ptx-nvptx"), "ptx-nvptx/cubins"),
    };
    toolchain.set_up(&[&conda::CUDA_TOOLS, compiler])?;

    let cubins = if options.check { toolchain.path("check") } else { checkout.target.join(cubins) };
    if options.check {
        files::empty_folder(&cubins)?;
    }
    match options.backend {
        Backend::Nvvm => nvvm::write_crate(&toolchain, &kernels)?,
        Backend::Nvptx => nvptx::write_crate(&toolchain, &kernels)?,
    }
    let assembler = toolchain.path("tools/bin/ptxas");
    let started = AtomicUsize::new(0);
    let built = lanes::run(&families, |lane, &family| {
        let number = started.fetch_add(1, Ordering::Relaxed) + 1;
        if number > LEAST_CHECKED && options.limit.is_some_and(|limit| began.elapsed() > limit) {
            return Ok(None);
        }
        eprintln!("[{number}/{}] {}", families.len(), family.name);
        let module = match options.backend {
            Backend::Nvvm => nvvm::compile(&toolchain, &kernels, family, lane, options.check),
            Backend::Nvptx => nvptx::compile(&toolchain, family, lane),
        };
        let entries = module
            .and_then(|module| ptx::split(&module))
            .with_context(|| format!("cannot build {}", family.name))?;
        let assemble = |entry| ptxas::assemble(&assembler, entry, family.target, &cubins);
        let reports: Vec<_> = entries.par_iter().map(assemble).collect();
        Ok(Some((entries, reports)))
    })?;
    let is_whole = options.families.is_empty() && built.iter().all(Option::is_some);
    let mut output = Output::new(is_whole.then(|| kernels.hash()));
    let (mut reports, mut left) = (Vec::new(), Vec::new());
    for (family, built) in families.iter().zip(built) {
        let Some((entries, own_reports)) = built else {
            left.push(family.name);
            continue;
        };
        entries.iter().try_for_each(|entry| output.add(family.name, entry))?;
        reports.extend(entries.into_iter().map(|entry| entry.name).zip(own_reports));
    }
    let (rejected, slow) = print_reports(reports);

    if options.check {
        check(&output, &folder, &left)?;
    } else {
        output.write(&folder)?;
        eprintln!(
            "The PTX is in {}, and its plain text and cubins are in {}",
            folder.display(),
            cubins.display()
        );
    }
    ensure!(rejected.is_empty(), "some entries did not assemble\n{}", rejected.join("\n"));
    // The second compiler's PTX is only for testing, so it may be slow.
    ensure!(
        slow.is_empty() || options.backend == Backend::Nvptx,
        "ptxas found faults; docs/toolchain.md has the usual causes\n{}",
        slow.join("\n")
    );
    Ok(())
}

/// `lint-kernels`: clippy on each target's families together.
pub fn lint(names: &[String]) -> Result<()> {
    let (checkout, kernels) = kernels::load()?;
    let families = kernels.families(names)?;
    let toolchain = Toolchain::open()?;
    toolchain.set_up(&[&conda::RUST_SOURCE])?;
    families.chunk_by(|a, b| a.target == b.target).try_for_each(|alike| {
        nvptx::lint(&toolchain, &checkout, alike).with_context(|| format!("{} has warnings", alike[0].target))
    })
}

/// Prints a line for each entry, and returns why ptxas rejected entries and what it found slow.
fn print_reports(mut reports: Vec<(String, Result<ptxas::Report>)>) -> (Vec<String>, Vec<String>) {
    reports.sort_by(|a, b| a.0.cmp(&b.0));
    let width = reports.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let (mut rejected, mut slow) = (Vec::new(), Vec::new());
    for (name, report) in reports {
        match report {
            Ok(report) => {
                println!("{name:width$}  {:3} registers", report.registers);
                report.remarks.iter().chain(&report.faults).for_each(|remark| println!("    {remark}"));
                slow.extend(report.faults.iter().map(|fault| format!("  {name}: {fault}")));
            }
            Err(error) => rejected.push(format!("  {name}: {error:#}")),
        }
    }
    (rejected, slow)
}

fn check(output: &Output, folder: &Path, left: &[&str]) -> Result<()> {
    let differences = output.differences(folder)?;
    if !differences.is_empty() {
        bail!("host/ptx is out of date; run `cargo xtask build-ptx`\n  {}", differences.join("\n  "));
    }
    if left.is_empty() {
        eprintln!("host/ptx matches the source");
    } else {
        eprintln!("The rebuilt families match the source. There was no time to check {}", left.join(", "));
    }
    Ok(())
}
