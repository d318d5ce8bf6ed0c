//! Decides which layers are quantised, and with which scales.

use std::collections::HashSet;

use super::encode::{Recipe, dividing_group_size};
use super::family::{ExpertLoading, Family, PROJECTIONS, expert_parts, role, tower_of};
use super::{ExportOptions, patterns};
use crate::checkpoint::error::{CheckpointError, Result, suggest};
use crate::checkpoint::folder::Folder;
use crate::checkpoint::layer::{Layer, last_part};
use crate::quantize::Scheme;

/// A layer, and its recipe or why it has none.
pub(super) struct Choice<'a> {
    pub layer: Layer<'a>,
    pub verdict: std::result::Result<Recipe, &'static str>,
}

const ASKED: &str = "a pattern to skip matches it";
const WITH_ITS_STACK: &str = "another layer of its stack is left, and transformers loads a stack whole";
pub(super) const TOWER: &str =
    "it deals in images or sound, and transformers cannot load most such layers packed";
const CONV1D: &str = "a Conv1D, which transformers cannot load quantised";
const ONLY_STACKED: &str = "transformers loads this family's experts only unquantised";
const NO_TERNARY_EXPERTS: &str = "transformers loads no ternary experts";
const NO_NVFP4_EXPERTS: &str = "transformers drops the tensor scale of NVFP4 experts as it merges them";
const RESHAPED: &str = "transformers reshapes it as it loads, which needs it unquantised";
const USED_AS_MATRIX: &str = "transformers multiplies by its stored matrix, which ternary would leave packed";
const NO_SHARED_GROUPS: &str = "transformers reads this family with one group size, and none divides this K";

/// The reasons that [`ExportOptions::lowbit_only`] lifts.
pub(super) const FOR_OTHER_LOADERS: [&str; 9] = [
    WITH_ITS_STACK,
    TOWER,
    CONV1D,
    ONLY_STACKED,
    NO_TERNARY_EXPERTS,
    NO_NVFP4_EXPERTS,
    RESHAPED,
    USED_AS_MATRIX,
    NO_SHARED_GROUPS,
];

pub(super) struct Selector<'s> {
    pub scheme: Scheme,
    pub options: &'s ExportOptions,
    pub family: &'s Family,
}

