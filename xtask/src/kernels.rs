//! The kernel crate as a build sees it: its source, its families and their hash.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{files, process};

/// The source folder, relative to the checkout and to each copy of it.
pub const SOURCE: &str = "kernels-gpu/src";

/// Only other cards' entries use this folder, so work in it does not recompile Hopper's.
const NOT_FOR_HOPPER: &str = "kernels-gpu/src/mma/";

/// A family's prefix, and the PTX target that it selects.
const TARGETS: [(&str, &str); 3] = [("sm80-", "sm_80"), ("sm89-", "sm_89"), ("sm90-", "sm_90a")];

/// One build of the kernel crate, selected by the Cargo feature of the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Family<'a> {
    pub name: &'a str,
    pub target: &'static str,
}

/// The folders of the checkout that this program was started in.
pub struct Checkout {
    pub root: PathBuf,
    pub target: PathBuf,
}

/// A snapshot of the kernel crate, so that an edit during a build cannot make the hash lie.
pub struct Kernels {
    /// Text by path, relative to the checkout.
    sources: BTreeMap<String, String>,
    /// Each feature, and the other features that it enables.
    features: BTreeMap<String, Vec<String>>,
}

pub fn load() -> Result<(Checkout, Kernels)> {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let metadata = process::output(process::cargo().args(arguments).current_dir(xtask))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let folder = |key| metadata[key].as_str().map(PathBuf::from).context("cargo metadata lacks a folder");
    let checkout = Checkout { root: folder("workspace_root")?, target: folder("target_directory")? };

    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "lowbit-kernels");
    let features = package.context("the workspace has no lowbit-kernels")?["features"].clone();
    let kernels = Kernels::read(&checkout.root, serde_json::from_value(features)?)?;
    Ok((checkout, kernels))
}

impl Kernels {
    fn read(root: &Path, mut features: BTreeMap<String, Vec<String>>) -> Result<Self> {
        // Dependencies are the host build's concern.
        for enabled in features.values_mut() {
            enabled.retain(|name| !name.contains([':', '/']));
        }
        let mut sources = BTreeMap::new();
        for path in files::walk(&root.join(SOURCE))? {
            let is_hidden = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
            if files::has_extension(&path, "rs") && !is_hidden {
                let name = path.strip_prefix(root)?.to_string_lossy().replace('\\', "/");
                sources.insert(name, files::read_text(&path)?);
            }
        }
        Ok(Self { sources, features })
    }

    pub fn hash(&self) -> String {
        self.hash_of(|_| true)
    }

    /// The hash of the source that a family's entries can reach.
    pub fn hash_for(&self, family: Family) -> String {
        self.hash_of(|path| family.target != "sm_90a" || !path.starts_with(NOT_FOR_HOPPER))
    }

    fn hash_of(&self, counts: impl Fn(&str) -> bool) -> String {
        let sources = self.sources.iter().filter(|(path, _)| counts(path));
        files::digest(sources.flat_map(|(path, text)| [path, text]).chain([&self.feature_table()]))
    }

    fn feature_table(&self) -> String {
        let lines = self.features.iter().map(|(name, enabled)| format!("{name:?} = {enabled:?}\n"));
        format!("[features]\n{}", lines.collect::<String>())
    }

    /// Makes `folder` a standalone crate of this source. `manifest` has everything but the features.
    pub fn write_crate(&self, folder: &Path, manifest: &str) -> Result<()> {
        for path in files::walk(&folder.join(SOURCE))? {
            if !self.sources.keys().any(|name| folder.join(name) == path) {
                files::remove(&path)?;
            }
        }
        for (name, text) in &self.sources {
            files::write(&folder.join(name), text)?;
        }
        files::write(&folder.join("Cargo.toml"), format!("{manifest}\n{}", self.feature_table()))
    }

    /// The families that `names` ask for, with or without their prefixes. No names means all.
    pub fn families(&self, names: &[String]) -> Result<Vec<Family<'_>>> {
        let mut families: Vec<Family> = self.features.keys().filter_map(|name| Family::new(name)).collect();
        ensure!(!families.is_empty(), "kernels-gpu has no feature named sm90-<family> or sm80-<family>");
        for name in names {
            let known: Vec<&str> = families.iter().map(|family| family.name).collect();
            let exists = families.iter().any(|family| family.answers_to(name));
            ensure!(exists, "there is no family {name:?}; choose from {}", known.join(", "));
        }
        families.retain(|family| names.is_empty() || names.iter().any(|name| family.answers_to(name)));
        Ok(families)
    }
}

