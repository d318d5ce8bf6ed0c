//! Reads a model's JSON files, with errors that name the file and the key.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use regex_lite::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{CheckpointError, Result};
use super::file;

/// Python writes these although JSON has no such numbers, and some models' configs hold them.
const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The string that stands for one of [`NON_FINITE`] while a document is in memory.
fn quoted(number: &str) -> String {
    format!(r#""\u0000{number}""#)
}

fn quote_non_finite(text: &str) -> String {
    // Strings are matched too, so that their contents are passed over.
    let tokens = Regex::new(&format!(r#""(?:[^"\\]|\\.)*"|({})"#, NON_FINITE.join("|")))
        .expect("the pattern is valid");
    let replace =
        |token: &Captures| token.get(1).map_or_else(|| token[0].to_owned(), |number| quoted(number.as_str()));
    tokens.replace_all(text, replace).into_owned()
}

/// A document's text, with the numbers that Python wrote as they were.
pub(super) fn to_text(document: &Value) -> String {
    NON_FINITE.iter().fold(format!("{document:#}\n"), |text, number| text.replace(&quoted(number), number))
}

/// A JSON object, and where it came from.
#[derive(Debug)]
pub(super) struct Section {
    pub file: PathBuf,
    /// The keys that lead to it, each followed by a dot.
    prefix: String,
    pub entries: Map<String, Value>,
    /// Where to look for the keys that it lacks.
    pub fallback: Option<Box<Section>>,
    /// The keys that a reader has asked for, and so must apply.
    asked: Mutex<BTreeSet<String>>,
}

impl Section {
    /// Reads a file that a model need not have. A dangling symbolic link is an error, not an absence.
    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        path.symlink_metadata().is_ok().then(|| Self::read(path)).transpose()
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = file::map(path)?;
        // Follows a byte-order mark, for the UTF-16 that Windows PowerShell writes too.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let entries =
            serde_json::from_str(&text).or_else(|_| serde_json::from_str(&quote_non_finite(&text))).map_err(
                |error| CheckpointError::malformed(path, format_args!("it is not a JSON object: {error}")),
            )?;
        Ok(Self {
            file: path.to_owned(),
            prefix: String::new(),
            entries,
            fallback: None,
            asked: Mutex::default(),
        })
    }

    /// The value of the first of `keys`, a key and its older spellings, that is there and not null.
    pub fn get<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        self.pass_over(keys);
        let mut present = keys.iter().filter_map(|key| Some((key, self.entries.get(*key)?)));
        let Some((key, value)) = present.find(|(_, value)| !value.is_null()) else {
            return self.fallback.as_ref().map_or(Ok(None), |fallback| fallback.get(keys));
        };
        T::deserialize(value)
            .map(Some)
            .map_err(|error| self.malformed(key, format_args!("is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<T> {
        self.get(keys)?.ok_or_else(|| self.malformed(keys[0], "is missing"))
    }

    /// The name of a method or variant, in lower case.
    pub fn name(&self, keys: &[&str]) -> Result<Option<String>> {
        Ok(self.get::<String>(keys)?.map(|name| name.trim().to_lowercase()))
    }

    /// The object under `key`. Writers use null and `{}` alike for none.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let entries = self.get::<Map<_, _>>(&[key])?.filter(|entries| !entries.is_empty());
        let Self { file, prefix, .. } = self.holder(key);
        Ok(entries.map(|entries| Self {
            file: file.clone(),
            prefix: format!("{prefix}{key}."),
            entries,
            fallback: None,
            asked: Mutex::default(),
        }))
    }

    /// The objects inside the object under `key`, each with its own key.
    pub fn sections_under(&self, key: &str) -> Result<Vec<(String, Self)>> {
        // Some writers use the same key as a switch.
        if self.get::<bool>(&[key]).is_ok() {
            return Ok(Vec::new());
        }
        let Some(all) = self.section(key)? else { return Ok(Vec::new()) };
        let objects = all.entries.iter().filter(|(_, value)| value.is_object());
        let inner =
            |(key, _): (&String, _)| Some(all.section(key).transpose()?.map(|own| (key.clone(), own)));
        objects.filter_map(inner).collect()
    }

    /// Counts keys as asked for.
    pub fn pass_over(&self, keys: &[&str]) {
        self.asked().extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// The entries that no reader has asked for, the fallback's included.
    pub fn unasked(&self) -> Vec<(&str, &Value)> {
        let asked = self.asked();
        let entries = self.entries.iter().chain(self.fallback.iter().flat_map(|fallback| &fallback.entries));
        entries.filter(|(key, _)| !asked.contains(*key)).map(|(key, value)| (key.as_str(), value)).collect()
    }

    fn asked(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses one of the [unasked](Self::unasked) entries.
    pub fn unapplied(&self, key: &str, value: &Value) -> CheckpointError {
        let Self { file, prefix, .. } = self.holder(key);
        let shown = match value {
            Value::Array(_) | Value::Object(_) => "set".to_owned(),
            Value::String(text) => format!("`{text}`"),
            other => format!("`{other}`"),
        };
        let cause = format_args!(
            "`{prefix}{key}` is {shown}, which could change the layer's result, and lowbit does not apply it"
        );
        CheckpointError::unsupported(file, cause)
    }

    pub fn malformed(&self, key: &str, cause: impl Display) -> CheckpointError {
        let Self { file, prefix, .. } = self.holder(key);
        CheckpointError::malformed(file, format_args!("`{prefix}{key}` {cause}"))
    }

    /// Refuses a setting by name, and says what would have worked.
    pub fn unsupported(&self, key: &str, value: impl Display, supported: &str) -> CheckpointError {
        let Self { file, prefix, .. } = self.holder(key);
        let cause =
            format_args!("`{prefix}{key}` is `{value}`, which is unsupported; lowbit reads {supported}");
        CheckpointError::unsupported(file, cause)
    }

    /// The name under `keys`, which must be one of `allowed`. The first of those is the default.
    pub fn one_of(&self, keys: &[&str], allowed: &[&'static str]) -> Result<&'static str> {
        let Some(name) = self.name(keys)? else { return Ok(allowed[0]) };
        let key = keys.iter().find(|key| self.holder(key).entries.contains_key(**key)).unwrap_or(&keys[0]);
        let found = allowed.iter().find(|allowed| **allowed == name);
        found.copied().ok_or_else(|| self.unsupported(key, name, &allowed.join(", ")))
    }

    fn holder(&self, key: &str) -> &Self {
        let has = |section: &Self| section.entries.get(key).is_some_and(|value| !value.is_null());
        match &self.fallback {
            Some(fallback) if !has(self) && has(fallback) => fallback,
            _ => self,
        }
    }
}
