//! Written by `cargo xtask fit`.

use super::cost::Decode;

pub const FITTED: Decode = Decode {
    launch_us: 1.5,
    round_us: 0.06,
    column_us: 0.00045,
    precise_column_us: 0.0012,
    record_us: 0.01,
    span_us: 0.02,
    memory_span_us: 0.00028,
    load_us: 0.6,
    cut_us: 0.04,
    element_us: 2e-5,
    norm_element_us: 4e-5,
    gather_element_us: 0.0002,
    power: 4.0,
    finish_us: 0.2,
    turn_us: 0.01,
    pair_us: 0.25,
    whole_element_us: 3e-5,
    prologue_us: 1.3,
    prologue_column_us: 0.0001,
};
