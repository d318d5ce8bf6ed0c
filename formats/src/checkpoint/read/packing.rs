//! What the integer formats share: fields in 32-bit words, groups, and transposition.

use super::matrix::transpose;
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::{Codes, Groups, buffer};

/// A packed i32 as it lies in a file, where it need not be aligned.
pub(super) type Word = [u8; 4];

pub(super) fn words<'a>(tensor: &StoredTensor<'a>) -> &'a [Word] {
    tensor.bytes.as_chunks().0
}

/// The `index`th field of a word, from its lowest bit.
#[inline]
pub(super) fn field(word: u32, bits: u32, index: usize) -> u8 {
    (word >> (index as u32 * bits) & ((1 << bits) - 1)) as u8
}

pub(super) fn fields_per_word(bits: u32) -> usize {
    32 / bits as usize
}

pub(super) fn parse_bits(settings: &Section, keys: &[&str], supported: &[u32]) -> Result<u32> {
    let bits = settings.require(keys)?;
    if supported.contains(&bits) {
        return Ok(bits);
    }
    let names: Vec<_> = supported.iter().map(u32::to_string).collect();
    Err(settings.unsupported(keys[0], bits, &format!("{} bits", names.join(" and "))))
}

/// Reads a group size, of which -1 means per channel.
pub(super) fn parse_groups(settings: &Section, keys: &[&str]) -> Result<Option<Groups>> {
    match settings.get::<i32>(keys)? {
        None => Ok(None),
        Some(-1) => Ok(Some(Groups::PerChannel)),
        Some(size @ 1..) => Ok(Some(Groups::Size(size as usize))),
        Some(size) => {
            Err(settings.malformed(keys[0], format_args!("is {size}, but must be -1 or above zero")))
        }
    }
}

/// Why a table of scales or zero points must have a shape.
pub(super) fn describe(shape: [usize; 2], groups: &Groups) -> String {
    match groups {
        Groups::Size(size) => format!("{} in groups of {size}", super::Shape(shape)),
        _ => format!("{} in {} group(s)", super::Shape(shape), groups.count(shape[1])),
    }
}

/// The groups that the tensor `part` gives each column, or else the `natural` ones.
pub(super) fn groups(
    layer: &Layer,
    part: &str,
    shape: [usize; 2],
    natural: &Groups,
    act_order: bool,
) -> Result<Groups> {
    let count = natural.count(shape[1]);
    let stored = match act_order && count > 1 {
        true => Some(layer.required(part)?),
        false => layer.optional(part).filter(|stored| !stored.bytes.is_empty()),
    };
    let Some(tensor) = stored else { return Ok(natural.clone()) };
    let index = tensor.shaped(&[shape[1]], super::Shape(shape))?.integers()?;
    // Writers that have no act-order may leave the index as they allocated it.
    if [0, -1].iter().any(|placeholder| index.iter().all(|group| group == placeholder)) {
        return Ok(natural.clone());
    }
    let check = |(column, group): (usize, i64)| match u32::try_from(group) {
        Ok(group) if (group as usize) < count => Ok(group),
        _ => Err(tensor.malformed(format_args!(
            "the group index of column {column} is {group}, out of the range 0 to {}",
            count - 1
        ))),
    };
    Ok(Groups::Indexed { count, index: index.into_iter().enumerate().map(check).collect::<Result<_>>()? })
}

/// Codes from rows that are packed along K and padded to whole words.
pub(super) fn codes_from_words(bits: u32, [n, k]: [usize; 2], words: Vec<Word>) -> crate::Result<Codes> {
    let mut bytes = words.into_flattened();
    let (padded, exact) = (bytes.len() / n, (k * bits as usize).div_ceil(8));
    if exact < padded {
        (1..n).for_each(|row| bytes.copy_within(row * padded..row * padded + exact, row * exact));
        bytes.truncate(n * exact);
    }
    Codes::from_bytes(bits, [n, k], bytes)
}

/// `[N, groups]` zero points from GPTQ's and AWQ's `[groups, N / fields]` words.
pub(super) fn zero_points(
    stored: StoredTensor,
    bits: u32,
    shape: [usize; 2],
    groups: &Groups,
    read_field: impl Fn(u32, usize) -> u8,
) -> Result<Vec<u8>> {
    let ([n, k], per_word) = (shape, fields_per_word(bits));
    let (count, across) = (groups.count(k), n.div_ceil(per_word));
    let stored =
        stored.of_type(safetensors::Dtype::I32)?.shaped(&[count, across], describe(shape, groups))?;
    transpose(words(&stored), across)
        .and_then(|words| unpack_rows(&words, [n, count], bits, read_field))
        .map_err(|error| stored.refused(error))
}

/// A matrix of fields, from words that are packed down its columns.
pub(super) fn unpack_rows(
    words: &[Word],
    [rows, columns]: [usize; 2],
    bits: u32,
    read_field: impl Fn(u32, usize) -> u8,
) -> crate::Result<Vec<u8>> {
    let (per_word, mut fields) = (fields_per_word(bits), buffer::try_with_capacity(rows * columns)?);
    for row in 0..rows {
        let (words, index) = (&words[row / per_word * columns..][..columns], row % per_word);
        fields.extend(words.iter().map(|&word| read_field(u32::from_le_bytes(word), index)));
    }
    Ok(fields)
}

/// `[N, groups]` scales from GPTQ's and AWQ's `[groups, N]`.
pub(super) fn scales(stored: StoredTensor, shape: [usize; 2], groups: &Groups) -> Result<Vec<f32>> {
    let stored = stored.shaped(&[groups.count(shape[1]), shape[0]], describe(shape, groups))?;
    transpose(&stored.finite()?, shape[0]).map_err(|error| stored.refused(error))
}
