//! The config of compressed-tensors: which scheme applies to which layer.

use std::collections::HashMap;

use serde_json::Value;

use super::compressed_scheme::{Number, Scheme};
use super::unapplied::feeds_cache;
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, exemption, known_names};
use crate::checkpoint::patterns::{Patterns, READABLE};

#[derive(Debug)]
pub(in crate::checkpoint) struct Compressed {
    groups: Vec<Group>,
    targets: Targets,
    ignored: Targets,
    /// Layers stored densely may be 2:4 all the same.
    pub(super) pruned_two_of_four: bool,
    file: std::path::PathBuf,
}

#[derive(Debug)]
struct Group {
    /// An error belongs to this group's layers alone.
    scheme: Result<Scheme>,
    /// Known even for a scheme that lowbit does not read.
    number: Option<Number>,
    quantises: Quantises,
}

/// The first of these that a group has a scheme for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Quantises {
    Weights,
    Input,
    Output,
}

impl Compressed {
    pub fn parse(settings: &Section) -> Result<Self> {
        settings.pass_over(&["activation_scheme"]);
        let mut pruned_two_of_four = false;
        if let Some(sparsity) = settings.section("sparsity_config")? {
            sparsity.one_of(&["format"], &["dense", "sparse-24-bitmask"])?;
            pruned_two_of_four = sparsity.name(&["sparsity_structure"])?.as_deref() == Some("2:4");
        }
        let all = settings.section("config_groups")?.ok_or_else(|| {
            settings.unsupported(
                "config_groups",
                "empty",
                "integer, FP8 and 4-bit float weights, not 16-bit sparse ones",
            )
        })?;
        let (mut groups, mut targets) = (Vec::new(), Vec::new());
        for name in all.entries.keys() {
            let (own_targets, own_groups) = parse_group(settings, &all, name)?;
            for group in own_groups {
                targets.extend(own_targets.iter().map(|target| (target.clone(), groups.len())));
                groups.push(group);
            }
        }
        let mut ignored = Vec::new();
        if groups.iter().any(|group| !group.quantises_weights()) {
            ignored = settings.get::<Vec<String>>(&["ignore"])?.unwrap_or_default();
        }
        Ok(Self {
            groups,
            targets: Targets::new(targets),
            ignored: Targets::new(ignored.into_iter().map(|target| (target, 0)).collect()),
            pruned_two_of_four,
            file: settings.file.clone(),
        })
    }

    /// The scheme of a layer that is stored quantised. Loaders disagree where several groups target it, so this is
    /// the highest in the library's ranking that the layer's tensors fit.
    pub(super) fn scheme(&self, layer: &Layer) -> Result<&Scheme> {
        let blame = |error: &CheckpointError| error.clone().in_tensor(layer.matrix.name);
        let mut ranked = self.targets.ranked(layer.name);
        // A file does not record classes, and names only suggest them.
        ranked.extend(self.targets.of_class(!is_embedding(layer.name)));
        // A model's only scheme needs no target, whatever its modules were called when it was quantised.
        let with_weights = (0..self.groups.len()).filter(|&group| self.groups[group].quantises_weights());
        ranked.retain(|hit| self.groups[hit.group].quantises_weights());
        if ranked.is_empty()
            && let [only] = with_weights.take(2).collect::<Vec<_>>()[..]
        {
            ranked.push(Hit { group: only, unreadable: None });
        }
        let mut fitting = ranked.iter().filter(|hit| self.groups[hit.group].fits(layer));
        let Some(best) = fitting.next().or(ranked.first()) else {
            return Err(layer
                .matrix
                .malformed("it is quantised, but none of the `config_groups` targets its layer"));
        };
        let scheme = &self.groups[best.group].scheme;
        if let Some(pattern) = best.unreadable
            && fitting.any(|hit| self.groups[hit.group].scheme.as_ref().ok() != scheme.as_ref().ok())
        {
            let cause = format_args!(
                "its group depends on `{pattern}` in `targets`, but lowbit reads only {READABLE}"
            );
            return Err(blame(&CheckpointError::unsupported(&self.file, cause)));
        }
        scheme.as_ref().map_err(blame)
    }

