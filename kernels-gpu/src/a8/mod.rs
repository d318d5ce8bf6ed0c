//! Integer weights with 8-bit x.

mod w4a8;
mod w8a8;

pub use self::w4a8::{InParts, W4A8};
pub use self::w8a8::W8A8;
