//! Arithmetic and conversions. Each rounds to nearest even unless it is an approximation.
//! A pair holds its first element in the low bits.

use core::arch::asm;

macro_rules! pure {
    ($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $ptx:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name($($argument: $type),*) -> $result {
            let result;
            // SAFETY: a function of its registers alone.
            unsafe { asm!($ptx, out(reg32) result, $(in(reg32) $argument,)* options(pure, nomem)) };
            result
        }
    };
}

pure! {
    /// `(value & mask) | bits`, in one instruction.
    and_or(value: u32, mask: u32, bits: u32) -> u32 = "lop3.b32 {}, {}, {}, {}, 0xEA;"
}
pure! {
    /// `(value & mask) ^ bits`, in one instruction.
    and_xor(value: u32, mask: u32, bits: u32) -> u32 = "lop3.b32 {}, {}, {}, {}, 0x6A;"
}
pure! {
    /// Byte i of the result is the byte of `high:low` that nibble i of `selector` numbers, from 0 to 7.
    permute_bytes(low: u32, high: u32, selector: u32) -> u32 = "prmt.b32 {}, {}, {}, {};"
}
pure! {
    /// How far each unsigned byte is from the other word's.
    byte_distances(a: u32, b: u32) -> u32 = "{{ .reg .b32 z; mov.b32 z, 0; vabsdiff4.u32.u32.u32 {}, {}, {}, z; }}"
}
pure! {
    /// `a * b + c` with one rounding.
    fma(a: f32, b: f32, c: f32) -> f32 = "fma.rn.f32 {}, {}, {}, {};"
}
pure! {
    /// `a * b + c` on pairs of f16.
    fma_f16x2(a: u32, b: u32, c: u32) -> u32 = "fma.rn.f16x2 {}, {}, {}, {};"
}
pure! {
    /// `a * b + c` on pairs of bf16.
    fma_bf16x2(a: u32, b: u32, c: u32) -> u32 = "fma.rn.bf16x2 {}, {}, {}, {};"
}
pure! {
    /// The first f16 of a pair.
    low_f16(pair: u32) -> f32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}"
}
pure! {
    /// The second f16 of a pair.
    high_f16(pair: u32) -> f32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, h; }}"
}
pure! {
    /// A pair's low half in both halves. Unlike a permutation, ptxas folds it into the instruction that takes it.
    low_twice(pair: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{l, l}}; }}"
}
pure! {
    /// The same for its high half.
    high_twice(pair: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{h, h}}; }}"
}
pure! {
    /// A pair of f16.
    pack_f16x2(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 {0}, {2}, {1};"
}
pure! {
    /// A pair of bf16.
    pack_bf16x2(low: f32, high: f32) -> u32 = "cvt.rn.bf16x2.f32 {0}, {2}, {1};"
}
pure! {
    /// A pair of e4m3 in the low 16 bits, saturating at 448. From Ada on.
    pack_e4m3x2(low: f32, high: f32) -> u32 =
        "{{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, {2}, {1}; cvt.u32.u16 {0}, h; }}"
}
pure! {
    /// The same from a pair of f16.
    narrow_f16x2(pair: u32) -> u32 = "{{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f16x2 h, {1}; cvt.u32.u16 {0}, h; }}"
}
pure! {
    /// The pair of f16 that equals the pair of e4m3 in the low 16 bits. From Ada on.
    widen_low_e4m3x2(bytes: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, l; }}"
}
pure! {
    /// The same for the high 16 bits.
    widen_high_e4m3x2(bytes: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, h; }}"
}
pure! {
    /// The nearest value from -128 to 127, or 0 for NaN.
    round_to_i8(value: f32) -> i32 = "cvt.rni.sat.s8.f32 {}, {};"
}
pure! {
    /// tanh, with a relative error of at most 2^-11.
    tanh_approx(value: f32) -> f32 = "tanh.approx.f32 {}, {};"
}
pure! {
    /// 2 to this power, within 2 ulp. A subnormal result is zero.
    exp2_approx(value: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};"
}
pure! {
    /// The reciprocal, within 1 ulp. Subnormals count as zero.
    reciprocal_approx(value: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};"
}
pure! {
    /// The reciprocal of the square root, within 2 ulp. Subnormals count as zero.
    rsqrt_approx(value: f32) -> f32 = "rsqrt.approx.ftz.f32 {}, {};"
}
