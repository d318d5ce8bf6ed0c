//! 16-bit weights. The tensor cores take them as they are stored, unless x has the other type.

use core::marker::PhantomData;

use crate::arch;
use crate::catalog::formats::{PLAIN_BF16, PLAIN_F16};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::direct::Operand;
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::Half;
use crate::tile::shared::Shared;

/// Weights of type `W`, which are rounded to x's type `T` if that is the other one.
pub struct Plain<W, T>(PhantomData<(W, T)>);

impl<W: Half, T: Half> Expand for Plain<W, T> {
    half_products!(if W::IS_BF16 { PLAIN_BF16 } else { PLAIN_F16 }, Native);
    type Group = ();

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        if W::IS_BF16 == T::IS_BF16 {
            return words[index];
        }
        let [low, high] = W::unpack(words[index]);
        T::pack(low, high)
    }
}

impl<T: Half> Operand for Plain<T, T> {
    type Sum = f32;
    const FORMAT: Format = <Self as Expand>::FORMAT;
    const METHOD: Method = Method::Native;
    const X: Number = T::NUMBER;

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: u64, b: u64, add: bool) {
        if T::IS_BF16 {
            arch::wgmma_bf16_shared(sums, a, b, add)
        } else {
            arch::wgmma_f16_shared(sums, a, b, add)
        }
    }
}
