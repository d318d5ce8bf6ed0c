//! GGUF models, in one file or several.

mod blocks;
mod cursor;
mod header;
mod k_blocks;
mod keys;
mod moe;
mod names;
mod read;
mod splits;
mod types;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::Dtype;

use self::header::{Entry, GgufFile};
use self::keys::Keys;
use self::names::{HEAD, Place, TOKEN_EMBEDDINGS};
pub(super) use self::splits::entry_file;
pub use self::splits::gguf_parts;
use self::types::Coding;
use super::error::{CheckpointError, Result, suggest};
use super::file::no_such_tensor;
use super::layer::Rows;
use super::shards::starting_with;
use super::slices::Part;
use super::tensor::StoredTensor;
use crate::{Slice, Weights, threads};

#[derive(Debug)]
pub(super) struct Gguf {
    /// In order. Only the first has the model's keys.
    files: Vec<GgufFile>,
    /// Each tensor's file, and its place among that file's entries.
    homes: BTreeMap<String, [usize; 2]>,
    /// The layers that are experts of a stack.
    experts: BTreeMap<String, Place>,
}

/// A tensor, and the file that holds it.
#[derive(Clone, Copy)]
struct Tensor<'a> {
    file: &'a GgufFile,
    entry: &'a Entry,
}

/// The rows of a tensor that are one layer's.
struct Layer<'a> {
    matrix: Tensor<'a>,
    /// What the names of its bias and any other companions start with.
    module: &'a str,
    /// Counted through all of a stack's experts.
    rows: Rows,
    /// The rows of each attention head, where they are to be put back in Hugging Face's order.
    head_rows: Option<usize>,
}

impl Gguf {
    /// Opens a file, and the other parts of its model if it is split.
    pub fn open(path: &Path) -> Result<Self> {
        let files = splits::open_all(path)?;
        let mut homes = BTreeMap::new();
        for (home, file) in files.iter().enumerate() {
            for (place, entry) in file.entries.iter().enumerate() {
                if homes.insert(entry.name.clone(), [home, place]).is_some() {
                    return Err(Tensor { file, entry }.malformed("the model has two tensors of this name"));
                }
            }
        }
        let mut model = Self { files, homes, experts: BTreeMap::new() };
        model.experts = names::stacked_experts(model.tensors_under(""))?;
        Ok(model)
    }

    pub fn linear(&self, name: &str) -> Result<Weights> {
        Ok(self.part(name, None)?.weights)
    }

    pub fn part(&self, name: &str, wanted: Option<&Slice>) -> Result<Part> {
        let layer = self.layer(name)?;
        threads::run(|| read::layer(self, &layer, wanted))
    }

    /// In no order.
    pub fn layer_names(&self) -> impl Iterator<Item = &str> {
        let matrices = self.tensors_under("").filter(|tensor| tensor.entry.shape.len() == 2);
        let alone = matrices.filter_map(|tensor| tensor.entry.name.strip_suffix(".weight"));
        alone.chain(self.experts.keys().map(String::as_str))
    }

    /// How many experts a module such as `blk.3.experts` has.
    pub fn expert_count(&self, experts: &str) -> usize {
        let prefix = format!("{}.", names::in_gguf(experts).as_deref().unwrap_or(experts));
        starting_with(&self.experts, &prefix).map(|(_, place)| place.expert + 1).max().unwrap_or(0)
    }

