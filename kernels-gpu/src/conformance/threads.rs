//! Probes of arithmetic, special registers, the warp's exchanges, and ordinary loads and stores.

use super::ProbeParams;
use crate::arch::*;

/// Runs one instruction on each thread's three operands.
#[inline(always)]
pub unsafe fn math(params: &ProbeParams) {
    let index = u64::from(block_index() * 256 + thread_index());
    let [a, b, c, _] = load_global_u32x4(params.input + 16 * index);
    let (x, y, z) = (f32::from_bits(a), f32::from_bits(b), f32::from_bits(c));
    let result = match params.variant {
        0 => and_or(a, b, c),
        1 => and_xor(a, b, c),
        2 => permute_bytes(a, b, c),
        3 => fma(x, y, z).to_bits(),
        4 => fma_f16x2(a, b, c),
        5 => fma_bf16x2(a, b, c),
        6 => low_f16(a).to_bits(),
        7 => high_f16(a).to_bits(),
        8 => pack_f16x2(x, y),
        9 => pack_bf16x2(x, y),
        10 => pack_e4m3x2(x, y),
        11 => round_to_i8(x) as u32,
        12 => tanh_approx(x).to_bits(),
        13 => exp2_approx(x).to_bits(),
        14 => reciprocal_approx(x).to_bits(),
        15 => rsqrt_approx(x).to_bits(),
        16 => widen_low_e4m3x2(a),
        17 => widen_high_e4m3x2(a),
        18 => low_twice(a),
        19 => high_twice(a),
        20 => byte_distances(a, b),
        21 => narrow_f16x2(a),
        22 => shuffle_in_quad(a, b),
        _ => return trap(),
    };
    store_global_u32(params.output + 4 * index, result);
}

/// Blocks of 64 threads write eight words each, after a first 16 bytes that take the largest input.
#[inline(always)]
pub unsafe fn warp(params: &ProbeParams) {
    allow_next_kernel();
    wait_for_previous_kernel();
    let (index, lane) = (u64::from(block_index() * 64 + thread_index()), thread_index() % 32);
    let [value, source] = load_global_u32x2(params.input + 8 * index);
    raise_global_u32(params.output, value);

    // Which lane wins is not defined, only that one does, and the same one again.
    let (first, second) = (elect_one(), elect_one());
    let lanes_between =
        warp_max(if first { lane + 1 } else { 0 }) + warp_max(if first { 32 - lane } else { 0 });
    let to = params.output + 16 + 32 * index;
    store_global_u32x4(to, [thread_index(), block_index(), block_count(), shared_base() % 1024]);
    let exchanged = [shuffle(value, source), warp_max(value), lanes_between, (first == second) as u32];
    store_global_u32x4(to + 16, exchanged);
}

/// Two warpgroups that start with 32 registers trade some, and a value outlives the trade.
#[inline(always)]
pub unsafe fn registers(params: &ProbeParams) {
    let offset = 4 * u64::from(thread_index());
    let value = pin(load_global_u32(params.input + offset));
    if shuffle(thread_index() / 128, 0) == 0 {
        release_registers::<24>();
    } else {
        claim_registers::<40>();
    }
    store_global_u32(params.output + offset, value);
}

/// 64 threads reverse an array of each width through shared memory, then show how narrow loads widen.
#[inline(always)]
pub unsafe fn memory(params: &ProbeParams) {
    let (thread, base) = (thread_index(), shared_base());
    // The arrays of 16, 8, 4, 2 and 1 bytes follow one another.
    let place = |width: u32, index: u32| 2048 - 128 * width + width * index;
    let from = |width| params.input + u64::from(place(width, thread));
    let to = |width| params.output + u64::from(place(width, thread));
    let (own, mirrored) = (|width| base + place(width, thread), |width| base + place(width, 63 - thread));

    let (byte, half) = (load_global_u8(from(1)), load_global_u16(from(2)));
    store_shared_u8(own(1), byte | 0xabcd_ef00);
    store_shared_u16(own(2), half | 0xabcd_0000);
    store_shared_u32(own(4), load_global_u32(from(4)));
    store_shared_u32x2(own(8), load_global_u32x2(from(8)));
    store_shared_u32x4(own(16), load_global_u32x4(from(16)));
    sync_threads(3, 64);
    let (their_byte, their_half) = (load_shared_u8(mirrored(1)), load_shared_u16(mirrored(2)));
    store_global_u8(to(1), their_byte | 0xabcd_ef00);
    store_global_u16(to(2), their_half | 0xabcd_0000);
    store_global_u32(to(4), load_shared_u32(mirrored(4)));
    store_global_u32x2(to(8), load_shared_u32x2(mirrored(8)));
    store_global_u32x4(to(16), load_shared_u32x4(mirrored(16)));
    store_global_u32x4(to(16) + 2048, [byte, half, their_byte, their_half]);
}