impl Selector<'_> {
    pub fn choose<'a>(&self, source: &'a Folder) -> Result<Vec<Choice<'a>>> {
        let layers =
            source.layer_names().into_iter().map(|name| source.layer(name)).collect::<Result<Vec<_>>>()?;
        let asked = self.asked_to_skip(source, &layers)?;
        // A model that is all images or sound has no tower.
        let has_text =
            layers.iter().any(|layer| tower_of(layer.name).is_none() && role(layer.name).is_none());
        let mut choices = Vec::new();
        for layer in layers {
            let is_bare = layer.matrix.name == layer.name && !layer.matrix.is_float();
            let reason = role(layer.name)
                .or(asked.contains(layer.name).then_some(ASKED))
                .or(is_bare.then_some("not a layer"))
                .or_else(|| self.unloadable(&layer, has_text));
            let verdict = match reason {
                Some(reason) => Err(reason),
                None if !layer.is_plain() => {
                    return Err(layer
                        .matrix
                        .unsupported("it is quantised already; start from a plain model"));
                }
                None => Recipe::choose(self.scheme, self.options, layer.shape()?, layer.matrix.dtype),
            };
            choices.push(Choice { layer, verdict });
        }
        if !self.options.lowbit_only {
            self.keep_stacks_whole(&mut choices);
            self.share_schemes(&mut choices);
        }
        Ok(choices)
    }

    fn asked_to_skip<'a>(&self, source: &Folder, layers: &[Layer<'a>]) -> Result<HashSet<&'a str>> {
        let (mut skipped, others) = (HashSet::new(), source.other_matrices());
        for pattern in &self.options.skip {
            let refuse = |cause| {
                CheckpointError::unsupported(&source.path, format_args!("the pattern `{pattern}` {cause}"))
            };
            let regex = patterns::compile(pattern).map_err(|error| refuse(format!("is wrong: {error}")))?;
            let matches = |layer: &&Layer| regex.is_match(layer.name) || regex.is_match(layer.matrix.name);
            let matching: Vec<_> = layers.iter().filter(matches).map(|layer| layer.name).collect();
            // A tied head has no tensor, and stays unquantised as it is.
            if matching.is_empty() && !others.iter().chain(&["lm_head"]).any(|name| regex.is_match(name)) {
                let advice = suggest(pattern, layers.iter().map(|layer| layer.name));
                return Err(refuse(format!(
                    "matches no layer; give whole parts of a name, with `*` for any text, or `re:` and a regular \
                     expression; {advice}"
                )));
            }
            skipped.extend(matching);
        }
        Ok(skipped)
    }

    /// Why `transformers` could not load the layer, were it quantised.
    fn unloadable(&self, layer: &Layer, has_text: bool) -> Option<&'static str> {
        if self.options.lowbit_only {
            return None;
        }
        if has_text && tower_of(layer.name).is_some() {
            return Some(TOWER);
        }
        // The other schemes' layers are unpacked before they are used.
        if self.scheme == Scheme::Ternary && self.family.used_as_matrix.contains(&last_part(layer.name)) {
            return Some(USED_AS_MATRIX);
        }
        if expert_parts(layer.name).is_none() {
            return layer
                .transposed
                .then_some(CONV1D)
                .or(self.family.reshapes(layer.name).then_some(RESHAPED));
        }
        match self.family.experts {
            ExpertLoading::OnlyStacked => Some(ONLY_STACKED),
            ExpertLoading::Merged(_) if self.scheme == Scheme::Nvfp4 => Some(NO_NVFP4_EXPERTS),
            ExpertLoading::Merged(_) | ExpertLoading::Split => {
                (self.scheme == Scheme::Ternary).then_some(NO_TERNARY_EXPERTS)
            }
            ExpertLoading::AsStored => None,
        }
    }

    fn keep_stacks_whole(&self, choices: &mut [Choice]) {
        let ExpertLoading::Merged(names) = self.family.experts else { return };
        let left = choices.iter().filter(|choice| choice.verdict.is_err());
        let left: HashSet<_> = left.filter_map(|choice| stack_of(choice.layer.name, names)).collect();
        for choice in choices {
            if choice.verdict.is_ok()
                && stack_of(choice.layer.name, names).is_some_and(|stack| left.contains(&stack))
            {
                choice.verdict = Err(WITH_ITS_STACK);
            }
        }
    }

    /// `transformers` reads all routed experts by one scheme, without their zero points or block scales. It reads
    /// all other layers by one too, if it dequantises them as they load.
    fn share_schemes(&self, choices: &mut [Choice]) {
        let (experts, mut others): (Vec<_>, Vec<_>) =
            choices.iter_mut().partition(|choice| expert_parts(choice.layer.name).is_some());
        for recipe in self.share_group_size(experts) {
            recipe.zero_points = false;
            recipe.packs_w8a8 =
                self.scheme == Scheme::W8a8 && matches!(self.family.experts, ExpertLoading::Merged(_));
            recipe.group_size = recipe.group_size.filter(|_| self.scheme != Scheme::Fp8);
        }
        if !self.family.dequantised_on_load {
            return;
        }
        // Channel scales for the whole model would cost int4 far more than a few odd layers save.
        let has_groups =
            |choice: &&mut Choice| choice.verdict.as_ref().is_ok_and(|recipe| recipe.group_size.is_some());
        if self.scheme == Scheme::Int4 && others.iter().any(has_groups) {
            for choice in others.iter_mut().filter(|choice| choice.verdict.is_ok() && !has_groups(choice)) {
                choice.verdict = Err(NO_SHARED_GROUPS);
            }
        }
        self.share_group_size(others);
    }

    fn share_group_size<'c>(&self, choices: Vec<&'c mut Choice>) -> Vec<&'c mut Recipe> {
        let mut recipes: Vec<_> =
            choices.into_iter().filter_map(|choice| choice.verdict.as_mut().ok()).collect();
        let shapes: Vec<_> = recipes.iter().map(|recipe| recipe.shape).collect();
        let shared = dividing_group_size(self.scheme, self.options.group_size, &shapes);
        recipes.iter_mut().for_each(|recipe| recipe.group_size = shared);
        recipes
    }
}

/// The stack that an expert's layer is merged into: its module, and whether it holds the down projections.
fn stack_of<'a>(layer: &'a str, names: [&str; 3]) -> Option<(&'a str, bool)> {
    let (experts, _, projection) = expert_parts(layer)?;
    Some((experts, [names[2], PROJECTIONS[2]].contains(&projection)))
}
