//! Integer and FP4 weights with 8-bit x.

mod mxfp4;
mod w4a8;
mod w8a8;

pub use self::mxfp4::Mxfp4A8;
pub use self::w4a8::{InParts, W4A8};
pub use self::w8a8::W8A8;
