//! Experts that share a 3-D tensor. Each is a layer, named as if it were stored alone.

use std::collections::BTreeMap;

use super::config::Config;
use super::error::Result;
use super::layer::{Layer, Rows, ends_with_parts};
use super::shards::Shards;
use super::tensor::StoredTensor;

/// Beyond any real model. It bounds the names that a small file can call for.
const MOST_EXPERTS: usize = 1 << 14;

const GATE_AND_UP: &[&str] = &["gate_proj", "up_proj"];
const DOWN: &[&str] = &["down_proj"];

/// How the name of a stack ends, the part of that which becomes `experts`, and the projections that it holds.
const STACKS: [(&str, &str, &[&str]); 8] = [
    ("experts.gate_up_proj", "experts.gate_up_proj", GATE_AND_UP),
    ("experts.gate_proj", "experts.gate_proj", &["gate_proj"]),
    ("experts.up_proj", "experts.up_proj", &["up_proj"]),
    ("experts.down_proj", "experts.down_proj", DOWN),
    // GraniteMoE.
    ("block_sparse_moe.input_linear", "input_linear", GATE_AND_UP),
    ("block_sparse_moe.output_linear", "output_linear", DOWN),
    // Aria.
    ("mlp.experts.fc1", "experts.fc1", GATE_AND_UP),
    ("mlp.experts.fc2", "experts.fc2", DOWN),
];

/// The model types that store `[E, K, N]`.
const TRANSPOSED: [&str; 9] = [
    "aria",
    "aria_text",
    "ergo",
    "gpt_oss",
    "llama4",
    "llama4_text",
    "openai_privacy_filter",
    "qwen3_vl_moe",
    "qwen3_vl_moe_text",
];

/// Where one projection of one expert lies.
#[derive(Debug)]
pub(super) struct Expert {
    /// The name of the stored tensor.
    pub stack: String,
    pub index: usize,
    pub share: Share,
    pub transposed: bool,
    count: usize,
}

/// The rows of a slab that are one projection's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Share {
    Whole,
    /// The first or second half.
    Half(usize),
    /// The even or odd ones.
    Alternate(usize),
}

impl Share {
    pub fn of(self, rows: usize) -> Rows {
        match self {
            Self::Whole => Rows::all(rows),
            Self::Half(which) => Rows { start: which * (rows / 2), step: 1, count: rows / 2 },
            Self::Alternate(which) => Rows { start: which, step: 2, count: rows / 2 },
        }
    }
}

/// Every stacked expert of a model, by its layer's name.
#[derive(Debug)]
pub(super) struct Stacks(BTreeMap<String, Expert>);

impl Stacks {
    pub fn find(shards: &Shards, config: &Config) -> Self {
        let stacks: Vec<_> = shards.under("").filter_map(Stack::recognise).collect();
        // A square slab has the orientation of the other stack of its block, which then is not square.
        let shown: BTreeMap<_, _> =
            stacks.iter().filter_map(|stack| Some((stack.block, stack.looks_transposed(config)?))).collect();
        let (transposed, interleaved) = (config.is_one_of(&TRANSPOSED), config.is_one_of(&["gpt_oss"]));
        let mut experts = BTreeMap::new();
        for stack in &stacks {
            let transposed =
                stack.looks_transposed(config).or(shown.get(stack.block).copied()).unwrap_or(transposed);
            for (which, projection) in stack.projections.iter().enumerate() {
                let share = match stack.projections.len() {
                    1 => Share::Whole,
                    _ if interleaved => Share::Alternate(which),
                    _ => Share::Half(which),
                };
                let count = stack.tensor.shape[0];
                experts.extend((0..count).map(|index| {
                    let expert =
                        Expert { stack: stack.tensor.name.to_owned(), index, share, transposed, count };
                    (format!("{}experts.{index}.{projection}", stack.block), expert)
                }));
            }
        }
        Self(experts)
    }

