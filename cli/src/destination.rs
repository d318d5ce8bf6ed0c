//! The checks on `--output`. They go by a file's identity, so that no link or other spelling of a path evades them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use lowbit_formats::checkpoint::TensorFile;
use same_file::Handle;
use walkdir::WalkDir;

use crate::model::Model;

/// The folder that holds `path`.
fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn is_same(output: &Path, other: &Path) -> bool {
    // Comparing opens both, which would wait for ever on a pipe.
    let opens = |path: &Path| path.is_file() || path.is_dir();
    opens(output) && opens(other) && same_file::is_same_file(output, other).unwrap_or(false)
}

/// Checks that a file can be written at `output`, and that this replaces none of `inputs`.
pub fn check_file<'a>(output: &Path, inputs: impl IntoIterator<Item = (&'a Path, &'a str)>) -> Result<()> {
    let shown = output.display();
    let names_a_folder =
        output.to_string_lossy().ends_with(std::path::is_separator) || output.file_name().is_none();
    ensure!(
        output.is_file() || !(output.exists() || names_a_folder),
        "{shown} is not a regular file; give --output the name of a file to write"
    );
    if output.exists() {
        let identity =
            Handle::from_path(output).with_context(|| format!("{shown}: cannot tell what file it is"))?;
        // The new file would take the place of a link such as `/dev/stdout`.
        let mut streams = [Handle::stdin(), Handle::stdout(), Handle::stderr()].into_iter().flatten();
        ensure!(
            streams.all(|stream| stream != identity),
            "{shown} is a standard stream of this command; give --output another name"
        );
    }
    for (input, role) in inputs {
        ensure!(!is_same(output, input), "{shown} is {role}; give --output another name");
    }
    tempfile::tempfile_in(folder_of(output)).with_context(|| format!("{shown}: cannot write it"))?;
    Ok(())
}

/// Writing checks this again, but by then a model may have been fetched for nothing.
pub fn check_new_folder(output: &Path) -> Result<()> {
    let shown = output.display();
    ensure!(
        output.symlink_metadata().is_err(),
        "{shown} exists already, and lowbit never overwrites; give --output a new folder"
    );
    Ok(())
}

/// Checks that `output` is no file of the model, and would not become one.
pub fn check_apart_from(model: &Model, output: &Path) -> Result<()> {
    let folder = if model.path.is_dir() { &model.path } else { folder_of(&model.path) };
    let shown = output.display();
    let is_part = output.exists()
        && (model.checkpoint.files().iter().any(|file| is_same(output, file))
            || (!is_result(output) && lies_in_model(model, folder, output)));
    ensure!(!is_part, "{shown} is a file of the model; give --output another name");

    let name = output.file_name().unwrap_or_default().to_string_lossy();
    // Weights under an unusual name are found only while they are the folder's one file of tensors.
    let found_by_ending =
        model.path.is_dir() && !model.checkpoint.files().iter().any(|file| marks_the_weights(file));
    let would_be_read = name == "model.safetensors"
        || name.ends_with(".json")
        || (found_by_ending && name.ends_with(".safetensors"));
    ensure!(
        !(would_be_read && is_same(folder_of(output), folder)),
        "{shown} would be taken for a file of the model; give --output another name"
    );
    Ok(())
}

fn marks_the_weights(file: &Path) -> bool {
    file.ends_with("model.safetensors") || file.to_string_lossy().ends_with(".safetensors.index.json")
}

/// Whether an earlier `run` could have written it.
fn is_result(path: &Path) -> bool {
    TensorFile::open(path).is_ok_and(|file| file.tensor("y").is_ok())
}

/// Whether it is one of the files that come with the weights, such as a tokenizer, a licence or other weights.
fn lies_in_model(model: &Model, folder: &Path, output: &Path) -> bool {
    // A lone file's neighbours need not be the model's.
    if !model.path.is_dir() && !folder.join("config.json").exists() {
        return false;
    }
    // A file that was made to receive the output has the ending of tensors but holds none, or has no ending and
    // is empty.
    let is_placeholder = |path: &Path| match path.extension() {
        Some(ending) => ending == "safetensors" && TensorFile::open(path).is_err(),
        None => path.metadata().is_ok_and(|file| file.len() == 0),
    };
    let depth = if model.path.is_dir() { usize::MAX } else { 1 };
    let mut entries = WalkDir::new(folder).max_depth(depth).into_iter().flatten();
    entries.any(|entry| is_same(output, entry.path()) && !is_placeholder(entry.path()))
}
