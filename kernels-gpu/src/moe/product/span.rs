//! What a multiplying warp takes of a stage, and what an inner loop is.

use super::items::Item;
use crate::arch;
use crate::layout::{Format, STEP_X_BYTES, TILE_ROWS};
use crate::method::Method;
use crate::params::{expert_span_steps, Ending, ExpertParams, Number, RecordForm, STRIP_ROWS, TILE_STRIPS};
use crate::tile::fragment::Seat;
use crate::tile::shared::Shared;
use crate::tile::unroll;

pub const STRIPS: usize = TILE_STRIPS as usize;

/// For each eight tokens, a thread's four sums in each strip.
pub type Sums = [[f32; 4 * STRIPS]; 4];

/// An inner loop. Each warp has one span of each round: one row tile by some of x.
pub trait SpanProduct {
    const FORMAT: Format;
    const METHOD: Method;
    /// The type of x.
    const X: Number;
    /// What the finished sums of each of the thread's rows have to be multiplied by.
    const UNITS: [f32; 2] = [1.0; 2];
    /// Whether each four warps multiply their spans together.
    const IS_JOINT: bool = false;

    /// Turns a span's warp and one of its strips into the warp that has those sums and their place among its four, and back.
    #[inline(always)]
    fn exchanged(warp: u32, strip: u32) -> (u32, u32) {
        if Self::IS_JOINT {
            (warp / 4 * 4 + strip, warp % 4)
        } else {
            (warp, strip)
        }
    }

    /// Adds one round to the sums of the first `EIGHTS`. All the multiplying warps call it.
    unsafe fn add_round<const EIGHTS: usize>(
        params: &ExpertParams,
        work: (Share, Item),
        round: u32,
        stage: Shared,
        sums: &mut Sums,
    );
}

/// An inner loop on `mma`, in which each warp multiplies its own span.
pub trait OwnSpan: SpanProduct {
    /// Whether the widest tile leaves registers for only one strip at a time.
    const IS_CRAMPED: bool = false;

    /// Adds to the sums of the first `EIGHTS`, in `S` strips from `first_strip`.
    unsafe fn side_by_side<const EIGHTS: usize, const S: usize>(
        sums: &mut Sums,
        span: &Span,
        stage: Shared,
        first_strip: usize,
    );

    /// Enough strips go side by side that no `mma` waits for the one before it. More would spill.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_own_span<const EIGHTS: usize>(
        params: &ExpertParams,
        (share, item): (Share, Item),
        round: u32,
        stage: Shared,
        sums: &mut Sums,
    ) {
        let span = &Span::new(params, Self::FORMAT, share, item);
        if !share.has_span(params, Self::FORMAT, item, round) {
            return;
        }
        if EIGHTS == 1 {
            return Self::side_by_side::<EIGHTS, STRIPS>(sums, span, stage, 0);
        }
        if EIGHTS == 4 && Self::IS_CRAMPED {
            return unroll!(for strip in STRIPS => {
                if arch::pin(span.has_second_pair as u32) != 0 || strip < 2 {
                    Self::side_by_side::<EIGHTS, 1>(sums, span, stage, strip);
                }
            });
        }
        Self::side_by_side::<EIGHTS, 2>(sums, span, stage, 0);
        // The branch also keeps ptxas from interleaving the pairs.
        if span.has_second_pair {
            Self::side_by_side::<EIGHTS, 2>(sums, span, stage, 2);
        }
    }
}

/// One multiplying warp's part of every item.
#[derive(Clone, Copy)]
pub struct Share {
    pub warp: u32,
    pub lane: u32,
    /// Which of the item's row tiles it takes.
    pub tile: u32,
    /// Which span of each round it takes.
    pub turn: u32,
}

impl Share {
    #[inline(always)]
    pub fn of(params: &ExpertParams, warp: u32) -> Self {
        let lane = arch::thread_index() % 32;
        Share { warp, lane, tile: warp >> params.k_shift, turn: warp & ((1 << params.k_shift) - 1) }
    }

    /// The same, fixed at this point, so that the addresses that come from it are not kept in registers beforehand.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Share { lane: arch::pin(self.lane), ..self }
    }

    /// False where the item passes its expert's last row tile.
    #[inline(always)]
    pub fn has_rows(self, params: &ExpertParams, item: Item) -> bool {
        item.row_tile + self.tile < params.packed.row_tiles
    }

    /// False there too, and where the round passes the end of K.
    #[inline(always)]
    pub fn has_span(self, params: &ExpertParams, format: Format, item: Item, round: u32) -> bool {
        let spans =
            if self.has_rows(params, item) { params.packed.steps / expert_span_steps(format) } else { 0 };
        (round << params.k_shift) + self.turn < spans
    }
}

/// Where a warp's span lies within any stage.
pub struct Span<'a> {
    params: &'a ExpertParams,
    pub lane: u32,
    pub codes: u32,
    /// The record of its first column.
    pub records: u32,
    x: u32,
    x_scales: u32,
    last_token: u32,
    /// Whether the row tile's last two strips have any rows.
    has_second_pair: bool,
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub fn new(params: &'a ExpertParams, format: Format, share: Share, item: Item) -> Self {
        let (shared, record) = (&params.shared, &params.packed.record);
        let steps = expert_span_steps(format);
        let group = (share.turn * steps * format.step_k()) >> record.group_shift;
        let rows = params.y.columns << (params.ending == Ending::Gated) as u32;
        Span {
            params,
            lane: share.lane,
            codes: share.warp * steps * format.step_bytes(),
            records: shared.records + share.tile * shared.record_room + group * record.bytes,
            x: shared.x + share.turn * steps * STEP_X_BYTES,
            x_scales: shared.x_scales + 4 * share.turn,
            last_token: item.tokens - 1,
            has_second_pair: (item.row_tile + share.tile) * TILE_ROWS + 2 * STRIP_ROWS < rows,
        }
    }

    #[inline(always)]
    pub fn record(&self) -> &RecordForm {
        &self.params.packed.record
    }

    #[inline(always)]
    pub fn seat(&self, strip: usize) -> Seat {
        Seat { warp: strip as u32, lane: self.lane }
    }

    /// Where a token's x starts. Tokens past the tile's end repeat its last. Their sums are never stored.
    #[inline(always)]
    pub fn x(&self, token: u32) -> u32 {
        self.x + token.min(self.last_token) * self.params.shared.token_pitch
    }

    /// The scales of quantised x for the thread's two tokens among an eight.
    #[inline(always)]
    pub unsafe fn x_scales(&self, stage: Shared, eight: u32) -> [f32; 2] {
        let first = 8 * eight + self.seat(0).token();
        let scale = |token: u32| {
            f32::from_bits(
                (stage + self.x_scales + ((4 * token.min(self.last_token)) << self.params.k_shift))
                    .load_u32(),
            )
        };
        [scale(first), scale(first + 1)]
    }
}
