//! Reads one rank's slice of a layer or of an expert block, and passes over the rest.

use std::ops::Range;

use super::error::{CheckpointError, CheckpointErrorKind, Result};
use super::{Checkpoint, Source};
use crate::moe::{Expert, MoeWeights};
use crate::quantize::{Scheme, quantize_slice};
use crate::{Slice, Weights};

/// What a reader gives: the slice that was wanted, or else the whole layer.
pub(super) struct Part {
    pub weights: Weights,
    /// The whole layer's N and K.
    pub whole: [usize; 2],
}

impl Part {
    fn read(read: impl Fn(Option<&Slice>) -> Result<Self>, wanted: Option<&Slice>) -> Result<Self> {
        match read(wanted) {
            // The whole layer's error counts rows and columns as the file does.
            Err(error) if wanted.is_some() && error.kind() == CheckpointErrorKind::Malformed => read(None),
            part => part,
        }
    }

    fn finish(self, wanted: Option<&Slice>) -> crate::Result<Weights> {
        match wanted {
            Some(slice) if self.weights.shape() == self.whole => self.weights.sliced(slice),
            _ => Ok(self.weights),
        }
    }
}

impl Checkpoint {
    /// Exactly what slicing [`linear`](Self::linear) gives, but of the matrix it reads and converts only the slice.
    /// Scales and zero points are read whole, and so are BitNet's and 2:4 sparse layers, and a layer whose K is cut
    /// inside a packed word or a GGUF block.
    pub fn linear_slice(&self, name: &str, slice: &Slice) -> crate::Result<Weights> {
        self.part(name, Some(slice))?.finish(Some(slice))
    }

    /// A slice of the layer once it is [quantised](crate::quantize::quantize), if it is plain. It is read whole only
    /// if the slice shares a scale with the rest.
    pub fn quantized_slice(
        &self,
        name: &str,
        slice: &Slice,
        scheme: Scheme,
        group_size: Option<usize>,
    ) -> crate::Result<Weights> {
        quantize_slice(|wanted| self.part(name, wanted)?.finish(wanted), slice, scheme, group_size)
    }

    /// A layer's N, and its first row, which shows its K, format and groups.
    #[doc(hidden)]
    pub fn first_row(&self, name: &str) -> crate::Result<(usize, Weights)> {
        let part = self.part(name, Some(&FIRST_ROW))?;
        Ok((part.whole[0], part.finish(Some(&FIRST_ROW))?))
    }

    /// What [`MoeWeights::slice_experts`] makes of [`moe`](Self::moe), without reading anything of another expert.
    pub fn moe_experts(&self, name: &str, ids: Range<usize>) -> crate::Result<MoeWeights<'_>> {
        self.moe_from(name, ids.start)?.slice_experts(ids)
    }

    fn part(&self, name: &str, wanted: Option<&Slice>) -> Result<Part> {
        let read = |wanted: Option<&Slice>| match &self.source {
            Source::Folder(folder) => folder.part(name, wanted),
            Source::Gguf(gguf) => gguf.part(name, wanted),
        };
        Part::read(read, wanted)
    }
}

const FIRST_ROW: Slice = Slice::N(0..1);

/// The routed experts of a block in a checkpoint.
pub(super) trait StoredExperts: Clone + Send + Sync {
    /// `projection` counts gate, up and down.
    fn part(&self, id: usize, projection: usize, wanted: Option<&Slice>) -> Result<Part>;

    /// Blames one expert, or else the block.
    fn blame(&self, id: Option<usize>, error: crate::Error) -> CheckpointError;

    /// A block of `count` experts, which have the sizes of the expert `first`.
    fn lazy<'a>(&self, count: usize, first: usize) -> Result<MoeWeights<'a>>
    where
        Self: 'a,
    {
        // Slicing refuses an id beyond the block, and says why.
        let sizes = self.sizes(if first < count { first } else { 0 })?;
        let stored = self.clone();
        let read = move |id, projection, wanted: Option<&Slice>| {
            let part = Part::read(|wanted| stored.part(id, projection, wanted), wanted)?;
            if part.whole != Expert::shapes(sizes)[projection] {
                Expert::check_in_block(id, stored.sizes(id)?, sizes)
                    .map_err(|error| stored.blame(None, error))?;
            }
            part.finish(wanted)
        };
        MoeWeights::by_layer([count, sizes[0], sizes[1]], read).map_err(|error| self.blame(None, error))
    }

    /// An expert's H and I, on which its layers must agree.
    fn sizes(&self, id: usize) -> Result<[usize; 2]> {
        let shape = |projection| {
            Part::read(|wanted| self.part(id, projection, wanted), Some(&FIRST_ROW)).map(|part| part.whole)
        };
        Expert::sizes([shape(0)?, shape(1)?, shape(2)?]).map_err(|error| self.blame(Some(id), error))
    }
}
