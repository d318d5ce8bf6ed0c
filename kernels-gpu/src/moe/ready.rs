//! Gives each visit its row as its expert's product takes it.

use super::{across_block, load_f32, take_turn};
use crate::arch;
use crate::layout::Quantizer;
use crate::params::{Number, ReadyParams, ScaleSource, SCALE_BLOCK, VECTOR};
use crate::prologue::norm::{self, Floats, Totals};
use crate::prologue::{quantize, read};
use crate::target::Card;
use crate::tile::number::{pack, unpack};
use crate::tile::{rejoin, unroll, zeros};

const ELEMENTS: usize = VECTOR as usize;

/// One row of the source, and the row that is made from it.
struct Job<'a> {
    params: &'a ReadyParams,
    source_row: u32,
    /// The expert whose tables apply.
    member: u32,
    row: u32,
}

/// Rows become the type of the result, and int8 by BitNet's rule. Built for `only` one quantiser, it takes no other.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn ready<C: Card>(all: &ReadyParams, only: Option<Quantizer>) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    take_turn::<C>();
    let mut index = arch::block_index();
    while index < params.visits.count() {
        arch::keep_rolled();
        if let Some(job) = Job::new(params, index) {
            match params.to.number {
                _ if only.is_some() => job.write::<C>(only),
                Number::F16 | Number::Bf16 => job.write::<C>(None),
                Number::Int8 => job.write::<C>(Some(Quantizer::Int8)),
                Number::E4m3 => job.write::<C>(Some(Quantizer::E4m3)),
            }
        }
        index += arch::block_count();
    }
}

impl<'a> Job<'a> {
    /// `None`, throughout the block, if the visit is not of these experts.
    #[inline(always)]
    unsafe fn new(params: &'a ReadyParams, visit: u32) -> Option<Self> {
        let visits = &params.visits;
        let row = visits.row(visit);
        // The shuffle tells ptxas that the whole warp takes the same branch.
        let member = params.slots.member(arch::shuffle(visits.slot(visit), 0))?;
        let source_row = if params.is_by_token != 0 { visits.token(visit) } else { row };
        Some(Job { params, source_row, member, row })
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn write<C: Card>(&self, quantizer: Option<Quantizer>) {
        let ReadyParams { to, norm, scaling, .. } = self.params;
        let has_norm = norm.factors != 0;
        let needs_largest = quantizer.is_some() && *scaling == ScaleSource::Token;
        let totals = if has_norm || needs_largest { self.totals() } else { Totals::NONE };
        let root =
            if has_norm { norm::inverse_rms(norm, totals.squares) * self.params.headroom } else { 1.0 };
        let row_scale = quantizer
            .map_or(1.0, |quantizer| self.row_scale(quantizer, f32::from_bits(totals.largest) * root));
        self.for_each_vector(
            #[inline(always)]
            |column, _, values| {
                let values = norm::times(values, root);
                match quantizer {
                    Some(quantizer) => self.write_codes::<C>(quantizer, column, values, row_scale),
                    None => {
                        let mut pairs: [u32; 4] = zeros();
                        unroll!(for i in 4 => { pairs[i] = pack(to.number, values[2 * i], values[2 * i + 1]) });
                        if column < to.columns {
                            arch::store_global_u32x4(to.at(self.row, column), pairs);
                        }
                        rejoin();
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn totals(&self) -> Totals {
        let mut totals = Totals::NONE;
        self.for_each_vector(
            #[inline(always)]
            |_, x, values| {
                totals =
                    totals.join(Totals { squares: norm::squares(&x), largest: norm::largest_bits(&values) });
            },
        );
        across_block(totals, self.params.threads)
    }

    #[inline(always)]
    unsafe fn row_scale(&self, quantizer: Quantizer, largest: f32) -> f32 {
        let limit = load_f32(self.params.limits + 4 * self.member as u64);
        if self.params.scaling == ScaleSource::Fixed {
            limit
        } else {
            quantize::scale(quantizer, if largest > limit { limit } else { largest })
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn write_codes<C: Card>(
        &self,
        quantizer: Quantizer,
        column: u32,
        mut values: Floats,
        row_scale: f32,
    ) {
        let ReadyParams { to, scales, scaling, .. } = self.params;
        let by_block = *scaling == ScaleSource::Block;
        let mut scale = row_scale;
        if by_block {
            // Each half of a warp holds one block.
            let mut largest = norm::largest_bits(&values);
            let lane = arch::thread_index() % 32;
            unroll!(for bit in 4 => { largest = largest.max(arch::shuffle(largest, lane ^ (1 << bit))) });
            scale = quantize::scale(quantizer, f32::from_bits(largest));
        }
        let divisor = quantize::Divisor::new(scale);
        unroll!(for i in ELEMENTS => {
            values[i] = if quantizer.scales_divide() { values[i] * scale } else { divisor.quotient(values[i]) };
        });
        let mut pairs: [u32; 4] = zeros();
        unroll!(for i in 4 => { pairs[i] = quantize::Rounding::symmetric(C::TARGET, quantizer).pair(values[2 * i], values[2 * i + 1]) });
        let codes = quantize::join_pairs(pairs);
        let stores_scale = if by_block { column % SCALE_BLOCK == 0 } else { column == 0 };
        if column < to.columns {
            arch::store_global_u32x2(to.at(self.row, column), codes);
            if stores_scale {
                arch::store_global_u32(scales.at(self.row, column / SCALE_BLOCK), scale.to_bits());
            }
        }
        rejoin();
    }

    /// Calls `visit` with each of this thread's vectors: its first column, x, and x times its gains and factors. Whole
    /// warps stay together, so a vector may be past the end. It is then zeros.
    #[inline(always)]
    unsafe fn for_each_vector(&self, mut visit: impl FnMut(u32, Floats, Floats)) {
        let mut start = 0;
        while start < self.params.to.columns {
            arch::keep_rolled();
            let column = start + VECTOR * arch::thread_index();
            let (x, values) =
                if column < self.params.to.columns { self.read(column) } else { (zeros(), zeros()) };
            rejoin();
            visit(column, x, values);
            start += VECTOR * self.params.threads;
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn read(&self, column: u32) -> (Floats, Floats) {
        let ReadyParams { from, to, norm, columns, factors, .. } = self.params;
        let table_bytes = 4 * ((to.columns + VECTOR - 1) / VECTOR * VECTOR) as u64;
        let entries = |tables: u64| read::entries(tables + self.member as u64 * table_bytes, column);
        let (mut x, mut values): (Floats, Floats) = (zeros(), zeros());
        if *columns == 0 {
            x = norm::widened(from.number, read::load(from, self.source_row, column));
            values = if norm.factors != 0 { norm::weighted(x, &norm::factors(norm, column)) } else { x };
        } else {
            let sources = entries(*columns);
            unroll!(for i in ELEMENTS => {
                // A column that is zero reads the row's last element, so that no load waits behind a branch.
                let source = sources[i].min(from.columns - 1);
                let element = arch::load_global_u16(from.at(self.source_row, source));
                x[i] = if sources[i] == source { unpack(from.number, element)[0] } else { 0.0 };
                values[i] = if norm.factors != 0 { x[i] * load_f32(norm.factors + 4 * source as u64) } else { x[i] };
            });
        }
        if *factors != 0 {
            let words = entries(*factors);
            unroll!(for i in ELEMENTS => { values[i] *= f32::from_bits(words[i]) });
        }
        (x, values)
    }
}
