//! Arithmetic and conversions.

use rand::Rng;

use crate::case::{Case, Want, random, random_bytes};
use crate::number::{BF16, E4M3, F16, Format};

const THREADS: usize = 256;
const SPECIAL: [f32; 8] = [0.0, 1e-40, f32::MIN_POSITIVE, 1.0, 1e9, f32::MAX, f32::INFINITY, f32::NAN];

type Operands = [u32; 3];

/// Runs the probe's instruction number `variant`.
fn case(variant: u32, name: &str, mut operands: Vec<Operands>, want: impl Fn(Operands) -> Want) -> Case {
    operands.resize(operands.len().next_multiple_of(THREADS), [0; 3]);
    let input: Vec<[u32; 4]> = operands.iter().map(|&[a, b, c]| [a, b, c, 0]).collect();
    let wants = operands.iter().copied().map(want).collect();
    let mut case =
        Case::new(name, "probe_math", THREADS as u32, bytemuck::cast_slice(&input).to_vec(), wants);
    case.config.grid[0] = (operands.len() / THREADS) as u32;
    case.params.variant = variant;
    case.describe = Box::new(move |i| format!("operands {:08x?}", operands[i]));
    case
}

pub fn trap() -> Case {
    case(u32::MAX, "trap", vec![[0; 3]], |_| Want::Nan)
}

fn random_operands(count: usize) -> Vec<Operands> {
    bytemuck::pod_collect_to_vec(&random_bytes(12 * count))
}

/// The values and the special ones, with both signs.
fn signed(values: impl Iterator<Item = f32>) -> Vec<u32> {
    values.chain(SPECIAL).flat_map(|value| [value.to_bits(), (-value).to_bits()]).collect()
}

fn triples(values: &[u32]) -> impl Iterator<Item = Operands> {
    values.iter().flat_map(move |&a| values.iter().flat_map(move |&b| values.iter().map(move |&c| [a, b, c])))
}

fn around(value: f32) -> [f32; 3] {
    [value.next_down(), value, value.next_up()]
}

fn widen(bits: u32) -> f64 {
    f32::from_bits(bits).into()
}

/// Every value of the format, and every midpoint with its neighbours in f32, up to the one past the largest.
fn pack(variant: u32, name: &str, format: Format) -> Case {
    let near = |code| around(format.midpoint(code) as f32).into_iter().chain([format.value(code) as f32]);
    let values = signed((0..=format.largest).flat_map(near).chain([449.0, 480.0, 512.0]));
    // The 16-bit formats have too many values to try each in both halves.
    let count = if format.bits == 8 { values.len() } else { values.len() / 2 };
    let operands = values.iter().zip(values.iter().rev()).take(count).map(|(&a, &b)| [a, b, 0]).collect();
    case(variant, name, operands, |[a, b, _]| {
        Want::Bits(format.round(widen(a)) | format.round(widen(b)) << format.bits)
    })
}

fn packed_fma(variant: u32, name: &str, format: Format) -> Case {
    let special = [0.0, 1.0, format.value(1), format.value(format.largest), f64::INFINITY, f64::NAN];
    let special: Vec<u32> =
        special.into_iter().flat_map(|value| [value, -value].map(|v| format.round(v))).collect();
    // Products of 1.5 are often ties, which only an addend too small to survive a first rounding breaks.
    let (one, tie_maker) = (format.round(1.0), format.round(1.5));
    let ties = (one..one + 256).flat_map(|a| [0, 1, 0x8001].map(|c| [a, tie_maker, c]));
    let mut random = random();
    let close = (0..4096).map(|_| [(); 3].map(|()| format.round(random.random_range(-4.0..4.0))));
    let halves: Vec<Operands> = triples(&special).chain(ties).chain(close).collect();
    let pairs =
        halves.iter().zip(halves.iter().rev()).map(|(low, high)| [0, 1, 2].map(|i| low[i] | high[i] << 16));
    case(variant, name, pairs.chain(random_operands(8192)).collect(), |operands| {
        let half = |shift: u32| {
            let [a, b, c] = operands.map(|pair| format.value(pair >> shift & 0xffff));
            format.round_sum(a * b, c) << shift
        };
        Want::Bits(half(0) | half(16))
    })
}

/// An approximation over a sweep, within `relative` of the function. `ftz` counts subnormals as zero.
fn approximation(
    variant: u32,
    name: &str,
    limit: f32,
    ftz: bool,
    relative: f64,
    function: fn(f64) -> f64,
) -> Case {
    let sweep =
        (0..2048).map(|i| limit * i as f32 / 2039.0).chain((-125..125).map(|power| 1.3 * 2f32.powi(power)));
    let flush = |value: f64| if ftz && value.abs() < f32::MIN_POSITIVE.into() { 0.0 * value } else { value };
    case(variant, name, signed(sweep).into_iter().map(|a| [a, 0, 0]).collect(), |[a, ..]| {
        let exact = flush(function(flush(widen(a))));
        match exact as f32 {
            value if value == 0.0 || !value.is_finite() || !widen(a).is_finite() => Want::float(value),
            _ => Want::Near { exact, bound: exact.abs() * relative },
        }
    })
}

