//! Turns a swapped product's sums into outputs, and stores them. Its arithmetic is `tile::epilogue`'s, to the bit.

use super::rows::{load_run, store_elements, transposed, RUN};
use super::staging::Staging;
use super::{Swapped, PART_TOKENS};
use crate::arch;
use crate::layout::{Channel, Quantizer, TILE_ROWS};
use crate::method::Method;
use crate::params::{Activation, GemmParams, Number, SCALE_BLOCK};
use crate::prologue::quantize::{self, join_pairs, largest_magnitude, widen_magnitude, Rounding};
use crate::target::Target;
use crate::tile::epilogue::{activate, Factors, GATE};
use crate::tile::fragment::{each_cell, Cell, Seat};
use crate::tile::number::{unpack, Bf16, Half, F16};
use crate::tile::schedule::Tile;
use crate::tile::{rejoin, rolled, unroll, zeros};

/// For each four eights of a thread's outputs, and each of its two tokens: a pair of channels from each eight, or after
/// [`transposed`], its own run.
pub type Groups = [[[u32; 4]; 2]; 8];

pub struct Epilogue<'a, const R: usize, const P: usize, const ACROSS: usize> {
    params: &'a GemmParams,
    lane: u32,
    /// The first of the block's rows, among the layer's and among all experts'.
    row: u32,
    packed_row: u64,
    /// The last of its [`Self::UNIT_ROWS`] that exist.
    last_unit: u32,
    /// The thread's first token, and how many exist from there. That may be none, or fewer.
    token: u32,
    tokens: i32,
    /// A bit for each chunk whose sums are whole.
    chunks: u32,
}

impl<'a, const R: usize, const P: usize, const ACROSS: usize> Epilogue<'a, R, P, ACROSS> {
    /// The eights of the block's rows.
    const EIGHTS: usize = P / 4 * ACROSS;
    const METHOD: Method = Swapped::<R, P, ACROSS>::METHOD;
    const HAS_HALF: bool = Self::METHOD.odd_halves().is_some();
    /// A layer's last block lacks a multiple of these.
    const UNIT_ROWS: u32 = TILE_ROWS >> Self::HAS_HALF as u32;

    /// The warpgroup's tokens come after `skipped` of the tile's.
    #[inline(always)]
    pub fn new(params: &'a GemmParams, tile: &Tile, skipped: u32, chunks: u32, seat: Seat) -> Self {
        let midway = if tile.starts_midway(Self::METHOD) { TILE_ROWS / 2 } else { 0 };
        let units = match (Self::HAS_HALF, Self::METHOD.straddles_pairs()) {
            (true, _) => tile.halves(Self::METHOD),
            (false, true) => tile.row_tiles,
            (false, false) => Self::EIGHTS as u32 / 8,
        };
        Epilogue {
            params,
            lane: seat.lane,
            row: tile.row_tile * TILE_ROWS + midway,
            packed_row: (tile.expert * params.problem.packed.row_tiles + tile.row_tile) as u64
                * TILE_ROWS as u64
                + midway as u64,
            last_unit: units - 1,
            token: tile.token + skipped + seat.row(),
            tokens: tile.tokens as i32 - (skipped + seat.row()) as i32,
            // A gated layer's last group of outputs then reaches into the next block's.
            chunks: if Self::HAS_HALF { chunks & ((1 << (R / 16)) - 1) } else { chunks },
        }
    }

