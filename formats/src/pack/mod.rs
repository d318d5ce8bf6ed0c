//! Packs logical weights into the arrays that [`lowbit_kernels::layout`] defines. They live in memory only.

mod codes;
mod columns;
mod records;

use lowbit_kernels::layout::{self, Channel, Record, TILE_ROWS};

use self::columns::Columns;
pub use self::columns::PADDING;
use crate::buffer::try_zeroed as zeroed;
use crate::{Error, Result, Weights};

const TILE: usize = TILE_ROWS as usize;

/// A layer, ready to upload.
#[derive(Debug, Clone, PartialEq)]
pub struct Packed {
    /// How `codes` are coded.
    pub format: layout::Codes,
    /// The form of `records`.
    pub record: Record,
    /// Experts; 1 for a plain layer.
    pub experts: u32,
    /// Whether up and gate are interleaved.
    pub gated: bool,
    /// Output channels.
    pub n: u32,
    /// The columns of the x that the kernel reads: the length of `gather` if there is one, or else K.
    pub k: u32,
    /// Row tiles of each expert.
    pub row_tiles: u32,
    /// Steps of each row tile.
    pub steps: u32,
    /// The weights.
    pub codes: Vec<u8>,
    /// Group or block scales; empty if `record.float_bytes` is zero.
    pub records: Vec<u8>,
    /// One for each packed row.
    pub channels: Vec<Channel>,
    /// The column of x for each packed column, or [`PADDING`] for a zero. `None` where x is used as it is.
    pub gather: Option<Vec<u32>>,
    /// The factor of each packed column.
    pub act_scale: Option<Vec<f32>>,
}

impl Packed {
    /// `channels`, to upload.
    pub fn channel_bytes(&self) -> &[u8] {
        // SAFETY: `Channel` is `repr(C)` and holds only f32, so it has no padding and every byte is initialised.
        unsafe { std::slice::from_raw_parts(self.channels.as_ptr().cast(), size_of_val(&self.channels[..])) }
    }
}

/// The coding that weights get. Plain weights have none.
pub fn format_of(weights: &Weights) -> Result<layout::Codes> {
    match weights {
        Weights::Int(weights) if weights.bits() == 4 => Ok(layout::Codes::Int4),
        Weights::Int(_) => Ok(layout::Codes::Int8),
        Weights::Ternary(_) => Ok(layout::Codes::Ternary),
        Weights::Fp8(_) => Ok(layout::Codes::Fp8),
        Weights::Sparse(_) => Ok(layout::Codes::SparseFp8),
        Weights::Plain(_) => {
            Err(Error::Invalid("these weights are not quantised; quantise them first".into()))
        }
    }
}

/// Packs one matrix, or one for each expert, with their gates if the layer is gated.
pub fn pack(up: &[Weights], gate: Option<&[Weights]>) -> Result<Packed> {
    crate::weights::check_layer(up, gate)?;
    let (first, gated) = (&up[0], gate.is_some());
    let format = format_of(first)?;
    let columns = Columns::of(first)?;
    let (n, k) = (first.n() as u32, columns.count as u32);
    let (row_tiles, steps) = (layout::row_tiles(n, gated), format.steps(k));

    let rows = packed_rows(up, gate, row_tiles as usize * TILE);
    let padded_k = steps * format.step_k();
    let (record, records, channels) = records::pack(&rows, &columns, padded_k)?;
    let codes = codes::pack(format, &rows, columns.gather.as_deref(), steps as usize)?;
    let act_scale = match first {
        Weights::Int(weights) => weights.act_scale().map(|factors| columns.arrange(factors)),
        _ => None,
    };
    let (experts, gather) = (up.len() as u32, columns.gather);
    Ok(Packed {
        format,
        record,
        experts,
        gated,
        n,
        k,
        row_tiles,
        steps,
        codes,
        records,
        channels,
        gather,
        act_scale,
    })
}

/// The logical row behind a packed row.
#[derive(Clone, Copy)]
struct Source<'a> {
    weights: &'a Weights,
    row: usize,
}

/// Every expert's packed rows. Padding has no source.
fn packed_rows<'a>(up: &'a [Weights], gate: Option<&'a [Weights]>, each: usize) -> Vec<Option<Source<'a>>> {
    let mut rows = vec![None; up.len() * each];
    for (expert, rows) in rows.chunks_mut(each).enumerate() {
        for row in 0..up[expert].n() {
            let source = |matrices: &'a [Weights]| Some(Source { weights: &matrices[expert], row });
            match gate {
                None => rows[row] = source(up),
                Some(gate) => {
                    rows[layout::gated_row(row as u32, false) as usize] = source(up);
                    rows[layout::gated_row(row as u32, true) as usize] = source(gate);
                }
            }
        }
    }
    rows
}
