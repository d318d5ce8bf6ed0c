//! Where a stage keeps each strip's part of its records, and the copies that bring them there. Those are too small for
//! bulk copies.

use core::marker::PhantomData;

use super::ring::Ring;
use super::share::Share;
use crate::arch;
use crate::layout::Scaling;
use crate::method::Method;
use crate::params::{
    span_columns, strip_record_bytes, takes_f32_scales, DecodeParams, RecordForm, STRIP_ROWS, TILE_STRIPS,
    WARP_STRIPS,
};
use crate::tile::expand::Expand;
use crate::tile::shared::Shared;
use crate::tile::{pin_address, rejoin, rolled, unroll};

/// The form of a strip's part of a record in the ring. Its offsets are constants, and so cost the loop nothing. It always
/// has zero points.
#[inline(always)]
pub fn strip_record<E: Expand, const RUN: u32>(packed: &RecordForm) -> RecordForm {
    let bytes = strip_record_bytes(E::FORMAT, E::METHOD, RUN);
    let has_addends = E::METHOD == Method::Precise && packed.addends != 0;
    RecordForm {
        bytes,
        addends: if has_addends { 4 * STRIP_ROWS } else { 0 },
        zero_points: bytes - STRIP_ROWS,
        float_bytes: if takes_f32_scales(E::FORMAT, E::METHOD, RUN) { packed.float_bytes } else { 2 },
        group_shift: RUN.trailing_zeros(),
    }
}

/// Where the first stage has a multiplying warp's records, strip after strip.
#[inline(always)]
pub fn first_record<E: Expand, const RUN: u32>(params: &DecodeParams, share: Share) -> Shared {
    let strip_bytes = span_columns(E::FORMAT) / RUN * strip_record_bytes(E::FORMAT, E::METHOD, RUN);
    Shared::at(params.shared.records + (share.turn * share.block_strips + share.strip) * strip_bytes)
}

/// Gives a layer with no zero points the middle code in their place, in every stage, once and for all.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn stand_in_for_zero_points<E: Expand, const RUN: u32>(params: &DecodeParams, share: Share) {
    if matches!(E::FORMAT.scaling, Scaling::SubBlocks(_)) {
        return;
    }
    let packed = &params.problem.packed.record;
    let record = strip_record::<E, RUN>(packed);
    let middles = 0x0101_0101 << (E::FORMAT.coding.bits - 1);
    let first = first_record::<E, RUN>(params, share) + share.lane * record.bytes + record.zero_points;
    rolled(
        if packed.zero_points == 0 { params.split.stages } else { 0 },
        #[inline(always)]
        |stage| {
            if share.lane < span_columns(E::FORMAT) / RUN * share.strips {
                (first + stage * params.shared.stage_bytes).store_u32x4([middles, middles, middles, middles]);
            }
            rejoin();
        },
    );
}

/// A loading thread's copies of records. Each half of a warp serves one multiplying warp, whose share it is given.
pub trait RecordCopies {
    fn new(params: &DecodeParams, share: Share) -> Self;

    /// It asks for the rounds in order.
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring, round: u32);
}

/// One lane's part of the records. Two lanes share a record, so that they ask for whole sectors. Where a span has four
/// records, they take two each.
pub struct Records<E, const RUN: u32> {
    /// Its first scales in its row tile's first record, and how far past them its zero points lie, or 0 for none.
    scales: u64,
    zero_points: u32,
    /// Where they go in the first stage.
    to: Shared,
    /// A column of their group in the next round.
    column: u32,
    rounds: u32,
    weights: PhantomData<E>,
}

impl<E: Expand, const RUN: u32> Records<E, RUN> {
    const RUNS: u32 = span_columns(E::FORMAT) / RUN;
    /// Those that the lanes ask for at once.
    const AT_ONCE: u32 = if Self::RUNS > 2 { 2 } else { Self::RUNS };
}

