//! One safetensors file, mapped and checked.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;

use super::error::{CheckpointError, Result, suggest};
use super::tensor::StoredTensor;

/// The header's length comes first, as a little-endian u64.
pub(super) const LENGTH_BYTES: usize = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DOWNLOAD_AGAIN: &str = "the file is truncated; download it again";

/// A memory-mapped safetensors file. It must not be changed while it is open.
#[doc(hidden)]
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    tensors: BTreeMap<String, TensorInfo>,
}

impl TensorFile {
    /// Maps the file, and checks that its header describes its contents.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let map = map(path)?;
        let (header, data) = split(path, &map)?;
        let tensors = parse_header(path, header)?;
        check_extents(path, &tensors, data.len())?;
        Ok(Self { path: path.to_owned(), data_start: map.len() - data.len(), map, tensors })
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        self.get(name).ok_or_else(|| no_such_tensor(&self.path, name, self.names()))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn get(&self, name: &str) -> Option<StoredTensor<'_>> {
        let (name, info) = self.tensors.get_key_value(name)?;
        let (start, end) = info.data_offsets;
        let bytes = &self.map[self.data_start..][start..end];
        Some(StoredTensor { file: &self.path, name, dtype: info.dtype, shape: &info.shape, bytes })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }
}

pub(super) fn no_such_tensor<'a>(
    file: &Path,
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> CheckpointError {
    CheckpointError::not_found(file, format_args!("no such tensor; {}", suggest(name, known))).in_tensor(name)
}

/// Maps any file of a model, through symbolic links.
pub(super) fn map(path: &Path) -> Result<Mmap> {
    let failed = |error| CheckpointError::io(path, "read it", error);
    // Opening a pipe would wait for ever, so look first.
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(CheckpointError::malformed(path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(failed)?;
    // SAFETY: the mapping is read-only, and `Checkpoint::open` documents that the files must not change.
    let map = unsafe { Mmap::map(&file) }.map_err(failed)?;
    if map.starts_with(b"version https://git-lfs") {
        let cause = "it is a Git LFS pointer, not the file itself; run `git lfs pull` in the model's folder";
        return Err(CheckpointError::malformed(path, cause));
    }
    Ok(map)
}

/// The header and the data.
fn split<'a>(path: &Path, bytes: &'a [u8]) -> Result<(&'a [u8], &'a [u8])> {
    let malformed = |cause| Err(CheckpointError::malformed(path, cause));
    let Some((length, rest)) = bytes.split_first_chunk::<LENGTH_BYTES>() else {
        return malformed(format!("it has only {} bytes: {DOWNLOAD_AGAIN}", bytes.len()));
    };
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        let other_formats: [(&[u8], _); 2] =
            [(b"GGUF", "a GGUF file"), (b"PK\x03\x04", "a PyTorch or zip archive")];
        if let Some((_, name)) = other_formats.iter().find(|(magic, _)| bytes.starts_with(magic)) {
            let cause = format_args!("it is {name}, but must be safetensors");
            return Err(CheckpointError::unsupported(path, cause));
        }
        return malformed(format!(
            "its header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}: \
             it is damaged, or not a safetensors file"
        ));
    }
    match rest.split_at_checked(length as usize) {
        Some(parts) => Ok(parts),
        None => {
            malformed(format!("its header needs {length} bytes, but {} remain: {DOWNLOAD_AGAIN}", rest.len()))
        }
    }
}

/// Parses an entry at a time, because the `safetensors` crate's own errors do not name the tensor.
fn parse_header(path: &Path, header: &[u8]) -> Result<BTreeMap<String, TensorInfo>> {
    let mut entries: BTreeMap<String, &RawValue> = serde_json::from_slice(header).map_err(|error| {
        CheckpointError::malformed(
            path,
            format_args!("its header is not that of a safetensors file: {error}"),
        )
    })?;
    entries.remove("__metadata__");
    let parse = |(name, entry): (String, &RawValue)| match serde_json::from_str(entry.get()) {
        Ok(info) => Ok((name, info)),
        Err(error) => {
            Err(CheckpointError::malformed(path, format_args!("bad header entry: {error}")).in_tensor(&name))
        }
    };
    entries.into_iter().map(parse).collect()
}

/// The tensors must tile the data exactly, each with the size that its shape and type give.
fn check_extents(path: &Path, tensors: &BTreeMap<String, TensorInfo>, data_bytes: usize) -> Result<()> {
    let mut in_file_order: Vec<_> = tensors.iter().collect();
    in_file_order.sort_by_key(|(_, info)| info.data_offsets);
    let mut covered = 0;
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in in_file_order {
        let malformed = |cause| Err(CheckpointError::malformed(path, cause).in_tensor(name));
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        if bits.is_none() || bits != end.checked_sub(*start).and_then(|bytes| bytes.checked_mul(8)) {
            return malformed(format!("{dtype} of shape {shape:?} does not fill its bytes {start}..{end}"));
        }
        if *start != covered {
            return malformed(format!(
                "it starts at byte {start}, but the tensor before it ends at {covered}"
            ));
        }
        if *end > data_bytes {
            return malformed(format!("it ends {} bytes past the end: {DOWNLOAD_AGAIN}", end - data_bytes));
        }
        covered = *end;
    }
    if covered < data_bytes {
        let cause = format_args!("{} bytes follow the last tensor; download it again", data_bytes - covered);
        return Err(CheckpointError::malformed(path, cause));
    }
    Ok(())
}
