//! The PTX of one family of kernels, in one file. It has no stable interface.
//!
//! An archive is two xz streams. The first is the index, with a line of `NAME FINGERPRINT BYTES` for each kernel.
//! The second is their texts in that order, with register numbers recoded so that like code reads alike.

mod registers;

use std::io::{Error, ErrorKind, Read, Result};

use lzma_rust2::XzReader;

/// How the name of an archive ends, after its family's.
pub const SUFFIX: &str = ".ptx.xz";

/// A kernel, unpacked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Its entry's name.
    pub name: String,
    /// What tuning files know this text by.
    pub fingerprint: String,
    /// A whole PTX module.
    pub text: String,
}

/// What the index says of a kernel.
#[derive(Debug)]
pub struct Listing {
    /// Its entry's name.
    pub name: String,
    /// What tuning files know its text by.
    pub fingerprint: String,
    /// The length of its recoded text.
    pub bytes: usize,
}

/// Reads only the index, which is quick.
pub fn list(archive: &[u8]) -> Result<Vec<Listing>> {
    parse_index(&decompress(archive, false)?)
}

/// One kernel's PTX. It decompresses the whole family, because the checksum comes last.
pub fn unpack(archive: &[u8], name: &str) -> Result<String> {
    let contents = decompress(archive, true)?;
    let found = split(archive, &contents)?.into_iter().find(|(listing, _)| listing.name == name);
    registers::restore(found.ok_or_else(|| invalid(format!("it has no kernel named {name}")))?.1)
}

/// Every kernel, in the order in which they were packed.
pub fn unpack_all(archive: &[u8]) -> Result<Vec<Kernel>> {
    let restore = |(Listing { name, fingerprint, .. }, recoded)| {
        Ok(Kernel { name, fingerprint, text: registers::restore(recoded)? })
    };
    split(archive, &decompress(archive, true)?)?.into_iter().map(restore).collect()
}

/// Makes an archive. Names and fingerprints must be single words.
#[cfg(feature = "pack")]
pub fn pack(kernels: &[Kernel]) -> Result<Vec<u8>> {
    let (mut index, mut texts) = (String::new(), String::new());
    for Kernel { name, fingerprint, text } in kernels {
        if [name, fingerprint].iter().any(|word| word.contains(char::is_whitespace)) {
            return Err(invalid(format!("{name:?} and {fingerprint:?} must be single words")));
        }
        let recoded = registers::recode(text).map_err(|error| invalid(format!("{name}: {error}")))?;
        index += &format!("{name} {fingerprint} {}\n", recoded.len());
        texts += &recoded;
    }
    Ok([compress(&index)?, compress(&texts)?].concat())
}

#[cfg(feature = "pack")]
fn compress(text: &str) -> Result<Vec<u8>> {
    use std::io::Write;

    let mut options = lzma_rust2::XzOptions::with_preset(6);
    // It should reach back over a whole family, but the library allocates this much to unpack a kernel.
    options.lzma_options.dict_size = text.len().clamp(1 << 12, 1 << 22) as u32;
    // PTX has no alignment.
    options.lzma_options.pb = 0;
    let mut writer = lzma_rust2::XzWriter::new(Vec::new(), options)?;
    writer.write_all(text.as_bytes())?;
    writer.finish()
}

fn decompress(archive: &[u8], past_the_index: bool) -> Result<String> {
    let mut text = String::new();
    XzReader::new(archive, past_the_index).read_to_string(&mut text)?;
    Ok(text)
}

fn parse_index(index: &str) -> Result<Vec<Listing>> {
    let parse = |line: &str| {
        let [name, fingerprint, bytes] = Vec::from_iter(line.split(' '))[..] else { return None };
        Some(Listing { name: name.into(), fingerprint: fingerprint.into(), bytes: bytes.parse().ok()? })
    };
    index.lines().map(|line| parse(line).ok_or_else(|| invalid("it does not begin with an index"))).collect()
}

/// Finds each kernel's recoded text in the archive's decompressed contents.
fn split<'a>(archive: &[u8], contents: &'a str) -> Result<Vec<(Listing, &'a str)>> {
    let mismatch = || invalid("its texts do not match its index");
    let index = decompress(archive, false)?;
    let mut rest = contents.strip_prefix(&index).ok_or_else(mismatch)?;
    let mut kernels = Vec::new();
    for listing in parse_index(&index)? {
        let (recoded, later) = rest.split_at_checked(listing.bytes).ok_or_else(mismatch)?;
        kernels.push((listing, recoded));
        rest = later;
    }
    if rest.is_empty() { Ok(kernels) } else { Err(mismatch()) }
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, reason.into())
}
