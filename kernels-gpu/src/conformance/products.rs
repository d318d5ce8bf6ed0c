//! Probes of the tensor cores. Sums travel as their bits.

use super::{copies::fill_shared, ProbeParams, WGMMA_INPUT};
use crate::arch::*;
use crate::tile::unroll;

#[inline(always)]
fn floats([a, b, c, d]: [u32; 4]) -> [f32; 4] {
    [f32::from_bits(a), f32::from_bits(b), f32::from_bits(c), f32::from_bits(d)]
}

/// One warp's product on f16, bf16, s8, e4m3 or tf32, for variants 0, 1, 2, 3 and any other. A lane's input is its A, sums and B.
#[inline(always)]
pub unsafe fn mma(params: &ProbeParams) {
    let lane = u64::from(thread_index());
    let from = params.input + 48 * lane;
    let (a, d, b) = (load_global_u32x4(from), load_global_u32x4(from + 16), load_global_u32x2(from + 32));
    let (mut real, mut whole) = (floats(d), [d[0] as i32, d[1] as i32, d[2] as i32, d[3] as i32]);
    match params.variant {
        0 => mma_f16(&mut real, a, b),
        1 => mma_bf16(&mut real, a, b),
        2 => mma_i8(&mut whole, a, b),
        3 => mma_e4m3(&mut real, a, b),
        _ => mma_tf32(&mut real, a, b),
    }
    unroll!(for i in 4 => {
        let bits = if params.variant != 2 { real[i].to_bits() } else { whole[i] as u32 };
        store_global_u32(params.output + 16 * lane + 4 * i as u64, bits);
    });
}

/// The operands of one wgmma. Each instruction takes those that it needs.
#[derive(Clone, Copy)]
struct Operands {
    fragment: [u32; 4],
    metadata: u32,
    a: u64,
    b: u64,
    add: bool,
}

/// Defines a probe of two chained wgmma, at whichever width the parameters ask for. Only some have those between the multiples of 8 sums.
macro_rules! wgmma_probe {
    ($name:ident: $sum:ty, $wait:ident, |$d:ident, $o:ident| $product:expr $(, $between:literal)*) => {
        #[inline(always)]
        pub unsafe fn $name(params: &ProbeParams) {
            #[inline(always)]
            unsafe fn run<const R: usize>(params: &ProbeParams, first: Operands, second: Operands) {
                let place = |group: usize| 16 * (128 * group as u64 + u64::from(thread_index()));
                let mut sums: [$sum; R] = core::mem::zeroed();
                unroll!(for group in R / 4 => {
                    let words = load_global_u32x4(params.input + u64::from(WGMMA_INPUT[2]) + place(group));
                    unroll!(for i in 4 => { sums[4 * group + i] = <$sum>::from_ne_bytes(words[i].to_ne_bytes()) });
                });
                wgmma_fence();
                let ($d, $o) = (&mut sums, first);
                $product;
                let ($d, $o) = (&mut sums, second);
                $product;
                wgmma_commit();
                $wait(&mut sums);
                unroll!(for group in R / 4 => {
                    let bits = |i: usize| u32::from_ne_bytes(sums[4 * group + i].to_ne_bytes());
                    store_global_u32x4(params.output + place(group), [bits(0), bits(1), bits(2), bits(3)]);
                });
            }

            fill_shared(params.input + u64::from(WGMMA_INPUT[3]), params.bytes);
            let (first, second) = (operands::<0>(params), operands::<1>(params));
            match params.sums {
                4 => run::<4>(params, first, second),
                8 => run::<8>(params, first, second),
                16 => run::<16>(params, first, second),
                24 => run::<24>(params, first, second),
                32 => run::<32>(params, first, second),
                40 => run::<40>(params, first, second),
                48 => run::<48>(params, first, second),
                56 => run::<56>(params, first, second),
                64 => run::<64>(params, first, second),
                72 => run::<72>(params, first, second),
                80 => run::<80>(params, first, second),
                88 => run::<88>(params, first, second),
                96 => run::<96>(params, first, second),
                104 => run::<104>(params, first, second),
                112 => run::<112>(params, first, second),
                $($between => run::<$between>(params, first, second),)*
                _ => run::<128>(params, first, second),
            }
        }
    };
}

#[inline(always)]
unsafe fn operands<const STEP: usize>(params: &ProbeParams) -> Operands {
    let index = u64::from(2 * thread_index()) + STEP as u64;
    let start = u64::from(shared_base() & 0x3ffff) >> 4;
    Operands {
        fragment: load_global_u32x4(params.input + u64::from(WGMMA_INPUT[0]) + 16 * index),
        metadata: load_global_u32(params.input + u64::from(WGMMA_INPUT[1]) + 4 * index),
        a: params.descriptors[STEP][0] + start,
        b: params.descriptors[STEP][1] + start,
        add: STEP == 1 || params.add != 0,
    }
}

#[inline(always)]
unsafe fn wait_behind_an_empty_group<const R: usize>(sums: &mut [f32; R]) {
    wgmma_commit();
    wgmma_wait_earlier_f32(sums);
}

#[inline(always)]
unsafe fn wait_for_reads_first<const R: usize>(sums: &mut [i32; R]) {
    wgmma_commit();
    wgmma_wait_for_earlier_reads();
    wgmma_wait_i32(sums);
}

wgmma_probe!(f16: f32, wgmma_wait_f32, |d, o| wgmma_f16(d, o.fragment, o.b, o.add));
wgmma_probe!(bf16: f32, wgmma_wait_f32, |d, o| wgmma_bf16(d, o.fragment, o.b, o.add));
wgmma_probe!(s8: i32, wgmma_wait_i32, |d, o| wgmma_i8(d, o.fragment, o.b, o.add));
wgmma_probe!(f16_shared: f32, wgmma_wait_f32, |d, o| wgmma_f16_shared(d, o.a, o.b, o.add), 52);
wgmma_probe!(bf16_shared: f32, wgmma_wait_f32, |d, o| wgmma_bf16_shared(d, o.a, o.b, o.add), 52);
wgmma_probe!(s8_shared: i32, wait_for_reads_first, |d, o| wgmma_i8_shared(d, o.a, o.b, o.add));
wgmma_probe!(e4m3: f32, wgmma_wait_f32, |d, o| wgmma_e4m3(d, o.a, o.b, o.add), 36, 44, 52, 60, 68, 76, 84);
wgmma_probe!(e4m3_fragment: f32, wait_behind_an_empty_group, |d, o| wgmma_e4m3_fragment(d, o.fragment, o.b, o.add));
wgmma_probe!(sparse: f32, wgmma_wait_f32, |d, o| wgmma_sparse_e4m3(d, o.a, o.b, o.metadata, o.add));
