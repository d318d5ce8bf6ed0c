//! Quantises a whole model into a new folder, a layer at a time.

mod config;
mod encode;
mod family;
mod files;
mod items;
mod patterns;
mod select;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use self::encode::Recipe;
use self::family::{Family, expert_parts};
use self::files::Files;
use self::items::Item;
use self::select::{FOR_OTHER_LOADERS, Selector};
use super::config::CONFIG_FILE;
use super::error::{CheckpointError, Result};
use super::folder::Folder;
use super::output::Staging;
use super::shards::{INDEX_FILE, SINGLE_FILE};
use super::writer::{Slot, TensorWriter};
use super::{Checkpoint, Source};
use crate::PlainWeights;
use crate::quantize::{Scheme, quantize};

/// The plan for a quantised copy of a model.
#[doc(hidden)]
pub struct Export<'a> {
    source: &'a Folder,
    scheme: Scheme,
    options: ExportOptions,
    family: Family,
    items: Vec<Item<'a>>,
    skipped: Vec<(&'a str, &'static str)>,
    files: Files,
    /// A new shard starts when one would pass this size.
    pub shard_bytes: usize,
}

/// How a model is quantised, beyond its scheme. Start from the default, and set fields.
#[doc(hidden)]
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Overrides the scheme's groups.
    pub group_size: Option<usize>,
    /// int4 gets no zero points. The other schemes never have any.
    pub symmetric: bool,
    /// Layers to leave unquantised. A pattern is whole parts of a name, with `*` for any text, such as `layers.0` or
    /// `mlp.*_proj`; or `re:` and a regular expression for a name's start. One that matches nothing is an error.
    pub skip: Vec<String>,
    /// Gives up loading in `transformers`, and so quantises the layers that are otherwise left for its sake.
    pub lowbit_only: bool,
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

impl<'a> Export<'a> {
    /// Plans to quantise every linear layer but the output head, routers, and those that `transformers` could then
    /// not load.
    pub fn plan(source: &'a Checkpoint, scheme: Scheme, group_size: Option<usize>) -> Result<Self> {
        Self::plan_with(source, scheme, &ExportOptions { group_size, ..ExportOptions::default() })
    }

    /// As [`Self::plan`], with every option.
    pub fn plan_with(source: &'a Checkpoint, scheme: Scheme, options: &ExportOptions) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| CheckpointError::unsupported(&source.path, cause);
        let Source::Folder(source) = &source.source else {
            return Err(refuse(&"it is a GGUF model; start from the f16, bf16 or f32 model in safetensors"));
        };
        if !matches!(source.config.method, Ok(None)) {
            return Err(refuse(&"it is quantised already; start from the f16, bf16 or f32 model"));
        }
        // The quantiser is the judge of which schemes take which group sizes.
        let trial =
            PlainWeights::new([1, 1], vec![1f32]).and_then(|one| quantize(&one, scheme, options.group_size));
        trial.map_err(|error| refuse(&error))?;

        let family = if options.lowbit_only { Family::unlimited() } else { Family::of(&source.config) };
        let choices = Selector { scheme, options, family: &family }.choose(source)?;
        let skipped: Vec<_> = choices
            .iter()
            .filter_map(|choice| Some((choice.layer.name, *choice.verdict.as_ref().err()?)))
            .collect();
        if skipped.len() == choices.len() {
            let telling = skipped.iter().find(|(name, _)| family::role(name).is_none()).or(skipped.last());
            let example = telling.map(|(name, reason)| format!(" (`{name}`: {reason})")).unwrap_or_default();
            return Err(refuse(&format_args!("it has no linear layer that {scheme} applies to{example}")));
        }
        let items = items::items(source, choices, scheme, family.experts);
        let mut names = BTreeSet::new();
        if let Some(twice) = items.iter().flat_map(Item::slots).find(|slot| !names.insert(slot.name.clone()))
        {
            return Err(
                refuse(&"the format needs this name, but the model has it already").in_tensor(&twice.name)
            );
        }
        let (options, files) = (options.clone(), Files::of(source)?);
        Ok(Self { source, scheme, options, family, items, skipped, files, shard_bytes: 4_000_000_000 })
    }

    /// The layers that stay unquantised, each with the reason.
    pub fn skipped(&self) -> &[(&'a str, &'static str)] {
        &self.skipped
    }

    /// How many of [`Self::skipped`] are left only so that `transformers` can load the model.
    pub fn skipped_for_other_loaders(&self) -> usize {
        self.skipped.iter().filter(|(_, reason)| FOR_OTHER_LOADERS.contains(reason)).count()
    }