/// 64 threads each add 3 to one counter, and store its last value at the place that its earlier one names.
#[inline(always)]
pub unsafe fn counter(params: &ProbeParams) {
    if thread_index() == 0 {
        store_shared_u32(shared_base(), 0);
    }
    sync_threads(0, 64);
    let before = add_shared_u32(shared_base(), 3);
    sync_threads(0, 64);
    store_global_u32(params.output + 4 * u64::from(before / 3), load_shared_u32(shared_base()));
}

/// Blocks of one warp draw numbers from the output's first word. Each waits until those before it have counted themselves in
/// the second, and then stores its predecessor's word plus the sum of its lanes' inputs. Both counters start at `variant`.
#[inline(always)]
pub unsafe fn relay(params: &ProbeParams) {
    trust_earlier_kernels();
    let mut number = 0;
    if thread_index() == 0 {
        number = add_global_u32(params.output, 1).wrapping_sub(params.variant);
    }
    let number = shuffle(number, 0);
    let sum = warp_sum(load_global_u32(params.input + 4 * u64::from(32 * number + thread_index())));
    if thread_index() == 0 {
        wait_for_count(params.output + 4, params.variant + number);
        let earlier = params.output + 8 + 4 * u64::from(number);
        store_global_u32(earlier + 4, load_global_u32(earlier).wrapping_add(sum));
        count_up(params.output + 4);
    }
}

/// Each block of one warp waits for the flag of the one before, adds its inputs to that one's, and raises its own. A block's
/// output is a flag, 8 unused bytes and 32 words.
#[inline(always)]
pub unsafe fn chain(params: &ProbeParams) {
    const FLAG: u64 = 0x0123_4567_89ab_cdef;
    rely_on_block_order();
    let (own, offset) = (params.output + 144 * u64::from(block_index()), 16 + 4 * u64::from(thread_index()));
    let mut word = load_global_u32(params.input + 4 * u64::from(32 * block_index() + thread_index()));
    if block_index() != 0 {
        wait_for_flag(own - 144, FLAG);
        word = word.wrapping_add(load_global_u32(own - 144 + offset));
    }
    store_global_u32(own + offset, word);
    sync_warp();
    if thread_index() == 0 {
        raise_flag(own, FLAG);
    }
}

/// One warp loads four matrices from rows `5 lane % 32`, and stores their transposes, and then them, to rows `3 lane % 32`.
#[inline(always)]
pub unsafe fn matrices(params: &ProbeParams) {
    let (lane, base) = (thread_index(), shared_base());
    let offset = u64::from(16 * lane);
    store_shared_u32x4(base + 16 * lane, load_global_u32x4(params.input + offset));
    sync_warp();
    let fragments = load_matrices(base + 16 * (5 * lane % 32));
    store_global_u32x4(params.output + offset, fragments);
    store_matrices_transposed(base + 512 + 16 * (3 * lane % 32), fragments);
    sync_warp();
    store_global_u32x4(params.output + 512 + offset, load_shared_u32x4(base + 512 + 16 * lane));
    store_global_u32x4(params.output + 1024 + offset, load_matrices_transposed(base + 16 * (5 * lane % 32)));
    store_matrices(base + 1024 + 16 * (3 * lane % 32), fragments);
    sync_warp();
    store_global_u32x4(params.output + 1536 + offset, load_shared_u32x4(base + 1024 + 16 * lane));
}
