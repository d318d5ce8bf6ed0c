//! `lowbit quantize`: a quantised copy of a model, in the ecosystem's format for the scheme.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indicatif::DecimalBytes;
use lowbit::{Checkpoint, Scheme};
use lowbit_formats::checkpoint::{Export, ExportOptions, LayerReport, printable};

use crate::destination;
use crate::fold::fold;
use crate::hub::Wanted;
use crate::model::{self, Model};
use crate::options::scheme_parser;
use crate::text::{Log, counted, progress_bar, shown};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = format!("{}. It must be in f16, bf16 or f32", model::HELP))]
    model: PathBuf,
    /// ternary is written as BitNet, and the rest as compressed-tensors. Current transformers and vLLM no longer
    /// load sparse-fp8
    #[arg(long, value_parser = scheme_parser())]
    scheme: Scheme,
    /// The folder to create; it must not exist
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// Overrides the scheme's groups; 128 gives fp8 block scales
    #[arg(long, value_name = "G")]
    group_size: Option<usize>,
    /// Leaves layers unquantised: whole parts of a name, with * for any text, such as layers.0 or 'mlp.*_proj'; or
    /// re: and a regular expression. It may be repeated
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<String>,
    /// Gives int4 no zero points; the other schemes never have any
    #[arg(long)]
    symmetric: bool,
    /// Also quantises the layers that transformers could then not load
    #[arg(long)]
    lowbit_only: bool,
}

pub fn run(args: Args) -> Result<()> {
    destination::check_new_folder(&args.output)?;
    let model = Model::open(&args.model, Wanted::Copy)?;
    destination::check_apart_from(&model, &args.output)?;
    let mut options = ExportOptions::default();
    options.group_size = args.group_size;
    options.skip.clone_from(&args.skip);
    options.symmetric = args.symmetric;
    options.lowbit_only = args.lowbit_only;
    let export = plan(&model.checkpoint, args.scheme, options)?;

    let (mut log, mut layers) = (Log::default(), Vec::new());
    let bar = progress_bar(export.source_bytes() as u64);
    let bytes = export.write(&args.output, |layer| {
        let (name, form) = (printable(layer.name), form(args.scheme, &layer));
        bar.suspend(|| log.line(format_args!("{name:44}  {form:36}  error {:.3}%", 100.0 * layer.error)));
        bar.inc(layer.source_bytes as u64);
        layers.push(layer);
    })?;
    drop(bar);

    log.line("");
    summarise_layers(&mut log, args.scheme, &model, &export, &layers);
    summarise_files(&mut log, &model, &export);
    export.notes().iter().for_each(|note| log.line(format_args!("note: {note}")));
    if let count @ 1.. = export.skipped_for_other_loaders() {
        log.line(format_args!("note: --lowbit-only would quantise {}", counted(count, "more layer")));
    }
    log.line(format_args!(
        "wrote {}: {} {} layers, {} left, largest error {:.3}%, {} in all",
        shown(&args.output),
        layers.len(),
        args.scheme,
        export.skipped().len(),
        100.0 * layers.iter().map(|layer| layer.error).fold(0.0, f64::max),
        DecimalBytes(bytes as u64)
    ));
    log.finish()
}

fn plan(source: &Checkpoint, scheme: Scheme, mut options: ExportOptions) -> Result<Export<'_>> {
    Export::plan_with(source, scheme, &options).map_err(|error| {
        options.lowbit_only = true;
        match Export::plan_with(source, scheme, &options) {
            Ok(_) => anyhow!("{error}; --lowbit-only quantises such layers all the same"),
            Err(_) => error.into(),
        }
    })
}

/// A layer's shape and scales.
fn form(scheme: Scheme, &LayerReport { shape: [n, k], group_size, .. }: &LayerReport) -> String {
    let scales = match (scheme, group_size) {
        (Scheme::Ternary, _) => "per tensor".into(),
        (Scheme::Fp8, Some(size)) => format!("blocks of {size} x {size}"),
        (_, Some(size)) => format!("groups of {size}"),
        (_, None) => "per channel".into(),
    };
    format!("{:>14}  {scales}", format!("{n} x {k}"))
}

fn summarise_layers(log: &mut Log, scheme: Scheme, model: &Model, export: &Export, layers: &[LayerReport]) {
    let quantized =
        layers.iter().map(|layer| (layer.name, format!("quantised: {}", form(scheme, layer).trim_start())));
    let others =
        model.checkpoint.other_matrices().into_iter().map(|name| (name, "not read as a linear layer"));
    let left = export.skipped().iter().copied().chain(others);
    let rows = fold(quantized.chain(left.map(|(name, reason)| (name, format!("left as it is: {reason}")))));
    let width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0).min(100);
    rows.iter()
        .for_each(|row| log.line(format_args!("{:width$}  {:>5}  {}", row.name, row.count, row.likeness)));
}

fn summarise_files(log: &mut Log, model: &Model, export: &Export) {
    let list = |paths: &mut dyn Iterator<Item = &Path>| paths.map(shown).collect::<Vec<_>>().join(", ");
    if !export.copied_files().is_empty() {
        log.line(format_args!("copied: {}", list(&mut export.copied_files().iter().map(PathBuf::as_path))));
    }
    // What was never fetched is left out too.
    let listed = model.snapshot.iter().flat_map(|snapshot| snapshot.listed.iter().flatten()).map(Path::new);
    let unfetched = listed
        .filter(|path| !model.path.join(path).exists())
        .filter_map(|path| Some((path, Export::omits(path)?)));
    let mut by_reason = BTreeMap::<_, BTreeSet<_>>::new();
    for (path, reason) in
        export.omitted_files().iter().map(|(path, reason)| (&**path, *reason)).chain(unfetched)
    {
        by_reason.entry(reason).or_default().insert(path);
    }
    for (reason, paths) in by_reason {
        log.line(format_args!("not copied ({reason}): {}", list(&mut paths.into_iter())));
    }
    if model.snapshot.as_ref().is_some_and(|snapshot| snapshot.listed.is_none()) {
        log.line("note: the Hub gave no list of the model's files, so any that the cache lacks are missing here too");
    }
}
