//! `check-cards`: assembles the committed kernels for each card whose driver will compile them.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::ptx::Entry;
use crate::toolchain::{Toolchain, conda};
use crate::{kernels, output, process, ptxas};

/// A PTX target, and the cards that run it: A100, RTX 30, Ada, B200 and RTX 50.
const CARDS: [(&str, &[&str]); 2] =
    [("sm_80", &["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]), ("sm_89", &["sm_89", "sm_120"])];

pub fn check(names: &[String]) -> Result<()> {
    let (checkout, kernels) = kernels::load()?;
    let toolchain = Toolchain::open()?;
    toolchain.set_up(&[&conda::CUDA_TOOLS])?;
    let mut entries = Vec::new();
    for family in kernels.families(names)? {
        if let Some(&(_, cards)) = CARDS.iter().find(|(target, _)| *target == family.target) {
            let own = output::entries_of(&checkout.root.join("host/ptx"), family.name)?;
            entries.extend(own.into_iter().map(|entry| (entry, cards)));
        }
    }
    ensure!(!entries.is_empty(), "only Hopper runs these families");

    let jobs = Vec::from_iter(
        entries.iter().flat_map(|(entry, cards)| cards.iter().map(move |card| (entry, *card))),
    );
    let (tools, cubins) = (toolchain.path("tools/bin"), checkout.target.join("ptx"));
    let check = |&(entry, card): &(&Entry, &str)| {
        check_one(&tools, entry, card, &cubins.join(card))
            .err()
            .map(|error| format!("  {} for {card}: {error:#}", entry.name))
    };
    let faults: Vec<String> = jobs.par_iter().filter_map(check).collect();
    ensure!(faults.is_empty(), "some kernels do not suit a card\n{}", faults.join("\n"));
    println!("{} kernels assemble for each of their cards, with no spill in a main loop", entries.len());
    Ok(())
}

fn check_one(tools: &Path, entry: &Entry, card: &str, folder: &Path) -> Result<()> {
    let faults = ptxas::assemble(&tools.join("ptxas"), entry, card, folder)?.faults;
    if !faults.is_empty() {
        let cubin = folder.join(&entry.name).with_extension("cubin");
        let listing = process::output(Command::new(tools.join("nvdisasm")).arg("--print-code").arg(cubin))?;
        ensure!(!spills_in_a_main_loop(&listing), "it spills in a main loop ({})", faults.join("; "));
    }
    Ok(())
}

/// A main loop is an innermost one among those that multiply. In a kernel with no products, any innermost loop is.
fn spills_in_a_main_loop(listing: &str) -> bool {
    let lines = Vec::from_iter(listing.lines().map(str::trim));
    let (mut labels, mut loops) = (HashMap::new(), Vec::new());
    for (index, line) in lines.iter().enumerate() {
        if let Some(label) = line.strip_suffix(':') {
            labels.insert(label, index);
        } else if let Some(label) = line.split(['(', ')']).nth(1).filter(|_| line.contains(" BRA")) {
            loops.extend(labels.get(label).map(|&start| start..index));
        }
    }
    let multiplies = |lines: &[&str]| lines.iter().any(|line| line.contains("MMA."));
    if multiplies(&lines) {
        loops.retain(|range| multiplies(&lines[range.clone()]));
    }
    let is_innermost = |outer: &&std::ops::Range<usize>| {
        !loops.iter().any(|inner| inner != *outer && outer.start <= inner.start && inner.end <= outer.end)
    };
    let spills = |line: &&str| line.contains(" STL") || line.contains(" LDL");
    loops.iter().filter(is_innermost).any(|range| lines[range.clone()].iter().any(spills))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A loop of tiles around a loop of products, with a slot before, within and after that.
    fn listing(slots: [&str; 3]) -> String {
        let [before, within, after] = slots;
        format!(
            ".L_x_0:\n /*00*/ {before} ;\n.L_x_1:\n /*10*/ HMMA.16816.F32 R0, R4, R8, R0 ;\n /*20*/ {within} ;\n\
             /*30*/ @P0 BRA `(.L_x_1) ;\n /*40*/ {after} ;\n /*50*/ @P1 BRA `(.L_x_2) ;\n /*60*/ BRA `(.L_x_0) ;\n.L_x_2:\n"
        )
    }

    #[test]
    fn only_a_spill_among_the_products_counts() {
        let (store, load) = ("STL [R1], R2", "LDL.64 R2, [R1]");
        assert!(!spills_in_a_main_loop(&listing([store, "NOP", load])));
        assert!(spills_in_a_main_loop(&listing([store, load, "NOP"])));
        assert!(spills_in_a_main_loop(&listing(["NOP", store, "NOP"]).replace("HMMA.", "FADD.")));
    }
}
