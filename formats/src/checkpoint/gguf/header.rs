//! One GGUF file, mapped and checked.
//!
//! The parsers on offer refuse a whole file for one tensor of an unknown type, or hold the tokenizer in memory.

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::cursor::Cursor;
use super::keys::Keys;
use super::types::{self, Type};
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::file;

pub(super) const MAGIC: &[u8; 4] = b"GGUF";

/// Far beyond any real model. With the limit on a name, these bound the heap that a header can call for.
pub(super) const MOST_TENSORS: usize = 1 << 16;
const MOST_KEYS: usize = 1 << 14;
const MOST_AXES: u32 = 4;
/// A name's length, a rank, a type and an offset; and a name's length, a type and a byte.
const LEAST_ENTRY_BYTES: usize = 24;
const LEAST_KEY_BYTES: usize = 13;
const DEFAULT_ALIGNMENT: usize = 32;

#[derive(Debug)]
pub(super) struct GgufFile {
    pub path: PathBuf,
    pub keys: Keys,
    pub entries: Vec<Entry>,
    map: Mmap,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub name: String,
    /// Outermost first, unlike the file's.
    pub shape: Vec<usize>,
    /// The same, with a row's bytes for its weights.
    pub shape_in_bytes: Vec<usize>,
    pub type_id: u32,
    /// `None` for a type that lowbit does not read. Its size is then unknown too, and counts as nothing.
    pub kind: Option<&'static Type>,
    /// Within the data, and once that has been found, within the file.
    extent: Range<usize>,
}

impl GgufFile {
    pub fn open(path: &Path) -> Result<Self> {
        let map = file::map(path)?;
        let mut cursor = Cursor { path, rest: &map };
        if cursor.bytes("the signature")? != *MAGIC {
            return Err(cursor.malformed("it does not start with `GGUF`: it is damaged, or not a GGUF file"));
        }
        let version = cursor.u32("the version")?;
        if !matches!(version, 2 | 3) {
            let order = if matches!(version.swap_bytes(), 1..=3) { ", so it is big-endian" } else { "" };
            let cause =
                format_args!("its GGUF version is {version}{order}; lowbit reads 2 and 3, little-endian");
            return Err(CheckpointError::unsupported(path, cause));
        }
        let tensor_count = cursor.count("the number of tensors", LEAST_ENTRY_BYTES, MOST_TENSORS)?;
        let key_count = cursor.count("the number of keys", LEAST_KEY_BYTES, MOST_KEYS)?;
        let keys = Keys::read(&mut cursor, key_count)?;
        let mut entries =
            (0..tensor_count).map(|number| Entry::read(&mut cursor, number)).collect::<Result<Vec<_>>>()?;

        let alignment = keys.size("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() || u32::try_from(alignment).is_err() {
            return Err(keys.malformed(
                "general.alignment",
                format_args!("is {alignment}, but must be a 32-bit power of two"),
            ));
        }
        let data_start = (map.len() - cursor.rest.len()).next_multiple_of(alignment);
        place(path, &mut entries, data_start..map.len(), alignment)?;
        Ok(Self { path: path.to_owned(), keys, entries, map })
    }

    pub fn bytes_of(&self, entry: &Entry) -> &[u8] {
        &self.map[entry.extent.clone()]
    }
}

impl Entry {
    fn read(cursor: &mut Cursor, number: usize) -> Result<Self> {
        let name = cursor.name(format_args!("the name of tensor {number}"))?;
        Self::read_named(cursor, name).map_err(|error| error.in_tensor(name))
    }

    fn read_named(cursor: &mut Cursor, name: &str) -> Result<Self> {
        let rank = cursor.u32("its rank")?;
        if rank > MOST_AXES {
            return Err(
                cursor.malformed(format_args!("it has {rank} dimensions, over the limit of {MOST_AXES}"))
            );
        }
        let mut sizes = (0..rank).map(|_| cursor.u64("its shape")).collect::<Result<Vec<_>>>()?;
        sizes.reverse();
        let (type_id, offset) = (cursor.u32("its type")?, cursor.u64("its offset")?);

        // With room for the widest type, and whatever a size of zero hides, no later product can overflow.
        let bound = sizes
            .iter()
            .try_fold(size_of::<f32>(), |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
        let Some(start) = usize::try_from(offset)
            .ok()
            .filter(|start| bound.is_some_and(|bytes| start.checked_add(bytes).is_some()))
        else {
            return Err(cursor.malformed(format_args!(
                "its shape {sizes:?} and offset {offset} lie past the end of any file"
            )));
        };
        let shape: Vec<usize> = sizes.into_iter().map(|size| size as usize).collect();
        let (kind, mut shape_in_bytes) = (types::with_id(type_id), Vec::new());
        if let Some(Type { name, block_weights, block_bytes, .. }) = kind {
            let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
            if !columns.is_multiple_of(*block_weights) {
                return Err(cursor.malformed(format_args!(
                    "its rows have {columns} weights, but {name} stores them in whole blocks of {block_weights}"
                )));
            }
            shape_in_bytes = [outer, &[columns / block_weights * block_bytes]].concat();
        }
        let bytes = kind.map_or(0, |_| shape_in_bytes.iter().product());
        Ok(Self { name: name.to_owned(), shape, shape_in_bytes, type_id, kind, extent: start..start + bytes })
    }
}

/// Checks that the tensors lie apart within the data, and counts their extents from the start of the file.
fn place(path: &Path, entries: &mut [Entry], data: Range<usize>, alignment: usize) -> Result<()> {
    entries.sort_by_key(|entry| (entry.extent.start, entry.extent.end));
    let mut covered = 0;
    for Entry { name, extent, .. } in entries {
        let malformed = |cause| Err(CheckpointError::malformed(path, cause).in_tensor(name));
        let Range { start, end } = *extent;
        if data.start.saturating_add(end) > data.end {
            return malformed(format!(
                "its offset is {start} and it ends {} bytes past the end: the GGUF file is truncated or damaged; \
                 download it again",
                data.start.saturating_add(end) - data.end
            ));
        }
        if !start.is_multiple_of(alignment) {
            return malformed(format!(
                "its offset is {start}, but must be a multiple of the alignment, {alignment}"
            ));
        }
        if start < covered {
            return malformed(format!("its offset is {start}, but the tensor before it ends at {covered}"));
        }
        covered = end;
        *extent = data.start + start..data.start + end;
    }
    Ok(())
}
