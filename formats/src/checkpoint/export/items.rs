//! What the new files hold, and how each piece of that is written.

use std::collections::{BTreeMap, HashSet};

use super::LayerReport;
use super::encode::{Recipe, floats};
use super::family::{ExpertLoading, PROJECTIONS, expert_parts};
use super::select::Choice;
use crate::Weights;
use crate::checkpoint::error::Result;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::writer::Slot;
use crate::checkpoint::{StoredTensor, read};
use crate::quantize::{Scheme, relative_error};

pub(super) enum Item<'a> {
    /// A tensor whose bytes are those of these, one after another.
    Copy(Slot, Vec<StoredTensor<'a>>),
    /// A layer under this name: quantised, or else taken out of its stack.
    Layer { name: String, layer: Box<Layer<'a>>, recipe: Option<Recipe> },
}

/// The quantised layers, and then all else that the source has.
pub(super) fn items<'a>(
    source: &'a Folder,
    choices: Vec<Choice<'a>>,
    scheme: Scheme,
    loading: ExpertLoading,
) -> Vec<Item<'a>> {
    let (mut stacks, mut replaced) = (Vec::new(), HashSet::new());
    // Where experts may be packed, the merger drops those that are not. Stacks pass it by.
    if let ExpertLoading::Merged(names) = loading
        && !matches!(scheme, Scheme::Ternary | Scheme::Fp8 | Scheme::SparseFp8)
    {
        for (name, count, layers) in plain_stacks(&choices, names) {
            let parts: Vec<_> = layers.iter().map(|layer| layer.matrix).collect();
            let shape = vec![count, parts.len() / count * parts[0].shape[0], parts[0].shape[1]];
            replaced.extend(parts.iter().map(|part| part.name));
            stacks.push(Item::Copy(Slot { name, dtype: parts[0].dtype, shape }, parts));
        }
    }
    replaced.extend(
        choices.iter().filter(|choice| choice.verdict.is_ok()).map(|choice| choice.layer.matrix.name),
    );

    let splits_all = loading == ExpertLoading::Split && scheme != Scheme::Ternary;
    let mut items = Vec::new();
    for Choice { layer, verdict } in choices {
        let leaves_stack = layer.expert.is_some() && (splits_all || replaced.contains(layer.matrix.name));
        if leaves_stack {
            replaced
                .extend([layer.matrix].into_iter().chain(bias_in_stack(&layer)).map(|tensor| tensor.name));
        }
        if leaves_stack || verdict.is_ok() {
            let name = new_name(&layer, loading);
            items.push(Item::Layer { name, layer: Box::new(layer), recipe: verdict.ok() });
        }
    }
    let copy = |tensor: StoredTensor<'a>| {
        Item::Copy(
            Slot { name: tensor.name.to_owned(), dtype: tensor.dtype, shape: tensor.shape.to_vec() },
            vec![tensor],
        )
    };
    items.extend(stacks);
    items.extend(source.shards.under("").filter(|tensor| !replaced.contains(tensor.name)).map(copy));
    items
}

/// An expert that leaves its stack gets the name that its family's loader looks for.
fn new_name(layer: &Layer, loading: ExpertLoading) -> String {
    if let (Some(_), ExpertLoading::Merged(names)) = (layer.expert, loading)
        && let Some((experts, number, projection)) = expert_parts(layer.name)
        && let Some(which) = PROJECTIONS.iter().position(|name| *name == projection)
    {
        return format!("{experts}.{number}.{}", names[which]);
    }
    layer.name.to_owned()
}

/// The bias of a layer that is stored alone is copied like any other tensor.
fn bias_in_stack<'a>(layer: &Layer<'a>) -> Option<StoredTensor<'a>> {
    layer.expert.and_then(|_| layer.optional("bias"))
}

