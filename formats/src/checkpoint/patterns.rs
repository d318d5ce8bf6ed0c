//! Finds which of a config's regular expressions match a layer's name, without trying each.
//!
//! A config may have a pattern for every layer. So each is reduced to an outline that matches at least as much, the
//! outlines share a trie, and only a pattern whose outline matches is compiled and tried.

use std::collections::{BTreeSet, HashMap};
use std::sync::OnceLock;

use regex_lite::Regex;

/// What lowbit reads, for the message about a pattern that it cannot.
pub(super) const READABLE: &str = "valid patterns without look-around or back-references";

/// Patterns that match the start of a name, as Python's `re.match` does, each with a value.
#[derive(Debug)]
pub(super) struct Patterns<T> {
    entries: Vec<Entry<T>>,
    /// The trie. Node 0 is the root, and each other is numbered by the edge that leads to it.
    edges: HashMap<(usize, Step), usize>,
    /// The entries whose outlines end at a node.
    ends: HashMap<usize, Vec<usize>>,
}

#[derive(Debug)]
struct Entry<T> {
    expression: String,
    compiled: OnceLock<Option<Regex>>,
    value: T,
}

pub(super) struct Match<'a, T> {
    pub value: &'a T,
    /// False if the pattern cannot be compiled, so that it only may match.
    pub is_certain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    Character(char),
    AnyCharacter,
    AnyText,
}

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), edges: HashMap::new(), ends: HashMap::new() }
    }
}

impl<T> Patterns<T> {
    pub fn add(&mut self, expression: &str, value: T) {
        let mut steps = outline(expression).unwrap_or_default();
        steps.dedup_by(|next, last| *next == Step::AnyText && *last == Step::AnyText);
        let end = steps.into_iter().fold(0, |node, step| {
            let fresh = self.edges.len() + 1;
            *self.edges.entry((node, step)).or_insert(fresh)
        });
        self.ends.entry(end).or_default().push(self.entries.len());
        self.entries.push(Entry {
            expression: format!("^(?:{expression})"),
            compiled: OnceLock::new(),
            value,
        });
    }

    /// In the order in which they were added.
    pub fn matching(&self, name: &str) -> Vec<Match<'_, T>> {
        let judge = |index: usize| {
            let Entry { expression, compiled, value } = &self.entries[index];
            match compiled.get_or_init(|| Regex::new(expression).ok()) {
                Some(regex) => regex.is_match(name).then_some(Match { value, is_certain: true }),
                None => Some(Match { value, is_certain: false }),
            }
        };
        self.candidates(name).into_iter().filter_map(judge).collect()
    }

    /// The entries whose outlines match.
    fn candidates(&self, name: &str) -> BTreeSet<usize> {
        let follow = |node: usize, step| self.edges.get(&(node, step)).copied();
        // A node after `AnyText` stays current for the rest of the name.
        let (mut reached, mut lasting, mut found) = (vec![0], BTreeSet::new(), BTreeSet::new());
        let mut characters = name.chars();
        loop {
            for &node in &reached {
                let after_text = follow(node, Step::AnyText).filter(|&next| lasting.insert(next));
                let ends = [node].into_iter().chain(after_text).filter_map(|node| self.ends.get(&node));
                found.extend(ends.flatten().copied());
            }
            let Some(character) = characters.next() else { return found };
            let steps = |&node: &usize| {
                [Step::Character(character), Step::AnyCharacter].map(|step| follow(node, step))
            };
            reached = reached.iter().chain(&lasting).flat_map(steps).flatten().collect();
        }
    }
}

/// Steps that match every name that the expression does. `None` where nothing can be said.
fn outline(expression: &str) -> Option<Vec<Step>> {
    // Each open group's first step, and whether its own steps are not to be trusted.
    let mut groups: Vec<(usize, bool)> = Vec::new();
    // `last` is the first step of what a repetition would apply to.
    let (mut steps, mut last, mut characters) = (Vec::new(), 0, expression.chars().peekable());
    while let Some(character) = characters.next() {
        let start = steps.len();
        match character {
            '\\' => match characters.next()? {
                'd' | 'D' | 's' | 'S' | 'w' | 'W' => steps.push(Step::AnyCharacter),
                'A' | 'b' | 'B' | 'z' | 'Z' => {}
                other if other.is_alphanumeric() || "<>".contains(other) => return None,
                other => steps.push(Step::Character(other)),
            },
            '[' => {
                skip_class(&mut characters)?;
                steps.push(Step::AnyCharacter);
            }
            '(' => {
                let kind = characters.next_if_eq(&'?').and_then(|_| characters.next());
                match kind {
                    None | Some(':') => groups.push((start, false)),
                    Some('=' | '!' | '<' | 'P') => groups.push((start, true)),
                    // Flags change what a character matches.
                    Some(_) => return None,
                }
            }
            '|' => groups.last_mut()?.1 = true,
            ')' => {
                let (first, is_opaque) = groups.pop()?;
                if is_opaque {
                    steps.splice(first.., [Step::AnyText]);
                }
                last = first;
                continue;
            }
            '*' | '+' | '?' | '{' => {
                if character == '{' {
                    characters.find(|&inner| inner == '}')?;
                }
                steps.splice(last.., [Step::AnyText]);
                continue;
            }
            '^' | '$' => {}
            '.' => steps.push(Step::AnyCharacter),
            other => steps.push(Step::Character(other)),
        }
        last = start;
    }
    Some(steps)
}

/// Passes the rest of a `[...]`.
fn skip_class(characters: &mut std::iter::Peekable<std::str::Chars>) -> Option<()> {
    characters.next_if_eq(&'^');
    characters.next_if_eq(&']');
    loop {
        match characters.next()? {
            ']' => return Some(()),
            '[' => return None,
            '\\' => _ = characters.next(),
            _ => {}
        }
    }
}
