//! Block-scaled FP8 with the operands' roles swapped, for more than a few tokens.
//!
//! With weights as A, a thread holds a quarter of the tile's tokens, and reading their scales in every step takes half as
//! much of shared memory's bandwidth as the operands do. With x as A it holds two of each 64. That needs weights whose
//! scale is the same across a pair of row tiles.
//!
//! It has the Hopper product's loaders and schedule. The warpgroups divide the tokens, and multiply a *part* at a time:
//! 64 tokens by 64 to 192 rows. Holding x in registers for two parts is slower than reading it twice.

mod epilogue;
mod rows;
mod staging;

use self::epilogue::Epilogue;
use self::staging::Staging;
use crate::arch;
use crate::catalog::formats::FP8;
use crate::layout::{STEP_X_BYTES, TILE_ROWS};
use crate::method::Method;
use crate::params::{GemmParams, HopperParams};
use crate::target::Sm90a;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::gemm::take_roles;
use crate::tile::inner_loop::Kind;
use crate::tile::reduce::{cross, Exchange};
use crate::tile::ring::{Releaser, Ring};
use crate::tile::scale_ring::{ScaleRing, TOKEN_BYTES};
use crate::tile::schedule::{self, Schedule};
use crate::tile::shared::{Described, Shared, XTile};
use crate::tile::{accumulate, handover, take_turn, unroll, zeros};

const PART_TOKENS: u32 = 64;
/// A record has an f32 for each row.
const RECORD_BYTES: u32 = 4 * TILE_ROWS;
/// The most sets of rows with scales of their own in a part.
const MOST_SETS: usize = 5;

/// The product whose threads have `R` sums, `P` of them in each part, in blocks with `ACROSS` parts' rows.
///
/// Within a part, a [`Cell`](crate::tile::fragment::Cell)'s `eight` is a run of the weights' rows, its `token` a row in
/// that, and its `row` one of the thread's two tokens.
pub struct Swapped<const R: usize, const P: usize, const ACROSS: usize>;

/// Where a warpgroup finds a step.
struct Operands {
    x: Described<STEP_X_BYTES>,
    weights: Described<STEP_X_BYTES>,
    records: Shared,
    /// The thread's first.
    token_scales: Shared,
}

impl<const R: usize, const P: usize, const ACROSS: usize> Swapped<R, P, ACROSS> {
    const PART_ROWS: u32 = 2 * P as u32;
    pub const METHOD: Method = match Self::PART_ROWS * ACROSS as u32 {
        64 => Method::SingleSwapped,
        96 => Method::ThreeHalvesSwapped,
        128 => Method::Swapped,
        160 => Method::FiveHalvesSwapped,
        192 => Method::TripleSwapped,
        _ => Method::DoubleSwapped,
    };
    /// The rows of a part that have the same scales, wherever in a pair of row tiles it starts.
    const ALIKE_ROWS: u32 = 1 << Self::PART_ROWS.trailing_zeros();
    /// The tokens of a warpgroup.
    pub const TOKENS: u32 = (R / P / ACROSS) as u32 * PART_TOKENS;

    #[inline(always)]
    fn kind(tokens: u32) -> Kind {
        Kind { format: FP8, method: Self::METHOD, tokens, is_hopper: true }
    }

