//! Reads x as the product wants it: in the weights' column order, and times `act_scale`.
//!
//! A vector is eight elements in 16-bit lanes, with zeros past the row's end. A quantiser's are neighbours, since they
//! share a scale and a store. A copy's lie a block's width apart, so that a warp reads neighbours together: the columns
//! of one group ascend in x, and then fall on about half as many lines of L1.

use core::ops::Range;

use crate::arch;
use crate::params::{
    Matrix, Number, PrologueParams, COPY_THREADS, QUANTIZE_COLUMNS, QUANTIZE_THREADS, VECTOR,
};
use crate::tile::number::{unpack, Bf16, Half, F16};
use crate::tile::{divide, unroll, zeros};

const ELEMENTS: usize = VECTOR as usize;

/// The columns that a quantising block covers with one load from each thread.
const SWEEP: u32 = VECTOR * QUANTIZE_THREADS;

/// Loads that each thread keeps in flight.
const DEPTH: usize = (QUANTIZE_COLUMNS / SWEEP) as usize;

/// A block's part of x.
pub struct Stretch<'a> {
    params: &'a PrologueParams,
    columns: Range<u32>,
    pub first_row: u32,
    pub row_step: u32,
    /// The tables' entries, where a thread has one vector of each row and they are read ahead.
    only_lookup: Option<Lookup>,
    /// Whether there are no tables, and every vector and its codes are whole and aligned.
    pub is_plain: bool,
}

impl<'a> Stretch<'a> {
    /// Reads only what never changes. A block that `copies` has one vector for each thread.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn new(params: &'a PrologueParams, copies: bool) -> Self {
        let (first_row, index) = divide(arch::block_index(), params.stretches);
        let start = index * params.stretch_columns;
        Stretch {
            params,
            columns: start..params.to.columns.min(start + params.stretch_columns),
            first_row,
            row_step: divide(arch::block_count(), params.stretches).0,
            only_lookup: if copies {
                Some(Lookup::spread(params, start + arch::thread_index()))
            } else {
                None
            },
            is_plain: !copies && is_plain(params),
        }
    }

    /// Compiles `work` twice, so that plain rows get short code in one piece. The kernel starts with a cold cache of
    /// instructions, and a product waits for it.
    #[inline(always)]
    pub fn specialized(self, work: impl Fn(Self)) {
        if self.is_plain {
            work(Stretch { is_plain: true, ..self });
        } else {
            work(Stretch { is_plain: false, ..self });
        }
    }

    #[inline(always)]
    pub fn starts_the_row(&self) -> bool {
        self.columns.start == 0
    }

    /// Calls `visit` with each of this thread's vectors and its first column. Whole warps stay together, so a column
    /// may be past the end. A quantiser then gets the last vector again, which changes no largest magnitude.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn for_each_vector(&self, row: u32, mut visit: impl FnMut(u32, [u32; 4])) {
        let params = self.params;
        let own = VECTOR * arch::thread_index();
        let mut start = self.columns.start;
        if let Some(lookup) = &self.only_lookup {
            let from = &params.from;
            let vector = if from.number.size_shift() == 1 {
                lookup.gather(from, row, 1)
            } else {
                lookup.gather(from, row, 0)
            };
            visit(start + arch::thread_index(), lookup.times_factors(params, vector));
        } else if self.is_plain {
            let x = params.from.address + row as u64 * params.from.pitch;
            while start < self.columns.end {
                let mut vectors: [[u32; 4]; DEPTH] = [zeros(), zeros()];
                unroll!(for i in DEPTH => {
                    let column = (start + own + i as u32 * SWEEP).min(params.from.columns - VECTOR);
                    vectors[i] = arch::load_global_u32x4(x + 2 * column as u64);
                });
                unroll!(for i in DEPTH => { visit(start + own + i as u32 * SWEEP, vectors[i]) });
                start += QUANTIZE_COLUMNS;
            }
        } else {
            while start < self.columns.end {
                visit(start + own, Lookup::neighbours(params, start + own).read(params, row));
                start += SWEEP;
            }
        }
    }
}

#[inline(always)]
fn is_plain(params: &PrologueParams) -> bool {
    let PrologueParams { from, to, columns, factors, .. } = params;
    let misalignment = ((from.address | from.pitch) % 16) | ((to.address | to.pitch | to.columns as u64) % 8);
    columns | factors | misalignment == 0 && from.columns == to.columns
}

/// The tables' entries for one vector.
struct Lookup {
    column: u32,
    sources: [u32; ELEMENTS],
    factors: [u32; ELEMENTS],
}

