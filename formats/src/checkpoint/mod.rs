//! Reads and writes Hugging Face model folders: GPTQ, AWQ, auto-round, compressed-tensors, FP8, BitNet and
//! unquantised.

mod config;
mod error;
mod export;
mod file;
mod head;
mod json;
mod layer;
mod moe;
mod output;
mod patterns;
mod read;
mod settings;
mod shards;
mod stacks;
mod tensor;
mod writer;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use error::{CheckpointError, CheckpointErrorKind, printable};
pub use export::{Export, ExportOptions, LayerReport};
pub use file::TensorFile;
#[doc(hidden)]
pub use safetensors::Dtype;
pub use tensor::StoredTensor;
pub use writer::write_tensor;

use self::config::Config;
use self::error::{Result, suggest};
use self::layer::Layer;
use self::shards::Shards;
use self::stacks::Stacks;
use crate::{Experts, Weights, threads};

/// A model on disk. Its files are memory-mapped, and a layer is read only when it is asked for.
///
/// ```no_run
/// use lowbit_formats::checkpoint::Checkpoint;
/// let model = Checkpoint::open("model/")?;
/// let down = model.linear("model.layers.0.mlp.down_proj")?;
/// let qkv = model.fused(["q", "k", "v"].map(|part| format!("model.layers.0.self_attn.{part}_proj")))?;
/// # Ok::<(), lowbit_formats::checkpoint::CheckpointError>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    shards: Shards,
    stacks: Stacks,
    config: Config,
}

impl Checkpoint {
    /// Opens a model's folder, or one `.safetensors` file with the `config.json` beside it, if there is one.
    ///
    /// The files must not be changed or truncated while the checkpoint is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let shards = Shards::open(path)?;
        let config = Config::read(if path.is_dir() { path } else { output::folder_of(path) })?;
        let stacks = Stacks::find(&shards, &config);
        Ok(Self { path: path.to_owned(), shards, stacks, config })
    }

    /// A layer's weights, scales and bias, exactly as they were quantised. A layer that was not quantised
    /// comes back as [`Weights::Plain`]. `lm_head` is the stored head, whatever its prefix, or else the embeddings if
    /// the model ties them.
    ///
    /// `name` is the module's, such as `model.layers.0.mlp.down_proj`, or that of its matrix. An expert in a
    /// 3-D stack is named as if it were stored alone, such as `model.layers.0.mlp.experts.7.gate_proj`.
    pub fn linear(&self, name: &str) -> Result<Weights> {
        let layer = self.layer(name)?;
        if let Some(expert) = layer.expert {
            expert.check(&self.shards, &layer)?;
        }
        threads::run(|| read::layer(&layer, &self.shards, &self.config))
    }

    /// Layers that share an input, such as q, k and v, as one whose outputs are theirs side by side.
    /// See [`Weights::fuse`].
    pub fn fused(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Weights> {
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        let parts = names.iter().map(|name| self.linear(name)).collect::<Result<Vec<_>>>()?;
        Weights::fuse(&parts).map_err(|error| self.cannot_join(&names.join("`, `"), error))
    }

    /// Stacks the FP8 or sparse layers `{experts}.0.{projection}`, `{experts}.1.{projection}` and so on, as in
    /// `experts("model.layers.0.mlp.experts", "down_proj")`. See [`Experts::stack`].
    pub fn experts(&self, experts: &str, projection: &str) -> Result<Experts> {
        let prefix = format!("{experts}.");
        let names =
            self.shards.under(&prefix).map(|tensor| tensor.name).chain(self.stacks.names_under(&prefix));
        let number = |name: &str| name[prefix.len()..].split('.').next()?.parse::<usize>().ok();
        // Going by the highest number makes a missing expert an error, not a shorter stack.
        let last = names.filter_map(number).max().unwrap_or(0);
        let layers = (0..=last).map(|expert| self.linear(&format!("{prefix}{expert}.{projection}")));
        Experts::stack(layers.collect::<Result<_>>()?)
            .map_err(|error| self.cannot_join(&format!("{prefix}*.{projection}"), error))
    }

    /// The name of every matrix, embeddings and stacked experts included, with numbers in numerical order.
    pub fn layer_names(&self) -> Vec<&str> {
        let alone = self.shards.under("").filter_map(layer::name_of);
        let mut names: Vec<_> = alone.chain(self.stacks.names_under("")).collect();
        let by_number = |part| (str::parse::<u64>(part).ok(), part);
        names.sort_by(|a, b| a.split('.').map(by_number).cmp(b.split('.').map(by_number)));
        names.dedup();
        names
    }

    /// The tensors of two or more dimensions that belong to none of the [layers](Self::layer_names), such as
    /// convolutions, or matrices in a layout that lowbit does not know. [`tensor`](Self::tensor) gives them.
    pub fn other_matrices(&self) -> Vec<&str> {
        let layers = self.layer_names().into_iter().filter_map(|name| self.layer(name).ok());
        let mut owned = BTreeSet::new();
        layers.for_each(|layer| owned.extend(layer.tensors().map(|tensor| tensor.name)));
        let is_matrix = |tensor: &StoredTensor| tensor.shape.iter().filter(|&&size| size > 1).count() > 1;
        let names = self.shards.under("").filter(is_matrix).map(|tensor| tensor.name);
        names.filter(|name| !owned.contains(name)).collect()
    }

    /// Any tensor, such as a norm's weight, by its full name.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let known = || self.shards.under("").map(|tensor| tensor.name);
        self.shards.get(name).ok_or_else(|| file::no_such_tensor(&self.path, name, known()))
    }

    /// The bytes that a layer's tensors take in the files.
    #[doc(hidden)]
    pub fn stored_bytes(&self, name: &str) -> Result<usize> {
        Ok(self.layer(name)?.stored_bytes())
    }

    /// Every file that was read, and the others beside them that belong to the model.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let opened = self.shards.paths().map(Path::to_owned);
        let files: BTreeSet<_> = opened.chain(shards::model_files(&self.config.folder)).collect();
        files.into_iter().collect()
    }

    /// The config's method of quantisation, if it has one.
    #[doc(hidden)]
    pub fn method(&self) -> Result<Option<&'static str>> {
        Ok(self.config.method.as_ref().map_err(Clone::clone)?.as_ref().map(|method| method.name))
    }

    fn cannot_join(&self, names: &str, error: crate::Error) -> CheckpointError {
        CheckpointError::from_weights(
            CheckpointErrorKind::Unsupported,
            &self.path,
            &format!("`{names}`: "),
            error,
        )
    }

    fn layer(&self, name: &str) -> Result<Layer<'_>> {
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

    fn no_such_layer(&self, name: &str) -> CheckpointError {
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
