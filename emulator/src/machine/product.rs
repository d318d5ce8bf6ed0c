//! The arithmetic of the tensor cores: one small dense matrix product, laid out for the host's vector units.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::number::{CANONICAL_NAN, E4M3_VALUES};

/// Every dense `mma` and wgmma takes 32 bytes from each row of A and of B.
pub(crate) const ROW_WORDS: usize = 8;
/// Hopper keeps 13 of an FP8 sum's 23 fraction bits.
const FP8_SUM_MASK: u32 = !0x3ff;
/// tf32 is an f32 whose last 13 bits are ignored.
const TF32_MASK: u32 = !0x1fff;

/// The type of both operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    F16,
    Bf16,
    Tf32,
    S8,
    E4m3,
}

impl Element {
    #[inline(always)]
    fn decode(self, words: &[u32], to: &mut Vec<f32>) {
        let (bytes, halves) = (bytemuck::cast_slice::<_, u8>(words), bytemuck::cast_slice::<_, u16>(words));
        to.clear();
        match self {
            Self::F16 => {
                to.resize(halves.len(), 0.0);
                bytemuck::cast_slice::<_, f16>(words).convert_to_f32_slice(to);
            }
            Self::Bf16 => to.extend(halves.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16))),
            Self::Tf32 => to.extend(words.iter().map(|&bits| f32::from_bits(bits & TF32_MASK))),
            Self::S8 => to.extend(bytes.iter().map(|&bits| f32::from(bits as i8))),
            Self::E4m3 => to.extend(bytes.iter().map(|&bits| E4M3_VALUES[usize::from(bits)])),
        }
    }

    /// Adds one instruction's products to the accumulators. 64 products of bytes are exact in f32.
    #[inline(always)]
    fn accumulate<const M: usize>(self, sums: &mut [u32; M], products: &[f32; M]) {
        let pairs = sums.iter_mut().zip(products);
        if self == Self::S8 {
            // SAFETY: the products are whole numbers of magnitude at most 2^20.
            let whole = |product: f32| unsafe { product.to_int_unchecked::<i32>() };
            return pairs.for_each(|(sum, &product)| *sum = sum.wrapping_add_signed(whole(product)));
        }
        let kept = if self == Self::E4m3 { FP8_SUM_MASK } else { u32::MAX };
        for (sum, product) in pairs {
            let total = f32::from_bits(*sum) + product;
            *sum = if total.is_nan() { CANONICAL_NAN } else { total.to_bits() & kept };
        }
    }
}

/// Buffers that products reuse.
#[derive(Default)]
pub(crate) struct Scratch {
    a: Vec<f32>,
    a_columns: Vec<f32>,
    b: Vec<f32>,
    pub(super) b_words: Vec<u32>,
}

/// The operands of `sums[n][m] += sum over k of a[m][k] * b[n][k]`, as the rows' raw words.
pub(crate) struct Product<'a, const M: usize> {
    pub element: Element,
    pub a: &'a [[u32; ROW_WORDS]; M],
    /// For a 2:4 sparse A, each row's sixteen nibbles.
    pub metadata: Option<&'a [u64; M]>,
    pub b: &'a [u32],
}

impl<const M: usize> Product<'_, M> {
    pub fn add_to(&self, sums: &mut [[u32; M]], scratch: &mut Scratch) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has just been seen to have the feature.
            return unsafe { self.add_with_avx2(sums, scratch) };
        }
        self.add(sums, scratch);
    }

    /// The same operations in the same order, so every processor gives the same bits.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn add_with_avx2(&self, sums: &mut [[u32; M]], scratch: &mut Scratch) {
        self.add(sums, scratch);
    }

    #[inline(always)]
    fn add(&self, sums: &mut [[u32; M]], scratch: &mut Scratch) {
        self.element.decode(self.a.as_flattened(), &mut scratch.a);
        self.element.decode(self.b, &mut scratch.b);
        let (stored, depth) = (scratch.a.len() / M, scratch.b.len() / sums.len());
        scratch.a_columns.clear();
        scratch.a_columns.resize(depth * M, 0.0);
        let (columns, _) = scratch.a_columns.as_chunks_mut::<M>();
        for (m, row) in scratch.a.chunks_exact(stored).enumerate() {
            match self.metadata {
                None => columns.iter_mut().zip(row).for_each(|(column, &value)| column[m] = value),
                Some(metadata) => (0..stored).for_each(|i| columns[kept_column(metadata[m], i)][m] = row[i]),
            }
        }

        for (sums, b) in sums.iter_mut().zip(scratch.b.chunks_exact(depth)) {
            let mut products = [0.0; M];
            for (column, &b) in columns.iter().zip(b) {
                for m in 0..M {
                    products[m] += column[m] * b;
                }
            }
            // A NaN in B spoils every row above, but the hardware never multiplies the dropped positions.
            if let Some(metadata) = self.metadata
                && products[0].is_nan()
            {
                for (m, row) in scratch.a.chunks_exact(stored).enumerate() {
                    products[m] = (0..stored).map(|i| row[i] * b[kept_column(metadata[m], i)]).sum();
                }
            }
            self.element.accumulate(sums, &products);
        }
    }
}

/// The column of a sparse row's `index`th stored value.
#[inline(always)]
fn kept_column(metadata: u64, index: usize) -> usize {
    index / 2 * 4 + (metadata >> (2 * index) & 3) as usize
}

/// The row that a thread's A register belongs to, and its word in that row. `mma` and wgmma agree.
#[inline]
pub(crate) fn a_place(member: usize, register: usize) -> (usize, usize) {
    (first_row(member) + register % 2 * 8, register / 2 * 4 + member % 4)
}

/// The column and row of a thread's accumulator.
#[inline]
pub(crate) fn sum_place(member: usize, register: usize) -> (usize, usize) {
    (register / 4 * 8 + member % 4 * 2 + register % 2, first_row(member) + register / 2 % 2 * 8)
}

#[inline]
pub(super) fn first_row(member: usize) -> usize {
    member / 32 * 16 + member % 32 / 4
}