    pub fn other_matrices(&self) -> Vec<&str> {
        let is_other = |tensor: &Tensor| {
            let Entry { name, shape, .. } = tensor.entry;
            let is_layer = shape.len() == 2 && name.ends_with(".weight");
            let is_bias = name.ends_with("_exps.bias");
            shape.iter().filter(|&&size| size > 1).count() > 1
                && !is_layer
                && !is_bias
                && names::stack_of(*tensor).is_none()
        };
        self.tensors_under("").filter(is_other).map(|tensor| tensor.entry.name.as_str()).collect()
    }

    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        self.required(name)?.stored()
    }

    pub fn stored_bytes(&self, name: &str) -> Result<usize> {
        let Layer { matrix, rows, .. } = self.layer(name)?;
        Ok(rows.count * matrix.row_bytes()?)
    }

    /// The name of a layer's type, such as `Q4_K`.
    pub fn stored_type(&self, name: &str) -> Option<&'static str> {
        Some(self.layer(name).ok()?.matrix.entry.kind?.name)
    }

    pub fn files(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    fn path(&self) -> &Path {
        &self.files[0].path
    }

    fn keys(&self) -> &Keys {
        &self.files[0].keys
    }

    fn at(&self, [home, place]: [usize; 2]) -> Tensor<'_> {
        Tensor { file: &self.files[home], entry: &self.files[home].entries[place] }
    }

    fn get(&self, name: &str) -> Option<Tensor<'_>> {
        self.homes.get(name).map(|&home| self.at(home))
    }

    fn required(&self, name: &str) -> Result<Tensor<'_>> {
        self.get(name).ok_or_else(|| no_such_tensor(self.path(), name, self.homes.keys().map(String::as_str)))
    }

    fn tensors_under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = Tensor<'a>> {
        starting_with(&self.homes, prefix).map(|(_, &home)| self.at(home))
    }

    /// By the file's own name for it, or by Hugging Face's.
    fn layer(&self, name: &str) -> Result<Layer<'_>> {
        let given = name.strip_suffix(".weight").unwrap_or(name);
        if let Some(layer) = self.layer_as_stored(given)? {
            return Ok(layer);
        }
        match names::in_gguf(given).map(|own| self.layer_as_stored(&own)).transpose()?.flatten() {
            Some(layer) => Ok(Layer { head_rows: names::permuted_head_rows(self.keys(), &layer)?, ..layer }),
            None => {
                let advice = suggest(name, self.layer_names());
                Err(CheckpointError::not_found(
                    self.path(),
                    format_args!("no layer is named `{name}`; {advice}"),
                ))
            }
        }
    }

    fn layer_as_stored(&self, name: &str) -> Result<Option<Layer<'_>>> {
        if let Some(place) = self.experts.get(name) {
            return place.layer(self.required(&place.stack)?).map(Some);
        }
        let matrix_of = |module: &str| self.get(&format!("{module}.weight"));
        // A model that ties its head to its embeddings stores no head.
        let Some(matrix) = matrix_of(name).or_else(|| matrix_of(TOKEN_EMBEDDINGS).filter(|_| name == HEAD))
        else {
            return Ok(None);
        };
        let n = match matrix.entry.shape[..] {
            [n, _] => n,
            // Writers drop a leading size of 1, as from a shared expert's gate.
            [_] => 1,
            _ => {
                return Err(matrix.unsupported(format_args!(
                    "its shape is {:?}, but a layer is a matrix; an expert is named as in `blk.0.experts.7.down_proj`",
                    matrix.entry.shape
                )));
            }
        };
        let module = if name == HEAD { HEAD } else { matrix.module() };
        Ok(Some(Layer { matrix, module, rows: Rows::all(n), head_rows: None }))
    }
}

impl<'a> Tensor<'a> {
    fn module(self) -> &'a str {
        self.entry.name.strip_suffix(".weight").unwrap_or(&self.entry.name)
    }

    /// The innermost size, which is a matrix's K.
    fn columns(self) -> usize {
        self.entry.shape.last().copied().unwrap_or(1)
    }

    fn kind(self) -> Result<&'static types::Type> {
        self.entry.kind.ok_or_else(|| self.unsupported(types::refusal(self.entry.type_id)))
    }

    fn row_bytes(self) -> Result<usize> {
        self.kind().map(|kind| self.columns() / kind.block_weights * kind.block_bytes)
    }

    /// A quantised tensor is given as its bytes, with a row of them for each row of weights.
    fn stored(self) -> Result<StoredTensor<'a>> {
        let Entry { name, shape, shape_in_bytes, .. } = self.entry;
        let (dtype, shape) = match self.kind()?.coding {
            Coding::Plain(dtype) => (dtype, shape),
            Coding::Blocks(_) | Coding::KQuant(_) | Coding::Mxfp4 => (Dtype::U8, shape_in_bytes),
        };
        Ok(StoredTensor { file: &self.file.path, name, dtype, shape, bytes: self.file.bytes_of(self.entry) })
    }

    fn malformed(self, cause: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::malformed(&self.file.path, cause).in_tensor(&self.entry.name)
    }

    fn unsupported(self, cause: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::unsupported(&self.file.path, cause).in_tensor(&self.entry.name)
    }
}

impl Layer<'_> {
    /// The tensor's row for one of the layer's.
    fn source(&self, row: usize) -> usize {
        // A head's stored row 2i + j is its row j D / 2 + i.
        let within = |size: usize| row - row % size + row % (size / 2) * 2 + row % size / (size / 2);
        self.rows.source(self.head_rows.map_or(row, within))
    }
}
