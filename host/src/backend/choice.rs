//! A choice of any tiled back end, as layers and the tuner pass it on.

use std::fmt;

use lowbit_kernels::catalog::Product;

use super::decode;
use super::hopper;
use super::mma;

/// A kernel and a division of the work. Its text is what tuning files hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Choice {
    /// On Hopper.
    Hopper(hopper::Choice),
    /// On any other card.
    Mma(mma::Choice),
    /// For a few tokens, on any card.
    Decode(decode::Choice),
}

impl Choice {
    /// The kernel.
    pub fn product(self) -> &'static Product {
        match self {
            Self::Hopper(choice) => choice.product,
            Self::Mma(choice) => choice.product,
            Self::Decode(choice) => choice.product,
        }
    }
}

impl From<hopper::Choice> for Choice {
    fn from(choice: hopper::Choice) -> Self {
        Self::Hopper(choice)
    }
}

impl From<mma::Choice> for Choice {
    fn from(choice: mma::Choice) -> Self {
        Self::Mma(choice)
    }
}

impl From<decode::Choice> for Choice {
    fn from(choice: decode::Choice) -> Self {
        Self::Decode(choice)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hopper(choice) => choice.fmt(f),
            Self::Mma(choice) => choice.fmt(f),
            Self::Decode(choice) => choice.fmt(f),
        }
    }
}
