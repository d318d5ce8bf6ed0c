//! Moves each row's codes to their places in its row tile.
//!
//! The layout keeps short runs of columns together, so a row moves in pieces, and the place of each piece is
//! looked up in a table made from the layout's own functions.

use lowbit_kernels::layout::{
    Format, Input, Order, SPARSE_KEPT_BYTES, Scaling, TILE_ROWS, sparse_metadata_bit, spread_e2m1,
};
use rayon::prelude::*;

use super::{Source, TILE};
use crate::format::unpack;
use crate::{Error, Result, buffer, threads};

/// The swizzles move 16 bytes at a time.
const SWIZZLED: usize = 16;
/// A thread's word of sparse metadata.
const METADATA: usize = 4;
/// Positions 0 and 1, twice. Zero would not be valid metadata.
const METADATA_PADDING: u8 = 0x44;

/// A thread's registers hold the codes of two rows that are this far apart.
const PAIR_GAP: usize = 8;
/// The threads that share a pair of rows. They take its registers in turn.
const QUAD: usize = 4;
/// The bytes of a register.
const REGISTER: usize = 4;

/// The bit, within a step, of each piece of each row.
struct Places {
    bits: Vec<u32>,
    per_row: usize,
}

impl Places {
    fn new(columns: u32, piece: usize, bit: impl Fn(u32, u32) -> u32) -> Self {
        let pieces =
            (0..TILE_ROWS).flat_map(|row| (0..columns).step_by(piece).map(move |column| (row, column)));
        Self {
            bits: pieces.map(|(row, column)| bit(row, column)).collect(),
            per_row: columns as usize / piece,
        }
    }

    fn row(&self, row: usize) -> &[u32] {
        &self.bits[row * self.per_row..][..self.per_row]
    }
}

/// What all of a layer's rows have in common.
pub(super) struct Plan<'a> {
    pub format: Format,
    /// The logical columns.
    pub k: usize,
    pub gather: Option<&'a [u32]>,
    pub flipped_bits: u8,
}

impl Plan<'_> {
    pub fn pack(&self, rows: &[Option<Source>], steps: usize) -> Result<Vec<u8>> {
        let format = self.format;
        let places = |columns, piece| Places::new(columns, piece, |row, column| format.bit(row, column));
        let swizzled_columns = 8 * SWIZZLED / format.coding.bits as usize;
        match format.coding.order {
            Order::Matrices => {
                let places = places(format.step_k(), swizzled_columns);
                self.each_tile(rows, steps, |tile, rows| tile.copy_adjusted(rows, self.flipped_bits, &places))
            }
            Order::Fragments => {
                let places = places(format.step_k(), REGISTER / format.x.bytes() as usize);
                let pack_tile = self.fragment_packer()?;
                self.each_tile(rows, steps, |tile, rows| {
                    pack_tile(self, tile, rows, &places);
                    if format.scaling == Scaling::BlockPairs {
                        tile.spread_e2m1();
                    }
                })
            }
            Order::Rows => {
                let places = places(format.step_k(), swizzled_columns);
                self.each_tile(rows, steps, |tile, rows| tile.copy_codes(rows, &places))
            }
            Order::SparseRows => {
                let places = places(format.step_k() / 2, swizzled_columns);
                let metadata = Places::new(format.step_k(), 8 * METADATA, sparse_metadata_bit);
                self.each_tile(rows, steps, |tile, rows| {
                    tile.copy_codes(rows, &places);
                    tile.copy_metadata(rows, self.k.div_ceil(4), &metadata);
                })
            }
        }
    }

    fn each_tile(
        &self,
        rows: &[Option<Source>],
        steps: usize,
        pack_tile: impl Fn(&mut Tile, &[Option<Source>]) + Sync,
    ) -> Result<Vec<u8>> {
        let step_bytes = self.format.step_bytes() as usize;
        let (used, pitch) = (steps * step_bytes, self.format.tile_bytes(steps as u32) as usize);
        let mut codes = buffer::try_zeroed(rows.len() / TILE * pitch)?;
        let tiles = codes.par_chunks_mut(pitch).map(|tile| &mut tile[..used]).zip(rows.par_chunks(TILE));
        threads::run(|| tiles.for_each(|(bytes, rows)| pack_tile(&mut Tile { bytes, step_bytes }, rows)));
        Ok(codes)
    }

    /// `pack_fragments`, compiled for the width of x and of a code.
    fn fragment_packer(&self) -> Result<FragmentPacker> {
        let bits = self.format.coding.bits;
        match self.format.x {
            Input::Half if bits == 8 => Ok(pack_fragments::<2, 1>),
            Input::Half if bits == 4 => Ok(pack_fragments::<2, 2>),
            Input::Quantized(_) if bits == 2 => Ok(pack_fragments::<1, 2>),
            Input::Quantized(_) if bits == 4 => Ok(pack_fragments::<1, 1>),
            x @ (Input::Half | Input::Quantized(_)) => Err(Error::Invalid(format!(
                "there is no packer of {bits}-bit codes for {}-byte x",
                x.bytes()
            ))),
        }
    }

    /// Writes a row's codes, one to a byte, over the start of `line`. Padding is zero once it is flipped.
    fn read_codes(&self, source: Option<Source>, place: usize, line: &mut [u8]) {
        match source {
            Some(Source { matrix, row, .. }) => {
                unpack(self.format.coding.bits, matrix.row_codes(row).codes, &mut line[..self.k]);
                matrix.adjust_codes(row, place as u32, &mut line[..self.k]);
            }
            None => line.fill(self.flipped_bits),
        }
    }
}