    /// The layers whose names start with `prefix`.
    pub fn names_under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = &'a str> {
        super::shards::starting_with(&self.0, prefix).map(|(name, _)| name)
    }

    pub fn layer<'a>(&'a self, shards: &'a Shards, name: &str) -> Option<Layer<'a>> {
        let (name, expert) = self.0.get_key_value(name)?;
        let module = module_of(&expert.stack);
        let part_of = |tensor: StoredTensor<'a>| match &tensor.name[module.len() + 1..] {
            "scale" => "weight_scale",
            "scale_inv" => "weight_scale_inv",
            part => part,
        };
        let prefixes = ['_', '.'].map(|joint| format!("{module}{joint}"));
        let companions = prefixes.iter().flat_map(|prefix| shards.under(prefix));
        let layer = Layer::in_stack(name, expert.slab(shards.get(&expert.stack)?), expert);
        Some(layer.with(companions.map(|tensor| (part_of(tensor), expert.slab(tensor)))))
    }
}

impl Expert {
    /// This expert's part of a tensor, or the whole of one that does not have a part for each.
    fn slab<'a>(&self, tensor: StoredTensor<'a>) -> StoredTensor<'a> {
        match tensor.shape {
            [count, shape @ ..] if *count == self.count => {
                let size = tensor.bytes.len() / count;
                StoredTensor { shape, bytes: &tensor.bytes[self.index * size..][..size], ..tensor }
            }
            _ => tensor,
        }
    }

    /// Checks that each tensor of the layer has a part for every expert, or is one number for them all.
    pub fn check(&self, shards: &Shards, layer: &Layer) -> Result<()> {
        for whole in layer.tensors().filter_map(|tensor| shards.get(tensor.name)) {
            if whole.shape.first() != Some(&self.count) && !whole.is_scalar() {
                let (shape, count) = (whole.shape, self.count);
                let cause = format_args!(
                    "its shape is {shape:?}, but must start with {count}, the number of experts"
                );
                return Err(whole.malformed(cause));
            }
        }
        match layer.stored_shape() {
            Ok([rows, _]) if self.share != Share::Whole && rows % 2 == 1 => Err(layer.matrix.malformed(
                format_args!("each expert has {rows} outputs, which gate and up cannot share evenly"),
            )),
            _ => Ok(()),
        }
    }
}

/// A stored tensor of experts.
struct Stack<'a> {
    tensor: StoredTensor<'a>,
    /// What comes before `experts` in its layers' names.
    block: &'a str,
    projections: &'static [&'static str],
}

impl<'a> Stack<'a> {
    fn recognise(tensor: StoredTensor<'a>) -> Option<Self> {
        // MXFP4 gives its blocks an axis of their own.
        let rank = if tensor.name.ends_with("_blocks") { 4 } else { 3 };
        if tensor.shape.len() != rank || tensor.bytes.is_empty() || tensor.shape[0] > MOST_EXPERTS {
            return None;
        }
        let module = module_of(tensor.name);
        let (_, replaced, projections) =
            STACKS.iter().find(|(ending, ..)| ends_with_parts(module, ending))?;
        Some(Self { tensor, block: module.strip_suffix(replaced)?, projections })
    }

    /// The orientation, where the config's sizes leave only one. `transformers` loads `qwen3_vl_moe` in either,
    /// and saves it as `[E, N, K]`.
    fn looks_transposed(&self, config: &Config) -> Option<bool> {
        let hidden = config.size(&["hidden_size"])?;
        let inner = config.size(&["moe_intermediate_size", "intermediate_size"])?;
        let [n, k] = match self.projections {
            DOWN => [hidden, inner],
            projections => [inner.checked_mul(projections.len())?, hidden],
        };
        let slab = &self.tensor.shape[1..];
        ((slab == [n, k]) != (slab == [k, n])).then(|| slab == [k, n])
    }
}

/// A stack's name as its companions' names begin.
fn module_of(stack: &str) -> &str {
    [".weight", "_blocks"].iter().find_map(|ending| stack.strip_suffix(ending)).unwrap_or(stack)
}
