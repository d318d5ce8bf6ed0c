//! Written by `cargo xtask fit`.

use super::cost::Mma;

pub const FITTED: Mma = Mma {
    round_us: 0.712,
    scaling_us: 0.26,
    token_us: 0.00328,
    turn_token_us: 0.000837,
    block_us: 0.539,
    store_token_us: 0.0736,
    overlapped_share: 0.639,
};
