//! What a card can do, as data for the host and as a generic parameter for the kernels.
//!
//! No kernel asks a Cargo feature what it may use, so the emulator runs the same code that ships.

use crate::layout::{Format, Input, Quantizer};

/// An instruction set that kernels are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// As ptxas calls it.
    pub name: &'static str,
    /// Whether a kernel can start before the one ahead of it ends.
    pub dependent_launch: bool,
    /// Whether there are TMA's copies and prefetches.
    pub bulk_copies: bool,
    /// Whether blocks can form clusters.
    pub clusters: bool,
    /// Whether an instruction rounds to e4m3.
    pub rounds_to_e4m3: bool,
}

impl Target {
    /// What every card from Ampere on has.
    pub const SM_80: Target = Target {
        name: "sm_80",
        dependent_launch: false,
        bulk_copies: false,
        clusters: false,
        rounds_to_e4m3: false,
    };

    /// Hopper's own, which later cards do not run.
    pub const SM_90A: Target = Target {
        name: "sm_90a",
        dependent_launch: true,
        bulk_copies: true,
        clusters: true,
        rounds_to_e4m3: true,
    };

    /// The best target that a card with this compute capability runs, if any.
    pub const fn of_card(compute_capability: (u32, u32)) -> Option<Target> {
        match compute_capability {
            (9, 0) => Some(Target::SM_90A),
            (8.., _) => Some(Target::SM_80),
            _ => None,
        }
    }

    /// Whether it can run a quantiser.
    pub const fn can_quantize(self, quantizer: Quantizer) -> bool {
        match quantizer {
            Quantizer::Int8 | Quantizer::AffineInt8 => true,
            Quantizer::E4m3 => self.rounds_to_e4m3,
        }
    }

    /// Whether it can make a format's x, and each type of its y.
    pub const fn can_convert_for(self, format: Format) -> bool {
        let makes_x = match format.x {
            Input::Half => true,
            Input::Quantized(quantizer) => self.can_quantize(quantizer),
        };
        makes_x && (self.rounds_to_e4m3 || !format.y.include_e4m3())
    }
}

/// A target as a type.
pub trait Card {
    /// What it has.
    const TARGET: Target;
}

/// [`Target::SM_80`].
pub struct Sm80;

/// [`Target::SM_90A`].
pub struct Sm90a;

impl Card for Sm80 {
    const TARGET: Target = Target::SM_80;
}

impl Card for Sm90a {
    const TARGET: Target = Target::SM_90A;
}