impl<'a> Family<'a> {
    fn new(name: &'a str) -> Option<Self> {
        let (_, target) = TARGETS.into_iter().find(|(prefix, _)| name.starts_with(prefix))?;
        Some(Self { name, target })
    }

    fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.name.split_once('-').is_some_and(|(_, short)| short == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::HASH_FILE;

    fn kernels(sources: &[(&str, &str)], features: &[&str]) -> Kernels {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in sources {
            files::write(&root.path().join(SOURCE).join(name), text).unwrap();
        }
        Kernels::read(root.path(), features.iter().map(|name| (name.to_string(), vec![])).collect()).unwrap()
    }

    #[test]
    fn the_committed_ptx_was_built_from_this_source() {
        let (checkout, kernels) = load().unwrap();
        let recorded = files::read_text(&checkout.root.join("host/ptx").join(HASH_FILE)).unwrap();
        assert_eq!(
            recorded.trim(),
            kernels.hash(),
            "kernels-gpu has changed since host/ptx was built; run `cargo xtask build-ptx`"
        );
    }

    #[test]
    fn only_hoppers_families_ignore_the_mma_product() {
        let hash = |path, text, family| kernels(&[(path, text)], &[]).hash_for(Family::new(family).unwrap());
        let sees = |path, family| hash(path, "1", family) != hash(path, "2", family);
        assert!(
            sees("mma/ring.rs", "sm80-a")
                && sees("params/mma.rs", "sm90-a")
                && !sees("mma/ring.rs", "sm90-a")
        );
    }

    #[test]
    fn the_hash_sees_text_names_and_features_but_not_line_endings_or_editors_files() {
        let hash = |sources, features| kernels(sources, features).hash();
        let original = hash(&[("a/b.rs", "1\n2\n")], &["sm90-a"]);
        assert_eq!(original, hash(&[("a/b.rs", "1\r\n2\r\n"), ("a/.#b.rs", ""), ("b.rs~", "")], &["sm90-a"]));
        assert_ne!(original, hash(&[("a/b.rs", "1\n3\n")], &["sm90-a"]));
        assert_ne!(original, hash(&[("a/c.rs", "1\n2\n")], &["sm90-a"]));
        assert_ne!(original, hash(&[("a/b.rs", "1\n2\n")], &["sm80-a"]));
    }

    #[test]
    fn families_are_chosen_with_or_without_their_prefix() {
        let kernels = kernels(&[], &["nvptx", "emulator", "sm80-int4", "sm90-fp8-block", "sm90-int4"]);
        let choose = |names: &[&str]| {
            let families =
                kernels.families(&names.iter().map(|name| name.to_string()).collect::<Vec<_>>())?;
            anyhow::Ok(families.iter().map(|family| (family.name, family.target)).collect::<Vec<_>>())
        };
        assert_eq!(choose(&[]).unwrap().len(), 3);
        assert_eq!(choose(&["int4"]).unwrap(), [("sm80-int4", "sm_80"), ("sm90-int4", "sm_90a")]);
        assert_eq!(choose(&["sm90-fp8-block", "fp8-block"]).unwrap(), [("sm90-fp8-block", "sm_90a")]);
        let error = choose(&["int4", "nvptx"]).unwrap_err().to_string();
        assert!(error.contains("\"nvptx\"") && error.contains("sm80-int4, sm90-fp8-block"), "{error}");
    }

    #[test]
    fn a_copy_of_the_crate_loses_deleted_files() {
        let copy = tempfile::tempdir().unwrap();
        kernels(&[("lib.rs", ""), ("old/mod.rs", "")], &[]).write_crate(copy.path(), "").unwrap();
        kernels(&[("lib.rs", "")], &[]).write_crate(copy.path(), "").unwrap();
        let source = copy.path().join(SOURCE);
        assert_eq!(files::walk(&source).unwrap(), [source.join("lib.rs")]);
    }
}
