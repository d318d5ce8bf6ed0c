//! Reads and writes Hugging Face model folders: GPTQ, AWQ, auto-round, compressed-tensors, ModelOpt, FP8, gpt-oss,
//! BitNet and unquantised. Also reads GGUF files.

mod config;
mod contents;
mod error;
mod export;
mod file;
mod folder;
mod gguf;
mod head;
mod json;
mod layer;
mod moe;
mod output;
mod patterns;
mod read;
mod settings;
mod shards;
mod slices;
mod stacks;
mod tensor;
mod writer;

use std::path::{Path, PathBuf};

pub use error::{CheckpointError, CheckpointErrorKind, printable};
pub use export::{Export, ExportOptions, LayerReport};
pub use file::TensorFile;
pub use gguf::gguf_parts;
#[doc(hidden)]
pub use safetensors::Dtype;
pub use tensor::StoredTensor;
pub use writer::write_tensor;

use self::error::Result;
use self::folder::Folder;
use self::gguf::Gguf;
use crate::moe::MoeWeights;
use crate::{Experts, Weights};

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
    source: Source,
}

#[derive(Debug)]
enum Source {
    Folder(Box<Folder>),
    Gguf(Gguf),
}

impl Checkpoint {
    /// Opens a model's folder, or one `.safetensors` file with the `config.json` beside it, if there is one, or a GGUF
    /// file, which may be any part of a split model.
    ///
    /// The files must not be changed or truncated while the checkpoint is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let source = match gguf::entry_file(path)? {
            Some(file) => Source::Gguf(Gguf::open(&file)?),
            None => Source::Folder(Folder::open(path)?.into()),
        };
        Ok(Self { path: path.to_owned(), source })
    }

    /// Reads FP8 layers that were made for 16-bit x as [`Weights::Fp8A16`]. Without this they are
    /// [`Weights::Fp8`], which quantises x: less exact, but faster for long prompts where the tensor cores take e4m3.
    pub fn with_16_bit_x(mut self) -> Self {
        if let Source::Folder(folder) = &mut self.source {
            folder.keeps_16_bit_x = true;
        }
        self
    }

    /// A layer's weights, scales and bias, exactly as they were quantised. A layer that was not quantised
    /// comes back as [`Weights::Plain`]. `lm_head` is the stored head, whatever its prefix, or else the embeddings if
    /// the model ties them.
    ///
    /// `name` is the module's, such as `model.layers.0.mlp.down_proj`, or that of its matrix. An expert in a
    /// 3-D stack is named as if it were stored alone, such as `model.layers.0.mlp.experts.7.gate_proj`.
    ///
    /// A GGUF layer has the file's name and order of rows, as in `blk.0.attn_q` and `blk.0.experts.7.gate_proj`, or
    /// Hugging Face's name and order. Each quantised type comes back as the [`Weights::Int`] that holds it exactly.
    pub fn linear(&self, name: &str) -> Result<Weights> {
        match &self.source {
            Source::Folder(folder) => folder.linear(name),
            Source::Gguf(gguf) => gguf.linear(name),
        }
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
        let count = match &self.source {
            Source::Folder(folder) => folder.expert_count(experts),
            Source::Gguf(gguf) => gguf.expert_count(experts),
        };
        // With none, asking for the first gives the error.
        let layers = (0..count.max(1)).map(|expert| self.linear(&format!("{experts}.{expert}.{projection}")));
        Experts::stack(layers.collect::<Result<_>>()?)
            .map_err(|error| self.cannot_join(&format!("{experts}.*.{projection}"), error))
    }

    /// A mixture of experts, such as `model.layers.3.mlp` or in a GGUF file `blk.3`, with the routing that the model
    /// gives it.
    ///
    /// Every expert must be there, but the block keeps none: [`MoeWeights::expert`] reads one each time, and
    /// [`MoeWeights::load`] all. So damage inside an expert may show only then, as [`crate::Error::Checkpoint`].
    pub fn moe(&self, name: &str) -> Result<MoeWeights<'_>> {
        self.moe_from(name, 0)
    }

    /// As [`moe`](Self::moe), for a caller that will keep only experts from `first` on.
    fn moe_from(&self, name: &str, first: usize) -> Result<MoeWeights<'_>> {
        match &self.source {
            Source::Folder(folder) => folder.moe(name, first),
            Source::Gguf(gguf) => gguf.moe(name, first, self.moe_names()),
        }
    }

    /// The name of every module that has experts, with numbers in numerical order.
    pub fn moe_names(&self) -> Vec<&str> {
        blocks_among(self.layer_names())
    }

    /// The name of every matrix, embeddings and stacked experts included, with numbers in numerical order.
    pub fn layer_names(&self) -> Vec<&str> {
        match &self.source {
            Source::Folder(folder) => folder.layer_names(),
            Source::Gguf(gguf) => in_numerical_order(gguf.layer_names()),
        }
    }

    /// The tensors of two or more dimensions that belong to none of the [layers](Self::layer_names), such as
    /// convolutions, or matrices in a layout that lowbit does not know. [`tensor`](Self::tensor) gives them.
    pub fn other_matrices(&self) -> Vec<&str> {
        match &self.source {
            Source::Folder(folder) => folder.other_matrices(),
            Source::Gguf(gguf) => gguf.other_matrices(),
        }
    }

    /// Any tensor, such as a norm's weight, by its full name. A quantised GGUF tensor is given as rows of bytes.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        match &self.source {
            Source::Folder(folder) => folder.tensor(name),
            Source::Gguf(gguf) => gguf.tensor(name),
        }
    }

    /// The bytes that a layer's tensors take in the files.
    #[doc(hidden)]
    pub fn stored_bytes(&self, name: &str) -> Result<usize> {
        match &self.source {
            Source::Folder(folder) => Ok(folder.layer(name)?.stored_bytes()),
            Source::Gguf(gguf) => gguf.stored_bytes(name),
        }
    }

    /// The GGUF type in which a layer is stored, such as `Q4_K`.
    #[doc(hidden)]
    pub fn gguf_type(&self, name: &str) -> Option<&'static str> {
        match &self.source {
            Source::Folder(_) => None,
            Source::Gguf(gguf) => gguf.stored_type(name),
        }
    }

    /// Every file that was read, and the others beside them that belong to the model.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        match &self.source {
            Source::Folder(folder) => folder.files(),
            Source::Gguf(gguf) => gguf.files(),
        }
    }

    /// The config's method of quantisation, if it has one.
    #[doc(hidden)]
    pub fn method(&self) -> Result<Option<&'static str>> {
        match &self.source {
            Source::Folder(folder) => folder.method(),
            Source::Gguf(_) => Ok(Some("gguf")),
        }
    }

    fn cannot_join(&self, names: &str, error: crate::Error) -> CheckpointError {
        CheckpointError::from_weights(
            CheckpointErrorKind::Unsupported,
            &self.path,
            &format!("`{names}`: "),
            error,
        )
    }
}

fn in_numerical_order<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut names: Vec<_> = names.collect();
    let by_number = |part| (str::parse::<u64>(part).ok(), part);
    names.sort_by(|a, b| a.split('.').map(by_number).cmp(b.split('.').map(by_number)));
    names.dedup();
    names
}

/// The modules that these layers, which are in order, are the experts of.
fn blocks_among(layers: Vec<&str>) -> Vec<&str> {
    let mut names: Vec<_> =
        layers.into_iter().filter_map(|layer| Some(layer.split_once(".experts.")?.0)).collect();
    names.dedup();
    names
}
