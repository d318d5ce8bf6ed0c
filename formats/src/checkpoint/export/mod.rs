//! Quantises a whole model into a new folder, a layer at a time.

mod config;
mod encode;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use self::encode::Recipe;
use super::config::CONFIG_FILE;
use super::error::{CheckpointError, Result};
use super::layer::{self, Layer};
use super::output::Staging;
use super::shards::{self, INDEX_FILE, SINGLE_FILE};
use super::writer::{Slot, TensorWriter};
use super::{Checkpoint, StoredTensor, read};
use crate::PlainWeights;
use crate::quantize::{Scheme, quantize, relative_error};

/// Files that hold or index weights, which the new folder must not inherit.
const WEIGHT_FILES: [&str; 10] =
    [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".ot"];

/// The plan for a quantised copy of a model.
#[doc(hidden)]
pub struct Export<'a> {
    source: &'a Checkpoint,
    scheme: Scheme,
    items: Vec<Item<'a>>,
    skipped: Vec<(&'a str, &'static str)>,
    /// A new shard starts when one would pass this size.
    pub shard_bytes: usize,
}

/// What became of one layer.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct LayerReport<'a> {
    pub name: &'a str,
    pub shape: [usize; 2],
    /// The columns that share a scale, where fewer than a row's do.
    pub group_size: Option<usize>,
    /// The relative Frobenius error of the weights.
    pub error: f64,
    pub source_bytes: usize,
}

enum Item<'a> {
    Copy(StoredTensor<'a>),
    Quantize(Layer<'a>, Recipe),
}

impl Item<'_> {
    fn slots(&self) -> Vec<Slot> {
        match self {
            Self::Copy(StoredTensor { name, dtype, shape, .. }) => {
                vec![Slot { name: (*name).to_owned(), dtype: *dtype, shape: shape.to_vec() }]
            }
            Self::Quantize(layer, recipe) => recipe.slots(layer.name),
        }
    }
}

impl<'a> Export<'a> {
    /// Plans to quantise every linear layer but the output head and expert routers.
    pub fn plan(source: &'a Checkpoint, scheme: Scheme, group_size: Option<usize>) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| CheckpointError::unsupported(&source.path, cause);
        if !matches!(source.config.method, Ok(None)) {
            return Err(refuse(&"it is quantised already; start from the f16, bf16 or f32 model"));
        }
        // The quantiser is the judge of which schemes take which group sizes.
        let trial = PlainWeights::new([1, 1], vec![1f32]).and_then(|one| quantize(&one, scheme, group_size));
        trial.map_err(|error| refuse(&error))?;

        let (mut items, mut skipped) = (Vec::new(), Vec::new());
        let mut quantized = BTreeSet::new();
        for name in source.layer_names() {
            let layer = source.layer(name)?;
            let recipe = match layer::exemption(name) {
                Some(role) => Err(role),
                None if layer.matrix.name == name && !layer.matrix.is_float() => Err("not a layer"),
                None if source.config.is_transposed(name) => Err("a Conv1D, which the formats do not cover"),
                None if !layer.is_plain() => {
                    return Err(layer
                        .matrix
                        .unsupported("it is quantised already; start from a plain model"));
                }
                None => Recipe::choose(scheme, group_size, layer.matrix.matrix()?, layer.matrix.dtype),
            };
            match recipe {
                Ok(recipe) => {
                    quantized.insert(layer.matrix.name);
                    items.push(Item::Quantize(layer, recipe));
                }
                Err(reason) => skipped.push((name, reason)),
            }
        }
        if items.is_empty() {
            let example =
                skipped.last().map(|(name, reason)| format!(" (`{name}`: {reason})")).unwrap_or_default();
            return Err(refuse(&format_args!("it has no linear layer that {scheme} applies to{example}")));
        }
        items.extend(
            source.shards.under("").filter(|tensor| !quantized.contains(tensor.name)).map(Item::Copy),
        );
        let mut names = BTreeSet::new();
        if let Some(twice) = items.iter().flat_map(Item::slots).find(|slot| !names.insert(slot.name.clone()))
        {
            return Err(
                refuse(&"the format needs this name, but the model has it already").in_tensor(&twice.name)
            );
        }
        Ok(Self { source, scheme, items, skipped, shard_bytes: 4_000_000_000 })
    }

    /// The matrices that stay as they are, each with the reason.
    pub fn skipped(&self) -> &[(&'a str, &'static str)] {
        &self.skipped
    }

