//! The tensors that make up one layer.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::error::{CheckpointError, Result};
use super::shards::Shards;
use super::stacks::{Expert, Share};
use super::tensor::StoredTensor;
use crate::format::Window;
use crate::{MXFP4_BLOCK, Slice, Weights};

/// What each format calls a layer's matrix.
pub(super) const MATRICES: [&str; 4] = ["qweight", "weight_packed", "compressed", "weight"];

/// A layer's name and all that the files hold under it.
pub(super) struct Layer<'a> {
    pub name: &'a str,
    /// For an expert of a stack, its slab, which bears the stack's name and may hold both gate and up.
    pub matrix: StoredTensor<'a>,
    /// The matrix is stored as `[K, N]`.
    pub transposed: bool,
    /// How many equal runs of its rows were quantised apart.
    pub row_shards: usize,
    /// It is the embeddings, but was asked for as the output head.
    pub is_tied_head: bool,
    /// Its place in a stack, if it is not stored alone.
    pub expert: Option<&'a Expert>,
    /// All that is needed of it. A reader that cannot keep to that reads it whole.
    pub wanted: Option<Slice>,
    /// The whole layer's N and K, and the part of that to which a reader has kept.
    narrowed: OnceLock<([usize; 2], Window)>,
    companions: Vec<Companion<'a>>,
}

/// A tensor beside a layer's matrix.
struct Companion<'a> {
    /// Its name within the layer, such as `bias`.
    part: &'a str,
    tensor: StoredTensor<'a>,
    /// A reader has asked for it.
    used: AtomicBool,
}

/// Evenly spaced rows of a matrix.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub start: usize,
    pub step: usize,
    pub count: usize,
}

impl Rows {
    pub fn all(count: usize) -> Self {
        Self { start: 0, step: 1, count }
    }

    /// Some of these rows.
    pub fn part(&self, rows: &Range<usize>) -> Self {
        Self { start: self.source(rows.start), step: self.step, count: rows.len() }
    }

    /// The place in the matrix of the `row`th of these rows.
    pub fn source(&self, row: usize) -> usize {
        self.start + row * self.step
    }
}

impl<'a> Layer<'a> {
    /// Finds a layer that is stored alone, by its module's name or its matrix's.
    pub fn find(shards: &'a Shards, name: &str) -> Option<Self> {
        let by_module = MATRICES.iter().find_map(|matrix| shards.get(&format!("{name}.{matrix}")));
        let matrix = by_module.or_else(|| shards.get(name))?;
        let name = module_of(matrix.name).unwrap_or(matrix.name);
        let layer = Self {
            name,
            matrix,
            transposed: false,
            row_shards: 1,
            is_tied_head: false,
            expert: None,
            wanted: None,
            narrowed: OnceLock::new(),
            companions: Vec::new(),
        };
        Some(match name {
            // The file of a lone module.
            "weight" => {
                layer.with(shards.under("weight_").chain(shards.get("bias")).map(|part| (part.name, part)))
            }
            _ => layer.with_parts_of(shards, name),
        })
    }

    pub fn in_stack(name: &'a str, slab: StoredTensor<'a>, expert: &'a Expert) -> Self {
        Self {
            name,
            matrix: slab,
            transposed: expert.transposed,
            row_shards: 1,
            is_tied_head: false,
            expert: Some(expert),
            wanted: None,
            narrowed: OnceLock::new(),
            companions: Vec::new(),
        }
    }

    /// Adds tensors, each with its name within the layer.
    pub fn with(mut self, parts: impl IntoIterator<Item = (&'a str, StoredTensor<'a>)>) -> Self {
        let others = parts.into_iter().filter(|(_, tensor)| tensor.name != self.matrix.name);
        self.companions.extend(others.map(|(part, tensor)| Companion { part, tensor, used: false.into() }));
        self
    }

    /// Adds every tensor under a module.
    pub fn with_parts_of(self, shards: &'a Shards, module: &str) -> Self {
        let prefix = format!("{module}.");
        self.with(shards.under(&prefix).map(|tensor| (&tensor.name[prefix.len()..], tensor)))
    }