    /// A block's whole work, on tiles of `T` tokens. `KEPT` and `CLAIMED` are the budget's registers.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn gemm<const T: u32, const KEPT: u32, const CLAIMED: u32>(all: &HopperParams) {
        if Self::METHOD.straddles_pairs() && arch::thread_index() == 0 {
            // A layer's last tile may lack rows. Their sums come of whatever the stage held, and are never stored.
            arch::abandon_shared(Shared::at(0).raw(), all.gemm.split.stages * all.gemm.shared.stage_bytes);
        }
        take_roles::<_, KEPT, CLAIMED>(
            all,
            Self::kind(T),
            false,
            #[inline(always)]
            |params, index, seat| Self::tiles::<T>(params, &all.y_map, index, seat),
        );
    }

    /// How many of the tile's tokens come before a warpgroup's, and which step of each stage it takes. Only single row tiles
    /// have turns, since a pair's rows would not be neighbours in a longer stage.
    #[inline(always)]
    fn share<const T: u32>(params: &GemmParams, index: u32) -> (u32, u32) {
        let member = match Self::METHOD {
            Method::SingleSwapped if T == Self::TOKENS => return (0, index),
            Method::SingleSwapped => index >> params.split.k_shift,
            _ => return (index * Self::TOKENS, 0),
        };
        (member * Self::TOKENS, index - (member << params.split.k_shift))
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn tiles<const T: u32>(params: &GemmParams, y_map: &[u64; 16], index: u32, seat: Seat) {
        let mut schedule = Schedule::new::<Sm90a>(params, Self::kind(T));
        let mut ring = Ring::new(params);
        let mut scales = ScaleRing::new();
        while let Some(tile) = schedule.next_tile() {
            take_turn();
            scales.begin(&tile);
            let first_scales = scales;
            scales.advance(tile.part.steps);
            if tile.row_tiles == 0 || tile.tokens <= Self::share::<T>(params, index).0 {
                ring.pass(tile.part.steps, T, seat.lane);
                Exchange::<R>::new(params, schedule::slice_index(params), index, seat).stay_out();
                continue;
            }
            let mut sums = Self::multiply::<T>(params, &mut ring, first_scales, tile.part.steps, index, seat);

            let (index, seat) = (arch::pin(index), seat.pinned());
            cross(&mut sums);
            if handover::settle::<_, R, { handover::TAKEN_AT_ONCE }>(
                params,
                Self::kind(T),
                &tile,
                &mut sums,
                4 * index + seat.warp,
                seat.lane,
            ) {
                let exchange = Exchange::<R>::new(params, schedule::slice_index(params), index, seat);
                let owned = exchange.reduce(&mut sums, u32::MAX);
                cross(&mut sums);
                if owned != 0 {
                    let skipped = Self::share::<T>(params, index).0;
                    let is_full = tile.tokens >= skipped + Self::TOKENS;
                    let has_whole_boxes = is_full && Self::METHOD.odd_halves().is_none();
                    let staging = Staging::of(params, y_map, 4 * index + seat.warp, has_whole_boxes);
                    Epilogue::<R, P, ACROSS>::new(params, &tile, skipped, owned, seat).finish(sums, staging);
                }
            }
            if params.split.slots() > 1 {
                break;
            }
        }
        // A block with no tile waits too, or the next kernel could overtake the previous one.
        take_turn();
        arch::wait_for_tile_stores::<0>();
    }

    /// A warpgroup's own path from one part's products to the next one's is the limit. The last product is issued only when
    /// the others are nearly done, so nothing may come between it and the wait: scales are asked for before the first, and
    /// the next stage's addresses are found a step ahead.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const T: u32>(
        params: &GemmParams,
        ring: &mut Ring,
        mut scales: ScaleRing,
        mut steps: u32,
        index: u32,
        seat: Seat,
    ) -> [f32; R] {
        let GemmParams { split, shared, .. } = params;
        let (skipped, turn) = Self::share::<T>(params, index);
        let own_scales = arch::pin(TOKEN_BYTES * (skipped + seat.row()) + 4 * turn);
        let record = shared.records + if shared.record_room > RECORD_BYTES { turn * RECORD_BYTES } else { 0 };
        let operands = |ring: &Ring, scales: ScaleRing| Operands {
            x: XTile::new(ring.stage()).skip_rows(turn * T + skipped).described().pinned(),
            weights: XTile::new(ring.stage() + shared.codes).skip_rows(turn * TILE_ROWS).described().pinned(),
            records: (ring.stage() + record).pinned(),
            token_scales: (scales.address(params, T) + own_scales).pinned(),
        };
        let (mut sums, mut partial): ([f32; R], [f32; P]) = (zeros(), zeros());
        let releaser = Releaser::new(params, T, seat.lane).pinned();
        let mut next = operands(ring, scales);
        ring.wait_until_full();
        loop {
            arch::keep_rolled();
            let (this, held) = (next, *ring);
            ring.advance();
            scales.advance(split.stage_steps);
            next = operands(ring, scales);
            steps -= split.stage_steps;
            let (mut rows, mut tokens) = ([[0; 2], [0; 2], [0; 2], [0; 2], [0; 2]], [0; 2]);
            unroll!(for part in R / P => {
                let across = (part % ACROSS) as u32;
                let token = (part / ACROSS) as u32 * PART_TOKENS;
                if token == 0 {
                    // The scales of rows 0 and 8, which differ in a gated layer.
                    unroll!(for set in MOST_SETS => {
                        let row = set as u32 * Self::ALIKE_ROWS;
                        if row < Self::PART_ROWS {
                            rows[set] = (this.records + 4 * (across * Self::PART_ROWS + row)).load_u32x2();
                        }
                    });
                }
                if across == 0 {
                    let first = this.token_scales + TOKEN_BYTES * token;
                    tokens = [first.load_u32(), (first + 8 * TOKEN_BYTES).load_u32()];
                }
                arch::wgmma_fence();
                unroll!(for i in 4 => {
                    let weights = this.weights.operand(across * Self::PART_ROWS, 32 * i as u32);
                    arch::wgmma_e4m3(&mut partial, this.x.operand(token, 32 * i as u32), weights, i != 0);
                });
                arch::wgmma_commit();
                let mut products: [u32; 4 * MOST_SETS] = zeros();
                unroll!(for i in { 4 * MOST_SETS } => {
                    if (i / 4) as u32 * Self::ALIKE_ROWS < Self::PART_ROWS {
                        let product = f32::from_bits(rows[i / 4][i / 2 % 2]) * f32::from_bits(tokens[i % 2]);
                        products[i] = arch::pin(product.to_bits());
                    }
                });
                arch::wgmma_wait_f32(&mut partial);
                if part + 1 == R / P {
                    held.release_as(releaser);
                }
                each_cell!(for cell in P => {
                    let set = 8 * cell.eight / Self::ALIKE_ROWS as usize;
                    let scale = f32::from_bits(products[4 * set + cell.eight % 2 * 2 + cell.row]);
                    accumulate(&mut sums[P * part + cell.index()], partial[cell.index()], scale);
                });
            });
            // With no branch before it, ptxas asks among the sums' arithmetic.
            ring.arrival_if(steps != 0).wait();
            if steps == 0 {
                return sums;
            }
        }
    }
}