impl Lookup {
    /// The vector of a quantiser.
    #[inline(always)]
    unsafe fn neighbours(params: &PrologueParams, column: u32) -> Self {
        let column = column.min((params.to.columns - 1) / VECTOR * VECTOR);
        Lookup { column, sources: entries(params.columns, column), factors: entries(params.factors, column) }
    }

    /// The vector of a copy.
    #[inline(always)]
    unsafe fn spread(params: &PrologueParams, column: u32) -> Self {
        let mut lookup = Lookup { column, sources: zeros(), factors: zeros() };
        unroll!(for i in ELEMENTS => {
            let own = (column + i as u32 * COPY_THREADS).min(params.to.columns - 1);
            let entry = |table: u64| arch::load_global_u32(table + 4 * own as u64);
            lookup.sources[i] = if params.columns == 0 { own } else { entry(params.columns) };
            lookup.factors[i] = if params.factors == 0 { 0 } else { entry(params.factors) };
        });
        lookup
    }

    /// Reads 16-bit neighbours.
    #[inline(always)]
    unsafe fn read(&self, params: &PrologueParams, row: u32) -> [u32; 4] {
        let from = &params.from;
        let vector =
            if params.columns != 0 { self.gather(from, row, 1) } else { load(from, row, self.column) };
        self.times_factors(params, vector)
    }

    #[inline(always)]
    fn times_factors(&self, params: &PrologueParams, mut vector: [u32; 4]) -> [u32; 4] {
        let from = &params.from;
        if params.factors != 0 {
            unroll!(for pair in 4 => {
                let [low, high] = unpack(from.number, vector[pair]);
                let low = low * f32::from_bits(self.factors[2 * pair]);
                let high = high * f32::from_bits(self.factors[2 * pair + 1]);
                vector[pair] = if from.number == Number::Bf16 { Bf16::pack(low, high) } else { F16::pack(low, high) };
            });
        }
        vector
    }

    /// A column that is zero reads the row's last element, so that no load waits behind a branch.
    #[inline(always)]
    unsafe fn gather(&self, from: &Matrix, row: u32, size_shift: u32) -> [u32; 4] {
        let start = from.at(row, 0);
        let mut elements: [u32; ELEMENTS] = zeros();
        unroll!(for i in ELEMENTS => {
            elements[i] = element(start + (self.sources[i].min(from.columns - 1) << size_shift) as u64, size_shift);
        });
        let mut vector: [u32; 4] = zeros();
        unroll!(for i in ELEMENTS => {
            vector[i / 2] |= if self.sources[i] < from.columns { elements[i] << (i % 2 * 16) } else { 0 };
        });
        vector
    }
}

/// The 16-bit neighbours at a column of the result, before any factors.
#[inline(always)]
pub unsafe fn unscaled(params: &PrologueParams, row: u32, column: u32) -> [u32; 4] {
    if params.columns == 0 {
        return load(&params.from, row, column);
    }
    Lookup { column, sources: entries(params.columns, column), factors: zeros() }.gather(&params.from, row, 1)
}

/// A table's words for the vector at `column`, or zeros if there is no table.
#[inline(always)]
pub unsafe fn entries(table: u64, column: u32) -> [u32; ELEMENTS] {
    let mut words: [u32; ELEMENTS] = zeros();
    if table != 0 {
        unroll!(for half in 2 => {
            let loaded = arch::load_global_u32x4(table + 4 * column as u64 + 16 * half as u64);
            unroll!(for i in 4 => { words[4 * half + i] = loaded[i] });
        });
    }
    words
}

#[inline(always)]
unsafe fn element(address: u64, size_shift: u32) -> u32 {
    if size_shift == 1 {
        arch::load_global_u16(address)
    } else {
        arch::load_global_u8(address)
    }
}

/// The vector of 16-bit neighbours at `column`.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn load(from: &Matrix, row: u32, column: u32) -> [u32; 4] {
    let address = from.address + row as u64 * from.pitch + 2 * column as u64;
    if address % 16 == 0 && column + VECTOR <= from.columns {
        return arch::load_global_u32x4(address);
    }
    let mut elements: [u32; ELEMENTS] = zeros();
    unroll!(for i in ELEMENTS => {
        if column + (i as u32) < from.columns {
            elements[i] = arch::load_global_u16(address + 2 * i as u64);
        }
    });
    let mut vector: [u32; 4] = zeros();
    unroll!(for pair in 4 => { vector[pair] = elements[2 * pair] | elements[2 * pair + 1] << 16 });
    vector
}
