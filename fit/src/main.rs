//! `cargo xtask fit`. `docs/tuning.md` explains the cost model and its fit.

mod measure;
mod models;
mod replay;
mod search;
#[cfg(test)]
mod tests;
mod timings;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use lowbit::Device;
use lowbit::backend::decode::Decode;
use lowbit::backend::hopper::Hopper;
use lowbit::backend::mma::Mma;
use lowbit::backend::{Coefficients, Tiled};
use lowbit_kernels::catalog::Skeleton;

use crate::models::{Form, Layer};
use crate::replay::{Race, Regret};

/// Refits each back end's costs to the timings in fit/timings, and rewrites its fitted.rs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask fit", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Steps of the search
    #[arg(long, default_value_t = 120)]
    steps: usize,
    /// Refits only this back end, or one of Hopper's tables
    #[arg(long, value_parser = ["hopper", "hopper-few", "hopper-direct", "hopper-many", "mma", "decode"])]
    only: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Prints the regret of the committed costs, and changes nothing
    Report {
        /// How many of the worst products to list
        #[arg(long, default_value_t = 0)]
        worst: usize,
    },
    /// Times real models' layers on GPU 0. LOWBIT_FORCE_SM80=1 times the mma kernels on any card
    Measure {
        /// The file to write, such as fit/timings/hopper.jsonl.xz
        output: PathBuf,
        /// Only the models whose names contain one of these
        #[arg(long, value_delimiter = ',')]
        models: Vec<String>,
        /// Only these forms
        #[arg(long, value_delimiter = ',')]
        forms: Vec<Form>,
        /// Times every dense layer in each of those forms, at these numbers of tokens
        #[arg(long, value_delimiter = ',', requires = "forms", conflicts_with = "decode")]
        tokens: Vec<usize>,
        /// Times a few tokens with norms and act-order instead, for fit/timings/decode.jsonl.xz
        #[arg(long)]
        decode: bool,
    },
}

fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The back end's table of costs.
fn table<B: Tiled>() -> &'static str {
    match B::SKELETON {
        Skeleton::Hopper => "Hopper",
        Skeleton::Mma => "Mma",
        Skeleton::Decode(_) => "Decode",
    }
}

/// Its folder, and the name of its timings.
fn name<B: Tiled>() -> String {
    table::<B>().to_lowercase()
}

fn races<B: Tiled>() -> Result<Vec<Race<B>>> {
    timings::read(&checkout().join(format!("fit/timings/{}.jsonl.xz", name::<B>())))?
        .iter()
        .map(Race::of)
        .collect()
}

fn report<B: Tiled>(costs: &B, races: &[Race<B>], worst: usize) {
    for (held_out, models) in [(false, "in the fit"), (true, "held out")] {
        let regret = Regret::of(costs, races, held_out);
        println!("{}, {models}: {regret}", name::<B>());
        regret
            .each
            .iter()
            .take(worst)
            .for_each(|(regret, name)| println!("  {:5.1}%  {name}", 100.0 * regret));
    }
}

fn refit<B: Tiled<Plan: Sync> + Coefficients + Debug>(steps: usize, only: Option<&str>) -> Result<()> {
    if only.is_some_and(|only| !only.starts_with(&name::<B>())) {
        return Ok(());
    }
    let races = races::<B>()?;
    println!("Before:");
    report(&B::FITTED, &races, 0);
    // A table that no race reads stays as it is.
    let only_table = only.and_then(|only| only.strip_prefix("hopper-"));
    let left_out = |race: &Race<B>| only_table.is_some_and(|only| only != Hopper::FITTED.table(&race.task).0);
    let fitted = races.iter().filter(|race| !race.held_out && !left_out(race));
    let mut costs = search::fit(B::FITTED, &Vec::from_iter(fitted), steps);
    for (name, value) in costs.named() {
        *value = format!("{value:.2e}").parse()?;
        ensure!(value.is_normal(), "the search took {name} to {value}");
    }
    let table = table::<B>();
    let source = format!(
        "//! Written by `cargo xtask fit`.\n\nuse super::cost::*;\n\npub const FITTED: {table} = {costs:#?};\n"
    );
    println!("After:");
    report(&costs, &races, 0);
    timings::replace(
        &checkout().join(format!("host/src/backend/{}/fitted.rs", name::<B>())),
        source.as_bytes(),
    )
}

fn measure(output: &Path, layers: Vec<Layer>) -> Result<()> {
    let device = Device::cuda(0)?;
    ensure!(!layers.is_empty(), "no layer is of such a model and form");
    // Found out now, and not after the timing.
    tempfile::tempfile_in(std::path::absolute(output)?.with_file_name(""))?;
    timings::write(output, &measure::measure(&device, &layers)?)
}

fn main() -> Result<()> {
    let Arguments { command, steps, only } = Arguments::parse();
    match command {
        Some(Command::Measure { output, models, forms, tokens, decode }) => {
            let mut layers = match (decode, &tokens[..]) {
                (true, _) => models::decode_layers(),
                (false, []) => models::layers(),
                (false, _) => models::dense_layers(&forms, &tokens),
            };
            layers.retain(|layer| {
                models.is_empty() || models.iter().any(|part| layer.model.name.contains(part))
            });
            layers.retain(|layer| forms.is_empty() || forms.contains(&layer.form));
            measure(&output, layers)
        }
        Some(Command::Report { worst }) => {
            report(&Hopper::FITTED, &races()?, worst);
            report(&Mma::FITTED, &races()?, worst);
            report(&Decode::FITTED, &races()?, worst);
            Ok(())
        }
        None => {
            let refits = [refit::<Hopper>, refit::<Mma>, refit::<Decode>];
            refits.into_iter().try_for_each(|refit| refit(steps, only.as_deref()))
        }
    }
}
