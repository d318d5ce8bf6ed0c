//! `build-ptx`: compile each family, split it into entries, assemble them, then write or compare.

use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};

use crate::kernels;
use crate::output::Output;
use crate::toolchain::{Toolchain, conda};
use crate::{files, nvptx, nvvm, ptx, ptxas};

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
    pub families: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let (checkout, kernels) = kernels::load()?;
    let families = kernels.families(&options.families)?;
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
    let mut output = Output::new(options.families.is_empty().then(|| kernels.hash()));
    let (sender, reports) = mpsc::channel();
    let assembler = toolchain.path("tools/bin/ptxas");
    // Cargo builds one family at a time, so the other cores assemble the previous family meanwhile.
    rayon::in_place_scope(|scope| -> Result<()> {
        for (index, &family) in families.iter().enumerate() {
            eprintln!("[{}/{}] {}", index + 1, families.len(), family.name);
            let module = match options.backend {
                Backend::Nvvm => nvvm::compile(&toolchain, &kernels, family, options.check),
                Backend::Nvptx => nvptx::compile(&toolchain, &kernels, family),
            };
            let entries = module
                .and_then(|module| ptx::split(&module))
                .with_context(|| format!("cannot build {}", family.name))?;
            for entry in entries {
                output.add(family.name, &entry)?;
                let (sender, assembler, cubins) = (sender.clone(), &assembler, &cubins);
                scope.spawn(move |_| {
                    let report = ptxas::assemble(assembler, &entry, family.target, cubins);
                    sender.send((entry.name, report)).expect("the receiver outlives the scope");
                });
            }
        }
        Ok(())
    })?;
    let (rejected, slow) = print_reports(reports.try_iter().collect());

    if options.check {
        check(&output, &folder)?;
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

/// `lint-kernels`: clippy on each family.
pub fn lint(names: &[String]) -> Result<()> {
    let (checkout, kernels) = kernels::load()?;
    let families = kernels.families(names)?;
    let toolchain = Toolchain::open()?;
    toolchain.set_up(&[&conda::RUST_SOURCE])?;
    families.into_iter().try_for_each(|family| {
        nvptx::lint(&toolchain, &checkout, family).with_context(|| format!("{} has warnings", family.name))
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

fn check(output: &Output, folder: &Path) -> Result<()> {
    let differences = output.differences(folder)?;
    if !differences.is_empty() {
        bail!("host/ptx is out of date; run `cargo xtask build-ptx`\n  {}", differences.join("\n  "));
    }
    eprintln!("host/ptx matches the source");
    Ok(())
}