impl<'a> Item<'a> {
    /// Its tensors, in the order in which they are written.
    pub fn slots(&self) -> Vec<Slot> {
        let (name, layer, recipe) = match self {
            Self::Copy(slot, _) => return vec![slot.clone()],
            Self::Layer { name, layer, recipe } => (name, layer, recipe),
        };
        // A stack's slabs are never empty, so each has a shape.
        let [n, k] = layer.shape().unwrap_or_default();
        let slot = |part, dtype, shape| Slot { name: format!("{name}.{part}"), dtype, shape };
        let mut slots = recipe.as_ref().map_or_else(
            || vec![slot("weight", layer.matrix.dtype, vec![n, k])],
            |recipe| recipe.slots(name),
        );
        slots.extend(bias_in_stack(layer).map(|bias| slot("bias", bias.dtype, vec![n])));
        slots
    }

    /// Gives `put` each tensor's name and the parts of its bytes. A quantised layer has a report.
    pub fn write(
        &self,
        source: &Folder,
        mut put: impl FnMut(&str, &[&[u8]]) -> Result<()>,
    ) -> Result<Option<LayerReport<'a>>> {
        let (layer, recipe) = match self {
            Self::Copy(slot, parts) => {
                return put(&slot.name, &parts.iter().map(|part| part.bytes).collect::<Vec<_>>())
                    .map(|()| None);
            }
            Self::Layer { layer, recipe, .. } => (layer, recipe),
        };
        let plain = match layer.expert.map(|_| source.linear(layer.name)).transpose()? {
            None => read::plain(layer)?,
            Some(Weights::Plain(plain)) => plain,
            Some(_) => {
                return Err(layer.matrix.unsupported("it is quantised already; start from a plain model"));
            }
        };
        let mut slots = self.slots();
        if let (Some(stored), Some(bias)) = (bias_in_stack(layer), plain.bias())
            && let Some(slot) = slots.pop()
        {
            put(&slot.name, &[&layer.checked(floats(stored.dtype, bias))?])?;
        }
        let Some(recipe) = recipe else {
            return put(&slots[0].name, &[plain.values().as_bytes()]).map(|()| None);
        };
        let weights = layer.checked(recipe.quantize(&plain))?;
        let error = relative_error(&plain, &weights);
        drop(plain);
        for (slot, bytes) in slots.iter().zip(layer.checked(recipe.encode(&weights))?) {
            put(&slot.name, &[&bytes])?;
        }
        Ok(Some(LayerReport {
            name: layer.name,
            shape: recipe.shape,
            group_size: recipe.group_size,
            error,
            source_bytes: recipe.source_bytes(),
        }))
    }
}

/// A stack's layers, by their expert's number and their projection's place in [`PROJECTIONS`].
type Members<'c, 'a> = BTreeMap<(usize, usize), &'c Layer<'a>>;

/// The plain experts that are stored alone, as the stacks that `transformers` would merge them into. Each stack
/// has its name, its number of experts and its matrices in order.
fn plain_stacks<'c, 'a>(
    choices: &'c [Choice<'a>],
    names: [&str; 3],
) -> Vec<(String, usize, Vec<&'c Layer<'a>>)> {
    let mut stacks = BTreeMap::<_, Members>::new();
    for Choice { layer, .. } in
        choices.iter().filter(|choice| choice.verdict.is_err() && choice.layer.expert.is_none())
    {
        let Some((experts, number, projection)) = expert_parts(layer.name) else { continue };
        let Some(which) = names.iter().position(|name| *name == projection) else { continue };
        stacks.entry((experts, which == 2)).or_default().insert((number, which), layer);
    }
    let stack = |((experts, is_down), layers): ((&str, bool), Members<'c, 'a>)| {
        let has_gate = layers.keys().any(|&(_, which)| which == 0);
        let name = if is_down {
            "down_proj"
        } else if has_gate {
            "gate_up_proj"
        } else {
            "up_proj"
        };
        let count = layers.keys().next_back()?.0.checked_add(1)?;
        let layers: Vec<_> = layers.into_values().collect();
        let first = layers[0].matrix;
        let is_alike = |layer: &&Layer| {
            (layer.matrix.dtype, layer.matrix.shape) == (first.dtype, first.shape)
                && layer.tensors().count() == 1
        };
        // Anything else could not have been merged in the first place.
        let is_whole =
            layers.len() == count.checked_mul(1 + usize::from(has_gate))? && layers.iter().all(is_alike);
        is_whole.then(|| (format!("{experts}.{name}"), count, layers))
    };
    stacks.into_iter().filter_map(stack).collect()
}
