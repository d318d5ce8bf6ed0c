//! Patterns of layers' names: those that a caller gives, and those that the config gets.

use std::collections::{BTreeSet, HashSet};

use regex_lite::{Regex, escape};

/// Compiles a pattern of [`ExportOptions::skip`](super::ExportOptions::skip).
pub(super) fn compile(pattern: &str) -> Result<Regex, regex_lite::Error> {
    if let Some(expression) = pattern.strip_prefix("re:") {
        return Regex::new(&format!("^(?:{expression})"));
    }
    let pieces: Vec<String> = pattern.trim_matches('.').split('*').map(escape).collect();
    Regex::new(&format!(r"(?s)(?:^|\.){}(?:\.|$)", pieces.join(".*")))
}

/// A regular expression for the names that end in these parts, however they start.
pub(super) fn ending_in(expression: &str) -> String {
    format!(r"(.*\.)?{expression}$")
}

/// Modules that `transformers` adds, removes and reorders around a model's layers.
const WRAPPERS: [&str; 2] = ["model", "language_model"];

/// Regular expressions that match each of `chosen` and none of `others`.
///
/// Loaders rename modules, mostly at the start of a name. So each expression is the shortest ending that will do,
/// with no number that it does not need.
pub(super) fn telling_apart<'a>(chosen: impl Iterator<Item = &'a str>, others: &[&str]) -> BTreeSet<String> {
    let mut taken = HashSet::new();
    others.iter().for_each(|name| taken.extend(endings(name)));
    let expression = |name: &str| {
        endings(name)
            .find(|ending| !taken.contains(ending))
            .map_or_else(|| whole(name, others), |ending| ending_in(&ending))
    };
    chosen.map(expression).collect()
}

/// The expressions of a name's endings, the more general first: with no number, only the first, and all.
fn endings(name: &str) -> impl Iterator<Item = String> {
    let parts: Vec<&str> = name.split('.').collect();
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let after_wrappers =
        parts[..parts.len() - 1].iter().rposition(|part| WRAPPERS.contains(part)).map_or(0, |at| at + 1);
    [0, 1, usize::MAX].into_iter().flat_map(move |kept| {
        let parts = parts.clone();
        (after_wrappers..parts.len()).rev().map(move |start| {
            let mut numbers = 0;
            let expression = |part: &&str| {
                numbers += usize::from(is_number(part));
                if is_number(part) && numbers > kept { r"\d+".to_owned() } else { escape(part) }
            };
            parts[start..].iter().map(expression).collect::<Vec<_>>().join(r"\.")
        })
    })
}

/// The expression of a name whose every ending is another's too.
fn whole(name: &str, others: &[&str]) -> String {
    let core = |name| str::split(name, '.').filter(|part| !WRAPPERS.contains(part));
    if others.iter().any(|other| core(other).eq(core(name))) {
        return format!("{}$", escape(name));
    }
    let wrappers = format!(r"(({})\.)*", WRAPPERS.join("|"));
    format!(
        "{}$",
        core(name).map(|part| format!("{wrappers}{}", escape(part))).collect::<Vec<_>>().join(r"\.")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(expressions: &BTreeSet<String>, name: &str) -> bool {
        expressions.iter().any(|expression| compile(&format!("re:{expression}")).unwrap().is_match(name))
    }

    #[test]
    fn a_pattern_matches_whole_parts() {
        let name = "model.layers.10.mlp.gate_proj";
        for pattern in [name, "gate_proj", "layers.10.", "*.mlp.*", "gate*", r"re:.*\.1\d\."] {
            assert!(compile(pattern).unwrap().is_match(name), "{pattern}");
        }
        for pattern in ["gate", "layers.1", "proj", "", "re:mlp", "mlp.gate.proj"] {
            assert!(!compile(pattern).unwrap().is_match(name), "{pattern}");
        }
    }

    #[test]
    fn every_choice_of_layers_is_told_apart_and_survives_renaming() {
        let names = [
            "language_model.model.layers.1.up",
            "language_model.model.layers.11.up",
            "language_model.model.layers.1.experts.1.up",
            "language_model.model.layers.11.experts.1.up",
            "language_model.model.layers.1.experts.2.up",
            "mtp.layers.1.up",
            "a+b.up",
        ];
        for choice in 0..1 << names.len() {
            let is_chosen = |at: usize| choice >> at & 1 == 1;
            let side =
                |chosen| (0..names.len()).filter(move |&at| is_chosen(at) == chosen).map(|at| names[at]);
            let expressions = telling_apart(side(true), &side(false).collect::<Vec<_>>());
            for (at, name) in names.iter().enumerate() {
                for name in [name.to_string(), name.replace("language_model.model", "model.language_model")] {
                    assert_eq!(matches(&expressions, &name), is_chosen(at), "{name}: {expressions:?}");
                }
            }
        }
    }
}
