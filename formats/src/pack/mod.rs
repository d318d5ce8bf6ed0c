//! Packs logical weights into the arrays that [`lowbit_kernels::layout`] defines. They live in memory only.

mod codes;
mod columns;
mod records;

use lowbit_kernels::layout::{self, Channel, Format, Record, TILE_ROWS};

use self::columns::Columns;
pub use self::columns::PADDING;
use crate::format::Pack;
use crate::{Error, Int8Scaling, Result, Weights, buffer};

const TILE: usize = TILE_ROWS as usize;

/// A layer, ready to upload.
#[derive(Debug, Clone, PartialEq)]
pub struct Packed {
    /// How `codes` are coded, and what they multiply.
    pub format: Format,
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
    /// How x is scaled, where it becomes int8 by a rule other than BitNet's.
    pub int8_x: Option<Int8Scaling>,
}

impl Packed {
    /// `channels`, to upload.
    pub fn channel_bytes(&self) -> &[u8] {
        // SAFETY: `Channel` is `repr(C)` and holds only f32, so it has no padding and every byte is initialised.
        unsafe { std::slice::from_raw_parts(self.channels.as_ptr().cast(), size_of_val(&self.channels[..])) }
    }
}

/// The format that weights are packed in. Those that only the CPU runs have none.
pub fn format_of(weights: &Weights) -> Result<Format> {
    packer(weights).map(|_| weights.format())
}

fn packer(weights: &Weights) -> Result<&dyn Pack> {
    weights.inner().packer().map_err(|obstacle| {
        let name = weights.format_name();
        Error::Invalid(format!("only the CPU device runs these {name} weights, since {obstacle}"))
    })
}

/// Packs one matrix, or one for each expert, with their gates if the layer is gated.
pub fn pack(up: &[Weights], gate: Option<&[Weights]>) -> Result<Packed> {
    crate::weights::check_layer(up, gate)?;
    let first = &up[0];
    let description = first.describe();
    let format = description.format;
    if let Some(other) = up.iter().chain(gate.unwrap_or_default()).find(|other| other.format() != format) {
        let names = [format, other.format()].map(|format| format.name.to_lowercase());
        return Err(Error::Invalid(format!(
            "on a GPU, up and gate must match to be fused, but they are {} and {}; run them as two layers",
            names[0], names[1]
        )));
    }
    let columns = Columns::of(first.k(), packer(first)?.record_groups(), format)?;
    let (n, k) = (first.n() as u32, columns.count as u32);
    let gated = gate.is_some();
    let row_tiles = layout::row_tiles(n, gated);
    let steps = format.steps(k);

    let rows = packed_rows(up, gate, row_tiles as usize * TILE)?;
    let (record, records, channels) = records::pack(&description, &rows, &columns, steps * format.step_k())?;
    let plan = codes::Plan {
        format,
        k: first.k(),
        gather: columns.gather.as_deref(),
        flipped_bits: packer(first)?.flipped_bits(),
    };
    let codes = plan.pack(&rows, steps as usize)?;
    let act_scale = description.act_scale.map(|factors| columns.arrange(factors));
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
        int8_x: description.int8_x,
    })
}

/// The logical row behind a packed row.
#[derive(Clone, Copy)]
struct Source<'a> {
    matrix: &'a dyn Pack,
    row: usize,
    bias: f32,
}

/// Every expert's packed rows. Padding has no source.
fn packed_rows<'a>(
    up: &'a [Weights],
    gate: Option<&'a [Weights]>,
    each: usize,
) -> Result<Vec<Option<Source<'a>>>> {
    let mut rows = buffer::try_filled(None, up.len() * each)?;
    for (expert, rows) in rows.chunks_mut(each).enumerate() {
        match gate {
            None => place_rows(&up[expert], rows, |row| row)?,
            Some(gate) => {
                place_rows(&up[expert], rows, |row| layout::gated_row(row, false))?;
                place_rows(&gate[expert], rows, |row| layout::gated_row(row, true))?;
            }
        }
    }
    Ok(rows)
}

fn place_rows<'a>(
    weights: &'a Weights,
    rows: &mut [Option<Source<'a>>],
    place: impl Fn(u32) -> u32,
) -> Result<()> {
    let matrix = packer(weights)?;
    for row in 0..weights.n() {
        let bias = weights.bias().map_or(0.0, |bias| bias[row]);
        rows[place(row as u32) as usize] = Some(Source { matrix, row, bias });
    }
    Ok(())
}
