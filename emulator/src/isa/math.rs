//! Arithmetic and conversions. The approximations give the nearest f32, which lies within PTX's bounds.

use std::panic::Location;

use half::{bf16, f16};

use crate::machine::require_of_card;
use crate::number::{E4M3_VALUES, bf16_bits, canonical, e4m3_bits, f16_bits, flush_subnormal, fma_to_odd};

/// `lop3.b32` with table 0xEA.
#[inline]
pub fn and_or(value: u32, mask: u32, bits: u32) -> u32 {
    (value & mask) | bits
}

/// `lop3.b32` with table 0x6A.
#[inline]
pub fn and_xor(value: u32, mask: u32, bits: u32) -> u32 {
    (value & mask) ^ bits
}

/// `prmt.b32`. A nibble's top bit spreads the chosen byte's sign over it.
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let byte = bytes[(selector >> shift & 7) as usize];
        if selector >> shift & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

/// `vabsdiff4.u32.u32.u32`.
pub fn byte_distances(a: u32, b: u32) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| a.to_le_bytes()[i].abs_diff(b.to_le_bytes()[i])))
}

/// `fma.rn.f32`.
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    canonical(a.mul_add(b, c))
}

/// `fma.rn.f16x2`.
pub fn fma_f16x2(a: u32, b: u32, c: u32) -> u32 {
    let half = |widen: fn(u32) -> f32| fma_to_odd(widen(a), widen(b), widen(c));
    pack_f16x2(half(low_f16), half(high_f16))
}

/// `fma.rn.bf16x2`.
pub fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 {
    let widen = |pair: u32, shift: u32| bf16::from_bits((pair >> shift) as u16).to_f32();
    let half = |shift| fma_to_odd(widen(a, shift), widen(b, shift), widen(c, shift));
    pack_bf16x2(half(0), half(16))
}

/// `cvt.f32.f16` of a pair's low half.
pub fn low_f16(pair: u32) -> f32 {
    canonical(f16::from_bits(pair as u16).to_f32_const())
}

/// `cvt.f32.f16` of a pair's high half.
pub fn high_f16(pair: u32) -> f32 {
    low_f16(pair >> 16)
}

/// `mov.b32` of a pair's low half to both halves.
pub fn low_twice(pair: u32) -> u32 {
    pair << 16 | pair & 0xffff
}

/// `mov.b32` of a pair's high half to both halves.
pub fn high_twice(pair: u32) -> u32 {
    low_twice(pair >> 16)
}

/// `cvt.rn.f16x2.f32`.
pub fn pack_f16x2(low: f32, high: f32) -> u32 {
    f16_bits(low) | f16_bits(high) << 16
}

/// `cvt.rn.bf16x2.f32`.
pub fn pack_bf16x2(low: f32, high: f32) -> u32 {
    bf16_bits(low) | bf16_bits(high) << 16
}

/// `cvt.rn.satfinite.e4m3x2.f32`.
#[track_caller]
pub fn pack_e4m3x2(low: f32, high: f32) -> u32 {
    require_of_card(Location::caller(), |cluster| cluster.require_e4m3());
    e4m3_bits(low) | e4m3_bits(high) << 8
}

/// `cvt.rn.satfinite.e4m3x2.f16x2`.
#[track_caller]
pub fn narrow_f16x2(pair: u32) -> u32 {
    pack_e4m3x2(low_f16(pair), high_f16(pair))
}

/// `cvt.rn.f16x2.e4m3x2` of a word's low half.
#[track_caller]
pub fn widen_low_e4m3x2(bytes: u32) -> u32 {
    require_of_card(Location::caller(), |cluster| cluster.require_e4m3());
    let [low, high, ..] = bytes.to_le_bytes().map(|code| E4M3_VALUES[usize::from(code)]);
    pack_f16x2(low, high)
}

/// `cvt.rn.f16x2.e4m3x2` of a word's high half.
#[track_caller]
pub fn widen_high_e4m3x2(bytes: u32) -> u32 {
    widen_low_e4m3x2(bytes >> 16)
}

/// `cvt.rni.sat.s8.f32`.
pub fn round_to_i8(value: f32) -> i32 {
    (value.round_ties_even() as i8).into()
}

/// `tanh.approx.f32`.
pub fn tanh_approx(value: f32) -> f32 {
    canonical(f64::from(value).tanh() as f32)
}

/// `ex2.approx.ftz.f32`.
pub fn exp2_approx(value: f32) -> f32 {
    canonical(flush_subnormal(f64::from(value).exp2() as f32))
}

/// `rcp.approx.ftz.f32`.
pub fn reciprocal_approx(value: f32) -> f32 {
    canonical(flush_subnormal(flush_subnormal(value).recip()))
}

/// `rsqrt.approx.ftz.f32`.
pub fn rsqrt_approx(value: f32) -> f32 {
    canonical(f64::from(flush_subnormal(value)).sqrt().recip() as f32)
}
