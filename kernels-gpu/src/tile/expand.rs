//! Weights that expand from their codes into A fragments in registers.

use core::marker::PhantomData;

use super::fragment::Seat;
use super::inner_loop::{Burst, InnerLoop};
use super::number::Sum;
use super::shared::Shared;
use super::{unroll, zeros};
use crate::arch;
use crate::layout::{Format, Order, Scaling};
use crate::method::Method;
use crate::params::{burst_steps, Number, RecordForm, TileClass};

/// One thread's codes for one step. Those that are as wide as x fill it, and smaller ones its start.
pub type Words = [u32; 16];

/// A step is four fragments, each 32 bytes of x deep.
pub const FRAGMENTS: usize = 4;

/// Turns codes into the tensor cores' operand.
pub trait Expand {
    type Sum: Sum;
    /// What a thread keeps of a record.
    type Group: Copy;
    const FORMAT: Format;
    const METHOD: Method;
    /// The type of x.
    const X: Number;
    /// Whether a record can end within a burst.
    const SHORT_GROUPS: bool = Self::METHOD.reads_records(Self::FORMAT);
    /// Whether the registers are left unscaled, so that each group's sums have to be scaled.
    const SCALES_SUMS: bool = matches!(Self::METHOD, Method::Summed);
    /// Whether a record may have zero points, so that a loop for those without is shorter.
    const TAKES_ZERO_POINTS: bool = false;
    /// What a register of each of the thread's rows has to be multiplied by, besides that.
    const UNITS: [f32; 2] = [1.0; 2];

    /// Reads this thread's part of a record.
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> Self::Group;

    /// The base-2 logarithm of a record's columns, which a format may know beforehand.
    #[inline(always)]
    fn group_shift(record: &RecordForm) -> u32 {
        record.group_shift
    }

    /// The group for a caller that takes one half of a step at a time, and counts each half's registers from 0.
    #[inline(always)]
    fn from_half(group: Self::Group, _half: u32) -> Self::Group {
        group
    }

    /// Register `index`, of 16, in a step. Odd registers are the thread's second row.
    fn register(group: &Self::Group, words: &Words, index: usize) -> u32;

    /// Where a record has sub-blocks and the registers are left unscaled: both rows' scales for one, and then their addends.
    #[inline(always)]
    fn sub_block(_group: &Self::Group, _index: usize) -> [[f32; 2]; 2] {
        [[1.0; 2], [0.0; 2]]
    }

    unsafe fn wgmma<const R: usize>(sums: &mut [Self::Sum; R], a: [u32; 4], b: u64, add: bool);

    unsafe fn mma(sums: &mut [Self::Sum; 4], a: [u32; 4], b: [u32; 2]);

    /// The true value of a finished sum.
    #[inline(always)]
    fn settle(sum: Self::Sum) -> Self::Sum {
        sum
    }
}

/// The items that every `Expand` for an x of the 16-bit type `T` has alike.
macro_rules! half_products {
    ($format:expr, $method:ident) => {
        type Sum = f32;
        const FORMAT: Format = $format;
        const METHOD: Method = Method::$method;
        const X: Number = T::NUMBER;

        #[inline(always)]
        unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
            T::wgmma(sums, a, b, add);
        }

        #[inline(always)]
        unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
            T::mma(sums, a, b);
        }
    };
}
pub(crate) use half_products;

/// The 16-byte loads that a thread's codes for one step take.
#[inline(always)]
pub const fn word_loads(format: Format) -> u32 {
    format.step_bytes() / (128 * 16)
}

/// Loads a thread's codes for one step from shared memory, where `threads` threads' codes lie side by side.
#[inline(always)]
pub unsafe fn load_words(format: Format, address: Shared, threads: u32) -> Words {
    load_vectors(format, address, word_loads(format), threads * 16)
}

/// Loads the first `count` vectors of a thread's codes, which are `pitch` bytes apart. The whole warp calls it.
#[inline(always)]
pub unsafe fn load_vectors(format: Format, address: Shared, count: u32, pitch: u32) -> Words {
    let mut words: Words = zeros();
    unroll!(for load in 4 => {
        if (load as u32) < count {
            let from = address + load as u32 * pitch;
            let vector = if matches!(format.coding.order, Order::Matrices) {
                let [upper_left, upper_right, lower_left, lower_right] = from.load_matrices();
                [upper_left, lower_left, upper_right, lower_right]
            } else {
                from.load_u32x4()
            };
            unroll!(for i in 4 => { words[4 * load + i] = vector[i] });
        }
    });
    words
}

