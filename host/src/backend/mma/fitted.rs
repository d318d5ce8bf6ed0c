//! Written by `cargo xtask fit`.

use super::cost::*;

pub const FITTED: Mma = Mma {
    round_us: 0.662,
    scaling_us: 0.28,
    token_us: 0.00458,
    turn_token_us: 0.00101,
    block_us: 0.601,
    store_token_us: 0.0667,
    overlapped_share: 0.668,
};
