//! Reads a header's fields in order. No length or count in the file is trusted.

use std::fmt::Display;
use std::path::Path;

use crate::checkpoint::error::{CheckpointError, Result};

pub(super) struct Cursor<'a> {
    pub path: &'a Path,
    /// What has not been read, to the end of the file.
    pub rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn malformed(&self, cause: impl Display) -> CheckpointError {
        CheckpointError::malformed(self.path, cause)
    }

    pub fn take(&mut self, bytes: u64, what: impl Display) -> Result<&'a [u8]> {
        let Some((taken, rest)) =
            usize::try_from(bytes).ok().and_then(|bytes| self.rest.split_at_checked(bytes))
        else {
            return Err(self.past_the_end(format_args!("{what} needs {bytes} bytes")));
        };
        self.rest = rest;
        Ok(taken)
    }

    pub fn bytes<const BYTES: usize>(&mut self, what: impl Display) -> Result<[u8; BYTES]> {
        self.take(BYTES as u64, what).map(|bytes| bytes.as_chunks().0[0])
    }

    pub fn u32(&mut self, what: impl Display) -> Result<u32> {
        self.bytes(what).map(u32::from_le_bytes)
    }

    pub fn u64(&mut self, what: impl Display) -> Result<u64> {
        self.bytes(what).map(u64::from_le_bytes)
    }

    /// A string's bytes, which need not be UTF-8.
    pub fn string(&mut self, what: impl Display + Copy) -> Result<&'a [u8]> {
        let length = self.u64(what)?;
        self.take(length, what)
    }

    /// The name of a key or a tensor.
    pub fn name(&mut self, what: impl Display + Copy) -> Result<&'a str> {
        /// Real names are under a quarter of this. It bounds the heap that a header can call for.
        const LONGEST: usize = 256;
        let bytes = self.string(what)?;
        if bytes.len() > LONGEST {
            return Err(
                self.malformed(format_args!("{what} has {} bytes, over the limit of {LONGEST}", bytes.len()))
            );
        }
        str::from_utf8(bytes).map_err(|_| self.malformed(format_args!("{what} is not UTF-8")))
    }

    /// A count of things that follow, each of at least `least_bytes`.
    pub fn count(&mut self, what: impl Display + Copy, least_bytes: usize, most: usize) -> Result<usize> {
        let count = self.u64(what)?;
        if count > (self.rest.len() / least_bytes) as u64 {
            return Err(self.past_the_end(format_args!("{what} is {count}")));
        }
        if count > most as u64 {
            return Err(self.malformed(format_args!("{what} is {count}, over the limit of {most}")));
        }
        Ok(count as usize)
    }

    fn past_the_end(&self, claim: impl Display) -> CheckpointError {
        self.malformed(format_args!(
            "{claim}, but only {} bytes remain: the GGUF file is truncated or damaged; download it again",
            self.rest.len()
        ))
    }
}
