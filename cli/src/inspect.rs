//! `lowbit inspect`: each layer of a model, and the kernel that would run it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use indicatif::DecimalBytes;
use lowbit::Weights;
use lowbit::{Checkpoint, CheckpointError};
use serde_json::{Value, json};

use crate::describe::{describe, kernel};
use crate::fold::fold;
use crate::hub::Wanted;
use crate::model::{self, Model};
use crate::text::{json_text, progress_bar, shown};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = model::HELP)]
    model: PathBuf,
    /// Prints one JSON object, with an entry for every layer, and no table
    #[arg(long)]
    json: bool,
}

struct Layer<'a> {
    name: &'a str,
    bytes: usize,
    facts: Result<Facts, CheckpointError>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Facts {
    shape: [usize; 2],
    format: &'static str,
    description: String,
    kernel: &'static str,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = Model::open(&args.model, Wanted::Layers)?.checkpoint;
    let (layers, method) = (read_layers(&checkpoint), checkpoint.method());
    if args.json {
        say!("{}", json_text(&as_json(&args, &checkpoint, &layers)))?;
    } else {
        print_table(&layers)?;
        print_other_matrices(&checkpoint)?;
        say!("\nmethod: {}", method.as_ref().map_or("unsupported", |method| method.unwrap_or("none")))?;
        for (format, (count, bytes)) in totals(&layers) {
            say!("{format}: {count} of {} layers, {}", layers.len(), DecimalBytes(bytes as u64))?;
        }
    }
    method?;
    ensure!(!layers.is_empty(), "{} has no matrices, so no linear layers", args.model.display());
    let unreadable: Vec<_> = layers.iter().filter_map(|layer| layer.facts.as_ref().err()).collect();
    match unreadable.first() {
        Some(first) => {
            bail!("{} of {} layers cannot be read; the first: {first}", unreadable.len(), layers.len())
        }
        None => Ok(()),
    }
}

/// Reading a whole layer is what proves that it would load.
fn read_layers(checkpoint: &Checkpoint) -> Vec<Layer<'_>> {
    // A layer that has no size cannot be read either, and that says why.
    let sized = |name| (name, checkpoint.stored_bytes(name).unwrap_or(0));
    let sizes: Vec<_> = checkpoint.layer_names().into_iter().map(sized).collect();
    let bar = progress_bar(sizes.iter().map(|&(_, bytes)| bytes as u64).sum());
    let read = |(name, bytes)| {
        let facts = checkpoint.linear(name).map(|weights| Facts {
            shape: weights.shape(),
            format: weights.format_name(),
            description: match checkpoint.gguf_type(name) {
                Some(stored) if matches!(weights, Weights::Int(_)) => {
                    format!("{stored} as {}", describe(&weights))
                }
                _ => describe(&weights),
            },
            kernel: kernel(&weights),
        });
        bar.inc(bytes as u64);
        Layer { name, bytes, facts }
    };
    sizes.into_iter().map(read).collect()
}

/// The layers and bytes of each format.
fn totals(layers: &[Layer]) -> BTreeMap<&'static str, (usize, usize)> {
    let mut totals = BTreeMap::<_, (usize, usize)>::new();
    for layer in layers {
        let (count, bytes) =
            totals.entry(layer.facts.as_ref().map_or("unreadable", |facts| facts.format)).or_default();
        *count += 1;
        *bytes += layer.bytes;
    }
    totals
}

/// An error without what tells one layer from the next: its shard, and the numbers in its tensors' names.
fn cause(error: &CheckpointError) -> String {
    let text = error.to_string();
    let parts = text.strip_prefix(&shown(error.file())).unwrap_or(&text).split('.');
    parts.map(|part| if part.parse::<u64>().is_ok() { "" } else { part }).collect::<Vec<_>>().join(".")
}

fn print_table(layers: &[Layer]) -> Result<()> {
    let likeness = |layer: &Layer| (layer.bytes, layer.facts.as_ref().cloned().map_err(cause));
    let rows = fold(layers.iter().map(|layer| (layer.name, likeness(layer))));
    let width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0).clamp(5, 100);
    let print = |[name, count, shape, size, format, kernel]: [&str; 6]| {
        say!("{name:width$}  {count:>5}  {shape:>14}  {size:>10}  {format:40}  {kernel}")
    };
    print(["layer", "count", "N x K", "size each", "format", "kernel"])?;
    for row in rows {
        let first = &layers[row.first];
        let (count, size) = (row.count.to_string(), DecimalBytes(first.bytes as u64).to_string());
        match &first.facts {
            Ok(Facts { shape: [n, k], description, kernel, .. }) => {
                print([&row.name, &count, &format!("{n} x {k}"), &size, description, kernel])?
            }
            Err(error) => print([&row.name, &count, "?", &size, "unreadable", &format!("none: {error}")])?,
        }
    }
    Ok(())
}

fn other_matrices(checkpoint: &Checkpoint) -> impl Iterator<Item = (&str, &[usize])> {
    let names = checkpoint.other_matrices().into_iter();
    names.filter_map(|name| Some((name, checkpoint.tensor(name).ok()?.shape())))
}

fn print_other_matrices(checkpoint: &Checkpoint) -> Result<()> {
    let rows = fold(other_matrices(checkpoint));
    if !rows.is_empty() {
        say!("\nnot read as linear layers:")?;
    }
    Ok(rows.iter().try_for_each(|row| say!("  {}  {:?}", row.name, row.likeness))?)
}

fn as_json(args: &Args, checkpoint: &Checkpoint, layers: &[Layer]) -> Value {
    let layer = |Layer { name, bytes, facts }: &Layer| {
        let (error, facts) = (facts.as_ref().err(), facts.as_ref().ok());
        json!({
            "name": name,
            "n": facts.map(|facts| facts.shape[0]),
            "k": facts.map(|facts| facts.shape[1]),
            "bytes": bytes,
            "format": facts.map(|facts| facts.format),
            "description": facts.map(|facts| &facts.description),
            "kernel": facts.map(|facts| facts.kernel),
            "error": error.map(CheckpointError::to_string),
        })
    };
    let total =
        |(format, (count, bytes)): (&str, _)| (format.to_owned(), json!({"layers": count, "bytes": bytes}));
    let other = |(name, shape)| json!({"name": name, "shape": shape});
    json!({
        "model": args.model.to_string_lossy(),
        "method": checkpoint.method().unwrap_or(Some("unsupported")),
        "layers": layers.iter().map(layer).collect::<Value>(),
        "other_matrices": other_matrices(checkpoint).map(other).collect::<Value>(),
        "totals": totals(layers).into_iter().map(total).collect::<serde_json::Map<_, _>>(),
    })
}
