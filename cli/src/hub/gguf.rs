//! Chooses one GGUF model from a repository, which usually has one for each quantisation.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use lowbit_formats::checkpoint::{gguf_parts, printable};

pub fn are_the_only_weights(files: &[String]) -> bool {
    let has = |ending: &str| files.iter().any(|file| file.ends_with(ending));
    has(".gguf") && !has(".safetensors")
}

/// The files of a snapshot and of its subfolders, where split models are often kept, named as the Hub lists them.
pub fn files_in(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| -> Vec<String> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    };
    let with_inner = |name: String| {
        let inner = Vec::from_iter(names(&folder.join(&name)).iter().map(|inner| format!("{name}/{inner}")));
        inner.into_iter().chain([name])
    };
    names(folder).into_iter().flat_map(with_inner).collect()
}

/// The parts of the only model, or of the only one whose name ends in `variant`.
pub fn choose(files: &[String], variant: Option<&str>) -> Result<Vec<String>> {
    // An `mmproj` file is the part of a multimodal model that sees or hears.
    let weights = files.iter().filter(|file| file.ends_with(".gguf") && !file.contains("mmproj"));
    let models: BTreeSet<Vec<String>> = weights.map(|file| gguf_parts(file)).collect();
    let matching = Vec::from_iter(
        models.iter().filter(|parts| variant.is_none_or(|variant| is_variant(parts, variant))),
    );
    let list = |models: Vec<&Vec<String>>| {
        printable(&Vec::from_iter(models.iter().map(|parts| stem(parts))).join(", "))
    };
    match (&matching[..], variant) {
        ([only], _) => Ok(only.to_vec()),
        ([], _) if models.is_empty() => bail!("it has no GGUF model"),
        ([], Some(variant)) => {
            bail!("no GGUF model's name ends in `{variant}`; there are {}", list(models.iter().collect()))
        }
        _ => bail!(
            "it has several GGUF models ({}); give the end of one's name, as in OWNER/NAME:Q4_K_M",
            list(matching)
        ),
    }
}

/// A model's name, without its folder, the numbers of its parts or `.gguf`.
fn stem(parts: &[String]) -> &str {
    let file = parts[0].rsplit('/').next().unwrap_or(&parts[0]);
    let name = file.strip_suffix(".gguf").unwrap_or(file);
    name.strip_suffix(&format!("-00001-of-{:05}", parts.len())).unwrap_or(name)
}

/// `F16` is not the end of `model-BF16`.
fn is_variant(parts: &[String], variant: &str) -> bool {
    let name = stem(parts).to_lowercase();
    name.strip_suffix(&variant.to_lowercase()).is_some_and(|rest| !rest.ends_with(char::is_alphanumeric))
}