    /// Only a layer with no gate and a 16-bit y has `staging`.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn finish(&self, sums: [f32; R], staging: Option<Staging<R>>) {
        let output = &self.params.problem.output;
        let factors = Factors::of::<R>(output);
        let mut values = self.scaled(sums, factors.linear);
        if output.c.address != 0 {
            self.add_c(&mut values, output.beta * factors.linear[0]);
        }
        // SAFETY: zero bits are a value of an array of `u32`.
        let mut groups: Groups = core::mem::zeroed();
        factors.activate_gates(output, &mut values);
        if output.gated != 0 {
            each_cell!(for up in R, row 0 => { values[up.index()] *= values[Cell { row: GATE, ..up }.index()] });
            self.pack::<2>(&values, &mut groups);
            self.transpose::<2>(&mut groups);
            if ACROSS == 2 && self.params.swapped.y_scales.address != 0 {
                return self.store_quantized(&groups);
            }
            self.store::<2>(groups);
        } else {
            if output.activation != Activation::Identity {
                activate::<R, 0>(output.activation, factors.curved, &mut values);
            }
            self.pack::<1>(&values, &mut groups);
            if let Some(staging) = staging {
                let corner = [self.row, self.token - self.lane / 4];
                return staging.store(&groups, Self::EIGHTS / 8, corner, self.lane);
            }
            self.transpose::<1>(&mut groups);
            self.store::<1>(groups);
        }
    }

    /// Where the values keep a sum. It goes where the other layout has a row of the same kind, up or gate, so that the
    /// activations serve both.
    #[inline(always)]
    fn place(eight: usize, token: usize, channel: usize) -> usize {
        Cell { eight: eight / 2 * 2 + token, row: eight % 2, token: channel }.index()
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn scaled(&self, sums: [f32; R], linear: [f32; 2]) -> [f32; R] {
        let problem = &self.params.problem;
        let mut values: [f32; R] = zeros();
        macro_rules! with {
            (|$eight:ident| $channels:expr) => {
                unroll!(for $eight in 32 => {
                    if $eight >= Self::EIGHTS {
                        return;
                    }
                    let channels: [u32; 4] = $channels;
                    unroll!(for i in 8 => {
                        let cell = Cell { eight: $eight + i / 4 * Self::EIGHTS, ..Cell::of(i) };
                        if cell.index() < R {
                            let factor = linear[cell.eight % 2];
                            let scale = f32::from_bits(channels[2 * cell.token]) * problem.output.alpha * factor;
                            let bias = f32::from_bits(channels[2 * cell.token + 1]) * factor;
                            values[Self::place(cell.eight, cell.row, cell.token)] = arch::fma(sums[cell.index()], scale, bias);
                        }
                    });
                })
            };
        }
        if self.params.swapped.has_unit_channels != 0 {
            with!(|eight| [1f32.to_bits(), 0, 1f32.to_bits(), 0]);
        } else {
            let size = core::mem::size_of::<Channel>() as u64;
            let first = problem.packed.channels + (self.packed_row + (self.lane % 4 * 2) as u64) * size;
            let channel = |row: u32| {
                let unit = (row / Self::UNIT_ROWS).min(self.last_unit);
                first + (unit * Self::UNIT_ROWS) as u64 * size + (row % Self::UNIT_ROWS) as u64 * size
            };
            with!(|eight| arch::load_global_u32x4(channel(8 * eight as u32)));
        }
        values
    }

    /// How far a group is from the thread's first token, and the column of this lane's run in it. An output takes `ROWS` rows.
    #[inline(always)]
    fn corner(&self, group: u32, rows: u32) -> (u32, u32) {
        let across = ((Self::EIGHTS / 4) as u32 + rows - 1) / rows;
        (group / across * PART_TOKENS, self.row / rows + RUN * (group % across * 4 + self.lane % 4))
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_c(&self, values: &mut [f32; R], beta: f32) {
        let c = &self.params.problem.output.c;
        let last = (self.token as i32 + self.tokens - 1) as u32;
        let groups = if P % 64 == 0 { 4 } else { 2 };
        // A branch for each few groups also keeps the compilers from holding every address and element at once.
        unroll!(for part in R / 32 => {
            if part * groups >= R / 16 {
                return;
            }
            let count = 2 * groups.min(R / 16 - part * groups);
            // SAFETY: zero bits are a value of an array of `u32`.
            let mut runs: [[u32; 4]; 8] = core::mem::zeroed();
            let mut load = |is_aligned: bool, i: usize| {
                let (skipped, column) = self.corner((groups * part + i / 2) as u32, 1);
                runs[i] = load_run(c, is_aligned, (self.token + skipped + i as u32 % 2 * 8).min(last), column);
            };
            if arch::pin(self.params.swapped.c_is_aligned) != 0 {
                unroll!(for i in 8 => { if i < count { load(true, i) } });
            } else {
                unroll!(for i in 8 => {
                    if i < count && arch::pin(self.chunks) >> (groups * part + i / 2) & 1 != 0 {
                        load(false, i);
                    }
                });
            }
            unroll!(for i in 8 => {
                if i >= count {
                    return;
                }
                let pairs = transposed(runs[i], self.lane);
                unroll!(for j in 8 => {
                    let value = &mut values[Self::place(4 * groups * part + i / 2 * 4 + j / 2, i % 2, j % 2)];
                    *value = arch::fma(unpack(c.number, pairs[j / 2])[j % 2], beta, *value);
                });
            });
        });
    }

    /// Rounds the first of each `ROWS` eights to y's type, or to bf16 if y has block scales.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn pack<const ROWS: usize>(&self, values: &[f32; R], groups: &mut Groups) {
        macro_rules! with {
            ($pack:path) => {
                unroll!(for eight in R / 4 => {
                    if eight % ROWS == 0 {
                        unroll!(for token in 2 => {
                            let first = Self::place(eight, token, 0);
                            groups[eight / ROWS / 4][token][eight / ROWS % 4] = $pack(values[first], values[first + 1]);
                        });
                    }
                })
            };
        }
        match self.params.problem.output.y.number {
            Number::F16 => with!(F16::pack),
            Number::E4m3 if self.params.swapped.y_scales.address == 0 => with!(arch::pack_e4m3x2),
            Number::Bf16 | Number::E4m3 | Number::Int8 => with!(Bf16::pack),
        }
    }

    /// The groups that hold outputs, each of which takes `rows` rows.
    #[inline(always)]
    fn groups(rows: usize) -> usize {
        (R / 16 + rows - 1) / rows
    }

    /// Gives each lane its runs.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn transpose<const ROWS: usize>(&self, groups: &mut Groups) {
        unroll!(for group in R / 16 => {
            if group < Self::groups(ROWS) {
                unroll!(for token in 2 => { groups[group][token] = transposed(groups[group][token], self.lane) });
            }
        });
    }

    /// The address of this lane's run in a group, and how many of the elements from there it has to store.
    #[inline(always)]
    fn run(&self, group: u32, token: u32, rows: u32) -> (u64, i32) {
        let y = &self.params.problem.output.y;
        let (skipped, column) = self.corner(group, rows);
        let chunk = (4 * group + self.lane % 4) * rows / 4;
        let is_ours = (((skipped + 8 * token) as i32) < self.tokens) & (self.chunks >> chunk & 1 != 0);
        (
            y.at(self.token + skipped + 8 * token, column),
            if is_ours { y.columns as i32 - column as i32 } else { 0 },
        )
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn store<const ROWS: usize>(&self, mut groups: Groups) {
        let are_bytes = self.params.problem.output.y.number == Number::E4m3;
        macro_rules! each_run {
            (|$address:ident, $words:ident| $store:expr) => {
                unroll!(for i in R / 8 => {
                    if i < 2 * Self::groups(ROWS) {
                        let (($address, count), $words) = (self.run(i as u32 / 2, i as u32 % 2, ROWS as u32), groups[i / 2][i % 2]);
                        if count > 0 {
                            $store;
                        }
                    }
                })
            };
        }
        if self.params.swapped.y_is_aligned == 0 {
            rolled(
                Self::groups(ROWS) as u32,
                #[inline(always)]
                |group| {
                    unroll!(for token in 2 => {
                        let (address, count) = self.run(group, token as u32, ROWS as u32);
                        store_elements(address, groups[0][token], count, are_bytes);
                    });
                    rejoin();
                    // Registers cannot be indexed, so the rest move up.
                    unroll!(for later in 7 => { groups[later] = groups[later + 1] });
                },
            );
        } else if are_bytes {
            each_run!(|address, words| arch::store_global_u32x2(address, join_pairs(words)));
        } else {
            each_run!(|address, words| arch::store_global_u32x4(address, words));
        }
        rejoin();
    }

    /// Four lanes have a token's whole block, in four groups of bf16.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn store_quantized(&self, groups: &Groups) {
        unroll!(for token in 2 => {
            let mut largest = 0;
            unroll!(for group in 4 => { largest = largest.max(largest_magnitude(groups[group][token])) });
            unroll!(for bit in 2 => { largest = largest.max(arch::shuffle(largest, self.lane ^ 1 << bit)) });
            let scale = quantize::scale(Quantizer::E4m3, widen_magnitude(Number::Bf16, largest));
            if (8 * token as i32) < self.tokens {
                unroll!(for group in 4 => {
                    let codes = quantize::codes(Rounding::symmetric(Target::SM_90A, Quantizer::E4m3), Number::Bf16, groups[group][token], scale);
                    arch::store_global_u32x2(self.run(group as u32, token as u32, 2).0, codes);
                });
                if self.lane % 4 == 0 {
                    let to = self.params.swapped.y_scales.at(self.token + 8 * token as u32, self.row / 2 / SCALE_BLOCK);
                    arch::store_global_u32(to, scale.to_bits());
                }
            }
            rejoin();
        });
    }
}