    /// The last part of the matrix's name, which tells the format.
    pub fn matrix_kind(&self) -> &'a str {
        last_part(self.matrix.name)
    }

    /// The matrix, under the name that a format gives it.
    pub fn matrix_named(&self, kind: &str) -> Result<StoredTensor<'a>> {
        if self.matrix_kind() == kind { Ok(self.matrix) } else { self.required(kind) }
    }

    /// N and K of a matrix that is not packed, with the rows of both gate and up if it holds them.
    pub fn stored_shape(&self) -> Result<[usize; 2]> {
        // gpt-oss gives each block of MXFP4, which is 16 bytes, an axis of its own.
        if let (&[rows, blocks, 16], true) = (self.matrix.shape, self.is_in_blocks()) {
            return Ok([rows, blocks * MXFP4_BLOCK]);
        }
        let [rows, columns] = self.matrix.matrix()?;
        Ok(if self.transposed { [columns, rows] } else { [rows, columns] })
    }

    /// Whether it is an expert of a stack in gpt-oss's form of MXFP4.
    pub fn is_in_blocks(&self) -> bool {
        self.expert.is_some() && self.matrix.name.ends_with("_blocks")
    }

    /// The layer's own among `stored` rows.
    pub fn rows(&self, stored: usize) -> Rows {
        self.expert.map_or(Rows::all(stored), |expert| expert.share.of(stored))
    }

    /// Whether it is gate or up, and the other has the other half of the matrix.
    pub fn is_half(&self) -> bool {
        self.expert.is_some_and(|expert| matches!(expert.share, Share::Half(_)))
    }

    /// N and K of a layer whose matrix is not packed.
    pub fn shape(&self) -> Result<[usize; 2]> {
        self.stored_shape().map(|[stored, k]| [self.rows(stored).count, k])
    }

    /// The part of a layer of this shape that the caller must keep to. It can cut K only at multiples of `k_unit`.
    pub fn narrow(&self, shape: [usize; 2], k_unit: usize) -> Window {
        match self.wanted.as_ref().and_then(|slice| slice.window(shape, k_unit)) {
            Some(window) => self.narrowed.get_or_init(|| (shape, window)).1.clone(),
            None => Window::whole(shape),
        }
    }

    /// The whole layer's N and K, and the part of it that a reader's weights are.
    pub fn extent(&self, read: &Weights) -> ([usize; 2], Window) {
        self.narrowed.get().cloned().unwrap_or_else(|| (read.shape(), Window::whole(read.shape())))
    }

    /// A companion, which the caller must apply to the weights.
    pub fn optional(&self, part: &str) -> Option<StoredTensor<'a>> {
        let found = self.companions.iter().find(|companion| companion.part == part)?;
        found.used.store(true, Relaxed);
        Some(found.tensor)
    }

    /// A companion, only to look at.
    pub fn peek(&self, part: &str) -> Option<StoredTensor<'a>> {
        self.companions.iter().find(|companion| companion.part == part).map(|companion| companion.tensor)
    }

    /// The companions that no reader has taken, each with its name within the layer.
    pub fn unused(&self) -> impl Iterator<Item = (&'a str, StoredTensor<'a>)> {
        let unused = self.companions.iter().filter(|companion| !companion.used.load(Relaxed));
        unused.map(|companion| (companion.part, companion.tensor))
    }

    pub fn required(&self, part: &str) -> Result<StoredTensor<'a>> {
        self.optional(part).ok_or_else(|| {
            let cause = format_args!("it is missing, and `{}` cannot be read without it", self.matrix.name);
            let name = match self.expert {
                Some(_) => format!("{}_{}", self.matrix.name, part.trim_start_matches("weight_")),
                None => format!("{}.{part}", self.name),
            };
            CheckpointError::not_found(self.matrix.file, cause).in_tensor(&name)
        })
    }

    /// The matrix and its companions. For an expert these are slabs, which bear the names of their stacks.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'a>> {
        [self.matrix].into_iter().chain(self.companions.iter().map(|companion| companion.tensor))
    }

    /// Whether the matrix holds the weights themselves, with no scale or state that would change them.
    pub fn is_plain(&self) -> bool {
        let is_state =
            |part: &str| ["weight_scale", "scale", "weight."].iter().any(|state| part.starts_with(state));
        self.matrix.is_float()
            && self.matrix_kind() != "compressed"
            && !self.companions.iter().any(|companion| is_state(companion.part))
    }

    /// Gate and up each count half of a slab that they share.
    pub fn stored_bytes(&self) -> usize {
        let own = self.companions.iter().filter(|companion| !companion.part.contains('.'));
        let bytes =
            self.matrix.bytes.len() + own.map(|companion| companion.tensor.bytes.len()).sum::<usize>();
        self.rows(bytes).count
    }

    /// Blames the matrix for what the logical weights refuse.
    pub fn checked<T>(&self, result: crate::Result<T>) -> Result<T> {
        result.map_err(|error| self.matrix.refused(error))
    }
}

fn module_of(tensor: &str) -> Option<&str> {
    tensor.rsplit_once('.').filter(|(_, last)| MATRICES.contains(last)).map(|(module, _)| module)
}

/// The layer whose matrix this tensor is, if it is one.
pub(super) fn name_of(tensor: StoredTensor<'_>) -> Option<&str> {
    let is_bare = !tensor.name.contains('.');
    module_of(tensor.name).or(is_bare.then_some(tensor.name)).filter(|_| tensor.shape.len() == 2)
}

pub(super) fn last_part(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, last)| last)
}

/// Whether `name` is `ending`, or ends with it after a dot.
pub(super) fn ends_with_parts(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A layer's name in the file, and then as `transformers` has it once it has loaded a multimodal model. A config may
/// use either.
pub(super) fn known_names(name: &str) -> Vec<String> {
    const RENAMED: [(&str, &str); 6] = [
        ("language_model.model.", "model.language_model."),
        ("language_model.lm_head", "lm_head"),
        ("audio_tower.", "model.audio_tower."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
        ("vision_tower.", "model.vision_tower."),
        ("visual.", "model.visual."),
    ];
    let loaded =
        RENAMED.iter().find_map(|(stored, loaded)| Some(format!("{loaded}{}", name.strip_prefix(stored)?)));
    [name.to_owned()].into_iter().chain(loaded).collect()
}

/// Why quantisers leave a matrix alone. A file does not record its modules' classes, so this goes by the
/// names that `transformers` models use.
pub(super) fn exemption(name: &str) -> Option<&'static str> {
    match last_part(name) {
        "lm_head" | "embed_out" => Some("output head"),
        "wte" | "wpe" | "shared" | "relative_attention_bias" => Some("embedding"),
        last if last.contains("embed") => Some("embedding"),
        "gate" | "router" | "shared_expert_gate" => Some("router"),
        _ if ends_with_parts(name, "router.layer") => Some("router"),
        _ => None,
    }
}