    /// Refuses a plain layer whose x or y is quantised.
    pub(super) fn check_plain(&self, layer: &Layer) -> Result<()> {
        match self.targets.ranked(layer.name).first().map(|hit| &self.groups[hit.group]) {
            // That is how old releases spell a quantised attention cache.
            Some(Group { quantises: Quantises::Output, .. }) if feeds_cache(layer) => Ok(()),
            Some(Group { scheme: Err(refusal), quantises: Quantises::Input | Quantises::Output, .. })
                if self.ignored.ranked(layer.name).is_empty() =>
            {
                Err(refusal.clone().in_tensor(layer.matrix.name))
            }
            _ => Ok(()),
        }
    }
}

/// An entry's targets, and what it may mean.
fn parse_group(settings: &Section, all: &Section, name: &str) -> Result<(Vec<String>, Vec<Group>)> {
    if let Some(Value::Array(_)) = all.entries.get(name) {
        let group = |scheme| Group { scheme, number: None, quantises: Quantises::Weights };
        return Ok((all.require(&[name])?, Scheme::presets(settings, name).into_iter().map(group).collect()));
    }
    let Some(own) = all.section(name)? else { return Ok(Default::default()) };
    let without_weights = |key, quantises| Group {
        scheme: Err(own.unsupported(key, "set", "unquantised weights only with unquantised activations")),
        number: None,
        quantises,
    };
    let group = if let Some(weights) = own.section("weights")? {
        Group {
            scheme: Scheme::parse(settings, &own, &weights),
            number: Number::parse(&weights).ok(),
            quantises: Quantises::Weights,
        }
    } else if own.section("input_activations")?.is_some() {
        without_weights("input_activations", Quantises::Input)
    } else if own.section("output_activations")?.is_some() {
        without_weights("output_activations", Quantises::Output)
    } else {
        return Ok(Default::default());
    };
    Ok((own.require(&["targets"])?, vec![group]))
}

impl Group {
    fn quantises_weights(&self) -> bool {
        self.quantises == Quantises::Weights
    }

    fn fits(&self, layer: &Layer) -> bool {
        match &self.scheme {
            Ok(scheme) => scheme.fits(layer),
            Err(_) => self.number.is_none_or(|number| number.could_be_in(layer)),
        }
    }
}

/// Names, patterns and classes, each with its group.
#[derive(Debug, Default)]
struct Targets {
    names: HashMap<String, Vec<usize>>,
    patterns: Patterns<(String, usize)>,
    linear: Vec<usize>,
    embedding: Vec<usize>,
}

/// A group that targets a layer.
struct Hit<'a> {
    group: usize,
    /// The pattern, if lowbit cannot tell whether it matches.
    unreadable: Option<&'a str>,
}

impl Targets {
    fn new(mut targets: Vec<(String, usize)>) -> Self {
        // The library ranks patterns by their text, and gives a target that two groups have to the later.
        targets.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        let mut index = Self::default();
        for (target, group) in targets {
            let is_class = !target.contains('.') && target.starts_with(char::is_uppercase);
            match target.strip_prefix("re:") {
                Some(pattern) => index.patterns.add(pattern, (target.clone(), group)),
                None if is_class && target.ends_with("Embedding") => index.embedding.push(group),
                None if is_class && target.ends_with("Linear") => index.linear.push(group),
                None => index.names.entry(target).or_default().push(group),
            }
        }
        index
    }

    /// A name outranks a pattern, and that a class.
    fn ranked(&self, layer: &str) -> Vec<Hit<'_>> {
        let names = known_names(layer);
        let named = names.iter().filter_map(|name| self.names.get(name)).flatten();
        let matched = names.iter().flat_map(|name| self.patterns.matching(name)).map(|found| {
            let (pattern, group) = found.value;
            Hit { group: *group, unreadable: (!found.is_certain).then_some(pattern.as_str()) }
        });
        let named = named.map(|&group| Hit { group, unreadable: None });
        named.chain(matched).chain(self.of_class(is_embedding(layer))).collect()
    }

    fn of_class(&self, embedding: bool) -> impl Iterator<Item = Hit<'_>> {
        let groups = if embedding { &self.embedding } else { &self.linear };
        groups.iter().map(|&group| Hit { group, unreadable: None })
    }
}

fn is_embedding(layer: &str) -> bool {
    exemption(layer) == Some("embedding")
}