type FragmentPacker = fn(&Plan, &mut Tile, &[Option<Source>], &Places);

/// Takes the two rows that share words together, so that each word is written once. An element of x has `LANE`
/// bytes, and a word holds `SHARED` registers of each row.
fn pack_fragments<const LANE: usize, const SHARED: usize>(
    plan: &Plan,
    tile: &mut Tile,
    rows: &[Option<Source>],
    places: &Places,
) {
    let columns = tile.bytes.len() / tile.step_bytes * plan.format.step_k() as usize;
    let flipped = plan.flipped_bits;
    let mut lines = [vec![flipped; columns], vec![flipped; columns]];
    let mut lanes = vec![0; columns * LANE];
    let mut gathered = plan.gather.map(|gather| (gather, lanes.clone()));
    for upper in (0..TILE).filter(|row| row & PAIR_GAP == 0) {
        plan.read_codes(rows[upper], upper, &mut lines[0]);
        plan.read_codes(rows[upper + PAIR_GAP], upper + PAIR_GAP, &mut lines[1]);
        let shift = places.row(upper + PAIR_GAP)[0] % u32::BITS;
        join::<LANE>(&lines, &mut lanes, |upper, lower| {
            let lane = u16::from(upper ^ flipped) | u16::from(lower ^ flipped) << shift;
            std::array::from_fn(|byte| lane.to_le_bytes()[byte])
        });
        let lanes = match &mut gathered {
            Some((gather, out)) => {
                gather_lanes::<LANE>(&lanes, gather, out);
                out
            }
            None => &lanes,
        };
        tile.merge::<SHARED>(lanes, places.row(upper));
    }
}

/// Joins two rows' codes, column by column, into lanes as wide as an element of x.
fn join<const LANE: usize>(
    [upper, lower]: &[Vec<u8>; 2],
    out: &mut [u8],
    lane: impl Fn(u8, u8) -> [u8; LANE],
) {
    for (out, (&upper, &lower)) in out.as_chunks_mut().0.iter_mut().zip(upper.iter().zip(lower)) {
        *out = lane(upper, lower);
    }
}