/// Walks through the records of two steps or one, which start where a group does.
pub struct Groups<E: Expand> {
    group: E::Group,
    address: Shared,
}

impl<E: Expand> Groups<E> {
    #[inline(always)]
    pub unsafe fn new(address: Shared, record: &RecordForm, seat: Seat) -> Self {
        Groups { group: E::group(address, record, seat), address }
    }

    /// The fragment with this index, counting from the first step. Take them in order.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn fragment(
        &mut self,
        words: &Words,
        index: usize,
        record: &RecordForm,
        seat: Seat,
    ) -> [u32; 4] {
        // A group is at least 32 columns.
        let column = index as u32 * E::FORMAT.step_k() / FRAGMENTS as u32;
        if E::SHORT_GROUPS
            && column != 0
            && column % 32 == 0
            && E::group_shift(record) <= column.trailing_zeros()
        {
            self.address = self.address + record.bytes;
            self.group = E::group(self.address, record, seat);
        }
        let mut fragment = zeros();
        unroll!(for register in 4 => {
            fragment[register] = E::register(&self.group, words, index % FRAGMENTS * 4 + register);
        });
        fragment
    }
}

/// Multiplies one burst. Later fragments expand while the tensor cores take the earlier ones.
#[inline(always)]
pub unsafe fn multiply<E: Expand, const R: usize>(
    sums: &mut [E::Sum; R],
    burst: Burst,
    record: &RecordForm,
    add: bool,
) {
    let tokens = 2 * R as u32;
    // A K-quant's fragment takes longer to expand than any product lasts, and other warpgroups' products would cut in.
    let is_slow = matches!(E::FORMAT.scaling, Scaling::SubBlocks(_)) && TileClass::of(tokens).is_wide();
    multiply_in_batches::<E, R>(sums, burst, burst_steps(E::FORMAT, tokens) as usize, record, add, is_slow)
}

/// The same for one step or two.
#[inline(always)]
pub unsafe fn multiply_steps<E: Expand, const R: usize>(
    sums: &mut [E::Sum; R],
    burst: Burst,
    steps: usize,
    record: &RecordForm,
    add: bool,
) {
    multiply_in_batches::<E, R>(sums, burst, steps, record, add, false)
}

/// With `whole_steps`, it expands all of a step's fragments before it multiplies any.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn multiply_in_batches<E: Expand, const R: usize>(
    sums: &mut [E::Sum; R],
    burst: Burst,
    steps: usize,
    record: &RecordForm,
    add: bool,
    whole_steps: bool,
) {
    let tokens = 2 * R as u32;
    let mut words: [Words; 2] = [zeros(), zeros()];
    unroll!(for step in 2 => {
        if step >= steps {
            return;
        }
        let address = burst.codes + step as u32 * E::FORMAT.step_bytes() + 16 * burst.seat.thread();
        words[step] = load_words(E::FORMAT, address, 128);
    });
    // A narrow product is shorter than its fence. Any other lasts long enough to hide the next fragment.
    let batch = if whole_steps || TileClass::of(tokens).is_narrow() { FRAGMENTS } else { 1 };
    let mut groups = Groups::<E>::new(burst.record, record, burst.seat);
    unroll!(for step in 2 => {
        if step >= steps {
            return;
        }
        let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for index in FRAGMENTS => {
            let fragment = groups.fragment(&words[step], step * FRAGMENTS + index, record, burst.seat);
            // Left free, the compiler expands after the fence, and ptxas then serialises the products.
            unroll!(for i in 4 => { fragments[index][i] = arch::pin(fragment[i]) });
            if (index + 1) % batch != 0 {
                return;
            }
            arch::wgmma_fence();
            unroll!(for ready in FRAGMENTS => {
                if ready / batch == index / batch {
                    let b = burst.x.operand(step as u32 * tokens, 32 * ready as u32);
                    E::wgmma(sums, fragments[ready], b, add || step + ready != 0);
                }
            });
        });
    });
    arch::wgmma_commit();
    Sum::wait(sums);
}

/// The product whose expanded weights need no more scaling before the epilogue.
pub struct Expanded<E>(PhantomData<E>);

impl<E: Expand> InnerLoop for Expanded<E> {
    type Sum = E::Sum;
    const FORMAT: Format = E::FORMAT;
    const METHOD: Method = E::METHOD;
    const X: Number = E::X;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        Expanded(PhantomData)
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [E::Sum; R], burst: Burst, record: &RecordForm) {
        multiply::<E, R>(sums, burst, record, true);
    }

    #[inline(always)]
    fn settle(sum: E::Sum, _row: usize) -> E::Sum {
        E::settle(sum)
    }
}
