//! What a card can do, as data for the host and as a generic parameter for the kernels.
//!
//! No kernel asks a Cargo feature what it may use, so the emulator runs the same code that ships.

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
    /// Whether instructions round to e4m3, widen it and multiply it.
    pub e4m3: bool,
}

impl Target {
    /// What every card from Ampere on has.
    pub const SM_80: Target =
        Target { name: "sm_80", dependent_launch: false, bulk_copies: false, clusters: false, e4m3: false };

    /// What every card from Ada on has. Only products of e4m3 are built for it.
    pub const SM_89: Target = Target { name: "sm_89", e4m3: true, ..Target::SM_80 };

    /// Hopper's own, which later cards do not run.
    pub const SM_90A: Target =
        Target { name: "sm_90a", dependent_launch: true, bulk_copies: true, clusters: true, e4m3: true };

    /// The best target that a card with this compute capability runs, if any.
    pub const fn of_card(compute_capability: (u32, u32)) -> Option<Target> {
        match compute_capability {
            (9, 0) => Some(Target::SM_90A),
            // A B200 has no `mma` for e4m3. Its assembler would widen x in every warp, and Ampere's kernels do that once.
            (10, _) => Some(Target::SM_80),
            (8, 9..) | (9.., _) => Some(Target::SM_89),
            (8, _) => Some(Target::SM_80),
            _ => None,
        }
    }

    /// The target whose kernels do the jobs for which this one has none.
    pub const fn base(self) -> Target {
        if self.bulk_copies {
            self
        } else {
            Target::SM_80
        }
    }
}

/// A target as a type.
pub trait Card {
    /// What it has.
    const TARGET: Target;
}

/// [`Target::SM_80`].
pub struct Sm80;

/// [`Target::SM_89`].
pub struct Sm89;

/// [`Target::SM_90A`].
pub struct Sm90a;

impl Card for Sm80 {
    const TARGET: Target = Target::SM_80;
}

impl Card for Sm89 {
    const TARGET: Target = Target::SM_89;
}

impl Card for Sm90a {
    const TARGET: Target = Target::SM_90A;
}