/// Puts lanes in packed order.
fn gather_lanes<const LANE: usize>(logical: &[u8], gather: &[u32], out: &mut [u8]) {
    let logical = logical.as_chunks::<LANE>().0;
    for (out, &column) in out.as_chunks_mut().0.iter_mut().zip(gather) {
        *out = logical.get(column as usize).copied().unwrap_or([0; LANE]);
    }
}

struct Tile<'a> {
    bytes: &'a mut [u8],
    step_bytes: usize,
}

impl Tile<'_> {
    fn steps(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.bytes.chunks_exact_mut(self.step_bytes)
    }

    fn spread_e2m1(&mut self) {
        for word in self.bytes.as_chunks_mut().0 {
            *word = spread_e2m1(u32::from_le_bytes(*word)).to_le_bytes();
        }
    }

    fn copy_codes(&mut self, rows: &[Option<Source>], places: &Places) {
        for (at, source) in rows.iter().enumerate() {
            let Some(Source { matrix, row, .. }) = *source else { continue };
            self.copy::<SWIZZLED>(matrix.row_codes(row).codes, places.row(at));
        }
    }

    /// The same for codes that their format changes first. They are never gathered.
    fn copy_adjusted(&mut self, rows: &[Option<Source>], flipped_bits: u8, places: &Places) {
        let mut line = Vec::new();
        for (at, source) in rows.iter().enumerate() {
            let Some(Source { matrix, row, .. }) = *source else { continue };
            line.clear();
            line.extend(matrix.row_codes(row).codes.iter().map(|byte| byte ^ flipped_bits));
            matrix.adjust_codes(row, at as u32, &mut line);
            self.copy::<SWIZZLED>(&line, places.row(at));
        }
    }

    /// Each row has `nibbles` of metadata.
    fn copy_metadata(&mut self, rows: &[Option<Source>], nibbles: usize, places: &Places) {
        self.steps().for_each(|step| step[SPARSE_KEPT_BYTES as usize..].fill(METADATA_PADDING));
        let mut line = Vec::new();
        for (at, source) in rows.iter().enumerate() {
            let Some(Source { matrix, row, .. }) = *source else { continue };
            matrix.row_codes(row).places.clone_into(&mut line);
            if nibbles % 2 == 1 {
                line[nibbles / 2] |= METADATA_PADDING & 0xf0;
            }
            self.copy::<METADATA>(&line, places.row(at));
        }
    }

    /// Copies whole bytes. The last piece may be short.
    fn copy<const PIECE: usize>(&mut self, line: &[u8], places: &[u32]) {
        for (step, part) in self.steps().zip(line.chunks(PIECE * places.len())) {
            let (pieces, rest) = part.as_chunks::<PIECE>();
            for (piece, &bit) in pieces.iter().zip(places) {
                step[bit as usize / 8..][..PIECE].copy_from_slice(piece);
            }
            if !rest.is_empty() {
                step[places[pieces.len()] as usize / 8..][..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Writes whole words, each from `SHARED` successive registers of one thread's joined rows.
    fn merge<const SHARED: usize>(&mut self, lanes: &[u8], places: &[u32]) {
        let registers = lanes.as_chunks::<REGISTER>().0.as_chunks::<QUAD>().0.as_chunks::<SHARED>().0;
        let places = places.as_chunks::<QUAD>().0.as_chunks::<SHARED>().0;
        let shifts = places[0].map(|quad| quad[0] % u32::BITS);
        for (step, registers) in self.steps().zip(registers.chunks(places.len())) {
            let words = step.as_chunks_mut().0;
            for (registers, places) in registers.iter().zip(places) {
                for (thread, bit) in places[0].into_iter().enumerate() {
                    let part = |at: usize| u32::from_le_bytes(registers[at][thread]) << shifts[at];
                    words[(bit / u32::BITS) as usize] =
                        (0..SHARED).fold(0, |word, at| word | part(at)).to_le_bytes();
                }
            }
        }
    }
}
