//! Written by `cargo xtask fit`.

use super::cost::Mma;

pub const FITTED: Mma =
    Mma { round_us: 0.68, token_us: 0.01, turn_token_us: 0.0016, block_us: 1.0, overlapped_share: 0.8 };
