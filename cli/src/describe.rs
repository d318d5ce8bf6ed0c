//! A layer's format, in words.

use lowbit::{ActivationScaling, Weights};
use lowbit_formats::{Fp8Scales, Groups};

pub fn describe(weights: &Weights) -> String {
    let mut notes = vec![weights.format_name().to_owned()];
    match weights {
        Weights::Plain(plain) => notes[0] = plain.values().dtype().to_string(),
        Weights::Int(int) => {
            notes.push(match int.groups() {
                Groups::PerChannel => "per channel".into(),
                Groups::Size(size) => format!("groups of {size}"),
                _ => format!("{} act-order groups", int.group_count()),
            });
            notes.extend(int.zero_points().map(|_| "zero points".into()));
        }
        Weights::Fp8(fp8) => notes.push(match fp8.scales() {
            Fp8Scales::Tensor(_) => "per tensor".into(),
            Fp8Scales::Channel(_) => "per channel".into(),
            _ => "per block".into(),
        }),
        _ => {}
    }
    notes.extend(weights.activations().map(|scaling| match scaling {
        ActivationScaling::Static(_) => "static x".into(),
        dynamic => format!("x per {dynamic:?}").to_lowercase(),
    }));
    notes.extend(weights.bias().map(|_| "bias".into()));
    notes.join(", ")
}

pub fn kernel(weights: &Weights) -> &'static str {
    match weights {
        Weights::Int(int) if int.bits() == 4 => "int4 weight-only (sm_80 and later)",
        Weights::Int(_) => "int8 weight-only (sm_80 and later)",
        Weights::Ternary(_) => "ternary (sm_80 and later)",
        Weights::Fp8(_) => "fp8 (Hopper)",
        Weights::Sparse(_) => "2:4 sparse fp8 (Hopper)",
        _ => "CPU only: not quantised",
    }
}
