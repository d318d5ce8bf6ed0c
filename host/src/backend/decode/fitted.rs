//! Written by `cargo xtask fit`.

use super::cost::*;

pub const FITTED: Decode = Decode {
    launch_us: 1.21,
    round_us: 0.204,
    column_us: 0.000364,
    precise_column_us: 0.0012,
    record_us: 0.0111,
    span_us: 0.00297,
    memory_span_us: 0.000105,
    load_us: 0.117,
    cut_us: 0.0102,
    element_us: 0.00019,
    norm_element_us: 2.07e-5,
    gather_element_us: 5.13e-5,
    power: 2.2,
    finish_us: 0.611,
    turn_us: 0.00149,
    pair_us: 0.0462,
    whole_element_us: 0.00015,
    prologue_us: 3.5,
    prologue_column_us: 0.000104,
};