    /// The other files that are copied, by their paths within the model's folder.
    pub fn copied_files(&self) -> &[PathBuf] {
        &self.files.copied
    }

    /// The files and folders that are not, each with the reason.
    pub fn omitted_files(&self) -> &[(PathBuf, &'static str)] {
        &self.files.left_out
    }

    /// Why a file is never copied, if its path within a model's folder shows that.
    pub fn omits(path: &Path) -> Option<&'static str> {
        files::by_name(path)
    }

    /// Where the output differs from what was asked, and which loaders cannot take it.
    pub fn notes(&self) -> Vec<String> {
        let (scheme, options) = (self.scheme, &self.options);
        let has_experts = !options.lowbit_only && self.layers().any(|(name, _)| expert_parts(name).is_some());
        let asked = encode::asked_group_size(scheme, options.group_size);
        let adjusted = self.layers().filter(|(_, recipe)| recipe.group_size != asked).count();
        let notes = [
            asked.filter(|_| adjusted > 0).map(|size| {
                format!(
                    "{adjusted} of the layers have other scales than the {size} that was asked: the format has no \
                     partial groups, and loaders want one kind for all experts, and for some families' other layers"
                )
            }),
            (has_experts && scheme == Scheme::Int4 && !options.symmetric)
                .then(|| "the experts are symmetric, since transformers drops their zero points".into()),
            (self.family.dequantised_on_load && scheme != Scheme::Ternary).then(|| {
                "transformers cannot hold this family's layers packed, so the config has it dequantise them".into()
            }),
            matches!(scheme, Scheme::Ternary | Scheme::SparseFp8)
                .then(|| format!("{scheme} harms a model that was not trained for it")),
            self.needs_bf16_label().then(|| "transformers runs 4-bit floats only in bf16, so the config now asks for that".into()),
            (scheme == Scheme::SparseFp8)
                .then(|| "current transformers and vLLM no longer load sparse-fp8; lowbit does".into()),
            options.lowbit_only.then(|| "this copy is for lowbit: other loaders may refuse or misread it".into()),
        ];
        notes.into_iter().flatten().collect()
    }

    /// The size of all the matrices to quantise.
    pub fn source_bytes(&self) -> usize {
        self.layers().map(|(_, recipe)| recipe.source_bytes()).sum()
    }

    /// Writes the folder, which must not exist, and returns the size of its tensors. The folder appears only
    /// when it is complete.
    pub fn write(&self, output: &Path, mut report: impl FnMut(LayerReport<'a>)) -> Result<usize> {
        let mut staging = Staging::for_new_folder(output)?;
        // First, so that a file that cannot be read costs no work.
        self.copy_other_files(&mut staging)?;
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
                let put = |name: &str, parts: &[&[u8]]| {
                    writer.write(name, parts).map_err(|error| staging.failed(error))
                };
                item.write(self.source, put)?.into_iter().for_each(&mut report);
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
        staging.publish_folder().map(|()| total_size)
    }

    /// `transformers` unpacks 4-bit floats to bf16 whatever the model's type, and then cannot multiply them by any other.
    fn needs_bf16_label(&self) -> bool {
        let model = self.source.config.model.as_ref();
        let stated = model.and_then(|model| model.name(&["dtype", "torch_dtype"]).ok()?);
        matches!(self.scheme, Scheme::Mxfp4 | Scheme::Nvfp4)
            && !self.options.lowbit_only
            && stated.as_deref() != Some("bfloat16")
    }

    /// The quantised layers, by their new names.
    fn layers(&self) -> impl Iterator<Item = (&str, &Recipe)> {
        self.items.iter().filter_map(|item| match item {
            Item::Layer { name, recipe, .. } => Some((name.as_str(), recipe.as_ref()?)),
            Item::Copy(..) => None,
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

    /// Copies the files' contents, since in Hugging Face's cache each is a link.
    fn copy_other_files(&self, staging: &mut Staging) -> Result<()> {
        for name in &self.files.copied {
            let path = self.source.config.folder.join(name);
            let mut original =
                File::open(&path).map_err(|error| CheckpointError::io(&path, "read it", error))?;
            let copied = staging.create(name).and_then(|mut copy| io::copy(&mut original, &mut copy));
            copied.map_err(|error| staging.failed(error))?;
        }
        Ok(())
    }
}

fn write_json(staging: &mut Staging, name: &str, document: &Value) -> io::Result<()> {
    staging.create(name)?.write_all(super::json::to_text(document).as_bytes())
}
