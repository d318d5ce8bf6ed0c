//! 16-bit weights. They are stored as fragments, so they go from shared memory to the tensor cores as they are.

use core::marker::PhantomData;

use crate::catalog::formats::{PLAIN_BF16, PLAIN_F16};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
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
