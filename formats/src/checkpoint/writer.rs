//! Writes a safetensors file a tensor at a time, in any order.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::error::Result;
use super::file::LENGTH_BYTES;
use super::output::Staging;

/// A tensor that a file will hold.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Slot {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// A file whose header is written, and whose tensors are awaited.
pub(super) struct TensorWriter {
    file: File,
    header: Metadata,
    data_start: usize,
}

impl TensorWriter {
    pub fn new(mut file: File, mut slots: Vec<Slot>) -> io::Result<Self> {
        // Widest first, so that every tensor is aligned, as PyTorch's loader needs.
        slots.sort_by_key(|slot| std::cmp::Reverse(slot.dtype.bitsize()));
        let mut end = 0;
        let place = |slot: Slot| {
            let start = end;
            end += slot.bytes();
            (slot.name, TensorInfo { dtype: slot.dtype, shape: slot.shape, data_offsets: (start, end) })
        };
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let header =
            Metadata::new(Some(notes), slots.into_iter().map(place).collect()).map_err(io::Error::other)?;
        let mut text = serde_json::to_vec(&header)?;
        text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
        file.write_all(&(text.len() as u64).to_le_bytes())?;
        file.write_all(&text)?;
        Ok(Self { file, header, data_start: LENGTH_BYTES + text.len() })
    }

    /// Writes a tensor whose bytes are `parts`, one after another.
    pub fn write(&mut self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        match self.header.info(name).map(|info| info.data_offsets) {
            Some((start, end)) if end - start == length => {
                self.file.seek(SeekFrom::Start((self.data_start + start) as u64))?;
                parts.iter().try_for_each(|part| self.file.write_all(part))
            }
            _ => Err(io::Error::other(format!("the header has no place for {length} bytes of `{name}`"))),
        }
    }
}

/// Writes a file of one tensor. It replaces an older file only once it is complete.
#[doc(hidden)]
pub fn write_tensor(
    path: impl AsRef<Path>,
    name: &str,
    dtype: Dtype,
    shape: &[usize],
    bytes: &[u8],
) -> Result<()> {
    const STAGED: &str = "tensor";
    let mut staging = Staging::new(path.as_ref());
    let slot = Slot { name: name.to_owned(), dtype, shape: shape.to_vec() };
    let written =
        staging.create(STAGED).and_then(|file| TensorWriter::new(file, vec![slot])?.write(name, &[bytes]));
    written.map_err(|error| staging.failed(error))?;
    staging.publish_file(STAGED)
}
