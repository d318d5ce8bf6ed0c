//! Unpacks one block of each type that runs as int4 or int8 into whole numbers, scales and addends.
//!
//! A scale or addend is an f16 times an integer of at most 8 bits, which f32 holds exactly, so no weight changes.

use half::f16;

const MOST_WEIGHTS: usize = 256;
const MOST_GROUPS: usize = 16;

/// The values of IQ4_NL's and IQ4_XS's codes.
const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Weights of `q * scale + addend`. A type fills as much of each array as it has.
pub(super) struct Block {
    pub q: [i8; MOST_WEIGHTS],
    pub scales: [f32; MOST_GROUPS],
    pub addends: [f32; MOST_GROUPS],
}

impl Block {
    pub const EMPTY: Self =
        Self { q: [0; MOST_WEIGHTS], scales: [0.0; MOST_GROUPS], addends: [0.0; MOST_GROUPS] };

    #[inline(always)]
    fn set_q<const COUNT: usize>(&mut self, fields: [u8; COUNT], value: impl Fn(u8) -> i8) {
        self.q[..COUNT].copy_from_slice(&fields.map(value));
    }

    #[inline(always)]
    fn set_scales<const COUNT: usize>(&mut self, unit: f32, multiples: [i8; COUNT]) {
        self.scales[..COUNT].copy_from_slice(&multiples.map(|multiple| unit * f32::from(multiple)));
    }

    /// Q2_K subtracts them.
    #[inline(always)]
    fn set_minimums<const COUNT: usize>(&mut self, unit: f32, multiples: [u8; COUNT]) {
        self.addends[..COUNT].copy_from_slice(&multiples.map(|multiple| -unit * f32::from(multiple)));
    }
}

#[inline(always)]
fn half_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

/// The first `COUNT` fields of `bits` bits. Bytes go in runs: the lowest field of each byte of a run comes first, then
/// the next field of each, and so on.
#[inline(always)]
pub(super) fn fields<const COUNT: usize>(bytes: &[u8], bits: usize, run: usize) -> [u8; COUNT] {
    let (mut all, per_byte) = ([0; COUNT], 8 / bits);
    for (index, out) in all.chunks_exact_mut(run).enumerate() {
        let (source, shift) = (&bytes[index / per_byte * run..][..run], index % per_byte * bits);
        out.iter_mut().zip(source).for_each(|(out, byte)| *out = byte >> shift & ((1 << bits) - 1));
    }
    all
}

/// Puts `high` above the `bits` bits of `low`.
#[inline(always)]
pub(super) fn joined<const COUNT: usize>(low: [u8; COUNT], bits: u32, high: [u8; COUNT]) -> [u8; COUNT] {
    std::array::from_fn(|at| low[at] | high[at] << bits)
}

pub(super) fn q4_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half_at(bytes, 0);
    block.set_q(fields::<32>(&bytes[2..], 4, 16), |q| q as i8 - 8);
}

pub(super) fn q4_1(bytes: &[u8], block: &mut Block) {
    (block.scales[0], block.addends[0]) = (half_at(bytes, 0), half_at(bytes, 2));
    block.set_q(fields::<32>(&bytes[4..], 4, 16), |q| q as i8);
}

pub(super) fn q5_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half_at(bytes, 0);
    block.set_q(joined::<32>(fields(&bytes[6..], 4, 16), 4, fields(&bytes[2..], 1, 1)), |q| q as i8 - 16);
}

pub(super) fn q5_1(bytes: &[u8], block: &mut Block) {
    (block.scales[0], block.addends[0]) = (half_at(bytes, 0), half_at(bytes, 2));
    block.set_q(joined::<32>(fields(&bytes[8..], 4, 16), 4, fields(&bytes[4..], 1, 1)), |q| q as i8);
}

pub(super) fn q8_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half_at(bytes, 0);
    block.q[..32].copy_from_slice(bytemuck::cast_slice(&bytes[2..]));
}

pub(super) fn q2_k(bytes: &[u8], block: &mut Block) {
    let multiples: [u8; 16] = std::array::from_fn(|group| bytes[group]);
    block.set_scales(half_at(bytes, 80), multiples.map(|both| (both & 15) as i8));
    block.set_minimums(half_at(bytes, 82), multiples.map(|both| both >> 4));
    block.set_q(fields::<256>(&bytes[16..], 2, 32), |q| q as i8);
}

/// Each sub-block's multiple goes into q, since a kernel's groups are never as short as 16. The products run from -124
/// to 128, so they and the scale are negated to fit a byte.
pub(super) fn q3_k(bytes: &[u8], block: &mut Block) {
    let multiples = joined::<16>(fields(&bytes[96..], 4, 8), 4, fields(&bytes[104..], 2, 4));
    let codes = joined::<256>(fields(&bytes[32..], 2, 32), 2, fields(bytes, 1, 32));
    block.scales[0] = -half_at(bytes, 108);
    block.q = std::array::from_fn(|at| (multiples[at / 16] as i8 - 32) * (4 - codes[at] as i8));
}

pub(super) fn iq4_nl(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half_at(bytes, 0);
    block.set_q(fields::<32>(&bytes[2..], 4, 16), |q| NON_LINEAR[usize::from(q)]);
}

pub(super) fn iq4_xs(bytes: &[u8], block: &mut Block) {
    let multiples = joined::<8>(fields(&bytes[4..], 4, 1), 4, fields(&bytes[2..], 2, 1));
    block.set_scales(half_at(bytes, 0), multiples.map(|multiple| multiple as i8 - 32));
    block.set_q(fields::<256>(&bytes[8..], 4, 16), |q| NON_LINEAR[usize::from(q)]);
}

pub(super) fn tq2_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half_at(bytes, 64);
    block.set_q(fields::<256>(bytes, 2, 32), |q| q as i8 - 1);
}
