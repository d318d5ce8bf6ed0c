//! Which of the files beside a model's weights its quantised copy inherits.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::checkpoint::config::CONFIG_FILE;
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::folder::Folder;
use crate::checkpoint::json::Section;

const OTHER_RUNTIME: &str = "the unquantised weights, for another runtime";
const RUNTIME_FOLDERS: [&str; 5] = ["onnx", "openvino", "coreml", "metal", "gguf"];
const RUNTIME_ENDINGS: [&str; 7] = [".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite"];
const WEIGHT_STEMS: [&str; 6] =
    ["model", "pytorch_model", "consolidated", "tf_model", "flax_model", "openvino_model"];
const WEIGHT_ENDINGS: [&str; 6] = [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json"];

/// Each path is within the model's folder.
#[derive(Default)]
pub(super) struct Files {
    pub copied: Vec<PathBuf>,
    pub left_out: Vec<(PathBuf, &'static str)>,
}

impl Files {
    pub fn of(source: &Folder) -> Result<Self> {
        let (folder, mut files) = (&source.config.folder, Self::default());
        let is_whole = source.path.is_dir();
        // Without a config, the folder of a lone file is no model's.
        if !is_whole && source.config.model.is_none() {
            return Ok(files);
        }
        let within = |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
        let rewritten: BTreeSet<_> = source.shards.paths().map(within).chain([CONFIG_FILE.into()]).collect();
        let known: BTreeSet<_> = source.files().iter().map(|path| within(path)).collect();

        let mut entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.map_err(|error| {
                let path = error.path().unwrap_or(folder).to_owned();
                CheckpointError::io(&path, "list it", error.into())
            })?;
            let (name, is_folder) = (within(entry.path()), entry.file_type().is_dir());
            let reason = match by_name(&name) {
                _ if rewritten.contains(&name) => continue,
                Some(reason) => Some(reason),
                None if !is_whole && !known.contains(&name) => Some("only beside the file that was given"),
                None if is_folder => {
                    is_another_copy(source, entry.path()).then_some("another copy of the model")
                }
                None if entry.path().is_dir() => Some("a link to a folder"),
                None if !entry.path().is_file() => Some("not a regular file, or a link that leads nowhere"),
                None => None,
            };
            match reason {
                Some(reason) => files.left_out.push((name, reason)),
                None if is_folder => {}
                None => files.copied.push(name),
            }
            if is_folder && reason.is_some() {
                entries.skip_current_dir();
            }
        }
        Ok(files)
    }
}

/// Why a file or folder is left out, if its path within the model's folder shows that.
pub(super) fn by_name(path: &Path) -> Option<&'static str> {
    let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
    let (top, name) = (parts.first()?, parts.last()?);
    let ends = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let stem = name.split(['.', '-']).next()?;
    // Deeper down, such names are those of other modules, as in `2_Dense/model.safetensors`.
    let is_own = parts.len() == 1 || top == "original";
    if parts.iter().any(|part| part.starts_with('.')) {
        Some("hidden")
    } else if RUNTIME_FOLDERS.contains(&&**top) || ends(&RUNTIME_ENDINGS) {
        Some(OTHER_RUNTIME)
    } else if top.starts_with("checkpoint-") || (name.starts_with("optimizer") && ends(&WEIGHT_ENDINGS)) {
        Some("the state of a training run")
    } else if is_own && WEIGHT_STEMS.contains(&stem) && ends(&WEIGHT_ENDINGS) {
        Some("the unquantised weights, in another file")
    } else if is_own && ends(&[".safetensors", ".safetensors.index.json"]) && !name.starts_with("adapter_") {
        Some("tensors that a loader could take for the model's")
    } else {
        None
    }
}

/// Whether a subfolder holds an earlier output, or the same model once more.
fn is_another_copy(source: &Folder, folder: &Path) -> bool {
    let Ok(config) = Section::read(&folder.join(CONFIG_FILE)) else { return false };
    let model_type = config.entries.get("model_type").and_then(|name| name.as_str());
    config.entries.contains_key("quantization_config")
        || model_type.is_some_and(|name| source.config.is_one_of(&[name]))
}