    /// The size of all the matrices to quantise.
    pub fn source_bytes(&self) -> usize {
        self.layers().map(|(layer, _)| layer.matrix.bytes.len()).sum()
    }

    /// Writes the folder, which must not exist, and returns the size of its tensors. The folder appears only
    /// when it is complete.
    pub fn write(&self, output: &Path, mut report: impl FnMut(LayerReport<'a>)) -> Result<usize> {
        let mut staging = Staging::for_new_folder(output)?;
        let shards = self.shards();
        let (mut weight_map, mut total_size) = (Map::new(), 0);
        for (number, items) in shards.iter().enumerate() {
            let name = match shards.len() {
                1 => SINGLE_FILE.to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", number + 1),
            };
            let slots: Vec<Slot> = items.iter().flat_map(Item::slots).collect();
            total_size += slots.iter().map(Slot::bytes).sum::<usize>();
            weight_map.extend(slots.iter().map(|slot| (slot.name.clone(), json!(name))));
            let writer = staging.create(&name).and_then(|file| TensorWriter::new(file, slots));
            let mut writer = writer.map_err(|error| staging.failed(error))?;
            for item in *items {
                let mut put = |name: &str, bytes: &[u8]| {
                    writer.write(name, bytes).map_err(|error| staging.failed(error))
                };
                match item {
                    Item::Copy(tensor) => put(tensor.name, tensor.bytes)?,
                    Item::Quantize(layer, recipe) => report(quantize_layer(layer, recipe, put)?),
                }
            }
        }
        let mut documents = vec![(CONFIG_FILE, config::with_quantization(self))];
        if shards.len() > 1 {
            documents.push((
                INDEX_FILE,
                json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}),
            ));
        }
        for (name, document) in documents {
            write_json(&mut staging, name, &document).map_err(|error| staging.failed(error))?;
        }
        self.copy_other_files(&mut staging)?;
        staging.publish_folder().map(|()| total_size)
    }

    fn layers(&self) -> impl Iterator<Item = (&Layer<'a>, &Recipe)> {
        self.items.iter().filter_map(|item| match item {
            Item::Quantize(layer, recipe) => Some((layer, recipe)),
            Item::Copy(_) => None,
        })
    }

    fn shards(&self) -> Vec<&[Item<'a>]> {
        let (mut shards, mut start, mut filled) = (Vec::new(), 0, 0);
        for (index, item) in self.items.iter().enumerate() {
            let bytes: usize = item.slots().iter().map(Slot::bytes).sum();
            if index > start && filled + bytes > self.shard_bytes {
                shards.push(&self.items[start..index]);
                (start, filled) = (index, 0);
            }
            filled += bytes;
        }
        shards.push(&self.items[start..]);
        shards
    }

    /// Copies the tokenizer, licence and so on. A lone file's neighbours need not be the model's.
    fn copy_other_files(&self, staging: &mut Staging) -> Result<()> {
        if !self.source.path.is_dir() {
            return Ok(());
        }
        for path in shards::list(&self.source.path)? {
            let Some(name) = path.file_name().filter(|name| path.is_file() && *name != CONFIG_FILE) else {
                continue;
            };
            if !WEIGHT_FILES.iter().any(|ending| name.to_string_lossy().ends_with(ending)) {
                let mut original =
                    File::open(&path).map_err(|error| CheckpointError::io(&path, "read it", error))?;
                let copied = staging.create(name).and_then(|mut copy| io::copy(&mut original, &mut copy));
                copied.map_err(|error| staging.failed(error))?;
            }
        }
        Ok(())
    }
}

fn quantize_layer<'a>(
    layer: &Layer<'a>,
    recipe: &Recipe,
    mut put: impl FnMut(&str, &[u8]) -> Result<()>,
) -> Result<LayerReport<'a>> {
    let plain = read::plain(layer)?;
    let weights = layer.checked(recipe.quantize(&plain))?;
    let error = relative_error(&plain, &weights);
    drop(plain);
    for (slot, bytes) in recipe.slots(layer.name).iter().zip(recipe.encode(&weights)) {
        put(&slot.name, &bytes)?;
    }
    let (name, source_bytes) = (layer.name, layer.matrix.bytes.len());
    Ok(LayerReport { name, shape: recipe.shape, group_size: recipe.group_size, error, source_bytes })
}

fn write_json(staging: &mut Staging, name: &str, document: &Value) -> io::Result<()> {
    staging.create(name)?.write_all(super::json::to_text(document).as_bytes())
}
