//! What a host that builds a whole model needs to know of a checkpoint before it reads any layer.

use std::path::PathBuf;

use safetensors::Dtype;

use super::error::Result;
use super::{Checkpoint, Source, StoredTensor, in_numerical_order};
use crate::Weights;
use crate::moe::MoeWeights;
use crate::saved::{BLOCK_TAG, LAYER_TAG};

impl Checkpoint {
    /// The files that are memory-mapped.
    #[doc(hidden)]
    pub fn mapped_files(&self) -> Vec<PathBuf> {
        match &self.source {
            Source::Folder(folder) => folder.shards.paths().map(PathBuf::from).collect(),
            Source::Gguf(gguf) => gguf.files(),
        }
    }

    /// Whether [`linear`](Self::linear) gives other than plain weights, which it seldom has to read the layer to tell.
    /// A [saved layer](Self::saved_layer_names) always counts, since only lowbit reads one.
    #[doc(hidden)]
    pub fn is_quantized(&self, name: &str) -> Result<bool> {
        let by_reading = || Ok(!matches!(self.linear(name)?, Weights::Plain(_)));
        match &self.source {
            Source::Folder(_) if self.saved(name, LAYER_TAG).is_some() => Ok(true),
            // Its layers may be ternarised as they load.
            Source::Folder(folder) if folder.method()? == Some("bitnet") => by_reading(),
            Source::Folder(folder) => Ok(!folder.layer(name)?.is_plain()),
            Source::Gguf(gguf) => match gguf.stored_type(name) {
                Some(stored) => Ok(!["F32", "F16", "BF16"].contains(&stored)),
                None => by_reading(),
            },
        }
    }

    /// The modules whose `weight` holds what [`Weights::to_bytes`] gave.
    #[doc(hidden)]
    pub fn saved_layer_names(&self) -> Vec<&str> {
        self.saved_names(LAYER_TAG)
    }

    /// The modules whose `weight` holds what [`MoeWeights::to_bytes`] gave.
    #[doc(hidden)]
    pub fn saved_moe_names(&self) -> Vec<&str> {
        self.saved_names(BLOCK_TAG)
    }

    /// `None` unless it is one of the [saved layers](Self::saved_layer_names).
    #[doc(hidden)]
    pub fn saved_linear(&self, name: &str) -> Option<Result<Weights>> {
        let tensor = self.saved(name, LAYER_TAG)?;
        Some(Weights::from_bytes(tensor.bytes).map_err(|error| tensor.refused(error)))
    }

    /// `None` unless it is one of the [saved blocks](Self::saved_moe_names).
    #[doc(hidden)]
    pub fn saved_moe(&self, name: &str) -> Option<Result<MoeWeights<'static>>> {
        let tensor = self.saved(name, BLOCK_TAG)?;
        Some(MoeWeights::from_bytes(tensor.bytes).map_err(|error| tensor.refused(error)))
    }

    fn saved_names(&self, tag: &[u8]) -> Vec<&str> {
        let Source::Folder(folder) = &self.source else { return Vec::new() };
        let tagged = folder.shards.under("").filter(|tensor| has_tag(tensor, tag));
        in_numerical_order(tagged.filter_map(|tensor| tensor.name.strip_suffix(".weight")))
    }

    fn saved(&self, name: &str, tag: &[u8]) -> Option<StoredTensor<'_>> {
        let Source::Folder(folder) = &self.source else { return None };
        folder.shards.get(&format!("{name}.weight")).filter(|tensor| has_tag(tensor, tag))
    }
}

fn has_tag(tensor: &StoredTensor, tag: &[u8]) -> bool {
    tensor.dtype == Dtype::U8 && tensor.shape.len() == 1 && tensor.bytes.starts_with(tag)
}