fn permuted([low, high, selector]: Operands) -> Want {
    let bytes = [low.to_le_bytes(), high.to_le_bytes()].concat();
    Want::Bits(u32::from_le_bytes([0, 1, 2, 3].map(|i| match (selector >> (4 * i)) as usize % 16 {
        nibble @ 0..8 => bytes[nibble],
        nibble if bytes[nibble - 8] >= 128 => 255,
        _ => 0,
    })))
}

fn nearest_i8([a, ..]: Operands) -> Want {
    let value = if widen(a).is_nan() { 0.0 } else { widen(a).clamp(-128.0, 127.0) };
    let distance = |whole: i32| ((f64::from(whole) - value).abs(), whole & 1);
    let nearest = (-128..128).min_by(|&a, &b| distance(a).partial_cmp(&distance(b)).unwrap());
    Want::Bits(nearest.unwrap() as u32)
}

/// Every pair of e4m3 codes that are numbers, in the half of a word that starts at bit `shift`.
fn widened_e4m3(variant: u32, name: &str, shift: u32) -> Case {
    let values = move |word: u32| [0, 8].map(|byte| E4M3.value(word >> (shift + byte) & 0xff));
    let words = (0..1 << 16).map(|pair: u32| (pair | !pair << 16).rotate_left(shift));
    let operands =
        words.filter(|&word| !values(word).iter().any(|value| value.is_nan())).map(|word| [word, 0, 0]);
    case(variant, name, operands.collect(), |[a, ..]| {
        let [low, high] = values(a).map(|value| F16.round(value));
        Want::Bits(low | high << 16)
    })
}

pub fn cases() -> Vec<Case> {
    let every_f16 = || (0..1 << 16).map(|code: u32| [code | !code << 16, 0, 0]).collect();
    let halves = signed((0..260).flat_map(|halves| around(halves as f32 / 2.0)));
    // With the rounded product as the addend, only a fused operation leaves anything.
    let cancelling =
        random_operands(1024).into_iter().map(|[a, b, _]| [a, b, (-(widen(a) * widen(b)) as f32).to_bits()]);
    let fused = triples(&signed([].into_iter())).chain(cancelling).chain(random_operands(1024)).collect();
    // The bounds count ulps from the rounded result, which is itself half an ulp out.
    let ulps = |count: f64| (count + 0.5) * f64::from(f32::EPSILON);
    vec![
        case(0, "and_or", random_operands(256), |[a, b, c]| Want::Bits((a | c) & (b | c))),
        case(1, "and_xor", random_operands(256), |[a, b, c]| Want::Bits((a & b & !c) | (!(a & b) & c))),
        case(2, "permute_bytes", random_operands(1024), permuted),
        case(3, "fma", fused, |operands| {
            let [a, b, c] = operands.map(f32::from_bits);
            Want::float(a.mul_add(b, c))
        }),
        packed_fma(4, "fma_f16x2", F16),
        packed_fma(5, "fma_bf16x2", BF16),
        case(6, "low_f16", every_f16(), |[a, ..]| Want::float(F16.value(a & 0xffff) as f32)),
        case(7, "high_f16", every_f16(), |[a, ..]| Want::float(F16.value(a >> 16) as f32)),
        pack(8, "pack_f16x2", F16),
        pack(9, "pack_bf16x2", BF16),
        pack(10, "pack_e4m3x2", E4M3),
        case(11, "round_to_i8", halves.into_iter().map(|a| [a, 0, 0]).collect(), nearest_i8),
        approximation(12, "tanh_approx", 10.0, false, 1.0 / 2048.0, f64::tanh),
        approximation(13, "exp2_approx", 150.0, true, ulps(2.0), f64::exp2),
        approximation(14, "reciprocal_approx", 1000.0, true, ulps(1.0), f64::recip),
        approximation(15, "rsqrt_approx", 1000.0, true, ulps(2.0), |value| value.sqrt().recip()),
        widened_e4m3(16, "widen_low_e4m3x2", 0),
        widened_e4m3(17, "widen_high_e4m3x2", 16),
        case(18, "low_twice", random_operands(256), |[a, ..]| Want::Bits(a % 0x1_0000 * 0x1_0001)),
        case(19, "high_twice", random_operands(256), |[a, ..]| Want::Bits(a / 0x1_0000 * 0x1_0001)),
        case(20, "byte_distances", random_operands(1024), |[a, b, _]| {
            let [a, b] = [a, b].map(u32::to_le_bytes);
            Want::Bits(u32::from_le_bytes([0, 1, 2, 3].map(|i| a[i].max(b[i]) - a[i].min(b[i]))))
        }),
        case(21, "narrow_f16x2", every_f16(), |[a, ..]| {
            Want::Bits(E4M3.round(F16.value(a & 0xffff)) | E4M3.round(F16.value(a >> 16)) << 8)
        }),
        case(
            22,
            "shuffle_in_quad",
            (0..THREADS as u32).map(|i| [i, i * 7 / 3 % 4, 0]).collect(),
            |[a, b, _]| Want::Bits(a - a % 4 + b),
        ),
    ]
}
