//! Written by `cargo xtask fit`.

use super::cost::*;

pub const FITTED: Mma = Mma {
    token_us: 0.00711,
    step_us: 0.032,
    operation_us: 0.071,
    scaling_us: 0.00246,
    copy_token_us: 0.00204,
    round_us: 0.136,
    lone_round_us: 0.0292,
    load_us: 0.659,
    round_power: 1.97,
    tile_us: 1.74,
    store_token_us: 0.00333,
    turn_us: 0.0713,
    memory_bytes_per_us: 4850000.0,
    l2_bytes_per_us: 6290000.0,
    power: 8.95,
    handover_us: 1.35,
    giver_us: 0.298,
    handover_byte_us: 1.58e-5,
};
