//! Logical weights as one run of bytes and back, without loss, for hosts that save a model in their own files.
//!
//! The bytes are a tag, and then fields that each begin with their length as a little-endian u64. A field is JSON
//! settings or a little-endian array. Reading goes through the constructors, so it checks all that they check.

mod block;
mod layer;

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, buffer};

/// A change of layout needs a new number here, and a reader for the old one.
pub(crate) const LAYER_TAG: &[u8] = b"lowbit layer 1\n";
pub(crate) const BLOCK_TAG: &[u8] = b"lowbit block 1\n";

const _: () = assert!(cfg!(target_endian = "little"), "arrays are saved as they lie in memory");

struct Writer(Vec<u8>);

impl Writer {
    fn array<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let needed = size_of::<u64>() + bytes.len();
        if self.0.try_reserve(needed).is_err() {
            // This asks for no more than is needed, and words the error.
            let mut exact = buffer::try_with_capacity(self.0.len() + needed)?;
            exact.extend_from_slice(&self.0);
            self.0 = exact;
        }
        self.0.extend((bytes.len() as u64).to_le_bytes());
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    /// No array that is present is empty, so that stands for none.
    fn optional<T: Pod>(&mut self, values: Option<&[T]>) -> Result<()> {
        self.array(values.unwrap_or_default())
    }

    fn settings(&mut self, settings: &impl Serialize) -> Result<()> {
        self.array(&serde_json::to_vec(settings).map_err(|error| Error::Invalid(error.to_string()))?)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Runs `read` on what follows the tag, all of which it must use.
    fn whole<T>(bytes: &'a [u8], tag: &[u8], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Some(rest) = bytes.strip_prefix(tag) else {
            let tag = tag.trim_ascii().escape_ascii();
            return Err(damaged(format_args!("they do not begin with `{tag}`")));
        };
        let mut reader = Self(rest);
        let value = read(&mut reader)?;
        match reader.0.len() {
            0 => Ok(value),
            spare => Err(damaged(format_args!("{spare} bytes follow their end"))),
        }
    }

    fn field(&mut self) -> Result<&'a [u8]> {
        let split = self.0.split_first_chunk().and_then(|(length, rest)| {
            rest.split_at_checked(usize::try_from(u64::from_le_bytes(*length)).ok()?)
        });
        let (field, rest) = split.ok_or_else(|| damaged("they are truncated"))?;
        self.0 = rest;
        Ok(field)
    }

    fn array<T: Pod + Send>(&mut self) -> Result<Vec<T>> {
        let bytes = self.field()?;
        if !bytes.len().is_multiple_of(size_of::<T>()) {
            return Err(damaged("an array ends inside an element"));
        }
        let mut values = buffer::try_zeroed(bytes.len() / size_of::<T>())?;
        bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
        Ok(values)
    }

    fn optional<T: Pod + Send>(&mut self) -> Result<Option<Vec<T>>> {
        Ok(Some(self.array()?).filter(|values| !values.is_empty()))
    }

    fn settings<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_slice(self.field()?).map_err(damaged)
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("these bytes are damaged, or are not weights that this lowbit saves: {cause}"))
}
