//! The layouts that can never change. These structs have no size field, and `LowbitOptions` is returned by value,
//! so a program that was built against an older header has no room for more. New options go through new calls.

use std::mem::offset_of;

use crate::bitnet::LowbitBitnet;
use crate::layer::{LowbitLaunch, LowbitLayerSizes, LowbitOptions};
use crate::operand::{LowbitMatrix, LowbitQuantize};
use crate::status::LowbitStatus;
use crate::weights::LowbitIntWeights;

const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Each struct's size, and each field's bytes.
macro_rules! frozen {
    ($($name:ident = $size:literal { $($field:ident: $start:literal..$end:literal),* })*) => {$(
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(offset_of!($name, $field) == $start);)*
            $(assert!(size_of_field(|value: &$name| &value.$field) == $end - $start);)*
            // A field that fits in the padding would move nothing, but old callers would leave it unset.
            let _names_every_field = |$name { $($field: _),* }: $name| ();
        };
    )*};
}

frozen! {
    LowbitMatrix = 24 { data: 0..8, stride: 8..16, dtype: 16..20 }
    LowbitLayerSizes = 24 { n: 0..8, k: 8..16, device_bytes: 16..24 }
    LowbitOptions = 28 {
        alpha: 0..4, beta: 4..8, out_scale: 8..12, activation: 12..16, x_scaling: 16..20, static_scale: 20..24,
        fast_accumulation: 24..25, dependent_launch: 25..26
    }
    LowbitLaunch = 136 {
        m: 0..8, x: 8..32, y: 32..56, c: 56..80, x_scales: 80..88, x_scaling: 88..92, prefix_sums: 96..104,
        counts: 104..112, workspace: 112..120, workspace_bytes: 120..128, stream: 128..136
    }
    LowbitQuantize = 88 {
        m: 0..8, k: 8..16, x: 16..40, values: 40..64, scales: 64..72, scaling: 72..76, static_scale: 76..80,
        stream: 80..88
    }
    LowbitIntWeights = 88 {
        n: 0..8, k: 8..16, bits: 16..20, codes: 24..32, group_size: 32..40, scales: 40..48, zero_points: 48..56,
        zeros: 56..64, group_index: 64..72, act_scale: 72..80, bias: 80..88
    }
    LowbitBitnet = 80 {
        x: 0..8, w: 8..16, y: 16..24, s: 24..32, ws: 32..40, m: 40..44, n: 44..48, k: 48..52, parts: 56..64,
        part_rows: 64..72, stream: 72..80
    }
}

const _: () = assert!(size_of::<LowbitStatus>() == 4);
