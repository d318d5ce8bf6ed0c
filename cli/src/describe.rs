//! A layer's format, in words.

use lowbit::{ActivationScaling, Weights};
use lowbit_formats::{A8Input, Fp8Scales, Groups, Int8Scaling, IntWeights};

pub fn describe(weights: &Weights) -> String {
    let mut notes = vec![weights.format_name().to_owned()];
    match weights {
        Weights::Plain(plain) => notes[0] = plain.values().dtype().to_string(),
        Weights::Int(int) => notes.extend(integer_notes(int)),
        Weights::Fp8(fp8) => notes.push(fp8_note(fp8.scales()).into()),
        Weights::Fp8A16(fp8) => notes.push(fp8_note(fp8.scales()).into()),
        Weights::Fp4(fp4) if fp4.made_for_4_bit_x() => notes.push("W4A4, run with 16-bit x".into()),
        Weights::A8(a8) => {
            notes.extend(integer_notes(a8.integers()));
            if let A8Input::Int8(scaling) = a8.input() {
                notes.push(int8_note(scaling).into());
            }
        }
        _ => {}
    }
    notes.extend(weights.activations().map(|scaling| match scaling {
        ActivationScaling::Static(_) => "static x".into(),
        dynamic => format!("x per {dynamic:?}").to_lowercase(),
    }));
    notes.extend(weights.bias().map(|_| "bias".into()));
    notes.join(", ")
}

fn integer_notes(int: &IntWeights) -> impl Iterator<Item = String> {
    let groups = match int.groups() {
        Groups::PerChannel => "per channel".into(),
        Groups::Size(size) => format!("groups of {size}"),
        _ => format!("{} act-order groups", int.group_count()),
    };
    let offsets = [int.zero_points().map(|_| "zero points"), int.zeros().map(|_| "addends")];
    [groups].into_iter().chain(offsets.into_iter().flatten().map(str::to_owned))
}

fn fp8_note(scales: &Fp8Scales) -> &'static str {
    match scales {
        Fp8Scales::Tensor(_) => "per tensor",
        Fp8Scales::Channel(_) => "per channel",
        _ => "per block",
    }
}

fn int8_note(scaling: Int8Scaling) -> &'static str {
    match scaling {
        Int8Scaling::Static { zero_point: 0, .. } => "static x",
        Int8Scaling::Static { .. } => "static x with a zero point",
        Int8Scaling::AsymmetricToken => "x per token with a zero point",
        _ => "x per token",
    }
}

pub fn kernel(weights: &Weights) -> &'static str {
    match weights {
        Weights::Plain(_) if !weights.has_gpu_kernel() => "CPU only: not quantised",
        _ if !weights.has_gpu_kernel() => "CPU only: no GPU kernel",
        Weights::Int(int) if int.bits() == 4 => "int4 weight-only (sm_80 and later)",
        Weights::Int(_) => "int8 weight-only (sm_80 and later)",
        Weights::Fp4(_) => "fp4 weight-only (sm_80 and later)",
        Weights::KQuant(_) => "k-quant (sm_80 and later)",
        Weights::Ternary(_) => "ternary (sm_80 and later)",
        Weights::Fp8(_) => "fp8 (sm_80 and later)",
        Weights::Sparse(_) => "2:4 sparse fp8 (sm_80 and later)",
        Weights::Fp8A16(_) => "fp8 weight-only (sm_80 and later)",
        Weights::A8(a8) if matches!(a8.input(), A8Input::E4m3(_)) => "w4a8 (sm_80 and later)",
        Weights::A8(_) => "w8a8 (sm_80 and later)",
        _ => "16-bit (sm_80 and later)",
    }
}
