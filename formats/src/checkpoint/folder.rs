//! A Hugging Face model: safetensors files, and the config that says how to read them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::error::{CheckpointError, Result, suggest};
use super::layer::{self, Layer};
use super::shards::{self, Shards};
use super::slices::Part;
use super::stacks::Stacks;
use super::tensor::StoredTensor;
use super::{file, head, in_numerical_order, output, read};
use crate::{Slice, Weights, threads};

#[derive(Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    pub shards: Shards,
    pub stacks: Stacks,
    pub config: Config,
    /// Whether FP8 layers that were made for 16-bit x get it.
    pub keeps_16_bit_x: bool,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let shards = Shards::open(path)?;
        let config = Config::read(if path.is_dir() { path } else { output::folder_of(path) })?;
        let stacks = Stacks::find(&shards, &config);
        Ok(Self { path: path.to_owned(), shards, stacks, config, keeps_16_bit_x: false })
    }

    pub fn linear(&self, name: &str) -> Result<Weights> {
        Ok(self.part(name, None)?.weights)
    }

    pub fn part(&self, name: &str, wanted: Option<&Slice>) -> Result<Part> {
        let mut layer = self.layer(name)?;
        layer.wanted = wanted.cloned();
        if let Some(expert) = layer.expert {
            expert.check(&self.shards, &layer)?;
        }
        let weights = match threads::run(|| read::layer(&layer, &self.shards, &self.config))? {
            Weights::Fp8A16(weights) if !self.keeps_16_bit_x => weights.into_fp8().into(),
            weights => weights,
        };
        Ok(Part { whole: layer.extent(&weights).0, weights })
    }

    /// How many experts a module has. Going by the highest number makes a missing one an error, not a shorter stack.
    pub fn expert_count(&self, experts: &str) -> usize {
        let prefix = format!("{experts}.");
        let names =
            self.shards.under(&prefix).map(|tensor| tensor.name).chain(self.stacks.names_under(&prefix));
        let number = |name: &str| name[prefix.len()..].split('.').next()?.parse::<usize>().ok();
        names.filter_map(number).max().map_or(0, |last| last.saturating_add(1))
    }

    pub fn layer_names(&self) -> Vec<&str> {
        let alone = self.shards.under("").filter_map(layer::name_of);
        in_numerical_order(alone.chain(self.stacks.names_under("")))
    }

    pub fn other_matrices(&self) -> Vec<&str> {
        let layers = self.layer_names().into_iter().filter_map(|name| self.layer(name).ok());
        let mut owned = BTreeSet::new();
        layers.for_each(|layer| owned.extend(layer.tensors().map(|tensor| tensor.name)));
        let is_matrix = |tensor: &StoredTensor| tensor.shape.iter().filter(|&&size| size > 1).count() > 1;
        let names = self.shards.under("").filter(is_matrix).map(|tensor| tensor.name);
        names.filter(|name| !owned.contains(name)).collect()
    }

    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let known = || self.shards.under("").map(|tensor| tensor.name);
        self.shards.get(name).ok_or_else(|| file::no_such_tensor(&self.path, name, known()))
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let opened = self.shards.paths().map(Path::to_owned);
        let files: BTreeSet<_> = opened.chain(shards::model_files(&self.config.folder)).collect();
        files.into_iter().collect()
    }

    pub fn method(&self) -> Result<Option<&'static str>> {
        Ok(self.config.method.as_ref().map_err(Clone::clone)?.as_ref().map(|method| method.name))
    }

    pub fn layer(&self, name: &str) -> Result<Layer<'_>> {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        match (Layer::find(&self.shards, name), self.stacks.layer(&self.shards, module)) {
            (Some(alone), Some(stacked)) => Err(alone.matrix.malformed(format_args!(
                "`{}` holds this expert too, so it is ambiguous",
                stacked.matrix.name
            ))),
            (Some(mut alone), None) => {
                alone.transposed = alone.is_plain() && self.config.is_transposed(alone.name);
                alone.row_shards = self.config.row_shards(alone.name);
                Ok(alone)
            }
            (None, Some(stacked)) => Ok(stacked),
            (None, None) if head::is_named(module) => self.head(module),
            (None, None) => Err(self.no_such_layer(name)),
        }
    }

    pub fn no_such_layer(&self, name: &str) -> CheckpointError {
        let prefix = format!("{name}.");
        let own = self.shards.under(&prefix).find(|tensor| !tensor.name[prefix.len()..].contains('.'));
        match (own, &self.config.method) {
            (Some(tensor), Err(unsupported)) => unsupported.clone().in_tensor(tensor.name),
            (Some(tensor), _) => tensor.unsupported(format_args!(
                "its layer has none of the matrices that lowbit reads: {}",
                layer::MATRICES.join(", ")
            )),
            (None, _) => {
                let advice = suggest(name, self.layer_names().into_iter());
                CheckpointError::not_found(&self.path, format_args!("no layer is named `{name}`; {advice}"))
            }
        }
    }
}