impl<E: Expand, const RUN: u32> RecordCopies for Records<E, RUN> {
    #[inline(always)]
    fn new(params: &DecodeParams, share: Share) -> Self {
        let packed = &params.problem.packed;
        let (pair, member) = (share.lane % 16 / 2, share.lane % 2);
        let record = pair / Self::AT_ONCE * Self::RUNS + pair % Self::AT_ONCE;
        let strip = share.block_strip + share.strip + record / Self::RUNS;
        let row = strip % TILE_STRIPS * STRIP_ROWS;
        let tile =
            packed.records + (strip / TILE_STRIPS) as u64 * (packed.groups * packed.record.bytes) as u64;
        let scales = row * packed.record.float_bytes + 16 * member;
        let has_zero_points = packed.record.zero_points != 0 && member == 0;
        let offset = record * strip_record_bytes(E::FORMAT, E::METHOD, RUN) + 16 * member;
        Records {
            scales: pin_address(tile + scales as u64),
            zero_points: arch::pin(if has_zero_points {
                packed.record.zero_points + row - scales
            } else {
                0
            }),
            to: (first_record::<E, RUN>(params, share) + offset).pinned(),
            column: (share.block_span + share.turn) * span_columns(E::FORMAT) + record % Self::RUNS * RUN,
            rounds: arch::pin(if record < Self::RUNS * share.strips { share.rounds } else { 0 }),
            weights: PhantomData,
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring, round: u32) {
        let packed = &params.problem.packed.record;
        let ours = strip_record::<E, RUN>(packed);
        let copy = |is_there: bool, to: Shared, from: u64| {
            if (round < self.rounds) & is_there {
                arch::async_copy_16(to.raw(), from, 16);
            }
        };
        unroll!(for pass in 2 => {
            let skipped = pass as u32 * Self::AT_ONCE;
            if skipped >= Self::RUNS {
                return;
            }
            let from = self.scales + ((self.column + skipped * RUN) >> packed.group_shift) as u64 * packed.bytes as u64;
            let to = ring.at(self.to) + skipped * ours.bytes;
            unroll!(for piece in 2 => {
                let (offset, is_there) = (32 * piece as u32, piece == 0 || ours.float_bytes == 4);
                copy(is_there, to + offset, from + offset as u64);
                copy(is_there & (ours.addends != 0), to + 4 * STRIP_ROWS + offset, from + (packed.addends + offset) as u64);
            });
            copy(self.zero_points != 0, to + ours.zero_points, from + self.zero_points as u64);
        });
        rejoin();
        self.column += span_columns(E::FORMAT) << params.split.k_shift;
    }
}

/// One lane's part of records in which a strip's bytes lie together. A span has two of each strip.
pub struct StripRecords<E, const RUN: u32> {
    /// The next round's first record in the first row tile.
    from: u64,
    to: Shared,
    first_strip: u32,
    strips: u32,
    rounds: u32,
    weights: PhantomData<E>,
}

impl<E: Expand, const RUN: u32> StripRecords<E, RUN> {
    const BYTES: u32 = strip_record_bytes(E::FORMAT, E::METHOD, RUN);
    const SPAN_BYTES: u32 = 2 * TILE_STRIPS * Self::BYTES;
}

impl<E: Expand, const RUN: u32> RecordCopies for StripRecords<E, RUN> {
    #[inline(always)]
    fn new(params: &DecodeParams, share: Share) -> Self {
        let span = share.block_span + share.turn;
        StripRecords {
            from: pin_address(params.problem.packed.records + (span * Self::SPAN_BYTES) as u64),
            to: first_record::<E, RUN>(params, share).pinned(),
            first_strip: arch::pin(share.block_strip + share.strip),
            strips: arch::pin(share.strips),
            rounds: arch::pin(share.rounds),
            weights: PhantomData,
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring, round: u32) {
        // Left free, every strip's addresses are kept from round to round, and those of a norm spill.
        let (thread, first_strip) = (arch::pin(arch::thread_index()), arch::pin(self.first_strip));
        // Eight lanes take each of the two records.
        let (second, first_byte) = (thread / 8 % 2, thread % 8 * 16);
        let strips = if round < self.rounds { self.strips } else { 0 };
        unroll!(for own in { WARP_STRIPS as usize } => {
            let strip = first_strip + own as u32;
            let tile = (strip / TILE_STRIPS) as u64 * (params.split.spans * Self::SPAN_BYTES) as u64;
            let from = self.from + tile + ((second * TILE_STRIPS + strip % TILE_STRIPS) * Self::BYTES + first_byte) as u64;
            let to = ring.at(self.to) + (2 * own as u32 + second) * Self::BYTES + first_byte;
            unroll!(for piece in 3 => {
                let offset = 128 * piece as u32;
                if offset < Self::BYTES && ((own as u32) < strips) & (offset + first_byte < Self::BYTES) {
                    arch::async_copy_16((to + offset).raw(), from + offset as u64, 16);
                }
            });
        });
        rejoin();
        self.from += (Self::SPAN_BYTES << params.split.k_shift) as u64;
    }
}
