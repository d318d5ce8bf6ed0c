//! Finds a model's safetensors files, and its tensors among them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};

use super::error::{CheckpointError, Result};
use super::file::TensorFile;
use super::json::Section;
use super::tensor::StoredTensor;

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";

/// Every tensor of a model.
#[derive(Debug)]
pub(super) struct Shards {
    index: Option<PathBuf>,
    files: Vec<TensorFile>,
    /// Each tensor's place in `files`.
    homes: BTreeMap<String, usize>,
}

impl Shards {
    pub fn open(path: &Path) -> Result<Self> {
        let entry = if path.is_dir() { find_entry(path)? } else { path.to_owned() };
        let mut shards = Self { index: None, files: Vec::new(), homes: BTreeMap::new() };
        if is_index(&entry) {
            shards.add_indexed(&Section::read(&entry)?)?;
            shards.index = Some(entry);
        } else {
            shards.add(TensorFile::open(entry)?);
        }
        Ok(shards)
    }

    pub fn get(&self, name: &str) -> Option<StoredTensor<'_>> {
        self.files[*self.homes.get(name)?].get(name)
    }

    /// The tensors whose names start with `prefix`, by name.
    pub fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = StoredTensor<'a>> {
        starting_with(&self.homes, prefix).filter_map(|(name, &home)| self.files[home].get(name))
    }

    /// The index, if there is one, and the shards.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.index.as_deref().into_iter().chain(self.files.iter().map(TensorFile::path))
    }

    /// Takes tensors that the index omits too, so that a stale index cannot drop a bias unnoticed.
    fn add(&mut self, file: TensorFile) -> usize {
        let home = self.files.len();
        for name in file.names() {
            self.homes.entry(name.to_owned()).or_insert(home);
        }
        self.files.push(file);
        home
    }

    fn add_indexed(&mut self, index: &Section) -> Result<()> {
        let weight_map: BTreeMap<String, String> = index.require(&["weight_map"])?;
        let mut opened = BTreeMap::new();
        for (tensor, shard) in &weight_map {
            let path = shard_path(&index.file, shard).map_err(|error| error.in_tensor(tensor))?;
            let home = match opened.entry(shard) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(_) if !path.exists() => {
                    let cause = "the index puts it in this shard, which is missing; download the model again";
                    return Err(CheckpointError::not_found(&path, cause).in_tensor(tensor));
                }
                Entry::Vacant(entry) => *entry.insert(self.add(TensorFile::open(&path)?)),
            };
            if self.files[home].get(tensor).is_none() {
                let cause = "the index puts it in this shard, which lacks it; download both again";
                return Err(CheckpointError::malformed(&path, cause).in_tensor(tensor));
            }
            self.homes.insert(tensor.clone(), home);
        }
        Ok(())
    }
}

/// The entries whose keys start with `prefix`, in order.
pub(super) fn starting_with<'a, T>(
    map: &'a BTreeMap<String, T>,
    prefix: &str,
) -> impl Iterator<Item = (&'a str, &'a T)> {
    let from = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from.map(|(name, value)| (name.as_str(), value)).take_while(move |(name, _)| name.starts_with(prefix))
}

/// The files of a folder that are a model's by their names, and the shards of any index among them.
/// What cannot be read is passed over.
pub(super) fn model_files(folder: &Path) -> Vec<PathBuf> {
    const STARTS: [&str; 5] = ["model", "pytorch_model", "adapter_", "tokenizer", "consolidated"];
    const ENDS: [&str; 6] = [".json", ".model", ".jinja", ".tiktoken", "merges.txt", "vocab.txt"];
    let mut files = list(folder).unwrap_or_default();
    files.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        STARTS.iter().any(|start| name.starts_with(start)) || ENDS.iter().any(|end| name.ends_with(end))
    });
    let shards_of = |index: &PathBuf| {
        let weight_map = Section::read(index).and_then(|index| index.require(&["weight_map"]));
        let weight_map: BTreeMap<String, String> = weight_map.unwrap_or_default();
        weight_map.values().filter_map(|shard| shard_path(index, shard).ok()).collect::<Vec<_>>()
    };
    let shards: Vec<_> = files.iter().filter(|path| is_index(path)).flat_map(shards_of).collect();
    [files, shards].concat()
}

/// Judges the name alone: in Hugging Face's cache every file is a link that leads out of the folder.
fn shard_path(index: &Path, shard: &str) -> Result<PathBuf> {
    if Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(index.with_file_name(shard));
    }
    Err(CheckpointError::malformed(index, format_args!("its shard `{shard}` is outside the model's folder")))
}

fn is_index(path: &Path) -> bool {
    path.to_string_lossy().ends_with(".safetensors.index.json")
}

/// The entries of a folder, sorted, without hidden ones.
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed = |error| CheckpointError::io(folder, "list it", error);
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// The file to start from: the standard names in the order that `transformers` tries them, then the
/// only candidate under another name, as AutoGPTQ wrote.
pub(super) fn find_entry(folder: &Path) -> Result<PathBuf> {
    let standard = [SINGLE_FILE, INDEX_FILE].map(|name| folder.join(name));
    if let Some(path) = standard.into_iter().find(|path| path.symlink_metadata().is_ok()) {
        return Ok(path);
    }
    let is_tensors = |path: &Path| path.extension().is_some_and(|extension| extension == "safetensors");
    let (indexes, mut files): (Vec<_>, Vec<_>) = list(folder)?.into_iter().partition(|path| is_index(path));
    files.retain(|path| is_tensors(path));
    let is_shard =
        |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains("-of-0"));
    let cause = match (&indexes[..], &files[..]) {
        ([only], _) => return Ok(only.clone()),
        ([], [only]) if !is_shard(only) => return Ok(only.clone()),
        ([], []) if folder.join("snapshots").is_dir() => {
            "it is a repository in Hugging Face's cache; give one of the folders under `snapshots`".to_owned()
        }
        ([], []) => "it has no .safetensors file and no .gguf file; lowbit reads no other kind, such as .bin"
            .to_owned(),
        _ => format!(
            "it has neither {SINGLE_FILE} nor {INDEX_FILE}; download the index, or give one file's path"
        ),
    };
    Err(CheckpointError::not_found(folder, cause))
}
