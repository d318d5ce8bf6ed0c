//! Finds the files of a GGUF model: `NAME.gguf`, or `NAME-00001-of-00003.gguf` and its fellows.

use std::path::{Path, PathBuf};

use super::header::{GgufFile, MAGIC, MOST_TENSORS};
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::{file, shards};

const COUNT: &str = "split.count";
const NUMBER: &str = "split.no";
const TENSORS: &str = "split.tensors.count";

/// The names of all the files of the model that the file `name` is a part of, in order. For a name that is not a
/// split's, that is itself alone.
#[doc(hidden)]
pub fn gguf_parts(name: &str) -> Vec<String> {
    match stem_and_count(name) {
        Some((stem, count)) => {
            (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

fn stem_and_count(name: &str) -> Option<(&str, usize)> {
    let five_digits = |text: &str| {
        text.parse::<usize>().ok().filter(|&value| format!("{value:05}") == text && text.len() == 5)
    };
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let count = five_digits(count)?;
    (1..=count).contains(&five_digits(number)?).then_some((stem, count))
}

/// The GGUF file that `path` stands for, if any: itself, or in a folder with no model in safetensors, the only
/// model's.
pub(in crate::checkpoint) fn entry_file(path: &Path) -> Result<Option<PathBuf>> {
    let has_ending = |path: &Path, ending: &str| path.to_string_lossy().to_lowercase().ends_with(ending);
    if !path.is_dir() {
        // Some tools keep their models under a hash, with no ending.
        let is_gguf =
            has_ending(path, ".gguf") || file::map(path).is_ok_and(|bytes| bytes.starts_with(MAGIC));
        return Ok(is_gguf.then(|| path.to_owned()));
    }
    // The reader of safetensors reports a folder that cannot be listed.
    let mut files = shards::list(path).unwrap_or_default();
    let is_shard = |file: &PathBuf| has_ending(file, ".safetensors") && name_of(file).contains("-of-0");
    if shards::find_entry(path).is_ok() || files.iter().any(is_shard) {
        return Ok(None);
    }
    files.retain(|file| has_ending(file, ".gguf"));
    files.dedup_by_key(|file| {
        let name = name_of(file);
        stem_and_count(&name).map_or((name.clone(), 1), |(stem, count)| (stem.to_owned(), count))
    });
    if files.len() > 1 {
        let names = Vec::from_iter(files.iter().map(|file| name_of(file))).join(", ");
        let cause = format_args!("it has several GGUF models ({names}); give one file's path");
        return Err(CheckpointError::not_found(path, cause));
    }
    Ok(files.pop())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Every file of the model that `path` is any part of.
pub(super) fn open_all(path: &Path) -> Result<Vec<GgufFile>> {
    let given = GgufFile::open(path)?;
    // A file that was merged from parts has a count of 0.
    let count = given.keys.size(COUNT)?.unwrap_or(0);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let names = gguf_parts(&name_of(path));
    if names.len() != count {
        let cause = format_args!(
            "is {count}, but the file's name does not end as in `-00001-of-{count:05}.gguf`, so the other parts cannot \
             be found"
        );
        return Err(given.keys.malformed(COUNT, cause));
    }
    let tensors = given.keys.required_size(TENSORS)?;
    let (mut files, mut found) = (Vec::<GgufFile>::new(), 0);
    for (number, name) in names.iter().enumerate() {
        let part = path.with_file_name(name);
        if !part.exists() {
            let cause = format_args!(
                "it is part {} of {count} of a split GGUF model, and is missing; download it",
                number + 1
            );
            return Err(CheckpointError::not_found(&part, cause));
        }
        let mut file = GgufFile::open(&part)?;
        for (key, expected) in [(NUMBER, number), (COUNT, count), (TENSORS, tensors)] {
            let actual = file.keys.required_size(key)?;
            if actual != expected {
                let cause = format_args!(
                    "is {actual}, but must be {expected}: the file is not this part of this model"
                );
                return Err(file.keys.malformed(key, cause));
            }
        }
        found += file.entries.len();
        if found > MOST_TENSORS {
            return Err(CheckpointError::malformed(
                &part,
                format_args!("the model has over {MOST_TENSORS} tensors"),
            ));
        }
        if number > 0 {
            file.keys.clear();
        }
        files.push(file);
    }
    if found != tensors {
        return Err(given
            .keys
            .malformed(TENSORS, format_args!("is {tensors}, but the {count} parts hold {found} tensors")));
    }
    Ok(files)
}
